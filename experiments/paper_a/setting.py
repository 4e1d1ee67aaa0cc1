"""The paper's two problems, and one run of its loop."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jswarm
from experiments.cache import ROOT, folder
from jswarm.cli.terminal import progress_bar
from jswarm.training.recipe import PRESETS

IMAGES = ROOT / "docs" / "images"
SOURCES = [f"jswarm/{part}" for part in ("core", "backend", "swarm", "models", "pruning", "training", "data")]
PAPER = PRESETS["paper"]


@dataclass(frozen=True)
class Problem:
    name: str
    model: jswarm.MLP
    steps: int
    training_rows: int | None = None
    complete_only: bool = False
    unit_range: bool = False

    def split(self, key):
        """The training part, the test part, and a key for the run."""
        split_key, run_key = jax.random.split(key)
        x, y = jswarm.load_dataset(self.name)
        if self.complete_only:
            x, y = (array[~np.isnan(x).any(axis=1)] for array in (x, y))
        share = {} if self.training_rows is None else {"test_share": 1 - self.training_rows / len(x)}
        parts = jswarm.split(split_key, x, y, **share)
        if self.unit_range:
            low, high = parts[0][0].min(axis=0), parts[0][0].max(axis=0)
            parts = [((x - low) / (high - low), y) for x, y in parts]
        return *parts, run_key

    def accuracy(self, variables, part):
        outputs = self.model.apply(variables, part[0])
        return 100 * jnp.mean((outputs[:, 0] > 0 if outputs.shape[1] == 1 else outputs.argmax(axis=1)) == part[1])

    def scores(self, variables, units, training, test):
        accuracy, fitted = self.accuracy(variables, test), self.accuracy(variables, training)
        return {"units": units, "accuracy": accuracy, "training_accuracy": fitted, "gap": fitted - accuracy}


PROBLEMS = {
    "Iris": Problem("iris", jswarm.MLP(hidden=(8,), outputs=3), steps=2000),
    "Wisconsin": Problem("wisconsin", jswarm.MLP(hidden=(12,), outputs=1), steps=4000),
}


def run_loop(key, problem, optimizer, **recipe):
    """Correlation pruning as the preset has it, apart from the changes in `recipe`."""
    training, test, key = problem.split(key)
    settings = {"preset": "paper", "steps": problem.steps, **recipe}
    path = jswarm.prune_path(problem.model, training, key, optimizer=optimizer, **settings)
    below = path.history["loss"] < recipe.get("cut_below", PAPER.cut_below)
    return path, {
        **problem.scores(path.variables, path.widths[0], training, test),
        "error": path.stage().loss,
        "reached_e1": 100.0 * below.any(),
        "steps_to_e1": (~below).cumprod().sum(),
        "evaluations": path.history["evaluations"][-1],
    }


def paper_swarm(name="smpso", **changes):
    return jswarm.named_trainer(name, "paper", **changes)


def saved(runner, name, function, *arguments, **options):
    """`runner`, which is `jswarm.sweep` or `jswarm.ablate`, resuming from this experiment's folder."""
    with progress_bar(name, 100) as show:
        return runner(
            function,
            *arguments,
            out=folder("paper_a", *SOURCES) / name,
            progress=lambda done, total: show(100 * done // total),
            **options,
        )


def show(title, frame):
    print(f"{title}\n\n{jswarm.to_markdown(frame)}", flush=True)
