"""Refusing a setting that could not be honoured. Traced values cannot be checked."""

import math
from typing import Any

import jax
import numpy as np

from jswarm.core.trees import is_traced


def require_number(
    name: str, value: Any, *, least: float = -math.inf, most: float = math.inf, optional: bool = False
) -> None:
    """`value` is a number in this range, or a pytree of such."""
    if value is None and optional:
        return
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(value) if not is_traced(leaf)]
    if value is None or not all(a.dtype.kind in "iufV" and ((least <= a) & (a <= most)).all() for a in arrays):
        limits = [f"at {word} {limit:g}" for word, limit in (("least", least), ("most", most)) if math.isfinite(limit)]
        wanted = "a number" + (f" of {' and '.join(limits)}" if limits else "") + (", or None" if optional else "")
        raise ValueError(f"{name} must be {wanted}, not {value!r}")


def require_flag(name: str, value: Any) -> None:
    if not (isinstance(value, bool | np.bool_) or is_traced(value)):
        raise ValueError(f"{name} must be True or False, not {value!r}")


def require_some(name: str, value: Any) -> None:
    """A length, by leaf or for all, that lets something move."""
    require_number(name, value, least=0, optional=True)
    leaves = jax.tree.leaves(value, is_leaf=lambda leaf: leaf is None)
    if not is_traced(value) and not any(leaf is None or np.any(leaf) for leaf in leaves):
        raise ValueError(f"{name} must be above 0, or nothing can move")
