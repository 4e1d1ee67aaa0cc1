"""Pictures of pruning: accuracy against size, and which units of a layer resemble each other."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from operator import itemgetter
from typing import Any, Literal

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform

from jswarm.plots.figures import add_legend, literal, new_figure, open_axes, series_style
from jswarm.pruning.amounts import cuttable_layers
from jswarm.pruning.batches import in_batches, length
from jswarm.pruning.moments import Moments, Sample
from jswarm.pruning.pairs import correlations, unit_covariance
from jswarm.pruning.pruner import Pruner
from jswarm.pruning.sensitivity import Sensitivity
from jswarm.pruning.subject import Subject
from jswarm.pruning.walk import Cutter

_BATCH = 500
_MOST_TICKS = 40
_MEASURING = ("skip", "low_rank", "logits", "memory", "progress", "eval_kwargs")


def plot_pruning_curve(
    model: Any,
    variables: Any,
    x: Any,
    test: tuple[Any, Any],
    *,
    keep: Sequence[float] = (0.75, 0.5, 0.35, 0.2, 0.1),
    criteria: Sequence[str] | Mapping[str, Mapping[str, Any]] = ("default", "magnitude"),
    size: Literal["parameters", "multiply_adds", "bytes"] = "parameters",
    score: Callable[[np.ndarray, np.ndarray], float] | None = None,
    axes: Axes | None = None,
) -> Figure:
    """Prunes a model to several sizes, and draws the score of each on held-out data, with no retraining.

    Args:
        model: As for `prune`.
        variables: Likewise; None if the model holds its weights.
        x: The inputs that `prune` takes its statistics from.
        test: Held-out inputs and targets.
        keep: The fractions of units to keep. The whole model is always drawn too.
        criteria: A line for each: names of criteria, or a dict from a line's label to arguments of `prune`.
        size: What the horizontal axis counts.
        score: A function of the outputs and the targets. By default accuracy, which needs whole-number labels.
        axes: Where to draw, if not in a new figure.

    >>> x, params = np.random.default_rng(0).normal(size=(20, 3)), {"in": np.eye(3), "out": np.eye(3)}
    >>> figure = jswarm.plot_pruning_curve(lambda w, x: x @ w["in"] @ w["out"], params, x, (x, x.argmax(1)), keep=[])
    >>> figure.axes[0].lines[0].get_xydata().tolist()
    [[18.0, 1.0]]
    """
    if size not in ("parameters", "multiply_adds", "bytes"):
        raise ValueError(f"size must be 'parameters', 'multiply_adds' or 'bytes', not {size!r}")
    inputs, targets = (
        jax.tree.map(np.asarray, test[0], is_leaf=lambda node: isinstance(node, list)),
        np.asarray(test[1]),
    )
    if length(inputs) != len(targets) or not len(targets):
        raise ValueError(f"test has {length(inputs)} inputs and {len(targets)} targets")
    if score is None and (targets.dtype.kind not in "iub" or targets.ndim != 1):
        raise ValueError("accuracy needs one whole-number label for each row; pass score= for other targets")
    names = [criteria] if isinstance(criteria, str) else criteria
    lines = names if isinstance(names, Mapping) else {name: {"criterion": name} for name in names}
    x = list(map(copy.deepcopy, x)) if isinstance(x, Iterator) else x
    pruners: dict[str, Pruner] = {}

    def point(fraction: float, options: Mapping[str, Any]) -> tuple[int, float]:
        measuring = {name: value for name, value in options.items() if name in _MEASURING}
        if repr(measuring) not in pruners:
            pruners[repr(measuring)] = Pruner(model, variables, x, **measuring)
        small = pruners[repr(measuring)].prune(
            keep=fraction, **{n: v for n, v in options.items() if n not in measuring}
        )
        predict = jax.jit(lambda small, x: small.predict(x))
        outputs = np.concatenate([predict(small, batch) for batch in in_batches(inputs, _BATCH)])
        return getattr(small.report, size).after, (score or _accuracy)(outputs, targets)

    figure, axes = open_axes(axes)
    drawn = {}
    for index, (label, options) in enumerate(lines.items()):
        sizes, scores = zip(*(point(fraction, options) for fraction in sorted({*keep, 1.0})), strict=True)
        (drawn[label],) = axes.plot(sizes, scores, marker="o", markersize=4, **series_style(index))
    axes.set(xscale="log", xlabel=size.replace("_", "-"), ylabel="score" if score else "accuracy")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())
    if score is None:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(axes, drawn)
    return figure


def plot_correlations(
    model: Any,
    variables: Any,
    x: Any,
    layer: str | None = None,
    *,
    eval_kwargs: Mapping[str, Any] | None = None,
    axes: Axes | None = None,
) -> Figure:
    """The correlations between a layer's units on `x`, as the next layer reads them; by default the first layer's.

    Similar units are drawn side by side, so a block on the diagonal is a set that pruning can thin out.

    >>> x, params = np.random.default_rng(0).normal(size=(20, 1)), {"in": np.ones((1, 2)), "out": np.ones((2, 1))}
    >>> figure = jswarm.plot_correlations(lambda w, x: x @ w["in"] @ w["out"], params, x)
    >>> figure.axes[0].images[0].get_array().round(3).tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """
    subject = Subject.of(model, variables, x, eval_kwargs)
    structure = subject.structure
    named = structure.layers if layer is None else cuttable_layers(structure, layer)
    groups = [group for each in named for group in each.units.groups if structure.readers_of(group)]
    if not groups:
        raise ValueError("this model has no layer that can be cut")
    rows = [batch for bucket in subject.buckets for batch in in_batches(bucket.rows, bucket.size)]
    cutter = Cutter(structure, Sample(subject.computation, rows, np), Sensitivity({}, 1))
    ((group, moments),) = cutter.survey(subject.leaves, groups[:1])
    parts = [(reader, part) for reader in moments for part in range(reader.parts)]
    covariances = [reduce(Moments.merged, jax.tree.map(itemgetter(part), moments[r])).covariance for r, part in parts]
    matrix = correlations(unit_covariance(covariances, [reader.inputs.entries(group) for reader, _ in parts]))
    order = leaves_list(linkage(squareform(1 - abs(matrix), checks=False), "average"))

    axes = axes or new_figure(5.4, 4.4).subplots()
    figure: Any = axes.get_figure(root=True)
    image = axes.imshow(matrix[np.ix_(order, order)], cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    figure.colorbar(image, ax=axes, label="correlation")
    axes.set_title(literal(structure.groups[group].name))
    axes.tick_params("x", labelrotation=90)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_label_text("unit" if len(order) <= _MOST_TICKS else "units, sorted by likeness")
        if len(order) <= _MOST_TICKS:
            axis.set_ticks(range(len(order)), list(map(str, order)), fontsize="x-small")
        else:
            axis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _accuracy(outputs: np.ndarray, labels: np.ndarray) -> float:
    outputs = outputs.reshape(len(labels), -1)
    guesses = outputs.argmax(1) if outputs.shape[1] > 1 else outputs[:, 0] > 0
    return float(np.mean(guesses == labels))
