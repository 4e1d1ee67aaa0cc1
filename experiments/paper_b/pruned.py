"""The default PD-CNN on MNIST, cut to a quarter of its multiply-adds and trained on."""

import functools

import jax

import jswarm
from experiments.paper_b import table
from experiments.paper_b.runs import accuracy, arguments, kept, load, place, timed
from jswarm.training.image_recipe import prune_and_tune


def run(seed):
    images, before = load("mnist"), table.runs_of("mnist", "PD-CNN", seed + 1)[seed]
    variables = jswarm.load(place("mnist", "PD-CNN", f"{seed}.safetensors")).variables
    recipe = jswarm.image_recipe(len(images.train[0]), 10)

    def prune():
        small = prune_and_tune(recipe, variables, images.train, jax.random.key(seed), 0.25)
        return small, small.variables  # So that the timer waits for them.

    (small, _), seconds = timed(prune)
    return {
        "before": before["accuracy"],
        "accuracy": accuracy(small.model, small.variables, images.test),
        "widths": list(small.report.widths.values()),
        "multiply-adds": small.report.multiply_adds,
        "parameters": small.report.parameters,
        "seconds": seconds,
    }


def main():
    for seed in range(arguments(__doc__).seeds or 3):
        print(kept("mnist", "pruned", seed, functools.partial(run, seed)))


if __name__ == "__main__":
    main()
