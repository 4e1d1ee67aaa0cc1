"""What every optimiser promises. The loss runs in NumPy and logs each point, so one compilation serves all cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from evosax.algorithms import CMA_ES, SimpleGA

import jswarm
from jswarm import axis_search, cma, descent, relay

KEY = jax.random.key(0)
BUDGET = 24_000
OPTIMIZERS = {
    "pso": jswarm.pso(12),
    "ring, reflect": jswarm.pso(12, neighbourhood="ring", walls="reflect"),
    "von neumann, wrap": jswarm.pso(12, neighbourhood="von_neumann", walls="wrap"),
    "random, redraw": jswarm.pso(12, neighbourhood="random", walls="redraw"),
    "own neighbours": jswarm.pso(12, neighbourhood=np.arange(24).reshape(12, 2) % 5),
    "smpso": jswarm.smpso(12),
    "smpso by level": jswarm.smpso(12, weak_above=1.0, neighbourhood="ring"),
    "default swarm": jswarm.default_swarm(12),
    "clpso with mutations": jswarm.clpso(12, mutations=jswarm.Mutations()),
    "cso with restarts": jswarm.cso(24, restart_after=30),
    "cma-es": jswarm.from_evosax(CMA_ES, 12),
    "genetic": jswarm.from_evosax(SimpleGA, 12),
    "relay": relay(
        descent(gradients=False), jswarm.smpso(8, restart_after=9), axis_search(), cma(), shares=[0.1] * 4, particles=12
    ),
}
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)


class Log:
    def reset(self, function):
        self.function, self.points, self.losses = function, [], []

    def __call__(self, x):
        points = np.array(x).reshape(-1, 3)
        losses = np.float32(self.function(points))
        self.points.extend(points)
        self.losses.extend(losses)
        return losses.reshape(x.shape[:-1])


LOG = Log()


def bowl(points):
    return ((points - 6) ** 2).sum(axis=-1)


def run(optimizer, function, start=(20, 20, 20), lower=(5, 5, 5), upper=(30, 30, 30)):
    def loss(x):
        return jax.pure_callback(LOG, jax.ShapeDtypeStruct((), jnp.float32), x, vmap_method="expand_dims")

    LOG.reset(function)
    bounds = np.float32(lower), np.float32(upper)
    result = jswarm.minimize(loss, np.float32(start), KEY, optimizer=optimizer, evaluations=BUDGET, bounds=bounds)
    result = jax.device_get(result)
    points, losses = np.array(LOG.points), np.array(LOG.losses)
    assert np.isfinite(points).all()
    assert (points >= bounds[0]).all()
    assert (points <= bounds[1]).all()
    assert BUDGET - 2 * optimizer.particles < len(points) == result.evaluations <= BUDGET
    assert result.loss == losses[np.isfinite(losses)].min()
    assert result.loss in losses[(points == result.params).all(axis=1)]
    assert (np.diff(np.minimum(result.history["loss"], 1e30)) <= 0).all()
    return result


@each_optimizer
def test_the_contract(optimizer, no_compilation):
    assert run(optimizer, bowl).loss < 0.1
    with no_compilation():
        needle = run(optimizer, lambda points: np.where((points == 20).all(axis=1), -1, bowl(points)))
        assert needle.params.tolist() == [20, 20, 20]

        holes = run(optimizer, lambda p: np.where(p[:, 0] > 15, np.nan, np.where(p[:, 1] > 15, -np.inf, bowl(p))))
        assert holes.loss < 0.1
        assert run(optimizer, lambda points: bowl(points) * (np.nan if len(LOG.points) < 100 else 1)).loss < 0.1

        flat = run(optimizer, bowl, start=(20, 7, 20), lower=(5, 7, 5), upper=(30, 7, 30))
        assert flat.params[1] == 7
        assert flat.loss < 1.1
        if isinstance(optimizer, jswarm.Swarm):
            assert run(optimizer.replace(inertia=1.2), bowl).steps > 1500


@each_optimizer
def test_ask_and_tell_is_step_and_resumes_exactly(optimizer, tmp_path):
    def loss(x):
        return jnp.max(jnp.abs(x - 0.3))

    def told(state, until):
        while state.step < until:
            points = np.asarray(optimizer.ask(state))
            state, _ = optimizer.tell(jax.random.fold_in(KEY, state.step), state, np.abs(points - 0.3).max(axis=1))
            asked.append(len(points))
        return state

    asked, first = [], jax.jit(optimizer.init)(KEY, jnp.zeros(3), 20)
    whole = told(first, 20)
    assert whole.evaluations == sum(asked)

    jswarm.save_state(tmp_path / "state", told(first, 10))
    resumed = told(jswarm.load_state(tmp_path / "state", like=first), 20)
    np.testing.assert_array_equal(resumed.positions, whole.positions)
    assert resumed.loss == whole.loss == np.abs(np.asarray(whole.params) - 0.3).max()

    step, stepped = jax.jit(lambda state: optimizer.step(jax.random.fold_in(KEY, state.step), state, loss)[0]), first
    for _ in range(2):
        stepped = step(stepped)
    np.testing.assert_allclose(stepped.positions, told(first, 2).positions, atol=1e-4)


def test_an_unstable_swarm_without_bounds_stays_finite():
    optimizer = jswarm.pso(8, inertia=1.2, cognitive=3.0, social=3.0)
    result = jswarm.minimize(jnp.sum, jnp.zeros(3), KEY, optimizer=optimizer, steps=2000, keep_positions=True)
    assert np.isfinite(result.history["positions"]).all()
    assert np.abs(result.history["positions"]).max() > 1e15
