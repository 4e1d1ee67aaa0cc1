"""How near `minimize(workers=2)` comes to the ideal time on a simulator that sleeps for 50 ms.

    uv run python -m experiments.python_losses [EVALUATIONS]

The first call starts JAX and compiles the optimiser, with no cache. Both calls start their own processes.
"""

import sys
import time

import jax
import numpy as np

import jswarm

SECONDS, WORKERS, DIMENSIONS = 0.05, 2, 6


def simulate(x):
    time.sleep(SECONDS)
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def main(evaluations=400):
    jax.config.update("jax_enable_compilation_cache", False)
    for name, optimizer in (("default", None), ("default_swarm()", jswarm.default_swarm())):
        for seed, call in enumerate(("first call", "again")):
            settings = {"bounds": (-5, 5), "optimizer": optimizer, "evaluations": evaluations, "workers": WORKERS}
            started = time.perf_counter()
            result = jswarm.minimize(simulate, np.zeros(DIMENSIONS), jax.random.key(seed), **settings, progress=False)
            taken, ideal = time.perf_counter() - started, result.evaluations * SECONDS / WORKERS
            print(f"{name}, {call}: {taken:.1f} s, {taken / ideal - 1:.1%} over {ideal:.1f} s; loss {result.loss:.2g}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
