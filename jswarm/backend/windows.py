"""Convolution and pooling in forms that XLA compiles better for a CPU, most of them from shifted copies."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.backend.kernels import WIDE_FLOATS
from jswarm.core.jaxprs import bind


def is_plain_convolution(equation: Any) -> bool:
    """Whether it is two-dimensional, in Flax's order of axes and one wide type, with a small kernel and no groups."""
    params, (images, kernel) = equation.params, (variable.aval for variable in equation.invars)
    result = equation.outvars[0].aval
    usual = tuple(params["dimension_numbers"]) == ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
    small = math.prod(kernel.shape[:3]) <= 128 and result.size > 0
    return usual and small and _is_undilated_and_ungrouped(params) and images.dtype == result.dtype in WIDE_FLOATS


def rows_last_convolution(equation: Any, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """A plain convolution of (height, width, channels, rows), written out as one sum of shifted copies."""
    params, maps = equation.params, kernel.shape[-1]
    window, strides = (*kernel.shape[:2], 1, 1), (*params["window_strides"], 1, 1)
    shifted = _shifted_copies(images, window, strides, (*params["padding"], (0, 0), (0, 0)), 0)
    planes = [copy[:, :, channel, None] for copy in shifted for channel in range(images.shape[2])]
    return functools.reduce(jnp.add, map(jnp.multiply, planes, kernel.reshape(-1, 1, 1, maps, 1)))


def canonical_convolution(equation: Any, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """A convolution in channels-last order. Inside a loop XLA runs any other order, as gradients have, very slowly."""
    (batch, channel, *space), (out, into, *window), (out_batch, out_channel, *out_space) = equation.params[
        "dimension_numbers"
    ]
    last = images.ndim - 1
    rows, filters = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    images, kernel = images.transpose(batch, *space, channel), kernel.transpose(*window, into, out)
    if _has_few_channels(equation, images, kernel):
        result = _convolve_copies(images, kernel, equation.params["window_strides"], equation.params["padding"])
    else:
        numbers = jax.lax.ConvDimensionNumbers(rows, filters, rows)
        (result,) = bind(equation, images, kernel, dimension_numbers=numbers)
    return jnp.moveaxis(result, range(images.ndim), (out_batch, *out_space, out_channel))


def _has_few_channels(equation: Any, images: jax.Array, kernel: jax.Array) -> bool:
    params, result = equation.params, equation.outvars[0].aval
    places = math.prod(kernel.shape[:-1])
    copied = places * result.size // max(kernel.shape[-1], 1)
    small = images.shape[-1] <= 4 and places <= 128 and 0 < copied <= 2**25
    return small and _is_undilated_and_ungrouped(params) and images.dtype == result.dtype == jnp.float32


def _is_undilated_and_ungrouped(params: Any) -> bool:
    counts = params["batch_group_count"], params["feature_group_count"]
    return {*params["lhs_dilation"], *params["rhs_dilation"], *counts} == {1}


def _convolve_copies(images: jax.Array, kernel: jax.Array, strides: Any, padding: Any) -> jax.Array:
    """Few channels leave XLA's convolution little to vectorise; shifted copies times the kernel take half as long."""
    window, weights = (1, *kernel.shape[:-2], 1), kernel.reshape(-1, kernel.shape[-1])
    copies = _shifted_copies(images, window, (1, *strides, 1), ((0, 0), *padding, (0, 0)), 0)
    if images.shape[-1] > 1:
        return jnp.concatenate(copies, axis=-1) @ weights
    # Grey copies are quicker to stack whole than to interleave.
    products = jnp.einsum("kn,km->nm", jnp.stack(copies).reshape(len(copies), -1), weights)
    return products.reshape(*copies[0].shape[:-1], -1)


def pooled(equation: Any, images: jax.Array, **changes: Any) -> jax.Array:
    """The sum or maximum of each window. Over small ones, shifted copies are several times as quick as XLA's own."""
    params = equation.params | changes
    window, plain = params["window_dimensions"], {*params["base_dilation"], *params["window_dilation"]} == {1}
    if not plain or math.prod(window) > 9 or images.dtype not in WIDE_FLOATS or not equation.outvars[0].aval.size:
        return bind(equation, images, **changes)[0]
    combine, fill = (jnp.add, 0) if equation.primitive.name == "reduce_window_sum" else (jnp.maximum, -jnp.inf)
    # Fused, the layer before would be computed with the window's strides, and not vectorised.
    images = jax.lax.optimization_barrier(images)
    return functools.reduce(combine, _shifted_copies(images, window, params["window_strides"], params["padding"], fill))


def _shifted_copies(images: jax.Array, window: Any, strides: Any, padding: Any, fill: float) -> list[jax.Array]:
    """For each place in a sliding window, the values that pass through it. Each argument has an entry for each axis."""
    images = jax.lax.pad(images, jnp.asarray(fill, images.dtype), [(low, high, 0) for low, high in padding])
    span = np.subtract(images.shape, window) + 1
    return [jax.lax.slice(images, place, (span + place).tolist(), strides) for place in np.ndindex(window)]
