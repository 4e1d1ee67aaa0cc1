"""The built-in multilayer perceptron."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import flax.linen as nn
import jax

from jswarm.core.trees import require_count

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "sigmoid": nn.sigmoid,
    "tanh": nn.tanh,
    "relu": nn.relu,
    "gelu": nn.gelu,
    "silu": nn.silu,
}


class MLP(nn.Module):
    """Dense layers `Dense_0`, `Dense_1`, ... on flattened rows. It returns logits.

    Attributes:
        hidden: The width of each hidden layer; empty for a linear model.
        outputs: The number of outputs.
        activation: "sigmoid", "tanh", "relu", "gelu", "silu", or an elementwise function.

    >>> jswarm.MLP(hidden=(5,), outputs=3).init(key, jnp.ones((1, 2)))["params"]["Dense_1"]["kernel"].shape
    (5, 3)
    """

    hidden: Sequence[int] = (8,)
    outputs: int = 1
    activation: str | Callable[[jax.Array], jax.Array] = "sigmoid"

    def __post_init__(self) -> None:
        # A tuple can be hashed, so equal models share a compilation.
        self.hidden = tuple(self.hidden) if isinstance(self.hidden, Sequence) else (self.hidden,)
        for width in (*self.hidden, self.outputs):
            require_count("a layer's width", width)
        if not callable(self.activation) and self.activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {self.activation!r}; choose from {', '.join(ACTIVATIONS)}")
        super().__post_init__()

    @nn.nowrap
    def resized(self, widths: Mapping[str, int]) -> Self:
        """The same model with new widths for some layers, by name."""
        return self.clone(hidden=tuple(widths.get(f"Dense_{i}", width) for i, width in enumerate(self.hidden)))

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        activation = self.activation if callable(self.activation) else ACTIVATIONS[self.activation]
        if x.ndim > 2:
            x = x.reshape(x.shape[0], -1)
        # Weights follow the data into float64.
        dtype = jax.numpy.float64 if x.dtype == "float64" else jax.numpy.float32
        for width in self.hidden:
            x = activation(nn.Dense(width, param_dtype=jax.dtypes.canonicalize_dtype(dtype))(x))
        return nn.Dense(self.outputs, param_dtype=jax.dtypes.canonicalize_dtype(dtype))(x)
