"""The rule of Tu, Zhan and Han (2010): fold a constant unit into the bias, or merge two correlated ones."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.struct import Struct
from jswarm.pruning.regression import Regression


class Thresholds(Struct):
    """When a cut is allowed: `merge_above` is the paper's h1 and `fold_below` its h2, a sum over the rows."""

    merge_above: Any
    fold_below: Any
    absolute: Any = False


def unit_covariance(covariance: jax.Array, entries: jax.Array) -> jax.Array:
    """The covariance of whole units: for channels, the mean over the positions at which they are read."""
    return covariance[entries[:, None, :], entries[None, :, :]].mean(-1)


def correlations(covariance: jax.Array) -> jax.Array:
    """Pearson's correlations (eq. 7), and zero for a constant unit."""
    deviation = jnp.sqrt(jnp.diagonal(covariance))
    inverse = jnp.where(deviation > 0, 1 / deviation, 0)
    return jnp.clip(covariance * inverse[:, None] * inverse[None, :], -1, 1)


def pair_scores(
    regressions: Sequence[Regression], entries: Sequence[jax.Array], alive: jax.Array, thresholds: Thresholds
) -> jax.Array:
    """Entry `(j, i)` ranks merging `j` into an earlier unit `i`, and `(j, j)` folding `j`; -inf forbids the cut."""
    moments = [regression.moments for regression in regressions]
    parts = [unit_covariance(each.covariance, inputs) for each, inputs in zip(moments, entries, strict=True)]
    covariance = jnp.mean(jnp.stack(parts), 0)
    spread = jnp.diagonal(covariance) * moments[0].count  # eq. 6
    flat = (spread < thresholds.fold_below) | (spread == 0) & (thresholds.fold_below > 0)
    correlation = correlations(covariance)
    correlation = jnp.where(thresholds.absolute, abs(correlation), correlation)
    partners = alive & ~flat
    allowed = jnp.tril(partners[:, None] & partners[None, :] & (correlation > thresholds.merge_above), -1)
    folds = jnp.where(alive & flat, 3 - spread / thresholds.fold_below, -jnp.inf)
    scores = jnp.where(jnp.eye(len(alive), dtype=bool), folds[:, None], jnp.where(allowed, correlation, -jnp.inf))
    return jnp.where(alive.sum() > 1, scores, -jnp.inf)


def merge(regression: Regression, entries: jax.Array, kernel: jax.Array, unit: Any, partner: Any) -> jax.Array:
    """`kernel` with the weights of `unit` moved onto `partner` (eq. 8), or only dropped if the two are the same.

    The biases of eq. 9 and 10 are `regression.shift` of the result.
    """
    covariance, gone, kept = regression.moments.covariance, entries[unit], entries[partner]
    variance = covariance[kept, kept].sum()
    slope = jnp.where((unit != partner) & (variance > 0), covariance[gone, kept].sum() / variance, 0)
    return kernel.at[kept].add(slope * kernel[gone]).at[gone].set(0)


def merge_pairs(
    regressions: Sequence[Regression],
    entries: Sequence[jax.Array],
    alive: jax.Array,
    width: Any,
    thresholds: Thresholds,
) -> tuple[jax.Array, list[tuple[jax.Array, jax.Array]]]:
    """Cuts until `width` units are left or no cut is allowed. Returns the mask, and each reader's kernel and shift."""
    scores = pair_scores(regressions, entries, alive, thresholds)

    def going(state: Any) -> jax.Array:
        alive, best, _ = state
        return (alive.sum() > width) & (best.max() > -jnp.inf)

    def step(state: Any) -> Any:
        # A unit's best score is refreshed only when it leads, so a step reads one row and not the matrix.
        alive, best, kernels = state
        unit = jnp.argmax(best)
        row = jnp.where(alive, scores[unit], -jnp.inf)
        due = row.max() >= best[unit]

        def cut(kernels: list[jax.Array]) -> list[jax.Array]:
            return [merge(*each, unit, jnp.argmax(row)) for each in zip(regressions, entries, kernels, strict=True)]

        kernels = jax.lax.cond(due, cut, list, kernels)
        return alive.at[unit].set(~due), best.at[unit].set(jnp.where(due, -jnp.inf, row.max())), kernels

    start = alive, scores.max(1), [regression.kernel for regression in regressions]
    alive, _, kernels = jax.lax.while_loop(going, step, start)
    return alive, [(kernel, each.shift(kernel)) for each, kernel in zip(regressions, kernels, strict=True)]
