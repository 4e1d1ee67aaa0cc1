"""Noticing that a swarm has nothing more to find where it is."""

from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.struct import Struct
from jswarm.swarm.parts import Part
from jswarm.swarm.scores import Scores
from jswarm.swarm.shapes import Scalar
from jswarm.swarm.state import State


class StallWatch(Struct):
    """The median personal best when it last improved, and the swarm's age then."""

    score: Scores
    age: Scalar


class Restarts(Part):
    """A swarm is spent when it has stalled for `patience` steps, or its better half scores the same."""

    patience: Any

    def start(self, key: jax.Array, state: State) -> State:
        return self.keep(state, StallWatch(score=state.best_scores[0], age=state.age)).counted("restarts", False)

    def after(self, key: jax.Array, state: State) -> State:
        # The median keeps improving while a swarm closes in, even if one lucky particle leads for a long time.
        median = state.best_scores[jnp.argmax(state.best_scores.ranks() == len(state.bests) // 2)]
        old = self.own(state)
        better = median.beats(old.score)
        return self.keep(
            state, StallWatch(score=median.where(better, old.score), age=jnp.where(better, state.age, old.age))
        )

    def is_spent(self, state: State) -> Scalar:
        watch, leader = self.own(state), state.best_scores[state.best_scores.first()]
        level = jnp.abs(watch.score.above(leader)) <= 4 * leader.rounding
        waited = state.age - watch.age
        return (waited >= self.patience) | (level & (waited >= 5))
