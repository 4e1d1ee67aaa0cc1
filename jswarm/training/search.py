"""Training with a swarm: each particle is all the weights of a network."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.loop import Record
from jswarm.core.struct import Struct
from jswarm.models.network import Network, Variables
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.state import State
from jswarm.training.task import Task
from jswarm.training.trainer import Trainer


class Flight(Struct):
    """A swarm over the parameters, and the model's other collections."""

    swarm: State
    others: Variables


class Search(Trainer):
    """One move of the swarm a step. All particles see the same batch and the same dropout noise.

    Attributes:
        reach: If the swarm has no spread and no bounds, particles start within this many times each array's
            root mean square of the given weights.
    """

    swarm: Optimizer
    reach: Any = 2.0

    def start(self, key: jax.Array, task: Task, variables: Variables, steps: Any) -> Flight:
        params = variables["params"]
        frozen = jax.tree.unflatten(jax.tree.structure(params), task.frozen)
        swarm = self._placed(task, params).init(key, params, steps, frozen=frozen, noisy=task.noisy)
        return Flight(swarm=swarm, others={name: value for name, value in variables.items() if name != "params"})

    def step(self, key: jax.Array, task: Task, state: Flight) -> tuple[Flight, Record]:
        batch = task.batch(key, state.swarm.step)
        return self.move(key, task, state, lambda variables, noise: task.objective(variables, batch, noise))

    def move(self, key: jax.Array, task: Task, state: Flight, objective: Callable[..., Any]) -> tuple[Flight, Record]:
        """One step of the swarm on `objective(variables, noise)`."""

        def loss(params: Any, noise: jax.Array = key) -> jax.Array:
            return objective({**state.others, "params": params}, noise)

        optimizer = self._placed(task, state.swarm.space.unflatten(state.swarm.space.start))
        swarm, info = optimizer.step(key, state.swarm, loss)
        return state.replace(swarm=swarm), info.record()

    def variables(self, key: jax.Array, task: Task, state: Flight) -> Variables:
        return task.calibrated({**state.others, "params": state.swarm.params}, key, batches=2)

    def finish(self, key: jax.Array, task: Task, variables: Variables) -> Variables:
        return task.calibrated(variables, key, batches=32)

    def restart(self, key: jax.Array, task: Task, state: Flight, variables: Variables, radius: Any) -> Flight:
        old = state.swarm
        new = self.replace(swarm=self.swarm.replace(spread=radius)).start(key, task, variables, old.steps)
        # The speed limit, the stage and the counts belong to the whole run.
        kept = {name: getattr(old, name) for name in ("extent", "step", "evaluations", "counts")}
        return new.replace(swarm=new.swarm.replace(**kept))

    def cost(self, state: Flight) -> Any:
        return self.swarm.cost(state.swarm)

    def cost_range(self, task: Task) -> tuple[int, int]:
        return self.swarm.cost_range(task.noisy)

    def _placed(self, task: Task, params: Any) -> Optimizer:
        if isinstance(self.swarm.spread, str):
            return self.swarm.replace(spread=_Initialiser(task.network, (1, *task.data.x.shape[1:]), task.data.x.dtype))
        if self.swarm.spread is not None or self.swarm.bounds is not None:
            return self.swarm
        leaves, structure = jax.tree.flatten(params)
        sizes = jnp.stack([jnp.sqrt(jnp.mean(jnp.square(leaf), dtype=jnp.float32)) for leaf in leaves])
        # Biases start at 0, so they borrow the size of the rest.
        usual = jnp.where((sizes > 0).any(), jnp.mean(sizes, where=sizes > 0), 0.5)
        radii = self.reach * jnp.where(sizes > 0, sizes, usual)
        # A pair would be read as a range, but parameters are always a mapping.
        return self.swarm.replace(spread=jax.tree.unflatten(structure, list(radii)))


@dataclasses.dataclass(frozen=True)
class _Initialiser:
    network: Network
    shape: tuple[int, ...]
    dtype: Any

    def __call__(self, key: jax.Array) -> Any:
        return self.network.init(key, jnp.zeros(self.shape, self.dtype))["params"]
