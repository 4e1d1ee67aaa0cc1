"""The picture of a front of trade-offs."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jswarm.plots.figures import COLOURS, add_legend, literal, new_figure, open_axes

_MARKERS = "osD^v"


def plot_front(fronts: Any, names: Sequence[str] | None = None) -> Figure:
    """The losses of a front against each other, in a panel for each pair.

    Args:
        fronts: A result of `pareto`, an array (points, objectives), or a dict of several by their labels.
        names: A label for each loss.

    >>> jswarm.plot_front([[1, 9], [2, 4], [6, 3]], names=["units", "error"]).savefig("front.png")
    """
    given = fronts if isinstance(fronts, Mapping) else {"": fronts}
    losses = {str(label): np.asarray(getattr(front, "losses", front), float) for label, front in given.items()}
    shapes = {points.shape[1:] for points in losses.values()}
    if len(shapes) != 1 or len(shape := min(shapes)) != 1 or not 2 <= shape[0] <= 6:
        raise ValueError(f"each front must be (points, 2 to 6 objectives), not {[p.shape for p in losses.values()]}")
    names = names or [f"loss {place + 1}" for place in range(shape[0])]
    if len(names) != shape[0]:
        raise ValueError(f"the front has {shape[0]} losses, but there are {len(names)} names")
    pairs = list(combinations(range(len(names)), 2))
    rows, columns = -(-len(pairs) // 3), min(len(pairs), 3)
    figure = new_figure() if len(pairs) == 1 else new_figure(3.6 * columns, 3.3 * rows)
    for panel, (across, up) in enumerate(pairs, start=1):
        axes, artists = open_axes(figure.add_subplot(rows, columns, panel))[1], {}
        for index, (label, points) in enumerate(losses.items()):
            x, y = points[np.argsort(points[:, across])][:, [across, up]].T
            colour, marker = COLOURS[index % len(COLOURS)], _MARKERS[index % len(_MARKERS)]
            artists[label] = axes.scatter(x, y, s=16, color=colour, marker=marker, alpha=0.8, linewidths=0)
            if len(pairs) == 1:
                # The edge of what the points dominate. A straight line would promise points that may not exist.
                axes.step(x, np.fmin.accumulate(y), where="post", color=colour, linewidth=0.7, alpha=0.5)
        axes.set(xlabel=literal(names[across]), ylabel=literal(names[up]))
        if panel == 1:
            add_legend(axes, artists)
    return figure
