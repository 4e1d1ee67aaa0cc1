"""SMPSO-CPA with each of its parts off, and with other thresholds."""

import dataclasses
import math

import jswarm
from experiments.paper_a.setting import IMAGES, PAPER, PROBLEMS, paper_swarm, run_loop, saved, show
from jswarm.plots.figures import new_figure

# Real-valued settings are given here, so that the runs that only change them share a compilation.
WHOLE = {
    "personal_limit": 10.0,
    "global_limit": 20.0,
    "max_velocity": paper_swarm().max_velocity,
    "merge_above": PAPER.merge_above,
    "fold_below": PAPER.fold_below,
}
PARTS = {
    "halving of weak particles": {"halve": False},
    "personal mutation (eq. 3)": {"personal_limit": math.inf},
    "global mutation (eq. 4)": {"global_limit": math.inf},
    "any of the three mutations": {"halve": False, "personal_limit": math.inf, "global_limit": math.inf},
    "stage gate": {"early": None},
    "counter restart": {"reset_counters": False},
    "speed limit": {"max_velocity": math.inf},
    "freedom from walls at 1": {"bounds": [(-1.0, 1.0)]},
    "sign of the correlation": {"absolute": True},
    "merging (h1)": {"merge_above": 2.0},
    "folding (h2)": {"fold_below": 0.0},
    "compensation (eq. 8 to 10)": {"compensate": False},
}
THRESHOLDS = {"merge_above": [0.5, 0.7, 0.9, 0.99], "fold_below": [0.1, 5.0, 15.0]}


def run(key, data, **settings):
    names = {field.name for field in dataclasses.fields(PAPER)}
    swarm = paper_swarm(**{name: value for name, value in settings.items() if name not in names})
    return run_loop(key, PROBLEMS[data], swarm, **{name: settings[name] for name in names & settings.keys()})[1]


def main(splits, data):
    ablation = saved(jswarm.ablate, f"ablation-{data}", run, PARTS, splits, {"data": data, **WHOLE})
    table = ablation.runs.groupby("without", sort=False)[["reached_e1", "units", "accuracy"]].mean().reset_index()
    for value, better in (("units", "lower"), ("accuracy", "higher")):
        effects = ablation.effects(value, better=better).set_index("without")
        for end in ("", "_low", "_high"):
            table[f"change in {value}{end}"] = table["without"].map(effects[f"difference{end}"])
        table[f"p, {value}"] = table["without"].map(effects["p_holm"])
    show(f"{data}: SMPSO-CPA without each part", table)
    for value in ("error", "steps_to_e1"):
        show(f"{data}: {value} without each part", ablation.effects(value, better="lower"))
    show(f"{data}: medians", ablation.runs.groupby("without", sort=False)[["error", "steps_to_e1"]].median())

    runs = saved(jswarm.sweep, f"thresholds-{data}", run, min(splits, 20), {"data": data, **WHOLE, **THRESHOLDS})
    runs = runs.rename(columns={"merge_above": "h1", "fold_below": "h2"})
    figure = new_figure(9.6, 3.4)
    for axes, value in zip(figure.subplots(1, 2), ("units", "accuracy"), strict=True):
        jswarm.plot_heatmap(runs, value, x="h1", y="h2", axes=axes)
    figure.savefig(IMAGES / f"paper-a-thresholds-{data.lower()}.png", dpi=90)
