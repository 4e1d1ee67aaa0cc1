"""What to learn from a table: the target, the task, and the columns that are worth having as inputs."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import jax
import numpy as np
import pandas as pd

from jswarm.core.text import listing
from jswarm.data.splits import split_rows
from jswarm.data.tables.cells import shared_unit
from jswarm.data.tables.encoding import MOST_CATEGORIES, Columns, Target, take_rows
from jswarm.data.tables.files import position_name
from jswarm.data.tables.table import Table

TASKS = ("classification", "regression")
MOST_CLASSES = 1000
_MOST_GUESSED_CLASSES = 20
_IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|idx|index|key|no|nr|number|code|serial|row)\.?$|^unnamed)|[a-z]I[dD]$")


@dataclass(frozen=True, eq=False)
class Problem:
    """Inputs and targets, parsed but not yet encoded. `y` holds class numbers or the values to predict."""

    columns: Columns
    y: np.ndarray
    target: Target
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def counts(self) -> np.ndarray | None:
        """The rows in each class, or None for a regression."""
        return None if self.target.labels is None else np.bincount(self.y, minlength=len(self.target.labels))

    def take(self, rows: np.ndarray) -> "Problem":
        """The same problem on some of its rows."""
        return Problem(take_rows(self.columns, rows), self.y[rows], self.target)

    def split(self, seed: int) -> tuple["Problem", "Problem"]:
        """The training and test parts for a seed, with classes stratified."""
        strata = np.zeros(len(self.y)) if self.target.labels is None else self.y
        train, test = split_rows(jax.random.key(seed), strata.astype(np.int32))
        return self.take(np.asarray(train)), self.take(np.asarray(test))


def pose(
    table: Table,
    *,
    target: str | None = None,
    task: str | None = None,
    ignore: Collection[str] = (),
    keep: Collection[str] = (),
) -> Problem:
    """Set out the problem in a table. Columns are given by name, or by number from 1."""
    if len(table.names) < 2:
        raise ValueError(f"the table has one column, {listing(table.names)}; if it should have more, pass --separator")
    ignored, kept = ({_resolve(table, name) for name in names} for names in (ignore, keep))
    name = _last_column(table, ignored) if target is None else _resolve(table, target)
    notes = list(table.notes)
    known, y, described = _read_target(table, name, task, notes)
    if unknown := len(table.frame) - len(known):
        notes.append(f"Rows left out because they have no target: {unknown:,}.")

    columns, left_out, counters = {}, {}, []
    for other in table.names:
        if other in ignored:
            left_out[other] = "as asked"
        elif other != name:
            column = table.numbers_or_text(other)
            # Dropping the unit would be no fix: nothing would notice grams in a file to predict on.
            if isinstance(column, pd.Series) and column.nunique() > 10 and (unit := shared_unit(column)):
                notes.append(f"{other!r} is text, as its cells end in {unit!r}; remove that to use it as numbers.")
            if other not in kept and (reason := _why_useless(table, other, column)):
                left_out[other] = reason
                counters += [other] if reason == "a row number" else []
            else:
                columns[other] = column.take(known) if unknown else column
    if not columns:
        reasons = "; ".join(f"{other!r} is {reason}" for other, reason in list(left_out.items())[:5])
        raise ValueError(f"no column is left as an input ({reasons})" + ("; use one with --keep" if counters else ""))
    for other, column in columns.items():
        if isinstance(column, pd.Series) and (count := column.nunique()) > MOST_CATEGORIES:
            notes.append(f"{other!r} has {count:,} categories; the {MOST_CATEGORIES} commonest are told apart.")
    return Problem(columns, y, described, left_out, notes)


def _resolve(table: Table, wanted: str) -> str:
    if (name := table.find(wanted)) is not None:
        return name
    if wanted.isdecimal() and 1 <= int(wanted) <= len(table.names):
        return table.names[int(wanted) - 1]
    named = f"one of {listing(table.names, most=20)}, or " if table.has_header else ""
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
        column: np.ndarray | pd.Series = text
    else:
        column = table.numbers(name) if task == "regression" else table.numbers_or_text(name)
    known = np.flatnonzero(pd.notna(column))
    if not len(known):
        raise ValueError(f"the target {name!r} is empty; choose another with --target")
    column, text = column.take(known), text.take(known)
    distinct = len(pd.unique(column))
    if distinct == 1:
        raise ValueError(f"the target {name!r} has a single class, {text.iloc[0]!r}, so there is nothing to learn")
    if isinstance(column, np.ndarray):
        few = 2 < distinct <= min(_MOST_GUESSED_CLASSES, len(known) / 4) and _is_whole(column)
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
    codes, spellings = pd.factorize(text)
    whole = [re.fullmatch(r"([-+]?\d{1,18})([.,]0*)?", spelling) for spelling in spellings]
    keys = [(int(match[1]), match[1]) for match in whole if match] if all(whole) else list(spellings)
    ordered = sorted(set(keys))
    labels = [spellings[keys.index(key)] for key in ordered]
    by_folded = defaultdict(list)
    for label in labels:
        by_folded[label.casefold()].append(label)
    notes += [f"{listing(alike)} are taken as different classes." for alike in by_folded.values() if len(alike) > 1]
    return np.array([ordered.index(key) for key in keys])[codes], labels


def _is_whole(values: np.ndarray) -> bool:
    return bool((values == np.round(values)).all())


def _why_useless(table: Table, name: str, column: np.ndarray | pd.Series) -> str | None:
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
    return _why_identifier(table, name, present) if _is_whole(present) else None


def _why_identifier(table: Table, name: str, values: np.ndarray) -> str | None:
    """Identifiers are left out since files are often sorted by class, which they then give away."""
    distinct = len(pd.unique(values))
    if len(values) < 10 or distinct < 0.9 * len(values):
        return None
    leading = name == table.names[0]
    anonymous = leading and _is_unnamed(table, name)
    rising = bool((np.diff(values) > 0).all())
    gapless = distinct == len(values) == np.ptp(values) + 1
    if (gapless and (values.min() in (0, 1) or (leading and rising))) or (anonymous and (rising or table.has_header)):
        return "a row number"
    if _IDENTIFIER_NAME.search(name) or (anonymous and np.median(values) >= 10_000):
        return "an identifier"
    return None
