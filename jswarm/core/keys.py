"""Random keys for inner loops."""

from typing import Any

import jax
import jax.numpy as jnp

_FAST = "philox4x32"


def fast_key(key: jax.Array) -> jax.Array:
    """A Philox key made from any key. On a CPU it draws several times faster than JAX's default."""
    if not isinstance(key, jax.Array) or not (key.dtype == jnp.uint32 or is_key(key)):
        raise ValueError(f"key must be a JAX random key such as jax.random.key(0), not {type(key).__name__}")
    if is_key(key) and jax.random.key_impl(key) == _FAST:
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key)[-2:], impl=_FAST)


def uniform_pair(key: jax.Array, shape: tuple[int, ...], dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """Two independent (rows, columns) arrays of 16-bit uniform numbers on (0, 1).

    A Philox draw for each entry would cost more than the rest of a step. So each column draws one word, and each row
    an odd multiplier and an offset to hash it with (Dietzfelbinger 1996). Along any row, and along any column, the
    entries are exactly independent.
    """
    rows, columns = shape
    # The narrower Philox is twice as quick, and its 32-bit key is enough for the numbers of one step.
    narrow = jax.random.wrap_key_data(jax.random.key_data(key)[-1:], impl="philox2x32")
    # Without the barrier XLA would draw each word again for every entry that reads it.
    words = jax.lax.optimization_barrier(jax.random.bits(narrow, (2 * rows + columns,), jnp.uint32))
    multipliers, offsets, column_words = jax.lax.split(words, (rows, rows, columns))
    bits = (multipliers | 1)[:, None] * column_words[None] + offsets[:, None]
    # The low half of a product is blind to the high halves of its factors.
    halves = bits >> 16, (bits ^ (bits >> 16)) & 0xFFFF
    high, low = ((half.astype(jnp.int32).astype(dtype) + 0.5) / 2**16 for half in halves)
    return high, low


def is_key(leaf: object) -> bool:
    """Whether this is a typed random key, which NumPy cannot hold."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def without_key(leaf: Any) -> Any:
    """The integers of a typed key, and any other leaf as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf
