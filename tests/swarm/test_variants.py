"""The hooks, used as their docstrings say."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jswarm
from jswarm.swarm.parts import Part

KEY = jax.random.key(0)


def bowl(x):
    return jnp.sum((x - 0.5) ** 2)


class Tally(Part):
    def start(self, key, state):
        return self.keep(state, jnp.zeros((), int)).counted("even steps", False)

    def after(self, key, state):
        return self.keep(state, self.own(state) + 1).counted("even steps", self.own(state) % 2 == 0)


class Lagging(jswarm.Swarm):
    def start(self, key, state):
        return state.positions.mean(axis=0)

    def move(self, key, state):
        return super().move(key, state.replace(memory=(state.memory + state.leader) / 2))

    def guides(self, key, state):
        return state.bests[self.neighbours(key, state)].mean(axis=1), state.memory

    def retries(self, state):
        return state.step < 3

    def retry(self, state):
        return state.replace(pending=jnp.arange(self.particles) < 2)


def test_a_variant_with_a_memory_and_a_second_round_composes_with_parts():
    optimizer = Lagging(particles=10, neighbourhood="ring", learn_basis=True, restart_after=200, parts=[Tally()])
    result = jswarm.minimize(bowl, jnp.zeros(2), KEY, optimizer=optimizer, steps=40)
    assert result.loss < 1e-4
    assert result.evaluations == 40 * 10 + 3 * 2
    np.testing.assert_array_equal(result.history["even steps"], np.arange(40) // 2 + 1)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"guides": lambda self, key, state: state.bests}, "guides must return two arrays"),
        ({"guides": lambda self, key, state: (state.bests, state.scores.loss)}, r"not \(\(40, 2\), \(40,\)\)"),
        ({"move": lambda self, key, state: state.positions}, "move must return a State"),
        ({"move": lambda self, key, state: state.replace(positions=state.best)}, "made state.positions"),
        ({"move": lambda self, key, state: state.replace(memory=state.best)}, "made state.memory"),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_is_named(hooks, message):
    with pytest.raises(ValueError, match=message):
        jswarm.minimize(bowl, jnp.zeros(2), KEY, optimizer=type("Mine", (jswarm.Swarm,), hooks)())


def test_a_part_that_could_not_act_is_refused():
    with pytest.raises(ValueError, match="CSO has none"):
        jswarm.cso(parts=[jswarm.Mutations(halve=False)])
    with pytest.raises(ValueError, match="one second round"):
        Lagging(mutations=jswarm.Mutations())
