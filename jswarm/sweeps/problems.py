"""Methods over many problems: the table of a paper's results, and how long each takes to reach a target."""

from collections import Counter
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jswarm.sweeps.comparison import TOO_FEW, UNCLEAR, Better, compare, method_columns, rank, sign_of
from jswarm.sweeps.statistics import (
    Names,
    has_diverged,
    name_setting,
    require_columns,
    scalar_columns,
    setting_columns,
    split_table,
    stack_curves,
)
from jswarm.sweeps.tables import ResultCell

_MARKS = {"better": "+", UNCLEAR: "=", "worse": "-", TOO_FEW: "?"}


def results_table(
    table: pd.DataFrame,
    value: str,
    *,
    better: Better,
    over: Names,
    by: Names | None = None,
    baseline: Any = None,
    statistic: Literal["median", "mean"] = "median",
) -> pd.DataFrame:
    """A row for each problem and a column for each method, for `to_latex` and `to_markdown`.

    Args:
        table: Runs, as `sweep` or `benchmark` gives them.
        value: The column to show. A run that diverged counts as infinitely bad.
        better: Whether a `"lower"` or a `"higher"` value wins. The best of each row is bold.
        over: The columns that name a problem.
        by: The columns that tell the methods apart. The default is all the other settings that vary.
        baseline: A method, as in `compare`. The others are marked `+` where they are clearly better, `-` where clearly
            worse, `?` where the seeds are too few to tell, and else `=`. Holm's correction is over each row.
        statistic: `"median"` with the quartiles, or `"mean"` with the standard deviation.

    Returns:
        The cells, then the counts of the marks, and the mean ranks as `rank` gives them.

    Example:
        >>> grid = {"size": [1.0, 2.0], "shift": {"old": 1.0, "new": 0.0}}
        >>> runs = jswarm.sweep(lambda key, size, shift: size + shift, 6, grid)
        >>> jswarm.results_table(runs, "value", better="lower", over="size", baseline="old")["new"].map(str).tolist()
        ['1 [1, 1] +', '2 [2, 2] +', '2/0/0', '1.00']
    """
    if statistic not in ("median", "mean"):
        raise ValueError(f'statistic must be "median" or "mean", not {statistic!r}')
    scalar_columns(table, value)
    sign, blocks = sign_of(better), require_columns(table, over)
    methods, rows = method_columns(table, by, blocks), {}
    for problem, runs in split_table(table, blocks):
        cells, marks = {}, {}
        if baseline is not None:
            tests = compare(runs, value, better=better, by=methods, baseline=baseline)
            marks = dict(zip(tests["method"], tests["verdict"].map(_MARKS), strict=True))
        for method, own in split_table(runs, methods):
            values = np.where(has_diverged(own), sign * np.inf, own[value].to_numpy(float))
            cells[name_setting(method) or value] = _describe(values[~np.isnan(values)], statistic)
        best = sign * np.nanmin([sign * numbers[0] for numbers in cells.values()])
        rows[", ".join(map(str, problem.values()))] = {
            name: ResultCell(numbers, best, marks.get(name, "")) for name, numbers in cells.items()
        }
    frame = pd.DataFrame(list(rows.values()), index=pd.Index(list(rows), name=", ".join(blocks)), dtype=object)
    counts = {name: Counter(cell.mark for cell in frame[name].dropna()) for name in frame}
    if baseline is not None:
        frame.loc["+/=/-"] = [f"{n['+']}/{n['='] + n['?']}/{n['-']}" * (not n[""]) for n in counts.values()]
    if len(frame.columns) > 1 and sum(len(row) == len(frame.columns) for row in rows.values()) > 1:
        ranks = rank(table, value, better=better, by=methods, over=blocks).set_index("method")["mean_rank"]
        frame.loc["mean rank"] = [f"{ranks[name]:.2f}" for name in frame]
    return frame


def _describe(values: np.ndarray, statistic: str) -> tuple[float, ...]:
    if statistic == "mean":
        with np.errstate(invalid="ignore"):
            return pd.Series(values).mean(), pd.Series(values).std()
    # Interpolating towards an infinity would give NaN.
    numbers = pd.Series(values).clip(-1e300, 1e300).quantile([0.5, 0.25, 0.75]).to_numpy()
    return tuple(np.where(abs(numbers) > 1e290, np.copysign(np.inf, numbers), numbers))


def first_hits(runs: pd.DataFrame, targets: ArrayLike, curve: str, x: str) -> tuple[np.ndarray, np.ndarray]:
    """For each run, the `x` at which `curve` first got to each target (infinite if never), and its last `x`."""
    require_columns(runs, [curve, x])
    levels, hits, ends = np.atleast_1d(targets), [], []
    for losses, spent in zip(stack_curves(runs, curve), stack_curves(runs, x), strict=True):
        best = np.minimum.accumulate(np.where(np.isnan(losses), np.inf, losses))
        hits.append(np.append(spent, np.inf)[np.searchsorted(-best, -levels)])
        ends.append(np.nanmax(spent))
    return np.array(hits), np.array(ends)


def running_time(
    table: pd.DataFrame,
    targets: ArrayLike = 1e-8,
    *,
    by: Names | None = None,
    curve: str = "error_curve",
    x: str = "evaluation_curve",
) -> pd.DataFrame:
    """The expected running time (ERT): the evaluations that it takes to reach a target, restarting after failures.

    It is the evaluations of all runs, each until it reached the target or ended, over the number that reached it.

    Args:
        table: Runs, as `benchmark` gives them, or any sweep's with a curve of losses and one of evaluations.
        targets: One loss to reach, or several.
        by: The columns that tell the rows apart. The default is all the settings.
        curve: The column of losses.
        x: The column of the evaluations spent at each of those.

    Returns:
        The columns `by`, `target`, `runs`, `successes` and `ert`, which is infinite without a success.

    Example:
        >>> import pandas as pd
        >>> runs = pd.DataFrame({"seed": [0, 1], "error_curve": [[5, 0], [5, 4]], "evaluation_curve": [[10, 20]] * 2})
        >>> jswarm.running_time(runs, targets=1, by=[])["ert"].tolist()
        [40.0]
    """
    settings, rows = setting_columns(table, by), []
    for setting, runs in split_table(table, settings):
        hits, ends = first_hits(runs, targets, curve, x)
        for target, times in zip(np.atleast_1d(targets), hits.T, strict=True):
            successes = int(np.isfinite(times).sum())
            expected = np.minimum(times, ends).sum() / successes if successes else np.inf
            rows.append({**setting, "target": target, "runs": len(runs), "successes": successes, "ert": expected})
    times = pd.DataFrame(rows)
    times.attrs["settings"] = [*settings, "target"]
    return times
