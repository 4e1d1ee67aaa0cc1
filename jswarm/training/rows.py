"""Training data: checking it, drawing minibatches, and going through it in blocks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.struct import Struct
from jswarm.core.trees import is_traced


class Rows(Struct):
    """Inputs and targets, each a pytree of arrays with the rows first, and a weight for each row or None."""

    x: Any
    y: Any
    weights: Any = None

    @classmethod
    def of(cls, data: Any, name: str = "data") -> "Rows":
        if not isinstance(data, tuple | list) or len(data) not in (2, 3):
            raise ValueError(f"{name} must be (x, y) or (x, y, weights)")
        parts = {part: _arrays(values, part, name) for part, values in zip(("x", "y", "weights"), data, strict=False)}
        rows = cls(**parts)
        for part, arrays in parts.items():
            for array in jax.tree.leaves(arrays):
                if len(array) != len(rows):
                    raise ValueError(f"{name} has {len(rows)} rows in x but {len(array)} in {part}")
        if (weights := rows.weights) is None:
            return rows
        if getattr(weights, "size", None) != len(rows):
            raise ValueError(f"{name} needs one weight for each row, not shape {np.shape(weights)}")
        if not is_traced(weights) and not (np.min(weights) >= 0 < np.max(weights)):
            raise ValueError(f"the weights of {name} must be at least 0, and not all 0")
        return rows.replace(weights=weights.reshape(-1))

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.x)[0])

    def __getitem__(self, index: Any) -> "Rows":
        return jax.tree.map(lambda values: values[index], self)

    def shaped(self, rows: int) -> "Rows":
        """The shapes and dtypes of so many rows."""
        canonical = jax.dtypes.canonicalize_dtype
        return jax.tree.map(lambda part: jax.ShapeDtypeStruct((rows, *part.shape[1:]), canonical(part.dtype)), self)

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


def _arrays(values: Any, part: str, name: str) -> Any:
    """A pytree of checked arrays. A list, or a tuple of plain numbers, is one array."""

    def is_array(node: Any) -> bool:
        plain = type(node) is tuple and all(isinstance(leaf, int | float | str) for leaf in jax.tree.leaves(node))
        return plain or isinstance(node, list)

    def checked(leaf: Any) -> Any:
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if array.ndim == 0 or len(array) == 0:
            raise ValueError(f"{name} has no rows in {part}")
        if array.dtype.kind in "OUSMm":
            raise ValueError(f"{part} of {name} holds text, dates or objects: encode it as numbers first")
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if is_traced(array) or not array.size or not (dtype.kind == "f" or dtype != array.dtype):
            return array
        ends = np.array([np.min(np.asarray(array)), np.max(np.asarray(array))])
        if not np.isfinite(ends).all():
            raise ValueError(f"{part} of {name} holds NaN or infinity: fill or drop those values first")
        limits = jnp.finfo(dtype) if dtype.kind in "fc" else jnp.iinfo(dtype)
        if ends[0] < limits.min or ends[1] > limits.max:
            raise ValueError(f"{part} of {name} holds numbers too large for {dtype}: scale them, as jswarm.split does")
        return array

    if part != "weights" and not jax.tree.leaves(values):
        raise ValueError(f"{name} has no rows in {part}")
    return jax.tree.map(checked, values, is_leaf=is_array)
