"""Refits a layer by least squares on the inputs that it has left."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from jswarm.core.struct import Struct
from jswarm.pruning.moments import Moments


class Regression(Struct):
    """One layer's problem: from its `alive` inputs, give the outputs that it gave in the original model.

    `metric` weighs errors in those outputs; None weighs all alike. `precision` is that of the stored kernel.
    """

    moments: Moments
    kernel: jax.Array
    alive: jax.Array
    precision: Any
    metric: jax.Array | None = None

    def scales(self) -> jax.Array:
        """Each input's standard deviation, or zero if it is removed or no more than the rounding of its mean."""
        variance = jnp.diagonal(self.moments.covariance)
        varies = variance > (2e-7 * self.moments.mean) ** 2 + 1e-36
        return jnp.where(self.alive & varies, jnp.sqrt(variance), 0)

    def solve(self, ridge: float) -> tuple[jax.Array, jax.Array]:
        """The new kernel, and the Cholesky factor of the inputs' regularised correlations.

        The ridge pulls toward the present kernel, not zero, so what the rows do not determine stays as it was.
        """
        moments, scales = self.moments, self.scales()
        inverse = jnp.where(scales > 0, 1 / scales, 0)[:, None]
        correlation = moments.covariance * inverse * inverse.T + jnp.diag(scales == 0)
        # Weights that cancel each other must survive being rounded to the kernel's dtype.
        factor = _cholesky(correlation, jnp.maximum(ridge, self.precision**2))
        kept = jnp.where(self.alive[:, None], self.kernel, 0)
        lost = moments.covariance @ (self.kernel - kept)
        if moments.drift_covariance is not None:
            lost += moments.drift_covariance
        return kept + inverse * cho_solve((factor, True), inverse * lost), factor

    def weighted(self, kernel: jax.Array) -> jax.Array:
        """`kernel` in outputs whose plain squared error is the weighted one."""
        return kernel if self.metric is None else kernel @ self.metric

    def shift(self, kernel: jax.Array) -> jax.Array:
        """The constant to add to the outputs of `kernel`, so that their mean is the original's."""
        shift = self.moments.mean @ (self.kernel - kernel)
        return shift if self.moments.drift is None else shift + self.moments.drift


def refit(regression: Regression, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The new kernel and the shift of the outputs. The shift makes up for rounding the kernel to `dtype`, too."""
    exact = regression.kernel.dtype
    kernel, _ = regression.solve(1e-6 if exact == jnp.float64 else 3e-6)
    rounding = jnp.finfo(dtype)
    kernel = jax.lax.reduce_precision(kernel, rounding.nexp, rounding.nmant)
    return kernel, regression.shift(kernel)


def metric_of(sensitivity: jax.Array, rows: Any, examples: Any) -> jax.Array:
    """A square root of the summed `g g^T` of `moments.sensitivities`, for each example.

    From few rows only the diagonal is reliable. Where there is no gradient at all, as behind a step function,
    every output counts alike.
    """
    size = len(sensitivity)
    usable = jnp.isfinite(sensitivity).all() & (jnp.trace(sensitivity) > 0)
    sensitivity = jnp.where(usable, sensitivity / examples, jnp.eye(size, dtype=sensitivity.dtype))
    diagonal, doubt = jnp.diagonal(sensitivity), size / (size + rows)
    return jnp.linalg.cholesky((1 - doubt) * sensitivity + jnp.diag(doubt * diagonal + 1e-3 * diagonal.mean()))


def _cholesky(correlation: jax.Array, ridge: jax.Array) -> jax.Array:
    """Rounding can leave a correlation matrix indefinite, so the ridge grows until it factors."""

    def attempt(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ridge = state[0]
        matrix = correlation + ridge * jnp.eye(len(correlation), dtype=correlation.dtype)
        return 10 * ridge, jax.lax.linalg.cholesky(matrix, symmetrize_input=False)

    def failed(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        # In exact arithmetic no pivot is under the ridge; one far under it is about to amplify rounding.
        return ~(jnp.diagonal(state[1]).min() ** 2 > state[0] / 20) & (state[0] < 100)

    return jax.lax.while_loop(failed, attempt, (ridge.astype(correlation.dtype), jnp.zeros_like(correlation)))[1]
