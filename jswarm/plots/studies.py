"""The pictures that suit a study's runs."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jswarm.fitting.study import StudyReport
from jswarm.fitting.study_tables import MOST_METHODS, divide_settings
from jswarm.plots.figures import literal, new_figure
from jswarm.plots.sweeps import plot_accuracy_against_size, plot_convergence, plot_heatmap
from jswarm.sweeps.statistics import array_values, name_setting, scalar_values, split_table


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
    spent = {"x": "evaluation_curve", "xlabel": "evaluations"} if "evaluation_curve" in curves else {}
    for name in (name for name in curves if name != "evaluation_curve"):
        yield f"curve-{re.sub(r'\W', '_', name.removesuffix('_curve'))}", side_by_side(plot_convergence, name, **spent)
