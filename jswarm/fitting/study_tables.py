"""The tables that suit a study's runs."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd

from jswarm.fitting.study import Study, StudyReport, refuse_unknown
from jswarm.sweeps.ablation import Ablation
from jswarm.sweeps.comparison import compare, rank
from jswarm.sweeps.plan import plan_group
from jswarm.sweeps.settings import expand_grid, group_settings
from jswarm.sweeps.statistics import WITHOUT, scalar_values, split_table, summarize, varying_columns

# Beyond this, the pairs are too many to read and the bands too many to tell apart.
MOST_METHODS = 12


def divide_settings(runs: pd.DataFrame, report: StudyReport) -> tuple[list[str], list[str]]:
    """Of the settings that vary, those that name a problem and those that name a method."""
    varying = varying_columns(runs, runs.attrs["settings"])
    return [name for name in varying if name in report.blocks], [name for name in varying if name not in report.blocks]


def tabulate(runs: pd.DataFrame, study: Study) -> dict[str, pd.DataFrame]:
    """The summary and, if the report names a value, whichever comparisons the study allows."""
    report = study.report
    within, by = divide_settings(runs, report)
    if study.suite:
        # Its tables by function are among `results_files`.
        return {"summary": summarize(runs, "targets", by=[name for name in within + by if name != "function"])}
    summary, names = summarize(runs, by=within + by), scalar_values(runs)
    summary = summary.drop(
        columns=[f"{name}_median" for name in names if summary[name].equals(summary[f"{name}_median"])]
    )
    tables, value, better = {"summary": summary}, report.value, report.better
    if value is None:
        return tables
    if WITHOUT in by:
        others = [name for name in within + by if name != WITHOUT]
        return tables | {"ablation": Ablation(runs, others).effects(value, better=better)}
    methods = len(list(split_table(runs, by)))
    crossed = len(tables["summary"]) == methods * len(list(split_table(runs, within)))
    if methods > 1 and (report.baseline is not None or (crossed and methods <= MOST_METHODS)):
        tables["comparison"] = compare(runs, value, better=better, baseline=report.baseline, within=within)
    if methods > 2 and crossed and (within or runs["seed"].nunique() > 1):
        tables["ranks"] = rank(runs, value, better=better, over=within)
    return tables


def check_report(study: Study, function: Callable[..., Any]) -> None:
    """Refuses, before any run, a value that the function does not return or a baseline that is not in the grid."""
    report = study.report
    if report.value is None:
        return
    settings = expand_grid(study.grids, static=study.static)
    first = group_settings(settings, study.static, study.traced)[0]
    if traced := plan_group(
        function, first, settings, np.zeros(1, np.uint32), None, bool(study.workers)
    ).workload.traced:
        outputs = zip(traced.shapes.names, jax.tree.leaves(traced.shapes), strict=True)
        refuse_unknown([report.value], [name for name, array in outputs if not array.shape], "a run's result")
    if report.baseline is not None and not study.ablation:
        blank = pd.DataFrame([{name: item.label for name, item in setting.items()} for setting in settings])
        blank.attrs["settings"] = list(blank.columns)
        within, by = divide_settings(blank, report)
        if by:
            blank = blank.assign(seed=0, **{report.value: 0.0})
            compare(blank, report.value, better=report.better, baseline=report.baseline, within=within)
