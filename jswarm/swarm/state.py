"""What an optimiser carries from one step to the next."""

from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.struct import Struct, static
from jswarm.swarm.space import Space


class Scores(Struct):
    """Losses, and with constraints the amount by which each point breaks them. Feasible points rank first."""

    loss: jax.Array
    violation: jax.Array | None = None

    @classmethod
    def of(cls, loss: jax.Array, violation: jax.Array | None = None) -> "Scores":
        """A loss that is not finite becomes the worst score there is."""
        finite = jnp.isfinite(loss)
        if violation is not None:
            violation = jnp.where(finite & ~jnp.isnan(violation), violation, jnp.inf)
        return cls(loss=jnp.where(finite, loss, jnp.inf), violation=violation)

    def __getitem__(self, index: Any) -> "Scores":
        return jax.tree.map(lambda values: values[index], self)

    def beats(self, other: "Scores") -> jax.Array:
        if self.violation is None or other.violation is None:
            return self.loss < other.loss
        return (self.violation < other.violation) | ((self.violation == other.violation) & (self.loss < other.loss))

    def where(self, chosen: jax.Array, other: "Scores") -> "Scores":
        return jax.tree.map(lambda ours, theirs: jnp.where(chosen, ours, theirs), self, other)

    def ranks(self) -> jax.Array:
        """0 for the best point, and so on. Ties go to the earlier one."""
        count = len(self.loss)
        # Comparing all pairs vectorises, and beats a sort for swarms of the usual size.
        if count > 128:
            return jnp.argsort(self.order()).astype(jnp.int32)
        ours, theirs = self[:, None], self[None, :]
        ahead = theirs.beats(ours) | (~ours.beats(theirs) & jnp.tri(count, k=-1, dtype=bool))
        return ahead.sum(axis=1, dtype=jnp.int32)

    def order(self) -> jax.Array:
        """The indices of the points, best first."""
        return jnp.lexsort(jax.tree.leaves(self))

    def merit(self) -> jax.Array:
        """One number for each point that sorts as the scores do."""
        return self.loss if self.violation is None else self.ranks().astype(self.loss.dtype)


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
        extent: Half the width of the starting range in each coordinate.
        counts: Running totals of events, such as restarts, which go into the history.
        memory: Whatever a variant's `start` returned.
    """

    space: Space
    noisy: bool = static()
    positions: jax.Array
    velocities: jax.Array
    scores: Scores
    bests: jax.Array
    best_scores: Scores
    best: jax.Array
    best_score: Scores
    pending: jax.Array
    retrying: jax.Array
    stalls: jax.Array
    swarm_stall: jax.Array
    age: jax.Array
    step: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    extent: jax.Array
    counts: dict[str, jax.Array]
    memory: Any = None
    basis: Any = None
    stall_watch: Any = None

    @property
    def params(self) -> Any:
        """The best point so far, as the user's pytree."""
        return self.space.unflatten(self.best)

    @property
    def loss(self) -> jax.Array:
        return self.best_score.loss

    @property
    def leader(self) -> jax.Array:
        """The best of the personal bests, the papers' g."""
        return self.bests[jnp.argmin(self.best_scores.merit())]

    def counted(self, name: str, events: jax.Array) -> "State":
        return self.replace(counts={**self.counts, name: self.counts[name] + jnp.sum(events, dtype=jnp.int32)})


class Info(Struct):
    """The diagnostics of one step.

    Attributes:
        loss: The best loss so far.
        mean_loss: The mean of the particles' finite losses.
        diversity: The root mean square distance of the particles from their centre, per coordinate.
        evaluations: The total so far.
        counts: Totals of mutations and restarts, and the best point's "violation" if there are constraints.
    """

    loss: jax.Array
    mean_loss: jax.Array
    diversity: jax.Array
    evaluations: jax.Array
    counts: dict[str, jax.Array]

    @classmethod
    def of(cls, state: State) -> "Info":
        finite = jnp.isfinite(state.scores.loss)
        mean = jnp.mean(state.scores.loss, where=finite)
        # A sample of the coordinates is as telling as all of a large network's, and costs nothing.
        sample = state.positions[:, :: -(-state.positions.shape[1] // 1024)]
        violation = {} if state.best_score.violation is None else {"violation": state.best_score.violation}
        return cls(
            loss=state.loss,
            mean_loss=jnp.where(finite.any(), mean, jnp.inf),
            diversity=jnp.sqrt(jnp.mean(jnp.square(sample - sample.mean(axis=0, keepdims=True)))),
            evaluations=state.evaluations,
            counts={**state.counts, **violation},
        )

    def record(self) -> dict[str, jax.Array]:
        names = ("loss", "mean_loss", "diversity", "evaluations")
        return {**{name: getattr(self, name) for name in names}, **self.counts}
