"""Test functions that can be traced. Each has its minimum, 0, at the origin until `shifted` moves it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

type Benchmark = Callable[[jax.Array], jax.Array]


def sphere(x: jax.Array) -> jax.Array:
    return jnp.sum(x**2)


def ellipsoid(x: jax.Array) -> jax.Array:
    """A valley a million times steeper in its last coordinate than in its first."""
    return jnp.sum(jnp.logspace(0, 6, len(x), dtype=x.dtype) * x**2)


def rosenbrock(x: jax.Array) -> jax.Array:
    x = x + 1
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def rastrigin(x: jax.Array) -> jax.Array:
    return jnp.sum(x**2 + 10 * (1 - jnp.cos(2 * jnp.pi * x)))


def ackley(x: jax.Array) -> jax.Array:
    return -20 * jnp.expm1(-0.2 * jnp.sqrt(jnp.mean(x**2))) + jnp.e - jnp.exp(jnp.mean(jnp.cos(2 * jnp.pi * x)))


def griewank(x: jax.Array) -> jax.Array:
    return jnp.sum(x**2) / 4000 + 1 - jnp.prod(jnp.cos(x / jnp.sqrt(jnp.arange(1, len(x) + 1, dtype=x.dtype))))


FUNCTIONS: dict[str, Benchmark] = {
    function.__name__: function for function in (sphere, ellipsoid, rosenbrock, rastrigin, ackley, griewank)
}


def shifted(
    function: str | Benchmark, key: jax.Array, dimensions: int, *, within: float = 4.0, rotate: bool = False
) -> Benchmark:
    """A test function with its minimum at a random point, so that no pull to the origin or along an axis flatters.

    Args:
        function: "sphere", "ellipsoid", "rosenbrock", "rastrigin", "ackley", "griewank", or your own.
        key: Chooses the shift and the rotation.
        dimensions: The length of its argument.
        within: Each coordinate of the minimum is within this of 0.
        rotate: Whether to rotate it at random too.

    >>> jswarm.shifted("sphere", key, 3)(jnp.zeros(3)).shape
    ()
    """
    if isinstance(function, str) and function not in FUNCTIONS:
        raise ValueError(f"unknown test function {function!r}; choose from {', '.join(FUNCTIONS)}")
    plain = FUNCTIONS[function] if isinstance(function, str) else function
    shift_key, rotation_key = jax.random.split(key)
    minimum = jax.random.uniform(shift_key, (dimensions,), minval=-within, maxval=within)
    if not rotate:
        return lambda x: plain(x - minimum)
    rotation = jax.random.orthogonal(rotation_key, dimensions)
    return lambda x: plain(jnp.matmul(rotation, x - minimum, precision="highest"))
