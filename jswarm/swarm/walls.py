"""What happens to a coordinate that leaves its bounds. The particle's other coordinates are left alone."""

import jax
import jax.numpy as jnp

from jswarm.swarm.shapes import Points
from jswarm.swarm.space import Space

WALLS = ("clip", "reflect", "wrap", "redraw")


def clamp(values: jax.Array, lower: jax.Array | float, upper: jax.Array | float) -> jax.Array:
    """`clip`, except that NaN lands on the lower wall, and that it compiles to half the instructions."""
    values = jnp.where(values > lower, values, lower)
    return jnp.where(values < upper, values, upper)


def confine(walls: str, key: jax.Array, space: Space, positions: Points, velocities: Points) -> tuple[Points, Points]:
    """Positions inside the bounds, and the velocities that they go on with."""
    lower, upper = (jnp.broadcast_to(wall, positions.shape) for wall in (space.lower, space.upper))
    nearest = clamp(positions, lower, upper)
    if not space.bounded and space.is_real:
        return nearest, velocities
    outside = nearest != positions
    # Keeping the outward velocity would pin the swarm to the wall.
    rebound = jnp.where(jnp.isfinite(velocities), -0.5 * velocities, 0)
    if walls == "clip" or not space.bounded:
        return nearest, jnp.where(outside, rebound, velocities)

    width = upper - lower
    closed = jnp.broadcast_to(space.closed, width.shape) & (width > 0)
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
