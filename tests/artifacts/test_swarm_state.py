from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.flax
from evosax.algorithms import CMA_ES

import jswarm
from jswarm.artifacts.swarm_state import restored

FORMATS = Path(__file__).parents[1] / "formats"
KEY = jax.random.key(0)
RELEASED = {
    "default": jswarm.default_swarm(6),
    "smpso": jswarm.smpso(6),
    "clpso": jswarm.clpso(6),
    "cso": jswarm.cso(6),
    "evosax": jswarm.from_evosax(CMA_ES, 6),
}


@pytest.mark.parametrize("name", RELEASED)
def test_every_optimizer_goes_on_from_a_version_1_state(name):
    optimizer = RELEASED[name].replace(bounds=(-5, 5))
    arrays = safetensors.flax.load_file(FORMATS / "optimizers-1" / f"{name}.state")
    state = restored(jax.jit(optimizer.init)(KEY, np.zeros(2, np.float32), 60), arrays, 1)
    assert state.step == 8
    np.testing.assert_array_equal(state.positions, arrays[".positions"])
    for key in jax.random.split(KEY, 50):
        losses = ((np.asarray(optimizer.ask(state)) - np.float32([1, 2])) ** 2).sum(axis=1)
        state, _ = optimizer.tell(key, state, losses)
    assert state.loss < arrays[".best_score.loss"] / 2


def test_a_relay_s_version_2_state_opens():
    optimizer = jswarm.default_optimizer(np.zeros(2, np.float32), evaluations=777)
    like = jax.eval_shape(lambda: optimizer.init(KEY, np.zeros(2, np.float32), evaluations=777))
    like = jax.tree.map(lambda leaf: jax.numpy.zeros(leaf.shape, leaf.dtype), like)
    state = jswarm.load_state(FORMATS / "optimizers-2" / "relay.state", like)
    assert (state.step, state.memory.budget, state.memory.stages[0].sigma) == (1, 777, np.float32(0.3))
    np.testing.assert_allclose(state.memory.stages[2].point, [1, 2], atol=1e-3)
    np.testing.assert_allclose(state.params, [1, 2], atol=1e-3)
