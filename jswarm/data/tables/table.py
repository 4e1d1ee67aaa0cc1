"""A table whose cells keep their text until it is known whether a column holds numbers, categories or labels."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real

import numpy as np
import pandas as pd

from jswarm.data.tables import cells

# Squares of larger numbers overflow when a spread is computed.
_LARGEST = 1e150

type Column = np.ndarray | pd.Series
"""Parsed cells: an array of float64 for numbers, a series for text."""


@dataclass(frozen=True)
class Dialect:
    """How a table was written. A model keeps its training file's, to settle what a new file leaves open."""

    names: Sequence[str] = ()
    has_header: bool = True
    missing: Sequence[str] = ()
    not_missing: Sequence[str] = ()
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns, as text or already typed. The index of `frame` locates a row in messages.

    `dialect` is what the user said or the file showed, and `training` how the model's own table was written.
    """

    frame: pd.DataFrame
    dialect: Dialect = Dialect()
    training: Dialect = Dialect()
    notes: list[str] = field(default_factory=list)
    _parsed: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)
    _marks_used: set[str] = field(default_factory=set, init=False)

    @property
    def names(self) -> list[str]:
        """The names of the columns."""
        return list(self.frame.columns)

    def as_written(self) -> Dialect:
        """The dialect, with the decimal mark that the columns read so far have shown."""
        marks = self._marks_used or self._marks_expected
        return replace(self.dialect, names=self.names, decimal=min(marks) if len(marks) == 1 else None)

    def find(self, name: str) -> str | None:
        """The column with this name, or else the only one that differs from it in case or surrounding spaces."""
        if name in self.frame.columns:
            return name
        alike = [own for own in self.names if str(own).strip().casefold() == name.strip().casefold()]
        return alike[0] if len(alike) == 1 else None

    def spelled(self, name: str) -> pd.Series:
        """A column as it was typed."""
        column = self.frame[name]
        if not isinstance(column.dtype, pd.StringDtype):
            column = column.astype(object).map(cells.to_text, na_action="ignore")
        return column.astype("string[pyarrow]").str.strip()

    def text(self, name: str, categories: Collection[str] | None = None) -> pd.Series:
        """A column as text, with NA for missing values. None of its `categories`, if they are known, is one."""
        column = self.spelled(name)
        values = cells.codes_among_gaps(column) if categories is None else categories
        return column.mask(column.isin([*cells.MISSING - {*values, *self.dialect.not_missing}, *self._missing]))

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN for missing values. Raises at the first cell that is neither."""
        values, words = self.parse(name)
        if words.any():
            raise ValueError(f"{self._locate(name, words)} among numbers; correct it, or name it with --missing")
        return values

    def numbers_or_text(self, name: str) -> Column:
        """A column as numbers if it holds numbers, and as text if not. Raises at a stray word among numbers."""
        if isinstance(self.frame[name].dtype, pd.CategoricalDtype):
            return self.text(name)
        values, words = self.parse(name)
        known, strays = values[~np.isnan(values)], words.sum()
        if len(known) and not strays:
            return values
        # A few codes beside a word ("2", "3", "5 or more") are categories; a word among measurements is a slip.
        slip = strays <= max(1, len(known) / 10) and (len(pd.unique(known)) > 10 or strays < len(known) / 50)
        return self.numbers(name) if slip else self.text(name)

    def parse(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of a column, and which of its cells hold something else."""
        if name not in self._parsed:
            values, words = self._parse(name)
            if self._missing:
                markers = pd.to_numeric(pd.Series(self._missing), errors="coerce")
                values = np.where(np.isin(values, markers), np.nan, values)
            if (huge := np.abs(values) > _LARGEST).any():
                raise ValueError(f"{self._locate(name, huge)}, which is infinite or too large; correct it or empty it")
            self._parsed[name] = values, words
        return self._parsed[name]

    @property
    def _missing(self) -> list[str]:
        return [*self.dialect.missing, *self.training.missing]

    def _parse(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        column, no_words = self.frame[name], np.zeros(len(self.frame), bool)
        if column.dtype.kind in "biuf":
            return column.to_numpy(np.float64, na_value=np.nan), no_words
        if isinstance(column.dtype, pd.StringDtype) and (plain := self._plain(column)) is not None:
            return plain, no_words
        # A cell that a workbook or a data frame holds as a number has no spelling to be misread.
        typed = (
            no_words if isinstance(column.dtype, pd.StringDtype) else np.array([isinstance(c, Real) for c in column])
        )
        text = self.text(name)
        text = text.mask(text.isin(cells.MISSING_NUMBER) | typed)
        values = np.array(self._read_numbers(name, text))
        values[typed] = column[typed].to_numpy(np.float64)
        return values, np.isnan(values) & text.notna().to_numpy()

    def _plain(self, text: pd.Series) -> np.ndarray | None:
        """The numbers, if all are as programs write them and no point can be meant to group thousands."""
        if self._marks_expected == {"."} or not text.str.contains(".", regex=False).any():
            with suppress(ValueError):
                return cells.cast_numbers(text)
        return None

    def _read_numbers(self, name: str, text: pd.Series) -> np.ndarray:
        if (plain := self._plain(text)) is not None:
            return plain
        present = text.dropna()
        if present.isin(cells.TRUTHS).all():
            return text.map(cells.TRUTHS).to_numpy(np.float64, na_value=np.nan)
        # So many words in a row settle it, and save matching patterns against a million more.
        if not any(map(cells.is_number, present.head(1000))):
            return np.full(len(text), np.nan)
        if self.dialect.decimal:
            return cells.parse_numbers(text, self.dialect.decimal)
        point, comma = (cells.parse_numbers(text, mark) for mark in cells.DECIMAL_MARKS)
        two_ways = (point != comma) & ~np.isnan(point + comma)
        marks = cells.proven_marks(~np.isnan(point), ~np.isnan(comma))
        if two_ways.any():
            usual = self.dialect.separator != ";" and cells.look_like_fractions(text, point, two_ways)
            marks = marks or self._marks_expected or ({"."} if usual else set())
            if len(marks) != 1:
                where = self._locate(name, two_ways)
                raise ValueError(f"{where}, which can be read two ways; pass --decimal with . or ,")
        self._marks_used.update(marks)
        return comma if marks == {","} else np.where(np.isnan(point), comma, point)

    @cached_property
    def _marks_expected(self) -> set[str]:
        """The decimal marks that the user, the table's first rows or the training file give reason to expect."""
        if self.dialect.decimal:
            return {self.dialect.decimal}
        first_rows = self.frame.head(200).select_dtypes(["string", object]).to_numpy().ravel()
        sample = pd.Series([cell.strip() for cell in first_rows if isinstance(cell, str)], dtype="string[pyarrow]")
        marks = cells.proven_marks(*(cells.spelled_with(sample, mark) for mark in cells.DECIMAL_MARKS))
        marks = marks if len(marks) == 1 else set()
        if not self.training.decimal:
            return marks
        if self.dialect.separator in (None, self.training.separator):
            return marks | {self.training.decimal}
        # Another separator means another program, which may have another decimal mark.
        return marks or {self.training.decimal, "," if self.dialect.separator == ";" else "."}

    def place(self, row: int) -> str:
        """Where the user finds a row."""
        return f"{self.frame.index.name or 'row'} {self.frame.index[row]}"

    def _locate(self, name: str, wrong: np.ndarray) -> str:
        row = int(np.argmax(wrong))
        return f"{self.place(row)} of column {name!r} has {str(self.frame[name].iloc[row]).strip()[:40]!r}"
