"""Pictures of many runs. Each function returns a Matplotlib figure, or draws on the `axes` that it is given."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from jswarm.plots.figures import add_legend, literal, open_axes, series_style, spans_decades
from jswarm.sweeps.statistics import (
    Names,
    has_diverged,
    name_setting,
    require_columns,
    setting_columns,
    split_table,
    summarize,
    varying_columns,
)

MOST_POINTS = 1000
MOST_LABELLED_CELLS = 150


def plot_bands(
    curves: Mapping[str, ArrayLike],
    x: ArrayLike | Mapping[str, ArrayLike] | None = None,
    *,
    xlabel: str = "step",
    ylabel: str = "loss",
    log: bool | None = None,
    axes: Axes | None = None,
) -> Figure:
    """The median of each set of curves, in a band that holds the middle half of the runs.

    Args:
        curves: For each name, one curve or an array of runs by steps.
        x: Where the steps lie, such as the evaluations spent: one array, or one for each name. The default is 1, 2, ...
        xlabel: The text under the horizontal axis.
        ylabel: The text beside the vertical axis.
        log: Whether the vertical axis is logarithmic. The default is so where the medians are positive and span a
            factor of 30.
        axes: Axes to draw on, in place of a new figure.
    """
    figure, axes = open_axes(axes)
    lines, medians = {}, []
    for index, (name, runs) in enumerate(curves.items()):
        values = np.atleast_2d(np.asarray(runs, dtype=float))
        given = x[name] if isinstance(x, Mapping) else x
        places = np.arange(1, values.shape[1] + 1) if given is None else np.atleast_2d(np.asarray(given))
        if values.ndim != 2 or places.shape[-1] != values.shape[1]:
            raise ValueError(f"{name} needs curves of runs by steps and an x for each step, not {values.shape}")
        shown = np.unique(np.linspace(0, values.shape[1] - 1, MOST_POINTS).round().astype(int))
        places = np.median(np.atleast_2d(places)[:, shown], axis=0)
        low, median, high = pd.DataFrame(values[:, shown]).quantile([0.25, 0.5, 0.75]).to_numpy()
        (lines[name],) = axes.plot(places, median, **series_style(index))
        axes.fill_between(places, low, high, color=lines[name].get_color(), alpha=0.18, linewidth=0)
        medians.extend(median)
    log = spans_decades(medians) if log is None else log
    axes.set(xlabel=literal(xlabel), ylabel=literal(ylabel), yscale="log" if log else "linear")
    add_legend(axes, lines)
    return figure


def plot_convergence(
    table: pd.DataFrame, curve: str, *, x: str | None = None, by: Names | None = None, **options: Any
) -> Figure:
    """`plot_bands` of a sweep's column of curves, a band for each setting. `x` names another column of curves."""
    require_columns(table, [curve, *([x] if x else [])])
    curves, places = {}, {}
    for name, runs in _series(table, by).items():
        sound = runs[~has_diverged(runs) & runs[curve].notna()]
        if len(sound):
            lost = int(has_diverged(runs).sum())
            label = f"{name} ({lost} diverged)".strip() if lost else name
            curves[label] = _stack(sound, curve)
            places[label] = _stack(sound, x or curve)
    return plot_bands(curves, places if x else None, **{"xlabel": x or "step", "ylabel": curve, **options})


def plot_heatmap(table: pd.DataFrame, value: str, x: str, y: str, *, axes: Axes | None = None) -> Figure:
    """The mean of `value` for each pair of two settings. A star marks a cell in which some runs diverged."""
    summary = summarize(table, value, by=[y, x])
    (rows, row_labels), (columns, column_labels) = _levels(summary[y]), _levels(summary[x])
    means = np.full((len(row_labels), len(column_labels)), np.nan)
    means[rows, columns] = summary[value]
    figure, axes = open_axes(axes)
    wide = spans_decades(means)
    # A mean of 0 has no logarithm: it takes the lowest colour.
    colours = means.clip(min=means[means > 0].min()) if wide else means
    image = axes.imshow(colours, origin="lower", aspect="auto", cmap="viridis", norm="log" if wide else "linear")
    if means.size <= MOST_LABELLED_CELLS:
        for row, column, mean, lost in zip(rows, columns, summary[value], summary["diverged"], strict=True):
            dark = np.isfinite(mean) and float(image.norm(colours[row, column])) < 0.55  # type: ignore[arg-type]
            text = f"{mean:.3g}" * bool(np.isfinite(mean)) + "*" * bool(lost)
            axes.text(column, row, text, ha="center", va="center", fontsize=8, color="white" if dark else "black")
    for axis, labels in ((axes.xaxis, column_labels), (axes.yaxis, row_labels)):
        stride = -(-len(labels) // 12)
        axis.set_ticks(range(0, len(labels), stride), labels[::stride])
    axes.set(xlabel=literal(x), ylabel=literal(y))
    axes.grid(False)
    figure.colorbar(image, ax=axes, label=literal(f"mean {value}"))
    return figure


def plot_accuracy_against_size(
    table: pd.DataFrame, accuracy: str, size: str, *, by: Names | None = None, axes: Axes | None = None
) -> Figure:
    """Mean accuracy against mean size, with intervals, for each setting.

    A `size` that is itself a setting, or columns that hold an entry for each width, give a line; else a point.
    """
    require_columns(table, [accuracy, size])
    is_axis = size in table.attrs.get("settings", ())
    if table[accuracy].dtype == object:
        table = table.explode([accuracy, size] if table[size].dtype == object else accuracy)
        table, is_axis = table.astype({accuracy: float, size: float}), True
    figure, axes = open_axes(axes)
    marks = {}
    for index, (name, runs) in enumerate(_series(table, by, apart_from=size).items()):
        points = summarize(runs, accuracy, by=size) if is_axis else summarize(runs, [accuracy, size], by=[])
        points = points.sort_values(size)
        marks[name] = axes.errorbar(
            points[size],
            points[accuracy],
            yerr=_margins(points, accuracy),
            xerr=None if is_axis else _margins(points, size),
            marker="osD^v"[index % 5],
            markersize=5,
            capsize=2,
            **series_style(index),
        )
    axes.set(xlabel=literal(size), ylabel=literal(accuracy))
    if spans_decades(table[size]) and table[size].min() > 0:
        axes.set_xscale("log")
    elif (table[size] % 1 == 0).all():
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(axes, marks)
    return figure


def _series(table: pd.DataFrame, by: Names | None, apart_from: str = "") -> dict[str, pd.DataFrame]:
    columns = [name for name in setting_columns(table, by) if name != apart_from]
    columns = varying_columns(table, columns) if by is None else columns
    return {name_setting(setting): runs for setting, runs in split_table(table, columns)}


def _stack(runs: pd.DataFrame, column: str) -> np.ndarray:
    shapes = {np.shape(cell) for cell in runs[column]}
    if len(shapes) > 1 or len(min(shapes)) != 1:
        raise ValueError(f"{column} must hold curves of one length for each band, but has shapes {sorted(shapes)}")
    return np.stack(runs[column].tolist())


def _levels(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    codes, levels = pd.factorize(column, sort=column.dtype.kind in "iuf", use_na_sentinel=False)
    return codes, [literal(f"{level:.4g}" if isinstance(level, float) else str(level)) for level in levels]


def _margins(points: pd.DataFrame, name: str) -> np.ndarray:
    return np.abs(points[[f"{name}_low", f"{name}_high"]].to_numpy().T - points[name].to_numpy())
