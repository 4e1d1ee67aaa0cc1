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


def is_key(leaf: object) -> bool:
    """Whether this is a typed random key, which NumPy cannot hold."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def without_key(leaf: Any) -> Any:
    """The integers of a typed key, and any other leaf as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf
