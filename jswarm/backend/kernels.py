"""The sigmoid and small products, in forms that XLA compiles better for a CPU."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

# Narrower numbers are left to XLA, which sums them in 32 bits.
WIDE_FLOATS = (jnp.dtype("float32"), jnp.dtype("float64"))
# 2**f is p(f) / p(-f) on [-1/2, 1/2]. These are the coefficients of p, highest power first: for float32 a minimax fit
# with a relative error of 4e-7, and for float64 the Pade approximant of order 6.
_PADE = [
    math.comb(6, power) * math.factorial(12 - power) / math.factorial(6) * math.log(2) ** (power - 6)
    for power in range(6, -1, -1)
]
_EXP2_FITS = {jnp.dtype("float32"): (1.0, 8.677838861738289, 25.039106748638275), jnp.dtype("float64"): tuple(_PADE)}


def fast_sigmoid(x: jax.Array) -> jax.Array:
    """The sigmoid, to within a few roundings, with one division and none of the special cases of XLA's `exp`."""
    fit, info = _EXP2_FITS[x.dtype], jnp.finfo(x.dtype)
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
    if not small or columns.dtype not in WIDE_FLOATS:
        return jnp.matmul(weights, columns, precision=precision)
    total = weights[:, :1] * columns[:1]
    for index in range(1, len(columns)):
        total += weights[:, index : index + 1] * columns[index : index + 1]
    return total
