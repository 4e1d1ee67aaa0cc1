"""BBOB through `ioh`, and the peers of `experiments.bbob`, whose runs depend on this file alone."""

import itertools
import json
import logging
import time

import ioh
import numpy as np

TARGETS = np.logspace(2, -8, 51)


class Problem:
    """A BBOB function that notes the evaluation at which each target was first reached."""

    def __init__(self, function, instance, dimensions, budget):
        self.inner = ioh.get_problem(function, instance, dimensions)
        self.dimensions, self.budget, self.spent = dimensions, budget, 0
        self.optimum, self.hits = self.inner.optimum.y, []

    @property
    def over(self):
        return self.spent >= self.budget or len(self.hits) == len(TARGETS)

    def __call__(self, points):
        losses = np.array(self.inner(np.asarray(points, float).tolist()))
        # Evaluations past the budget do not count for anyone.
        errors = losses[: max(self.budget - self.spent, 0)] - self.optimum
        while not self.over and (reached := errors <= TARGETS[len(self.hits)]).any():
            self.hits.append(self.spent + 1 + int(reached.argmax()))
        self.spent += len(losses)
        return losses


def run_cma(problem, seed):
    """Active CMA-ES with restarts that double the population (IPOP), as pycma's author runs it on BBOB."""
    import cma

    rng, population = np.random.default_rng(seed), 4 + int(3 * np.log(problem.dimensions))
    while not problem.over:
        options = {"popsize": population, "seed": int(rng.integers(1, 2**31)), "verbose": -9}
        strategy = cma.CMAEvolutionStrategy(rng.uniform(-4, 4, problem.dimensions), 2.0, options)
        while not (problem.over or strategy.stop()):
            points = strategy.ask()
            strategy.tell(points, problem(points).tolist())
        population *= 2


def run_pyswarms(problem, seed):
    """Its size and wall rule are the best of six, on instances 1 and 2 in 10 dimensions."""
    import pyswarms

    logging.disable(logging.INFO)
    np.random.seed(seed)
    box, options = np.full(problem.dimensions, 5.0), {"w": 0.7298, "c1": 1.49618, "c2": 1.49618}
    swarm = pyswarms.single.GlobalBestPSO(100, len(box), options, bounds=(-box, box), bh_strategy="nearest")
    swarm.optimize(problem, problem.budget // 100, verbose=False)


def run_pymoo(problem, seed):
    from pymoo.algorithms.soo.nonconvex.pso import PSO
    from pymoo.core.problem import Problem as Base
    from pymoo.optimize import minimize

    class Wrapped(Base):
        def _evaluate(self, x, out, *args, **kwargs):
            out["F"] = problem(x)

    wrapped = Wrapped(n_var=problem.dimensions, n_obj=1, xl=-5.0, xu=5.0)
    minimize(wrapped, PSO(pop_size=100), ("n_eval", problem.budget), seed=seed)


def measure(path, run, dimensions, budget, instances):
    """A row for each instance and function. Only the runs that the file lacks are made."""
    rows = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    known = {tuple(row["case"]): row for row in rows}
    for instance, function in itertools.product(instances, range(1, 25)):
        case = (dimensions, budget, function, instance)
        if case not in known:
            problem, began = Problem(function, instance, dimensions, budget), time.process_time()
            run(problem, 100 * instance + function)
            known[case] = {"case": case, "hits": problem.hits, "seconds": time.process_time() - began}
            with path.open("a") as file:
                print(json.dumps(known[case]), file=file)
        yield known[case]
