"""Least squares for an output layer. Dropping each feature with chance p is, on average, a ridge of p / (1 - p)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jswarm.core.struct import Struct


class Sums(Struct):
    """Weighted sums over rows, which add up block by block. Features are shifted to spare float32 a large mean."""

    features: jax.Array
    targets: jax.Array
    gram: jax.Array
    cross: jax.Array

    @classmethod
    def of(cls, shifted: jax.Array, targets: jax.Array, shares: jax.Array) -> "Sums":
        weighted = (shifted * shares[:, None]).T
        return cls(
            features=weighted.sum(axis=1),
            targets=_product(shares, targets),
            gram=_symmetric_product(weighted, shifted),
            cross=_product(weighted, targets),
        )

    def solve(self, shift: jax.Array, dropout: Any) -> tuple[jax.Array, jax.Array]:
        """The kernel and bias of least expected squared error, once the shares have summed to 1."""
        covariance = self.gram - jnp.outer(self.features, self.features)
        mean = shift + self.features
        scale = _inverse_root(jnp.diag(covariance) + mean**2)[:, None]
        system = covariance * scale * scale.T + _ridge(dropout) * jnp.eye(len(mean), dtype=mean.dtype)
        kernel = scale * jnp.linalg.solve(system, scale * (self.cross - jnp.outer(self.features, self.targets)))
        return kernel, self.targets - _product(mean, kernel)


def left_out_error(features: jax.Array, targets: jax.Array, shares: jax.Array, dropout: Any) -> jax.Array:
    """The mean summed squared error of each row under the layer solved without it.

    The error on the rows that were fitted would reward features for memorising a batch.
    """
    rows, width = features.shape
    roots = jnp.sqrt(shares)[:, None]
    scaled = features * _inverse_root(_product(shares, features**2))[None]
    x, y = (roots * (values - _product(shares, values)[None]) for values in (scaled, targets))
    if width <= rows:
        whitened = _whiten(_product(x.T, x), dropout, x.T)
        leverage = shares + jnp.sum(whitened**2, axis=0)
        errors = (y - _product(whitened.T, _product(whitened, y))) / (1 - leverage)[:, None]
    else:
        # The same in the space of rows. A heavy constant feature stands for the bias, which has no penalty.
        whitened = _whiten(_product(x, x.T) + 100 * roots * roots.T, dropout, jnp.eye(rows, dtype=x.dtype))
        errors = _product(whitened.T, _product(whitened, y)) / jnp.sum(whitened**2, axis=0)[:, None]
    return jnp.sum(errors**2)


def _whiten(gram: jax.Array, dropout: Any, columns: jax.Array) -> jax.Array:
    factor = jnp.linalg.cholesky(gram + _ridge(dropout) * jnp.eye(len(gram), dtype=gram.dtype))
    return solve_triangular(factor, columns, lower=True)


def _ridge(dropout: Any) -> Any:
    return dropout / (1 - dropout)


def _inverse_root(squares: jax.Array) -> jax.Array:
    return jnp.where(squares > 1e-20, jax.lax.rsqrt(squares), 0)


def _symmetric_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """A product that is known to be symmetric, in little over half the work."""
    half = len(left) // 2
    if half < 256:
        return _product(left, right)
    corner = _product(left[:half], right[:, half:])
    first, last = _symmetric_product(left[:half], right[:, :half]), _symmetric_product(left[half:], right[:, half:])
    return jnp.block([[first, corner], [corner.T, last]])


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    # Accelerators round matrix products by default.
    return jnp.matmul(left, right, precision="highest")
