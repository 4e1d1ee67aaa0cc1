"""Any optimiser as a stage."""

from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.struct import Struct
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.scores import Scores
from jswarm.swarm.shapes import Points, Scalar
from jswarm.swarm.space import Space
from jswarm.swarm.stages.stage import Course, RelayStage
from jswarm.swarm.state import State


class Paused(Struct):
    """The optimiser's own state, and whether it has just restarted."""

    wanted: Scalar
    swarm: State
    restarted: Scalar


class Population(RelayStage):
    """Its turn ends when it restarts. The point that it is handed joins it as a particle, unless it starts afresh."""

    explores = True
    stored_as = "population"

    optimizer: Optimizer
    afresh: bool = False

    @property
    def name(self) -> str:
        return self.optimizer.stage_names[0]

    def spread_over(self, spread: Any) -> "Population":
        return self.replace(optimizer=self.optimizer.replace(spread=spread))

    def most(self, space: Space) -> int:
        return self.optimizer.particles

    def blank(self, key: jax.Array, course: Course) -> Paused:
        steps = course.budget // self.optimizer.cost_range(noisy=False)[0]
        outer = course.state
        outer = outer.replace(counts={}, steps=steps, best_score=outer.best_score.replace(constraints=None))
        swarm = self.optimizer.scattered(key, outer)
        return Paused(wanted=jnp.int32(0), swarm=swarm, restarted=jnp.array(self.afresh))

    def begin(self, key: jax.Array, course: Course, memory: Paused, elsewhere: Points) -> Paused:
        swarm = memory.swarm
        joins = ~memory.restarted & course.score.beats(swarm.best_scores[swarm.best_scores.first()])
        row = jnp.argmax(swarm.pending)
        swarm = swarm.replace(
            positions=swarm.positions.at[row].set(jnp.where(joins, course.point, swarm.positions[row]))
        )
        return memory.replace(wanted=swarm.pending.sum(dtype=jnp.int32), swarm=swarm)

    def points(self, course: Course, memory: Paused, rows: jax.Array) -> Points:
        swarm = memory.swarm
        if self.optimizer.round_sizes(noisy=False) != (self.optimizer.particles, 0):
            rows = jnp.nonzero(swarm.pending, size=len(swarm.pending))[0][rows]
        return swarm.positions[rows]

    def learn(self, key: jax.Array, course: Course, memory: Paused, scores: Scores, slopes: jax.Array | None) -> Paused:
        old = memory.swarm
        swarm, _ = self.optimizer.told(key, old, scores.like(old.best_score)[jnp.cumsum(old.pending) - 1])
        restarted = (swarm.step > old.step) & (swarm.age == 0)
        wanted = jnp.where(restarted, 0, swarm.pending.sum(dtype=jnp.int32))
        return Paused(wanted=wanted, swarm=swarm, restarted=restarted)
