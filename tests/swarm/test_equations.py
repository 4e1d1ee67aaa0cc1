"""Steps against plain loops over the papers' equations, given the same random numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

import jswarm
from jswarm.backend.draws import uniform_pair
from jswarm.core.keys import fast_key
from jswarm.swarm.space import Space
from jswarm.swarm.walls import confine

KEY, COUNT, SIZE, STEPS = jax.random.key(3), 8, 3, 40
PAPER = {"inertia": 0.9, "cognitive": 2.0, "social": 2.0, "max_velocity": 0.5}


def loss(x):
    return ((x - 0.4) ** 2).sum()


def draws(key):
    pull, _, mutation, _ = jax.random.split(jax.random.fold_in(fast_key(key), 1), 4)
    return *uniform_pair(pull, (COUNT, SIZE), float), *jax.random.uniform(mutation, (2, COUNT))


@pytest.mark.parametrize("staged", [False, True])
def test_steps_follow_the_paper(staged):
    limits = {"personal_limit": 2, "global_limit": 3, "toward": "origin"}
    optimizer = jswarm.smpso(COUNT, **PAPER, **limits) if staged else jswarm.pso(COUNT, **PAPER)
    with jax.enable_x64():
        state = jax.jit(optimizer.init)(KEY, jnp.ones(SIZE), STEPS)
        step = jax.jit(lambda key, state: (optimizer.step(key, state, loss)[0], draws(key)))
        x, v = np.array(state.positions), np.zeros((COUNT, SIZE))
        p, p_loss, stalls, swarm_stall, evaluations = x.copy(), np.full(COUNT, np.inf), np.zeros(COUNT), 0, 0
        for t in range(STEPS):
            state, (r1, r2, r3, r4) = jax.device_get(step(jax.random.fold_in(KEY, t), state))
            scores, early = np.array([loss(row) for row in x]), t < 0.3 * STEPS
            evaluations += COUNT
            if staged and early:
                fittest = x[scores.argmin()]
                for i in np.argsort(scores)[-COUNT // 4 :]:
                    x[i] = (x[i] + fittest) / 2
                    scores[i], evaluations = loss(x[i]), evaluations + 1
            swarm_stall = 0 if scores.min() < p_loss.min() else swarm_stall + 1
            for i in range(COUNT):
                stalls[i] += 1
                if scores[i] < p_loss[i]:
                    p[i], p_loss[i], stalls[i] = x[i], scores[i], 0
            all_stalled = staged and not early and swarm_stall > 3
            for i in range(COUNT):
                own, best = p[i], p[p_loss.argmin()] * (r4[i] if all_stalled else 1)
                if staged and not early and stalls[i] > 2:
                    own, stalls[i] = r3[i] * own, 0
                v[i] = np.clip(0.9 * v[i] + 2 * r1[i] * (own - x[i]) + 2 * r2[i] * (best - x[i]), -0.5, 0.5)
                x[i] += v[i]
            swarm_stall = 0 if all_stalled else swarm_stall
            np.testing.assert_allclose(state.positions, x, atol=1e-9)
            np.testing.assert_allclose(state.bests, p, atol=1e-9)
            assert state.evaluations == evaluations
    assert all(count > 0 for count in state.counts.values())


def test_smpso_without_mutations_is_pso_and_leaves_the_span_of_its_start():
    off = jswarm.smpso(4, **PAPER, halve=False, personal_limit=None, global_limit=None)
    plain, staged = (
        jswarm.minimize(loss, jnp.ones(12), KEY, optimizer=optimizer, steps=30, keep_positions=True).history[
            "positions"
        ]
        for optimizer in (jswarm.pso(4, **PAPER), off)
    )
    np.testing.assert_array_equal(plain, staged)
    assert np.linalg.matrix_rank(np.reshape(plain, (-1, 12))) == 12


def test_draws_are_uniform_and_independent_across_halves_particles_and_coordinates():
    keys = jax.random.split(fast_key(KEY), 200_000)
    r1, r2 = map(np.asarray, jax.vmap(lambda key: uniform_pair(key, (2, 2), jnp.float32))(keys))
    # All eight numbers of two particles and two coordinates, in thirds: every joint cell is as likely as any other.
    cells = (np.concatenate([r1, r2], axis=1).reshape(-1, 8) * 3).astype(int) @ 3 ** np.arange(8)
    assert chisquare(np.bincount(cells, minlength=3**8)).pvalue > 0.001
    assert min(r1.min(), r2.min()) > 0
    assert max(r1.max(), r2.max()) < 1


@pytest.mark.parametrize(
    ("walls", "expected"), [("clip", [10, 4, 0]), ("reflect", [8, 4, 7]), ("wrap", [2, 4, 7]), ("redraw", None)]
)
def test_only_the_coordinate_that_leaves_is_corrected(walls, expected):
    space = Space.of(jnp.zeros(3), bounds=(0, 10))
    positions, velocities = confine(walls, KEY, space, jnp.array([[12.0, 4, -13]]), jnp.array([[3.0, 2, -5]]))
    assert (positions[0, 1], velocities[0, 1]) == (4, 2)
    assert positions[0].tolist() == expected if expected else ((positions > 0) & (positions < 10)).all()


def test_an_unstable_swarm_without_bounds_stays_finite():
    optimizer = jswarm.pso(COUNT, inertia=50.0)
    state, _ = jax.lax.scan(
        lambda state, key: optimizer.step(key, state, loss),
        optimizer.init(KEY, jnp.zeros(3)),
        jax.random.split(KEY, 60),
    )
    assert np.abs(state.positions).max() > 1e15
    assert np.isfinite([state.positions, state.velocities]).all()


def test_constriction_gives_the_published_coefficients():
    assert jswarm.constriction() == pytest.approx({"inertia": 0.72984, "cognitive": 1.49618, "social": 1.49618}, 1e-5)
