"""`train`: any model, with a swarm, an optax transformation or both."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jswarm.backend.device import following
from jswarm.core.driver import Callback, Stopping, Store, drive
from jswarm.core.history import Record
from jswarm.core.trees import require_count
from jswarm.models.network import Keywords, Trained, unpack
from jswarm.swarm.pso import pso
from jswarm.training.arguments import Augment, Loss
from jswarm.training.job import Training
from jswarm.training.trainers import AnyTrainer


class Fit(Trained):
    """What `train` returns: a `Trained`, and how it got there.

    Attributes:
        loss: On all the training data, in evaluation mode, without weight decay.
        history: An array by step for "loss" (with weight decay; a running mean over minibatches), "evaluations",
            "validation_loss", and a swarm's diagnostics. After an early stop the last entry repeats.
        steps: The steps taken.
        evaluations: The losses and gradients computed, each on one batch.
    """

    loss: jax.Array
    history: Record
    steps: jax.Array
    evaluations: jax.Array


def train(
    model: Any,
    data: Sequence[Any],
    key: jax.Array,
    *,
    optimizer: AnyTrainer | None = None,
    steps: int | None = None,
    loss: Loss | None = None,
    variables: Any = None,
    batch_size: int | None = None,
    validation: Sequence[Any] | None = None,
    validate_every: int | None = None,
    patience: ArrayLike | None = None,
    target: ArrayLike | None = None,
    evaluations: int | None = None,
    weight_decay: ArrayLike | None = None,
    frozen: Any = False,
    augment: Augment | None = None,
    train_kwargs: Keywords | None = None,
    eval_kwargs: Keywords | None = None,
    callback: Callback | None = None,
    checkpoint: Store | None = None,
) -> Fit:
    """Trains a model. It works under `jit`, `vmap` and `sweep`.

    Args:
        model: A linen or NNX module, a `function(params, x)`, or a `Trained` to go on from.
        data: (x, y), or (x, y, weights) with a weight for each row. x and y are arrays or pytrees, rows first.
        key: A random key.
        optimizer: A swarm, an optax transformation, `hybrid(...)` or `readout(...)`. By default `pso()`.
        steps: The most steps; 500 if there is no `evaluations` either.
        loss: "cross_entropy" (the default for integer y), "mse" (for real y), "sigmoid_mse", "softmax_mse",
            "error_rate", or a function of (outputs, y) that returns one number.
        variables: A warm start; for a function, its parameters.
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

    >>> x = {"a": jnp.linspace(0, 1, 8), "b": jnp.ones(8)}
    >>> line = lambda w, x: w[0] * x["a"] + w[1] * x["b"]
    >>> fit = jswarm.train(line, (x, 2 * x["a"] + 1), key, variables=jnp.zeros(2), optimizer=optax.sgd(0.5))
    >>> print(fit.variables.round(2))
    [2. 1.]
    """
    require_count("validate_every", 1 if validate_every is None else validate_every)
    if validate_every is not None and validation is None:
        raise ValueError("validate_every needs validation rows")
    start = unpack(model, variables, train_kwargs, eval_kwargs)
    settings = {"loss": loss, "batch_size": batch_size, "weight_decay": weight_decay, "frozen": frozen}
    with following(data, start.variables):
        job = Training.of(start, data, key, optimizer or pso(), validation, augment=augment, **settings)
        stopping = Stopping.of(
            steps, evaluations, job.trainer.cost_range(job.task), 500, target=target, patience=patience
        )
        if validation is not None:
            validate_every = validate_every or (1 if job.task.batch_size is None else max(1, stopping.steps // 20))
            # Patience must outlast the gap between two validations.
            stopping = stopping.replace(least_patience=validate_every)
        fields = drive(job.replace(stopping=stopping, validate_every=validate_every), callback, checkpoint)
    return Fit(network=start.network, **fields | {"variables": start.network.as_given(fields["variables"])})
