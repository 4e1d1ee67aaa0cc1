"""Training with an optax transformation."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from jswarm.core.loop import Record
from jswarm.core.struct import Struct, static
from jswarm.core.tracing import Keyed
from jswarm.models.network import Variables
from jswarm.training.task import Task
from jswarm.training.trainer import Trainer


class Descent(Struct):
    """A network part-way through gradient descent."""

    variables: Variables
    moments: Any
    updates: jax.Array


class Gradient(Trainer):
    """One optax update a step."""

    transformation: Keyed = static()

    @classmethod
    def of(cls, transformation: Any) -> "Gradient":
        if not isinstance(transformation, optax.GradientTransformation):
            raise ValueError(f"expected a swarm, an optax transformation or jswarm.hybrid(...), not {transformation!r}")
        return cls(transformation=Keyed.of(optax.with_extra_args_support(transformation)))

    def prepared(self, params: Any) -> Self:
        transformation = self.transformation.value

        def use(params: Any, value: jax.Array) -> Any:
            return _transform(transformation, params, transformation.init(params), params, value, _total)

        return self.replace(transformation=Keyed.by_effect(transformation, use, params, jnp.zeros(())))

    def start(self, key: jax.Array, task: Task, variables: Variables, steps: int) -> Descent:
        moments = self.transformation.value.init(variables["params"])
        return Descent(variables=variables, moments=moments, updates=jnp.zeros((), jnp.int32))

    def step(self, key: jax.Array, task: Task, state: Descent, stream: Any = 0) -> tuple[Descent, Record]:
        batch, params = task.batch(key, state.updates, stream), state.variables["params"]
        loss, gradients, others = task.gradient(state.variables, batch, key)

        def objective(params: Any) -> jax.Array:
            return task.differentiable({**state.variables, "params": params}, batch, key)

        changes, moments = _transform(self.transformation.value, gradients, state.moments, params, loss, objective)
        params = task.unless_frozen(optax.apply_updates(params, changes), params)
        state = Descent(variables={**others, "params": params}, moments=moments, updates=state.updates + 1)
        return state, {"loss": loss, "evaluations": state.updates}

    def variables(self, key: jax.Array, task: Task, state: Descent) -> Variables:
        return state.variables

    def restart(self, key: jax.Array, task: Task, state: Descent, variables: Variables, radius: Any) -> Descent:
        return state.replace(variables=variables)


def _transform(transformation: Any, gradients: Any, moments: Any, params: Any, value: Any, objective: Any) -> Any:
    # Line searches, as in L-BFGS, need the three extra arguments; other transformations ignore them.
    return transformation.update(gradients, moments, params, value=value, grad=gradients, value_fn=objective)


def _total(params: Any) -> jax.Array:
    return jnp.asarray(optax.tree.sum(params), float)
