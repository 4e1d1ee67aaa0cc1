"""How to train on a table: the user's choices, and defaults that suit the data for the rest."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax.numpy as jnp
import optax

from jswarm.core.trees import require_count
from jswarm.data.splits import TEST_SHARE
from jswarm.data.tables.encoding import count_inputs
from jswarm.data.tables.problem import Problem
from jswarm.fitting.scoring import choose_metric
from jswarm.fitting.sparse_mlp import SparseMLP
from jswarm.models.mlp import MLP
from jswarm.training.recipe import Recipe, recipe_for
from jswarm.training.trainers import check_trainer, named_trainer
from jswarm.training.trainers.hybrid import hybrid

MOST_HIDDEN = 1024
SWARMS = ("smpso", "pso")
# A pure swarm matches gradients on a network and a table this small, and falls behind on larger ones.
_SWARM_WEIGHTS, _SWARM_ROWS = 80, 256
# With no more rows than these, a validation part is too noisy to choose anything on.
_VALIDATION_ROWS = {"classification": 512, "regression": 128}
_WIDE_ROWS, _LARGE_ROWS = 768, 16_384
_FULL_BATCH_CELLS, _SHARED_CELLS = 40_000, 10_000_000
_HYBRID_UPDATES = 10
# The full network is trained this many times as long as each pruned one.
_FIRST_PERIODS = 4


@dataclass(frozen=True, kw_only=True)
class TableLoop:
    """The settings that shape the compiled loop. Tables with equal loops and like sizes share a compilation."""

    network: MLP
    loss: str
    trainer: str
    preset: str
    steps: int
    batch_size: int | None = None
    keep: float = 0.7
    sparse_inputs: int | None = None

    @property
    def model(self) -> MLP | SparseMLP:
        """What is trained: `network`, or its twin for sparse inputs."""
        dense = self.network
        if self.sparse_inputs is None:
            return dense
        return SparseMLP(self.sparse_inputs, dense.hidden[0], dense.outputs, str(dense.activation))

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of `prune_path`."""
        if self.preset == "paper":
            return {"optimizer": self.trainer, "preset": "paper", "steps": self.steps}
        periods = len(Recipe(keep=self.keep).schedule(tuple(self.network.hidden))) - 1 + _FIRST_PERIODS
        period = max(1, self.steps // periods)
        recipe = Recipe(
            loss=self.loss,
            steps=min(self.steps, period * periods),
            first_share=_FIRST_PERIODS / periods,
            keep=self.keep,
            radius=0.2,
        )
        return {"optimizer": self._optimizer(period), "preset": recipe, "batch_size": self.batch_size}

    def _optimizer(self, period: int) -> Any:
        if self.trainer in SWARMS:
            shrinking = {"toward": "origin"} if self.trainer == "smpso" else {}
            return named_trainer(self.trainer, particles=30, max_velocity=0.1, **shrinking)
        period *= _HYBRID_UPDATES if self.trainer == "hybrid" else 1
        peak = 0.02 if self.batch_size else 0.04 if self.network.activation == "relu" else 0.1

        def rate(update: Any) -> Any:
            """A cosine for each width, so that every network has settled when it is judged."""
            first = _FIRST_PERIODS * period
            done = jnp.where(update < first, update / first, update % period / period)
            return peak * (1 + jnp.cos(jnp.pi * done)) / 2

        adam = optax.adam(rate, b2=0.99)
        return hybrid(gradient=adam, updates=_HYBRID_UPDATES) if self.trainer == "hybrid" else adam


@dataclass(frozen=True, kw_only=True)
class TableSettings:
    """Everything about training on one table.

    Attributes:
        penalties: The weight decays to choose among, each against the loss summed over the rows.
        weight_decay: The user's own, against the mean loss, in place of those.
        judge: What chooses the width. The "loop" charges a price for each weight, which suits rows that outnumber
            the weights; else the training "objective" does, or a "validation" part, which chooses the penalty too.
        least_rows: What splits are padded to, where a second compilation for all the rows would cost more.
    """

    loop: TableLoop
    inputs: int
    outputs: int
    metric: str
    penalties: tuple[float, ...] = (0.0,)
    weight_decay: float | None = None
    judge: str = "loop"
    least_rows: int = 0

    @property
    def sparse(self) -> bool:
        """Whether the inputs are kept sparse."""
        return self.loop.sparse_inputs is not None

    @property
    def padded_inputs(self) -> int:
        """The inputs with spare ones, so that like tables share a compilation. A swarm would pay to search those."""
        return self.inputs + (0 if self.loop.trainer in SWARMS or self.loop.preset == "paper" else -self.inputs % 8)

    @property
    def hidden(self) -> int:
        """The hidden units to start from."""
        return self.loop.network.hidden[0]

    @property
    def parameters(self) -> int:
        """The weights and biases to start from."""
        return (self.inputs + 1) * self.hidden + (self.hidden + 1) * self.outputs


def choose_settings(
    problem: Problem,
    *,
    hidden: int | None = None,
    trainer: str | None = None,
    preset: str = "default",
    steps: int | None = None,
    weight_decay: float | None = None,
    metric: str | None = None,
) -> TableSettings:
    """Check the user's choices, and make the others from the size of the table and the task alone."""
    _check(hidden, trainer, preset, steps, weight_decay)
    task, outputs = problem.target.task, problem.target.outputs
    inputs, sparse = count_inputs(problem.columns)
    sparse_inputs = inputs if sparse else None
    shared: dict[str, Any] = {"inputs": inputs, "outputs": outputs, "metric": choose_metric(metric, task)}
    # Two classes need one logit.
    logits = 1 if outputs == 2 else outputs

    if preset == "paper":
        if task == "regression" or weight_decay is not None:
            raise ValueError("the paper preset is for classification, and has no weight decay")
        # The paper's networks are 4-8-3, for 2,000 steps, and 9-12-1, for 4,000.
        width, limit = (8, 2000) if inputs <= 4 else (12, 4000)
        paper = TableLoop(
            network=MLP((hidden or width,), logits),
            loss="sigmoid_mse",
            trainer=trainer or "smpso",
            preset=preset,
            steps=steps or limit,
            sparse_inputs=sparse_inputs,
        )
        return TableSettings(loop=paper, **shared)

    size = padded_size(len(problem.y))
    validate, large = size > _VALIDATION_ROWS[task], size > _LARGE_ROWS
    tiny = not validate and size <= _SWARM_ROWS and (inputs + 1 + logits) * (hidden or 8) <= _SWARM_WEIGHTS
    trainer = trainer or ("smpso" if tiny else "gradient")
    width = 8 if tiny or trainer in SWARMS else 64 if large else 48 if size > _WIDE_ROWS else 16
    width = hidden or max(width, min(logits, 128))
    # Under weight decay a spare ReLU gains nothing, so the training objective alone shows how many are needed.
    # But a very few can all die, and where validation chooses, tanh did as well or better.
    activation = "tanh" if validate or width < 4 else "relu"
    batch_size = 512 if large else 256 if size > 512 and size * (inputs + logits) > _FULL_BATCH_CELLS else None
    updates = 12_000 if large else 3000 if batch_size else 1200
    loop = TableLoop(
        network=MLP((width,), logits, activation),
        loss="mse" if task == "regression" else "cross_entropy",
        trainer=trainer,
        preset=preset,
        steps=steps or (updates // _HYBRID_UPDATES if trainer == "hybrid" else updates),
        batch_size=batch_size,
        keep=0.6 if validate or tiny else 0.7,
        sparse_inputs=sparse_inputs,
    )
    if weight_decay is not None or not validate:
        penalties: tuple[float, ...] = (0.4 if tiny else 1.2,)
    elif large:
        penalties = (2.0, 20.0)
    else:
        penalties = (0.05, 0.4, 3.0) if task == "classification" else (0.1, 1.0, 6.0)
    shared["least_rows"] = size if sparse or (large and size * inputs < _SHARED_CELLS) else 0
    judge = "validation" if validate else "loop" if tiny else "objective"
    return TableSettings(loop=loop, penalties=penalties, weight_decay=weight_decay, judge=judge, **shared)


def padded_size(rows: int) -> int:
    """One of four sizes in each doubling, so that folds which differ by a row share a compilation."""
    step = max(32, 2 ** (rows.bit_length() - 3))
    return max(128, -(-rows // step) * step)


def _check(hidden: Any, trainer: Any, preset: Any, steps: Any, weight_decay: Any) -> None:
    recipe_for(preset)
    if trainer is not None:
        check_trainer(trainer, "tables")
    for name, count in (("hidden", hidden), ("steps", steps)):
        require_count(name, 1 if count is None else count)
    if hidden is not None and hidden > MOST_HIDDEN:
        raise ValueError(f"hidden is at most {MOST_HIDDEN:,}, not {hidden:,}")
    if weight_decay is not None and not (isinstance(weight_decay, Real) and 0 <= float(weight_decay) < float("inf")):
        raise ValueError(f"weight_decay is a number of at least 0, not {weight_decay!r}")


def default_seeds(problem: Problem) -> int:
    """Many splits where they are cheap, and few where one test part is large enough to trust."""
    if len(problem.y) * TEST_SHARE >= 5000:
        return 1
    return 10 if len(problem.y) * len(problem.columns) <= _FULL_BATCH_CELLS else 3
