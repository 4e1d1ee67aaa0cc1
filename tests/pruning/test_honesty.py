"""The reported error is the one that new rows show, whatever the rows, the outputs and the arguments."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jswarm
from jswarm.models.network import Network
from jswarm.pruning.regression import _factor
from tests.pruning.zoo import Model, assert_close, filled, outputs, relative_error, rows

X, FRESH = rows(200, 20), rows(2000, 20, seed=1)
PARAMS = {"up": rows(20, 32, seed=2) / 4, "down": rows(32, 6, seed=3) / 4}


def plain(params, x):
    return jnp.maximum(x @ params["up"], 0) @ params["down"]


def in_numpy(params, x):
    return np.maximum(x @ np.asarray(params["up"]), 0) @ np.asarray(params["down"])


@settings(max_examples=12)
@given(st.sampled_from([3, 16, 200]), st.sampled_from([32, 512]), st.sampled_from([0.1, 0.9]), st.integers(0, 99))
@example(200, 512, 0.9, 0)
def test_weights_are_finite_and_the_error_is_that_of_new_rows(count, units, keep, seed):
    generator = np.random.default_rng(seed)
    scales = np.float32(10 ** generator.uniform(-4, 4, units))
    params = {"up": rows(20, units, seed=seed) * scales, "down": rows(units, 6, seed=seed) / scales[:, None]}
    params["up"][:, generator.random(units) < 0.2] = 0
    if count < 16:
        with pytest.raises(ValueError, match="distinct rows"):
            jswarm.prune(plain, params, X[:count], keep=keep)
        return
    small = jswarm.prune(plain, params, rows(count, 20, seed=100 + seed), keep=keep)
    assert all(np.isfinite(leaf).all() for leaf in small.variables.values())
    true = relative_error(in_numpy(small.variables, FRESH), in_numpy(params, FRESH))
    assert small.report.error == pytest.approx(true, rel=0.2 if count > 16 else 0.6, abs=1e-3)


def test_the_largest_ridge_is_factored_too():
    assert np.isfinite(_factor(np.eye(3), np.array([True, True, False]), 10.0)).all()
    np.testing.assert_allclose(_factor(np.eye(2), np.array([True, False]), 1e3).diagonal() ** 2, [1001, 2])


@pytest.mark.parametrize("mask", [-1e9, -1e4, -np.inf])
def test_masked_logits_do_not_hide_the_error(mask):
    def model(params, x):
        return plain(params, x) + jnp.where(x[:, :6] > 0.5, mask, 0)

    small, shown = jswarm.prune(model, PARAMS, X, tolerance=0.3), FRESH[:, :6] <= 0.5
    expected = in_numpy(PARAMS, FRESH)
    error = np.std((in_numpy(small.variables, FRESH) - expected)[shown]) / np.std((expected - expected.mean(0))[shown])
    assert 0.1 < error < 0.33


@pytest.mark.parametrize("joined", [False, True])
def test_each_output_is_within_the_tolerance(joined):
    def model(params, x):
        both = plain(params, x) * np.float32([1000] * 3 + [1] * 3)
        return both if joined else {"box": both[:, :3], "class": both[:, 3:]}

    params = {"up": PARAMS["up"], "down": PARAMS["down"].copy()}
    params["down"][4:, :3] = 0  # the boxes need only four units
    small = jswarm.prune(model, params, X, tolerance=0.2)
    assert list(small.report.output_errors) == ([""] if joined else ["box", "class"])
    assert len(small.variables["down"]) < 32
    error = relative_error(in_numpy(small.variables, FRESH)[:, 3:], in_numpy(params, FRESH)[:, 3:])
    assert error < (0.3 if joined else 0.21)


def test_the_order_of_the_rows_and_their_copies_change_nothing():
    expected = jswarm.prune(plain, PARAMS, X, keep=0.5).report
    in_order = X[in_numpy(PARAMS, X)[:, 0].argsort()]
    for x in (in_order, np.split(in_order, 20), np.concatenate([X, X[:70]])):
        report = jswarm.prune(plain, PARAMS, x, keep=0.5).report
        assert (report.kept, report.error) == (expected.kept, pytest.approx(expected.error))


def test_padding_changes_nothing():
    def model(params, x):
        return jnp.sum(plain(params, x["tokens"]) * x["mask"][..., None], 1)

    tokens, lengths = rows(60, 9, 20), np.arange(60)[:, None] % 4 + 1
    short = {"tokens": tokens[:, :4] * (np.arange(4) < lengths)[..., None], "mask": np.arange(4) < lengths}
    long = {"tokens": np.where((np.arange(9) < lengths)[..., None], tokens, 50), "mask": np.arange(9) < lengths}
    first, second = (jswarm.prune(model, PARAMS, x, keep=0.5) for x in (short, long))
    assert first.report.kept == second.report.kept
    assert_close(first.variables["down"], second.variables["down"], 1e-3)


def test_batches_of_different_lengths_are_all_used():
    parts = [rows(20, length, 20, seed=length) for length in (3, 5)]
    small = jswarm.prune(plain, PARAMS, parts, keep=0.5)
    true = relative_error(in_numpy(small.variables, FRESH), in_numpy(PARAMS, FRESH))
    assert (small.report.rows, small.report.error) == (40, pytest.approx(true, rel=0.25))


def test_widths_count_channels_where_units_go_in_blocks():
    def build(x, train):
        value, gate = jnp.split(nn.Dense(20, name="fused")(nn.GroupNorm(8)(nn.Dense(64, name="normed")(x))), 2, -1)
        return nn.Dense(2)(value * nn.sigmoid(gate))

    pruner = jswarm.Pruner(Model(build), filled(Model(build), X), X)
    options = {"criterion": "magnitude", "compensate": False}
    for amount in ({"widths": {"normed": 32, "fused": 8}}, {"widths": (32, 8)}, {"keep": 0.5, "round_to": 8}):
        assert pruner.prune(**amount, **options).report.widths == {"normed": 32, "fused": 8}
    assert pruner.prune(widths=16, **options).report.widths == {"normed": 16, "fused": 16}
    with pytest.raises(ValueError, match="normed can keep 24 or 32"):
        pruner.prune(widths={"normed": 30})


def test_the_result_carries_its_keyword_arguments():
    class Scaled(nn.Module):
        @nn.compact
        def __call__(self, x, train=True, scale=1.0):
            return scale * nn.Dense(2)(nn.Dropout(0.5, deterministic=not train)(nn.Dense(32)(x)))

    variables, scale = filled(Scaled(), X), np.float32([[3, 5]])
    small = jswarm.prune(Scaled(), variables, X, widths=24, eval_kwargs={"scale": scale})
    for predict in (small.predict, lambda x: Network.of(small.model).predict(small.variables, x)):
        assert_close(jax.jit(predict)(X), scale * outputs(Scaled(), variables, X), 1e-2)
    assert_close(jax.jit(jswarm.prune(small, X, widths=22).predict)(X), jax.jit(small.predict)(X), 1e-2)


def test_changed_code_is_traced_again():
    activation = [jnp.tanh]

    def model(params, x):
        return activation[0](x @ params["up"]) @ params["down"]

    assert jswarm.prune(model, PARAMS, X, widths=24).report.error > 0.05
    activation[0] = jnp.negative
    assert jswarm.prune(model, PARAMS, X, widths=24).report.error < 0.01
