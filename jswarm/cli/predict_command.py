"""`jswarm predict`: a saved model's answers as CSV on standard output."""

import sys
from itertools import batched
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jswarm.artifacts import run_folder
from jswarm.cli.fit_command import Decimal, Encoding, Header, Missing, Separator, Sheet, given
from jswarm.cli.terminal import note


def predict(
    run: Annotated[Path, Argument(help="A folder written by `jswarm fit --out`.")],
    inputs: Annotated[list[Path], Argument(help="Table files, or images and folders of them.")],
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each class.")] = False,
    header: Header = None,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    missing: Missing = None,
    sheet: Sheet = None,
) -> None:
    """Print a CSV row with a prediction for each row or image."""
    kind = run_folder.kind_of(run)
    reading = given(
        header=header, separator=separator, decimal=decimal, encoding=encoding, missing=missing, sheet=sheet
    )
    import pandas as pd

    from jswarm.artifacts.spreadsheet import write_csv

    def answers(model: Any, rows: Any, **leading: Any) -> pd.DataFrame:
        shares = zip(model.labels or [], model.predict_proba(rows).round(6).T, strict=True) if probabilities else []
        columns = {f"probability_{label}": share for label, share in shares}
        return pd.DataFrame({**leading, "prediction": model.predict(rows), **columns})

    parts = []
    if kind == "table":
        from jswarm.artifacts.table_model import TableModel

        model = TableModel.load(run)
        for path in inputs:
            parts.append(answers(model, table := model.read(path, **reading)))
            for remark in [*table.notes, *model.doubts(table)]:
                note(f"{path}: {remark}")
    else:
        from jswarm.artifacts.image_model import ImageModel
        from jswarm.data.images.folder import pictures_among

        if reading:
            raise ValueError(f"{run} holds a model for images, but --{next(iter(reading))} is for tables")
        pictures, files = ImageModel.load(run), pictures_among(inputs)
        parts = [answers(pictures, pictures.prepare(some), file=some) for some in batched(files, 1024)]
    write_csv(pd.concat(parts), sys.stdout)
