"""Sets of points that trade several losses off: who dominates whom, which to keep, and the volume that they cover."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jswarm.core.struct import Struct

_MOST_SLICED = 50_000_000


class Tradeoffs(Struct):
    """Flat points (rows, dimensions) with their losses (rows, objectives) and violations (rows,).

    An empty row, or one whose losses are not finite, has an infinite violation.
    """

    points: jax.Array
    losses: jax.Array
    violation: jax.Array

    @classmethod
    def of(cls, points: jax.Array, losses: jax.Array, violation: jax.Array) -> "Tradeoffs":
        works = jnp.isfinite(losses).all(axis=1) & ~jnp.isnan(violation)
        return cls(
            points=points, losses=jnp.where(works[:, None], losses, 0), violation=jnp.where(works, violation, jnp.inf)
        )

    def __getitem__(self, rows: object) -> "Tradeoffs":
        return jax.tree.map(lambda values: values[rows], self)

    def dominates(self, other: "Tradeoffs") -> jax.Array:
        """Whether each row breaks the constraints less, or as little and is better in one loss and worse in none."""
        no_worse, better = self.violation == other.violation, jnp.array(False)
        for place in range(self.losses.shape[-1]):
            no_worse &= self.losses[..., place] <= other.losses[..., place]
            better |= self.losses[..., place] < other.losses[..., place]
        return (self.violation < other.violation) | (no_worse & better)


def select(candidates: Tradeoffs, size: int) -> tuple[Tradeoffs, jax.Array]:
    """At most `size` undominated candidates, and how many. The rows after those are empty.

    First come the best in each loss, and then always the one that is furthest ahead of all those chosen, counting
    only the losses in which it is ahead. So any first part of the result is spread over the whole front.
    """
    alive = jnp.isfinite(candidates.violation) & ~candidates[:, None].dominates(candidates[None, :]).any(axis=0)
    low = jnp.min(candidates.losses, axis=0, where=alive[:, None], initial=jnp.inf)
    high = jnp.max(candidates.losses, axis=0, where=alive[:, None], initial=-jnp.inf)
    scaled = jnp.where(alive[:, None], (candidates.losses - low) / jnp.where(high > low, high - low, 1), 0).T
    ends = jnp.where(alive, scaled + 1e-3 * scaled.sum(axis=0), jnp.inf).argmin(axis=1)

    def take(lead: jax.Array, place: jax.Array) -> tuple[jax.Array, Any]:
        end = ends[jnp.minimum(place, len(ends) - 1)]
        row = jnp.where(lead[end] > 0, end, lead.argmax())
        ahead = sum(jnp.square(jnp.maximum(losses[row] - losses, 0)) for losses in scaled)
        return jnp.minimum(lead, ahead), (row, lead[row] > 0)

    _, (rows, filled) = jax.lax.scan(take, jnp.where(alive, jnp.inf, 0).astype(scaled.dtype), jnp.arange(size))
    chosen = candidates[rows]
    return chosen.replace(violation=jnp.where(filled, chosen.violation, jnp.inf)), filled.sum(dtype=jnp.int32)


def hypervolume(losses: ArrayLike, reference: ArrayLike) -> jax.Array | np.floating:
    """The exact volume that these points dominate, up to `reference`; more is better. It can be traced.

    Args:
        losses: (points, objectives). Points that are dominated, NaN or beyond the reference add nothing.
        reference: The worst value of interest of each loss, or one for all.

    >>> print(jswarm.hypervolume([[1, 3], [2, 1]], reference=[4, 4]))
    7.0
    """
    xp = jnp if any(isinstance(value, jax.core.Tracer) for value in (losses, reference)) else np
    points, corner = xp.asarray(losses, float), xp.asarray(reference, float)
    if points.ndim != 2 or points.shape[1] < 2 or corner.shape not in ((), points.shape[1:]):
        raise ValueError(
            f"losses are (points, objectives) and the reference one point, not {points.shape} and {corner.shape}"
        )
    if len(points) ** (points.shape[1] - 1) > _MOST_SLICED:
        raise ValueError(
            f"{len(points):,} points are too many in {points.shape[1]} objectives; the package moocore takes more"
        )
    boxes = xp.where((points < corner).all(axis=1, keepdims=True), corner - points, 0)
    boxes = boxes[xp.argsort(-boxes[:, 0])]
    # The union of boxes with a corner at 0. Each axis but the last two is cut into slabs, at the boxes' ends.
    heights, slabs = boxes[:, 1], []
    for sides in boxes.T[2:]:
        levels = xp.sort(sides)
        heights = xp.where(sides >= levels[:, None], heights[..., None, :], 0)
        slabs.append(xp.diff(levels, prepend=0))
    tallest = np.maximum.accumulate(heights, axis=-1) if xp is np else jax.lax.cummax(heights, heights.ndim - 1)
    volume = tallest @ -xp.diff(boxes[:, 0], append=0)
    for widths in reversed(slabs):
        volume = volume @ widths
    return volume
