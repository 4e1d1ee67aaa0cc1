"""BBOB's 24 functions (Hansen and others, 2009) from `bbobax`, as one program that takes the function's number."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jswarm.backend.device import apart, tuned_for_cpu
from jswarm.backend.kernels import small_product
from jswarm.core.jaxprs import bind, interpret, trace
from jswarm.core.keys import fast_key

_NAMES = (
    "Sphere, Separable ellipsoid, Separable Rastrigin, Bueche-Rastrigin, Linear slope, Attractive sector, "
    "Step ellipsoid, Rosenbrock, Rotated Rosenbrock, Ellipsoid, Discus, Bent cigar, Sharp ridge, Different powers, "
    "Rastrigin, Weierstrass, Schaffer 10, Schaffer 1000, Griewank-Rosenbrock, Schwefel, Gallagher 101, Gallagher 21, "
    "Katsuura, Lunacek"
)
LABELS = {number: f"f{number} {name}" for number, name in enumerate(_NAMES.split(", "), start=1)}

type Landscape = Callable[[jax.Array], jax.Array]


def bbob(function: int | jax.Array, dimensions: int, key: jax.Array) -> tuple[Landscape, tuple[float, float]]:
    """A new instance of BBOB's function 1 to 24, as its error above the optimum, and its bounds.

    The number may be traced, so that one compilation serves all 24. It needs `pip install jswarm[bbob]`.

    Example:
        >>> def run(key, function):
        ...     error, bounds = jswarm.bbob(function, 10, key)
        ...     return jswarm.minimize(error, jnp.zeros(10), key, bounds=bounds, evaluations=10_000).loss
    """
    try:
        from bbobax import bbob_suite
    except ModuleNotFoundError:
        raise ValueError("BBOB needs bbobax: pip install 'jswarm[bbob]'") from None
    if not isinstance(function, jax.core.Tracer) and int(function) not in LABELS:
        raise ValueError(f"BBOB's functions are numbered from 1 to 24, not {function}")
    problems = list(bbob_suite(num_dims=dimensions).values())
    if not isinstance(function, jax.core.Tracer):
        problems, function = [problems[int(function) - 1]], 1
    # These draws compile in half the time of the default ones.
    key = fast_key(key)
    # The rotations are drawn in the same way for all, and cost the most to compile.
    shared = problems[0].sample(key)

    def error(problem: Any, x: jax.Array) -> jax.Array:
        return problem.evaluate(key, x, shared.replace(x_opt=problem.sample(key).x_opt)).fitness

    branches = _prepared([functools.partial(error, problem) for problem in problems], jnp.zeros(dimensions))
    return lambda x: jax.lax.switch(function - 1, branches, x), (-5.0, 5.0)


def _prepared(losses: list[Callable[..., jax.Array]], x: jax.Array) -> list[Landscape]:
    """The same losses, with all that does not depend on their argument computed now, and only once.

    bbobax draws Gallagher's 101 peaks at each call, and XLA moves nothing out of a branch in a loop.
    """
    seen: dict[tuple, tuple] = {}
    return [_prepare(trace(loss, x)[0], seen) for loss in losses]


def _prepare(jaxpr: core.ClosedJaxpr, seen: dict[tuple, tuple]) -> Landscape:
    body = jaxpr.jaxpr
    known, later = dict(zip(body.constvars, jaxpr.consts, strict=True)), []

    def value(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else known.get(variable)

    for equation in body.eqns:
        inputs = list(map(value, equation.invars))
        if any(given is None for given in inputs):
            later.append(equation)
            continue
        names = [id(given) if isinstance(given, jax.Array) else np.asarray(given).tobytes() for given in inputs]
        same = (equation.primitive, *equation.params.items(), *names, *(variable.aval for variable in equation.invars))
        if same not in seen:
            # The inputs are kept so that no other array gets their `id`.
            seen[same] = bind(equation, *inputs), inputs
        known.update(zip(equation.outvars, seen[same][0], strict=True))
    rest = core.Jaxpr([], [*known, *body.invars], body.outvars, later, debug_info=body.debug_info.with_unknown_names())
    return lambda x: interpret(core.ClosedJaxpr(rest, []), [*known.values(), x], _tuned)[0]


def _tuned(equation: core.JaxprEqn, *inputs: Any) -> list[Any]:
    plain_product = equation.params.get("dimension_numbers") == (((1,), (0,)), ((), ()))
    if plain_product and inputs[0].ndim == inputs[1].ndim == 2 and tuned_for_cpu():
        return [small_product(inputs[1].T, inputs[0].T, equation.params["precision"]).T]
    # Fused with their neighbours, sines are not vectorised, and a function takes up to eight times as long.
    return (
        apart(bind(equation, *apart(inputs))) if equation.primitive.name in ("sin", "cos") else bind(equation, *inputs)
    )
