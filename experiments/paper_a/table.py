"""Table 1, figures 1 and 2, and the claims about speed and diversity."""

import numpy as np
import pandas as pd

import jswarm
from experiments.paper_a.setting import IMAGES, PAPER, PROBLEMS, run_loop, saved, show
from jswarm.plots.figures import new_figure

TRAINERS = {"SMPSO-CPA": "smpso", "PSO-CPA": "pso", "CPA": "gradient"}
PRINTED = {
    "Iris": {"CPA": (6, 93.73), "PSO-CPA": (4, 94.32), "SMPSO-CPA": (4, 95.21)},
    "Wisconsin": {"CPA": (9, 94.15), "PSO-CPA": (7, 94.76), "SMPSO-CPA": (6, 96.11)},
}


def run(key, data, method):
    path, scores = run_loop(key, PROBLEMS[data], TRAINERS[method])
    history = path.history
    curves = {"error_curve": history["loss"]} | ({"diversity": history["diversity"]} if "diversity" in history else {})
    return {**scores, "steps": path.steps, **curves}


def run_default(key, data):
    problem = PROBLEMS[data]
    training, test, key = problem.split(key)
    path = jswarm.prune_path(problem.model, training, key)
    return problem.scores(path.variables, path.widths[0], training, test)


def main(splits, _):
    runs = pd.concat(
        [
            saved(jswarm.sweep, f"table-{data}", run, splits, {"data": data, "method": list(TRAINERS)})
            for data in PROBLEMS
        ],
        ignore_index=True,
    )
    runs.attrs["settings"] = ["data", "method"]
    default = saved(jswarm.sweep, "default", run_default, splits // 5, {"data": list(PROBLEMS)})

    both = pd.concat([runs, default.assign(method="jswarm's default")]).sort_values("data", kind="stable")
    table = jswarm.summarize(both, ["units", "accuracy", "reached_e1"], by=["data", "method"])
    printed = [PRINTED[row.data].get(row.method, (np.nan, np.nan)) for row in table.itertuples()]
    table[["printed units", "printed accuracy"]] = printed
    print(jswarm.to_markdown(table.drop(columns=["reached_e1_low", "reached_e1_high"]), digits=4))
    for value, better in (("accuracy", "higher"), ("units", "lower"), ("error", "lower"), ("steps_to_e1", "lower")):
        show(value, jswarm.compare(runs, value, better=better, by="method", within="data"))
    pruned = runs[runs["reached_e1"] > 0]
    show("The runs that reached e1", jswarm.summarize(pruned, ["units", "accuracy"]))
    show(
        "Medians",
        runs.groupby(["data", "method"])[["steps_to_e1", "steps", "evaluations", "error"]].median().reset_index(),
    )
    draw(runs)


def draw(runs):
    figure = new_figure(9.6, 6.0)
    for (data, part), (top, bottom) in zip(runs.groupby("data"), figure.subplots(2, 2).T, strict=True):
        jswarm.plot_convergence(part, "error_curve", axes=top, xlabel="iteration", ylabel="training error E", log=True)
        top.axhline(PAPER.cut_below, color="grey", linewidth=0.8, linestyle=":")
        top.set_title(data)
        swarms = part[part["method"] != "CPA"]
        jswarm.plot_convergence(swarms, "diversity", axes=bottom, xlabel="iteration")
    figure.savefig(IMAGES / "paper-a-convergence.png", dpi=90)
