"""Chooses what the paper leaves open, on training rows only, with seeds that the other experiments do not use."""

import optax

import jswarm
from experiments.paper_a import rivals
from experiments.paper_a.setting import PAPER, PROBLEMS, paper_swarm, run_loop, saved, show

FIRST_SEED = 1000


def on_training_rows(scores):
    return {name: scores[name] for name in ("units", "training_accuracy", "error") if name in scores}


def final_error(key, problem, optimizer):
    training, _, key = problem.split(key)
    fit = jswarm.train(problem.model, training, key, optimizer=optimizer, steps=problem.steps, loss=PAPER.loss)
    return {"error": fit.loss}


def backpropagation(key, data, rate, momentum):
    return final_error(key, PROBLEMS[data], optax.sgd(rate, momentum=momentum))


def genetic(key, algorithm):
    return final_error(key, PROBLEMS["Iris"], rivals.GENETIC[algorithm])


def loop(key, **recipe):
    return on_training_rows(run_loop(key, PROBLEMS["Iris"], paper_swarm(), **recipe)[1])


def decay(key, weight_decay):
    return on_training_rows(rivals.run(key, "Iris", "weight-decay pruning", weight_decay))


def main(splits, _):
    seeds = range(FIRST_SEED, FIRST_SEED + splits)

    def medians(name, function, grid):
        runs = saved(jswarm.sweep, f"tuning-{name}", function, seeds, grid)
        show(f"{name}: median training error", runs.groupby(list(grid), sort=False)["error"].median().reset_index())

    def means(name, function, grid):
        runs = saved(jswarm.sweep, f"tuning-{name}", function, seeds, grid)
        show(name, jswarm.summarize(runs, ["units", "training_accuracy"]).drop(columns=["runs", "diverged"]))

    rates = {"rate": [1.0, 3.0, 10.0, 30.0], "momentum": [0.5, 0.9, 0.99]}
    medians("backpropagation", backpropagation, {"data": list(PROBLEMS), **rates})
    medians("genetic", genetic, {"algorithm": list(rivals.GENETIC)})
    means("thresholds", loop, {"merge_above": [0.6, 0.7, 0.8, 0.9, 0.97], "fold_below": [0.1, 1.0, 5.0]})
    means("rhythm", loop, {"interval": [5, 20], "radius": [0.1, 0.5, 2.0]})
    means("decay", decay, {"weight_decay": [1e-8, 1e-7, 1e-6, 1e-5]})
