from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jswarm
from jswarm.swarm.functions import FUNCTIONS
from jswarm.swarm.scores import Scores

KEY, PSO = jax.random.key(0), jswarm.pso(10)


def bowl(x):
    return jnp.sum((x - 0.5) ** 2)


class Pair(NamedTuple):
    left: object
    right: object


def test_any_pytree_comes_back_and_every_kind_of_leaf_is_solved():
    start = {
        "a/b": Pair(jnp.zeros((2, 1), jnp.bfloat16), 0.0),
        "by number": {3: jnp.zeros(2, jnp.int32), 1: jnp.zeros(12, bool)},
        "still": np.float16(7),
    }
    bits = np.arange(12) % 3 == 0

    def loss(p):
        real = jnp.sum((p["a/b"].left.astype(float) - 3) ** 2) + (p["a/b"].right - 0.25) ** 2 + p["still"]
        return real + jnp.abs(p["by number"][3] - jnp.array([-9, 1])).sum() + (p["by number"][1] != bits).sum()

    result = jswarm.minimize(loss, start, KEY, bounds=(-3.5, 2.01), frozen=lambda path: path == "still", steps=300)
    assert jax.tree.map(jax.typeof, result.params) == jax.tree.map(
        lambda leaf: jax.typeof(leaf).update(weak_type=False), start
    )
    # The nearest bfloat16 to 2.01 is above it.
    assert result.params["a/b"].left.tolist() == [[2], [2]]
    assert result.params["by number"][3].tolist() == [-3, 1]
    assert result.params["by number"][1].tolist() == bits.tolist()
    assert result.params["still"] == 7
    assert result.loss == loss(result.params) == pytest.approx(15, abs=1e-3)


def test_bounds_by_leaf_and_constraints():
    result = jswarm.minimize(
        lambda p: p["x"].sum() + p["y"],
        {"x": jnp.full(2, 3.0), "y": 0.0},
        KEY,
        bounds=({"x": None, "y": -2}, 5),
        constraints=lambda p: jnp.sum(p["x"] ** 2) - 1,
        steps=300,
        target=-100.0,
    )
    assert result.violation == 0
    np.testing.assert_allclose([*result.params["x"], result.params["y"]], [-(0.5**0.5), -(0.5**0.5), -2], atol=0.01)


def test_each_seed_stops_by_itself_under_vmap():
    def run(key, inertia):
        return jswarm.minimize(bowl, jnp.zeros(2), key, optimizer=jswarm.smpso(10, inertia=inertia), target=1e-3)

    keys, inertias = jax.random.split(KEY, 3), jnp.array([0.3, 0.6, 0.9])
    together = jax.jit(jax.vmap(run))(keys, inertias)
    assert len(set(together.steps.tolist())) > 1
    for lane in range(3):
        alone = run(keys[lane], inertias[lane])
        assert (alone.steps, alone.evaluations) == (together.steps[lane], together.evaluations[lane])
        np.testing.assert_allclose(alone.history["loss"], together.history["loss"][lane], rtol=1e-2)
        assert alone.history["loss"][alone.steps - 2] > 1e-3 >= alone.loss


def test_patience_and_schedules():
    still = jswarm.pso(10, social=optax.piecewise_constant_schedule(1.0, {5: 0.0}), inertia=0.0, cognitive=0.0)
    result = jswarm.minimize(bowl, jnp.zeros(4), KEY, optimizer=still, patience=7, keep_positions=True)
    positions = result.history["positions"]
    assert (positions[4] != positions[5]).any()
    assert (positions[5] == positions[6]).all()
    assert result.steps == np.argmin(result.history["loss"]) + 1 + 7


def test_a_lucky_draw_does_not_win_for_ever():
    def loss(x, key):
        return bowl(x) + 10 * jax.random.normal(key)

    result = jswarm.minimize(loss, jnp.zeros(3), KEY, optimizer=PSO, steps=150, noisy=True)
    assert bowl(result.params) < 1e-3
    assert result.evaluations == 150 * 20


@pytest.mark.parametrize("settings", [{"chunk": 3}, {"chunk": 1}, {"devices": jax.devices()[:2]}], ids=str)
def test_chunks_and_devices_equal_scoring_at_once(settings):
    whole, parts = (
        jswarm.minimize(lambda x: jnp.abs(x - 0.3).max(), jnp.zeros(3), KEY, optimizer=optimizer, steps=10)
        for optimizer in (PSO, jswarm.pso(10, **settings))
    )
    np.testing.assert_allclose(parts.params, whole.params, rtol=1e-5)
    np.testing.assert_allclose(parts.history["mean_loss"], whole.history["mean_loss"], rtol=1e-5)


