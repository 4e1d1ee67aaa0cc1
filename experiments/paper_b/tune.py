"""Settings of the baselines and the gradient-free methods, scored on the last 10,000 of MNIST's training images."""

import functools
import itertools

import jswarm
from experiments.paper_b import baselines, peers
from experiments.paper_b.runs import arguments, by_recipe, changed, kept, load, summary
from jswarm.training.image_recipe import restless_swarm

ROWS = 50_000
# The baselines train as long as in the table, as augmentation pays only then. The swarms get a tenth of their steps.
IMAGES_SEEN, STEPS = 180_000, 200


def grid(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def candidates():
    recipe = jswarm.image_recipe(ROWS, 10, trainer="swarm", steps=STEPS)

    def ours(**settings):
        return by_recipe(changed(recipe, optimizer=restless_swarm(STEPS, **settings)))

    families = {
        "SVM-ELM": (baselines.svm_elm, grid(cost=[0.003, 0.01, 0.03, 0.1])),
        "MLP-CNN": (
            functools.partial(baselines.mlp_cnn, 10, IMAGES_SEEN),
            grid(rate=[0.1, 0.25, 0.5], augment=[False, True]),
        ),
        "WCNN": (
            functools.partial(baselines.wcnn, 10, IMAGES_SEEN),
            grid(rate=[0.003, 0.01], augment=[False, True], prototypes=[300]) + grid(rate=[0.01], prototypes=[100]),
        ),
        "evosax PSO": (
            functools.partial(peers.evosax_pso, recipe),
            grid(inertia=[0.6, 0.85], spread=[0.05, 0.2], one_batch=[False, True]),
        ),
        "evosax ES": (functools.partial(peers.evosax_es, recipe), grid(rate=[0.01, 0.02, 0.05], spread=[0.02, 0.06])),
        "swarm": (ours, grid(speed=[0.1, 0.25], social=[4.0])),
    }
    for family, (method, tried) in families.items():
        for settings in tried:
            yield " ".join([family, *(f"{name}={value}" for name, value in settings.items())]), method(**settings)


def main():
    arguments(__doc__)
    x, y = load("mnist").train
    parts = (x[:ROWS], y[:ROWS]), (x[ROWS:], y[ROWS:])
    records = [kept("tune", name, 0, functools.partial(method, *parts, 0)) for name, method in candidates()]
    print(jswarm.to_markdown(summary(records)[["method", "mean", "CPU s"]]))


if __name__ == "__main__":
    main()
