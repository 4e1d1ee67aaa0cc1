"""A job with no gradient: a Flax policy for gymnax's continuous mountain car.

    uv run --group benchmark python -m experiments.control

The reward is 100 for reaching the flag, less the fuel used, so doing nothing is a local optimum. Each method gets its
best setting on seeds 100 to 103, and is then scored over seeds 0 to 29 on episodes that it never trained on.
"""

from typing import Any

import gymnax
import jax
import jax.numpy as jnp
from evosax.algorithms import Sep_CMA_ES

import jswarm

ENVIRONMENT, PARAMS = gymnax.make("MountainCarContinuous-v0")
POLICY = jswarm.MLP(hidden=(8,), outputs=1, activation="tanh")
# Position and velocity, brought to about the same range.
SCALE = jnp.array([1.0, 15.0])
EVALUATIONS, HORIZON = 2000, 300


class RandomSearch(jswarm.Optimizer):
    """New points from the starting range at every step."""

    spread: Any = 1.0

    def move(self, key, state):
        offsets = jax.random.uniform(key, state.positions.shape, minval=-1, maxval=1)
        return state.replace(positions=state.space.start + state.extent * offsets)


def episode_return(variables, key):
    def step(carry, _):
        observation, state, alive = carry
        action = jnp.tanh(POLICY.apply(variables, observation * SCALE))[0]
        observation, state, reward, done, _ = ENVIRONMENT.step_env(key, state, action, PARAMS)
        return (observation, state, alive & ~done), jnp.where(alive, reward, 0)

    return jax.lax.scan(step, (*ENVIRONMENT.reset(key, PARAMS), True), length=HORIZON)[1].sum()


def mean_return(variables, key, episodes):
    return jax.vmap(lambda key: episode_return(variables, key))(jax.random.split(key, episodes)).mean()


METHODS = {
    "pso": lambda spread: jswarm.pso(spread=spread),
    "default swarm": lambda spread: jswarm.default_swarm(spread=spread),
    "random search": lambda spread: RandomSearch(spread=spread),
    "Sep-CMA-ES": lambda spread: jswarm.from_evosax(Sep_CMA_ES, spread=spread, params={"std_init": spread}),
}


def run(key, method, spread):
    init_key, search_key, train_key, test_key = jax.random.split(key, 4)
    result = jswarm.minimize(
        lambda variables: -mean_return(variables, train_key, 4),
        POLICY.init(init_key, jnp.zeros(2)),
        search_key,
        optimizer=METHODS[method](spread),
        evaluations=EVALUATIONS,
    )
    return {"score": mean_return(result.params, test_key, 64)}


if __name__ == "__main__":
    trials = jswarm.sweep(run, seeds=range(100, 104), grid={"method": list(METHODS), "spread": [0.3, 1.0, 3.0]})
    best = trials.groupby(["method", "spread"]).score.mean().groupby("method").idxmax()
    table = jswarm.sweep(run, seeds=30, grid=[{"method": [method], "spread": [spread]} for method, spread in best])
    print(jswarm.to_markdown(jswarm.summarize(table, "score", by=["method", "spread"])))
    print(jswarm.to_markdown(jswarm.compare(table, "score", better="higher", by="method", baseline="pso")))
