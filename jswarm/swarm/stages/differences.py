"""Slopes from scores at nearby points.

A batch has a forward point for each real coordinate, and for central differences as many more. In a narrow valley a
step along an axis mostly measures the walls' curvature. So forward steps follow a `stencil` of directions that are
conjugate under the descent's model (Coope 1987), each as long as its own curvature allows.
"""

import jax
import jax.numpy as jnp

from jswarm.swarm.scores import Scores
from jswarm.swarm.shapes import Matrix, Point, Points, Scalar
from jswarm.swarm.state import State


def spacing(state: State, point: Point) -> Point:
    """The step of a difference that balances rounding against curvature, when nothing is known of either."""
    return state.space.rounding**0.5 * jnp.maximum(jnp.abs(point), state.extent / 4)


def stencil_for(state: State, point: Point, inverse_hessian: Matrix, noise: Scalar) -> Matrix:
    """A triangle with a step in each row, in `spacing`s, for a loss whose rounding error is `noise`."""
    usual = spacing(state, point) / state.units
    steps = 4 * jnp.sqrt(noise) * jnp.linalg.cholesky(inverse_hessian).T / jnp.where(usual > 0, usual, 1)[None]
    sizes = jnp.abs(steps).max(axis=1, keepdims=True)
    steps *= jnp.clip(sizes, jnp.finfo(steps.dtype).eps ** 0.25, 10) / sizes
    return jnp.where(jnp.isfinite(steps).all(), steps, jnp.eye(len(point), dtype=steps.dtype))


def probes(state: State, point: Point, stencil: Matrix | None, central: Scalar, rows: jax.Array) -> Points:
    reals = jnp.asarray(state.space.reals)
    axes = reals[rows % len(reals)]
    first, second = _beside(state, point, stencil, central)
    moved = jnp.where(rows < len(reals), first[axes], second[axes])
    rest = point[None]
    if stencil is not None:
        steps = (
            jnp.where(central, 0, stencil[axes]) * spacing(state, point)[None] * jnp.sign(moved - point[axes])[:, None]
        )
        rest = jnp.clip(rest + steps, state.space.lower[None], state.space.upper[None])
    return jnp.where(jnp.arange(len(point))[None] == axes[:, None], moved[:, None], rest)


def slopes_from(
    state: State, point: Point, stencil: Matrix | None, central: Scalar, score: Scores, scores: Scores, spare: int
) -> jax.Array:
    """The slopes of the loss and then of each constraint, for a step of one extent: (1 + constraints, dimensions).

    Even forward differences have a second point for their first `spare` directions.
    """
    reals = state.space.reals
    rises = scores.above(score)[None]
    if scores.constraints is not None and score.constraints is not None:
        rises = jnp.concatenate([rises, scores.constraints.T - score.constraints[:, None]])
    ahead, behind = jnp.split(rises[:, : 2 * len(reals)].astype(point.dtype), 2, axis=1)
    a, b = (((side - point) / state.units)[None, reals] for side in _beside(state, point, stencil, central))
    forward, backward = ahead / a, behind / b
    both = jnp.where(jnp.isfinite(forward), (b * forward - a * backward) / (b - a), backward)
    if stencil is not None:
        # The steps as they were after rounding and the walls, and not as they were meant.
        ends = probes(state, point, stencil, central, jnp.arange(len(reals) + spare))
        steps = ends[: len(reals)] - jnp.concatenate([ends[len(reals) :], jnp.tile(point, (len(reals) - spare, 1))])
        steps = steps / state.units[None] + jnp.diag(a[0] == 0)
        forward = jax.scipy.linalg.solve_triangular(steps, _finite(ahead[0].at[:spare].add(-behind[0, :spare])))[None]
    paired = central | (jnp.arange(len(reals))[None] < (spare if stencil is None else 0))
    slopes = _finite(jnp.where(paired & jnp.isfinite(both), both, forward))
    return jnp.zeros((len(rises), len(point)), point.dtype).at[:, reals].set(slopes)


def _finite(values: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def _beside(state: State, point: Point, stencil: Matrix | None, central: Scalar) -> tuple[Point, Point]:
    """Two values near each coordinate: one on each side, unless a wall is in the way."""
    space = state.space
    forward = 1 if stencil is None else jnp.maximum(jnp.diagonal(stencil), 2 * space.rounding**0.5)
    step = spacing(state, point) * jnp.where(central, space.rounding**-0.1, forward)
    step = jnp.minimum(step, (space.upper - space.lower) / 4)
    step = jnp.where(point + step <= space.upper, step, -step)
    second = jnp.where((space.lower <= point - step) & (point - step <= space.upper), point - step, point + 2 * step)
    return point + step, jnp.clip(second, space.lower, space.upper)
