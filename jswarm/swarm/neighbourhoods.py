"""Whose best each particle is drawn to."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.trees import is_traced
from jswarm.swarm.shapes import Points
from jswarm.swarm.state import State


def _everyone(key: jax.Array, state: State) -> Any:
    return np.tile(np.arange(len(state.bests)), (len(state.bests), 1))


def _ring(key: jax.Array, state: State) -> Any:
    count = len(state.bests)
    return (np.arange(count)[:, None] + [0, -1, 1]) % count


def _von_neumann(key: jax.Array, state: State) -> Any:
    # The rows are joined in a helix, so any number of particles makes a torus.
    count = len(state.bests)
    width = math.isqrt(count)
    return (np.arange(count)[:, None] + [0, -1, 1, -width, width]) % count


def _random(key: jax.Array, state: State) -> Any:
    count = len(state.bests)
    return jnp.column_stack([jnp.arange(count), jax.random.randint(key, (count, 3), 0, count)])


def _elite(key: jax.Array, state: State) -> Any:
    count = len(state.bests)
    return state.best_scores.order()[jax.random.randint(key, (count, 1), 0, max(2, count // 20))]


NEIGHBOURHOODS: dict[str, Callable[[jax.Array, State], Any]] = {
    "global": _everyone,
    "ring": _ring,
    "von_neumann": _von_neumann,
    "random": _random,
    "elite": _elite,
    "centre": _everyone,
}


def check_neighbourhood(neighbourhood: Any, particles: int) -> None:
    if isinstance(neighbourhood, str):
        if neighbourhood not in NEIGHBOURHOODS:
            raise ValueError(f"unknown neighbourhood {neighbourhood!r}; choose from {', '.join(NEIGHBOURHOODS)}")
    elif not (callable(neighbourhood) or is_traced(neighbourhood)):
        indices = np.asarray(neighbourhood)
        if indices.dtype.kind not in "iu" or not ((-particles <= indices) & (indices < particles)).all():
            raise ValueError(f"a neighbourhood is a name, a function or indices of the {particles} particles")


def neighbours_of(neighbourhood: Any, key: jax.Array, state: State) -> jax.Array:
    """A row of indices for each particle."""
    if isinstance(neighbourhood, str):
        neighbourhood = NEIGHBOURHOODS[neighbourhood]
    neighbours = jnp.asarray(neighbourhood(key, state) if callable(neighbourhood) else neighbourhood)
    if neighbours.ndim != 2 or len(neighbours) != len(state.bests):
        raise ValueError(f"a neighbourhood needs a row of indices for each particle, not shape {neighbours.shape}")
    return neighbours


def social_guides(neighbourhood: Any, key: jax.Array, state: State) -> Points:
    """The best position among each particle's neighbours; one row if all share it."""
    name = neighbourhood if isinstance(neighbourhood, str) else None
    if name == "global":
        return state.leader[None]
    if name == "centre":
        # When scores are noisy the fittest is mostly the luckiest; a mean keeps what every particle has learned.
        weights = (len(state.positions) - state.scores.ranks()).astype(state.positions.dtype)
        return jnp.matmul((weights / weights.sum())[None], state.positions, precision="highest")
    neighbours = neighbours_of(neighbourhood, key, state)
    choice = jnp.argmin(state.best_scores.merit()[neighbours], axis=1, keepdims=True)
    return state.bests[jnp.take_along_axis(neighbours, choice, axis=1)[:, 0]]
