"""The tables that suit a study's runs."""

import pandas as pd

from jswarm.fitting.study import StudyReport
from jswarm.sweeps.ablation import Ablation
from jswarm.sweeps.comparison import compare, rank
from jswarm.sweeps.statistics import WITHOUT, split_table, summarize, varying_columns

# Beyond this, the pairs are too many to read and the bands too many to tell apart.
MOST_METHODS = 12


def divide_settings(runs: pd.DataFrame, report: StudyReport) -> tuple[list[str], list[str]]:
    """Of the settings that vary, those that name a problem and those that name a method."""
    varying = varying_columns(runs, runs.attrs["settings"])
    return [name for name in varying if name in report.blocks], [name for name in varying if name not in report.blocks]


def tabulate(runs: pd.DataFrame, report: StudyReport) -> dict[str, pd.DataFrame]:
    """The summary and, if `report` names a value, whichever comparisons the study allows."""
    within, by = divide_settings(runs, report)
    tables, value, better = {"summary": summarize(runs, by=within + by)}, report.value, report.better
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
