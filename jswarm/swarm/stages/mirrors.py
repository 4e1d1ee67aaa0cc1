"""Bounds for a method that knows none: beyond each wall lies the mirror image of the inside.

The fold is a parabola, as in pycma, so a minimum on a wall becomes a smooth one.
"""

import jax.numpy as jnp

from jswarm.swarm.shapes import Point, Points
from jswarm.swarm.state import State


def folded(state: State, points: Points) -> Points:
    """The points inside the bounds that these stand for."""
    bend = _bend(state)[None]
    for wall, side in _walls(state):
        depth = jnp.abs(side * (points - wall[None]) + bend)
        inside = jnp.where(depth < 2 * bend, bend * (depth / (2 * bend)) ** 2, depth - bend)
        points = jnp.where(side * (points - wall[None]) < bend, wall[None] + side * inside, points)
    return jnp.clip(points, state.space.lower[None], state.space.upper[None])


def unfolded(state: State, point: Point) -> Point:
    """The inverse of `folded`."""
    bend = _bend(state)
    for wall, side in _walls(state):
        gap = side * (point - wall)
        point = jnp.where(gap < bend, wall + side * bend * (2 * jnp.sqrt(jnp.maximum(gap, 0) / bend) - 1), point)
    return point


def reined(state: State, point: Point) -> Point:
    """`point`, kept within the first mirror image."""
    return jnp.clip(point, state.space.lower - state.extent, state.space.upper + state.extent)


def _walls(state: State) -> list[tuple[Point, int]]:
    return [(state.space.lower, 1), (state.space.upper, -1)] if state.space.bounded or not state.space.is_real else []


def _bend(state: State) -> Point:
    bend = state.extent / 10
    return bend if state.space.whole is None else jnp.where(state.space.whole, 0, bend)
