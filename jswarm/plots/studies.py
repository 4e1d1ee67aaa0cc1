"""The pictures that suit a study's runs, and the files of its report."""

import io
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jswarm.artifacts.spreadsheet import write_csv
from jswarm.fitting.study import Study, StudyReport
from jswarm.fitting.study_tables import MOST_METHODS, divide_settings
from jswarm.plots.comparisons import plot_effects
from jswarm.plots.figures import figure_bytes, literal, new_figure
from jswarm.plots.results_section import results_files
from jswarm.plots.sweeps import plot_accuracy_against_size, plot_convergence, plot_heatmap
from jswarm.sweeps.statistics import array_values, name_setting, scalar_values, split_table
from jswarm.sweeps.tables import to_latex, to_markdown


def report_files(runs: pd.DataFrame, tables: Mapping[str, pd.DataFrame], study: Study) -> dict[str, bytes]:
    """`runs.csv`, each table as Markdown and LaTeX, and the pictures."""
    write_csv(runs.drop(columns=array_values(runs)), text := io.StringIO())
    contents = {"runs.csv": text.getvalue().encode()}
    for name, table in tables.items():
        contents |= {f"{name}.md": to_markdown(table).encode(), f"{name}.tex": to_latex(table).encode()}
    if study.suite:
        return contents | results_files(runs, study.report.baseline)
    figures = dict(draw_study(runs, study.report))
    if "ablation" in tables:
        figures["effects"] = plot_effects(tables["ablation"])
    kinds = ("png", "pdf")
    return contents | {
        f"{name}.{kind}": figure_bytes(figure, kind) for name, figure in figures.items() for kind in kinds
    }


def draw_study(runs: pd.DataFrame, report: StudyReport) -> Iterator[tuple[str, Figure]]:
    """Each picture and its name, with a panel for every value of `within`."""
    (within, by), value = divide_settings(runs, report), report.value
    panels = {name_setting(block): part for block, part in split_table(runs, within)}
    if len(panels) > MOST_METHODS:
        return

    def side_by_side(plot: Callable[..., Figure], *arguments: Any, **options: Any) -> Figure:
        rows, columns = -(-len(panels) // 3), min(3, len(panels))
        figure = new_figure(6.4 * columns, 4.0 * rows)
        for place, (title, part) in enumerate(panels.items(), start=1):
            plot(part, *arguments, axes=figure.add_subplot(rows, columns, place, title=literal(title)), **options)
        return figure

    if value and len(by) == 2:
        yield "heatmap", side_by_side(plot_heatmap, value, x=by[1], y=by[0])
    if len(list(split_table(runs, by))) > MOST_METHODS:
        return
    if value and "parameters" in scalar_values(runs) and any(p["parameters"].nunique() > 1 for p in panels.values()):
        yield "size", side_by_side(plot_accuracy_against_size, value, "parameters")
    curves = [name for name in array_values(runs) if all(np.ndim(cell) == 1 for cell in runs[name].dropna())]
    # Methods spend unequal amounts in a step, so where a run says what it spent, that is the fair axis.
    spent = {"x": "evaluation_curve"} if "evaluation_curve" in curves else {}
    for name in (name for name in curves if name != "evaluation_curve"):
        yield f"curve-{re.sub(r'\W', '_', name.removesuffix('_curve'))}", side_by_side(plot_convergence, name, **spent)
