"""What `minimize` returns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.history import Record
from jswarm.core.struct import Struct, static
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.state import State


class Result(Struct):
    """What `minimize` found.

    Attributes:
        params: The best point, with the structure, shapes and dtypes of the start.
        loss: Its loss.
        violation: By how much it breaks the constraints: 0 if it is feasible.
        history: An array by step for "loss", "mean_loss", "diversity", "evaluations", the optimiser's counts, and
            "positions" if asked for. After an early stop the last entry repeats.
        steps: The steps taken.
        evaluations: The calls of the loss.
        gradients: How many of those also took its gradient.
        found_by: The index in `stages` of the one that found the best point; -1 if a relay never bettered its start.
        table: With `workers`, a data frame of every evaluation.
    """

    params: Any
    loss: jax.Array
    violation: jax.Array
    history: Record
    steps: jax.Array
    evaluations: jax.Array
    gradients: jax.Array
    found_by: jax.Array
    stages: tuple[str, ...] = static()
    table: Any = static(None)

    @classmethod
    def of(cls, optimizer: Optimizer, state: State, history: Record, taken: Any) -> "Result":
        violation, zero = state.best_score.violation, jnp.zeros_like(state.evaluations)
        return cls(
            params=state.params,
            loss=state.loss,
            violation=jnp.zeros_like(state.loss) if violation is None else violation,
            history=history,
            steps=taken,
            evaluations=state.evaluations,
            gradients=state.counts.get("gradients", zero),
            found_by=state.counts.get("found_by", zero),
            stages=optimizer.stage_names,
        )

    @property
    def stage(self) -> Any:
        """The name of the stage that found the best point, or "start"; an array of names for a batch of results."""
        return np.array([*self.stages, "start"], object)[np.asarray(self.found_by)]
