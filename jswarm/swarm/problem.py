"""From `minimize`'s arguments to what an optimiser takes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.backend.device import exact_products
from jswarm.core.driver import Stopping
from jswarm.core.keys import fast_key
from jswarm.core.tracing import Traced
from jswarm.core.trees import frozen_flags, is_traced, require_count
from jswarm.swarm.bounds import Bounds, held_inside
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.relay import Relay
from jswarm.swarm.space import Space
from jswarm.swarm.spread import scatter
from jswarm.swarm.variables import called_with_options, coded, decoded

type Constraints = Callable[[Any], Any] | None

STEPS = 1000


def traced_at(function: Callable[..., Any], params: Any, *noise: Any) -> Traced:
    """`function(point, *noise)` for points like `params`, whose variables it sees as values."""

    def with_branches(point: Any, *noise: Any) -> Any:
        with exact_products():
            return called_with_options(lambda point: function(point, *noise), point)

    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), jax.eval_shape(decoded, params))
    try:
        return Traced.of(with_branches, shapes, *noise)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"JAX cannot trace the loss or a constraint ({type(error).__name__}). Write it with jax.numpy, or pass "
            "workers=1 or more to have it called in plain Python"
        ) from error


def constraint_values(constraints: Constraints, equalities: Constraints, tolerance: Any, params: Any) -> Any:
    """One vector of the values that must be at most 0, or None. An equality gives two: one for each side."""
    below, level = ([] if given is None else jax.tree.leaves(given(params)) for given in (constraints, equalities))
    if not below and not level:
        if constraints is not None or equalities is not None:
            raise ValueError("constraints and equalities must return at least one number")
        return None
    if any(jnp.result_type(values) == np.bool_ for values in (*below, *level)):
        raise ValueError("a constraint is a number, and not a truth: for x <= 3 return x - 3")
    arrays = jnp if is_traced(below, level, tolerance) else np
    below, level = (_joined(arrays, values) for values in (below, level))
    tolerance = _usual_tolerance() if tolerance is None else tolerance
    return arrays.concatenate([below, level - tolerance, -level - tolerance])


def default_tolerances(equalities: Callable[[Any], Any], params: Any, bounds: Bounds | None, frozen: Any) -> jax.Array:
    """One for each equality. A fixed tolerance would let any point pass for an equality in small units."""
    values = traced_at(lambda point: _joined(jnp, jax.tree.leaves(equalities(point))), params)
    bounds = bounds and held_inside(bounds, coded(params))
    return _tolerances(values, params, bounds, frozen_flags(frozen, coded(params)))


@functools.partial(jax.jit, static_argnames="flags")
def _tolerances(values: Traced, params: Any, bounds: Bounds | None, flags: tuple[bool, ...]) -> jax.Array:
    space = Space.of(params, bounds, jax.tree.unflatten(jax.tree.structure(coded(params)), flags))
    points, _ = scatter(fast_key(jax.random.key(0)), space, None, 8)
    seen = jax.lax.map(lambda point: values(space.unflatten(point)), points)
    size = jnp.nanmax(seen, axis=0) - jnp.nanmin(seen, axis=0)
    return _usual_tolerance() * jnp.where(size > 0, jnp.minimum(size, 1), 1)


def _usual_tolerance() -> float:
    return 1e-8 if jax.enable_x64.value else 1e-5


def _joined(arrays: Any, leaves: list[Any]) -> Any:
    return arrays.concatenate([arrays.zeros(0), *(arrays.ravel(arrays.asarray(leaf, float)) for leaf in leaves)])


def stopping_for(
    optimizer: Optimizer, steps: int | None, evaluations: int | None, noisy: bool, **rules: Any
) -> Stopping:
    if evaluations is None or not isinstance(optimizer, Relay):
        return Stopping.of(steps, evaluations, optimizer.cost_range(noisy), STEPS, **rules)
    # A relay keeps to its budget by itself, with a short last step.
    require_count("evaluations", evaluations)
    enough = -(-evaluations // optimizer.particles)
    stopping = Stopping.of(enough if steps is None else steps, None, (1, 1), STEPS, **rules)
    return stopping.replace(steps=min(stopping.steps, enough), evaluations=evaluations)
