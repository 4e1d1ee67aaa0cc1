"""What an optimiser carries from one step to the next."""

from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.struct import Struct, static
from jswarm.swarm.scores import Scores
from jswarm.swarm.shapes import PerParticle, Point, Points, Scalar
from jswarm.swarm.space import Space
from jswarm.swarm.variables import with_options


class State(Struct):
    """A swarm between two steps. Arrays have a row for each particle.

    Attributes:
        positions: The points to score next; in a variant's hooks, the points just scored.
        scores: The latest score of each particle.
        bests: Each particle's best position since the last restart, and `best_scores` their scores.
        best: The best position of the whole run, and `best_score` its score.
        pending: Which positions still need a score.
        retrying: Whether those are a step's second round.
        stalls: Steps since each particle's best improved; `swarm_stall`, since the best of them did.
        age: Steps since the last restart.
        steps: The planned length of the run.
        extent: Half the width of the starting range in each coordinate: the search's unit of length.
        counts: Running totals of events, such as restarts, which go into the history.
        memory: A variant's own state, from its `start`.
        parts: Each part's own state, by its name.
    """

    space: Space
    noisy: bool = static()
    positions: Points
    velocities: Points
    scores: Scores
    bests: Points
    best_scores: Scores
    best: Point
    best_score: Scores
    pending: PerParticle
    retrying: Scalar
    stalls: PerParticle
    swarm_stall: Scalar
    age: Scalar
    step: Scalar
    steps: Scalar
    evaluations: Scalar
    extent: Point
    counts: dict[str, Scalar]
    memory: Any
    parts: dict[str, Any]

    @property
    def params(self) -> Any:
        """The best point so far, as the user's pytree."""
        return with_options(self.space.unflatten(self.best))

    @property
    def loss(self) -> Scalar:
        return self.best_score.loss

    @property
    def leader(self) -> Point:
        """The best of the personal bests, the papers' g."""
        return self.bests[self.best_scores.first()]

    @property
    def units(self) -> Point:
        """`extent`, safe to divide by where a coordinate cannot move."""
        return jnp.where(self.extent > 0, self.extent, 1)

    def counted(self, name: str, events: jax.Array | bool) -> "State":
        """With the true `events` added to a count. A hook's `start` opens one with `counted(name, False)`."""
        return self.replace(counts={**self.counts, name: self.counts.get(name, 0) + jnp.sum(events, dtype=jnp.int32)})


class Info(Struct):
    """The diagnostics of one step.

    Attributes:
        loss: The best loss so far.
        mean_loss: The mean of the particles' finite losses.
        diversity: The root mean square distance of the particles from their centre, per coordinate.
        evaluations: The total so far.
        counts: Totals of mutations and restarts, and the best point's "violation" if there are constraints.
    """

    loss: Scalar
    mean_loss: Scalar
    diversity: Scalar
    evaluations: Scalar
    counts: dict[str, Scalar]

    @classmethod
    def of(cls, state: State) -> "Info":
        finite = jnp.isfinite(state.scores.loss)
        mean = jnp.mean(state.scores.loss, where=finite)
        # A sample of the coordinates is as telling as all of a large network's, and costs nothing.
        stride = -(-state.positions.shape[1] // 1024)
        sample = state.positions[:, ::stride]
        # Squares of very large or small units would leave the range of a float.
        widest = state.extent[::stride].max()
        unit = jnp.where(widest > 0, widest, 1)
        offsets = (sample - sample.mean(axis=0, keepdims=True)) / unit
        violation = {} if state.best_score.violation is None else {"violation": state.best_score.violation}
        return cls(
            loss=state.loss,
            mean_loss=jnp.where(finite.any(), mean, jnp.inf),
            diversity=unit * jnp.sqrt(jnp.mean(jnp.square(offsets))),
            evaluations=state.evaluations,
            counts={**state.counts, **violation},
        )

    def record(self) -> dict[str, jax.Array]:
        names = ("loss", "mean_loss", "diversity", "evaluations")
        return {**{name: getattr(self, name) for name in names}, **self.counts}
