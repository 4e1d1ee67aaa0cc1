"""Scoring many points, in chunks that fit the cache or the memory, on one device or several."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.backend.chunks import map_in_chunks
from jswarm.backend.device import on_cpu
from jswarm.core.branching import repeat_while
from jswarm.core.tracing import Traced
from jswarm.swarm.scores import Scores
from jswarm.swarm.shapes import PerParticle, Point, Points, Scalar

type Scorer = Callable[[Point], Scores]

# A batch of any size is scored in blocks of this many points, and the rest one by one.
_BLOCK = 8


def as_scores(value: Any, dtype: Any) -> Scores:
    """What a loss returned for one point, checked."""
    scores = value if isinstance(value, Scores) else Scores(loss=value)
    if not isinstance(scores.loss, jax.Array | np.ndarray | np.generic | int | float):
        raise ValueError(f"the loss must return one number, not a {type(scores.loss).__name__}")
    if jnp.shape(scores.loss) != ():
        raise ValueError(f"the loss must return one number, not an array of shape {jnp.shape(scores.loss)}")
    return jax.tree.map(lambda value: jnp.asarray(value).astype(dtype), scores)


def score_all(score: Scorer, points: Points, chunk: int | None, devices: Sequence[Any] | None) -> Scores:
    def on_one_device(points: Points) -> Scores:
        return map_in_chunks(score, points, chunk).cleaned()

    if devices is None or len(points) % len(devices):
        return on_one_device(points)
    mesh, rows = jax.sharding.Mesh(np.array(devices), ("particles",)), jax.P("particles")
    return jax.shard_map(on_one_device, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)(points)


def score_chosen(
    score: Callable[[Points], Scores], points: Points, chosen: PerParticle, count: int | None, old: Scores
) -> Scores:
    """`old` with new scores for the chosen points, and no others evaluated. `count` is their number, if it is fixed."""
    if count == len(points):
        return score(points)
    (indices,) = jnp.nonzero(chosen, size=count or len(points))

    def put(scores: Scores, rows: jax.Array) -> Scores:
        return scores.put(rows, score(points[rows]))

    if count is not None:
        return put(old, indices)
    return jax.lax.fori_loop(0, chosen.sum(), lambda index, scores: put(scores, indices[index, None]), old)


def score_first(
    score: Scorer, points: Points, count: Scalar, chunk: int | None, devices: Sequence[Any] | None
) -> Scores:
    """Scores for the first `count` points. The others' mean nothing."""
    traced = Traced.of(score, points[0])
    # On a device that scores them side by side, the others cost nothing, and only a callback could tell.
    if (devices or not on_cpu()) and not traced.calls_back:
        return score_all(score, points, chunk, devices)
    blank = jax.tree.map(lambda part: jnp.zeros((len(points), *part.shape), part.dtype), traced.shapes)

    def in_blocks(size: int, so_far: tuple[Scores, Scalar]) -> tuple[Scores, Scalar]:
        def add(so_far: tuple[Scores, Scalar]) -> tuple[Scores, Scalar]:
            scores, done = so_far
            # Not a slice: XLA would see that one of every row is always the same, and score it before the loop.
            new = score_all(score, points[done + jnp.arange(size, dtype=done.dtype)], chunk, None)
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=done, axis=0)
            return jax.tree.map(put, scores, new), done + size

        return repeat_while(lambda so_far: so_far[1] + size <= count, add, so_far)

    # Each size compiles the loss again, which for a callback costs less than calling it often.
    sizes, so_far = (len(points), 16, 4) if traced.calls_back else (_BLOCK,), (blank, 0 * count)
    for size in sorted({min(chunk or size, len(points)) for size in sizes} | {1}, reverse=True):
        so_far = in_blocks(size, so_far)
    return so_far[0]


def differentiated(score: Scorer, point: Point) -> Callable[[Point], tuple[Scores, jax.Array]] | None:
    """A function that also gives the slopes of the loss and then of each constraint; None if JAX has none."""

    def values(point: Point) -> tuple[jax.Array, Scores]:
        scores = score(point)
        return jnp.hstack(jax.tree.leaves([scores.loss, scores.constraints])), scores

    @jax.jit
    def with_slopes(point: Point) -> tuple[Scores, jax.Array]:
        slopes, scores = jax.jacrev(values, has_aux=True)(point)
        return scores.cleaned(), slopes

    try:
        jax.eval_shape(with_slopes, point)
    except (ValueError, TypeError, NotImplementedError):
        # A callback, a while loop, or an operation with no rule.
        return None
    return with_slopes
