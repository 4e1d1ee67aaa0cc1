"""Ask and tell: a step taken apart, for losses that JAX cannot trace.

Outside `jit`, `ask` returns only the points that need a score. Under it shapes are fixed, so it returns all of them,
and `tell` ignores the losses that were not needed.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.keys import fast_key
from jswarm.core.trees import is_traced
from jswarm.swarm.space import Space
from jswarm.swarm.state import Info, Scores, State

if TYPE_CHECKING:
    from jswarm.swarm.optimizer import Optimizer


def ask(optimizer: "Optimizer", state: State) -> Any:
    points = _unflatten(state.space, (state.positions, state.bests)[: 1 + state.noisy])
    wanted = _wanted(optimizer, state)
    return points if wanted is None else jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)[wanted]), points)


def tell(optimizer: "Optimizer", key: jax.Array, state: State, losses: Any, violations: Any) -> tuple[State, Info]:
    if (violations is None) != (state.best_score.violation is None):
        raise ValueError("tell takes violations if, and only if, init was called with constrained=True")
    wanted, total = _wanted(optimizer, state), optimizer.particles * (1 + state.noisy)
    asked = total if wanted is None else int(wanted.sum())

    def for_all_points(values: Any) -> Any:
        values = (jnp if is_traced(values) or isinstance(values, jax.Array) else np).asarray(values, state.loss.dtype)
        if values.shape == (total,):
            return values
        if values.shape != (asked,) or wanted is None:
            raise ValueError(f"ask gave {asked} points, so tell needs {asked} numbers, not shape {values.shape}")
        return values[np.maximum(np.cumsum(wanted) - 1, 0)]

    return _tell(
        optimizer, key, state, for_all_points(losses), violations if violations is None else for_all_points(violations)
    )


def _wanted(optimizer: "Optimizer", state: State) -> np.ndarray | None:
    """Which points need a score; None for all of them."""
    if optimizer.round_sizes(state.noisy) == (optimizer.particles, 0) or is_traced(state.pending):
        return None
    wanted = np.asarray(state.pending)
    return np.append(wanted, np.full(len(wanted), not state.retrying)) if state.noisy else wanted


@jax.jit
def _unflatten(space: Space, points: tuple[jax.Array, ...]) -> Any:
    return jax.vmap(space.unflatten)(jnp.concatenate(points))


@jax.jit
def _tell(
    optimizer: "Optimizer", key: jax.Array, state: State, losses: jax.Array, violations: jax.Array | None
) -> tuple[State, Info]:
    key, count = fast_key(key), optimizer.particles
    scores = Scores.of(losses, violations if violations is None else jnp.maximum(violations, 0))
    told = optimizer.absorb(state, scores[:count])
    if state.noisy:
        rescored = optimizer.absorb(state, scores[:count], scores[count:])
        told = jax.lax.cond(state.retrying, lambda: told, lambda: rescored)
    if (due := optimizer.retries(told)) is None:
        return optimizer.conclude(key, told)
    again = optimizer.retry(told).replace(retrying=jnp.array(True))
    waiting = due & ~told.retrying & again.pending.any()
    return jax.lax.cond(waiting, lambda: (again, Info.of(told)), lambda: optimizer.conclude(key, told))
