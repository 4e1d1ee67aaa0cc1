"""A pass over a traced model and loss that lays the same arithmetic out for a CPU.

A narrow layer wastes vector lanes when its features are the last axis, so activations are kept transposed, with the
rows last. The pass sees only primitives, so users' own models gain as the built-in ones do. It inlines custom
derivative rules: differentiate first, and apply it to the result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jswarm.core.chunks import on_cpu
from jswarm.core.jaxprs import bind, interpret, trace
from jswarm.models.kernels import canonical_convolution, fast_sigmoid, small_product

_ELEMENTWISE_NAMES = (
    "abs add add_any and ceil clamp convert_element_type copy cos div eq erf erfc exp expm1 floor ge gt integer_pow "
    "is_finite le log log1p logistic lt max min mul ne neg not or pow round rsqrt select_n sign sin sqrt square "
    "stop_gradient sub tanh"
)
_ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())
_REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"})
_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})
# A layer wider than this fills the lanes by itself.
_NARROW = 64


class _Flipped(NamedTuple):
    """A (rows, features) matrix, stored as its transpose."""

    transpose: jax.Array


def laid_out(function: Callable[..., Any], rows: int) -> Callable[..., Any]:
    """`function` with the same values, to within rounding. `rows` is the size of the batch that it works on."""
    if not on_cpu():
        return function

    def rule(equation: Any, *inputs: Any) -> list[Any]:
        name, flipped = equation.primitive.name, any(isinstance(value, _Flipped) for value in inputs)
        if name in _CALLS:
            return interpret(equation.params["call_jaxpr"], inputs, rule)
        if name == "dot_general" and (product := _product(equation, rows, *inputs)) is not None:
            return [product]
        if flipped and name in _ELEMENTWISE:
            return [_Flipped(_elementwise(equation, *map(_transposed, inputs)))]
        if flipped and name in _REDUCTIONS and len(equation.params["axes"]) == 1:
            return [_reduced(equation, inputs[0].transpose)]
        plain = [_plain(value) for value in inputs]
        if name == "conv_general_dilated":
            return [canonical_convolution(equation, *plain)]
        return [_elementwise(equation, *plain)] if name == "logistic" else bind(equation, *plain)

    def rewritten(*args: Any) -> Any:
        jaxpr, result = trace(function, *args)
        return jax.tree.unflatten(
            jax.tree.structure(result), map(_plain, interpret(jaxpr, jax.tree.leaves(args), rule))
        )

    return rewritten


def _plain(value: Any) -> Any:
    return value.transpose.T if isinstance(value, _Flipped) else value


def _transposed(value: Any) -> Any:
    if isinstance(value, _Flipped):
        return value.transpose
    return jnp.transpose(value) if jnp.ndim(value) == 2 else value


def _elementwise(equation: Any, *inputs: Any) -> jax.Array:
    if equation.primitive.name == "logistic" and inputs[0].dtype == jnp.float32:
        if inputs[0].ndim <= 2:
            return fast_sigmoid(inputs[0])
        # Images have few channels, so the sigmoid only vectorises apart from the bias, over a flat array.
        barrier = jax.lax.optimization_barrier
        return barrier(fast_sigmoid(barrier(inputs[0].ravel()))).reshape(inputs[0].shape)
    return bind(equation, *inputs)[0]


def _reduced(equation: Any, transpose: jax.Array) -> jax.Array:
    (axis,) = equation.params["axes"]
    if equation.primitive.name in ("reduce_sum", "reduce_max") and axis == 1 and len(transpose) <= 12:
        # Written out, a short reduction is one more elementwise step.
        combine = jnp.add if equation.primitive.name == "reduce_sum" else jnp.maximum
        transpose = jax.lax.optimization_barrier(transpose)
        total = transpose[0]
        for index in range(1, len(transpose)):
            total = combine(total, transpose[index])
        return total
    return bind(equation, transpose, axes=(1 - axis,))[0]


def _product(equation: Any, rows: int, left: Any, right: Any) -> Any:
    """A matrix product with the rows kept last, or None where that is no gain."""
    (left_axes, right_axes), (batch_axes, _) = equation.params["dimension_numbers"]
    left_shape, right_shape = (variable.aval.shape for variable in equation.invars)
    dtypes = {variable.aval.dtype for variable in (*equation.invars, *equation.outvars)}
    if batch_axes or len(left_axes) != 1 or (len(left_shape), len(right_shape)) != (2, 2) or len(dtypes) > 1:
        return None
    if left_shape[0] != rows:
        return None
    if left_axes == (0,):
        # A weight gradient sums over the rows.
        if right_axes != (0,) or not (isinstance(left, _Flipped) or isinstance(right, _Flipped)):
            return None
        return bind(equation, _transposed(left), _transposed(right), dimension_numbers=(((1,), (1,)), ((), ())))[0]
    weights = _transposed(right) if right_axes == (0,) else _plain(right)
    if len(weights) > min(_NARROW, rows) and not isinstance(left, _Flipped):
        return None
    # Fused into the product, the transpose would be read with a stride, once for every unit of every particle.
    columns = left.transpose if isinstance(left, _Flipped) else jax.lax.optimization_barrier(left.T)
    return _Flipped(small_product(weights, columns, equation.params["precision"]))
