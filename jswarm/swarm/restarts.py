"""Noticing that a swarm has nothing more to find where it is."""

import jax
import jax.numpy as jnp

from jswarm.core.struct import Struct
from jswarm.swarm.state import Scores, State


class StallWatch(Struct):
    """The median personal best when it last improved, and the swarm's age then."""

    score: Scores
    age: jax.Array


def watch(state: State) -> StallWatch:
    # The median keeps improving while a swarm closes in, even if one lucky particle leads for a long time.
    median = state.best_scores[jnp.argmax(state.best_scores.ranks() == len(state.bests) // 2)]
    if state.stall_watch is None:
        return StallWatch(score=median, age=state.age)
    old = state.stall_watch
    improved = median.beats(old.score)
    return StallWatch(score=median.where(improved, old.score), age=jnp.where(improved, state.age, old.age))


def is_spent(state: State, patience: jax.Array) -> jax.Array:
    """Whether the swarm has stalled for `patience` steps, or its better half scores the same to within rounding."""
    median, leader = state.stall_watch.score.loss, state.best_scores.loss[jnp.argmin(state.best_scores.merit())]
    level = jnp.abs(median - leader) <= 4 * jnp.finfo(leader.dtype).eps * jnp.abs(leader)
    waited = state.age - state.stall_watch.age
    return (waited >= patience) | (level & (waited >= 5))
