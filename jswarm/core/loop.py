"""The one loop behind `minimize`, `train` and `prune_path`: it steps, records and stops."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jswarm.core.branching import in_any_run, only_where
from jswarm.core.struct import Struct
from jswarm.core.trees import is_traced, require_count

type Record = dict[str, jax.Array]
type Step = Callable[[jax.Array, Any], tuple[Any, Record]]


class Stopping(Struct):
    """When to end before the last step. Each rule is off while it is None."""

    target: Any = None
    patience: Any = None
    evaluations: Any = None


class Run(Struct):
    """A loop part-way through."""

    key: jax.Array
    state: Any
    history: Record
    taken: jax.Array
    stopped: jax.Array
    lowest: jax.Array
    lowest_at: jax.Array

    @classmethod
    def start(cls, key: jax.Array, state: Any, record: Record, steps: int) -> "Run":
        """`record` has the shapes and dtypes of one step's record."""
        history = {name: jnp.zeros((steps, *value.shape), value.dtype) for name, value in record.items()}
        zero, worst = jnp.zeros((), jnp.int32), jnp.full((), jnp.inf, record["loss"].dtype)
        return cls(
            key=key, state=state, history=history, taken=zero, stopped=jnp.array(False), lowest=worst, lowest_at=zero
        )

    def resumed(self, state: Any) -> "Run":
        """The same history, to be continued from another state with the stopping rules reset."""
        worst = jnp.full_like(self.lowest, jnp.inf)
        return self.replace(state=state, stopped=jnp.array(False), lowest=worst, lowest_at=self.taken)

    def full_history(self) -> Record:
        """The history, with the last record repeated over the steps that were not taken."""
        rows = jnp.minimum(jnp.arange(len(self.history["loss"])), jnp.maximum(self.taken - 1, 0))
        return {name: values[rows] for name, values in self.history.items()}


def planned_steps(steps: int | None, evaluations: int | None, cost_range: tuple[int, int], default: int) -> int:
    """The length of a run, given the fewest and the most evaluations that one of its steps makes."""
    for name, count in (("steps", steps), ("evaluations", evaluations)):
        require_count(name, 1 if count is None else count)
    if evaluations is None:
        return steps or default
    least, most = cost_range
    if evaluations < most:
        raise ValueError(f"evaluations={evaluations} is less than the {most} that the first step can need")
    return min(steps or evaluations, evaluations // least)


def advance(run: Run, step: Step, stopping: Stopping, until: Any, cost: Callable[[Any], Any]) -> Run:
    """Takes steps until `run.taken` reaches `until` or a rule stops it. Under `vmap`, until every run has stopped.

    `step(key, state)` returns the next state and a record with at least "loss" and "evaluations". Patience watches
    "validation_loss" where there is one. `cost(state)` bounds the evaluations of the next step.
    """

    def active(run: Run) -> jax.Array:
        return ~run.stopped & (run.taken < until)

    def take_step(run: Run) -> Run:
        state, record = step(jax.random.fold_in(run.key, run.taken), run.state)
        # An idle run writes past its last record, where `full_history` never looks.
        history = {name: values.at[run.taken].set(record[name], mode="drop") for name, values in run.history.items()}
        old = run.replace(history=history)
        new = _judge(old.replace(state=state, taken=run.taken + 1), record, stopping, cost)
        return only_where(active(run), new, old)

    return jax.lax.while_loop(lambda run: in_any_run(active(run)), take_step, run)


def _judge(run: Run, record: Record, stopping: Stopping, cost: Callable[[Any], Any]) -> Run:
    stopped = run.stopped
    # A point that breaks a constraint has not reached anything.
    feasible = record.get("violation", 0) == 0
    if stopping.target is not None:
        stopped |= (record["loss"] <= stopping.target) & feasible
    if stopping.evaluations is not None:
        stopped |= record["evaluations"] + cost(run.state) > stopping.evaluations
    if stopping.patience is not None:
        watched = jnp.where(feasible, record.get("validation_loss", record["loss"]), jnp.inf)
        improved = (watched < run.lowest) | jnp.logical_not(feasible)
        run = run.replace(
            lowest=jnp.where(improved, watched, run.lowest), lowest_at=jnp.where(improved, run.taken, run.lowest_at)
        )
        stopped |= run.taken - run.lowest_at >= stopping.patience
    return run.replace(stopped=stopped)


class Store(Protocol):
    """Somewhere to keep a run, such as `jswarm.Checkpoint`."""

    @property
    def every(self) -> int | None: ...

    def restore(self, run: Run, job: Any) -> Run: ...

    def save(self, run: Run) -> None: ...


def run_in_parts(
    run: Run,
    advance_to: Callable[[Run, int], Run],
    job: Any,
    callback: Callable[[int, dict[str, Any]], Any] | None,
    checkpoint: Store | None,
) -> Run:
    """Finishes `run`, coming back to Python now and then to report and to save. The result does not depend on when.

    `job` is a pytree of all that defines the run, so that a checkpoint of another is refused.
    """
    if is_traced(run, job):
        raise ValueError("callback and checkpoint run in Python, so they cannot be used under jit, vmap or sweep")
    steps = len(run.history["loss"])
    stride = (checkpoint and checkpoint.every) or -(-steps // 50)
    if checkpoint is not None:
        run = checkpoint.restore(run, job)
    while not run.stopped and (taken := int(run.taken)) < steps:
        run = advance_to(run, min(taken + stride, steps))
        if checkpoint is not None:
            checkpoint.save(run)
        if callback is not None:
            latest = {name: jax.device_get(values[run.taken - 1]) for name, values in run.history.items()}
            if callback(int(run.taken), latest) is True:
                break
    return run
