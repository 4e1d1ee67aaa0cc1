"""`jswarm fit` for a table: read it, score training on held-out rows, and save a model fitted on all of them."""

import time
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jswarm.artifacts.spreadsheet import write_csv
from jswarm.artifacts.table_model import TableModel
from jswarm.cli.fit_options import FitOptions, FitReport, TableOptions
from jswarm.cli.table_report import describe_problem, describe_result
from jswarm.cli.terminal import note, progress_bar
from jswarm.data.splits import TEST_SHARE
from jswarm.data.tables.files import open_table
from jswarm.data.tables.problem import Problem, pose
from jswarm.data.tables.table import Source
from jswarm.fitting import scoring
from jswarm.fitting.table_evaluation import Trial, evaluate, interval
from jswarm.fitting.table_settings import Settings, default_seeds, settle
from jswarm.fitting.table_training import train_models


def fit_table(path: Path, options: FitOptions, asked: TableOptions, out: Path | None) -> FitReport:
    """Do the whole job, and fill `out`, if given, with the model, its scores and plots."""
    started = time.perf_counter()
    if options.model not in (None, "mlp"):
        raise ValueError(f"the model for a table is mlp, not {options.model!r}")
    problem, source = _read(path, asked)
    settings = settle(
        problem,
        hidden=asked.hidden,
        trainer=options.trainer,
        preset=options.preset,
        steps=options.steps,
        metric=asked.metric,
    )
    for line in describe_problem(options.source, problem):
        note(line)
    seeds = range(options.seed, options.seed + (options.seeds or default_seeds(problem)))
    with progress_bar("Training and pruning", len(seeds)) as show:
        trials = evaluate(problem, settings, seeds, show)
    summary = _summarize(problem, settings, trials) | {"seed": options.seed}
    if out:
        with progress_bar("Fitting on all rows", None):
            model = train_models([problem], [options.seed], settings)[0].model
        replace(model, source=source).write(out)
        _write_splits(trials, seeds, out)
        _draw(trials, model, settings.metric, out)
        summary["saved"] = {"hidden": model.hidden, "parameters": model.parameters}
    summary["seconds"] = round(time.perf_counter() - started, 2)
    return FitReport(summary, describe_result(summary))


def _read(path: Path, asked: TableOptions) -> tuple[Problem, Source]:
    table = open_table(path, **asdict(asked.reading))
    problem = pose(table, target=asked.target, task=asked.task, ignore=asked.ignore, keep=asked.keep)
    return problem, Source(table.names, table.has_header, asked.reading.missing)


def _summarize(problem: Problem, settings: Settings, trials: list[Trial]) -> dict[str, Any]:
    models = [trial.trained.model for trial in trials]
    counts, labels = problem.counts, problem.target.labels
    summary = {
        "task": problem.target.task,
        "rows": len(problem.y),
        "features": len(problem.columns),
        "inputs": list(problem.columns),
        "left_out": problem.left_out,
        "target": problem.target.name,
        "classes": labels,
        "seeds": len(trials),
        "test_share": TEST_SHARE,
        "metric": settings.metric,
        "score": float(np.mean([trial.score for trial in trials])),
        "interval": interval(trials, settings.metric, counts),
        "linear_score": float(np.mean([trial.linear_score for trial in trials])),
        "hidden_before": settings.hidden,
        "hidden": float(np.mean([model.hidden for model in models])),
        "parameters_before": settings.parameters,
        "parameters": float(np.mean([model.parameters for model in models])),
        "trainer": settings.program.trainer,
        "preset": settings.program.preset,
    }
    if labels and counts is not None and settings.metric == "f1" and len(labels) == 2:
        summary["positive_class"] = labels[scoring.rarer_class(counts)]
    return summary


def _write_splits(trials: list[Trial], seeds: range, out: Path) -> None:
    rows = [
        {
            "seed": seed,
            "score": trial.score,
            "linear_score": trial.linear_score,
            "hidden": trial.trained.model.hidden,
            "parameters": trial.trained.model.parameters,
        }
        for seed, trial in zip(seeds, trials, strict=True)
    ]
    write_csv(pd.DataFrame(rows), out / "splits.csv")


def _draw(trials: list[Trial], model: TableModel, metric: str, out: Path) -> None:
    from jswarm.plots import fits as fit_plots  # Matplotlib takes long to import, and most runs draw nothing.

    by_width = defaultdict(list)
    for trial in trials:
        for width, score in trial.score_by_width.items():
            by_width[width].append(score)
    linear = float(np.mean([trial.linear_score for trial in trials]))
    fit_plots.plot_score_by_width(by_width, model.hidden, linear, metric).savefig(out / "widths.png")

    losses = np.stack([trial.trained.losses for trial in trials])
    widths = np.stack([trial.trained.widths for trial in trials])
    fit_plots.plot_training(losses, widths).savefig(out / "convergence.png")

    truth = np.concatenate([trial.truth for trial in trials])
    predicted = np.concatenate([trial.predicted for trial in trials])
    if model.target.labels is None:
        errors = fit_plots.plot_residuals(truth, predicted, model.target.name)
    else:
        errors = fit_plots.plot_confusion(truth, predicted, model.target.labels)
    errors.savefig(out / "errors.png")
