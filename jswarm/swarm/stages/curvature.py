"""BFGS's estimate of the inverse Hessian: a matrix, or in many dimensions the latest steps."""

import jax
import jax.numpy as jnp

from jswarm.core.struct import Struct
from jswarm.swarm.basis import product
from jswarm.swarm.shapes import Matrix, Point, Scalar
from jswarm.swarm.stages.stage import MOST_FOR_MATRIX

_PAIRS = 10


class Dense(Struct):
    matrix: Matrix

    def scaled(self, size: Scalar) -> "Dense":
        """`size` times the identity."""
        return Dense(matrix=size * jnp.eye(len(self.matrix), dtype=self.matrix.dtype))

    def times(self, vector: Point) -> Point:
        return product(self.matrix, vector)

    def updated(self, step: Point, change: Point, first: Scalar) -> "Dense":
        """After a `step` that changed the gradient by `change`. Their product must be positive."""
        along = jnp.sum(step * change)
        matrix = jnp.where(first, self.scaled(jnp.sum(step * step) / along).matrix, self.matrix)
        # BFGS mends an estimate that is too large in a few steps, and one that is too small in hundreds.
        matrix *= jnp.maximum(along / jnp.sum(change * product(matrix, change)), 1)
        image, ray = product(matrix, change), step / along
        half = jnp.outer(ray, (step + jnp.sum(change * image) * ray) / 2 - image)
        return Dense(matrix=matrix + half + half.T)


class Limited(Struct):
    """L-BFGS (Nocedal 1980). Each pair is scaled so that the product of its step and change is 1."""

    steps: jax.Array
    changes: jax.Array
    size: Scalar

    def scaled(self, size: Scalar) -> "Limited":
        return Limited(steps=jnp.zeros_like(self.steps), changes=jnp.zeros_like(self.steps), size=size)

    def times(self, vector: Point) -> Point:
        def peel(vector: Point, pair: tuple[Point, Point]) -> tuple[Point, Scalar]:
            weight = jnp.sum(pair[0] * vector)
            return vector - weight * pair[1], weight

        def restore(vector: Point, pair: tuple[Point, Point, Scalar]) -> tuple[Point, None]:
            return vector + (pair[2] - jnp.sum(pair[1] * vector)) * pair[0], None

        vector, weights = jax.lax.scan(peel, vector, (self.steps, self.changes), reverse=True)
        return jax.lax.scan(restore, self.size * vector, (self.steps, self.changes, weights))[0]

    def updated(self, step: Point, change: Point, first: Scalar) -> "Limited":
        root = jnp.sqrt(jnp.sum(step * change))
        step, change = step / root, change / root
        return Limited(
            steps=jnp.concatenate([self.steps[1:], step[None]]),
            changes=jnp.concatenate([self.changes[1:], change[None]]),
            size=1 / jnp.sum(change * change),
        )


def blank_curvature(point: Point) -> Dense | Limited:
    if len(point) <= MOST_FOR_MATRIX:
        return Dense(matrix=jnp.eye(len(point), dtype=point.dtype))
    pairs = jnp.zeros((_PAIRS, len(point)), point.dtype)
    return Limited(steps=pairs, changes=pairs, size=jnp.ones((), point.dtype))
