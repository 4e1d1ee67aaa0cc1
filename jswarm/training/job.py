"""Turning the arguments of `train` and `prune_path` into a checked job."""

import functools
from collections.abc import Callable
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.jaxprs import equations, largest_array, trace
from jswarm.core.keys import fast_key
from jswarm.core.struct import Struct, static
from jswarm.core.tracing import Keyed
from jswarm.core.trees import frozen_flags, is_traced, require_count
from jswarm.models.losses import LOSSES
from jswarm.models.network import Network, Variables
from jswarm.swarm.optimizer import Optimizer
from jswarm.training.gradient import Gradient
from jswarm.training.rows import Rows
from jswarm.training.search import Search
from jswarm.training.task import Task
from jswarm.training.trainer import Trainer


class Job(Struct):
    """A task, its trainer, and the variables to start from, if any."""

    task: Task
    trainer: Trainer
    variables: Variables | None
    validation: Rows | None
    shapes: Keyed = static()

    @property
    def step_bytes(self) -> int:
        """Roughly the largest array of one step."""
        task, particles = self.task, getattr(getattr(self.trainer, "swarm", None), "particles", 1)
        weights = sum(leaf.size for leaf in jax.tree.leaves(self.shapes.value))
        return particles * max(4 * weights, (task.batch_size or len(task.data)) * task.row_bytes)

    def begin(self, steps: int) -> tuple["Job", Any, jax.Array]:
        """The job with its own key for batches, the trainer's first state, and a key for the loop."""
        init_key, start_key, batch_key, loop_key = jax.random.split(fast_key(self.task.key), 4)
        job = self.replace(task=self.task.replace(key=batch_key))
        variables = self.variables or self.task.network.init(init_key, self.task.data.x[:1])
        return job, self.trainer.start(start_key, job.task, variables, steps), loop_key


def make_job(
    network: Network,
    data: Any,
    key: jax.Array,
    *,
    optimizer: Any,
    loss: str | Callable[..., Any] | None,
    variables: Variables | None,
    validation: Any,
    batch_size: int | None,
    weight_decay: Any,
    frozen: Any = False,
    augment: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
) -> Job:
    rows, held_out = Rows.of(data), None if validation is None else Rows.of(validation, "validation")
    if held_out is not None and held_out.x.shape[1:] != rows.x.shape[1:]:
        raise ValueError(f"validation rows have shape {held_out.x.shape[1:]}, but training rows {rows.x.shape[1:]}")
    require_count("batch_size", 1 if batch_size is None else batch_size)
    batch_size = None if batch_size is None or batch_size >= len(rows) else batch_size
    x, y = (_shape(values, batch_size or len(rows)) for values in (rows.x, rows.y))
    shapes, outputs, row_bytes, random = _inspect(network, x, *_flat_shapes(variables), jax.enable_x64.value)

    if loss is None:
        loss = "mse" if jnp.issubdtype(rows.y.dtype, jnp.floating) else "cross_entropy"
    if callable(loss):
        if rows.weights is not None:
            raise ValueError("row weights need a built-in loss")
        named: str | Keyed = Keyed.by_effect(loss, functools.partial(_exercise, loss), outputs, y)
    elif loss in LOSSES:
        named = loss
        for part in (rows, held_out) if loss != "mse" else ():
            _check_labels(part, outputs)
    else:
        raise ValueError(f"unknown loss {loss!r}; choose from {', '.join(LOSSES)}, or pass a function")

    task = Task(
        network=network,
        loss=named,
        data=rows,
        key=key,
        row_bytes=row_bytes,
        noisy=random or batch_size is not None or augment is not None,
        frozen=frozen_flags(frozen, shapes["params"]),
        batch_size=batch_size,
        augment=None if augment is None else Keyed.by_effect(augment, augment, jax.eval_shape(fast_key, key), x),
        weight_decay=weight_decay,
    )
    trainer = as_trainer(optimizer).prepared(shapes["params"])
    start = None if variables is None else dict(variables)
    return Job(
        task=task, trainer=trainer, variables=start, validation=held_out, shapes=Keyed(_flat_shapes(shapes), shapes)
    )


def as_trainer(optimizer: Any) -> Trainer:
    if isinstance(optimizer, Trainer):
        return optimizer
    return Search(swarm=optimizer) if isinstance(optimizer, Optimizer) else Gradient.of(optimizer)


def _shape(values: Any, rows: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, *values.shape[1:]), jax.dtypes.canonicalize_dtype(values.dtype))


def _flat_shapes(variables: Variables | None) -> tuple[tuple[jax.ShapeDtypeStruct, ...], Any]:
    if variables is not None and "params" not in variables:
        raise ValueError('variables must be the whole dictionary that the model\'s init returns, with "params" in it')
    leaves, structure = jax.tree.flatten(None if variables is None else dict(variables))
    return tuple(jax.ShapeDtypeStruct(leaf.shape, jnp.result_type(leaf.dtype)) for leaf in leaves), structure


@functools.lru_cache(maxsize=64)
def _inspect(network: Network, x: Any, leaves: Any, structure: Any, x64: bool) -> tuple[Any, Any, int, bool]:
    """The shapes of the variables and the outputs, the bytes that a row needs, and whether training is random."""
    key = jax.eval_shape(jax.random.key, 0)
    try:
        shapes = structure.unflatten(leaves) or jax.eval_shape(network.init, key, x)
        jaxpr, (outputs, _) = trace(network.forward, shapes, x, key)
    except flax.errors.ScopeParamShapeError as error:
        raise ValueError(f"the variables do not fit this model on rows of shape {x.shape[1:]}: {error}") from None
    if "params" not in shapes:
        raise ValueError("the model has no parameters to train")
    random = any(equation.primitive.name == "random_bits" for equation in equations(jaxpr))
    return shapes, outputs, max(1, largest_array(jaxpr) // x.shape[0]), random


def _exercise(loss: Callable[..., Any], outputs: Any, y: jax.Array) -> Any:
    """A loss and its derivative, since two losses of equal value can have different custom gradients."""
    try:
        return jax.value_and_grad(loss)(outputs, y)
    except (TypeError, ValueError, NotImplementedError):
        # A swarm needs no derivative.
        return loss(outputs, y)


def _check_labels(rows: Rows | None, outputs: Any) -> None:
    if rows is None or is_traced(rows.y) or not hasattr(outputs, "shape"):
        return
    labels, width = np.asarray(rows.y), outputs.shape[-1] if outputs.ndim > 1 else 1
    if width > 1 and labels.shape[1:] == outputs.shape[1:]:
        return
    if labels.min() < 0 or labels.max() > max(width - 1, 1) or (width > 1 and (labels % 1).any()):
        raise ValueError(
            f"a model with {width} outputs needs labels from 0 to {max(width - 1, 1)}, "
            f"but y runs from {labels.min()} to {labels.max()}"
        )
