"""A table whose cells keep their text until it is known whether a column holds numbers, categories or labels."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from jswarm.data.tables import cells

# Squares of larger numbers overflow when a spread is computed.
_LARGEST = 1e150


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns, as text or already typed. The index of `frame` locates a row in messages."""

    frame: pd.DataFrame
    has_header: bool = True
    decimal: str | None = None
    separator: str | None = None
    missing: Collection[str] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """The names of the columns."""
        return list(self.frame.columns)

    def find(self, name: str) -> str | None:
        """The column with this name, or else the only one that differs from it in case or surrounding spaces."""
        if name in self.frame.columns:
            return name
        alike = [own for own in self.names if own.strip().casefold() == name.strip().casefold()]
        return alike[0] if len(alike) == 1 else None

    def text(self, name: str) -> pd.Series:
        """A column as text, with NA for missing values."""
        column = self.frame[name]
        if not isinstance(column.dtype, pd.StringDtype):
            column = column.astype(object).map(cells.to_text, na_action="ignore")
        column = column.astype("string[pyarrow]").str.strip()
        return column.mask(column.isin([*cells.MISSING, *self.missing]))

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN for missing values. Raises at the first cell that is neither."""
        values, words = self._parse(name)
        if words.any():
            raise self._not_a_number(name, words)
        return values

    def numbers_or_text(self, name: str) -> np.ndarray | pd.Series:
        """A column as numbers if it holds numbers, and as text if not. Raises at a stray word among numbers."""
        if isinstance(self.frame[name].dtype, pd.CategoricalDtype):
            return self.text(name)
        values, words = self._parse(name)
        known = values[~np.isnan(values)]
        if len(known) and not words.any():
            return values
        # A few codes beside a word ("2", "3", "5 or more") are categories; a word among measurements is a slip.
        if words.sum() <= max(1, len(known) / 10) and (len(pd.unique(known)) > 10 or words.sum() < len(known) / 50):
            if words.any():
                raise self._not_a_number(name, words)
            return values
        return self.text(name)

    def _parse(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of a column, and which of its cells hold something else."""
        column = self.frame[name]
        if column.dtype.kind in "biuf" and not self.missing:
            values = column.to_numpy(np.float64, na_value=np.nan)
            return self._finite(name, values), np.zeros(len(values), bool)
        if not self.missing and isinstance(column.dtype, pd.StringDtype) and (plain := self._plain(column)) is not None:
            return self._finite(name, plain), np.zeros(len(plain), bool)
        text = self.text(name)
        text = text.mask(text.isin(cells.MISSING_NUMBER))
        values = self._read_numbers(name, text)
        return self._finite(name, values), np.isnan(values) & text.notna().to_numpy()

    def _plain(self, text: pd.Series) -> np.ndarray | None:
        """The numbers, if all are as programs write them and a point cannot be meant to group thousands."""
        if self._file_decimal == "." or (self._file_decimal is None and self.separator != ";"):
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
        if self.decimal:
            return cells.parse_numbers(text, self.decimal)
        point, comma = (cells.parse_numbers(text, mark) for mark in cells.DECIMAL_MARKS)
        only_point, only_comma = np.isnan(comma) & ~np.isnan(point), np.isnan(point) & ~np.isnan(comma)
        two_ways = (point != comma) & ~np.isnan(point + comma)
        if not two_ways.any():
            return np.where(only_comma, comma, point)
        if only_point.any() != only_comma.any():
            return point if only_point.any() else comma
        if self._file_decimal and not only_point.any():
            return point if self._file_decimal == "." else comma
        if self.separator != ";" and not text.str.contains(",").any():
            return point
        raise ValueError(f"{self._locate(name, two_ways)}, which can be read two ways; pass --decimal with . or ,")

    @cached_property
    def _file_decimal(self) -> str | None:
        """The decimal mark that the table's first rows prove, if they prove just one."""
        if self.decimal:
            return self.decimal
        text = self.frame.head(200).select_dtypes(["string", object]).to_numpy().ravel()
        sample = pd.Series(text, dtype="string[pyarrow]").str.strip()
        point, comma = (cells.spelled_with(sample, mark) for mark in cells.DECIMAL_MARKS)
        proofs = {".": (point & ~comma).any(), ",": (comma & ~point).any()}
        return max(proofs, key=proofs.__getitem__) if sum(proofs.values()) == 1 else None

    def _finite(self, name: str, values: np.ndarray) -> np.ndarray:
        if (huge := np.abs(values) > _LARGEST).any():
            raise ValueError(f"{self._locate(name, huge)}, which is infinite or too large; correct it or empty it")
        return values

    def _not_a_number(self, name: str, words: np.ndarray) -> ValueError:
        return ValueError(f"{self._locate(name, words)} among numbers; correct it, or name it with --missing")

    def _locate(self, name: str, wrong: np.ndarray) -> str:
        row = int(np.argmax(wrong))
        place = f"{self.frame.index.name or 'row'} {self.frame.index[row]}"
        return f"{place} of column {name!r} has {str(self.frame[name].iloc[row]).strip()[:40]!r}"


@dataclass(frozen=True)
class Source:
    """How a training file was laid out, so that new files are read the same way."""

    names: list[str] = field(default_factory=list)
    has_header: bool = True
    missing: list[str] = field(default_factory=list)

    def align(self, table: Table, target: str) -> Table:
        """`table` under this file's names. If either has no header, columns count by place, with the target or not."""
        if self.has_header and table.has_header:
            return table
        without_target = [name for name in self.names if name != target]
        for names in (self.names, without_target):
            if len(names) == len(table.names):
                return replace(table, frame=table.frame.set_axis(names, axis=1))
        raise ValueError(
            f"without a header, the table needs the {len(self.names)} columns of the training file in their order, "
            f"or the {len(without_target)} other than the target, but it has {len(table.names)}"
        )
