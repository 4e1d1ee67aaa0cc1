"""The default optimiser beside its peers on BBOB, through `ioh`, at equal evaluations.

    uv run --group benchmark python -m experiments.bbob tune     # settings for the peers, on instances 1 and 2
    uv run --group benchmark python -m experiments.bbob          # the table, on instance 6

Each finished run is appended to experiments/runs/bbob.jsonl, so running again resumes.
"""

import itertools
import json
import logging
import sys
from pathlib import Path

import ioh
import jax
import numpy as np
import pandas as pd

import jswarm

BUDGETS = {10: 40_000, 40: 80_000}
TARGETS = np.logspace(2, -8, 51)
RESULTS = Path("experiments/runs/bbob.jsonl")


class Problem:
    """The current problem. One object serves all, so that JAX compiles once for each dimension."""

    def open(self, function, instance, dimensions, offset=0.0):
        self.inner = ioh.get_problem(function, instance, dimensions)
        self.dimensions, self.offset, self.budget = dimensions, offset, BUDGETS[dimensions]
        self.left, self.error = self.budget, np.inf

    def __call__(self, points):
        rows = np.asarray(points, float).reshape(-1, self.dimensions) - self.offset
        losses = np.array(self.inner(rows.tolist()))
        # Evaluations past the budget do not count for anyone.
        self.error = np.nanmin(losses[: max(self.left, 0)] - self.inner.optimum.y, initial=self.error)
        self.left -= len(rows)
        return losses.reshape(np.shape(points)[:-1])


PROBLEM = Problem()


def traced_loss(x):
    return jax.pure_callback(PROBLEM, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="expand_dims")


def run_jswarm(seed, optimizer=None):
    centre = np.full(PROBLEM.dimensions, PROBLEM.offset)
    # A random start, as the peers have: the centre of the box is a good guess on some of these functions.
    start = centre + np.random.default_rng(seed).uniform(-5, 5, len(centre))
    settings = {"optimizer": optimizer, "evaluations": PROBLEM.budget, "bounds": (centre - 5, centre + 5)}
    jswarm.minimize(traced_loss, start, jax.random.key(seed), **settings).loss.block_until_ready()


def run_evosax(seed, particles=40, **params):
    from evosax.algorithms import PSO

    run_jswarm(seed, jswarm.from_evosax(PSO, particles, params=params))


def run_pyswarms(seed, particles=40, walls="periodic"):
    import pyswarms

    logging.disable(logging.INFO)
    np.random.seed(seed)
    box, options = np.full(PROBLEM.dimensions, 5.0), {"w": 0.7298, "c1": 1.49618, "c2": 1.49618}
    swarm = pyswarms.single.GlobalBestPSO(particles, len(box), options, bounds=(-box, box), bh_strategy=walls)
    swarm.optimize(PROBLEM, PROBLEM.budget // particles, verbose=False)


def run_pymoo(seed, particles=100):
    from pymoo.algorithms.soo.nonconvex.pso import PSO
    from pymoo.core.problem import Problem as Base
    from pymoo.optimize import minimize

    class Wrapped(Base):
        def _evaluate(self, x, out, *args, **kwargs):
            out["F"] = PROBLEM(x)

    wrapped = Wrapped(n_var=PROBLEM.dimensions, n_obj=1, xl=-5.0, xu=5.0)
    minimize(wrapped, PSO(pop_size=particles), ("n_eval", PROBLEM.budget), seed=seed)


def run_cma(seed):
    """CMA-ES with restarts that double the population (IPOP)."""
    import cma

    rng, population = np.random.default_rng(seed), 4 + int(3 * np.log(PROBLEM.dimensions))
    while True:
        options = {"popsize": population, "seed": int(rng.integers(1, 2**31)), "verbose": -9}
        strategy = cma.CMAEvolutionStrategy(rng.uniform(-4, 4, PROBLEM.dimensions), 2.0, options)
        while not strategy.stop():
            points = strategy.ask()
            strategy.tell(points, PROBLEM(points).tolist())
            if PROBLEM.left <= 0 or PROBLEM.error < TARGETS[-1]:
                return
        population *= 2


CONSTRICTED = {"inertia_coeff": 0.7298, "cognitive_coeff": 1.49618, "social_coeff": 1.49618}
METHODS = {
    "jswarm default": run_jswarm,
    "jswarm default, moved by 100": run_jswarm,
    "jswarm pso": lambda seed: run_jswarm(seed, jswarm.pso()),
    "PySwarms": lambda seed: run_pyswarms(seed, 100, "nearest"),
    "evosax PSO": lambda seed: run_evosax(seed, 400),
    "pymoo PSO": run_pymoo,
    "CMA-ES": run_cma,
}
CANDIDATES = {
    **{
        f"PySwarms {size} {walls}": lambda seed, size=size, walls=walls: run_pyswarms(seed, size, walls)
        for size, walls in itertools.product((40, 100), ("periodic", "nearest", "random"))
    },
    **{f"evosax {size}": lambda seed, size=size: run_evosax(seed, size) for size in (40, 100, 400)},
    "evosax 100 constricted": lambda seed: run_evosax(seed, 100, **CONSTRICTED),
}


def measure(methods, dimensions, instances):
    """A table of the runs, of which only the missing ones are made."""
    RESULTS.parent.mkdir(exist_ok=True)
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    known = {tuple(row[:4]): row[4] for row in map(json.loads, lines)}
    cases = [(n, d, f, i) for i in instances for n in methods for d in dimensions for f in range(1, 25)]
    for case in cases:
        name, size, function, instance = case
        if case not in known:
            PROBLEM.open(function, instance, size, offset=100.0 if "moved" in name else 0.0)
            methods[name](100 * instance + function)
            known[case] = float(PROBLEM.error)
            with RESULTS.open("a") as file:
                print(json.dumps([*case, known[case]]), file=file)
    table = pd.DataFrame(cases, columns=["method", "dimensions", "function", "seed"])
    table["error"] = [max(known[case], TARGETS[-1]) for case in cases]
    table["targets"] = [100 * np.mean(error <= TARGETS) for error in table.error]
    return table


def main():
    jax.config.update("jax_enable_x64", True)
    if sys.argv[1:] == ["tune"]:
        print(measure(CANDIDATES, (10,), (1, 2)).groupby("method").targets.mean().round(1).to_string())
        return
    table = measure(METHODS, BUDGETS, (6,))
    ranked = table[~table.method.str.contains("moved|jswarm pso")]
    table["rank"] = ranked.groupby(["dimensions", "function", "seed"]).error.rank()
    # The intervals are over the functions.
    cases = table.assign(seed=100 * table.seed + table.function)
    print(jswarm.to_markdown(jswarm.summarize(cases, "targets", by=["dimensions", "method"])))
    print(table.groupby(["dimensions", "method"], sort=False)["rank"].mean().dropna().round(2).to_string())


if __name__ == "__main__":
    main()
