"""Running, timing and keeping single runs, so that a command that is run again goes on where it stopped."""

import argparse
import functools
import json
import re
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jswarm
from experiments import cache
from jswarm.core.files import write_whole
from jswarm.core.struct import static
from jswarm.sweeps.statistics import mean_interval
from jswarm.training.trainers import as_trainer
from jswarm.training.trainers.base import Trainer

RUNS = cache.folder("paper_b", "jswarm", "experiments/paper_b")
PICTURES = Path(__file__).parents[2] / "docs" / "images"
WATCHED_IMAGES, WATCH_POINTS = 1000, 10

load = functools.cache(jswarm.load_images)


def arguments(description, **options):
    """Parses `--seeds`, which overrides each method's number of runs, and further options with their defaults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int)
    for name, default in options.items():
        parser.add_argument(f"--{name}", default=default)
    return parser.parse_args()


def place(*names):
    return RUNS.joinpath(*(re.sub(r"[^\w.=]+", "-", str(name)) for name in names))


def kept(group, name, seed, run):
    """The record that `run()` returns, made once."""
    path = place(group, name, f"{seed}.json")
    if not path.exists():
        write_whole(path, json.dumps(record := run(), default=lambda value: np.asarray(value).tolist()).encode())
        print(f"{group}, {name}, seed {seed}: {record['accuracy']:.2f}% in {record['seconds']:.0f} s", file=sys.stderr)
    return {"method": name, "seed": seed, **json.loads(path.read_text())}


def timed(function, *args):
    """The result, and the seconds of processor time that it took on all cores together."""
    start = time.process_time()
    result = jax.block_until_ready(function(*args))
    return result, time.process_time() - start


def compiled(function):
    """`function` under jit, returning its result and its time without compilation."""
    jitted = jax.jit(function)
    return lambda *args: timed(jitted.lower(*args).compile(), *args)


def in_blocks(function, x, block=100):
    return np.concatenate([function(x[start : start + block]) for start in range(0, len(x), block)])


@functools.partial(jax.jit, static_argnums=0)
def _classes(model, variables, x):
    return model.apply(variables, x).argmax(axis=1)


def accuracy(model, variables, part):
    return 100 * np.mean(in_blocks(functools.partial(_classes, model, variables), part[0]) == part[1])


def error(model, variables, x, y):
    """The error in percent, inside a compiled loop."""
    classes = jax.lax.map(functools.partial(_classes, model, variables), x.reshape(-1, 100, *x.shape[1:]))
    return 100 * jnp.mean(classes.ravel() != y)


class Watched(Trainer):
    """Another trainer, whose error on some images goes into the history now and then. It decides nothing."""

    inner: Trainer
    x: jax.Array
    y: jax.Array
    every: int = static()

    def prepared(self, params):
        return self.replace(inner=self.inner.prepared(params))

    def start(self, key, task, variables, steps):
        return self.inner.start(key, task, variables, steps), jnp.int32(0)

    def step(self, key, task, state):
        (inner, record), count = self.inner.step(key, task, state[0]), state[1] + 1

        def measure():
            return error(task.network.model, self.inner.variables(key, task, inner), self.x, self.y)

        return (inner, count), record | {"error": jax.lax.cond(count % self.every == 0, measure, lambda: jnp.nan)}

    def variables(self, key, task, state):
        return self.inner.variables(key, task, state[0])

    def finish(self, key, task, variables):
        return self.inner.finish(key, task, variables)


def watched_part(test):
    """Evenly spaced test images: MNIST's first half is harder than its second."""
    return tuple(values[:: len(values) // WATCHED_IMAGES][:WATCHED_IMAGES] for values in test)


def by_recipe(recipe, watch=False, **changes):
    """A method: a function of (training part, test part, seed) that returns a record."""

    @compiled
    def fit(train, watched, key):
        trainer = as_trainer(recipe.arguments["optimizer"])
        if watch:
            every = recipe.arguments["steps"] // WATCH_POINTS
            trainer = Watched(inner=trainer, x=watched[0], y=watched[1], every=every)
        result = recipe.train(train, key, optimizer=trainer, **changes)
        return result.variables, result.history.get("error", jnp.zeros(0))

    def run(train, test, seed, save=None):
        (variables, errors), seconds = fit(train, watched_part(test) if watch else None, jax.random.key(seed))
        if save:
            jswarm.save(save, recipe.model, variables)
        errors = np.asarray(errors)
        return {"accuracy": accuracy(recipe.model, variables, test), "seconds": seconds, "errors": errors[errors >= 0]}

    return run


def changed(recipe, **arguments):
    return type(recipe)(recipe.model, recipe.arguments | arguments)


def summary(records, by="method"):
    """A row for each method: runs, min, max, mean with its 95% interval, and time."""
    rows = []
    for name, runs in pd.DataFrame(records).groupby(by, sort=False):
        mean, low, high = mean_interval(runs.accuracy)
        interval = f" ({low:.2f} to {high:.2f})" if len(runs) > 2 else ""
        scores = {
            "min": f"{runs.accuracy.min():.2f}",
            "max": f"{runs.accuracy.max():.2f}",
            "mean": f"{mean:.2f}{interval}",
        }
        rows.append({by: name, "runs": len(runs), **scores, "CPU s": f"{runs.seconds.mean():.0f}"})
    return pd.DataFrame(rows)