def test_a_checkpoint_resumes_exactly_and_refuses_another_run(tmp_path):
    def run(name, key=KEY, loss=bowl, **more):
        checkpoint = jswarm.Checkpoint(tmp_path / name, every=10)
        return jswarm.minimize(loss, jnp.zeros(3), key, optimizer=PSO, steps=40, checkpoint=checkpoint, **more)

    assert run("cut", callback=lambda taken, record: taken == 20).steps == 20
    seen = []
    resumed = run("cut", callback=lambda taken, record: seen.append(taken))
    assert seen == [30, 40]
    jax.tree.map(np.testing.assert_array_equal, resumed, run("whole"))
    jax.tree.map(
        np.testing.assert_array_equal, resumed, jswarm.minimize(bowl, jnp.zeros(3), KEY, optimizer=PSO, steps=40)
    )

    saved = (tmp_path / "cut").read_bytes()
    with pytest.raises(ValueError, match="its key differs"):
        run("cut", key=jax.random.key(1))
    with pytest.raises(ValueError, match="its loss differs"):
        run("cut", loss=jnp.sum)
    assert (tmp_path / "cut").read_bytes() == saved
    (tmp_path / "cut").write_bytes(saved[:-9])
    with pytest.raises(ValueError, match="damaged"):
        run("cut")


def test_the_default_swarm_solves_a_rotated_valley_wherever_the_origin_is():
    valley = jswarm.shifted("ellipsoid", KEY, 6, rotate=True)

    def run(offset, optimizer):
        centre = np.float32([offset] * 6)
        bounds = (centre - 5, centre + 5)
        return jswarm.minimize(lambda x: valley(x - centre), centre, KEY, optimizer=optimizer, bounds=bounds).loss

    assert max(run(0, jswarm.default_swarm()), run(100, jswarm.default_swarm())) < 1e-2
    assert run(0, jswarm.pso()) > 1


def test_a_users_variant():
    class Centroid(jswarm.Swarm):
        def guides(self, key, state):
            return state.bests, state.bests.mean(axis=0)

    assert jswarm.minimize(bowl, jnp.zeros(2), KEY, optimizer=Centroid(), steps=200).loss < 1e-4


def test_a_loss_that_reads_a_changed_global_is_not_stale():
    centre = {"at": 1.0}

    def loss(x):
        return jnp.sum((x - centre["at"]) ** 2)

    for centre["at"] in (1.0, -1.0):
        assert jswarm.minimize(loss, 0.0, KEY, optimizer=PSO, steps=99).params == pytest.approx(centre["at"], abs=0.01)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sphere", 5),
        ("ellipsoid", 4_000_001),
        ("rosenbrock", 101),
        ("rastrigin", 5),
        ("ackley", 20 - 20 * np.exp(-0.2 * 2.5**0.5)),
        ("griewank", 1.00125 - np.cos(1) * np.cos(2**0.5)),
    ],
)
def test_the_test_functions(name, value):
    assert FUNCTIONS[name](jnp.zeros(2)) == pytest.approx(0, abs=1e-6)
    assert FUNCTIONS[name](jnp.array([1.0, 2.0])) == pytest.approx(value, rel=1e-5)


@given(st.sampled_from([7, 130]), st.integers(0, 999))
def test_ranks_put_feasible_points_first(count, seed):
    loss, violation = np.random.default_rng(seed).integers(0, 3, (2, count)).astype(np.float32)
    order = sorted(range(count), key=lambda index: (violation[index], loss[index]))
    assert np.argsort(jax.jit(Scores.ranks)(Scores(loss=loss, violation=violation))).tolist() == order


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": lambda x: x}, r"one number, not an array of shape \(2,\)"),
        ({"loss": lambda x: (x[0], x)}, "one number, not a tuple"),
        ({"bounds": (1, 0)}, "lower <= upper"),
        ({"bounds": (np.zeros(3), 1)}, r"bounds has shape \(3,\)"),
        ({"params": {"a": 0.0}, "loss": lambda p: p["a"], "bounds": ({"b": 0}, 1)}, "shaped like the parameters"),
        ({"params": jnp.array([np.nan])}, "holds NaN"),
        ({"params": {}, "loss": lambda x: 0.0}, "nothing to optimise"),
        ({"evaluations": 39, "optimizer": jswarm.pso()}, "less than the 40"),
        ({"loss": lambda x: float(x[0])}, "workers=1"),
        ({"constraints": lambda x: x[0] <= 3}, "not a truth"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"key": 0}, "random key"),
        ({"optimizer": optax.adam(0.1)}, "must be a swarm"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        jswarm.minimize(**({"loss": bowl, "params": jnp.zeros(2), "key": KEY} | settings))
