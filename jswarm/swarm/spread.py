"""Where the particles start."""

from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.keys import uniform_pair
from jswarm.swarm.space import Space


def scatter(key: jax.Array, space: Space, spread: Any, count: int) -> tuple[jax.Array, jax.Array]:
    """`count` starting positions, and half the width of their range in each coordinate."""
    if isinstance(spread, str):
        raise ValueError('spread="model" is for train; here, pass a function from a key to a point')
    if callable(spread):
        drawn = jax.vmap(lambda key: space.flatten(spread(key)))(jax.random.split(key, count))
        positions = jnp.clip(drawn, space.lower[None], space.upper[None])
        # Biases usually start at 0 in every particle, and must still be free to move.
        extent = (positions.max(axis=0) - positions.min(axis=0)) / 2
        return positions, jnp.maximum(extent, extent.mean())

    lower, upper = (jnp.clip(side, space.lower, space.upper) for side in _range(space, spread))
    extent = jnp.broadcast_to((upper - lower) / 2, space.start.shape)
    coarse, fine = uniform_pair(key, (count, space.dimensions), space.dtype)
    shares = coarse + (fine - 0.5) / 2**16
    positions = jnp.minimum(lower[None] + 2 * extent[None] * shares, upper[None])
    if space.binary is not None:
        positions = jnp.where(space.binary[None], shares < 0.5, positions)
    return positions, extent


def _range(space: Space, spread: Any) -> tuple[jax.Array, jax.Array]:
    if type(spread) is tuple and len(spread) == 2:
        lower, upper = (space.per_coordinate(side, "spread") for side in spread)
        return lower, upper
    if spread is not None:
        radius = space.per_coordinate(spread, "spread", default=1.0)
        return space.start - radius, space.start + radius
    # Integer leaves have walls at their type's limits, which are no guide to where to look.
    boxed = space.bounded & (space.lower > -space.far) & (space.upper < space.far) & (space.upper != 2**24)
    # Far from the origin, a radius of 1 would be lost to rounding.
    radius = jnp.maximum(1, jnp.abs(space.start) * 1e3 * jnp.finfo(space.dtype).eps)
    return jnp.where(boxed, space.lower, space.start - radius), jnp.where(boxed, space.upper, space.start + radius)
