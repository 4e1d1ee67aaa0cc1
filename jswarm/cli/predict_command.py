"""`jswarm predict`: a saved model's answers as CSV on standard output."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from jswarm.artifacts import run_folder
from jswarm.cli.fit_command import Decimal, Header, Missing, Separator, Sheet
from jswarm.cli.fit_options import ReadOptions

if TYPE_CHECKING:
    import pandas as pd


def predict(
    run: Annotated[Path, Argument(help="A folder written by `jswarm fit --out`.")],
    inputs: Annotated[list[Path], Argument(help="Table files, or images and folders of them.")],
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each class.")] = False,
    header: Header = None,
    separator: Separator = None,
    decimal: Decimal = None,
    missing: Missing = None,
    sheet: Sheet = None,
) -> None:
    """Print a CSV row with a prediction for each row or image."""
    kind = run_folder.kind_of(run)
    from jswarm.artifacts.spreadsheet import write_csv

    if kind == "table":
        reading = ReadOptions(header=header, separator=separator, decimal=decimal, missing=missing or [], sheet=sheet)
        answers = _predict_tables(run, inputs, reading, probabilities)
    else:
        from jswarm.cli.image_fit import predict_images

        answers = predict_images(run, inputs, probabilities)
    write_csv(answers, sys.stdout)


def _predict_tables(run: Path, paths: list[Path], reading: ReadOptions, probabilities: bool) -> "pd.DataFrame":
    import pandas as pd

    from jswarm.artifacts.table_model import TableModel
    from jswarm.cli.terminal import note
    from jswarm.data.tables.files import open_table

    model = TableModel.load(run)
    # A new file is taken to be laid out as the training file was.
    reading = replace(
        reading,
        header=model.source.has_header if reading.header is None else reading.header,
        missing=[*model.source.missing, *reading.missing],
    )
    answers = []
    for path in paths:
        table = model.source.align(open_table(path, **asdict(reading)), model.target.name)
        for remark in table.notes:
            note(remark)
        answer = {"prediction": model.predict(table)}
        if probabilities:
            shares = model.predict_proba(table).round(6).T
            answer |= {
                f"probability_{label}": share for label, share in zip(model.target.labels or [], shares, strict=True)
            }
        answers.append(pd.DataFrame(answer))
    return pd.concat(answers)
