"""`minimize`: a whole run in one call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.backend.compiling import tuning_for
from jswarm.backend.device import exact_products, following
from jswarm.core.jaxprs import largest_array
from jswarm.core.keys import fast_key
from jswarm.core.driver import Callback, Job, Run, Stopping, Store, drive
from jswarm.core.history import Record
from jswarm.core.struct import Struct, static
from jswarm.core.tracing import Traced
from jswarm.core.trees import frozen_flags
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.pso import default_swarm
from jswarm.swarm.scores import Scores
from jswarm.swarm.scoring import as_scores
from jswarm.swarm.state import State


class Result(Struct):
    """What `minimize` found.

    Attributes:
        params: The best point, with the structure, shapes and dtypes of the start.
        loss: Its loss.
        violation: By how much it breaks the constraints: 0 if it is feasible.
        history: An array by step for "loss", "mean_loss", "diversity", "evaluations", the counts of mutations and
            restarts, and "positions" if asked for. After an early stop the last entry repeats.
        steps: The steps taken.
        evaluations: The calls of the loss.
    """

    params: Any
    loss: jax.Array
    violation: jax.Array
    history: Record
    steps: jax.Array
    evaluations: jax.Array


class _Search(Job[Result]):
    optimizer: Optimizer
    loss: Traced
    params: Any
    key: jax.Array
    frozen: tuple[bool, ...] = static()
    noisy: bool
    positions: bool

    def start(self) -> tuple[jax.Array, State]:
        start_key, loop_key = jax.random.split(fast_key(self.key))
        frozen = jax.tree.unflatten(jax.tree.structure(self.params), self.frozen)
        constrained = self.loss.shapes.violation is not None
        steps = self.stopping.steps
        return loop_key, self.optimizer.init(
            start_key, self.params, steps, frozen=frozen, noisy=self.noisy, constrained=constrained
        )

    def step(self, key: jax.Array, state: State) -> tuple[State, Record]:
        moved, info = self.optimizer.step(key, state, self.loss)
        return moved, info.record() | ({"positions": state.positions} if self.positions else {})

    def cost(self, state: State) -> Any:
        return self.optimizer.cost(state)

    def finish(self, run: Run) -> Result:
        state = run.state
        violation = state.best_score.violation
        return Result(
            params=state.params,
            loss=state.loss,
            violation=jnp.zeros_like(state.loss) if violation is None else violation,
            history=run.history,
            steps=run.taken,
            evaluations=state.evaluations,
        )

    def identity(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("optimizer", "loss", "params", "key", "frozen", "noisy", "positions")}

    @property
    def calls_back(self) -> bool:
        return self.loss.calls_back

    def rescored(self, run: Run) -> tuple[jax.Array, jax.Array]:
        noise = [jax.random.fold_in(jax.random.fold_in(run.key, run.taken - 1), 0)] if self.noisy else []
        return run.state.loss, self.loss(run.state.params, *noise).loss


def minimize(
    loss: Callable[..., Any],
    params: Any,
    key: jax.Array,
    *,
    optimizer: Optimizer | None = None,
    steps: int | None = None,
    evaluations: int | None = None,
    target: Any = None,
    patience: Any = None,
    bounds: tuple[Any, Any] | None = None,
    constraints: Callable[[Any], Any] | None = None,
    frozen: Any = False,
    noisy: bool = False,
    keep_positions: bool = False,
    callback: Callback | None = None,
    checkpoint: Store | None = None,
) -> Result:
    """Searches for the pytree with the lowest loss. It works under `jit`, and under `vmap` over keys and settings.

    Args:
        loss: A traceable function from a pytree like `params` to one number. NaN counts as the worst loss.
        params: The starting point, which is particle 0. Integer and boolean leaves are searched as such.
        key: A random key.
        optimizer: By default `default_swarm()`.
        steps: The most steps; 1,000 if there is no `evaluations` either.
        evaluations: A budget of calls of the loss, which is never exceeded.
        target: Stop when the loss is this low.
        patience: Stop after this many steps without a new best.
        bounds: (lower, upper), in place of the optimiser's.
        constraints: A function of the point whose values, any pytree, must all be at most 0.
        frozen: Leaves to leave alone: a pytree of flags, or a function of a leaf's path.
        noisy: Call `loss(params, key)`, with one key for all the points of a step, and score stored bests again.
        keep_positions: Record every particle's flat position at every step.
        callback: Called now and then with the steps taken and the latest record. Returning True stops the run.
        checkpoint: A `Checkpoint` to save to, and to resume from.
    """
    optimizer = default_swarm() if optimizer is None else optimizer
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"optimizer must be a swarm such as jswarm.pso(), not {type(optimizer).__name__}")
    if bounds is not None:
        optimizer = optimizer.replace(bounds=bounds)
        optimizer.__post_init__()
    optimizer = optimizer.checked(params)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), params)
    noise = (jax.eval_shape(fast_key, key),) if noisy else ()
    scored = Traced.of(functools.partial(_score, loss, constraints), shapes, *noise)
    point_bytes = max(largest_array(scored.program.value), 4 * sum(leaf.size for leaf in jax.tree.leaves(shapes)))
    with following(params, scored):
        search = _Search(
            stopping=Stopping.of(steps, evaluations, optimizer.cost_range(noisy), 1000, target=target, patience=patience),
            tuning=tuning_for(optimizer.particles * point_bytes, calls_back=scored.calls_back),
            optimizer=optimizer,
            loss=scored,
            params=params,
            key=key,
            frozen=frozen_flags(frozen, params),
            noisy=noisy,
            positions=keep_positions,
        )
        return drive(search, callback, checkpoint)


def _score(loss: Callable[..., Any], constraints: Callable[[Any], Any] | None, params: Any, *key: jax.Array) -> Scores:
    with exact_products():
        scores = as_scores(loss(params, *key), jnp.result_type(float))
    if constraints is None:
        return scores
    excess = sum(jnp.maximum(values, 0).sum() for values in jax.tree.leaves(constraints(params)))
    return scores.replace(violation=jnp.asarray(excess, scores.loss.dtype))
