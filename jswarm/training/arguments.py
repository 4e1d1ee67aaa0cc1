"""Turning the arguments of `train` and `prune_path` into a checked task."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np

from jswarm.backend.device import exact_products
from jswarm.core.jaxprs import equations, largest_array, trace
from jswarm.core.keys import fast_key
from jswarm.core.mixing import mixes_rows
from jswarm.core.tracing import Keyed
from jswarm.core.trees import frozen_flags, is_traced, require_count
from jswarm.models.losses import LOSSES
from jswarm.models.network import Network, Trained, Variables
from jswarm.training.objective import LEAST_BLOCK, Task
from jswarm.training.rows import Rows

type Loss = str | Callable[[Any, Any], Any]
type Augment = Callable[[jax.Array, Any], Any]


class _Inspected(NamedTuple):
    variables: Variables
    outputs: Any
    row_bytes: int
    random: bool
    mixes_in_training: bool
    mixes_in_evaluation: bool


def starting_variables(start: Trained) -> Variables | None:
    """The user's weights in the library's form, if there are any."""
    if start.variables is None:
        return None

    def as_array(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise ValueError(f"variables must be arrays, not {leaf!r}: let the function close over the rest")
        return leaf if hasattr(leaf, "shape") else np.asarray(leaf)

    return jax.tree.map(as_array, start.network.collections(start.variables))


def make_task(
    network: Network,
    variables: Variables | None,
    rows: Rows,
    held_out: Rows | None,
    key: jax.Array,
    *,
    loss: Loss | None,
    batch_size: int | None,
    weight_decay: Any,
    frozen: Any,
    augment: Augment | None,
    draws_weights: bool,
) -> tuple[Task, Variables]:
    """The task, and the shapes of the variables."""
    if held_out is not None and (theirs := _row_shapes(held_out)) != (ours := _row_shapes(rows)):
        raise ValueError(f"validation rows have shape {theirs}, but training rows {ours}")
    require_count("batch_size", 1 if batch_size is None else batch_size)
    if not (weight_decay is None or is_traced(weight_decay) or 0 <= weight_decay < np.inf):
        raise ValueError(f"weight_decay must be at least 0, not {weight_decay}")
    batch_size = None if batch_size is None or batch_size >= len(rows) else batch_size
    batch, given = rows.shaped(batch_size or len(rows)), Keyed.by_shape(variables)
    in_blocks = max(len(rows), len(held_out or ())) > LEAST_BLOCK
    try:
        network = network.pinned(given.value, batch.x, training=True, init=draws_weights)
        found = _inspect(network, given, Keyed.by_shape(batch.x), in_blocks, jax.enable_x64.value)
    except flax.errors.ScopeParamShapeError as error:
        raise ValueError(f"the variables do not fit this model on rows of shape {_row_shapes(rows)}: {error}") from None

    task = Task(
        network=network,
        loss=_checked_loss(loss, found.outputs, batch, [rows] if held_out is None else [rows, held_out]),
        data=rows,
        key=key,
        row_bytes=found.row_bytes,
        noisy=found.random or batch_size is not None or augment is not None,
        mixes_in_training=found.mixes_in_training,
        mixes_in_evaluation=found.mixes_in_evaluation,
        frozen=frozen_flags(frozen, found.variables["params"]),
        batch_size=batch_size,
        augment=None if augment is None else Keyed.by_effect(augment, augment, jax.eval_shape(fast_key, key), batch.x),
        weight_decay=weight_decay,
    )
    return task, found.variables


def _row_shapes(rows: Rows) -> str:
    return str(jax.tree.map(lambda part: part.shape[1:], rows.x))


@functools.lru_cache(maxsize=64)
def _inspect(network: Network, given: Keyed, x: Keyed, in_blocks: bool, x64: bool) -> _Inspected:
    key = jax.eval_shape(jax.random.key, 0)
    shapes = given.value or jax.eval_shape(network.init, key, x.value)
    if "params" not in shapes:
        raise ValueError("the model has no parameters to train")
    jaxpr, (outputs, _) = trace(network.forward, shapes, x.value, key)
    random = any(equation.primitive.name == "random_bits" for equation in equations(jaxpr))
    row_bytes = max(1, largest_array(jaxpr) // jax.tree.leaves(x.value)[0].shape[0])

    def mixes(call: Callable[..., Any], *more: Any) -> bool:
        return not in_blocks or mixes_rows(
            lambda x, variables, *more: call(variables, x, *more), x.value, shapes, *more
        )

    return _Inspected(shapes, outputs, row_bytes, random, mixes(network.forward, key), mixes(network.predict))


def _checked_loss(loss: Loss | None, outputs: Any, batch: Rows, parts: list[Rows]) -> str | Keyed:
    if callable(loss):
        if any(part.weights is not None for part in parts):
            raise ValueError("row weights need a built-in loss")
        with exact_products():
            return Keyed.by_effect(loss, loss, outputs, batch.y)
    if not hasattr(batch.y, "dtype"):
        raise ValueError("y is a pytree, so pass a function of (outputs, y) as the loss")
    if loss is None:
        loss = "mse" if jnp.issubdtype(batch.y.dtype, jnp.floating) else "cross_entropy"
    if loss not in LOSSES:
        raise ValueError(f"unknown loss {loss!r}; choose from {', '.join(LOSSES)}, or pass a function")
    for part in parts:
        if not is_traced(part.y) and not labels_fit(loss, labels := np.asarray(part.y), outputs):
            width = outputs.shape[-1] if outputs.ndim > 1 else 1
            raise ValueError(
                f"a model with {width} outputs needs labels from 0 to {max(width - 1, 1)}, "
                f"but y runs from {labels.min()} to {labels.max()}"
            )
    return loss


def labels_fit(loss: str | Keyed, y: Any, outputs: Any) -> Any:
    """Whether every label names one of the model's classes. `y` may be traced."""
    if not isinstance(loss, str) or loss == "mse" or not hasattr(outputs, "shape"):
        return True
    width = outputs.shape[-1] if outputs.ndim > 1 else 1
    if width > 1 and y.shape[1:] == outputs.shape[1:]:
        return True
    whole = width == 1 or y.dtype.kind in "biu" or (y % 1 == 0).all()
    return (y.min() >= 0) & (y.max() <= max(width - 1, 1)) & whole
