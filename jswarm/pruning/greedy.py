"""The default rule: remove the unit that the others can best stand in for, and repeat.

With `H` the inverse covariance of a layer's inputs and `W` its least-squares kernel, removing the inputs `j` of
one unit adds `trace(W_j^T H_jj^-1 W_j)` to the squared error. A unit that several layers read costs the sum.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jswarm.core.struct import Struct, static
from jswarm.pruning.arrays import Array, cho_inverse, namespace, put, while_loop
from jswarm.pruning.regression import Regression

# Past this many inputs, one update for each unit would spend its time waiting for memory.
_WIDE = 320
_SHORTLIST = 256


class _Solution(Struct):
    """`H` and `W` of one reader, on the inputs of one group: `block` of them for each unit."""

    inverse: Array
    kernel: Array
    block: int = static()

    @classmethod
    def of(cls, regression: Regression, entries: Array) -> "_Solution":
        kernel, factor = regression.solve(regression.prior_ridge())
        kernel = regression.weighted(kernel * regression.scales()[:, None])
        return cls(inverse=cho_inverse(factor), kernel=kernel, block=entries.shape[1]).on(entries.ravel())

    def on(self, inputs: Array) -> "_Solution":
        kernel = self.kernel[inputs]
        if kernel.shape[1] > 2 * len(kernel):
            kernel = namespace(kernel).linalg.qr(kernel.T, mode="r").T  # the costs depend on `W W^T` alone
        return self.replace(inverse=self.inverse[inputs[:, None], inputs[None, :]], kernel=kernel)

    def inputs(self, units: Array) -> Array:
        return (units[:, None] * self.block + np.arange(self.block)[None, :]).ravel()

    def costs(self, alive: Array) -> Array:
        xp, units, block = namespace(alive), len(alive), self.block
        blocks = xp.moveaxis(self.inverse.reshape(units, block, units, block).diagonal(axis1=0, axis2=2), -1, 0)
        blocks = xp.where(alive[:, None, None], blocks, xp.eye(block, dtype=blocks.dtype))
        kernel = self.kernel.reshape(units, block, -1)
        return (kernel * _solve(blocks, kernel)).sum((1, 2))

    def without(self, units: Array, chosen: Array) -> "_Solution":
        """The fit after removing those of `units` that are `chosen`."""
        xp = namespace(units)
        inputs, chosen = self.inputs(units), xp.repeat(chosen, self.block)[:, None]
        rows = xp.where(chosen, self.inverse[inputs], 0)
        pivot = xp.where(chosen & chosen.T, rows[:, inputs], xp.eye(len(inputs), dtype=rows.dtype))
        shares = _solve(pivot, rows).T
        return self.replace(inverse=self.inverse - shares @ rows, kernel=self.kernel - shares @ self.kernel[inputs])


class _Removal(Struct):
    fits: list[_Solution]
    alive: Array
    costs: Array  # what each removed unit cost
    turns: Array  # how many were still to go when each went
    left: Array  # how many more to remove

    def prices(self) -> Array:
        xp, total = namespace(self.alive), sum(fit.costs(self.alive) for fit in self.fits)
        return xp.where(self.alive, xp.nan_to_num(total, nan=1e38), xp.inf)

    def remove(self, units: Array, chosen: Array, costs: Array, turns: Array) -> "_Removal":
        xp = namespace(units)
        return _Removal(
            fits=[fit.without(units, chosen) for fit in self.fits],
            alive=put(self.alive.copy(), units, self.alive[units] & ~chosen),
            costs=put(self.costs.copy(), units, xp.where(chosen, costs, self.costs[units])),
            turns=put(self.turns.copy(), units, xp.where(chosen, turns, self.turns[units])),
            left=self.left - chosen.sum(dtype=np.int32),
        )

    def remove_cheapest(self) -> "_Removal":
        prices = self.prices()
        return self.remove(prices.argmin()[None], namespace(prices).ones(1, bool), prices.min()[None], self.left)

    def remove_many(self, shortlist: int) -> "_Removal":
        """Removes half of the cheapest units, still one by one, since of two copies only the first is cheap."""
        xp, units = namespace(self.alive), self.prices().argsort()[:shortlist]
        fits, count = [fit.on(fit.inputs(units)) for fit in self.fits], xp.minimum(self.left, shortlist // 2)
        start = _Removal(
            fits=fits, alive=self.alive[units], costs=self.costs[units], turns=self.turns[units], left=count
        )
        end = start.finished(_Removal.remove_cheapest)
        removed = start.alive & ~end.alive
        first = (~removed).argsort()[: shortlist // 2]
        return self.remove(units[first], removed[first], end.costs[first], end.turns[first] + self.left - count)

    def finished(self, step: Callable[["_Removal"], "_Removal"]) -> "_Removal":
        return while_loop(namespace(self.alive), lambda state: state.left > 0, step, self)


def remove_greedily(
    regressions: Sequence[Regression], entries: Sequence[Array], alive: Array, width: Any
) -> tuple[Array, Array, Array]:
    """The mask of the `width` units that stay, the squared error that each of the others added, and their order."""
    fits = [_Solution.of(regression, inputs) for regression, inputs in zip(regressions, entries, strict=True)]
    costs, left = namespace(alive).zeros(len(alive), fits[0].kernel.dtype), (alive.sum() - width).astype(np.int32)
    removal = _Removal(fits=fits, alive=alive, costs=costs, turns=costs.astype(np.int32), left=left)
    block = max(fit.block for fit in fits)
    shortlist = max(min(len(alive) * block // 6, _SHORTLIST) // block, 8)
    wide = len(alive) * block > _WIDE and len(alive) > shortlist
    removal = removal.finished((lambda state: state.remove_many(shortlist)) if wide else _Removal.remove_cheapest)
    return removal.alive, removal.costs, (-removal.turns).argsort()


def _solve(pivot: Array, right: Array) -> Array:
    xp = namespace(pivot)
    # The inverse of a correlation matrix has a diagonal of at least 1, but for the ridge and for rounding.
    return right / xp.maximum(pivot, 1e-2) if pivot.shape[-1] == 1 else xp.linalg.solve(pivot, right)
