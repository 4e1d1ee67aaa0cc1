"""What every optimiser promises, as a check to run on your own."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.swarm.minimize import minimize
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.result import Result

_START, _LOWER, _UPPER = (np.full(3, value, np.float32) for value in (20, 5, 30))


class _Witness:
    """A loss that runs in NumPy and notes each point, so that one compilation serves every case."""

    def watch(self, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self.function = function
        self.points: list[np.ndarray] = []
        self.losses: list[float] = []

    def __call__(self, x: jax.Array) -> np.ndarray:
        points = np.array(x).reshape(-1, 3)
        losses = np.asarray(self.function(points), np.float32)
        self.points.extend(points)
        self.losses.extend(losses)
        return losses.reshape(x.shape[:-1])

    def loss(self, x: jax.Array) -> jax.Array:
        return jax.pure_callback(self, jax.ShapeDtypeStruct((), jnp.float32), x, vmap_method="expand_dims")


def _bowl(points: np.ndarray) -> np.ndarray:
    return ((points - 6) ** 2).sum(axis=-1)


def check_optimizer(optimizer: Optimizer, evaluations: int = 4000) -> dict[str, Result]:
    """Runs an optimiser on a bowl and on awkward versions of it. A ValueError names the first promise that it breaks.

    Every point is finite and within the bounds; the start is scored; the evaluations are counted exactly, and keep to
    the budget; and the result is the best point that was scored, and better than the start where there is one.

    Returns:
        The result of each case, by name.

    >>> list(jswarm.check_optimizer(jswarm.pso(10), evaluations=200))
    ['a bowl', 'the best at the start', 'holes of NaN and infinity', 'NaN at first', 'a fixed variable']
    """
    witness = _Witness()
    cases: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "a bowl": _bowl,
        "the best at the start": lambda points: np.where((points == _START).all(axis=1), -1, _bowl(points)),
        "holes of NaN and infinity": lambda p: np.select([p[:, 0] > 15, p[:, 1] > 15], [np.nan, -np.inf], _bowl(p)),
        "NaN at first": lambda points: _bowl(points) * (np.nan if len(witness.points) < 100 else 1),
        "a fixed variable": _bowl,
    }
    results = {}
    for name, function in cases.items():
        fixed = np.array([False, name == "a fixed variable", False])
        start, lower, upper = (np.where(fixed, np.float32(7), point) for point in (_START, _LOWER, _UPPER))
        witness.watch(function)
        result = minimize(
            witness.loss, start, jax.random.key(0), optimizer=optimizer, evaluations=evaluations, bounds=(lower, upper)
        )
        results[name] = result = jax.device_get(result)
        points, losses = np.array(witness.points), np.array(witness.losses)
        unused = evaluations - len(points)
        promises = {
            "keep its points finite and within the bounds": ((lower <= points) & (points <= upper)).all(),
            "score the start": (points == start).all(axis=1).any(),
            f"count its {len(points)} evaluations: see `round_sizes`": len(points) == result.evaluations,
            f"use its budget, and no more: it made {len(points)} evaluations": 0 <= unused < 2 * optimizer.particles,
            "return the lowest loss that it saw": result.loss == losses.min(where=np.isfinite(losses), initial=np.inf),
            "return a point that has that loss": result.loss in losses[(points == result.params).all(axis=1)],
            "keep its best loss from rising": (np.diff(np.minimum(result.history["loss"], 1e30)) <= 0).all(),
            "do better than the start": result.loss < _bowl(start),
        }
        for promise, kept in promises.items():
            if not kept:
                raise ValueError(f"on {name}, {type(optimizer).__name__} does not {promise}")
    return results
