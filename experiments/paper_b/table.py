"""Table 1: PD-CNN beside its control and the three baselines, on MNIST or on Chinese MNIST's unseen writers."""

import numpy as np
import pandas as pd

import jswarm
from experiments.paper_b import baselines
from experiments.paper_b.runs import arguments, by_recipe, kept, load, place, summary
from jswarm.sweeps.statistics import mean_interval

PAPER = {
    "PD-CNN": "98.9 / 99.6 / 99.35, 126 s",
    "WCNN": "95.1 / 96.0 / 95.45, 194 s",
    "MLP-CNN": "96.4 / 97.7 / 97.15, 301 s",
    "SVM-ELM": "89.1 / 91.3 / 90.26, 533 s",
}
RUNS = {
    "mnist": {"PD-CNN": 10, "Adam alone": 10, "PD-CNN, paper setting": 5, "WCNN": 3, "MLP-CNN": 3, "SVM-ELM": 3},
    "chinese-mnist": dict.fromkeys(("PD-CNN", "Adam alone", "WCNN", "MLP-CNN", "SVM-ELM"), 5),
}


def methods(rows, classes, epochs=None):
    """Every network sees the same number of images."""

    def recipe(**settings):
        return jswarm.image_recipe(rows, classes, epochs=epochs, **settings)

    control = recipe(trainer="gradient")
    seen = control.arguments["steps"] * control.arguments["batch_size"]
    return {
        "PD-CNN": by_recipe(recipe(), watch=True),
        "Adam alone": by_recipe(control, watch=True),
        "PD-CNN, paper setting": by_recipe(recipe(preset="paper"), watch=True),
        "WCNN": baselines.wcnn(classes, seen),
        "MLP-CNN": baselines.mlp_cnn(classes, seen),
        "SVM-ELM": baselines.svm_elm(),
    }


def runs_of(data, name, seeds=None):
    """The records of one method. PD-CNN's networks are kept too, for `pruned.py`."""
    images = load(data)
    method = methods(len(images.train[0]), len(images.labels))[name]

    def run(seed):
        extra = {"save": place(data, name, f"{seed}.safetensors")} if name == "PD-CNN" else {}
        return kept(data, name, seed, lambda: method(images.train, images.test, seed, **extra))

    return [run(seed) for seed in range(seeds or RUNS[data][name])]


def main():
    asked = arguments(__doc__, data="mnist")
    records = [record for name in RUNS[asked.data] for record in runs_of(asked.data, name, asked.seeds)]
    table = summary(records)
    if asked.data == "mnist":
        table["the paper: min / max / mean, time"] = table.method.map(PAPER).fillna("")
    print(jswarm.to_markdown(table))
    runs = pd.DataFrame(records).set_index(["method", "seed"])
    gain = (runs.accuracy["PD-CNN"] - runs.accuracy["Adam alone"]).dropna()
    print("\nThe swarm adds {:+.2f} points ({:+.2f} to {:+.2f}),".format(*mean_interval(gain)), end=" ")
    print(f"in {np.mean(runs.seconds['PD-CNN']) / np.mean(runs.seconds['Adam alone']):.2f} times Adam's time.")


if __name__ == "__main__":
    main()
