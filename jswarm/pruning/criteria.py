"""The plain criteria that the default is compared with. Each scores all units at once, and the highest stay."""

from collections.abc import Mapping, Sequence
from typing import Any

from jswarm.pruning.arrays import Array, cho_solve, cholesky, namespace, plus_diagonal
from jswarm.pruning.regression import Regression
from jswarm.pruning.structure import Structure

CRITERIA = ("default", "pairs", "magnitude", "sensitivity", "weight_decay", "random")
BLIND = ("magnitude", "random")  # these choose without data
WEIGHTED = ("default", "sensitivity")  # these weigh a layer's errors by their effect on the model's outputs


def check_criterion(criterion: str) -> None:
    if criterion not in CRITERIA:
        raise ValueError(f"unknown criterion {criterion!r}; choose from {', '.join(CRITERIA)}")


def magnitude(structure: Structure, group: int, leaves: Mapping[str, Array], xp: Any) -> Array:
    """The squared norm of the kernel entries that go into and out of each unit."""
    total, axes = xp.zeros(structure.widths[group], xp.float32), dict(structure.axes)
    for path in dict.fromkeys(layer.kernel for layer in structure.layers):
        for index, axis in enumerate(axes[path]):
            if group in axis.groups:
                squares = xp.moveaxis(xp.asarray(leaves[path], xp.float32), index, 0).reshape(axis.size, -1) ** 2
                total += squares.sum(1)[axis.entries(group)].sum(1)
    return total


def sensitivity(regression: Regression, entries: Array) -> Array:
    """The first-order Taylor estimate of the squared change in the outputs when a unit is set to zero."""
    moments, kernel = regression.moments, regression.weighted(regression.kernel)[entries]
    mean = moments.mean[entries]
    second = moments.covariance[entries[:, :, None], entries[:, None, :]] + mean[:, :, None] * mean[:, None, :]
    return (kernel * (second @ kernel)).sum((1, 2))


def weight_decay(regression: Regression, entries: Array) -> Array:
    """The squared norm of a unit's outgoing weights, once the layer is fitted again with weight decay.

    The decay is a tenth of the inputs' mean variance, and the fit is solved exactly.
    """
    xp, alive = regression.xp, regression.alive
    covariance = xp.where(alive[:, None] & alive[None, :], regression.moments.covariance, 0)
    decay = 0.1 * xp.trace(covariance) / alive.sum().astype(covariance.dtype) + 1e-30
    decayed = cho_solve(cholesky(plus_diagonal(covariance, decay)), covariance @ regression.kernel)
    return xp.sum(decayed[entries] ** 2, (1, 2))


def summed_scores(regressions: Sequence[Regression], entries: Sequence[Array], criterion: str) -> Array:
    score = sensitivity if criterion == "sensitivity" else weight_decay
    return sum(score(*each) for each in zip(regressions, entries, strict=True))


def keep_highest(scores: Array, alive: Array, width: Any) -> Array:
    xp = namespace(alive)
    order = xp.argsort(xp.where(alive, -xp.nan_to_num(scores), xp.inf), stable=True)
    return alive & (xp.argsort(order) < width)
