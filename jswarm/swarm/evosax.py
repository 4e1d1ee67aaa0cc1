"""Any evosax algorithm in the place of a swarm."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.struct import static
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.state import State


class Evosax(Optimizer):
    """The algorithm proposes the points. Pytrees, walls, bests, budgets and restarts are jswarm's."""

    algorithm: type = static()
    options: tuple[tuple[str, Any], ...] = static(())
    params: dict[str, Any]

    def start(self, key: jax.Array, state: State) -> State:
        return state.replace(memory=self._seeded(key, state))

    def move(self, key: jax.Array, state: State) -> State:
        seed_key, tell_key, ask_key = jax.random.split(key, 3)
        algorithm, params = self._build(state)

        def told() -> Any:
            memory, _ = algorithm.tell(tell_key, state.positions, _fitness(state), state.memory, params)
            return _like(memory, state.memory)

        # The first points are jswarm's own, so they seed the algorithm in place of being told to it.
        memory = jax.lax.cond(state.age == 0, lambda: self._seeded(seed_key, state), told)
        positions, memory = algorithm.ask(ask_key, memory, params)
        return state.replace(positions=positions.astype(state.space.dtype), memory=_like(memory, state.memory))

    def _build(self, state: State) -> tuple[Any, Any]:
        solution = jnp.zeros_like(state.best)
        with jax.ensure_compile_time_eval():
            solution = jnp.zeros(solution.shape, solution.dtype)
            algorithm = self.algorithm(population_size=self.particles, solution=solution, **dict(self.options))
            defaults = algorithm.default_params
        return algorithm, defaults.replace(**self.params)

    def _seeded(self, key: jax.Array, state: State) -> Any:
        algorithm, params = self._build(state)
        if "population" in inspect.signature(algorithm.init).parameters:
            memory = algorithm.init(key, state.positions, _fitness(state), params)
        else:
            memory = algorithm.init(key, state.leader, params)
        return _like(memory, memory)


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
    **settings: Any,
) -> Evosax:
    """An evosax algorithm, such as `evosax.algorithms.CMA_ES`, as an optimiser for `minimize` and `train`.

    Args:
        algorithm: The class, not an instance.
        particles: Its population size.
        params: Changes to its `default_params`, such as `{"std_init": 0.3}`. They can be traced.
        options: Further arguments of its constructor.
        **settings: Any setting of `Optimizer`.
    """
    if not isinstance(algorithm, type):
        raise ValueError(f"from_evosax takes an algorithm's class, such as CMA_ES, not {algorithm!r}")
    fixed = tuple((options or {}).items())
    return Evosax(algorithm=algorithm, particles=particles, params=params or {}, options=fixed, **settings)
