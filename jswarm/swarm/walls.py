"""What happens to a coordinate that leaves its bounds. The particle's other coordinates are left alone."""

import jax
import jax.numpy as jnp

from jswarm.swarm.space import Space

WALLS = ("clip", "reflect", "wrap", "redraw")


def confine(
    walls: str, key: jax.Array, space: Space, positions: jax.Array, velocities: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Positions inside the bounds, and the velocities that they go on with."""
    lower, upper = (jnp.broadcast_to(wall, positions.shape) for wall in (space.lower, space.upper))
    # Written so that NaN also lands on a wall.
    nearest = jnp.where(positions > lower, jnp.where(positions < upper, positions, upper), lower)
    outside = nearest != positions
    # Keeping the outward velocity would pin the swarm to the wall.
    rebound = jnp.where(jnp.isfinite(velocities), -0.5 * velocities, 0)
    if walls == "clip" or not space.bounded:
        return nearest, jnp.where(outside, rebound, velocities)

    width = upper - lower
    closed = (lower > -space.far) & (upper < space.far) & (width > 0)
    if walls == "reflect":
        inside = jnp.where(closed, upper - jnp.abs((positions - lower) % (2 * width) - width), 2 * nearest - positions)
    elif walls == "wrap":
        inside = jnp.where(closed, lower + (positions - lower) % width, nearest)
        rebound = jnp.where(jnp.abs(velocities) < width, velocities, 0)
    else:
        inside = jnp.where(closed, lower + width * jax.random.uniform(key, positions.shape, positions.dtype), nearest)
        rebound = jnp.zeros_like(velocities)
    inside = jnp.where(jnp.isfinite(inside), jnp.clip(inside, lower, upper), nearest)
    return jnp.where(outside, inside, positions), jnp.where(outside, rebound, velocities)
