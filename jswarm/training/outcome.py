"""What the train-and-prune loop returns."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.history import Record
from jswarm.core.struct import Struct, static
from jswarm.core.trees import is_traced
from jswarm.models.network import Network, Trained, Variables
from jswarm.pruning.shrink import Pruned, shrink


class Stage(Struct):
    """The network at one width, after its training. Removed units are zeros, so the original model runs it.

    Attributes:
        masks: Which units of each layer are left, and `widths` how many.
        loss: On the training rows, without weight decay. Infinite for a stage that was not reached.
        step: When its training ended.
    """

    variables: Variables
    masks: tuple[jax.Array, ...]
    widths: jax.Array
    parameters: jax.Array
    loss: jax.Array
    validation_loss: jax.Array | None
    step: jax.Array


class Path(Struct):
    """Every width that the loop went through.

    Attributes:
        stages: A `Stage` whose arrays have a row for each number of cuts.
        cuts: The cuts made. It is 0 if the loss never fell low enough for one.
        chosen: The row of `stages` that the loop picks.
        history: As in `Fit`.
        steps: The steps taken, and `evaluations` the losses and gradients computed.
    """

    network: Network = static()
    sample: Any
    stages: Stage
    cuts: jax.Array
    chosen: jax.Array
    history: Record
    steps: jax.Array
    evaluations: jax.Array

    def stage(self, index: Any = None) -> Stage:
        """The stage after `index` cuts; by default the chosen one."""
        index = self.chosen if index is None else index
        return jax.tree.map(lambda rows: (jnp.asarray(rows) if is_traced(index) else rows)[index], self.stages)

    @property
    def variables(self) -> Any:
        """The chosen network at full size, with zeros for its removed units."""
        return self.network.as_given(self.stage().variables)

    @property
    def trained(self) -> Trained:
        return Trained(network=self.network, variables=self.variables)

    @property
    def widths(self) -> jax.Array:
        return self.stage().widths

    def accuracies(self, x: Any, y: jax.Array) -> jax.Array:
        """The accuracy of every stage on labelled rows; NaN for one that was not reached."""

        def accuracy(variables: Variables) -> jax.Array:
            outputs = self.network.predict(variables, x)
            return jnp.mean((outputs[..., 0] > 0 if outputs.shape[-1] == 1 else outputs.argmax(axis=-1)) == y)

        reached = jnp.arange(len(self.stages.loss)) <= self.cuts
        return jnp.where(reached, jax.lax.map(accuracy, self.stages.variables), jnp.nan)

    def shrink(self, index: int | None = None) -> "PrunedFit":
        """The chosen stage, or another, with really smaller arrays. It cannot be traced."""
        if is_traced(self):
            raise ValueError(
                "widths depend on the data, so shrinking cannot be traced: use prune_path under jit or sweep"
            )
        if jnp.ndim(self.chosen):
            raise ValueError("this holds many paths: take one with jax.tree.map(lambda rows: rows[i], path)")
        if index is not None and not 0 <= index <= self.cuts:
            raise ValueError(f"the path has stages 0 to {self.cuts}, not {index}")
        stage = self.stage(index)
        small = shrink(self.network, stage.variables, stage.masks, self.sample, original=self.stage(0).variables)
        return PrunedFit(**vars(small), loss=float(stage.loss), path=self)


class PrunedFit(Pruned):
    """A trained and pruned network.

    Attributes:
        report: The units kept and the sizes, against the full network before its first cut.
        loss: On the training rows.
        path: All the widths, with their losses; `path.accuracies(x, y)` scores them.
    """

    loss: float
    path: Path = dataclasses.field(repr=False)
