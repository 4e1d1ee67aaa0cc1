"""A kernel that is stored as two halves, while a pruned model runs."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.jaxprs import bind
from jswarm.core.struct import Struct
from jswarm.pruning.flow import CASTS, PRODUCTS, Step
from jswarm.pruning.stacks import takes_one_slice


class Factored(Struct):
    """Each half has its taps first and its outputs last, however the kernel was laid out, after any axis of a stack."""

    first: jax.Array
    second: jax.Array


def through(step: Step, inputs: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
    """A step that reads a factored kernel. `shape` is that of its result."""
    side = next(place for place, each in enumerate(inputs) if isinstance(each, Factored))
    kernel, params = inputs[side], step.equation.params

    def each(function: Any) -> Factored:
        return jax.tree.map(function, kernel)

    if step.name in PRODUCTS:
        return [(_dense if step.name == "dot_general" else _convolution)(step, side, inputs[1 - side], kernel, shape)]
    if step.name in CASTS - {"stop_gradient"} or step.name == "transpose":
        return [each(lambda half: half.astype(step.results[0].aval.dtype))]
    if step.name == "stop_gradient":
        return [jax.lax.stop_gradient(kernel)]
    if step.name == "squeeze" and tuple(params["dimensions"]) == (0,):
        return [each(lambda half: half[0])]
    if takes_one_slice(step.equation):
        places = (
            range(len(step.results))
            if step.name == "unstack"
            else [slice(params["start_indices"][0], params["limit_indices"][0])]
        )
        return [each(lambda half, place=place: half[place]) for place in places]
    raise ValueError(
        f"a kernel was factored, but this call gives it to {step.name!r}: prune again with its layer in skip="
    )


def _dense(step: Step, side: int, inputs: jax.Array, kernel: Factored, shape: tuple[int, ...]) -> jax.Array:
    summed, params = step.summed(1 - side), step.equation.params
    options = {"precision": params["precision"], "preferred_element_type": params["preferred_element_type"]}
    first = kernel.first.reshape(*(inputs.shape[axis] for axis in summed), -1)
    thin = jnp.tensordot(inputs, first, (summed, tuple(range(len(summed)))), **options).astype(inputs.dtype)
    outputs = jnp.tensordot(thin, kernel.second, 1, **options).astype(step.results[0].aval.dtype)
    return (outputs if side else jnp.moveaxis(outputs, -1, 0)).reshape(shape)


def _convolution(step: Step, side: int, image: jax.Array, kernel: Factored, shape: tuple[int, ...]) -> jax.Array:
    params, axes = step.equation.params, kernel.first.ndim - 2
    inputs, _, outputs = params["dimension_numbers"]
    # The first half takes the stride and the padding of each axis along which the second has a single tap.
    for half, owns, layout in [(kernel.first, True, inputs), (kernel.second, False, outputs)]:
        mine = [(taps == 1) == owns for taps in kernel.second.shape[:axes]]
        changes = {
            name: tuple(value if own else plain for value, own in zip(params[name], mine, strict=True))
            for name, plain in [("window_strides", 1), ("padding", (0, 0)), ("rhs_dilation", 1)]
        }
        numbers = jax.lax.ConvDimensionNumbers(inputs, (axes + 1, axes, *range(axes)), layout)
        (image,) = bind(step.equation, image.astype(half.dtype), half, dimension_numbers=numbers, **changes)
    return image
