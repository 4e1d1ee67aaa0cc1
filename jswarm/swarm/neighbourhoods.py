"""Whose best each particle is drawn to."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.swarm.state import State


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


NEIGHBOURHOODS: dict[str, Callable[[jax.Array, State], Any] | None] = {
    "global": None,
    "ring": _ring,
    "von_neumann": _von_neumann,
    "random": _random,
    "elite": _elite,
    "centre": None,
}


def social_guides(neighbourhood: Any, key: jax.Array, state: State) -> jax.Array:
    """The best position among each particle's neighbours; one row if all share it."""
    if isinstance(neighbourhood, str):
        if neighbourhood == "centre":
            # When scores are noisy the fittest is mostly the luckiest; a mean keeps what every particle has learned.
            weights = (len(state.positions) - state.scores.ranks()).astype(state.positions.dtype)
            return (weights / weights.sum())[None] @ state.positions
        neighbourhood = NEIGHBOURHOODS[neighbourhood]
    if neighbourhood is None:
        return state.leader[None]
    neighbours = jnp.asarray(neighbourhood(key, state) if callable(neighbourhood) else neighbourhood)
    if neighbours.ndim != 2 or len(neighbours) != len(state.bests):
        raise ValueError(f"a neighbourhood needs a row of indices for each particle, not shape {neighbours.shape}")
    choice = jnp.argmin(state.best_scores.merit()[neighbours], axis=1, keepdims=True)
    return state.bests[jnp.take_along_axis(neighbours, choice, axis=1)[:, 0]]
