"""Training with both: gradient steps for each particle, then one move of the swarm."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from jswarm.backend.chunks import map_in_chunks
from jswarm.core.history import Record
from jswarm.core.struct import Struct, static
from jswarm.core.trees import require_count
from jswarm.models.network import Variables
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.pso import Swarm, pso
from jswarm.training.objective import Task
from jswarm.training.trainers.base import Trainer
from jswarm.training.trainers.gradient import Gradient, GradientState
from jswarm.training.trainers.swarm import Search, SearchState


class HybridState(Struct):
    """The swarm, and what travels with each particle: its optimiser's moments and its running statistics."""

    search: SearchState
    moments: Any
    others: Variables


class Hybrid(Trainer):
    """Each particle takes `updates` optax steps on its own batches; the swarm then scores them on one, and moves."""

    stored_as = "hybrid"
    swarm: Optimizer
    gradient: Gradient
    updates: int = static()

    def prepared(self, params: Any) -> Self:
        gradient = self.gradient.prepared(params)
        if gradient.averages:
            raise ValueError(
                "hybrid cannot use a schedule-free optimiser, whose own copy of the weights no swarm moves"
            )
        return self.replace(gradient=gradient)

    def start(self, key: jax.Array, task: Task, variables: Variables, steps: int) -> HybridState:
        search = self._search(task).start(key, task, variables, steps)
        own = self.gradient.start(key, task, variables, steps).moments, search.others
        moments, others = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (self.swarm.particles, *leaf.shape)), own)
        return HybridState(search=search, moments=moments, others=others)

    def step(self, key: jax.Array, task: Task, state: HybridState) -> tuple[HybridState, Record]:
        descent_key, move_key = jax.random.split(key)
        swarm, space = state.search.swarm, state.search.swarm.space

        def descend(particle: tuple[jax.Array, jax.Array, Any, Variables]) -> tuple[Any, ...]:
            number, position, moments, others = particle
            variables = {**others, "params": space.unflatten(position)}
            first = GradientState(
                variables=variables, moments=moments, updates=swarm.step * self.updates, trials=jnp.int32(0)
            )
            keys = jax.random.split(jax.random.fold_in(descent_key, number), self.updates)
            last, _ = jax.lax.scan(lambda old, key: self.gradient.step(key, task, old, stream=number + 1), first, keys)
            position = jnp.clip(space.flatten(last.variables["params"]), space.lower, space.upper)
            return position, last.moments, {name: last.variables[name] for name in others}, last.trials

        particles = jnp.arange(self.swarm.particles), swarm.positions, state.moments, state.others
        positions, moments, others, trials = map_in_chunks(descend, particles, self.swarm.chunk)
        made = self.swarm.particles * self.updates + trials.sum(dtype=jnp.int32)
        swarm = swarm.replace(positions=positions, evaluations=swarm.evaluations + made)
        search, record = self._search(task).step(move_key, task, state.search.replace(swarm=swarm))
        leader = jnp.argmin(search.swarm.best_scores.loss)
        search = search.replace(others=jax.tree.map(lambda leaf: leaf[leader], others))
        return HybridState(search=search, moments=moments, others=others), record

    def variables(self, key: jax.Array, task: Task, state: HybridState) -> Variables:
        # The leader's running statistics serve until `finish` measures them afresh.
        return {**state.search.others, "params": state.search.swarm.params}

    def finish(self, key: jax.Array, task: Task, variables: Variables) -> Variables:
        return self._search(task).finish(key, task, variables)

    def restart(self, key: jax.Array, task: Task, state: HybridState, variables: Variables, radius: Any) -> HybridState:
        # Gradient steps do the repair, so the particles need not go far.
        return state.replace(search=self._search(task).restart(key, task, state.search, variables, radius / 10))

    def rescored(self, key: jax.Array, task: Task, state: HybridState) -> tuple[jax.Array, jax.Array]:
        return self._search(task).rescored(jax.random.split(key)[1], task, state.search)

    def cost(self, state: HybridState) -> Any:
        return self._most_gradients + self.swarm.cost(state.search.swarm)

    def cost_range(self, task: Task) -> tuple[int, int]:
        least, most = self.swarm.cost_range(task.noisy)
        return self.swarm.particles * self.updates + least, self._most_gradients + most

    @property
    def _most_gradients(self) -> int:
        return self.swarm.particles * self.updates * (1 + self.gradient.most_trials)

    def _search(self, task: Task) -> Search:
        # Large networks that start far apart settle in different basins, and a point between two is in neither.
        return Search(swarm=self.swarm, reach=0.5 if task.batch_size is None else 0.01)


def hybrid(swarm: Optimizer | None = None, gradient: Any = None, updates: int = 10) -> Hybrid:
    """A trainer whose step is `updates` optax updates for each particle, then one move of the swarm.

    Args:
        swarm: By default 4 particles with w = 0.3 and c1 = c2 = 0.5; the usual coefficients undo the gradients' work.
        gradient: An optax transformation; by default `optax.adam(0.01)`. A schedule counts one particle's updates.
        updates: The optax updates in a step.

    >>> jswarm.hybrid(jswarm.pso(2), optax.adam(1e-3), updates=5).swarm.particles
    2
    """
    swarm = pso(4, inertia=0.3, cognitive=0.5, social=0.5) if swarm is None else swarm
    if not isinstance(swarm, Swarm):
        raise ValueError(f"hybrid takes a pso, smpso or clpso swarm first, not {type(swarm).__name__}")
    require_count("updates", updates)
    return Hybrid(
        swarm=swarm, gradient=Gradient.of(optax.adam(0.01) if gradient is None else gradient), updates=updates
    )
