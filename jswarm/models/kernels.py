"""Forms of a few operations that XLA compiles better for a CPU."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jswarm.core.jaxprs import bind

# 2**f is p(f) / p(-f) on [-1/2, 1/2]. These are the coefficients of p, highest power first: for float32 a minimax fit
# with a relative error of 4e-7, and for float64 the Pade approximant of order 6.
_PADE = [
    math.comb(6, power) * math.factorial(12 - power) / math.factorial(6) * math.log(2) ** (power - 6)
    for power in range(6, -1, -1)
]
EXP2_FITS = {jnp.dtype("float32"): (1.0, 8.677838861738289, 25.039106748638275), jnp.dtype("float64"): tuple(_PADE)}


def fast_sigmoid(x: jax.Array) -> jax.Array:
    """The sigmoid, to within a few roundings, with one division and none of the special cases of XLA's `exp`."""
    fit, info = EXP2_FITS[x.dtype], jnp.finfo(x.dtype)
    # Two selects compile to a minimum and a maximum, and `clip` to twice as much.
    limit = (info.maxexp - 2) * math.log(2)
    x = jnp.where(x > limit, limit, x)
    power = jnp.where(x < -limit, -limit, x) * -math.log2(math.e)
    # Adding this rounds to a whole number, and leaves it with the exponent's bias in the low bits.
    rounder = 1.5 * 2**info.nmant + info.maxexp - 1
    shifted = power + rounder
    fraction = power + (rounder - shifted)
    exponent = jax.lax.bitcast_convert_type(shifted, f"int{info.bits}") << info.nmant
    even, odd = _horner(fit[::2], fraction * fraction), _horner(fit[1::2], fraction * fraction) * fraction
    return (even - odd) / (even - odd + (even + odd) * jax.lax.bitcast_convert_type(exponent, x.dtype))


def _horner(coefficients: tuple[Any, ...], x: jax.Array) -> Any:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients)


def small_product(weights: jax.Array, columns: jax.Array, precision: Any) -> jax.Array:
    """`weights @ columns`. A small one is written out, as a library call would cost more than its arithmetic."""
    # Written out, it reads all the columns again for each row of weights, so they should fit the nearest cache.
    small = len(columns) <= 16 and (columns.nbytes <= 24_000 or weights.size <= 64)
    # The library sums 16-bit numbers in 32 bits.
    if not small or columns.dtype.itemsize < 4:
        return jnp.matmul(weights, columns, precision=precision)
    total = weights[:, :1] * columns[:1]
    for index in range(1, len(columns)):
        total += weights[:, index : index + 1] * columns[index : index + 1]
    return total


def is_plain_convolution(equation: Any) -> bool:
    """Whether it is two-dimensional, in Flax's order of axes and one wide type, with a small kernel and no groups."""
    params, (images, kernel) = equation.params, (variable.aval for variable in equation.invars)
    result = equation.outvars[0].aval
    ones = {
        *params["lhs_dilation"],
        *params["rhs_dilation"],
        params["batch_group_count"],
        params["feature_group_count"],
    }
    usual = tuple(params["dimension_numbers"]) == ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
    small = math.prod(kernel.shape[:3]) <= 128 and result.size > 0
    return usual and small and ones == {1} and images.dtype == result.dtype and result.dtype.itemsize >= 4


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
    if _is_plain_on_grey(equation, images, kernel):
        result = _convolve_grey(images[..., 0], kernel, equation.params["padding"])
    else:
        numbers = jax.lax.ConvDimensionNumbers(rows, filters, rows)
        (result,) = bind(equation, images, kernel, dimension_numbers=numbers)
    return jnp.moveaxis(result, range(images.ndim), (out_batch, *out_space, out_channel))


def _is_plain_on_grey(equation: Any, images: jax.Array, kernel: jax.Array) -> bool:
    params = equation.params
    steps = {*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"], params["batch_group_count"]}
    dtypes = {images.dtype, equation.outvars[0].aval.dtype}
    small = images.ndim == 4 and kernel.shape[0] * kernel.shape[1] <= 49 and equation.outvars[0].aval.size > 0
    return small and images.shape[-1] == 1 and steps == {1} and dtypes == {jnp.dtype("float32")}


def _convolve_grey(images: jax.Array, kernel: jax.Array, padding: Any) -> jax.Array:
    """One channel leaves XLA's convolution nothing to vectorise; shifted copies times the kernel take half as long."""
    shifted = jnp.stack(_shifted_copies(images, (1, *kernel.shape[:2]), (1, 1, 1), ((0, 0), *padding), 0))
    products = jnp.einsum("kn,km->nm", shifted.reshape(len(shifted), -1), kernel.reshape(len(shifted), -1))
    return products.reshape(*shifted.shape[1:], -1)


def pooled(equation: Any, images: jax.Array, **changes: Any) -> jax.Array:
    """The sum or maximum of each window. Over small ones, shifted copies are several times as quick as XLA's own."""
    params = equation.params | changes
    window, plain = params["window_dimensions"], {*params["base_dilation"], *params["window_dilation"]} == {1}
    if not plain or math.prod(window) > 9 or images.dtype not in EXP2_FITS or not equation.outvars[0].aval.size:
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
