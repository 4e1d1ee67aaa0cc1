"""A search does not depend on the units of its variables or of its loss, and keeps to its bounds as written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from evosax.algorithms import CMA_ES
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import Bounds
from scipy.stats import chisquare

import jswarm
from jswarm.artifacts.swarm_state import restored, stored
from jswarm.swarm.scores import Scores, split_losses

KEY, PSO = jax.random.key(0), jswarm.pso(10)
OPTIMIZERS = {
    "default": None,
    "default swarm": jswarm.default_swarm(mutations=jswarm.Mutations(), max_velocity="auto"),
    "cma-es": jswarm.from_evosax(CMA_ES, 12),
}
OPTIMUM = np.float32([0.3, 0.7, 0.4, 0.6, 0.2, 0.8])
OPEN = np.float32([1, 1, 1, 1, np.inf, np.inf])


def search(optimizer, units, closed=OPEN):
    """A bowl in these units, with walls at 0 and, where `closed` is 1, at one unit."""
    units = np.float32(units)
    inverse = 1 / units
    result = jswarm.minimize(
        lambda x: jnp.sum((x * inverse - OPTIMUM) ** 2),
        1.2 * OPTIMUM * units,
        KEY,
        optimizer=optimizer,
        bounds=(0, closed * units),
        steps=400,
    )
    return np.asarray(result.params) * inverse, np.asarray(result.history["loss"])


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@given(st.lists(st.integers(-70, 70), min_size=6, max_size=6))
def test_a_search_is_unchanged_by_rescaling_its_variables(optimizer, exponents):
    # Powers of two rescale without rounding, so not one bit may differ.
    np.testing.assert_equal(search(optimizer, 2.0 ** np.array(exponents)), search(optimizer, np.ones(6)))


@pytest.mark.parametrize("name", ["default", "default swarm", "cma-es"])
@pytest.mark.parametrize("closed", [np.ones(6, np.float32), np.full(6, np.inf, np.float32)], ids=["box", "open"])
def test_a_bowl_in_si_units_is_solved(name, closed):
    found, _ = search(OPTIMIZERS[name], [1e-9, 1e-6, 1e-3, 1, 1e5, 6e23], closed)
    np.testing.assert_allclose(found, OPTIMUM, atol=1e-4)


@pytest.mark.parametrize("told", [lambda bowl: 1e9 + bowl, lambda bowl: 1e-60 * bowl, lambda bowl: 1e60 * bowl])
def test_tell_keeps_the_digits_of_float64_losses(told):
    state = first = jax.jit(PSO.init)(KEY, jnp.zeros(2))
    for key in jax.random.split(KEY, 60):
        state, _ = PSO.tell(key, state, told(((np.asarray(PSO.ask(state), float) - 0.5) ** 2).sum(axis=1)))
    np.testing.assert_allclose(state.params, 0.5, atol=0.01)
    jax.tree.map(np.testing.assert_array_equal, restored(first, stored(state), 2), state)


def test_split_losses_sort_as_they_did():
    sizes = [1e-320, 1e-200, 9e-31, 1.1e-30, 1.0, 1 + 1e-13, 1e9, 1e9 + 1e-6, 3e38, 4e38, 1e39, 1e300]
    losses = np.array([*(-np.array(sizes[::-1])), 0, *sizes, np.nan])
    loss, remainder = split_losses(losses[::-1])
    scores = Scores(loss=loss, remainder=remainder)
    assert jax.jit(Scores.ranks)(scores).tolist() == list(range(len(losses)))[::-1]
    assert jax.jit(Scores.first)(scores) == len(losses) - 1


@pytest.mark.parametrize(
    ("bounds", "lower", "upper"),
    [
        ([(0, 5), (10, 20), (None, -1)], [0, 10, -np.inf], [5, 20, -1]),
        ([(-5, 5), (-5, 5)], [-5, -5], [5, 5]),
        (((0, None), (0, None)), [0, 0], [np.inf, np.inf]),
        (np.array([[0, 30], [10, 20]]), [0, 10], [30, 20]),
        (Bounds([0, 10], [5, 20]), [0, 10], [5, 20]),
        (([0, 5], [10, 20]), [0, 5], [10, 20]),
        (((0, 0), (1, 1)), [0, 0], [1, 1]),
    ],
)
def test_bounds_as_scipy_writes_them(bounds, lower, upper):
    for start in (np.zeros(len(lower)), [0.0] * len(lower)):
        low, high = jswarm.pso(bounds=bounds).checked(start).bounds
        np.testing.assert_array_equal(low, lower)
        np.testing.assert_array_equal(high, upper)


@pytest.mark.parametrize("bounds", [[(0, 5), (10, 20)], ((0, 5), (10, 20)), np.array([[0, 5], [10, 20]])])
def test_bounds_with_two_readings_are_refused(bounds):
    with pytest.raises(ValueError, match=r"for the second, \(\[0.0, 10.0\], \[5.0, 20.0\]\)"):
        jswarm.minimize(jnp.sum, jnp.zeros(2), KEY, bounds=bounds)


@pytest.mark.parametrize("x64", [False, True])
def test_a_result_lies_within_the_bounds_as_written(x64):
    with jax.enable_x64(x64):
        start = np.float32([0, 0])
        result = jswarm.minimize(lambda x: x[0] - x[1], start, KEY, optimizer=PSO, bounds=(-0.1, 0.1), steps=20)
    low, high = result.params.tolist()
    assert -0.1 <= low < -0.0999999
    assert 0.0999999 < high <= 0.1


def test_integers_are_drawn_evenly_and_near_the_start():
    def drawn(start, bounds):
        optimizer = jswarm.pso(3000, bounds=bounds)
        return np.asarray(jax.jit(lambda: optimizer.ask(optimizer.init(KEY, start)))())

    counts = np.bincount(drawn(1, (0, 2)))
    assert len(counts) == 3
    assert chisquare(counts).pvalue > 0.001
    with jax.enable_x64():
        assert set(drawn(3, (0, None))) == set(range(7))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_velocity": -1}, "max_velocity"),
        ({"max_velocity": 0}, "nothing can move"),
        ({"max_velocity": (-1, 1)}, "max_velocity"),
        ({"max_velocity": "none"}, "max_velocity"),
        ({"walls": "refelct"}, "unknown walls"),
        ({"learn_basis": "no"}, "learn_basis"),
        ({"inertia": np.nan}, "inertia"),
        ({"social": None}, "social"),
        ({"restart_after": 0}, "restart_after"),
        ({"spread": -1}, "spread"),
        ({"spread": (1, -1)}, "spread"),
        ({"spread": (20, 30), "bounds": (0, 10)}, "meet the bounds"),
        ({"mutations": True}, "mutations"),
        ({"neighbourhood": np.full((10, 2), 10)}, "indices of the 10"),
        ({"particles": 10**10}, "at most 1e"),
        ({"particles": 1e10}, "at most 1e"),
        ({"particles": 10**7}, "would not fit"),
    ],
)
def test_every_setting_is_honoured_or_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        jswarm.minimize(jnp.sum, np.zeros(300), KEY, optimizer=PSO.replace(**settings))
