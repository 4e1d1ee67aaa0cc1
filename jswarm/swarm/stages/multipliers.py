"""The quadratic programme in a constrained descent, solved in its dual by Lawson and Hanson's active sets."""

import jax
import jax.numpy as jnp


def multiplier_change(coupling: jax.Array, excess: jax.Array, multipliers: jax.Array) -> jax.Array:
    """The change c with `multipliers + c >= 0` that minimises `c' coupling c / 2 - excess' c`.

    `excess` is how far each linearised constraint would be broken with no change. Working in changes keeps the rounding
    error as small as the step, and the ridge that lets constraints repeat or conflict then leaves no bias.
    """
    count, eps = len(excess), jnp.finfo(excess.dtype).eps
    size = jnp.sqrt(jnp.maximum(jnp.diagonal(coupling), 0))
    # A constraint with no slope here cannot be helped.
    unit = jnp.where(size > 0, 1 / size, 0)
    coupling = unit[:, None] * coupling * unit[None] + 100 * eps * jnp.eye(count, dtype=excess.dtype)
    excess, floor = excess * unit, -multipliers * size

    type Sets = tuple[jax.Array, jax.Array, jax.Array]

    def improve(sets: Sets) -> Sets:
        change, active, left = sets
        system = jnp.where(active[:, None], coupling, jnp.eye(count, dtype=excess.dtype))
        target = jnp.linalg.solve(system, jnp.where(active, excess, floor))
        blocked = active & (target < floor)
        reach = jnp.where(blocked, (change - floor) / (change - target), 1)
        change += reach.min() * (target - change)
        broken = jnp.where(active, 0, excess - (coupling * change[None]).sum(axis=1))
        flipped = jnp.where(blocked.any(), jnp.argmin(reach), jnp.argmax(broken))
        going = blocked.any() | (broken.max() > 0)
        return change, active ^ (jnp.arange(count) == flipped), jnp.where(going, left - 1, 0)

    start = jnp.zeros_like(excess), floor < 0, jnp.int32(3 * count)
    change, _, _ = jax.lax.while_loop(lambda sets: sets[2] > 0, improve, start)
    return jnp.where(size > 0, jnp.maximum(change, floor) * unit, -multipliers)
