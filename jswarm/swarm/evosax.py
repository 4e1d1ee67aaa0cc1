"""Any evosax algorithm in the place of a swarm."""

import inspect
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from jswarm.core.struct import Struct, static
from jswarm.swarm.keywords import OptimizerKeywords
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.shapes import Point
from jswarm.swarm.state import State


class Wrapped(Struct):
    """An algorithm's state. It works on `(x - origin) / unit`, so that it does not depend on the user's units."""

    inner: Any
    origin: Point
    unit: Point


class Evosax(Optimizer):
    """The algorithm proposes the points. Pytrees, walls, bests, budgets and restarts are jswarm's."""

    stored_as = "evosax"

    algorithm: type = static()
    options: tuple[tuple[str, Any], ...] = static(())
    params: dict[str, Any]

    def start(self, key: jax.Array, state: State) -> State:
        # A step size that the user gives is in their units, along the widest coordinate.
        unit = state.units / (state.units.max() if "std_init" in self.params else 2)
        return self._seeded(key, state.replace(memory=Wrapped(inner=None, origin=state.space.start, unit=unit)))

    def move(self, key: jax.Array, state: State) -> State:
        seed_key, tell_key, ask_key = jax.random.split(key, 3)
        (algorithm, params), memory = self._build(state), state.memory

        def told() -> Any:
            inner, _ = algorithm.tell(tell_key, _scaled(state), _fitness(state), memory.inner, params)
            return _like(inner, memory.inner)

        # The first points are jswarm's own, so they seed the algorithm in place of being told to it.
        inner = jax.lax.cond(state.age == 0, lambda: self._seeded(seed_key, state).memory.inner, told)
        points, inner = algorithm.ask(ask_key, inner, params)
        positions = memory.origin[None] + memory.unit[None] * points.astype(state.space.dtype)
        return state.replace(positions=positions, memory=memory.replace(inner=_like(inner, memory.inner)))

    def _build(self, state: State) -> tuple[Any, Any]:
        with jax.ensure_compile_time_eval():
            solution = jnp.zeros(state.best.shape, state.best.dtype)
            algorithm = self.algorithm(population_size=self.particles, solution=solution, **dict(self.options))
            defaults = algorithm.default_params
        if unknown := self.params.keys() - vars(defaults).keys():
            raise ValueError(f"{self.algorithm.__name__} has no {min(unknown)!r}; it has {', '.join(vars(defaults))}")
        return algorithm, defaults.replace(**self.params)

    def _seeded(self, key: jax.Array, state: State) -> State:
        algorithm, params = self._build(state)
        if "population" in inspect.signature(algorithm.init).parameters:
            inner = algorithm.init(key, _scaled(state), _fitness(state), params)
        else:
            inner = algorithm.init(key, (state.leader - state.memory.origin) / state.memory.unit, params)
        return state.replace(memory=state.memory.replace(inner=_like(inner, inner)))


def _scaled(state: State) -> jax.Array:
    return (state.positions - state.memory.origin[None]) / state.memory.unit[None]


def _fitness(state: State) -> jax.Array:
    """Finite numbers in the order of the scores, as some algorithms average them."""
    merit = state.scores.merit().astype(state.space.dtype)
    finite = jnp.isfinite(merit)
    worst = jnp.max(merit, where=finite, initial=0)
    return jnp.where(finite, merit, worst + jnp.abs(worst) + 1)


def _like(tree: Any, template: Any) -> Any:
    """A loop's state must keep its dtypes, which evosax lets drift."""
    return jax.tree.map(lambda leaf, old: jnp.asarray(leaf, jnp.result_type(old)), tree, template)


def from_evosax(
    algorithm: type,
    particles: int = 40,
    *,
    params: dict[str, Any] | None = None,
    options: dict[str, Any] | None = None,
    **settings: Unpack[OptimizerKeywords],
) -> Evosax:
    """An evosax algorithm, such as `evosax.algorithms.CMA_ES`, as an optimiser for `minimize` and `train`.

    Args:
        algorithm: The class, not an instance.
        particles: Its population size.
        params: Changes to its `default_params`, such as `{"std_init": 0.3}`. They can be traced.
        options: Further arguments of its constructor.
        **settings: Any setting of `Optimizer`.

    It sees each coordinate in units of a quarter of the starting range, unless you give `std_init`.

    >>> from evosax.algorithms import CMA_ES
    >>> jswarm.from_evosax(CMA_ES, 16, bounds=(-5, 5)).particles
    16
    """
    if not isinstance(algorithm, type):
        raise ValueError(f"from_evosax takes an algorithm's class, such as CMA_ES, not {algorithm!r}")
    fixed = tuple((options or {}).items())
    return Evosax(algorithm=algorithm, particles=particles, params=params or {}, options=fixed, **settings)
