"""The figures that compare methods in a paper. Each returns a Matplotlib figure, or draws on the `axes` given."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from jswarm.plots.figures import COLOURS, add_legend, literal, new_figure, open_axes, readable, series_style
from jswarm.plots.sweeps import MOST_POINTS, split_series
from jswarm.sweeps.problems import first_hits
from jswarm.sweeps.results import TARGETS
from jswarm.sweeps.statistics import WITHOUT, Names, name_setting, require_columns

_VERDICT_COLOURS = {"helps": COLOURS[0], "hurts": COLOURS[1]}


def plot_targets(
    table: pd.DataFrame,
    targets: ArrayLike = TARGETS,
    *,
    by: Names | None = "method",
    curve: str = "error_curve",
    x: str = "evaluation_curve",
    axes: Axes | None = None,
) -> Figure:
    """For each method, the share of all pairs of a run and a target that were reached, against the evaluations.

    The arguments are those of `running_time`. The default targets are COCO's 51, from 100 down to 1e-8.

    Example:
        >>> import pandas as pd
        >>> runs = pd.DataFrame({"seed": 0, "method": "a", "error_curve": [[5, 0]], "evaluation_curve": [[10, 20]]})
        >>> jswarm.plot_targets(runs).savefig("targets.pdf")
    """
    found = {name: first_hits(runs, targets, curve, x) for name, runs in split_series(table, by).items()}
    last = max(ends.max() for _, ends in found.values())
    spent = np.geomspace(max(1, min(last / 10, *(hits.min() for hits, _ in found.values()))), last, MOST_POINTS)
    figure, axes = open_axes(axes)
    lines = {}
    for index, (name, (hits, _)) in enumerate(found.items()):
        reached = 100 * np.searchsorted(np.sort(hits, axis=None), spent, side="right") / hits.size
        (lines[f"{name} ({reached[-1]:.0f}%)"],) = axes.plot(spent, reached, **series_style(index))
    axes.set(xscale="log", xlabel=readable(x), ylabel="targets reached, %", ylim=(0, None))
    add_legend(axes, dict(sorted(lines.items(), key=lambda item: -np.asarray(item[1].get_ydata())[-1])))
    return figure


def plot_ranks(ranking: pd.DataFrame, *, axes: Axes | None = None) -> Figure:
    """The critical-difference diagram of what `rank` returns. A bar joins methods that do not differ clearly.

    Example:
        >>> runs = jswarm.sweep(lambda key, shift: jax.random.uniform(key) + shift, 6, {"shift": [1.0, 0.0]})
        >>> jswarm.plot_ranks(jswarm.rank(runs, "value", better="lower")).savefig("ranks.svg")
    """
    require_columns(ranking, ["method", "mean_rank", "critical_difference", "friedman_p"])
    ranking = ranking.sort_values("mean_rank")
    ranks, count = ranking["mean_rank"].to_numpy(), len(ranking)
    critical, p = ranking["critical_difference"].iloc[0], ranking["friedman_p"].iloc[0]
    # Nemenyi's test is read only once Friedman's has found any difference.
    reach = np.searchsorted(ranks, ranks + (critical if p < 0.05 else np.inf), side="right") - 1
    bars = [(first, last) for first, last in enumerate(reach) if last > max(first, reach[first - 1] if first else 0)]
    top, left = 0.45 * len(bars) + 0.8, (count + 1) // 2
    figure, axes = open_axes(axes or new_figure(6.4, 1.0 + 0.3 * (top + left)).subplots())
    for bar, (first, last) in enumerate(bars, start=1):
        axes.plot(ranks[[first, last]], [0.45 * bar] * 2, color="black", linewidth=3, solid_capstyle="round", zorder=3)
    for place, (name, rank) in enumerate(zip(ranking["method"], ranks, strict=True)):
        level, edge, side = (top + place, 0.9, -1) if place < left else (top + count - 1 - place, count + 0.1, 1)
        axes.plot([rank, rank, edge], [0, level, level], color=COLOURS[0], linewidth=1, clip_on=False)
        text, align = f"{textwrap.fill(literal(name), 28)} ({rank:.2f})", "right" if side < 0 else "left"
        axes.annotate(
            text, (edge, level), (4 * side, 0), textcoords="offset points", ha=align, va="center", size="small"
        )
    axes.set(
        xlim=(0.9, count + 0.1), ylim=(top + left - 0.5, 0), xticks=range(1, count + 1, count // 16 + 1), yticks=[]
    )
    axes.set_title(f"mean rank (critical difference {critical:.2f}, Friedman's p = {p:.1g})", size="medium")
    axes.spines[["left", "bottom"]].set_visible(False)
    axes.spines["top"].set_visible(True)
    axes.xaxis.tick_top()
    axes.grid(False)
    return figure


def plot_effects(effects: pd.DataFrame, *, axes: Axes | None = None) -> Figure:
    """What leaving out each part does, from `Ablation.effects`: the mean change, its interval and the verdict.

    Example:
        >>> ablation = jswarm.ablate(lambda key, part: jax.random.uniform(key) - part, ["part"], seeds=6)
        >>> jswarm.plot_effects(ablation.effects("value", better="lower")).savefig("effects.pdf")
    """
    require_columns(effects, [WITHOUT, "difference", "difference_low", "difference_high", "the_part"])
    figure, axes = open_axes(axes or new_figure(6.4, 1.0 + 0.3 * len(effects)).subplots())
    columns, names = list(effects.columns[: list(effects.columns).index(WITHOUT) + 1]), []
    for place, (_, row) in enumerate(effects.iterrows()):
        colour = _VERDICT_COLOURS.get(row["the_part"], "grey")
        axes.plot([row["difference_low"], row["difference_high"]], [place, place], color=colour)
        axes.plot(row["difference"], place, "o", color=colour)
        names.append(literal(name_setting(row[columns].to_dict(), readable)))
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names, size="small")
    verdicts = [f"the part {word}" if word in _VERDICT_COLOURS else word for word in effects["the_part"]]
    beside = axes.secondary_yaxis("right")
    beside.set_ticks(range(len(names)), verdicts, size="small")
    beside.spines["right"].set_visible(False)
    beside.tick_params(length=0)
    axes.set(
        ylim=(len(names) - 0.5, -0.5), xlabel=f"change in {literal(readable(effects.attrs.get('value', 'value')))}"
    )
    return figure
