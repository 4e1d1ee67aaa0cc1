"""Training data: checking it, drawing minibatches, and going through it in blocks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.struct import Struct
from jswarm.core.trees import is_traced


class Rows(Struct):
    """Inputs and targets, with a weight for each row or None."""

    x: Any
    y: Any
    weights: Any = None

    @classmethod
    def of(cls, data: Any, name: str = "data") -> "Rows":
        if not isinstance(data, tuple | list) or len(data) not in (2, 3):
            raise ValueError(f"{name} must be (x, y) or (x, y, weights)")
        arrays: dict[str, Any] = {}
        for part, values in zip(("x", "y", "weights"), data, strict=False):
            array = values if isinstance(values, jax.Array) else np.asarray(values)
            if array.ndim == 0 or len(array) == 0:
                raise ValueError(f"{name} has no rows in {part}")
            if array.dtype.kind in "OUS":
                raise ValueError(f"{part} of {name} holds text or objects: encode it as numbers first")
            if len(array) != len(arrays.get("x", array)):
                raise ValueError(f"{name} has {len(data[0])} rows in x but {len(array)} in {part}")
            if array.dtype.kind == "f" and not is_traced(array) and not np.isfinite(np.asarray(array)).all():
                raise ValueError(f"{part} of {name} holds NaN or infinity: fill or drop those values first")
            arrays[part] = array
        return cls(**arrays)

    def __len__(self) -> int:
        return len(self.x)

    def shares(self) -> jax.Array:
        """The weights, scaled to sum to 1."""
        if self.weights is None:
            return jnp.full(len(self), 1 / len(self))
        weights = jnp.asarray(self.weights, float)
        return weights / jnp.maximum(weights.sum(), jnp.finfo(weights.dtype).tiny)

    def minibatch(self, key: jax.Array, index: jax.Array, size: int) -> "Rows":
        """Batch `index` of a stream in which no row comes twice in an epoch, without a permutation in memory.

        The rows are cut into `size` runs, each of which gives one row to every batch, starting from a random place.
        """
        length = len(self) // size
        shift_key, start_key = jax.random.split(jax.random.fold_in(key, index // length))
        within = (index % length + jax.random.randint(start_key, (size,), 0, length)) % length
        rows = (jax.random.randint(shift_key, (), 0, len(self)) + jnp.arange(size) * length + within) % len(self)
        return jax.tree.map(lambda values: jnp.asarray(values).at[rows].get(mode="promise_in_bounds"), self)

    def sum_blocks(self, function: Callable[["Rows", Any], Any], most: int) -> Any:
        """The sum of `function(block, number)` over blocks of at most `most` rows, whose weights are their shares."""
        whole = self.replace(weights=self.shares())
        count = -(-len(self) // most)
        if count == 1:
            return function(whole, 0)
        size = -(-len(self) // count)

        @jax.jit
        def of_block(number: jax.Array) -> Any:
            # The last block is moved back to fit, and the rows that it repeats get no weight.
            start = jnp.minimum(number * size, len(self) - size)
            block = jax.tree.map(lambda values: jax.lax.dynamic_slice_in_dim(values, start, size), whole)
            fresh = start + jnp.arange(size) >= number * size
            return function(block.replace(weights=jnp.where(fresh, block.weights, 0)), number)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_block, jnp.int32(0)))
        numbers = jnp.arange(count, dtype=jnp.int32)
        return jax.lax.scan(lambda total, at: (jax.tree.map(jnp.add, total, of_block(at)), None), zeros, numbers)[0]
