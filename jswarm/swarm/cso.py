"""The competitive swarm optimiser (Cheng and Jin 2015)."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp

from jswarm.backend.draws import uniform_pair
from jswarm.swarm.keywords import CSOKeywords
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.settings import require_number
from jswarm.swarm.shapes import Scalar
from jswarm.swarm.state import State


class CSO(Optimizer):
    """Particles meet in random pairs, and each loser moves: `v <- r1 v + r2 (winner - x) + phi r3 (mean - x)`.

    Only the losers are scored again, so a step costs half the swarm. It suits thousands of dimensions.

    Attributes:
        social: phi, the pull to the swarm's mean.
    """

    stored_as = "cso"

    social: Any = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("social", self.social)
        if self.particles % 2:
            raise ValueError(f"cso pairs its particles, so it needs an even number, not {self.particles}")

    def round_sizes(self, noisy: bool) -> tuple[int, int | None]:
        return (self.particles, 0) if noisy else (self.particles // 2, self.particles // 2)

    def start(self, key: jax.Array, state: State) -> State:
        return state.replace(pending=jnp.arange(self.particles) < self.round_sizes(state.noisy)[0])

    def retries(self, state: State) -> Scalar | None:
        # A new swarm is scored in two halves.
        return None if state.noisy else state.age == 0

    def retry(self, state: State) -> State:
        return state.replace(pending=~state.pending)

    def move(self, key: jax.Array, state: State) -> State:
        pair_key, pull_key, mean_key = jax.random.split(key, 3)
        first, second = jax.random.permutation(pair_key, self.particles).reshape(2, -1)
        second_wins = state.scores[second].beats(state.scores[first])
        winners, losers = jnp.where(second_wins, second, first), jnp.where(second_wins, first, second)
        x = state.positions[losers]
        r1, r2 = uniform_pair(pull_key, x.shape, x.dtype)
        r3, _ = uniform_pair(mean_key, x.shape, x.dtype)
        to_mean = jnp.asarray(self.social, x.dtype) * (state.positions.mean(axis=0, keepdims=True) - x)
        velocities = r1 * state.velocities[losers] + r2 * (state.positions[winners] - x) + r3 * to_mean
        return state.replace(
            positions=state.positions.at[losers].set(x + velocities),
            velocities=state.velocities.at[losers].set(velocities),
            pending=state.pending.at[winners].set(state.noisy),
        )


def cso(particles: int = 100, **settings: Unpack[CSOKeywords]) -> CSO:
    """The competitive swarm, for thousands of dimensions. It takes `social`, and every setting of `Optimizer`.

    >>> jswarm.cso(100).round_sizes(noisy=False)[0]
    50
    """
    return CSO(particles=particles, **settings)
