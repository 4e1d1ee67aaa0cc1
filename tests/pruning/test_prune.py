"""`prune` as a user calls it: amounts, streams, awkward numbers and mistakes."""

import copy
import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jswarm
from jswarm.pruning import batches
from jswarm.pruning.criteria import CRITERIA
from jswarm.pruning.moments import Moments
from tests.pruning.zoo import Model, assert_close, filled, outputs, relative_error, rows

X = rows(240, 5)
MODEL = jswarm.MLP(hidden=(16, 12), outputs=3, activation="relu")
VARIABLES = filled(MODEL, X)


def prune(x=X, variables=VARIABLES, **options):
    return jswarm.prune(MODEL, variables, x, **options)


@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        ({"keep": 0.5}, (8, 6)),
        ({"keep": 1e-9}, (1, 1)),
        ({"keep": 0.6, "round_to": 8}, (8, 8)),
        ({"keep": 1.0, "round_to": 5}, (16, 12)),
        ({"keep": 0.5, "skip": "Dense_0"}, (16, 6)),
        ({"keep": 0.5, "skip": ["Dense_*"]}, (16, 12)),
        ({"widths": {"Dense_1": 6}}, (16, 6)),
        ({"widths": (8, 6)}, (8, 6)),
        ({"widths": 8}, (8, 8)),
    ],
)
def test_amounts(options, hidden):
    before = copy.deepcopy(VARIABLES)
    assert prune(**options).model.hidden == hidden
    assert jax.tree.all(jax.tree.map(np.array_equal, before, VARIABLES))


def test_a_budget_is_met_and_nearly_used():
    assert 135 < prune(parameters=150).report.parameters.after <= 150
    report = prune(multiply_adds=0.5).report
    assert 0.45 < report.multiply_adds.after / report.multiply_adds.before <= 0.5
    assert all(width % 4 == 0 for width in prune(parameters=150, round_to=4).model.hidden)


def test_a_budget_is_taken_from_the_layer_that_can_spare_it():
    variables = copy.deepcopy(VARIABLES)
    for leaf in variables["params"]["Dense_1"].values():
        leaf[..., 6:] = leaf[..., :6]
    small = prune(variables=variables, parameters=6 * 16 + 17 * 6 + 7 * 3)
    assert small.model.hidden == (16, 6)
    assert small.report.error < 1e-3


def test_a_tolerance_is_met_and_nearly_used():
    pruner, fresh = jswarm.Pruner(MODEL, VARIABLES, X), rows(1000, 5, seed=1)
    small, expected = pruner.prune(tolerance=0.2), outputs(MODEL, VARIABLES, fresh)
    assert 0.12 < small.report.error <= 0.2
    assert relative_error(outputs(small.model, small.variables, fresh), expected) < 0.2
    assert pruner.prune(keep=0.5).report.kept == prune(keep=0.5).report.kept
    assert pruner.prune(tolerance=0).report.error < 1e-6


def test_the_report_prints_what_was_cut():
    report = prune(keep=0.5).report
    assert (report.parameters, report.multiply_adds, report.bytes) == ((339, 123), (308, 106), (1356, 492))
    first = ", ".join(map(str, report.kept["Dense_0"]))
    assert str(report).splitlines()[1].split(None, 3) == ["Dense_0", "16", "8", first]
    assert "whole: its units are the model's outputs" in str(report)


def test_streams_give_the_result_of_the_array():
    expected = prune(keep=0.5)
    parts = np.split(X, [1, 8, 8, 100])

    def overwriting():
        buffer = np.empty_like(X[:10])
        for part in np.split(X, 24):
            buffer[:] = part
            yield buffer

    for stream in (parts, iter(parts), lambda: iter(parts), overwriting, overwriting(), X.tolist()):
        small = prune(stream, keep=0.5)
        assert (small.report.kept, small.report.rows) == (expected.report.kept, len(X))
        assert_close(outputs(small.model, small.variables, X), outputs(expected.model, expected.variables, X), 1e-3)


def test_a_long_stream_is_sampled_evenly_in_bounded_memory():
    tracemalloc.start()
    (sample,) = batches.sample((rows(100, 50, seed=number) + number for number in range(1000)), 2**17)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 2**20  # of 20 MB
    assert len(sample) == 2**17 // 50
    assert 450 < sample.mean() < 550
    assert 40 < prune(keep=0.5, memory=10_000).report.rows < 100


