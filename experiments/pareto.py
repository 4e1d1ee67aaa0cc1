"""`pareto` beside pymoo's NSGA-II on ten shifted problems, at 25,000 evaluations and fronts of 100 points.

    uv run --group benchmark python -m experiments.pareto [SEEDS] [NSGA-II'S SEEDS]

The defaults were chosen on instance 1 with other seeds; this is instance 0. Times are CPU seconds for SEEDS
runs; NSGA-II runs one seed after another, so its time is scaled up if it has fewer.
"""

import sys
import time

import jax
import moocore
import numpy as np
import pandas as pd
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.problem import Problem
from pymoo.optimize import minimize
from pymoo.problems import get_problem
from scipy.stats import mannwhitneyu

import jswarm
from experiments.cache import folder
from experiments.pareto_problems import SIZES, Shifted

EVALUATIONS = 25_000
# The worst value of each loss on the true front. Hypervolumes reach to 1.1 times this.
NADIRS = {
    "zdt3": [0.852, 1],
    "zdt6": [1, 0.922],
    "dtlz1": [0.5, 0.5, 0.5],
    "dtlz7": [0.86, 0.86, 6],
    "wfg4": [2, 4, 6],
    "wfg6": [2, 4, 6],
}


def check(problem):
    """That the problem is pymoo's, but for its shift."""
    count, objectives = problem.size
    settings = {"z": {}, "d": {"n_obj": objectives}, "w": {"n_obj": objectives, "k": 4}}[problem.name[0]]
    x = np.random.default_rng(0).random((20, count))
    published = get_problem(problem.name, n_var=count, **settings).evaluate(problem.as_published(x))
    np.testing.assert_allclose(problem(x), published)


def nsga2(problem, seeds):
    class Batched(Problem):
        def _evaluate(self, x, out):
            out["F"] = problem(x)

    batched, started = Batched(n_var=problem.size[0], n_obj=problem.size[1], xl=0, xu=1), time.process_time()
    fronts = [minimize(batched, NSGA2(100), ("n_eval", EVALUATIONS), seed=seed).F for seed in range(seeds)]
    return fronts, {"seconds": time.process_time() - started}


def ours(problem, seeds, repeats=2, **settings):
    @jax.jit
    def run(key):
        start_key, search_key = jax.random.split(key)
        start = jax.random.uniform(start_key, problem.size[:1])
        return jswarm.pareto(problem, start, search_key, bounds=(0, 1), evaluations=EVALUATIONS, **settings).losses

    seconds = {}
    for name in ["seconds", "compiled"][:repeats]:
        started = time.process_time()
        fronts = jswarm.map_runs(run, jax.random.split(jax.random.key(0), seeds))
        seconds[name] = time.process_time() - started
    return fronts, seconds


def unbred(problem, seeds):
    return ours(problem, seeds, repeats=1, breeding=0)


def results(method, name, seeds):
    sources = ["experiments/pareto.py", "experiments/pareto_problems.py", *([] if method is nsga2 else ["jswarm"])]
    if not (saved := folder("pareto", *sources) / f"{method.__name__}-{name}-{seeds}.csv").exists():
        fronts, seconds = method(Shifted(name), seeds)
        scaled = [np.asarray(front, float) / NADIRS.get(name, 1) for front in fronts]
        volumes = [moocore.hypervolume(front, ref=[1.1] * front.shape[1]) for front in scaled]
        pd.DataFrame({"volume": volumes, **seconds}).to_csv(saved, index=False)
    return pd.read_csv(saved)


def main(seeds=30, peer_seeds=10):
    jax.config.update("jax_enable_compilation_cache", False)
    rows = []
    for name in SIZES:
        check(Shifted(name))
        own, peer, plain = (
            results(method, name, peer_seeds if method is nsga2 else seeds) for method in (ours, nsga2, unbred)
        )
        quartiles = {
            label: "{:.3f} ({:.3f} to {:.3f})".format(*runs.volume.quantile([0.5, 0.25, 0.75]))
            for label, runs in (("pareto", own), ("NSGA-II", peer))
        }
        times = f"{own.seconds[0]:.1f} / {own.compiled[0]:.1f} / {peer.seconds[0] * seeds / peer_seeds:.0f}"
        p = f"{mannwhitneyu(own.volume, peer.volume).pvalue:.1g}"
        rows.append(
            {
                "problem": name.upper(),
                **quartiles,
                "p": p,
                "breeding=0": f"{plain.volume.median():.3f}",
                "seconds": times,
            }
        )
        print(rows[-1], file=sys.stderr)
    print(jswarm.to_markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
