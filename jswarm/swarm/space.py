"""The boundary between a user's pytree and the flat vectors that optimisers move."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.struct import Struct, static
from jswarm.core.trees import frozen_flags, is_traced, per_leaf


class Space(Struct):
    """The searched leaves as one vector. A leaf's dtype says whether it is real, integer or binary.

    Attributes:
        start: The user's point, inside the bounds.
        lower: The lower wall of each coordinate, or one number for all.
        upper: Likewise. An open side has a far wall, at which squares are still finite.
    """

    structure: Any = static()
    leaves: tuple[jax.ShapeDtypeStruct, ...] = static()
    frozen: tuple[bool, ...] = static()
    bounded: bool = static()
    fixed: list[jax.Array]
    start: Any = None
    lower: Any = None
    upper: Any = None

    @classmethod
    def of(cls, params: Any, bounds: tuple[Any, Any] | None = None, frozen: Any = False) -> "Space":
        values, structure = jax.tree.flatten(params)
        arrays = [jnp.asarray(value) for value in values]
        if any(jnp.iscomplexobj(array) for array in arrays):
            raise ValueError("complex parameters cannot be searched: give the real and imaginary parts as two leaves")
        flags = frozen_flags(frozen, params)
        space = cls(
            structure=structure,
            leaves=tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays),
            frozen=flags,
            bounded=bounds is not None,
            fixed=[array for array, flag in zip(arrays, flags, strict=True) if flag],
        )
        lower, upper = bounds or (None, None)
        lower, upper = space._wall(lower, -1), space._wall(upper, 1)
        return space.replace(start=jnp.clip(space.flatten(params), lower, upper), lower=lower, upper=upper)

    @property
    def searched(self) -> list[jax.ShapeDtypeStruct]:
        return self._searched(self.leaves)

    @property
    def dimensions(self) -> int:
        return sum(leaf.size for leaf in self.searched)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("float64" if any(leaf.dtype.itemsize == 8 for leaf in self.searched) else "float32")

    @property
    def is_real(self) -> bool:
        """Whether every leaf has the vector's own type, and so needs no rounding and no walls of its own."""
        return all(leaf.dtype == self.dtype for leaf in self.searched)

    @property
    def far(self) -> float:
        return float(np.finfo(self.dtype).max) ** 0.45

    @property
    def binary(self) -> np.ndarray | None:
        """Which coordinates are bits, or None if none is."""
        kinds = [leaf.dtype == np.bool_ for leaf in self.searched]
        return np.repeat(kinds, [leaf.size for leaf in self.searched]) if any(kinds) else None

    def flatten(self, params: Any) -> jax.Array:
        leaves = self._searched(self.structure.flatten_up_to(params))
        return jnp.concatenate([jnp.ravel(jnp.asarray(leaf)).astype(self.dtype) for leaf in leaves])

    def unflatten(self, vector: jax.Array) -> Any:
        """The pytree at `vector`, with the user's structure, shapes and dtypes."""
        pieces, fixed = iter(jax.lax.split(vector, [leaf.size for leaf in self.searched])), iter(self.fixed)
        return self.structure.unflatten(
            next(fixed) if flag else _cast(next(pieces).reshape(leaf.shape), leaf.dtype)
            for leaf, flag in zip(self.leaves, self.frozen, strict=True)
        )

    def per_coordinate(self, setting: Any, name: str, default: float = math.inf) -> jax.Array:
        """A number, an array or a pytree as a vector. One number stays one number, which is cheaper to apply."""
        values = [default if value is None else value for value in self._per_leaf(setting, name)]
        if all(value is values[0] for value in values) and jnp.ndim(jnp.asarray(values[0])) == 0:
            return jnp.asarray(values[0], self.dtype)
        return self._join([jnp.asarray(value, self.dtype) for value in values], name)

    def _searched(self, items: Any) -> list[Any]:
        return [item for item, flag in zip(items, self.frozen, strict=True) if not flag]

    def _per_leaf(self, setting: Any, name: str) -> list[Any]:
        return self._searched(per_leaf(setting, self.structure.unflatten(self.leaves), name))

    def _join(self, values: list[jax.Array], name: str) -> jax.Array:
        pieces = []
        for value, leaf in zip(values, self.searched, strict=True):
            try:
                pieces.append(jnp.broadcast_to(value, leaf.shape).ravel())
            except ValueError:
                raise ValueError(f"{name} has shape {value.shape}, for a parameter of shape {leaf.shape}") from None
        return jnp.concatenate(pieces)

    def _wall(self, bound: Any, side: int) -> jax.Array:
        if self.is_real:
            return jnp.clip(self.per_coordinate(bound, "bounds", side * self.far), -self.far, self.far)
        walls = []
        for value, leaf in zip(self._per_leaf(bound, "bounds"), self.searched, strict=True):
            wall = jnp.asarray(side * self.far if value is None else value, self.dtype)
            walls.append(_tighten(jnp.clip(wall, -self.far, self.far), leaf.dtype, side))
        return self._join(walls, "bounds")


def _cast(values: jax.Array, dtype: Any) -> jax.Array:
    return (values if jnp.issubdtype(dtype, jnp.floating) else jnp.round(values)).astype(dtype)


def _tighten(wall: jax.Array, dtype: Any, side: int) -> jax.Array:
    """The nearest value inside `wall` that `dtype` holds, so that no cast rounds a point out of bounds."""
    if dtype == np.bool_:
        return jnp.full_like(wall, side > 0)
    if jnp.issubdtype(dtype, jnp.integer):
        exact = 2.0 ** (jnp.finfo(wall.dtype).nmant + 1)
        wall = jnp.clip(wall, max(jnp.iinfo(dtype).min, -exact), min(jnp.iinfo(dtype).max, exact))
        return jnp.floor(wall) if side > 0 else jnp.ceil(wall)
    largest = min(float(jnp.finfo(dtype).max), float(jnp.finfo(wall.dtype).max))
    rounded = jnp.clip(wall, -largest, largest).astype(dtype)
    outside = side * (rounded.astype(wall.dtype) - wall) > 0
    return jnp.where(outside, jnp.nextafter(rounded, jnp.asarray(-side * jnp.inf, dtype)), rounded).astype(wall.dtype)


def check_start(params: Any, bounds: tuple[Any, Any] | None) -> None:
    """Refuses what would otherwise fail silently. Traced values cannot be checked."""
    lower, upper = (per_leaf(side, params, "bounds") for side in bounds or (None, None))
    for value, low, high in zip(jax.tree.leaves(params), lower, upper, strict=True):
        if is_traced(value, low, high):
            continue
        array = np.asarray(value)
        if array.dtype.kind in "OUS":
            raise ValueError(f"parameters must be numbers or arrays, not {value!r}")
        if np.isnan(array).any():
            raise ValueError("the starting point holds NaN")
        if array.dtype.kind in "iu" and not jax.enable_x64.value and (np.abs(array) > 2**24).any():
            raise ValueError("integers beyond 2**24 need 64-bit mode: set JAX_ENABLE_X64=1")
        if low is not None and high is not None and not np.all(np.asarray(low) <= np.asarray(high)):
            raise ValueError(f"bounds must be (lower, upper) with lower <= upper, not ({low}, {high})")
