"""The plain criteria that the default is compared with. Each scores all units at once, and the highest stay."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.pruning.regression import Regression
from jswarm.pruning.structure import Structure

CRITERIA = ("default", "pairs", "magnitude", "sensitivity", "weight_decay", "random")


def check_criterion(criterion: str) -> None:
    if criterion not in CRITERIA:
        raise ValueError(f"unknown criterion {criterion!r}; choose from {', '.join(CRITERIA)}")


def magnitude(structure: Structure, group: int, leaves: Mapping[str, jax.Array]) -> jax.Array:
    """The squared norm of the kernel entries that go into and out of each unit."""
    total, axes = jnp.zeros(structure.widths[group], jnp.float32), dict(structure.axes)
    for path in dict.fromkeys(layer.kernel for layer in structure.layers):
        for index, axis in enumerate(axes[path]):
            if group in axis.groups:
                squares = jnp.moveaxis(leaves[path].astype(jnp.float32), index, 0).reshape(axis.size, -1) ** 2
                total += squares.sum(1)[axis.entries(group)].sum(1)
    return total


def sensitivity(regression: Regression, entries: jax.Array) -> jax.Array:
    """The first-order Taylor estimate of the squared change in the outputs when a unit is set to zero."""
    moments, kernel = regression.moments, regression.weighted(regression.kernel)[entries]
    mean = moments.mean[entries]
    second = moments.covariance[entries[:, :, None], entries[:, None, :]] + mean[:, :, None] * mean[:, None, :]
    return jnp.sum(kernel * (second @ kernel), (1, 2))


def weight_decay(regression: Regression, entries: jax.Array) -> jax.Array:
    """The squared norm of a unit's outgoing weights, once the layer is fitted again with weight decay.

    The decay is a tenth of the inputs' mean variance, and the fit is solved exactly.
    """
    alive = regression.alive
    covariance = jnp.where(alive[:, None] & alive[None, :], regression.moments.covariance, 0)
    decay = 0.1 * jnp.trace(covariance) / alive.sum().astype(covariance.dtype) + 1e-30
    matrix = covariance + decay * jnp.eye(len(alive), dtype=covariance.dtype)
    decayed = jax.scipy.linalg.solve(matrix, covariance @ regression.kernel, assume_a="pos")
    return jnp.sum(decayed[entries] ** 2, (1, 2))


def summed_scores(regressions: Sequence[Regression], entries: Sequence[jax.Array], criterion: str) -> jax.Array:
    score = sensitivity if criterion == "sensitivity" else weight_decay
    return jnp.stack([score(*each) for each in zip(regressions, entries, strict=True)]).sum(0)


def keep_highest(scores: jax.Array, alive: jax.Array, width: Any) -> jax.Array:
    order = jnp.argsort(jnp.where(alive, -jnp.nan_to_num(scores), jnp.inf))
    return alive & (jnp.argsort(order) < width)
