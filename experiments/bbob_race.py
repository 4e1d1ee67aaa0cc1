"""How soon 30 seeds of BBOB's 24 functions in 10 dimensions reach the share of targets that CMA-ES ends with.

    taskset -c 0 uv run --group benchmark python -m experiments.bbob_race

jswarm and evosax run under `sweep` on the same traced functions, in float64, each with the first of several budgets
that gets there. pycma's time is that of its runs in `experiments.bbob`, which are five seeds on `ioh`, times six.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from evosax.algorithms import CMA_ES

import jswarm
from experiments import bbob
from experiments.bbob_peers import TARGETS

SEEDS, DIMENSIONS, BUDGET = 30, 10, 40_000


def start_of(key):
    return jax.random.uniform(jax.random.fold_in(key, 1), (DIMENSIONS,), minval=-4, maxval=4)


def ours(key, function, budget):
    error, bounds = jswarm.bbob(function, DIMENSIONS, key)
    start = start_of(key)
    optimizer = jswarm.default_optimizer(start, evaluations=budget, gradients=False)
    settings = {"optimizer": optimizer, "evaluations": budget, "bounds": bounds, "target": TARGETS[-1]}
    return {"error": jswarm.minimize(error, start, key, **settings).loss}


def evosax(key, function, budget, population):
    """Its own loop, which like ours ends at the last target."""
    error, _ = jswarm.bbob(function, DIMENSIONS, key)
    with jax.ensure_compile_time_eval():
        algorithm = CMA_ES(population_size=population, solution=jnp.zeros(DIMENSIONS))
        params = algorithm.default_params.replace(std_init=2.0)

    def generation(carried):
        number, state, lowest = carried
        ask_key, tell_key = jax.random.split(jax.random.fold_in(key, number))
        points, state = algorithm.ask(ask_key, state, params)
        errors = jax.vmap(error)(points)
        return number + 1, algorithm.tell(tell_key, points, errors, state, params)[0], jnp.fmin(lowest, errors.min())

    def going(carried):
        return (carried[0] < budget // population) & (carried[2] > TARGETS[-1])

    return {"error": jax.lax.while_loop(going, generation, (0, algorithm.init(key, start_of(key), params), jnp.inf))[2]}


def timed(run, traced=(), **settings):
    """The share of the targets, and the CPU seconds."""
    grid = {"function": list(range(1, 25))} | {name: [value] for name, value in settings.items()}
    began = time.process_time()
    table = jswarm.sweep(run, SEEDS, grid, traced=["function", *traced])
    return 100 * np.mean(table.error.to_numpy()[:, None] <= TARGETS), time.process_time() - began


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    goal = bbob.shares("CMA-ES", DIMENSIONS, BUDGET).mean()
    seconds = 24 * SEEDS * np.mean([run["seconds"] for run in bbob.runs("CMA-ES", DIMENSIONS, BUDGET)])
    print(f"pycma, {BUDGET}: {goal:.1f}% in {seconds:.0f} s", flush=True)
    for budget in (6000, 8000, 12_000):
        share, first = timed(ours, budget=budget)
        print(
            f"jswarm, {budget}: {share:.1f}% in {first:.1f} s; again {timed(ours, budget=budget)[1]:.1f} s", flush=True
        )
        if share >= goal:
            break
    for population in (50, 100):
        jax.clear_caches()
        for budget in (20_000, BUDGET):
            share, seconds = timed(evosax, ["budget"], budget=budget, population=population)
            print(f"evosax {population}, {budget}: {share:.1f}% in {seconds:.1f} s", flush=True)