def test_merged_moments_equal_those_of_all_rows():
    inputs, drift = jnp.asarray(X + 1000 * np.arange(5, dtype=np.float32)), rows(240, 2, seed=1) + X[:, :2]
    drift[:40] += 3
    merged = jax.jit(lambda: Moments.of(inputs[:40], drift[:40]).merged(Moments.of(inputs[40:], drift[40:])))()
    expected = np.cov(np.float64(inputs).T, drift.T, bias=True)
    np.testing.assert_allclose(merged.covariance, expected[:5, :5], atol=1e-4)
    np.testing.assert_allclose(merged.drift_covariance, expected[:5, 5:], atol=1e-3)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_dead_units_give_finite_weights(criterion):
    dead = copy.deepcopy(VARIABLES)
    dead["params"]["Dense_0"]["bias"][:] = -100
    small = prune(variables=dead, keep=0.5, criterion=criterion)
    assert small.model.hidden == (8, 6)
    assert max(abs(np.asarray(leaf)).max() for leaf in jax.tree.leaves(small.variables)) <= 100
    assert small.report.error < 1e-3


def test_fewer_rows_than_units_still_beat_no_compensation():
    def error(**options):
        small = prune(X[:20], keep=0.75, **options)
        return np.std(outputs(small.model, small.variables, X) - outputs(MODEL, VARIABLES, X))

    assert error() < error(compensate=False)


def test_a_large_mean_does_not_hide_a_small_variance():
    variables = copy.deepcopy(VARIABLES)
    first, second = variables["params"]["Dense_0"], variables["params"]["Dense_1"]
    first["bias"] += 2000  # every unit is now linear, so five of them span the rest
    second["bias"] -= 2000 * second["kernel"].sum(0)
    assert prune(variables=variables, widths={"Dense_0": 6}).report.error < 5e-3


def test_bfloat16_stays_bfloat16_and_about_as_accurate():
    def build(x, train):
        return nn.Dense(3, dtype=jnp.bfloat16)(nn.tanh(nn.Dense(16, dtype=jnp.bfloat16)(x)))

    model = Model(build)
    variables = filled(model, X)
    small = jswarm.prune(model, jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), variables), X, keep=0.75)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(small.variables)} == {"bfloat16"}
    assert small.report.error < jswarm.prune(model, variables, X, keep=0.75).report.error + 0.01 < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "got none"),
        ({"keep": 0.5, "widths": 3}, "got keep and widths"),
        ({"keep": 50}, "at most 1"),
        ({"keep": float("nan")}, "at most 1"),
        ({"keep": "half"}, "must be a number"),
        ({"tolerance": -1}, "zero or more"),
        ({"parameters": 5}, "cannot go under 14"),
        ({"widths": (1, 2, 3)}, "Dense_0, Dense_1"),
        ({"widths": (17, 2)}, "has 16 units"),
        ({"widths": (0, 2)}, "at least 1"),
        ({"widths": {"Dense_2": 2}}, "model's outputs"),
        ({"widths": {"Dense_0": 2}, "skip": "Dense_0"}, "skip leaves"),
        ({"keep": 0.5, "skip": "dense"}, "no layer is named 'dense'"),
        ({"keep": 0.5, "criterion": "l1"}, "unknown criterion"),
        ({"keep": 0.5, "low_rank": True}, "needs a budget"),
        ({"keep": 0.5, "x": X[:1]}, "1 distinct rows"),
        ({"keep": 0.5, "x": np.tile(X[:10], (30, 1))}, "10 distinct rows"),
        ({"keep": 0.5, "x": X[:0]}, "no rows"),
        ({"keep": 0.5, "x": X * np.nan}, "NaN"),
        ({"keep": 0.5, "x": X[:, :4]}, "does not run on x"),
        ({"keep": 0.5, "x": (X, np.zeros(len(X)))}, "without labels"),
        ({"keep": 0.5, "x": "data.csv"}, "array of example inputs"),
        ({"keep": 0.5, "variables": VARIABLES["params"]}, "all the model's collections"),
        ({"keep": 0.5, "variables": jax.tree.map(lambda leaf: leaf * np.nan, VARIABLES)}, "NaN"),
    ],
)
def test_a_mistake_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        prune(**options)


def test_tracing_is_refused_with_the_alternative():
    with pytest.raises(ValueError, match="under jit use"):
        jax.jit(lambda x: prune(x, keep=0.5).variables)(X)
