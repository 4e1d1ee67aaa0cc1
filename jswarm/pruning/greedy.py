"""The default rule: remove the unit that the others can best stand in for, and repeat.

With `H` the inverse covariance of a layer's inputs and `W` its least-squares kernel, removing the inputs `j` of
one unit adds `trace(W_j^T H_jj^-1 W_j)` to the squared error. A unit that several layers read costs the sum.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular

from jswarm.core.struct import Struct, static
from jswarm.pruning.regression import Regression

# Past this many inputs, one update for each unit would spend its time waiting for memory.
_WIDE = 768
_SHORTLIST = 256


class _Fit(Struct):
    """`H` and `W` of one reader, on the inputs of one group: `block` of them for each unit."""

    inverse: jax.Array
    kernel: jax.Array
    block: int = static()

    @classmethod
    def of(cls, regression: Regression, entries: jax.Array) -> "_Fit":
        kernel, factor = regression.solve(1e-6 if regression.kernel.dtype == jnp.float64 else 1e-4)
        inputs = entries.ravel()
        columns = (jnp.arange(len(factor))[:, None] == inputs[None, :]).astype(factor.dtype)
        inverse = cho_solve((factor, True), columns)[inputs]
        kernel = regression.weighted((kernel * regression.scales()[:, None])[inputs])
        return cls(inverse=inverse, kernel=kernel, block=entries.shape[1])

    def costs(self) -> jax.Array:
        units = len(self.kernel) // self.block
        blocks = jnp.diagonal(self.inverse.reshape(units, self.block, units, self.block), axis1=0, axis2=2)
        (whitened,) = _whiten(jnp.moveaxis(blocks, -1, 0), self.kernel.reshape(units, self.block, -1))
        return jnp.sum(whitened**2, (1, 2))

    def without(self, units: jax.Array, chosen: jax.Array) -> "_Fit":
        """The fit after removing those of `units` that are `chosen`."""
        inputs, chosen = self._inputs(units), jnp.repeat(chosen, self.block)[:, None]
        rows, kernel = jnp.where(chosen, self.inverse[inputs], 0), jnp.where(chosen, self.kernel[inputs], 0)
        pivot = jnp.where(chosen & chosen.T, rows[:, inputs], jnp.eye(len(inputs), dtype=rows.dtype))
        rows, kernel = _whiten(pivot, rows, kernel)
        return self.replace(inverse=self.inverse - rows.T @ rows, kernel=self.kernel - rows.T @ kernel)

    def among(self, units: jax.Array) -> "_Fit":
        inputs = self._inputs(units)
        kernel = self.kernel[inputs]
        if kernel.shape[1] > len(kernel):
            kernel = jnp.linalg.qr(kernel.T, mode="r").T  # the costs depend on `W W^T` alone
        return self.replace(inverse=self.inverse[inputs][:, inputs], kernel=kernel)

    def _inputs(self, units: jax.Array) -> jax.Array:
        return (units[:, None] * self.block + jnp.arange(self.block)[None, :]).ravel()


class _Removal(Struct):
    fits: list[_Fit]
    alive: jax.Array
    costs: jax.Array  # what each removed unit cost
    left: jax.Array  # how many more to remove

    def prices(self) -> jax.Array:
        total = sum(fit.costs() for fit in self.fits)
        return jnp.where(self.alive, jnp.nan_to_num(total, nan=jnp.finfo(self.costs.dtype).max), jnp.inf)

    def remove(self, units: jax.Array, chosen: jax.Array, costs: jax.Array) -> "_Removal":
        return _Removal(
            fits=[fit.without(units, chosen) for fit in self.fits],
            alive=self.alive.at[units].set(self.alive[units] & ~chosen),
            costs=self.costs.at[units].set(jnp.where(chosen, costs, self.costs[units])),
            left=self.left - chosen.sum(dtype=jnp.int32),
        )

    def remove_cheapest(self) -> "_Removal":
        prices = self.prices()
        return self.remove(jnp.argmin(prices)[None], jnp.ones(1, bool), prices.min()[None])

    def remove_many(self, shortlist: int) -> "_Removal":
        """Removes half of the cheapest units, one by one among themselves, since copies are only cheap one at a time."""
        _, units = jax.lax.top_k(-self.prices(), shortlist)
        fits, count = [fit.among(units) for fit in self.fits], jnp.minimum(self.left, shortlist // 2)
        start = _Removal(fits=fits, alive=self.alive[units], costs=self.costs[units], left=count)
        end = _until_done(_Removal.remove_cheapest, start)
        removed = start.alive & ~end.alive
        first = jnp.argsort(~removed)[: shortlist // 2]
        return self.remove(units[first], removed[first], end.costs[first])


def remove_greedily(
    regressions: Sequence[Regression], entries: Sequence[jax.Array], alive: jax.Array, width: Any
) -> tuple[jax.Array, jax.Array]:
    """The mask of the `width` units that stay, and the squared error that each of the others added."""
    fits = [_Fit.of(regression, inputs) for regression, inputs in zip(regressions, entries, strict=True)]
    left = (alive.sum() - width).astype(jnp.int32)
    removal = _Removal(fits=fits, alive=alive, costs=jnp.zeros(len(alive), fits[0].kernel.dtype), left=left)
    block = max(fit.block for fit in fits)
    shortlist = max(_SHORTLIST // block, 8)
    if len(alive) * block > _WIDE and len(alive) > shortlist:
        removal = _until_done(lambda state: state.remove_many(shortlist), removal)
    else:
        removal = _until_done(_Removal.remove_cheapest, removal)
    return removal.alive, removal.costs


def _until_done(step: Any, removal: _Removal) -> _Removal:
    return jax.lax.while_loop(lambda state: state.left > 0, step, removal)


def _whiten(pivot: jax.Array, *sides: jax.Array) -> list[jax.Array]:
    """`L^-1 side` for each side, where `pivot = L L^T`."""
    if pivot.shape[-1] == 1:
        return [side * jax.lax.rsqrt(jnp.maximum(pivot, 1e-2)) for side in sides]
    factor = jnp.linalg.cholesky(pivot)
    return [solve_triangular(factor, side, lower=True) for side in sides]
