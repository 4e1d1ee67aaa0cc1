"""What a sweep costs as its grid and its seeds grow. Run it on idle cores: python -m experiments.sweep_scaling"""

import argparse
import json
import resource
import subprocess
import sys
import time

import jax
import numpy as np
import pandas as pd

import jswarm

MODEL = jswarm.MLP(hidden=(8,), outputs=3)
IRIS = jswarm.load_dataset("iris")


def run(key, inertia, steps):
    split_key, train_key = jax.random.split(key)
    training, _ = jswarm.split(split_key, *IRIS)
    fit = jswarm.train(
        MODEL, training, train_key, optimizer=jswarm.pso(inertia=inertia), steps=steps, loss="sigmoid_mse"
    )
    return {"loss": fit.loss, "curve": fit.history["loss"]}


def measure(settings, seeds, steps):
    """One sweep in a process of its own, so that its compilations and its peak memory are its own."""
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, fun_name="", **__: compilations.append("backend_compile" in event and "sweep_runs" in fun_name)
    )
    grid = {"inertia": np.linspace(0.7298, 0.5, settings), "steps": steps}
    jswarm.sweep(run, 1, grid)
    timings = []
    for _ in range(3 if settings * seeds * steps <= 100_000 else 1):
        wall, processor = time.perf_counter(), time.process_time()
        jswarm.sweep(run, seeds, grid)
        timings.append((time.perf_counter() - wall, time.process_time() - processor))
    wall, processor = min(timings)
    return {
        "settings": settings,
        "seeds": seeds,
        "steps": steps,
        "compilations": sum(compilations),
        "ms per run": 1000 * wall / (settings * seeds),
        "CPU ms per run": 1000 * processor / (settings * seeds),
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", type=int, nargs=3, metavar=("SETTINGS", "SEEDS", "STEPS"))
    if one := parser.parse_args().one:
        print(json.dumps(measure(*one)))
        return
    command = [sys.executable, "-m", "experiments.sweep_scaling", "--one"]
    cases = [(1, 32, 500), (25, 32, 500), (1, 1000, 50), (1, 10_000, 50)]
    rows = [json.loads(subprocess.check_output([*command, *map(str, case)])) for case in cases]
    print(jswarm.to_markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
