"""From `minimize`'s arguments to what an optimiser takes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.backend.device import exact_products
from jswarm.core.driver import Stopping
from jswarm.core.tracing import Traced
from jswarm.core.trees import is_traced, require_count
from jswarm.swarm.optimizer import Optimizer
from jswarm.swarm.relay import Relay
from jswarm.swarm.variables import called_with_options, decoded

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
    if tolerance is None:
        tolerance = 1e-8 if jax.enable_x64.value else 1e-5
    arrays = jnp if is_traced(below, level) else np
    sides = [side * arrays.asarray(values) - tolerance for values in level for side in (1, -1)]
    return arrays.concatenate([arrays.ravel(arrays.asarray(values, float)) for values in (*below, *sides)])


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
