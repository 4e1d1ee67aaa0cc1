"""Factored layers, checked by kernels of planted rank and by counts made by hand."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jswarm
from jswarm.pruning.flow import Flow
from jswarm.pruning.narrowed import Narrowed
from jswarm.pruning.products import find_products
from tests.pruning.zoo import Model, assert_close, filled, outputs, rows


@pytest.mark.parametrize(("stride", "columns"), [(1, 7), (2, 4)])
def test_a_convolution_of_low_rank_becomes_two_with_no_change_in_output(stride, columns):
    model, x = Model(lambda x, train: nn.Conv(8, (3, 2), (2, stride), kernel_dilation=(1, 2))(x)), rows(30, 6, 7, 5)
    variables = filled(model, x)
    variables["params"]["Conv_0"]["kernel"] = np.einsum("hir,wro->hwio", rows(3, 5, 2), rows(2, 2, 8, seed=1))
    small = jswarm.prune(model, variables, x, tolerance=1e-2, low_rank=True)
    assert jax.tree.map(jnp.shape, small.variables["params"]["Conv_0"]["kernel"]) == {
        "first": (3, 1, 5, 2),
        "second": (1, 2, 2, 8),
    }
    assert small.report.multiply_adds.after == 3 * 7 * 3 * 5 * 2 + 3 * columns * 2 * 2 * 8
    assert small.report.parameters.after == 30 + 32 + 8
    fresh = rows(2, 9, 6, 5, seed=2)
    assert_close(outputs(small.model, small.variables, fresh), outputs(model, variables, fresh), 2e-3)


def test_unfolded_gradients_are_those_of_the_columns_that_the_second_half_adds_up():
    model, x = Model(lambda x, train: nn.Conv(2, (1, 3), (1, 2), "VALID")(x)), rows(1, 2, 7, 4)
    (product,) = find_products(Flow(model.apply, filled(model, x), x).steps).values()
    gradient, expected = rows(1, 2, 3, 2), np.zeros((2, 7, 3, 2))
    for column, tap in np.ndindex(3, 3):
        expected[:, 2 * column + tap, tap] = gradient[0, :, column]
    np.testing.assert_array_equal(jax.jit(product.geometry.unfolded_rows)(gradient, None)[0], expected.reshape(14, 6))


def test_widths_and_ranks_share_a_budget_under_a_scan():
    def model(params, x):
        def block(x, own):
            return jnp.tanh(own["mix"] @ (x + jnp.tanh(x @ own["up"]) @ own["down"]).T).T / jnp.linalg.norm(x, axis=1)[
                :, None
            ], None

        return jax.lax.scan(block, x, params)[0]

    x, params = rows(200, 10), {"mix": rows(2, 10, 2) @ rows(2, 2, 10, seed=1) / 6, "down": rows(2, 12, 10, seed=2) / 3}
    params["up"] = np.tile(rows(2, 10, 4, seed=3), 3) / 3
    small = jswarm.prune(model, params, x, parameters=2 * (2 * 20 + 4 * 20), low_rank=True)
    assert jax.tree.map(jnp.shape, small.variables) == {
        "mix": {"first": (2, 10, 2), "second": (2, 2, 10)},
        "up": (2, 10, 4),
        "down": (2, 4, 10),
    }
    assert small.report.ranks == {"mix[0]": 2, "mix[1]": 2}
    again = Narrowed.described(small.model.model, json.loads(json.dumps(small.model.describe())))
    assert again == small.model
    assert jax.tree.map(jnp.shape, jax.eval_shape(again.corner, params)) == jax.tree.map(jnp.shape, small.variables)
    assert_close(jax.jit(again.apply)(small.variables, x), jax.jit(model)(params, x), 1e-2)
    slopes = jax.jit(jax.grad(lambda params: again.apply(params, x).sum()))(small.variables)
    assert all(abs(leaf).max() > 0 for leaf in jax.tree.leaves(slopes))
