"""`jswarm fit`: its options, and the choice between tables and images."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from jswarm.artifacts import run_folder
from jswarm.cli.fit_options import FitOptions, ImageOptions, ReadOptions, TableOptions
from jswarm.cli.terminal import note, printable

_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".data", ".xlsx", ".parquet", ".gz"}

Header = Annotated[bool | None, Option("--header/--no-header", help="Tables: whether the first row holds names.")]
Separator = Annotated[str | None, Option(help="Tables: one character, 'tab' or 'space'.")]
Decimal = Annotated[str | None, Option(help="Tables: the decimal mark, '.' or ','.")]
Missing = Annotated[list[str] | None, Option(help="Tables: another spelling of a missing value. Repeatable.")]
Sheet = Annotated[str | None, Option(help="Tables: the sheet of a workbook.")]


def fit(
    source: Annotated[str, Argument(help="iris, wisconsin, a table file, an image set such as mnist, or a folder.")],
    out: Annotated[Path | None, Option(help="A new folder for the model, its scores and plots.")] = None,
    replace: Annotated[bool, Option("--replace", help="Let --out replace an earlier run.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
    model: Annotated[str | None, Option(help="mlp for tables, pd-cnn for images.")] = None,
    trainer: Annotated[
        str | None, Option(help="Tables: smpso, pso, hybrid or gradient. Images: hybrid, swarm, readout or gradient.")
    ] = None,
    preset: Annotated[str, Option(help="default, or paper for the papers' settings.")] = "default",
    seeds: Annotated[int | None, Option(min=1, max=10_000, help="How many runs to score.")] = None,
    seed: Annotated[int, Option(min=0, max=2**31 - 10_001, help="The seed of the first run.")] = 0,
    steps: Annotated[int | None, Option(min=1, max=10_000_000, help="The most training steps in a run.")] = None,
    data_dir: Annotated[Path | None, Option(envvar="JSWARM_DATA", help="Where data sets are looked for.")] = None,
    target: Annotated[
        str | None, Option(help="Tables: the column to predict, by name or number from 1.  [default: the last]")
    ] = None,
    task: Annotated[str | None, Option(help="Tables: classification or regression, in place of the guess.")] = None,
    metric: Annotated[str | None, Option(help="Tables: accuracy, balanced-accuracy or f1; r2 for regression.")] = None,
    hidden: Annotated[int | None, Option(min=1, help="Tables: the hidden units to start from.")] = None,
    ignore: Annotated[list[str] | None, Option(help="Tables: a column to leave out. Repeatable.")] = None,
    keep: Annotated[list[str] | None, Option(help="Tables: a column to use though it looks useless.")] = None,
    header: Header = None,
    separator: Separator = None,
    decimal: Decimal = None,
    missing: Missing = None,
    sheet: Sheet = None,
    epochs: Annotated[float | None, Option(help="Images: passes over the training images.")] = None,
    stop_at: Annotated[float | None, Option(help="Images: stop when the training loss is this low.")] = None,
    dropout: Annotated[str | None, Option(help="Images: fixed, adaptive or none.")] = None,
    prune: Annotated[float | None, Option(help="Images: keep this share of the multiply-adds, and train on.")] = None,
    checkpoint: Annotated[Path | None, Option(help="Images: a folder to save progress in, and resume from.")] = None,
    size: Annotated[int | None, Option(min=1, help="Images: the longer side that they are resized to.")] = None,
    classes: Annotated[str | None, Option(help="hcl2000: a number of characters, or the characters.")] = None,
    writers: Annotated[str | None, Option(help="hcl2000: a number of writers, or a range such as 1-50.")] = None,
) -> None:
    """Train a network, prune it, and score it on held-out data."""
    options = FitOptions(
        source=source,
        data_dir=data_dir,
        model=model,
        trainer=trainer,
        preset=preset,
        seeds=seeds,
        seed=seed,
        steps=steps,
    )
    reading = ReadOptions(header=header, separator=separator, decimal=decimal, missing=missing or [], sheet=sheet)
    for_tables = TableOptions(
        target=target, task=task, metric=metric, hidden=hidden, ignore=ignore or [], keep=keep or [], reading=reading
    )
    for_images = ImageOptions(
        epochs=epochs,
        stop_at=stop_at,
        dropout=dropout,
        prune=prune,
        checkpoint=checkpoint,
        size=size,
        classes=classes,
        writers=writers,
    )
    table = _find_table(source, data_dir)
    if table is not None and for_images != ImageOptions():
        raise ValueError(f"{source!r} is a table, but options for images were given")
    if table is None and for_tables != TableOptions():
        raise ValueError(f"{source!r} is not iris, wisconsin or a table file, but options for tables were given")
    kind = "images" if table is None else "table"
    with run_folder.writing(out, kind, replace=replace) if out else nullcontext() as staging:
        if table is None:
            from jswarm.cli.image_fit import fit_images

            report = fit_images(options, for_images, staging)
        else:
            from jswarm.cli.table_fit import fit_table

            report = fit_table(table, options, for_tables, staging)
        if staging:
            (staging / "scores.json").write_text(json.dumps(report.summary, indent=2) + "\n")
    typer.echo(json.dumps(report.summary) if as_json else "\n".join(map(printable, report.lines)))
    if out:
        note(f"Saved in {out}")


def _find_table(source: str, data_dir: Path | None) -> Path | None:
    """The table file that `source` names, or None if it may name images."""
    from jswarm.data.builtin import BUILT_IN

    places = [Path(source), *([data_dir / source] if data_dir else [])]
    for place in places:
        if place.exists() and not place.is_dir():
            return place
    if places[0].suffix.lower() in _TABLE_SUFFIXES and not any(place.exists() for place in places):
        raise FileNotFoundError(f"there is no file {source!r}")
    return BUILT_IN.get(source.lower())
