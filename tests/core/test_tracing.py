import jax
import jax.numpy as jnp
import numpy as np
import optax

from jswarm.core.tracing import Keyed, Traced

X = jnp.ones(2)


def program(function):
    return jax.tree.structure(Traced.of(function, X))


def test_functions_are_equal_when_their_programs_are():
    def scaled(weights):
        return lambda x: jax.nn.relu(x * weights)

    assert program(scaled(np.ones(2))) == program(scaled(np.zeros(2)))
    assert Traced.of(scaled(np.array([2.0, -2.0])), X)(X).tolist() == [2, 0]
    assert program(lambda x: x + 1) != program(lambda x: x + 1.000001)
    assert program(lambda x: x - x[::-1]) != program(lambda x: x[::-1] - x)


def test_callbacks_and_arrays_inside_an_inner_jit_are_told_apart():
    def calling(function):
        return lambda x: jax.pure_callback(function, x, x)

    def inner(weights):
        return jax.jit(lambda x: x * weights)

    assert program(calling(np.sin)) == program(calling(np.sin)) != program(calling(np.cos))
    call = jax.jit(lambda traced: traced(X))
    assert [call(Traced.of(inner(np.full(2, value)), X))[0] for value in (2.0, 3.0)] == [2, 3]


def test_optax_transformations_are_compared_by_effect():
    def keyed(transformation):
        return Keyed.by_effect(transformation, lambda x: transformation.update(x, transformation.init(x)), X)

    assert keyed(optax.adam(0.1)) == keyed(optax.adam(0.1)) != keyed(optax.adam(0.2))


def test_only_a_callback_counts_as_calling_back():
    assert Traced.of(jax.jit(lambda x: jax.pure_callback(np.sin, x, x)), X).calls_back
    assert not Traced.of(lambda x: jnp.cumsum(x) + jax.random.normal(jax.random.key(0)), X).calls_back
