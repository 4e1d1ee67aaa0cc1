"""Settings that are given for a whole pytree, or part by part."""

from typing import Any

import jax


def per_leaf(setting: Any, tree: Any, name: str) -> list[Any]:
    """One value for each leaf of `tree`, from a single value or a pytree that is a prefix of `tree`."""
    values: list[Any] = []

    def spread(value: Any, part: Any) -> None:
        values.extend([value] * len(jax.tree.leaves(part)))

    # For a lone array, a list is its values and not a pytree.
    if jax.tree_util.all_leaves([tree]):
        return [setting]
    try:
        jax.tree.map(spread, setting, tree, is_leaf=lambda value: value is None)
    except (ValueError, TypeError):
        raise ValueError(
            f"{name} must be one value, or a pytree shaped like the parameters: "
            f"got {jax.tree.structure(setting)} for {jax.tree.structure(tree)}"
        ) from None
    return values


def frozen_flags(frozen: Any, tree: Any) -> tuple[bool, ...]:
    """Which leaves stay as they are. `frozen` is a pytree of flags, or a function of a path such as "Dense_0/bias"."""
    if callable(frozen):
        paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(tree)]
        flags = tuple(bool(frozen(path)) for path in paths)
    else:
        flags = tuple(map(bool, per_leaf(frozen, tree, "frozen")))
    if all(flags):
        raise ValueError("there is nothing to optimise: the parameters are empty or all frozen")
    return flags


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def require_count(name: str, value: Any, least: int = 1) -> None:
    """Refuses a size that is not a whole number, which a traced value never is."""
    if is_traced(value):
        raise ValueError(f"{name} sets the size of arrays, so it cannot be traced: pass a Python int")
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if value >= 2**31:
        raise ValueError(f"{name} must be below 2**31, as counts are 32-bit integers, not {value:,}")
