"""The rule of Tu, Zhan and Han (2010): fold a constant unit into the bias, or merge two correlated ones."""

from collections.abc import Sequence
from typing import Any

from jswarm.core.struct import Struct
from jswarm.pruning.arrays import Array, namespace, put, while_loop
from jswarm.pruning.regression import Regression


class Thresholds(Struct):
    """When a cut is allowed: `merge_above` is the paper's h1 and `fold_below` its h2, a sum over the rows."""

    merge_above: Any
    fold_below: Any
    absolute: Any = False


def unit_covariance(covariances: Sequence[Array], entries: Sequence[Array]) -> Array:
    """The covariance of whole units: the mean over their readers and, for channels, over the positions read."""
    pairs = zip(covariances, entries, strict=True)
    return sum(matrix[inputs[:, None, :], inputs[None, :, :]].mean(-1) for matrix, inputs in pairs) / len(entries)


def correlations(covariance: Array) -> Array:
    """Pearson's correlations (eq. 7), and zero for a constant unit."""
    xp, variance = namespace(covariance), covariance.diagonal()
    inverse = 1 / xp.sqrt(xp.where(variance > 0, variance, xp.inf))
    return xp.clip(covariance * inverse[:, None] * inverse[None, :], -1, 1)


def pair_scores(
    regressions: Sequence[Regression], entries: Sequence[Array], alive: Array, thresholds: Thresholds
) -> Array:
    """Entry `(j, i)` ranks merging `j` into an earlier unit `i`, and `(j, j)` folding `j`; -inf forbids the cut."""
    xp, covariance = namespace(alive), unit_covariance([each.moments.covariance for each in regressions], entries)
    spread = covariance.diagonal() * regressions[0].moments.count  # eq. 6
    flat, correlation = spread < thresholds.fold_below, correlations(covariance)
    correlation = xp.where(thresholds.absolute, abs(correlation), correlation)
    partners = alive & ~flat
    allowed = xp.tril(partners[:, None] & partners[None, :] & (correlation > thresholds.merge_above), -1)
    folds = xp.where(alive & flat, 3 - spread / xp.where(flat, thresholds.fold_below, 1), -xp.inf)
    scores = xp.where(xp.eye(len(alive), dtype=bool), folds[:, None], xp.where(allowed, correlation, -xp.inf))
    return xp.where(alive.sum() > 1, scores, -xp.inf)


def merge(regression: Regression, entries: Array, kernel: Array, unit: Any, partner: Any, due: Any) -> Array:
    """`kernel` with the weights of `unit` moved onto `partner` (eq. 8), or only dropped if the two are the same.

    Nothing changes unless the cut is `due`. The biases of eq. 9 and 10 are `regression.shift` of the result.
    """
    xp, covariance, gone, kept = regression.xp, regression.moments.covariance, entries[unit], entries[partner]
    variance = covariance[kept, kept].sum()
    slope = covariance[gone, kept].sum() / xp.where(due & (unit != partner) & (variance > 0), variance, xp.inf)
    kernel = put(kernel, kept, kernel[kept] + slope * kernel[gone])
    return put(kernel, gone, xp.where(due, 0, kernel[gone]))


def merge_pairs(
    regressions: Sequence[Regression], entries: Sequence[Array], alive: Array, width: Any, thresholds: Thresholds
) -> tuple[Array, list[tuple[Array, Array]]]:
    """Cuts until `width` units are left or no cut is allowed. Returns the mask, and each reader's kernel and shift."""
    xp, scores = namespace(alive), pair_scores(regressions, entries, alive, thresholds)

    def going(state: Any) -> Array:
        alive, best, _ = state
        return (alive.sum() > width) & (best.max() > -xp.inf)

    def step(state: Any) -> Any:
        # A unit's best score is refreshed only when it leads, so a step reads one row and not the matrix.
        alive, best, kernels = state
        unit = best.argmax()
        row = xp.where(alive, scores[unit], -xp.inf)
        due = row.max() >= best[unit]
        kernels = [merge(*each, unit, row.argmax(), due) for each in zip(regressions, entries, kernels, strict=True)]
        return put(alive, unit, ~due), put(best, unit, xp.where(due, -xp.inf, row.max())), kernels

    start = alive.copy(), scores.max(1), [regression.kernel.copy() for regression in regressions]
    alive, _, kernels = while_loop(xp, going, step, start)
    return alive, [(kernel, each.shift(kernel)) for each, kernel in zip(regressions, kernels, strict=True)]
