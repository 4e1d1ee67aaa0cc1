"""`train`: any Flax model, with a swarm, an optax transformation or both."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.backend.compiling import LONG_PASS, call_compiled, for_steps
from jswarm.core.branching import when
from jswarm.core.loop import Record, Run, Stopping, Store, advance, planned_steps, run_in_parts
from jswarm.core.struct import Struct, static
from jswarm.core.trees import require_count
from jswarm.models.network import Network, Variables
from jswarm.swarm.pso import pso
from jswarm.training.job import Job, make_job


class Fit(Struct):
    """A trained network.

    Attributes:
        variables: For `model.apply`.
        loss: On all the training data, in evaluation mode, without weight decay.
        history: An array by step for "loss" (with weight decay; a running mean over minibatches), "evaluations",
            "validation_loss", and a swarm's diagnostics. After an early stop the last entry repeats.
        steps: The steps taken.
        evaluations: The losses and gradients computed, each on one batch.
    """

    variables: Variables
    loss: jax.Array
    history: Record
    steps: jax.Array
    evaluations: jax.Array


class _Watch(Struct):
    """The latest validation loss, and for early stopping the lowest with its variables."""

    latest: jax.Array
    lowest: jax.Array
    variables: Variables | None


class _Progress(Struct):
    trainer: Any
    batch_key: jax.Array
    step: jax.Array
    running_loss: jax.Array
    watch: _Watch | None


class _Training(Struct):
    job: Job
    stopping: Stopping
    steps: int = static()
    validate_every: int = static()


def train(
    model: Any,
    data: tuple[Any, ...],
    key: jax.Array,
    *,
    optimizer: Any = None,
    steps: int | None = None,
    loss: str | Callable[..., Any] | None = None,
    variables: Variables | None = None,
    batch_size: int | None = None,
    validation: tuple[Any, ...] | None = None,
    validate_every: int | None = None,
    patience: Any = None,
    target: Any = None,
    evaluations: int | None = None,
    weight_decay: Any = None,
    frozen: Any = False,
    augment: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    train_kwargs: Mapping[str, Any] | None = None,
    eval_kwargs: Mapping[str, Any] | None = None,
    callback: Callable[[int, dict[str, Any]], Any] | None = None,
    checkpoint: Store | None = None,
) -> Fit:
    """Trains a linen or NNX model. It works under `jit`, `vmap` and `sweep`.

    Args:
        model: A Flax module that takes a batch of rows.
        data: (x, y), or (x, y, weights) with a weight for each row.
        key: A random key.
        optimizer: A swarm, an optax transformation, `hybrid(...)` or `readout(...)`. By default `pso()`.
        steps: The most steps; 500 if there is no `evaluations` either.
        loss: "cross_entropy" (the default for integer y), "mse" (for real y), "sigmoid_mse", "softmax_mse",
            "error_rate", or a function of (outputs, y) that returns one number.
        variables: A warm start.
        batch_size: Rows a step; by default all.
        validation: Held-out (x, y), whose loss goes into the history.
        validate_every: Steps between validations: by default 1, or with minibatches a twentieth of the run.
        patience: Stop after this many steps without a lower loss. With `validation` that is the loss watched, and
            the variables that had the lowest are returned.
        target: Stop when the training loss is this low.
        evaluations: A budget of losses and gradients, which is never exceeded.
        weight_decay: Adds this times half the sum of the squared kernels.
        frozen: Parameters to leave alone: a pytree of flags, or a function of a path such as "Dense_0/kernel".
        augment: A function of (key, x) applied to each training batch.
        train_kwargs: The model's keyword arguments in training. `train=` or `deterministic=` is found by itself.
        eval_kwargs: Those in evaluation.
        callback: Called now and then with the steps taken and the latest record. Returning True stops the run.
        checkpoint: A `Checkpoint` to save to, and to resume from.
    """
    require_count("validate_every", 1 if validate_every is None else validate_every)
    job = make_job(
        Network.of(model, train_kwargs, eval_kwargs),
        data,
        key,
        optimizer=pso() if optimizer is None else optimizer,
        loss=loss,
        variables=variables,
        validation=validation,
        batch_size=batch_size,
        weight_decay=weight_decay,
        frozen=frozen,
        augment=augment,
    )
    steps = planned_steps(steps, evaluations, job.trainer.cost_range(job.task), default=500)
    every = validate_every or (1 if job.task.batch_size is None else max(1, steps // 20))
    stopping = Stopping(target=target, patience=patience, evaluations=evaluations)
    training = _Training(job=job, stopping=stopping, steps=steps, validate_every=every)
    if callback is None and checkpoint is None:
        run = call_compiled(_whole, training, options=for_steps(job.step_bytes))
    else:
        training = jax.device_put(training)
        run = run_in_parts(_start(training), functools.partial(_advance, training), training, callback, checkpoint)
    return call_compiled(_finish, training, run, options=LONG_PASS)


@jax.jit
def _start(training: _Training) -> Run:
    job, state, key = training.job.begin(training.steps)
    worst, watch = jnp.full((), jnp.inf, jnp.result_type(float)), None
    if job.validation is not None:
        kept = None if training.stopping.patience is None else job.trainer.variables(key, job.task, state)
        watch = _Watch(latest=worst, lowest=worst, variables=kept)
    progress = _Progress(trainer=state, batch_key=job.task.key, step=jnp.int32(0), running_loss=worst, watch=watch)
    return Run.start(key, progress, jax.eval_shape(_step, training, key, progress)[1], training.steps)


@jax.jit
def _step(training: _Training, key: jax.Array, progress: _Progress) -> tuple[_Progress, Record]:
    job, task = training.job, training.job.task.replace(key=progress.batch_key)
    state, record = job.trainer.step(key, task, progress.trainer)
    if task.batch_size is not None:
        # One lucky batch should not reach the target.
        old, rate = progress.running_loss, jnp.maximum(1 / (progress.step + 1), 0.1)
        record["loss"] = jnp.where(jnp.isfinite(old), old + rate * (record["loss"] - old), record["loss"])

    def validate(watch: _Watch) -> _Watch:
        assert job.validation is not None
        variables = job.trainer.variables(key, task, state)
        latest = task.evaluate(variables, job.validation)
        better = _Watch(latest=latest, lowest=latest, variables=None if watch.variables is None else variables)
        return jax.tree.map(functools.partial(jnp.where, latest < watch.lowest), better, watch).replace(latest=latest)

    watch = progress.watch
    if watch is not None:
        due = (progress.step == 0) | ((training.steps - 1 - progress.step) % training.validate_every == 0)
        watch = when(due, validate, watch)
        record["validation_loss"] = watch.latest
    return progress.replace(trainer=state, step=progress.step + 1, running_loss=record["loss"], watch=watch), record


@jax.jit
def _advance(training: _Training, run: Run, until: int) -> Run:
    stopping = training.stopping
    if stopping.patience is not None and training.job.validation is not None:
        # Patience must outlast the gap between two validations.
        stopping = stopping.replace(patience=jnp.maximum(stopping.patience, training.validate_every))
    step = functools.partial(_step, training)
    return advance(run, step, stopping, until, lambda progress: training.job.trainer.cost(progress.trainer))


def _finish(training: _Training, run: Run) -> Fit:
    progress, trainer = run.state, training.job.trainer
    task = training.job.task.replace(key=progress.batch_key)
    variables = (progress.watch and progress.watch.variables) or trainer.variables(run.key, task, progress.trainer)
    variables, history = trainer.finish(run.key, task, variables), run.full_history()
    loss = task.evaluate(variables, task.data)
    return Fit(variables=variables, loss=loss, history=history, steps=run.taken, evaluations=history["evaluations"][-1])


def _whole(training: _Training) -> Run:
    return _advance(training, _start(training), training.steps)
