"""Pictures of many runs. Each function returns a Matplotlib figure, or draws on the `axes` that it is given."""

import textwrap
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from numpy.typing import ArrayLike

from jswarm.plots.figures import add_legend, literal, new_figure, open_axes, readable, series_style, spans_decades
from jswarm.sweeps.statistics import (
    Names,
    has_diverged,
    name_setting,
    require_columns,
    setting_columns,
    split_table,
    stack_curves,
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

    Example:
        >>> jswarm.plot_bands({"mine": np.array([[3, 2, 1], [4, 2, 2]])}).savefig("bands.png")
    """
    figure, axes = open_axes(axes)
    bands = {name: _quartiles(name, runs, x[name] if isinstance(x, Mapping) else x) for name, runs in curves.items()}
    add_legend(axes, _draw_bands(axes, bands, list(bands), log))
    axes.set(xlabel=literal(xlabel), ylabel=literal(ylabel))
    return figure


def plot_convergence(
    table: pd.DataFrame,
    curve: str,
    *,
    x: str | None = None,
    by: Names | None = None,
    within: Names = (),
    **options: Any,
) -> Figure:
    """`plot_bands` of a sweep's column of curves, a band for each setting. `x` names another column of curves.

    `within` names columns, such as the problem, for each of whose values there is a panel. They share one legend.

    Example:
        >>> runs = jswarm.sweep(lambda key, rate: jnp.exp(-rate * jnp.arange(5)), 2, {"rate": [0.5, 1.0]})
        >>> jswarm.plot_convergence(runs, "value").savefig("curves.pdf")
    """
    require_columns(table, [curve, *([x] if x else [])])
    options = {"xlabel": readable(x or "step"), "ylabel": readable(curve), **options}
    if blocks := require_columns(table, within):
        return _plot_panels(table, curve, x, by, blocks, **options)
    curves, places = {}, {}
    for name, runs in split_series(table, by).items():
        if len(sound := _with_curves(runs, curve)):
            label = _counting_diverged(name, runs)
            curves[label], places[label] = stack_curves(sound, curve), stack_curves(sound, x or curve)
    return plot_bands(curves, places if x else None, **options)


def _plot_panels(
    table: pd.DataFrame,
    curve: str,
    x: str | None,
    by: Names | None,
    blocks: list[str],
    xlabel: str,
    ylabel: str,
    log: bool | None = None,
) -> Figure:
    panels: dict[str, dict[str, np.ndarray]] = {name: {} for name in split_series(table, blocks)}
    series = {_counting_diverged(name, runs): runs for name, runs in split_series(table, by, blocks).items()}
    for name, runs in series.items():
        for block, part in split_table(_with_curves(runs, curve), blocks):
            spent = stack_curves(part, x) if x else None
            panels[name_setting(block, readable)][name] = _quartiles(name, stack_curves(part, curve), spent)
    columns, few = min(len(panels), 4 if len(panels) > 9 else 3), len(panels) <= 9
    rows, (width, height) = -(-len(panels) // columns), (3.0, 2.4) if few else (2.0, 1.55)
    lines: dict[str, Line2D] = {}
    figure = new_figure(max(6.4, width * columns), height * rows + 0.6 + 0.2 * -(-len(series) // 3))
    for place, (title, bands) in enumerate(panels.items(), start=1):
        _, axes = open_axes(figure.add_subplot(rows, columns, place))
        lines |= _draw_bands(axes, bands, list(series), log, linewidth=1.0)
        axes.set_title(textwrap.fill(literal(title), 30), size="small" if few else "x-small")
        axes.tick_params(which="both", labelsize="x-small")
        axes.xaxis.set_major_locator(MaxNLocator(3))
        low, high = axes.get_ylim()
        if axes.get_yscale() == "log" and high > 100 * low:
            axes.yaxis.set(major_locator=LogLocator(numticks=5), minor_locator=NullLocator())
    figure.supxlabel(literal(xlabel), size="medium")
    figure.supylabel(literal(ylabel), size="medium")
    if any(named := [name for name in series if name in lines]):
        across = int(np.clip(13 * figure.get_figwidth() // (max(map(len, named)) + 9), 1, 5))
        handles, labels = [lines[name] for name in named], map(literal, named)
        figure.legend(handles, list(labels), loc="outside upper center", ncols=across, frameon=False, fontsize="small")
    return figure


def _with_curves(runs: pd.DataFrame, curve: str) -> pd.DataFrame:
    return runs[~has_diverged(runs) & runs[curve].notna()]


def _counting_diverged(name: str, runs: pd.DataFrame) -> str:
    return f"{name} ({lost} diverged)".strip() if (lost := int(has_diverged(runs).sum())) else name


def _quartiles(name: str, runs: ArrayLike, x: ArrayLike | None) -> np.ndarray:
    """Rows for the places, and for the lower quartile, the median and the upper quartile there."""
    values = np.atleast_2d(np.asarray(runs, dtype=float))
    spent = np.atleast_2d(np.arange(1, values.shape[1] + 1) if x is None else np.asarray(x))
    if values.ndim != 2 or spent.shape[1] != values.shape[1] or len(spent) not in (1, len(values)):
        raise ValueError(f"{name} needs curves of runs by steps and an x for each step, not {values.shape}")
    if (spent == spent[0]).all():
        shown = np.unique(np.linspace(0, values.shape[1] - 1, MOST_POINTS).round().astype(int))
        places, values = spent[0, shown], values[:, shown]
    else:
        # Where the runs have their own places, each counts with its latest value.
        places = np.linspace(spent[:, 0].max(), np.nanmax(spent), MOST_POINTS // 4)
        latest = [np.searchsorted(own, places, side="right") - 1 for own in spent]
        values = np.take_along_axis(values, np.array(latest), axis=1)
    return np.vstack([places, pd.DataFrame(values).quantile([0.25, 0.5, 0.75]).to_numpy()])


def _draw_bands(
    axes: Axes, bands: Mapping[str, np.ndarray], order: list[str], log: bool | None, **style: Any
) -> dict[str, Line2D]:
    lines = {}
    for name, (places, low, median, high) in bands.items():
        (lines[name],) = axes.plot(places, median, **series_style(order.index(name)), **style)
        shade = 0.18 if len(bands) < 6 else 0.08
        axes.fill_between(places, low, high, color=lines[name].get_color(), alpha=shade, linewidth=0)
    medians = [median for band in bands.values() for median in band[2]]
    axes.set_yscale("log" if (spans_decades(medians) if log is None else log) else "linear")
    return lines


def plot_heatmap(table: pd.DataFrame, value: str, x: str, y: str, *, axes: Axes | None = None) -> Figure:
    """The mean of `value` for each pair of two settings. A star marks a cell in which some runs diverged.

    Example:
        >>> runs = jswarm.sweep(lambda key, a, b: a * b, 1, {"a": [1.0, 2.0], "b": [1.0, 100.0]})
        >>> jswarm.plot_heatmap(runs, "value", x="a", y="b").savefig("heatmap.png")
    """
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
    axes.set(xlabel=literal(readable(x)), ylabel=literal(readable(y)))
    axes.grid(False)
    figure.colorbar(image, ax=axes, label=literal(f"mean {readable(value)}"))
    return figure


def plot_accuracy_against_size(
    table: pd.DataFrame, accuracy: str, size: str, *, by: Names | None = None, axes: Axes | None = None
) -> Figure:
    """Mean accuracy against mean size, with intervals, for each setting.

    A `size` that is itself a setting, or columns that hold an entry for each width, give a line; else a point.

    Example:
        >>> runs = jswarm.sweep(lambda key, units: 1 - 1 / units, 1, {"units": [2.0, 4.0]})
        >>> jswarm.plot_accuracy_against_size(runs, "value", "units").savefig("sizes.png")
    """
    require_columns(table, [accuracy, size])
    is_axis = size in table.attrs.get("settings", ())
    if table[accuracy].dtype == object:
        table = table.explode([accuracy, size] if table[size].dtype == object else accuracy)
        table, is_axis = table.astype({accuracy: float, size: float}), True
    figure, axes = open_axes(axes)
    marks = {}
    for index, (name, runs) in enumerate(split_series(table, by, apart_from=[size]).items()):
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
    axes.set(xlabel=literal(readable(size)), ylabel=literal(readable(accuracy)))
    if spans_decades(table[size]) and table[size].min() > 0:
        axes.set_xscale("log")
    elif (table[size] % 1 == 0).all():
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(axes, marks)
    return figure


def split_series(table: pd.DataFrame, by: Names | None, apart_from: Collection[str] = ()) -> dict[str, pd.DataFrame]:
    """The runs of each line of a picture, under its label."""
    columns = [name for name in setting_columns(table, by) if name not in apart_from]
    columns = varying_columns(table, columns) if by is None else columns
    return {name_setting(setting, readable): runs for setting, runs in split_table(table, columns)}


def _levels(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    codes, levels = pd.factorize(column, sort=column.dtype.kind in "iuf", use_na_sentinel=False)
    return codes, [literal(f"{level:.4g}" if isinstance(level, float) else str(level)) for level in levels]


def _margins(points: pd.DataFrame, name: str) -> np.ndarray:
    return np.abs(points[[f"{name}_low", f"{name}_high"]].to_numpy().T - points[name].to_numpy())
