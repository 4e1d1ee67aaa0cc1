"""The default relay, on problems whose answers are known. Losses that differ only in an array share a compilation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import nnls

import jswarm
from jswarm import axis_search, choice, cma, descent, integer, real, relay
from jswarm.swarm.stages.multipliers import multiplier_change

KEY = jax.random.key(0)
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0].astype(np.float32)
OPTIMUM = np.float32([1.5, -2, 0.5, 3, -1])


def valley(z):
    return jnp.sum(np.logspace(0, 6, 5) * jnp.matmul(ROTATION, z, precision="highest") ** 2)


def ripples(z):
    return jnp.sum(z**2 + 10 * (1 - jnp.cos(2 * jnp.pi * z)))


LOSSES = {
    "valley": valley,
    "no gradient": lambda z: valley(jax.lax.stop_gradient(z)),
    "wrong gradient": lambda z: 2 * jax.lax.stop_gradient(valley(z)) - valley(z),
    "ripples": ripples,
    "staircase": lambda z: jnp.sum(jnp.round(10 * jnp.matmul(ROTATION, z, precision="highest")) ** 2),
    "solved": lambda z: jnp.sum((z + OPTIMUM) ** 2),
}


@pytest.fixture(scope="module")
def results():
    def run(number):
        def loss(x):
            return jax.lax.switch(number, list(LOSSES.values()), x - OPTIMUM)

        return jswarm.minimize(loss, jnp.zeros(5), KEY, bounds=(-5, 5), evaluations=3001, keep_positions=True)

    together = jax.device_get(jax.vmap(run)(jnp.arange(len(LOSSES))))
    return {name: jax.tree.map(lambda leaf, lane=lane: leaf[lane], together) for lane, name in enumerate(LOSSES)}


def spent_to_reach(result, loss):
    assert result.loss <= loss
    return result.history["evaluations"][np.argmax(result.history["loss"] <= loss)]


def test_true_gradients_are_used_and_counted_and_a_wrong_one_costs_little(results):
    true, none, wrong = (results[name] for name in ("valley", "no gradient", "wrong gradient"))
    assert spent_to_reach(true, 1e-4) <= 80 < spent_to_reach(none, 1e-4) <= 600
    assert spent_to_reach(wrong, 1e-4) <= 600
    assert true.history["gradients"][0] > 20
    assert none.history["gradients"][0] == 1
    assert wrong.gradients <= 3001 / 4


def test_the_result_names_the_stage_that_found_it(results):
    assert results["ripples"].loss < 1e-4
    assert results["ripples"].stages.index("axes") in results["ripples"].history["found_by"]
    assert (results["staircase"].loss, results["staircase"].stage) == (0, "cma")
    assert (results["solved"].loss, results["solved"].stage) == (0, "start")


def test_a_step_is_forty_evaluations_and_the_last_takes_what_is_left(results):
    for result in results.values():
        assert result.history["evaluations"].tolist() == [*range(40, 3001, 40), 3001]
        assert result.history["positions"][0, 0].tolist() == [0] * 5
        assert np.abs(result.history["positions"]).max() <= 5


def test_rosenbrock_in_a_thousand_dimensions():
    def rosenbrock(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    result = jswarm.minimize(rosenbrock, jnp.zeros(1000), KEY, target=1e-4)
    assert (result.loss <= 1e-4, result.stage) == (True, "descent")


@pytest.mark.parametrize("unit", np.float32([1, 1e-7]))
def test_two_rows_are_projected_on_the_simplex(unit):
    rows, unit = np.float32([[0.5, 0.4, 0.3, -0.2], [0.1, 0.2, 0.3, 0.1]]), jnp.asarray(unit)
    result = jswarm.minimize(
        lambda w: jnp.sum((w / unit - rows) ** 2),
        jnp.zeros((2, 4)),
        KEY,
        optimizer=descent(bounds=(0, unit)),
        equalities=lambda w: w.sum(axis=1) - unit,
        evaluations=100,
    )
    # Each row moves by one amount in all the entries that stay above 0.
    expected = np.maximum(rows + np.float32([[-0.2 / 3], [0.3 / 4]]), 0)
    assert result.violation == 0
    np.testing.assert_allclose(result.params / unit, expected, atol=1e-4)


def test_a_descent_keeps_two_workers_busy_with_float64_losses():
    optimizer, sizes = descent(trials=2, bounds=(-5, 5)), []
    state = jax.jit(optimizer.init)(KEY, jnp.zeros(5))
    while state.evaluations < 500:
        points = np.asarray(optimizer.ask(state), float)
        sizes.append(len(points))
        state, _ = optimizer.tell(
            KEY, state, 1e6 + (np.logspace(0, 3, 5) * ((points - OPTIMUM) @ ROTATION) ** 2).sum(1)
        )
    np.testing.assert_allclose(state.params, OPTIMUM, atol=1e-3)
    assert sizes[:3] == [1, 6, 2]


def test_integers_that_a_constraint_ties_to_the_reals():
    def limits(point):
        return [
            0.0193 * point["radius"] - point["shell"] / 16,
            0.00954 * point["radius"] - point["head"] / 16,
            1 - volume(point) / 1_296_000,
        ]

    def volume(point):
        return jnp.pi * point["radius"] ** 2 * (point["length"] + 4 / 3 * point["radius"])

    def cost(point):
        shell, head, radius, length = point["shell"] / 16, point["head"] / 16, point["radius"], point["length"]
        return (
            0.6224 * shell * radius * length + 1.7781 * head * radius**2 + shell**2 * (3.1661 * length + 19.84 * radius)
        )

    vessel = {"shell": integer(1, 99), "head": integer(1, 99), "radius": real(10, 200), "length": real(10, 200)}
    run = jax.vmap(lambda key: jswarm.minimize(cost, vessel, key, constraints=limits, evaluations=2000))
    results = run(jax.random.split(KEY, 9))
    assert (results.violation == 0).all()
    # The published optimum of the pressure vessel.
    assert np.median(results.loss) == pytest.approx(6059.714, abs=0.1)


def test_the_default_traces_in_a_hundred_thousand_dimensions():
    result = jax.eval_shape(lambda start: jswarm.minimize(jnp.linalg.norm, start, KEY), jnp.ones(100_000))
    assert result.params.shape == (100_000,)


def test_the_multipliers_are_those_of_non_negative_least_squares():
    solve = jax.jit(multiplier_change)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        matrix, wanted, start = rng.normal(size=(9, 6)), rng.normal(size=9), np.maximum(rng.normal(size=6), 0)
        change = solve(matrix.T @ matrix, matrix.T @ (wanted - matrix @ start), start)
        np.testing.assert_allclose(start + change, nnls(matrix, wanted)[0], atol=2e-3)


SPACE = {
    "rate": real(1e-6, 0.1, log=True),
    "gains": real(-1, 1, shape=2),
    "layers": integer(1, 8),
    "width": choice([16, 32, 64]),
    "kind": choice([jnp.tanh, "abs", None]),
    "still": real(0, 1, start=0.25),
}


def tuning(point):
    kind = {jnp.tanh: 2.0, "abs": 0.0, None: 1.0}[point["kind"]]
    reals = jnp.log10(point["rate"] / 3e-5) ** 2 + jnp.sum((point["gains"] - 2) ** 2)
    return kind + reals + abs(point["layers"] - 8) + abs(point["width"] - 32) + point["still"]


def test_variables_reach_the_loss_and_the_result_as_stated():
    result = jswarm.minimize(tuning, SPACE, KEY, optimizer=jswarm.pso(), steps=100, frozen=lambda path: path == "still")
    best = result.params
    assert (best["layers"], best["width"], best["kind"], best["still"]) == (8, 32, "abs", 0.25)
    np.testing.assert_allclose([best["rate"], *best["gains"]], [3e-5, 1, 1], rtol=0.01)

    optimizer = jswarm.pso(2000)
    points = optimizer.ask(jax.jit(optimizer.init)(KEY, SPACE))
    assert set(points["kind"]) == {jnp.tanh, "abs", None}
    decades = np.histogram(np.log10(points["rate"]), bins=5, range=(-6, -1))[0]
    np.testing.assert_allclose(decades, 400, rtol=0.15)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: real(1, 0), "low <= high"),
        (lambda: real(0, 1, log=True), "above 0"),
        (lambda: real(0, 1, start=2), "outside the range"),
        (lambda: integer(0.5, 3), "whole numbers"),
        (lambda: choice("abc"), "takes a list"),
        (lambda: jswarm.pso(bounds=(0, 1)).init(KEY, real(0, 2)), "no effect"),
        (lambda: relay(jswarm.pso(bounds=(0, 1)), descent(bounds=(0, 2))), "share their bounds"),
        (lambda: relay(cma(), axis_search(), shares=[1]), "each of 2 stages"),
        (lambda: relay(cma(), restart_after=5), "give them to that stage"),
        (lambda: cma().init(KEY, 0.0, noisy=True), "a swarm alone"),
        (lambda: descent().init(KEY, 0), "needs a real variable"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
