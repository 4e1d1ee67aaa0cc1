"""Which setting is better: paired tests, win counts and ranks."""

import itertools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from jswarm.sweeps.statistics import (
    Names,
    has_diverged,
    mean_interval,
    name_setting,
    require_columns,
    scalar_columns,
    setting_columns,
    split_table,
    varying_columns,
)

type Better = Literal["lower", "higher"]
UNCLEAR, TOO_FEW = "no clear difference", "too few seeds"


def holm(p_values: ArrayLike) -> np.ndarray:
    """Holm's step-down correction: the chance of any false finding among them all stays below the level used."""
    raw = np.asarray(p_values, dtype=float)
    order = np.argsort(raw)
    adjusted = np.empty_like(raw)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1)))
    return adjusted


def compare(
    table: pd.DataFrame,
    value: str,
    *,
    better: Better,
    by: Names | None = None,
    baseline: Any = None,
    within: Names = (),
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Compare methods seed by seed, with Wilcoxon's signed-rank test and Holm's correction.

    Args:
        table: Runs, as `sweep` gives them.
        value: The column to compare.
        better: Whether a `"lower"` or a `"higher"` value wins.
        by: The columns that tell the methods apart. The default is all the settings that vary, apart from `within`.
        baseline: The method that the others are compared with: its value of `by`, or a dict of its settings. The
            default is to compare every pair.
        within: Columns, such as the data set, for each of whose values there is a comparison of its own.
        confidence: The coverage of the differences' intervals. Verdicts are at the level `1 - confidence`.

    Returns:
        A row for each comparison: `method`, `baseline`, the mean `difference` (method minus baseline) with its
        interval, the method's `wins`, `ties` and `losses`, `p`, `p_holm`, corrected over all rows, and the test's
        `verdict`: "better", "worse", "no clear difference", or "too few seeds" where even winning every seed would
        not have been clear. A run that diverged loses to any that did not, and is left out of the mean.

    Example:
        >>> runs = jswarm.sweep(lambda key, shift: jax.random.uniform(key) + shift, 6, {"shift": [1.0, 0.0]})
        >>> jswarm.compare(runs, "value", better="lower")[["method", "wins", "verdict"]].values.tolist()
        [['shift=0.0', 6, 'better']]
    """
    sign, blocks = sign_of(better), require_columns(table, within)
    methods = method_columns(table, by, blocks)
    rows = []
    for block, runs in split_table(table, blocks):
        settings, costs = _costs(runs, value, sign, methods, [])
        pairs = itertools.combinations(range(len(settings)), 2)
        if baseline is not None:
            first = _find_baseline(settings, baseline, methods)
            pairs = ((first, other) for other in range(len(settings)) if other != first)  # type: ignore[assignment]
        for base, method in pairs:
            names = {"method": name_setting(settings[method]), "baseline": name_setting(settings[base])}
            both = costs[[method, base]].dropna().to_numpy()
            if not len(both):
                raise ValueError(f"{names['method']} and {names['baseline']} share no seed, so they cannot be paired")
            # A setting of the user's may be called `method` too.
            kept = {f"{name}_setting" if name in names else name: label for name, label in block.items()}
            rows.append({**kept, **names, **_paired_test(both[:, 0], both[:, 1], sign, confidence)})
    if not rows:
        raise ValueError("a comparison needs at least two methods")
    comparisons = pd.DataFrame(rows)
    comparisons.attrs["settings"] = blocks
    direction, adjusted = comparisons.pop("verdict"), holm(comparisons["p"])
    # Winning all of n seeds has a chance of 2 / 2^n, and nothing is rarer.
    hopeless = holm(2.0 ** (1 - comparisons[["wins", "ties", "losses"]].sum(axis=1))) >= 1 - confidence
    verdict = np.select([adjusted < 1 - confidence, hopeless], [direction, TOO_FEW], UNCLEAR)
    return comparisons.assign(p_holm=adjusted, verdict=verdict)


def rank(table: pd.DataFrame, value: str, *, better: Better, by: Names | None = None, over: Names = ()) -> pd.DataFrame:
    """The methods' mean ranks, best first, with Friedman's test of whether they differ at all.

    Args:
        table: Runs, as `sweep` gives them.
        value: The column to rank by.
        better: Whether a `"lower"` or a `"higher"` value ranks first.
        by: The columns that tell the methods apart. The default is all the settings that vary, apart from `over`.
        over: Columns, such as the data set, on each of whose values the methods are ranked by their median over
            seeds. The default is to rank them on each seed.

    Returns:
        `method`, `mean_rank`, and in every row `friedman_p` and Nemenyi's `critical_difference`: mean ranks that
        lie further apart differ at the 5% level. A run that diverged counts as the worst possible.

    Example:
        >>> runs = jswarm.sweep(lambda key, shift: jax.random.uniform(key) + shift, 6, {"shift": [1.0, 0.0]})
        >>> jswarm.rank(runs, "value", better="lower")[["method", "mean_rank"]].values.tolist()
        [['shift=0.0', 1.0], ['shift=1.0', 2.0]]
    """
    blocks = require_columns(table, over)
    settings, costs = _costs(table, value, sign_of(better), method_columns(table, by, blocks), blocks)
    if blocks:
        costs = costs.groupby(level="block").median()
    ranks = stats.rankdata(costs.dropna(), axis=1)
    count, methods = ranks.shape
    if count < 2 or methods < 2:
        raise ValueError("ranking needs at least two methods, and two seeds or problems on which all of them ran")
    # This form of the statistic allows for ties, and unlike SciPy's takes two methods.
    centred = ranks - (methods + 1) / 2
    statistic = (methods - 1) * np.sum(centred.sum(axis=0) ** 2) / (np.sum(centred**2) or 1)
    spread = stats.studentized_range.ppf(0.95, methods, np.inf) * np.sqrt(methods * (methods + 1) / (12 * count))
    ranking = pd.DataFrame({"method": map(name_setting, settings), "mean_rank": ranks.mean(axis=0)})
    ranking = ranking.assign(friedman_p=stats.chi2.sf(statistic, methods - 1), critical_difference=spread)
    return ranking.sort_values("mean_rank", kind="stable", ignore_index=True)


def sign_of(better: str) -> int:
    """The factor that turns a value into a cost."""
    if better not in ("lower", "higher"):
        raise ValueError(f"better must be 'lower' or 'higher', not {better!r}")
    return 1 if better == "lower" else -1


def method_columns(table: pd.DataFrame, by: Names | None, blocks: list[str]) -> list[str]:
    columns = [name for name in setting_columns(table, by) if name not in blocks]
    return varying_columns(table, columns) if by is None else columns


def _costs(
    table: pd.DataFrame, value: str, sign: int, methods: list[str], blocks: list[str]
) -> tuple[list[dict[str, Any]], pd.DataFrame]:
    """The methods, and a column of costs for each by block and seed: infinite if diverged, NaN if not run."""
    scalar_columns(table, value)
    table = table.reset_index(drop=True)
    cost = pd.Series(np.where(has_diverged(table), np.inf, sign * table[value].to_numpy(float)))
    block = table.groupby(blocks, sort=False, dropna=False).ngroup() if blocks else np.zeros(len(table), int)
    cost.index = pd.MultiIndex.from_arrays([block, table["seed"]], names=["block", "seed"])
    settings, columns = [], []
    for setting, runs in split_table(table, methods):
        settings.append(setting)
        columns.append(cost.iloc[runs.index])
        if columns[-1].index.has_duplicates:
            others = varying_columns(runs, [name for name in table.attrs.get("settings", ()) if name in runs.columns])
            loose = ", ".join(name for name in others if name not in blocks) or "the column that tells them apart"
            raise ValueError(f"{name_setting(setting)} has several runs of one seed: add {loose} to the comparison")
    return settings, pd.concat(columns, axis=1, ignore_index=True)


def _find_baseline(settings: list[dict[str, Any]], baseline: Any, methods: list[str]) -> int:
    def matches(setting: dict[str, Any]) -> bool:
        if isinstance(baseline, Mapping):
            return all(_equal(setting.get(name), value) for name, value in baseline.items())
        return _equal(name_setting(setting), baseline) or (len(methods) == 1 and _equal(setting[methods[0]], baseline))

    found = [place for place, setting in enumerate(settings) if matches(setting)]
    if len(found) != 1:
        raise ValueError(f"the baseline {baseline!r} must be exactly one of: {'; '.join(map(name_setting, settings))}")
    return found[0]


def _equal(label: Any, wanted: Any) -> bool:
    return pd.isna(label) is True if wanted is None else np.array_equal(label, wanted)


def _paired_test(method: np.ndarray, baseline: np.ndarray, sign: int, confidence: float) -> dict[str, Any]:
    excess = np.subtract(method, baseline, out=np.zeros_like(method), where=method != baseline)
    finite = np.isfinite(method) & np.isfinite(baseline)
    mean, low, high = mean_interval(sign * excess[finite], confidence)
    # One more test row right is the same difference in every pair, but float32 rounds each in its own way.
    mantissa, exponent = np.frexp(np.nan_to_num(excess, posinf=1e300, neginf=-1e300))
    rounded = np.ldexp(mantissa.round(4), exponent)[excess != 0]
    return {
        "difference": mean,
        "difference_low": low,
        "difference_high": high,
        "wins": int(np.sum(excess < 0)),
        "ties": int(np.sum(excess == 0)),
        "losses": int(np.sum(excess > 0)),
        "p": stats.wilcoxon(rounded).pvalue if len(rounded) > 1 else 1.0,
        # The side that the test itself favours, which a few large differences cannot turn as they can the mean.
        "verdict": "better" if np.sign(rounded) @ stats.rankdata(abs(rounded)) < 0 else "worse",
    }
