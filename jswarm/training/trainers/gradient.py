"""Training with an optax transformation."""

import inspect
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from jswarm.backend.device import exact_products
from jswarm.core.history import Record
from jswarm.core.struct import Struct, static
from jswarm.core.tracing import Keyed
from jswarm.models.network import Variables
from jswarm.training.objective import Task
from jswarm.training.trainers.base import Trainer


class GradientState(Struct):
    """A network part-way through gradient descent. `trials` counts the losses that line searches computed."""

    variables: Variables
    moments: optax.OptState
    updates: jax.Array
    trials: jax.Array


class Gradient(Trainer):
    """One optax update a step.

    Attributes:
        most_trials: The most losses that an update computes besides its gradient.
        averages: Whether it is schedule-free, and so evaluates other weights than it trains.
    """

    stored_as = "gradient"
    transformation: Keyed = static()
    most_trials: int = static(0)
    averages: bool = False

    @classmethod
    def of(cls, transformation: Any) -> "Gradient":
        if isinstance(transformation, type) or not (
            hasattr(transformation, "init") and hasattr(transformation, "update")
        ):
            raise ValueError(f"expected a swarm, an optax transformation or jswarm.hybrid(...), not {transformation!r}")
        if isinstance(transformation, optax.GradientTransformation):
            transformation = optax.with_extra_args_support(transformation)
        return cls(transformation=Keyed.of(transformation))

    def prepared(self, params: Any) -> Self:
        transformation, calls, states = self.transformation.value, [], []

        def total(params: Any) -> jax.Array:
            calls.append(1)
            return jnp.asarray(optax.tree.sum(params), float)

        def use(params: Any, value: jax.Array) -> Any:
            states.append(transformation.init(params))
            return _transform(transformation, params, states[0], params, value, total)

        keyed = Keyed.by_effect(transformation, use, params, jax.ShapeDtypeStruct((), jnp.result_type(float)))
        most = sum(limit + 1 for limit in _search_limits(transformation.update)) or len(calls)
        return self.replace(transformation=keyed, most_trials=most, averages=bool(_find(states[0], "weight_sum")))

    def start(self, key: jax.Array, task: Task, variables: Variables, steps: int) -> GradientState:
        moments, zero = self.transformation.value.init(variables["params"]), jnp.zeros((), jnp.int32)
        return GradientState(variables=variables, moments=moments, updates=zero, trials=zero)

    def step(self, key: jax.Array, task: Task, state: GradientState, stream: Any = 0) -> tuple[GradientState, Record]:
        batch, params = task.batch(key, state.updates, stream), state.variables["params"]
        loss, gradients, others = task.gradient(state.variables, batch, key)

        def objective(params: Any) -> jax.Array:
            live = task.unless_frozen(params, state.variables["params"])
            return task.differentiable({**state.variables, "params": live}, batch, key)

        changes, moments = _transform(self.transformation.value, gradients, state.moments, params, loss, objective)
        params = task.unless_frozen(optax.apply_updates(params, changes), params)
        searches = [info.num_linesearch_steps for info in _find(moments, "num_linesearch_steps")]
        trials = state.trials + jnp.int32(sum(searches) if searches else self.most_trials)
        variables = {**others, "params": params}
        state = GradientState(variables=variables, moments=moments, updates=state.updates + 1, trials=trials)
        return state, {"loss": loss, "evaluations": state.updates + trials}

    def variables(self, key: jax.Array, task: Task, state: GradientState) -> Variables:
        params = state.variables["params"]
        for part in _find(state.moments, "weight_sum"):
            # Under `optax.masked` or `partition` it holds only some of the parameters.
            def averaged(z: Any, trained: Any, part: Any = part) -> Any:
                return (
                    trained if _is_masked(z) else optax.contrib.schedule_free_eval_params(part._replace(z=z), trained)
                )

            params = task.unless_frozen(jax.tree.map(averaged, part.z, params, is_leaf=_is_masked), params)
        variables = {**state.variables, "params": params}
        return task.calibrated(variables, key, batches=2) if self.averages else variables

    def finish(self, key: jax.Array, task: Task, variables: Variables) -> Variables:
        return task.calibrated(variables, key, batches=32) if self.averages else variables

    def restart(
        self, key: jax.Array, task: Task, state: GradientState, variables: Variables, radius: Any
    ) -> GradientState:
        # Adam's moments survive a cut. Copies of the weights, and curvature from their differences, do not.
        stale = self.averages or self.most_trials
        moments = self.transformation.value.init(variables["params"]) if stale else state.moments
        return state.replace(variables=variables, moments=moments)

    def cost(self, state: GradientState) -> int:
        return 1 + self.most_trials

    def cost_range(self, task: Task) -> tuple[int, int]:
        return 1, 1 + self.most_trials


def _transform(transformation: Any, gradients: Any, moments: Any, params: Any, value: Any, objective: Any) -> Any:
    # Line searches, as in L-BFGS, need the three extra arguments; other transformations ignore them.
    with exact_products():
        return transformation.update(gradients, moments, params, value=value, grad=gradients, value_fn=objective)


def _find(moments: optax.OptState, field: str) -> list[Any]:
    """The parts of an optax state that have this field."""
    parts = jax.tree.leaves(moments, is_leaf=lambda part: field in getattr(part, "_fields", ()))
    return [part for part in parts if isinstance(part, tuple)]


def _is_masked(part: Any) -> bool:
    return isinstance(part, optax.MaskedNode)


def _search_limits(update: Any) -> set[int]:
    """The limits of the line searches in a transformation. optax keeps them only in its functions' closures."""
    limits, seen, waiting = set(), set(), [update]
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen.add(id(part))
        if inspect.isfunction(part):
            held = inspect.getclosurevars(part).nonlocals
            limits |= {int(held[name]) for name in ("max_linesearch_steps", "max_backtracking_steps") if name in held}
            waiting += held.values()
        elif inspect.ismethod(part):
            waiting += vars(part.__self__).values()
        elif isinstance(part, tuple | list | dict):
            waiting += part.values() if isinstance(part, dict) else part
    return limits
