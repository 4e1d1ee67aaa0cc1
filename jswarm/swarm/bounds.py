"""Bounds as users write them, and what they must have in common with the starting point."""

from typing import Any

import jax
import numpy as np

from jswarm.core.trees import is_traced, per_leaf

type Bounds = tuple[Any, Any]


def as_bounds(bounds: Any) -> Bounds:
    """(lower, upper), from that, from SciPy's `Bounds`, or from its list of a pair for each variable."""
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        return np.squeeze(bounds.lb), np.squeeze(bounds.ub)
    rows = bounds.tolist() if isinstance(bounds, np.ndarray) else bounds
    if not isinstance(rows, tuple | list) or not (len(rows) == 2 or (rows and all(map(_is_pair, rows)))):
        raise ValueError(f"bounds must be a pair (lower, upper), or a pair for each variable, not {bounds!r}")
    # `([0, 5], [10, 20])` is how SciPy's `curve_fit` and PySwarms write (lower, upper), and nobody's list of pairs.
    if not all(map(_is_pair, rows)) or (type(bounds) is tuple and len(rows) == 2 and isinstance(rows[0], list)):
        return bounds[0], bounds[1]
    table = np.array(rows, float)
    lower, upper = np.where(np.isnan(table), [-np.inf, np.inf], table).T
    if len(rows) == 2:
        as_sides = not (table[0] > table[1]).any() and not np.array_equal(table[0], table[1], equal_nan=True)
        if as_sides and ((lower > upper).any() or (lower == upper).all()):
            return bounds[0], bounds[1]
        if as_sides:
            raise ValueError(
                f"bounds={bounds!r} could be (lower, upper) or a pair for each variable. For the first, write "
                f"({list(rows[0])}, {list(rows[1])}); for the second, ({lower.tolist()}, {upper.tolist()})"
            )
    return lower, upper


def _is_pair(row: Any) -> bool:
    plain = type(row) in (tuple, list) and len(row) == 2
    return plain and all(side is None or isinstance(side, int | float | np.number) for side in row)


def for_each_leaf(setting: Any, tree: Any, name: str) -> list[Any]:
    """`per_leaf`, where any sequence serves for a list or a tuple of parameters, and None in a list is open."""
    items = isinstance(setting, tuple | list) or (hasattr(setting, "ndim") and setting.ndim == 1)
    if items and type(tree) in (tuple, list) and len(setting) == len(tree):
        scalars = not any(getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(tree))
        setting = type(tree)(setting) if scalars or isinstance(setting, tuple | list) else setting
    return per_leaf(setting, tree, name)


def held_inside(bounds: Bounds, params: Any) -> Bounds:
    """The bounds, leaf by leaf, in the precision that JAX will use. They are rounded inward, where it would not."""
    lower, upper = (for_each_leaf(side, params, "bounds") for side in bounds)
    if is_traced(bounds):
        return bounds
    pairs = [inward(*pair) for pair in zip(lower, upper, strict=True)]
    shared = all(bound is side[0] for side in (lower, upper) for bound in side)
    if shared and pairs[0][0].ndim == pairs[0][1].ndim == 0:
        return pairs[0]
    low, high = (jax.tree.unflatten(jax.tree.structure(params), side) for side in zip(*pairs, strict=True))
    return low, high


def inward(low: Any, high: Any) -> tuple[np.ndarray, np.ndarray]:
    """Two bounds as the nearest of JAX's floats that are not outside them."""

    def side(bound: Any, open_end: float) -> tuple[np.ndarray, np.ndarray]:
        exact = np.asarray(bound)
        if exact.dtype.kind == "O":
            exact = np.where(np.equal(exact, None), open_end, exact)  # type: ignore[call-overload]
        exact = exact.astype(float)
        with np.errstate(over="ignore"):
            nearest = exact.astype(jax.dtypes.canonicalize_dtype(float))
        outside = (nearest > exact) if open_end > 0 else (nearest < exact)
        return nearest, np.where(outside, np.nextafter(nearest, nearest.dtype.type(-open_end)), nearest)

    try:
        (near_low, lower), (near_high, upper) = side(low, -np.inf), side(high, np.inf)
        ordered = bool((near_low <= near_high).all())
    except (TypeError, ValueError):
        ordered = False
    if not ordered:
        raise ValueError(f"bounds must be numbers (lower, upper) with lower <= upper, not ({low}, {high})")
    # Between equal bounds such as 0.1 there may be no float32 at all.
    empty = lower > upper
    return (np.where(empty, near_low, lower), np.where(empty, near_low, upper)) if empty.any() else (lower, upper)


def check_start(params: Any, bounds: Bounds | None, spread: Any) -> None:
    """Refuses what would otherwise fail silently. Traced values cannot be checked."""
    sides = [*(bounds or (None, None)), *(spread if type(spread) is tuple and len(spread) == 2 else (None, None))]
    names = ("bounds", "bounds", "spread", "spread")
    columns = (for_each_leaf(side, params, name) for side, name in zip(sides, names, strict=True))
    for value, *limits in zip(jax.tree.leaves(params), *columns, strict=True):
        if is_traced(value, limits):
            continue
        array = np.asarray(value)
        if array.dtype.kind in "OUS":
            raise ValueError(f"parameters must be numbers or arrays, not {value!r}")
        if not np.isfinite(array).all():
            raise ValueError("the starting point holds NaN or an infinity")
        if array.dtype.kind in "iu" and not jax.enable_x64.value and (np.abs(array) > 2**24).any():
            raise ValueError("integers beyond 2**24 need 64-bit mode: set JAX_ENABLE_X64=1")
        # None becomes NaN, which fails every comparison.
        low, high, first, last = (np.asarray(limit, float) for limit in limits)
        if array.dtype.kind in "iu" and (np.ceil(low) > np.floor(high)).any():
            raise ValueError(f"no integer lies between the bounds {low} and {high}; for a real number start at a float")
        if (first > last).any() or (first > high).any() or (last < low).any():
            raise ValueError(f"spread must be (lower, upper) and meet the bounds, not ({first}, {last})")
