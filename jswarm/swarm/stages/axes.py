"""A search along each axis in turn, over its whole range.

After a coarse grid, each batch takes the bottoms of the most promising dips, by parabolas, and the middles of the gaps
that could most easily hide a lower point (Baudis and Posik 2015). On a sum over coordinates one pass finds the minimum.
"""

import jax
import jax.numpy as jnp

from jswarm.core.branching import when
from jswarm.core.struct import Struct, static
from jswarm.core.trees import require_count
from jswarm.swarm.scores import Scores
from jswarm.swarm.shapes import Points, Scalar
from jswarm.swarm.space import Space
from jswarm.swarm.stages.stage import Course, RelayStage

_GRID, _DIPS, _GAPS = 12, 2, 2
_TESTS = 2


class Scan(Struct):
    """The search along one axis.

    Attributes:
        axis: Which; -1 while it tests whether the loss is a sum over coordinates.
        batch: The values to try next; in the test, `corners` are the points.
        values: Those tried so far, in order and padded with infinity; `heights` has their losses above `base`.
        quota: The most values that an axis may have.
    """

    wanted: Scalar
    axis: Scalar
    batch: jax.Array
    corners: Points
    values: jax.Array
    heights: jax.Array
    base: Scores
    quota: Scalar


class AxisSearch(RelayStage):
    """See `jswarm.axis_search`."""

    stored_as = "axes"

    most_points: int = static(128)
    only_sums: bool = False

    def __post_init__(self) -> None:
        require_count("points", self.most_points, least=3)

    def most(self, space: Space) -> int:
        return _GRID

    def blank(self, key: jax.Array, course: Course) -> Scan:
        table, zero = jnp.full(self.most_points + _GRID, jnp.inf, course.point.dtype), jnp.int32(0)
        corners = jnp.zeros((3 * _TESTS if self.only_sums else 0, len(course.point)), table.dtype)
        return Scan(
            wanted=zero,
            axis=zero,
            batch=table[:_GRID],
            corners=corners,
            values=table,
            heights=table,
            base=course.score,
            quota=zero,
        )

    def begin(self, key: jax.Array, course: Course, memory: Scan, elsewhere: Points) -> Scan:
        quota = jnp.clip((course.allowed - _GRID) // len(course.point), 3, self.most_points)
        scan = memory.replace(axis=jnp.int32(-1), quota=quota, base=course.score)
        if not self.only_sums:
            return self._next_axis(key, course, scan)
        # Two points share their coordinates out between two others. For a sum, both pairs' losses add up alike.
        swapped = (jnp.arange(len(course.point))[None] >> jnp.arange(_TESTS)[:, None]) % 2 == 0
        far = elsewhere[:_TESTS]
        corners = [far, jnp.where(swapped, far, course.point[None]), jnp.where(swapped, course.point[None], far)]
        return scan.replace(wanted=jnp.int32(3 * _TESTS), corners=jnp.concatenate(corners))

    def points(self, course: Course, memory: Scan, rows: jax.Array) -> Points:
        on_axis = jnp.arange(len(course.point)) == memory.axis
        points = jnp.where(on_axis[None], memory.batch[rows][:, None], course.point[None])
        return jnp.where(memory.axis < 0, memory.corners[rows], points) if self.only_sums else points

    def learn(self, key: jax.Array, course: Course, memory: Scan, scores: Scores, slopes: jax.Array | None) -> Scan:
        heights, new = _heights(scores, memory.base).astype(memory.batch.dtype), jnp.arange(_GRID) < memory.wanted
        values = jnp.concatenate([memory.values[:-_GRID], jnp.where(new, memory.batch, jnp.inf)])
        values, ordered = jax.lax.sort((values, jnp.concatenate([memory.heights[:-_GRID], heights])), num_keys=1)
        scan = self._refined(course, memory.replace(values=values, heights=ordered))
        onward = (scan.wanted == 0) & (memory.axis >= 0)
        if self.only_sums:
            far, one, other = scores.above(memory.base)[: 3 * _TESTS].reshape(3, -1)
            noise = 1e3 * (scores.rounding[:_TESTS] + memory.base.rounding)
            onward |= (memory.axis < 0) & (jnp.abs(far - one - other) <= noise).all() & (far != 0).any()
            scan = scan.replace(wanted=jnp.where(memory.axis < 0, 0, scan.wanted))
        return when(onward, lambda scan: self._next_axis(key, course, scan), scan)

    def _next_axis(self, key: jax.Array, course: Course, scan: Scan) -> Scan:
        space, count = course.space, len(course.point)
        axis = jnp.minimum(scan.axis + 1, count - 1)
        here, reach = course.point[axis], course.state.extent[axis]
        lower, upper, closed = (
            jnp.broadcast_to(part, (count,))[axis] for part in (space.lower, space.upper, space.closed)
        )
        whole = _is_whole(space, axis)
        here, reach = jnp.where(whole, jnp.round(here), here), jnp.where(whole, jnp.maximum(reach, 1), reach)
        near = jnp.clip(here - reach, lower, upper), jnp.clip(here + reach, lower, upper)
        lower, upper = jnp.where(closed, lower, near[0]), jnp.where(closed, upper, near[1])
        size, places = jnp.minimum(scan.quota - 1, _GRID), jnp.arange(_GRID, dtype=here.dtype)
        # The ends, and between them a grid that is shifted at random, lest it keep step with the loss's ripples.
        shift = jnp.where(
            (places > 0) & (places < size - 1), jax.random.uniform(key, (_GRID,), here.dtype, -0.3, 0.3), 0
        )
        grid = jnp.clip(lower + (upper - lower) * ((places + shift) / (size - 1).astype(here.dtype)), lower, upper)
        grid = jnp.where(
            whole, jnp.round(jnp.where(upper - lower <= size, jnp.minimum(jnp.ceil(lower) + places, upper), grid)), grid
        )
        fresh = (places < size) & (grid != here) & jnp.append(True, grid[1:] != grid[:-1])
        table = jnp.full_like(scan.values, jnp.inf)
        return scan.replace(
            # An axis that cannot move costs one point, which keeps the turn going.
            wanted=jnp.where(scan.axis + 1 < count, jnp.maximum(fresh.sum(dtype=jnp.int32), 1), 0),
            axis=axis,
            batch=grid[jnp.nonzero(fresh, size=_GRID)[0]],
            values=table.at[0].set(here),
            heights=table.at[0].set(0),
            base=course.score,
        )

    def _refined(self, course: Course, scan: Scan) -> Scan:
        """The next batch along this axis."""
        tried, whole = jnp.isfinite(scan.values), _is_whole(course.space, scan.axis)
        usable = tried & jnp.isfinite(scan.heights)
        heights = scan.heights - jnp.min(scan.heights, where=usable, initial=0)
        top = jnp.max(heights, where=usable, initial=0)
        heights = jnp.where(usable & (top > 0), heights / top, 1)
        gaps = jnp.diff(scan.values) / course.state.units[scan.axis]
        slopes = jnp.diff(heights) / gaps

        bend = jnp.diff(slopes) / (gaps[1:] + gaps[:-1])
        tilt = slopes[:-1] + bend * gaps[:-1]
        offsets, depths = -tilt / (2 * bend), tilt**2 / (4 * bend)
        # A dip is worth a point if it may go deeper than the lowest so far, allowing for the parabola's error.
        promise = jnp.where((slopes[:-1] < 0) & (slopes[1:] > 0) & tried[2:], 3 * depths - heights[1:-1], -1)
        promise, dips = jax.lax.top_k(jnp.where(depths > 1e-7, promise, -1), _DIPS)
        bottoms = scan.values[1:-1][dips] + offsets[dips] * course.state.units[scan.axis]

        roots = jnp.sqrt(heights + 1e-3)
        wide = tried[1:] & (jnp.diff(scan.values) > jnp.where(whole, 1, 0))
        ease, widest = jax.lax.top_k(jnp.where(wide, gaps / (roots[1:] + roots[:-1]), -1), _GAPS)
        middles = (scan.values[widest] + scan.values[widest + 1]) / 2

        batch = jnp.concatenate([bottoms, middles])
        batch = jnp.where(whole, jnp.round(batch), batch)
        repeats = (batch[:, None] == scan.values[None]).any(axis=1) | jnp.tril(batch[:, None] == batch[None], -1).any(
            axis=1
        )
        fresh = (jnp.concatenate([promise, ease]) > 0) & ~repeats & jnp.isfinite(batch)
        wanted = jnp.clip(scan.quota - tried.sum(dtype=jnp.int32), 0, fresh.sum(dtype=jnp.int32))
        return scan.replace(wanted=wanted, batch=batch[jnp.nonzero(fresh, size=_GRID)[0]])


def _is_whole(space: Space, axis: Scalar) -> Scalar:
    return jnp.array(False) if space.whole is None else jnp.asarray(space.whole)[axis]


def _heights(scores: Scores, base: Scores) -> jax.Array:
    """Losses above `base`. Under constraints the violation counts first."""
    heights = jnp.where(jnp.isfinite(base.loss), scores.above(base), scores.loss)
    if scores.violation is None or base.violation is None:
        return heights
    return jnp.where(
        base.violation > 0, scores.violation - base.violation, jnp.where(scores.violation > 0, jnp.inf, heights)
    )
