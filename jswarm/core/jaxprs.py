"""Reading and re-evaluating traced programs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

type Rule = Callable[..., Sequence[Any]]


def trace(function: Callable[..., Any], *args: Any) -> tuple[core.ClosedJaxpr, Any]:
    """The jaxpr of `function` on the leaves of `args`, and the shapes of its result."""
    # A new lambda defeats JAX's cache by identity, which would miss a global that has changed since.
    return jax.make_jaxpr(lambda *values: function(*values), return_shape=True)(*args)


def bind(equation: core.JaxprEqn, *args: Any, **changes: Any) -> list[Any]:
    """The results of one equation on new arguments, with some of its parameters changed."""
    primitive = equation.primitive
    results = primitive.bind(*args, **primitive.get_bind_params({**equation.params, **changes}))
    return list(results) if primitive.multiple_results else [results]


def interpret(jaxpr: core.ClosedJaxpr, args: Sequence[Any], rule: Rule = bind) -> list[Any]:
    """Evaluates `jaxpr` with `rule(equation, *inputs)` for each equation, looking through nested `jit`."""
    values = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *args], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        inputs = [read(variable) for variable in equation.invars]
        if equation.primitive.name == "jit":
            outputs: Sequence[Any] = interpret(equation.params["jaxpr"], inputs, rule)
        else:
            outputs = rule(equation, *inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(variable) for variable in jaxpr.jaxpr.outvars]


def inline(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same program with no nested `jit`. Custom derivative rules stay as they are."""
    return trace(lambda *args: interpret(jaxpr, args), *jaxpr.in_avals)[0]


def equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Every equation, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def largest_array(jaxpr: core.ClosedJaxpr, multiple_of: int = 1) -> int:
    """The bytes of the largest array that the program makes, among those whose size is a multiple of a number."""
    avals: list[Any] = [variable.aval for equation in equations(jaxpr) for variable in equation.outvars]
    arrays = [aval for aval in avals if hasattr(aval, "dtype") and aval.size % multiple_of == 0]
    return max([1, *(aval.size * aval.dtype.itemsize for aval in arrays)])


def has_convolution(jaxpr: core.ClosedJaxpr) -> bool:
    return any(equation.primitive.name == "conv_general_dilated" for equation in equations(jaxpr))


def has_callback(jaxpr: core.ClosedJaxpr) -> bool:
    return any(equation.primitive.name.endswith("_callback") for equation in equations(jaxpr))
