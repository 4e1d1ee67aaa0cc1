"""The network that trains in an `MLP`'s place where nearly all inputs are 0, as with many categories."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jswarm.models.mlp import ACTIVATIONS


class _Lookup(nn.Module):
    inputs: int
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        spread = nn.initializers.normal(x.shape[2] ** -0.5 / 4)
        kernel = self.param("kernel", spread, (self.inputs, self.width), x.dtype)
        rows = kernel.at[x[:, 0].astype(jnp.int32)].get(mode="promise_in_bounds")
        return (rows * x[:, 1, :, None]).sum(axis=1) + self.param("bias", nn.initializers.zeros, self.width, x.dtype)


class SparseMLP(nn.Module):
    """One hidden layer, with an `MLP`'s variables. It reads (rows, 2, entries): which inputs are set, and to what."""

    inputs: int
    hidden: int
    outputs: int
    activation: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = ACTIVATIONS[self.activation](_Lookup(self.inputs, self.hidden, name="Dense_0")(x))
        return nn.Dense(self.outputs, name="Dense_1")(hidden)
