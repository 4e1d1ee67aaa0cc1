"""From a table's columns to a network's inputs and targets, and back. All of it is learned from training rows."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from jswarm.core.text import listing
from jswarm.data.tables.table import Table

MOST_CATEGORIES = 100
# Far beyond any real input, and small enough that sums in float32 stay finite.
_FARTHEST = 1e12

type Columns = Mapping[str, np.ndarray | pd.Series]
"""Parsed columns by name: an array of float64 for numbers, a series for text."""


def take_rows(columns: Columns, rows: np.ndarray) -> Columns:
    """The given rows of each column."""
    return {name: column.take(rows) for name, column in columns.items()}


def _mean_and_scale(values: np.ndarray) -> tuple[float, float]:
    known = values[~np.isnan(values)]
    if not len(known) or known.min() == known.max():
        return float(known[0]) if len(known) else 0.0, 1.0
    return float(known.mean()), float(known.std()) or 1.0


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def _category_codes(column: pd.Series, categories: list[str]) -> np.ndarray:
    """Each cell's place among the categories, or -1. Another spelling, such as `Male` for `male`, finds its own."""
    exact = {category: code for code, category in enumerate(categories)}
    alike = {_folded(category): code for category, code in exact.items()}
    cells, spellings = pd.factorize(column)
    codes = [exact[text] if text in exact else alike.get(_folded(text), -1) for text in spellings]
    return np.array([*codes, -1])[cells]


@dataclass(frozen=True, eq=False)
class Encoder:
    """Standardises numbers, fills their gaps with the mean, and makes a 0/1 input of each category.

    `categories` has an entry for each column, in order: None for numbers. A missing, rare or unseen
    category has a 0 in all of its column's inputs. `mean` and `scale` have an entry for each input.
    """

    categories: dict[str, list[str] | None]
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def learn(cls, columns: Columns) -> Self:
        """The encoder for these training rows."""
        categories: dict[str, list[str] | None] = {}
        moments = []
        for name, column in columns.items():
            if isinstance(column, np.ndarray):
                categories[name] = None
                moments.append(_mean_and_scale(column))
            else:
                counts = column.value_counts().sort_index().nlargest(MOST_CATEGORIES)
                categories[name] = common = sorted(counts.index[counts > 1])
                codes = _category_codes(column, common)
                # Scaling to unit spread would give the rarest categories the loudest voice.
                moments += [(float(np.mean(codes == code)), 1.0) for code in range(len(common))]
        if not moments:
            raise ValueError("there is no input to learn from: no column holds numbers or repeated categories")
        mean, scale = np.array(moments, np.float64).T
        return cls(categories, mean, scale)

    @property
    def names(self) -> list[str]:
        """A name for each input of the network."""
        return [
            name if category is None else f"{name}={category}"
            for name, categories in self.categories.items()
            for category in ([None] if categories is None else categories)
        ]

    def parse(self, table: Table) -> Columns:
        """The columns that the encoder needs, found by name and read as they were in training."""
        found = {name: own for name in self.categories if (own := table.find(name)) is not None}
        if absent := [name for name in self.categories if name not in found]:
            raise ValueError(f"the model needs {listing(absent)}, but the table has {listing(table.names)}")
        return {
            name: table.numbers(own) if self.categories[name] is None else table.text(own)
            for name, own in found.items()
        }

    def expand(self, frame: pd.DataFrame) -> np.ndarray:
        """The inputs before scaling, in float64 with NaN for missing numbers: what an exported model takes."""
        return np.column_stack(self._inputs(self.parse(Table(frame))))

    def encode(self, columns: Columns) -> np.ndarray:
        """The network's inputs, in float32."""
        inputs = self._inputs(columns)
        x = np.empty((len(inputs), len(inputs[0])), np.float32)
        for place, values in enumerate(inputs):
            x[place] = np.nan_to_num((values - self.mean[place]) / self.scale[place]).clip(-_FARTHEST, _FARTHEST)
        return x.T

    def _inputs(self, columns: Columns) -> list[np.ndarray]:
        inputs = []
        for name, categories in self.categories.items():
            if categories is None:
                inputs.append(np.asarray(columns[name]))
            else:
                codes = _category_codes(columns[name], categories)
                inputs += [(codes == code).astype(np.float16) for code in range(len(categories))]
        return inputs


@dataclass(frozen=True)
class Target:
    """What is predicted: one of `labels`, or, where that is None, a number that the network sees standardised."""

    name: str
    labels: list[Any] | None = None
    mean: float = 0.0
    scale: float = 1.0

    @property
    def task(self) -> str:
        """Either classification or regression."""
        return "regression" if self.labels is None else "classification"

    @property
    def outputs(self) -> int:
        """How many outputs the network has."""
        return 1 if self.labels is None else len(self.labels)

    def learn(self, y: np.ndarray) -> "Target":
        """This target, scaled for these training values."""
        return self if self.labels is not None else Target(self.name, None, *_mean_and_scale(y))

    def encode(self, y: np.ndarray) -> np.ndarray:
        """What the network is trained on: class numbers, or a column of standardised values."""
        if self.labels is not None:
            return y.astype(np.int32)
        return ((y - self.mean) / self.scale).astype(np.float32)[:, None]
