"""The built-in losses. Each gives one number for each row, from the model's raw outputs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp


def cross_entropy(outputs: jax.Array, y: jax.Array) -> jax.Array:
    """Softmax cross-entropy; with one output, the logistic loss."""
    targets = class_targets(outputs, y)
    if outputs.shape[-1] == 1:
        return (jax.nn.softplus(outputs) - targets * outputs).sum(axis=-1)
    shifted = outputs - jax.lax.stop_gradient(outputs.max(axis=-1, keepdims=True))
    return jnp.log(jnp.exp(shifted).sum(axis=-1)) - (targets * shifted).sum(axis=-1)


def smoothed_cross_entropy(outputs: jax.Array, y: jax.Array) -> jax.Array:
    """Cross-entropy with a tenth of each label shared among all classes, which curbs overconfidence."""
    return cross_entropy(outputs, 0.9 * class_targets(outputs, y) + 0.1 / max(outputs.shape[-1], 2))


def sigmoid_mse(outputs: jax.Array, y: jax.Array) -> jax.Array:
    """Half the summed squared error of sigmoid outputs: E of Tu, Zhan and Han."""
    return jnp.square(jax.nn.sigmoid(outputs) - class_targets(outputs, y)).sum(axis=-1) / 2


def softmax_mse(outputs: jax.Array, y: jax.Array) -> jax.Array:
    """The summed squared error of softmax outputs: equation 6 of Wang, Wang and Wang."""
    return jnp.square(jax.nn.softmax(outputs) - class_targets(outputs, y)).sum(axis=-1)


def error_rate(outputs: jax.Array, y: jax.Array) -> jax.Array:
    """1 for a wrong class. It has no gradient."""
    targets = class_targets(outputs, y)
    if outputs.shape[-1] == 1:
        return ((outputs > 0) != (targets > 0.5))[..., 0].astype(outputs.dtype)
    return (outputs.argmax(axis=-1) != targets.argmax(axis=-1)).astype(outputs.dtype)


def mse(outputs: jax.Array, y: jax.Array) -> jax.Array:
    """The mean squared error of the raw outputs."""
    if y.shape != outputs.shape and (*y.shape, 1) != outputs.shape:
        raise ValueError(_mismatch(outputs, y))
    return jnp.square(outputs - y.reshape(outputs.shape).astype(outputs.dtype)).mean(axis=-1)


LOSSES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    loss.__name__: loss for loss in (cross_entropy, smoothed_cross_entropy, sigmoid_mse, softmax_mse, error_rate, mse)
}


def row_losses(name: str, outputs: jax.Array, y: jax.Array) -> jax.Array:
    """The named loss of each row, averaged over any axes between the rows and the classes."""
    if not isinstance(outputs, jax.Array):
        raise ValueError(f"the loss {name!r} needs a model that returns one array; pass a function as the loss")
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    losses = LOSSES[name](outputs[:, None] if outputs.ndim == 1 else outputs, y)
    return losses.reshape(len(losses), -1).mean(axis=1) if losses.ndim > 1 else losses


def class_targets(outputs: jax.Array, y: jax.Array) -> jax.Array:
    """One-hot rows from labels. Targets that already have the outputs' shape are used as they are."""
    if y.shape == outputs.shape:
        return y.astype(outputs.dtype)
    if y.shape not in (outputs.shape[:-1], (*outputs.shape[:-1], 1)):
        raise ValueError(_mismatch(outputs, y))
    labels = y.reshape(outputs.shape[:-1])
    if outputs.shape[-1] == 1:
        return labels[..., None].astype(outputs.dtype)
    return jax.nn.one_hot(labels.astype(jnp.int32), outputs.shape[-1], dtype=outputs.dtype)


def _mismatch(outputs: jax.Array, y: jax.Array) -> str:
    return f"the model gives outputs of shape {outputs.shape[1:]} for each row, but y has shape {y.shape[1:]}"
