"""Forms of a few operations that XLA compiles better for a CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jswarm.core.jaxprs import bind

# A minimax fit of 2**f - 1 on [0, 1], highest power first, with a relative error under 1e-7.
_EXP2 = (0.0018671304466621047, 0.009017029521066741, 0.055799913680504076, 0.2401644499951795, 0.6931513118180237)
# Adding this leaves a small whole number, plus the exponent's bias, in the low bits of a float32.
_TO_EXPONENT = 1.5 * 2**23 + 127


def fast_sigmoid(x: jax.Array) -> jax.Array:
    """The float32 sigmoid, to within rounding, without the special cases that XLA's `exp` pays for."""
    power = x * -math.log2(math.e)
    power = jnp.where(power > 126, 126, jnp.where(power < -126, -126, power))
    whole = jnp.floor(power)
    fraction = power - whole
    series = jnp.full_like(x, _EXP2[0])
    for coefficient in (*_EXP2[1:], 1.0):
        series = series * fraction + coefficient
    exponent = jax.lax.bitcast_convert_type(whole + _TO_EXPONENT, jnp.int32) << 23
    return 1 / (1 + series * jax.lax.bitcast_convert_type(exponent, jnp.float32))


def small_product(weights: jax.Array, columns: jax.Array, precision: Any) -> jax.Array:
    """`weights @ columns`. A tiny one is written out, so that it fuses with the activation that follows."""
    if len(columns) > 8 or columns.size > 1024:
        return jnp.matmul(weights, columns, precision=precision)
    total = weights[:, :1] * columns[:1]
    for index in range(1, len(columns)):
        total += weights[:, index : index + 1] * columns[index : index + 1]
    return total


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
    images = jax.lax.pad(images, jnp.float32(0), [(0, 0, 0), *((low, high, 0) for low, high in padding)])
    tall, wide = kernel.shape[:2]
    height, width = images.shape[1] - tall + 1, images.shape[2] - wide + 1
    shifted = jnp.stack([images[:, i : i + height, j : j + width] for i in range(tall) for j in range(wide)])
    products = jnp.einsum("kn,km->nm", shifted.reshape(tall * wide, -1), kernel.reshape(tall * wide, -1))
    return products.reshape(len(images), height, width, -1)
