"""The methods that the paper's section 3.2 says it beats, all within the evaluations of SMPSO-CPA."""

import optax
from evosax.algorithms import SAMR_GA, SimpleGA

import jswarm
from experiments.paper_a import resizing
from experiments.paper_a.setting import PAPER, PROBLEMS, paper_swarm, run_loop, saved, show

GENETIC = {
    "self-adapting": jswarm.from_evosax(SAMR_GA, spread=(-1.0, 1.0)),
    **{
        f"simple, mutation {size}": jswarm.from_evosax(
            SimpleGA,
            params={"crossover_rate": 0.5},
            options={"std_schedule": optax.constant_schedule(size)},
            spread=(-1.0, 1.0),
        )
        for size in (0.1, 0.3, 1.0)
    },
}
# Chosen by tuning.py, on training rows.
CHOSEN_GENETIC = "simple, mutation 0.3"
CHOSEN_DECAY = 1e-6

RULES = {
    "sensitivity pruning": resizing.by_sensitivity,
    "weight-decay pruning": resizing.by_magnitude,
    "constructive": resizing.by_growing,
    "merging and growing": resizing.by_merging_and_growing,
}
METHODS = ["SMPSO-CPA", "GA-CPA", "CPA, as many evaluations", *RULES]


def run(key, data, method, weight_decay=CHOSEN_DECAY):
    problem, swarm = PROBLEMS[data], paper_swarm()
    # SMPSO scores its weakest quarter twice in its early stage.
    per_step = swarm.particles * (1 + swarm.mutations.weakest * swarm.mutations.early)
    if method == "SMPSO-CPA":
        return run_loop(key, problem, swarm)[1]
    if method == "GA-CPA":
        return run_loop(key, problem, GENETIC[CHOSEN_GENETIC], steps=round(problem.steps * per_step / swarm.particles))[
            1
        ]
    if method == "CPA, as many evaluations":
        stretched = {"steps": round(problem.steps * per_step), "interval": round(PAPER.interval * per_step)}
        return run_loop(key, problem, "gradient", **stretched)[1]
    training, test, key = problem.split(key)
    (full,) = problem.model.hidden
    start = {"constructive": 1, "merging and growing": full // 2}.get(method, full)
    decay = weight_decay if method == "weight-decay pruning" else None
    layer, evaluations = resizing.train_and_resize(problem, training, key, swarm, RULES[method], start, decay)
    return {**problem.scores(layer.variables, layer.alive.sum(), training, test), "evaluations": evaluations}


def main(splits, data):
    runs = saved(jswarm.sweep, f"rivals-{data}", run, splits, {"data": data, "method": METHODS})
    summary = jswarm.summarize(runs, ["units", "accuracy", "gap"], by="method").drop(columns="diverged")
    by_method = runs.groupby("method", sort=False)
    summary["sd of units"], summary["sd of accuracy"] = by_method[["units", "accuracy"]].std().to_numpy().T
    summary[["evaluations", "reached_e1"]] = by_method[["evaluations", "reached_e1"]].mean().to_numpy()
    show(f"{data}: other methods", summary)
    for value, better in (("accuracy", "higher"), ("units", "lower"), ("gap", "lower")):
        comparison = jswarm.compare(runs, value, better=better, by="method", baseline="SMPSO-CPA")
        show(f"{data}: {value} against SMPSO-CPA", comparison.drop(columns=["baseline", "p"]))
