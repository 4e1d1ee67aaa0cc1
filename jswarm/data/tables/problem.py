"""What to learn from a table: the target, the task, and the columns that are worth having as inputs."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from unicodedata import normalize

import jax
import numpy as np
import pandas as pd

from jswarm.core.text import listing
from jswarm.data.builtin import BUILT_IN
from jswarm.data.splits import split_groups
from jswarm.data.tables import leaks
from jswarm.data.tables.cells import folded, shared_unit, to_text
from jswarm.data.tables.encoding import MOST_CATEGORIES, Columns, Target
from jswarm.data.tables.files import open_table, position_name
from jswarm.data.tables.table import Column, Dialect, Table

TASKS = ("classification", "regression")
MOST_CLASSES = 1000
_MOST_GUESSED_CLASSES, _RARE_CLASS = 20, 5
_IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|idx|index|key|no|nr|number|code|serial|row)\.?$|^unnamed)|[a-z]I[dD]$")


@dataclass(frozen=True, eq=False)
class Problem:
    """Inputs and targets, parsed but not yet encoded. `y` holds class numbers or the values to predict."""

    columns: Columns
    y: np.ndarray
    target: Target
    dialect: Dialect = Dialect()
    name: str = "the table"
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def counts(self) -> np.ndarray | None:
        """The rows in each class, or None for a regression."""
        return None if self.target.labels is None else np.bincount(self.y, minlength=len(self.target.labels))

    @property
    def strata(self) -> np.ndarray:
        """What a split shares out evenly: the classes, if there are any."""
        return np.zeros(len(self.y), np.int32) if self.target.labels is None else self.y.astype(np.int32)

    @cached_property
    def originals(self) -> np.ndarray:
        """For each row, the row that it is a copy of, or itself. No split parts the two."""
        return leaks.group_copies(self.columns.values(), self.y)

    def split(self, seed: int) -> tuple["Problem", "Problem"]:
        """The training and test parts for a seed."""
        order, training = jax.device_get(split_groups(jax.random.key(seed), self.strata, self.originals))
        return self._take(order[:training]), self._take(order[training:])

    def _take(self, rows: np.ndarray) -> "Problem":
        return replace(self, columns={name: cells.take(rows) for name, cells in self.columns.items()}, y=self.y[rows])

    def describe(self) -> list[str]:
        """What was read, what was left out, and what to know before trusting a score."""
        target, counts = self.target, self.counts
        task = target.task if target.labels is None else f"{target.task}, {len(target.labels)} classes"
        inputs = f"{len(self.columns):,} input{'s' * (len(self.columns) != 1)}"
        lines = [f"Read {self.name}: {len(self.y):,} rows, {inputs}, target {target.name!r} ({task})."]
        for reason in dict.fromkeys(self.left_out.values()):
            lines.append(f"Left out ({reason}): {listing([n for n, why in self.left_out.items() if why == reason])}.")
        if text := {name: cells for name, cells in self.columns.items() if isinstance(cells, pd.Series)}:
            lines.append(f"Taken as categories: {listing(list(text))}.")
        if many := [name for name, cells in text.items() if cells.nunique() > MOST_CATEGORIES]:
            lines.append(f"Only the {MOST_CATEGORIES} commonest categories are told apart in {listing(many)}.")
        far = {name: cells[_far(np.asarray(cells))] for name, cells in self.columns.items() if name not in text}
        if found := [f"{name!r} has {_counted(cells)}" for name, cells in far.items() if len(cells)]:
            more = f", and {len(found) - 4} more columns" * (len(found) > 4)
            lines.append(f"Far values are clipped: {'; '.join(found[:4])}{more}. --missing makes one a gap.")
        lines += self.notes
        if target.labels is not None and counts is not None:
            if rare := [label for label, count in zip(target.labels, counts, strict=True) if count < _RARE_CLASS]:
                lines.append(f"Classes with under {_RARE_CLASS} rows, too few to learn or score well: {listing(rare)}.")
            if (share := counts.max() / counts.sum()) >= 0.8:
                lines.append(f"One class has {share:.0%} of the rows, so --metric f1 says more than accuracy.")
        if copies := len(self.y) - len(pd.unique(self.originals)):
            lines.append(f"Rows that copy another, and stay on its side of each split: {copies:,}.")
        return lines


def _far(values: np.ndarray) -> np.ndarray:
    low, high = leaks.usual_range(values)
    return (values < low) | (values > high)


def _counted(values: Column) -> str:
    shown = listing([to_text(value) for value in pd.unique(values)], most=3)
    return f"{shown} in {len(values):,} row{'s' * (len(values) != 1)}"


def read_problem(
    source: str | Path,
    *,
    folder: Path = Path(),
    target: str | None = None,
    task: str | None = None,
    ignore: Collection[str] = (),
    keep: Collection[str] = (),
    **reading: Any,
) -> Problem:
    """Set out the problem in a built-in set or a table file. Columns are given by name, or by number from 1.

    `reading` holds the options of `open_table`.
    """
    path = folder / source
    path = path if path.exists() and not path.is_dir() else BUILT_IN.get(str(source).lower(), path)
    if not path.exists():
        raise FileNotFoundError(f"there is no file {str(path)!r}; the built-in tables are {' and '.join(BUILT_IN)}")
    table = open_table(path, **reading)
    if len(table.names) < 2:
        raise ValueError(f"the table has one column, {listing(table.names)}; if it should have more, pass --separator")
    ignored, kept = ({_resolve(table, name) for name in names} for names in (ignore, keep))
    name = _last_column(table, ignored) if target is None else _resolve(table, target)
    table = leaks.without_sums(table, ignored)
    notes = list(table.notes)
    rows, y, described = _read_target(table, name, task, notes)
    if described.labels is None and name not in kept and 0 < (far := _far(y)).mean() <= 0.1:
        notes.append(f"Left out for a far target: {_counted(y[far])}; --keep {name!r} keeps such rows.")
        rows, y = rows[~far], y[~far]

    columns = {other: table.numbers_or_text(other) for other in table.names if other not in {name, *ignored}}
    columns = columns if len(rows) == len(table.frame) else {other: columns[other].take(rows) for other in columns}
    left_out = {other: "as asked" for other in table.names if other in ignored}
    # Copies would hide that the cells of a column all differ.
    distinct = pd.unique(leaks.group_copies(columns.values(), y))
    originals = columns if len(distinct) == len(y) else {other: columns[other].take(distinct) for other in columns}
    for other, column in columns.items():
        # Dropping the unit would be no fix: nothing would notice grams in a file to predict on.
        if isinstance(column, pd.Series) and column.nunique() > 10 and (unit := shared_unit(column)):
            notes.append(f"{other!r} is text, as its cells end in {unit!r}; remove that to use it as numbers.")
        if other not in kept and (reason := _why_useless(table, other, originals[other])):
            left_out[other] = reason
    # Nobody means the only input as a counter.
    if len(inputs := {other: originals[other] for other in columns if other not in left_out}) > 1:
        left_out |= {other: "a counter" for other in leaks.find_counters(inputs, y[distinct]) if other not in kept}
    if not (columns := {other: column for other, column in columns.items() if other not in left_out}):
        reasons = "; ".join(f"{other!r} is {reason}" for other, reason in list(left_out.items())[:5])
        raise ValueError(f"no column is left as an input ({reasons}); --keep keeps one")
    return Problem(columns, y, described, table.as_written(), str(source), left_out, notes)


def _resolve(table: Table, wanted: str) -> str:
    if (name := table.find(wanted)) is not None:
        return name
    if wanted.isdecimal() and 1 <= int(wanted) <= len(table.names):
        return table.names[int(wanted) - 1]
    named = f"one of {listing(table.names, most=20)}, or " if table.dialect.has_header else ""
    raise ValueError(f"there is no column {wanted!r}; give {named}a number from 1 to {len(table.names)}")


def _last_column(table: Table, ignored: Collection[str]) -> str:
    for name in reversed(table.names):
        if name not in ignored and not _is_margin(table, name):
            return name
    raise ValueError("the table has no column to predict")


def _is_unnamed(table: Table, name: str) -> bool:
    return name == position_name(table.frame.columns.get_loc(name))


def _is_margin(table: Table, name: str) -> bool:
    """Whether a column has no name and few cells, like the strays to the right of a spreadsheet."""
    return _is_unnamed(table, name) and table.text(name).notna().mean() < 0.1


def _read_target(table: Table, name: str, task: str | None, notes: list[str]) -> tuple[np.ndarray, np.ndarray, Target]:
    """The rows that have a target, its values there, and its description."""
    if task not in (None, *TASKS):
        raise ValueError(f"the task is {' or '.join(TASKS)}, not {task!r}")
    text = table.text(name)
    if task == "classification":
        column: Column = text
    else:
        column = table.numbers(name) if task == "regression" else table.numbers_or_text(name)
    known = np.flatnonzero(pd.notna(column))
    if not len(known):
        raise ValueError(f"the target {name!r} is empty; choose another with --target")
    if len(gaps := table.spelled(name)[np.asarray(pd.isna(column))].fillna("")):
        advice = "; --not-missing makes such a word a class" if gaps.str.contains("[A-Za-z]").any() else ""
        notes.append(f"Left out for having no target: {_counted(gaps)}{advice}.")
    column, text = column.take(known), text.take(known)
    distinct = len(pd.unique(column))
    if distinct == 1:
        raise ValueError(f"the target {name!r} has a single class, {text.iloc[0]!r}, so there is nothing to learn")
    if isinstance(column, np.ndarray):
        few = 2 < distinct <= min(_MOST_GUESSED_CLASSES, len(known) / 4) and (column == column.round()).all()
        # Class codes start at 0 or 1, or have gaps. An unbroken run such as 3 to 8 is a rating or a count.
        scale = distinct >= 5 and np.ptp(column) + 1 == distinct and column.min() not in (0, 1)
        if few and task is None:
            guess, other = ("amounts", "classification") if scale else ("classes", "regression")
            notes.append(f"The target's {distinct} whole numbers are taken as {guess}; --task {other} overrides.")
        if task == "regression" or (distinct > 2 and (scale or not few)):
            return known, column, Target(name)
    if distinct > min(MOST_CLASSES, max(2, len(known) / 2)):
        raise ValueError(
            f"the target {name!r} has {distinct:,} different values in {len(known):,} rows, too many for classes; "
            "choose another with --target"
        )
    y, labels = _classes(text, notes)
    if len(labels) == 1:
        raise ValueError(f"the target {name!r} has a single class, {labels[0]!r}, so there is nothing to learn")
    return known, y, Target(name, labels)


def _classes(text: pd.Series, notes: list[str]) -> tuple[np.ndarray, list[str]]:
    """Class numbers and the labels as they were written. Whole numbers sort by value, and 1.0 is 1."""
    counts = text.value_counts()
    whole = {spelling: re.fullmatch(r"([-+]?\d{1,18})([.,]0*)?", spelling) for spelling in counts.index}
    keys: dict[str, Any] = {spelling: (int(match[1]), match[1]) for spelling, match in whole.items() if match}
    if len(keys) < len(whole):
        commonest = {folded(spelling): spelling for spelling in reversed(counts.index)}
        for spelling, count in counts.items():
            # `a` can be a class beside `A`, but a rare spelling is a slip.
            usual = commonest[folded(spelling)]
            slip = count <= counts[usual] / 10 or normalize("NFC", spelling) == normalize("NFC", usual)
            keys[spelling] = usual if slip else spelling
            if spelling != usual:
                notes.append(f"{spelling!r} is taken {'for' if slip else 'as another class than'} {usual!r}.")
    labels = {keys[spelling]: spelling for spelling in reversed(counts.index)}
    ordered = {key: number for number, key in enumerate(sorted(labels))}
    return text.map({spelling: ordered[key] for spelling, key in keys.items()}).to_numpy(int), [
        labels[key] for key in ordered
    ]


def _why_useless(table: Table, name: str, column: Column) -> str | None:
    present = column[pd.notna(column)]
    if not len(present) or _is_margin(table, name):
        return "empty" if not len(present) else "almost empty"
    if isinstance(present, pd.Series):
        distinct = present.nunique()
        # One word and gaps is a tick box, which does carry something.
        if distinct == 1 and len(present) == len(column):
            return "constant"
        return f"text with {distinct:,} different values" if distinct > len(present) / 2 else None
    if present.min() == present.max():
        return "constant"
    return _why_identifier(table, name, present) if leaks.all_differ(present) else None


def _why_identifier(table: Table, name: str, values: np.ndarray) -> str | None:
    """Identifiers are left out since files are often sorted by class, which they then give away."""
    leading = name == table.names[0]
    anonymous = leading and _is_unnamed(table, name)
    rising = bool((np.diff(values) > 0).all())
    gapless = len(pd.unique(values)) == len(values) == np.ptp(values) + 1
    if (gapless and (values.min() in (0, 1) or (leading and rising))) or (
        anonymous and (rising or table.dialect.has_header)
    ):
        return "a row number"
    if _IDENTIFIER_NAME.search(name) or (anonymous and np.median(values) >= 10_000):
        return "an identifier"
    return None
