"""What is in a table but is not data, and would spoil a score: sums, stand-ins, copies and counters."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from jswarm.data.tables.table import Column, Table

# A number is far if it is this many times as far from the middle as any that is not.
_FAR = 10
_COLUMNS_SUMMED = 8


def without_sums(table: Table, ignored: Collection[str] = ()) -> Table:
    """`table` without its rows of subtotals and totals, which its notes then name."""
    parsed = (table.parse(name)[0] for name in reversed(table.names) if name not in ignored)
    numbers = [values for values in parsed if not np.isnan(values).all()][:_COLUMNS_SUMMED]
    if not numbers:
        return table
    values, rows = np.nan_to_num(np.column_stack(numbers)), np.arange(len(table.frame))
    # Subtotals, then the total of what is left, then a total at the top.
    for direction, soonest in ((1, True), (1, False), (-1, False)):
        rows = np.delete(rows[::direction], _sums(values[rows[::direction]], soonest))[::direction]
    if not len(sums := np.setdiff1d(np.arange(len(values)), rows)):
        return table
    others = f", and {len(sums) - 1:,} more" if len(sums) > 1 else ""
    note = f"Left out as a total of other rows: {table.place(int(sums[0]))}{others}."
    return replace(table, frame=table.frame.take(rows), notes=[*table.notes, note])


def _sums(values: np.ndarray, soonest: bool) -> list[int]:
    """The rows that each add up those since the last, if they go on to the end, as chance does not."""
    found: list[int] = []
    while len(rest := values[found[-1] + 1 if found else 0 :]) > 2:
        sums, largest = np.cumsum(rest[:-1], axis=0), np.maximum.accumulate(np.abs(rest[:-1]), axis=0)
        agree = (np.isclose(rest[1:], sums, rtol=1e-3, atol=0) & (np.abs(rest[1:]) > 1.01 * largest)).sum(axis=1)
        if not (adds_up := 2 * agree >= np.count_nonzero(rest[1:], axis=1).clip(min=1)).any():
            return []
        found.append(len(values) - len(rest) + 1 + int(np.flatnonzero(adds_up)[0 if soonest else -1]))
    return found if len(values) > 5 else []


def usual_range(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest of these numbers, without the few that lie far out, such as 999999 for an age.

    Each different number counts once, so a stand-in is found however common it is, and a column that is mostly
    zeros, or has a long but unbroken tail, keeps all it has.
    """
    distinct = np.unique(values[~np.isnan(values)])
    if (count := len(distinct)) > 2:
        distances = np.abs(distinct - distinct[(count - 1) // 2])
        outer = np.sort(distances)[max(count - max(2, count // 10) - 1, count // 2) :]
        if len(gaps := np.flatnonzero(outer[1:] > _FAR * outer[:-1])):
            distinct = distinct[distances <= outer[gaps[0]]]
    return (float(distinct[0]), float(distinct[-1])) if count else (0.0, 0.0)


def group_copies(columns: Iterable[Column], y: np.ndarray) -> np.ndarray:
    """For each row, the first row of which it is a copy, or itself.

    Rows are no copies where inputs are so coarse that they repeat by chance, or where equal inputs often have
    different targets. New data will hold such repeats too.
    """
    columns, rows = list(columns), np.arange(len(y))
    hashes = sum((_hashed(column, place) for place, column in enumerate(columns)), np.zeros(len(y), np.uint64))
    _, firsts, groups, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    if not 10 <= len(firsts) < len(y) or len(pd.unique(hashes + _hashed(y, -1))) > 1.25 * len(firsts):
        return rows
    # The twins that chance gives each row: were its cells drawn one by one, or, as columns go together, judging
    # by the rows that differ from it in one cell only.
    independent, by_neighbours = np.full(len(firsts), float(len(y))), np.zeros(len(firsts))
    for place, column in enumerate(columns):
        cells = _hashed(column, place)[firsts]
        shares = _totals(cells, np.ones(len(firsts))) / len(firsts)
        independent *= shares
        neighbours = _totals(hashes[firsts] - cells, sizes) - sizes
        by_neighbours += neighbours * shares / np.maximum(1 - shares, 0.1) / len(columns)
    by_chance = sizes @ -np.expm1(-np.maximum(independent, by_neighbours))
    return firsts[groups] if sizes[sizes > 1].sum() > 2.5 * by_chance + 2 else rows


def _hashed(column: Column, place: int) -> np.ndarray:
    return pd.util.hash_array(pd.factorize(column)[0] + (place + 1) * (len(column) + 1))


def _totals(keys: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each key, the summed weight of all that equal it."""
    codes = pd.factorize(keys)[0]
    return np.bincount(codes, weights)[codes]


def find_counters(columns: Mapping[str, Column], y: np.ndarray) -> list[str]:
    """The columns of whole numbers that were handed out to rows, whatever their names. `y` is floats or classes.

    A counter runs one way down the file, and is packed too tightly for measurements, which would coincide. One
    of the two will do where the target is in order along the column, or the column is all that tells copies apart.
    """
    signs = {}
    for name, column in columns.items():
        if isinstance(column, np.ndarray) and all_differ(values := column[~np.isnan(column)], share=0.99):
            packed = np.median(np.diff(np.sort(values))) <= min(3, len(values) / 15)
            signs[name] = int(packed) + (abs(np.sign(np.diff(values)).mean()) > 0.8)
    if not (suspects := [name for name in signs if signs[name]]):
        return []
    if len(pd.unique(group_copies([columns[name] for name in columns if name not in suspects], y))) < 0.9 * len(y):
        return suspects
    return [name for name in suspects if signs[name] == 2 or _in_order(y[np.argsort(columns[name])])]


def all_differ(values: np.ndarray, share: float = 0.9) -> bool:
    """Whether these are many whole numbers, nearly all different."""
    return len(values) >= 10 and (values == values.round()).all() and len(pd.unique(values)) >= share * len(values)


def _in_order(y: np.ndarray) -> bool:
    steps = np.diff(y)
    if y.dtype.kind == "f":
        return bool((steps >= 0).all() or (steps <= 0).all())
    shares = np.bincount(y) / len(y)
    return bool(np.count_nonzero(steps) <= len(shares) - 1 + len(y) * (1 - shares @ shares) / 10)
