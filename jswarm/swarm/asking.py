"""The user's side of ask and tell.

Outside `jit`, `ask` returns only the points that need a score. Under it shapes are fixed, so it returns all of them,
and `tell` ignores the losses that were not needed. `wanted` marks the rows that are handed out; None is all.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.trees import is_traced
from jswarm.swarm.scores import Scores, split_losses, with_remainders
from jswarm.swarm.shapes import Points
from jswarm.swarm.space import Space
from jswarm.swarm.state import State
from jswarm.swarm.variables import with_options


def stacked(space: Space, *points: Points) -> Any:
    """The user's pytree, with a row in each leaf for each point."""
    if len(points) == 1 and space.is_vector:
        return points[0]
    return _stacked(space, *points)


@jax.jit
def _stacked(space: Space, *points: Points) -> Any:
    return jax.vmap(space.unflatten)(jnp.concatenate(points))


def handed_out(points: Any, wanted: np.ndarray | None) -> Any:
    if wanted is not None:
        points = jax.tree.map(lambda leaf: jax.device_put(np.asarray(leaf)[wanted]), points)
    return with_options(points)


def taken_in(state: State, losses: Any, violations: Any, wanted: np.ndarray | None, total: int) -> tuple[State, Scores]:
    """What the user told, with a row for each of `total` points, and a state that can hold all its digits."""
    if (violations is None) != (state.best_score.violation is None):
        raise ValueError("tell takes violations if, and only if, init was called with constrained=True")
    asked, dtype = total if wanted is None else int(wanted.sum()), state.loss.dtype

    def for_all_points(values: Any, most_axes: int) -> Any:
        values = (jnp if isinstance(values, jax.Array) or is_traced(values) else np).asarray(values)
        if not 0 < values.ndim <= most_axes or len(values) not in (total, asked):
            raise ValueError(f"ask gave {asked} points, so tell needs {asked} numbers, not shape {values.shape}")
        return values if wanted is None or len(values) == total else values[np.maximum(np.cumsum(wanted) - 1, 0)]

    losses = for_all_points(losses, 1)
    remainder: Any = None
    if losses.dtype.itemsize > dtype.itemsize:
        losses, remainder = split_losses(losses.astype(float))
        state = state if state.best_score.remainder is not None else with_remainders(state)
    if violations is not None:
        violations = for_all_points(violations, 2).astype(dtype).reshape(total, -1)
        if (known := state.best_score.constraints) is not None and len(known) != violations.shape[1]:
            raise ValueError(f"tell got {violations.shape[1]} constraints: give that number to init as `constrained`")
    return state, Scores(loss=losses.astype(dtype), remainder=remainder, constraints=violations)
