"""What `jswarm fit` says about a table, before and after training."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from jswarm.core.text import listing
from jswarm.data.tables.problem import Problem

_RARE = 5
_ROWS_CHECKED = 20_000
_METRIC_NAMES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "f1": "F1", "r2": "R^2"}
_TRAINER_NAMES = {"smpso": "SMPSO", "pso": "PSO", "hybrid": "hybrid (a swarm with gradient steps)"}


def describe_problem(source: str, problem: Problem) -> list[str]:
    """What was read, what was left out, and what to know before trusting a score."""
    target, counts = problem.target, problem.counts
    task = target.task if target.labels is None else f"{target.task}, {len(target.labels)} classes"
    inputs = f"{len(problem.columns):,} input{'s' * (len(problem.columns) != 1)}"
    lines = [f"Read {source}: {len(problem.y):,} rows, {inputs}, target {target.name!r} ({task})."]
    by_reason = defaultdict(list)
    for name, reason in problem.left_out.items():
        by_reason[reason].append(name)
    lines += [f"Left out ({reason}): {listing(names)}." for reason, names in by_reason.items()]
    if text := [name for name, column in problem.columns.items() if isinstance(column, pd.Series)]:
        lines.append(f"Taken as categories: {listing(text)}.")
    lines += problem.notes
    if target.labels is not None and counts is not None:
        if rare := [str(label) for label, count in zip(target.labels, counts, strict=True) if count < _RARE]:
            lines.append(f"Classes with under {_RARE} rows, too few to learn or score well: {listing(rare)}.")
        if (share := counts.max() / counts.sum()) >= 0.8:
            lines.append(f"One class has {share:.0%} of the rows, so --metric f1 says more than accuracy.")
    if (repeats := _share_of_repeats(problem)) >= 0.4:
        lines.append(f"{repeats:.0%} of the rows repeat another; if they are copies, the score is too high.")
    return lines


def _share_of_repeats(problem: Problem) -> float:
    first = problem.take(np.arange(min(len(problem.y), _ROWS_CHECKED)))
    frame = pd.DataFrame(dict(enumerate(map(np.asarray, [*first.columns.values(), first.y]))))
    return float(np.mean(frame.duplicated()))


def describe_result(summary: dict[str, Any]) -> list[str]:
    """The summary of a fit as aligned lines."""
    metric = _METRIC_NAMES[summary["metric"]]
    if "positive_class" in summary:
        metric += f" of {summary['positive_class']!r}"
    form = ".1%" if "accuracy" in summary["metric"] else ".3f"
    low, high = summary["interval"]
    splits = f"{summary['seeds']} split{'s' * (summary['seeds'] != 1)}, {summary['test_share']:.0%} held out"
    preset = ", paper setting" if summary["preset"] == "paper" else ""
    rows = {
        f"Held-out {metric}": f"{summary['score']:{form}}  (95% interval {low:{form}} to {high:{form}}; {splits})",
        "Linear model": f"{summary['linear_score']:{form}}  (same splits)",
        "Hidden units": f"{summary['hidden_before']} -> {round(summary['hidden'], 1):g}",
        "Parameters": f"{summary['parameters_before']:,} -> {summary['parameters']:,.0f}",
        "Trainer": _TRAINER_NAMES.get(summary["trainer"], summary["trainer"]) + preset,
    }
    if saved := summary.get("saved"):
        units = f"{saved['hidden']} hidden unit{'s' * (saved['hidden'] != 1)}"
        rows["Saved model"] = f"{units}, {saved['parameters']:,} parameters, fitted on all rows"
    rows["Time"] = f"{summary['seconds']:.1f} s"
    width = max(map(len, rows))
    return [f"{name:<{width}}  {value}" for name, value in rows.items()]
