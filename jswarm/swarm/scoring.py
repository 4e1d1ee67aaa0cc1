"""Scoring many points, in chunks that fit the cache or the memory, on one device or several."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.backend.chunks import map_in_chunks
from jswarm.swarm.scores import Scores
from jswarm.swarm.shapes import PerParticle, Point, Points

type Scorer = Callable[[Point], Scores]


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
