"""Control flow that still skips work under `vmap`, where each run is one lane of a wider program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap


@custom_vmap
def in_any_run(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds in any run. A branch on this stays a branch, where `vmap` would compute both sides."""
    return flag


@in_any_run.def_vmap
def _(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_run(jnp.any(flag)), False


@custom_vmap
def _update_leaf(active: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return new


@_update_leaf.def_vmap
def _(size: int, batched: list[bool], *args: jax.Array) -> tuple[jax.Array, bool]:
    return jax.vmap(jax.lax.select, [0 if flag else None for flag in batched])(*args), True


def only_where[T](active: jax.Array, new: T, old: T) -> T:
    """`new`, in code that runs because `in_any_run(active)`. Idle runs keep `old`; outside `vmap` it costs nothing."""

    def update(new: Any, old: Any) -> Any:
        return new if new is old else _update_leaf(active, new, old)

    return jax.tree.map(update, new, old)


def when[T](flag: jax.Array, change: Callable[[T], T], state: T) -> T:
    """`change(state)` if `flag`, else `state`."""
    return jax.lax.cond(in_any_run(flag), lambda old: only_where(flag, change(old), old), lambda old: old, state)


def repeat_while[T](going: Callable[[T], jax.Array], change: Callable[[T], T], state: T) -> T:
    """A while loop that ends when every run has ended."""
    return jax.lax.while_loop(
        lambda old: in_any_run(going(old)), lambda old: only_where(going(old), change(old), old), state
    )
