"""Refits a layer by least squares on the inputs that it has left."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jswarm.core.struct import Struct, static
from jswarm.pruning.arrays import Array, cho_solve, cholesky, namespace, plus_diagonal, while_loop
from jswarm.pruning.moments import Moments

_RIDGES = np.geomspace(1e-6, 10, 22)
_ROWS_PER_INPUT = 8  # from here on the least ridge is as good as any


class Regression(Struct):
    """One layer's problem: from its `alive` inputs, give the outputs that it gave in the original model.

    `dtype` is that of the stored kernel. `metric` weighs errors in the outputs; None weighs all alike.
    """

    moments: Moments
    kernel: Array
    alive: Array
    dtype: Any = static()
    metric: Array | None = None

    @property
    def xp(self) -> Any:
        return namespace(self.kernel)

    def scales(self) -> Array:
        """Each input's standard deviation, or zero if it is removed or no more than the rounding of its mean."""
        variance = self.moments.covariance.diagonal()
        varies = variance > (2e-7 * self.moments.mean) ** 2 + 1e-36
        return self.xp.sqrt(self.xp.where(self.alive & varies, variance, 0))

    def solve(self, ridge: float) -> tuple[Array, Array]:
        """The new kernel, and the Cholesky factor of the inputs' regularised correlations.

        The ridge pulls toward the present kernel, not zero, so what the rows do not determine stays as it was.
        """
        xp, moments, scales = self.xp, self.moments, self.scales()
        inverse = (1 / xp.where(scales > 0, scales, xp.inf))[:, None]
        # Weights that cancel each other must survive being rounded to the kernel's dtype.
        ridge = max(ridge, float(jnp.finfo(self.dtype).eps) ** 2)
        factor = _factor(moments.covariance * inverse * inverse.T, scales > 0, ridge)
        kept = xp.where(self.alive[:, None], self.kernel, 0)
        lost = moments.covariance @ (self.kernel - kept)
        if moments.drift_covariance is not None:
            lost += moments.drift_covariance
        return kept + inverse * cho_solve(factor, inverse * lost), factor

    def weighted(self, kernel: Array) -> Array:
        """`kernel` in outputs whose plain squared error is the weighted one."""
        return kernel if self.metric is None else kernel @ self.metric

    def shift(self, kernel: Array) -> Array:
        """The constant to add to the outputs of `kernel`, once it is stored, so that their mean is the original's."""
        shift = self.moments.mean @ (self.kernel - kernel.astype(self.dtype).astype(kernel.dtype))
        return shift if self.moments.drift is None else shift + self.moments.drift

    def refit(self) -> tuple[Array, Array]:
        """The new kernel, and the shift of its outputs."""
        kernel, _ = self.solve(self._validated_ridge() if self.xp is np else 3e-6)
        return kernel, self.shift(kernel)

    def _validated_ridge(self) -> float:
        """The ridge that generalised cross-validation prefers. A fit to few rows for each input needs one."""
        moments, scales = self.moments, self.scales()
        used, freedom = np.flatnonzero(scales), moments.count - 1
        if not 0 < freedom < _ROWS_PER_INPUT * len(used):
            return _RIDGES[0]
        removed = np.where(self.alive[:, None], 0, self.kernel)
        lost = moments.covariance @ removed
        total = np.sum(removed * lost)
        if moments.drift_covariance is not None:
            total += np.sum(2 * removed * moments.drift_covariance) + np.sum(moments.drift_variance)
            lost += moments.drift_covariance
        values, vectors = np.linalg.eigh(moments.covariance[np.ix_(used, used)] / np.outer(scales[used], scales[used]))
        real = values > _RIDGES[0]
        explained = np.sum((vectors[:, real].T @ (lost[used] / scales[used, None])) ** 2, 1) / values[real]
        unexplained = max(total - explained.sum(), 0) if real.sum() < freedom else 0
        shrinkage = _RIDGES[:, None] / (values[real] + _RIDGES[:, None])
        spare = np.maximum(freedom - real.sum(), 0) + shrinkage.sum(1)
        return _RIDGES[np.argmin((unexplained + shrinkage**2 @ explained) / spare**2)]


def metric_of(sensitivity: Array, rows: int, examples: int) -> Array:
    """A square root of the summed `g g^T` of `moments.sensitivities`, for each example.

    From few rows only the diagonal is reliable. Where there is no gradient at all, as behind a step function,
    every output counts alike.
    """
    xp, size = namespace(sensitivity), len(sensitivity)
    usable = xp.isfinite(sensitivity).all() & (xp.trace(sensitivity) > 0)
    sensitivity = xp.where(usable, sensitivity / examples, xp.eye(size, dtype=sensitivity.dtype))
    diagonal, doubt = sensitivity.diagonal(), size / (size + rows)
    return cholesky(plus_diagonal((1 - doubt) * sensitivity, doubt * diagonal + 1e-3 * diagonal.mean()))


def _factor(correlation: Array, used: Array, ridge: float) -> Array:
    """Rounding can leave a correlation matrix indefinite, so the ridge grows until it factors."""
    xp = namespace(correlation)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return 10 * state[0], cholesky(plus_diagonal(correlation, xp.where(used, state[0], 1)))

    def failed(state: tuple[Array, Array]) -> Array:
        # In exact arithmetic no pivot is under the ridge; one far under it is about to amplify rounding.
        return ~(state[1].diagonal().min() ** 2 > state[0] / 20) & (state[0] < 10)

    start = xp.asarray(ridge, correlation.dtype), xp.zeros(correlation.shape, correlation.dtype)
    return while_loop(xp, failed, attempt, start)[1]
