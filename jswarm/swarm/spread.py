"""Where the particles start."""

from typing import Any

import jax
import jax.numpy as jnp

from jswarm.backend.draws import uniform_pair
from jswarm.swarm.shapes import Point, Points
from jswarm.swarm.space import Space


def scatter(key: jax.Array, space: Space, spread: Any, count: int) -> tuple[Points, Point]:
    """`count` starting positions, and half the width of their range in each coordinate."""
    if isinstance(spread, str):
        raise ValueError('spread="model" is for train; here, pass a function from a key to a point')
    if callable(spread):
        drawn = jax.vmap(lambda key: space.flatten(spread(key)))(jax.random.split(key, count))
        positions = jnp.clip(drawn, space.lower[None], space.upper[None])
        extent = (positions.max(axis=0) - positions.min(axis=0)) / 2
        # A network's biases usually start at 0 in every particle, and must still be free to move.
        stuck = (extent == 0) & (space.lower < space.upper)
        return positions, jnp.where(stuck.any(), jnp.maximum(extent, extent.mean()), extent)

    lower, upper = (jnp.clip(side, space.lower, space.upper) for side in _range(space, spread))
    extent = jnp.broadcast_to((upper - lower) / 2, space.start.shape)
    coarse, fine = uniform_pair(key, (count, space.dimensions), space.dtype)
    shares = coarse + (fine - 0.5) / 2**16
    positions = jnp.minimum(lower[None] + 2 * extent[None] * shares, upper[None])
    if space.binary is not None:
        positions = jnp.where(space.binary[None], shares < 0.5, positions)
    return positions, extent


def _range(space: Space, spread: Any) -> tuple[Point, Point]:
    if type(spread) is tuple and len(spread) == 2:
        lower, upper = (space.per_coordinate(side, "spread") for side in spread)
        return lower, upper
    if spread is not None:
        radius = space.per_coordinate(spread, "spread", default=1.0)
        return space.start - radius, space.start + radius
    # The start's own size is the only hint at a variable's units; at 0 there may be a wall to measure from.
    wall = jnp.minimum(jnp.abs(space.lower), jnp.abs(space.upper))
    radius = jnp.where(space.start != 0, jnp.abs(space.start), jnp.where((wall > 0) & (wall < space.far), wall, 1))
    if (whole := space.whole) is not None:
        radius = jnp.where(whole, jnp.maximum(jnp.abs(space.start), 1) + 0.5, radius)
    near = space.start - radius, space.start + radius
    return jnp.where(space.closed, space.lower, near[0]), jnp.where(space.closed, space.upper, near[1])
