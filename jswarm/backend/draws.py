"""The random numbers of a swarm's step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.backend.device import apart, tuned_for_cpu
from jswarm.core.jaxprs import bind, interpret, trace


def uniform_pair(key: jax.Array, shape: tuple[int, ...], dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """Two independent (rows, columns) arrays of 16-bit uniform numbers on (0, 1).

    On a CPU a Philox draw for each entry would cost more than the rest of a step. So there each column draws one word,
    and each row an odd multiplier and an offset to hash it with (Dietzfelbinger 1996). Along any row, and along any
    column, the entries are exactly independent.
    """
    if tuned_for_cpu():
        bits = _hashed_bits(key, *shape)
        # The low half of a product is blind to the high halves of its factors.
        halves = bits >> 16, (bits ^ (bits >> 16)) & 0xFFFF
    else:
        bits = jax.random.bits(key, shape, jnp.uint32)
        halves = bits >> 16, bits & 0xFFFF
    high, low = ((half.astype(jnp.int32).astype(dtype) + 0.5) / 2**16 for half in halves)
    return high, low


def _hashed_bits(key: jax.Array, rows: int, columns: int) -> jax.Array:
    # The narrower Philox is twice as quick, and its 32-bit key is enough for the numbers of one step.
    narrow = jax.random.wrap_key_data(jax.random.key_data(key)[-1:], impl="philox2x32")
    # Without the barrier XLA would draw each word again for every entry that reads it.
    words = apart(jax.random.bits(narrow, (2 * rows + columns,), jnp.uint32))
    multipliers, offsets, column_words = jax.lax.split(words, (rows, rows, columns))
    return (multipliers | 1)[:, None] * column_words[None] + offsets[:, None]


def drawn_apart[T](function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, with each key and draw made once. XLA would compile its ten rounds again for every reader."""
    if not tuned_for_cpu():
        return function(*args)

    def rule(equation: Any, *inputs: Any) -> list[Any]:
        outputs = bind(equation, *inputs)
        return (
            apart(outputs) if equation.primitive.name in ("random_split", "random_fold_in", "random_bits") else outputs
        )

    jaxpr, result = trace(function, *args)
    return jax.tree.unflatten(jax.tree.structure(result), apart(interpret(jaxpr, jax.tree.leaves(args), rule)))
