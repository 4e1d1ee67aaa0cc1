"""A learned coordinate system. Draws made per coordinate tie PSO to the axes, so it stalls in rotated valleys."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.branching import when
from jswarm.core.struct import Struct
from jswarm.swarm.parts import Part, Pull
from jswarm.swarm.shapes import Matrix, Points
from jswarm.swarm.state import State

# Past this the covariance costs more than most losses, and a swarm's few points say too little about it.
MOST_DIMENSIONS = 128

# Accelerators round float32 products unless told not to.
product = functools.partial(jnp.matmul, precision="highest")


class Basis(Struct):
    """A running covariance of the personal bests, in units of the extent, and its eigenvectors as columns."""

    covariance: Matrix
    axes: Matrix


class LearnedBasis(Part):
    """Draws r1 and r2 along the axes of a `Basis`: `always`, or else only where that is affordable."""

    rate: Any
    always: bool

    def start(self, key: jax.Array, state: State) -> State:
        space = state.space
        if not (self.always or (1 < space.dimensions <= MOST_DIMENSIONS and space.binary is None)):
            return state
        axes = jnp.eye(space.dimensions, dtype=space.dtype)
        return self.keep(state, Basis(covariance=axes / len(axes), axes=axes))

    def pull(self, state: State, pull: Pull) -> tuple[State, Pull]:
        if (basis := self.own(state)) is None:
            return state, pull
        dimensions, units = state.space.dimensions, state.units[None]
        centred = (state.bests - state.bests.mean(axis=0, keepdims=True)) / units
        # Only the shape matters; without this the wide early swarm would outweigh all that follows.
        centred = jnp.nan_to_num(centred / jnp.linalg.norm(centred), posinf=0, neginf=0)
        rate = jnp.asarray(self.rate(state.step) if callable(self.rate) else self.rate, centred.dtype) / dimensions
        basis = basis.replace(covariance=basis.covariance + rate * (product(centred.T, centred) - basis.covariance))
        due = state.step % (1 + dimensions // 4) == 0
        basis = when(due, lambda basis: basis.replace(axes=jnp.linalg.eigh(basis.covariance)[1]), basis)
        into, back = basis.axes / units.T, basis.axes.T * units

        def along_axes(personal: Points, social: Points) -> Points:
            return product(pull(product(personal, into), product(social, into)), back)

        return self.keep(state, basis), along_axes
