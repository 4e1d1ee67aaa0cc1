"""A learned coordinate system. Draws made per coordinate tie PSO to the axes, so it stalls in rotated valleys."""

import jax
import jax.numpy as jnp

from jswarm.core.branching import when
from jswarm.core.struct import Struct
from jswarm.swarm.state import State

# Past this the covariance costs more than most losses, and a swarm's few points say too little about it.
MOST_DIMENSIONS = 128


class Basis(Struct):
    """A running covariance of the personal bests, and its eigenvectors as columns."""

    covariance: jax.Array
    axes: jax.Array

    @classmethod
    def identity(cls, state: State) -> "Basis":
        axes = jnp.eye(state.space.dimensions, dtype=state.space.dtype)
        return cls(covariance=axes / len(axes), axes=axes)

    def updated(self, state: State, rate: jax.Array) -> "Basis":
        dimensions = state.space.dimensions
        centred = state.bests - state.bests.mean(axis=0, keepdims=True)
        # Only the shape matters; without this the wide early swarm would outweigh all that follows.
        centred /= jnp.maximum(jnp.linalg.norm(centred), jnp.finfo(centred.dtype).tiny)
        sample = jnp.matmul(centred.T, centred, precision="highest")
        basis = self.replace(covariance=self.covariance + rate / dimensions * (sample - self.covariance))
        due = state.step % (1 + dimensions // 4) == 0
        return when(due, lambda basis: basis.replace(axes=jnp.linalg.eigh(basis.covariance)[1]), basis)

    def into(self, vectors: jax.Array) -> jax.Array:
        return jnp.matmul(vectors, self.axes, precision="highest")

    def back(self, vectors: jax.Array) -> jax.Array:
        return jnp.matmul(vectors, self.axes.T, precision="highest")
