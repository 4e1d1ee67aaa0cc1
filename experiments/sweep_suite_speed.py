"""One method on BBOB's 24 functions with 15 seeds in 10 dimensions: `benchmark` against PySwarms on `ioh`.

    uv run --group benchmark python -m experiments.sweep_suite_speed [--evaluations N]

Both run global-best PSO with 40 particles and constriction coefficients, and end a run at an error of 1e-8. Each side
has a new process and no compilation cache. PySwarms has one core.
"""

import argparse
import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

SEEDS, DIMENSIONS, PARTICLES = 15, 10, 40


def ours(evaluations):
    import jswarm

    runs = jswarm.benchmark({"PSO": jswarm.pso(PARTICLES)}, None, DIMENSIONS, evaluations, SEEDS)
    return runs.error.to_numpy(), runs.evaluations_used.sum()


def theirs(evaluations):
    import ioh

    # PySwarms writes report.log where it runs.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        import pyswarms

        logging.disable(logging.INFO)
        box, options = np.full(DIMENSIONS, 5.0), {"w": 0.7298, "c1": 1.49618, "c2": 1.49618}
        errors, spent = [], 0
        for function, seed in np.ndindex(24, SEEDS):
            problem = ioh.get_problem(function + 1, seed + 1, DIMENSIONS)

            def losses(points, problem=problem, least=problem.optimum.y):
                values = np.array(problem(points.tolist()))
                if values.min() - least <= 1e-8:
                    raise StopIteration
                return values

            np.random.seed(seed)
            swarm = pyswarms.single.GlobalBestPSO(PARTICLES, DIMENSIONS, options, (-box, box), bh_strategy="nearest")
            with contextlib.suppress(StopIteration):
                swarm.optimize(losses, evaluations // PARTICLES, verbose=False)
            errors.append(problem.state.current_best.y - problem.optimum.y)
            spent += problem.state.evaluations
    return np.array(errors), spent


def main():
    sides = {"jswarm": ours, "PySwarms": theirs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluations", type=int, default=100_000)
    parser.add_argument("--side", choices=list(sides))
    options = parser.parse_args()
    if options.side is None:
        cold = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
        for side in sides:
            subprocess.run([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--side", side], env=cold, check=True)
        return
    started = time.perf_counter()
    errors, spent = sides[options.side](options.evaluations)
    targets = 100 * np.mean(errors[:, None] <= np.logspace(2, -8, 51))
    clock = f"{time.process_time():.1f} CPU s, {time.perf_counter() - started:.1f} s"
    print(f"{options.side}: {clock}, {spent:,} evaluations, {targets:.1f}% of the targets", flush=True)


if __name__ == "__main__":
    main()
