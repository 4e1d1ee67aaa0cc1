"""The tables and pictures that `jswarm sweep` makes of a study's runs."""

import io
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import fsspec
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jswarm.artifacts.spreadsheet import write_csv
from jswarm.plots.figures import literal, new_figure
from jswarm.plots.sweeps import plot_accuracy_against_size, plot_convergence, plot_heatmap
from jswarm.sweeps.ablation import Ablation
from jswarm.sweeps.comparison import compare, rank
from jswarm.sweeps.statistics import (
    name_setting,
    scalar_columns,
    scalar_values,
    split_table,
    summarize,
    varying_columns,
)
from jswarm.sweeps.tables import to_latex, to_markdown

# Beyond this, the pairs are too many to read and the bands too many to tell apart.
MOST_METHODS = 12
_OURS = re.compile(r"(summary|comparison|ranks|ablation)\.(md|tex)|(heatmap|size|curve-\w*)\.png")


def tabulate(runs: pd.DataFrame, report: Mapping[str, Any], ablation: Ablation | None) -> dict[str, pd.DataFrame]:
    """The summary and, if `report` names a value, whichever comparisons the study allows."""
    varying = _varying(runs)
    tables = {"summary": summarize(runs, by=varying)}
    if "value" not in report:
        return tables
    value, better = scalar_columns(runs, report["value"])[0], report["better"]
    if ablation is not None:
        return {**tables, "ablation": ablation.effects(value, better=better)}
    within = _within(runs, report)
    methods = len(list(split_table(runs, [name for name in varying if name not in within])))
    crossed = len(tables["summary"]) == methods * len(list(split_table(runs, within)))
    if methods > 1 and ("baseline" in report or (crossed and methods <= MOST_METHODS)):
        tables["comparison"] = compare(runs, value, better=better, baseline=report.get("baseline"), within=within)
    if methods > 2 and crossed and (within or runs["seed"].nunique() > 1):
        tables["ranks"] = rank(runs, value, better=better, over=within)
    return tables


def draw(runs: pd.DataFrame, report: Mapping[str, Any]) -> Iterator[tuple[str, Figure]]:
    """The pictures that suit the study, each with a panel for every value of `within`."""
    within, value = _within(runs, report), report.get("value")
    varying = [name for name in _varying(runs) if name not in within]
    panels = {name_setting(block): part for block, part in split_table(runs, within)}
    if len(panels) > MOST_METHODS:
        return

    def side_by_side(plot: Callable[..., Figure], *arguments: Any, **options: Any) -> Figure:
        rows, columns = -(-len(panels) // 3), min(3, len(panels))
        figure = new_figure(6.4 * columns, 4.0 * rows)
        for place, (title, part) in enumerate(panels.items(), start=1):
            plot(part, *arguments, axes=figure.add_subplot(rows, columns, place, title=literal(title)), **options)
        return figure

    if value and len(varying) == 2:
        yield "heatmap", side_by_side(plot_heatmap, value, x=varying[1], y=varying[0])
    if len(list(split_table(runs, varying))) > MOST_METHODS:
        return
    if (
        value
        and "parameters" in scalar_values(runs)
        and any(part["parameters"].nunique() > 1 for part in panels.values())
    ):
        yield "size", side_by_side(plot_accuracy_against_size, value, "parameters")
    curves = [name for name in _arrays(runs) if all(np.ndim(cell) == 1 for cell in runs[name].dropna())]
    # Methods spend unequal amounts in a step, so where a run says what it spent, that is the fair axis.
    spent = {"x": "evaluation_curve", "xlabel": "evaluations"} if "evaluation_curve" in curves else {}
    for name in (name for name in curves if name != "evaluation_curve"):
        yield f"curve-{re.sub(r'\W', '_', name.removesuffix('_curve'))}", side_by_side(plot_convergence, name, **spent)


def write_report(
    folder: str, runs: pd.DataFrame, tables: Mapping[str, pd.DataFrame], report: Mapping[str, Any]
) -> None:
    """Write `runs.csv`, each table as Markdown and LaTeX, and the pictures, in place of the earlier ones."""
    text = io.StringIO()
    write_csv(runs.drop(columns=_arrays(runs)), text)
    contents = {"runs.csv": text.getvalue().encode()}
    for name, table in tables.items():
        contents |= {f"{name}.md": to_markdown(table).encode(), f"{name}.tex": to_latex(table).encode()}
    for name, figure in draw(runs, report):
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
        contents[f"{name}.png"] = picture.getvalue()
    files, root = fsspec.url_to_fs(folder)
    for path in files.ls(root, detail=False):
        # A table left from an earlier grid would pass for one of this grid.
        if _OURS.fullmatch(name := path.rpartition("/")[2]) and name not in contents:
            files.rm_file(path)
    for name, content in contents.items():
        files.pipe_file(f"{root}/{name}", content)


def check_folder(folder: str) -> None:
    """Refuse a folder of other work, whose files the report could overwrite."""
    files, root = fsspec.url_to_fs(folder)
    if files.exists(root) and not files.exists(f"{root}/chunks") and files.ls(root):
        raise FileExistsError(f"{folder} exists and was not written by `jswarm sweep`; give --out a new folder")


def _varying(runs: pd.DataFrame) -> list[str]:
    return varying_columns(runs, runs.attrs["settings"])


def _within(runs: pd.DataFrame, report: Mapping[str, Any]) -> list[str]:
    within = report.get("within", [])
    return [name for name in _varying(runs) if name in ([within] if isinstance(within, str) else within)]


def _arrays(runs: pd.DataFrame) -> list[str]:
    objects = [name for name in runs.columns if runs[name].dtype == object]
    return [name for name in objects if any(isinstance(cell, np.ndarray) for cell in runs[name])]
