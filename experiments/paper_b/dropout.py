"""Dropout against weight decay and early stopping, on 500 MNIST images, where overfitting shows."""

import functools

import jax
import numpy as np
import optax
import pandas as pd

import jswarm
from experiments.paper_b.runs import accuracy, arguments, compiled, kept, load, summary
from jswarm.sweeps.statistics import mean_interval

IMAGES, HELD_OUT, STEPS = 500, 100, 400
VARIANTS = {
    "none": {},
    "fixed dropout 0.5": {"dropout": "fixed"},
    "adaptive dropout": {"dropout": "adaptive"},
    "weight decay 0.001": {"decay": 1e-3},
    "weight decay 0.01": {"decay": 1e-2},
    "early stopping": {"early": True},
}


@functools.cache
def trainer(dropout, early):
    model = jswarm.PDCNN(10, (8, 16, 32), normalize=False, dropout=dropout, rate=0.5)
    settings = {"optimizer": optax.adam(optax.linear_schedule(5e-3, 0, STEPS)), "steps": STEPS, "batch_size": 32}

    @compiled
    def fit(x, y, key, decay):
        if not early:
            return jswarm.train(model, (x, y), key, weight_decay=decay, **settings).variables
        # Early stopping pays for its validation images out of the same 500.
        seen, held = (x[HELD_OUT:], y[HELD_OUT:]), (x[:HELD_OUT], y[:HELD_OUT])
        return jswarm.train(model, seen, key, validation=held, patience=100, **settings).variables

    return model, fit


def run(seed, dropout="none", decay=0.0, early=False):
    images, (model, fit) = load("mnist"), trainer(dropout, early)
    rows = np.random.default_rng(seed).permutation(len(images.train[0]))[:IMAGES]
    train = tuple(values[rows] for values in images.train)
    variables, seconds = fit(*train, jax.random.key(seed), decay)
    scores = {"accuracy": accuracy(model, variables, images.test), "training": accuracy(model, variables, train)}
    return scores | {"seconds": seconds}


def main():
    seeds = range(arguments(__doc__).seeds or 10)
    records = [
        kept("dropout", name, seed, functools.partial(run, seed, **settings))
        for name, settings in VARIANTS.items()
        for seed in seeds
    ]
    runs, table = pd.DataFrame(records).set_index(["method", "seed"]), summary(records)[["method", "runs", "mean"]]
    table["training accuracy"] = [f"{runs.training[name].mean():.1f}" for name in VARIANTS]
    gains = (mean_interval(runs.accuracy[name] - runs.accuracy["none"]) for name in VARIANTS)
    table["gain on none"] = ["{:+.2f} ({:+.2f} to {:+.2f})".format(*gain) for gain in gains]
    print(jswarm.to_markdown(table))


if __name__ == "__main__":
    main()
