"""Means with their intervals, and medians, over the runs of a sweep's table."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

# The column of an ablation that names the part left out, and its value for the whole method.
WITHOUT, NOTHING = "without", "nothing"

type Names = str | Sequence[str]


def mean_interval(values: ArrayLike, confidence: float = 0.95, *, test_share: float = 0.0) -> tuple[Any, Any, Any]:
    """The mean over the first axis, and the ends of its interval. One run has no interval: its ends are NaN.

    It is Student's interval, lengthened on the side of a long tail by Willink's correction for skew (2005).
    Scores on random splits of one table share rows. For those give `test_share`: the variance is then that of
    Nadeau and Bengio (2003), which does not shrink to nothing as the splits grow in number.
    """
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence}")
    runs = np.asarray(values, dtype=np.float64)
    count, unknown = len(runs), np.full(runs.shape[1:], np.nan)[()]
    if count < 2:
        return runs[0] if count else unknown, unknown, unknown
    mean, deviation = runs.mean(axis=0), runs.std(axis=0, ddof=1)
    below = above = special.stdtrit(count - 1, (1 + confidence) / 2)
    if count > 2 and not test_share:
        cubes = (((runs - mean) / np.where(deviation > 0, deviation, 1)) ** 3).sum(axis=0)
        lean = cubes * np.sqrt(count) / (6 * (count - 1) * (count - 2))
        below, above = _reach(below, lean), _reach(above, -lean)
    error = deviation * np.sqrt(1 / count + test_share / (1 - test_share))
    return mean, mean - below * error, mean + above * error


def _reach(student: float, lean: np.ndarray) -> np.ndarray:
    # Willink's ((1 + 6a(t - a))^(1/3) - 1) / 2a, in a form that is finite at a = 0.
    root = np.cbrt(1 + 6 * lean * (student - lean))
    return np.maximum(student, 3 * (student - lean) / (root**2 + root + 1))


def summarize(
    table: pd.DataFrame, values: Names | None = None, *, by: Names | None = None, confidence: float = 0.95
) -> pd.DataFrame:
    """A row for each setting, with each value's mean, its interval over seeds, and its median.

    Args:
        table: Runs, as `sweep` gives them.
        values: The columns to average. The default is every scalar value.
        by: The columns that tell the rows apart. The default is all the settings; any left out are averaged over.
        confidence: The intervals' coverage.

    Returns:
        The columns `by`, `runs`, `diverged`, and `NAME`, `NAME_low`, `NAME_high` and `NAME_median` for each value.
        Runs that diverged are counted there and left out of the rest.

    Example:
        >>> import pandas as pd
        >>> runs = pd.DataFrame({"seed": [0, 1, 2], "method": "a", "loss": [0.0, 0.0, 6.0]})
        >>> jswarm.summarize(runs, by="method")[["loss", "loss_median"]].values.tolist()
        [[2.0, 0.0]]
    """
    settings = setting_columns(table, by)
    names = scalar_values(table, settings) if values is None else scalar_columns(table, values)
    rows = []
    for setting, runs in split_table(table, settings):
        sound = runs[~has_diverged(runs)]
        row = {**setting, "runs": len(runs), "diverged": len(runs) - len(sound)}
        for name in names:
            # Runs that share a seed are not independent, so each seed counts once.
            per_seed = sound[name].astype(float).groupby(sound["seed"]).mean().dropna()
            row[name], row[f"{name}_low"], row[f"{name}_high"] = mean_interval(per_seed, confidence)
            row[f"{name}_median"] = sound[name].astype(float).median()
        rows.append(row)
    summary = pd.DataFrame(rows)
    summary.attrs["settings"] = settings
    return summary


def require_columns(table: pd.DataFrame, names: Names) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if name not in table.columns:
            raise ValueError(f"the table has no column {name!r}; it has {', '.join(map(str, table.columns))}")
    return listed


def scalar_columns(table: pd.DataFrame, names: Names) -> list[str]:
    listed = require_columns(table, names)
    for name in listed:
        if table[name].dtype.kind not in "biuf":
            raise ValueError(f"the column {name!r} does not hold one number for each run")
    return listed


def scalar_values(table: pd.DataFrame, settings: Sequence[str] = ()) -> list[str]:
    """The columns of single numbers that the function returned."""
    others = {"seed", "diverged", *settings, *table.attrs.get("settings", ())}
    return [name for name in table.columns if name not in others and table[name].dtype.kind in "biuf"]


def array_values(table: pd.DataFrame) -> list[str]:
    """The columns that hold an array for each run."""
    objects = [name for name in table.columns if table[name].dtype == object]
    return [name for name in objects if any(isinstance(cell, np.ndarray) for cell in table[name])]


def setting_columns(table: pd.DataFrame, by: Names | None) -> list[str]:
    """The columns `by`, or else those that the sweep's grid made."""
    require_columns(table, "seed")
    if table.empty:
        raise ValueError("the table has no rows")
    if by is not None:
        return require_columns(table, by)
    if "settings" not in table.attrs:
        raise ValueError("this table does not say which of its columns are settings: name them with by=")
    return [name for name in table.attrs["settings"] if name in table.columns]


def varying_columns(table: pd.DataFrame, names: Sequence[str]) -> list[str]:
    return [name for name in names if table[name].nunique(dropna=False) > 1]


def split_table(table: pd.DataFrame, by: Sequence[str]) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Each setting and its runs, in the table's order."""
    if not by:
        yield {}, table
        return
    for _, runs in table.groupby(list(by), sort=False, dropna=False):
        yield {name: runs[name].iloc[0] for name in by}, runs


def has_diverged(table: pd.DataFrame) -> np.ndarray:
    return table["diverged"].to_numpy(bool) if "diverged" in table.columns else np.zeros(len(table), bool)


def stack_curves(runs: pd.DataFrame, column: str) -> np.ndarray:
    """A column of curves as runs by steps. A short curve keeps its last value."""
    curves = [np.asarray(cell, float) for cell in runs[column]]
    if wrong := [curve.shape for curve in curves if curve.ndim != 1 or not curve.size]:
        raise ValueError(f"{column} must hold curves, one for each run, but holds the shape {wrong[0]}")
    longest = max(map(len, curves))
    return np.stack([np.pad(curve, (0, longest - len(curve)), mode="edge") for curve in curves])


def name_setting(setting: dict[str, Any], spell: Callable[[str], str] = str) -> str:
    """A setting in a few words. Text speaks for itself, and a number needs its name."""
    given = {name: value for name, value in setting.items() if pd.isna(value) is not True}
    if WITHOUT in given:
        given[WITHOUT] = "whole method" if given[WITHOUT] == NOTHING else f"{WITHOUT} {given[WITHOUT]}"
    words = [value if isinstance(value, str) else f"{spell(name)}={value}" for name, value in given.items()]
    return ", ".join(words) or ", ".join(f"{name}=None" for name in setting)
