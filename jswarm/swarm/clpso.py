"""Comprehensive learning PSO (Liang, Qin, Suganthan and Baskar 2006)."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.swarm.keywords import CLPSOKeywords
from jswarm.swarm.pso import Swarm
from jswarm.swarm.settings import require_number
from jswarm.swarm.shapes import Points
from jswarm.swarm.state import State


class CLPSO(Swarm):
    """Each coordinate of a particle follows the best of some particle, its teacher. Good on separable, rugged losses.

    Attributes:
        refresh_after: A particle takes new teachers after this many steps without improving.
    """

    stored_as = "clpso"

    inertia: Any = 0.6
    cognitive: Any = 1.49445
    social: Any = 0.0
    max_velocity: Any = "auto"
    refresh_after: Any = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("refresh_after", self.refresh_after, least=1)

    def start(self, key: jax.Array, state: State) -> State:
        return state.replace(memory=self._teachers(key, state))

    def move(self, key: jax.Array, state: State) -> State:
        teacher_key, move_key = jax.random.split(key)
        stale = (state.stalls > 0) & (state.stalls % self.refresh_after == 0)
        teachers = jnp.where(stale[:, None], self._teachers(teacher_key, state), state.memory)
        return super().move(move_key, state.replace(memory=teachers))

    def guides(self, key: jax.Array, state: State) -> tuple[Points, Points]:
        return jnp.take_along_axis(state.bests, state.memory, axis=0), super().guides(key, state)[1]

    def _teachers(self, key: jax.Array, state: State) -> Points:
        count, dimensions = state.bests.shape
        rival_key, learn_key, forced_key = jax.random.split(key, 3)
        own = jnp.arange(count, dtype=jnp.int32)[:, None]
        first, second = (own[None] + jax.random.randint(rival_key, (2, count, dimensions), 1, count, jnp.int32)) % count
        merit = state.best_scores.merit()
        winners = jnp.where(merit[first] <= merit[second], first, second)
        chance = 0.05 + 0.45 * np.expm1(np.linspace(0, 10, count)) / np.expm1(10)
        learns = jax.random.uniform(learn_key, (count, dimensions)) < chance[:, None]
        # A particle that would follow only itself learns one coordinate from another.
        forced = jnp.arange(dimensions)[None] == jax.random.randint(forced_key, (count, 1), 0, dimensions)
        return jnp.where(learns | (forced & ~learns.any(axis=1, keepdims=True)), winners, own)


def clpso(particles: int = 40, **settings: Unpack[CLPSOKeywords]) -> CLPSO:
    """Comprehensive learning PSO. It takes `refresh_after`, and every setting of `Swarm` and `Optimizer`.

    >>> jswarm.clpso(20, refresh_after=5).refresh_after
    5
    """
    return CLPSO(particles=particles, **settings)
