"""From a table's columns to a network's inputs and targets, and back. All of it is learned from training rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from jswarm.core.text import listing
from jswarm.data.tables.cells import folded
from jswarm.data.tables.leaks import usual_range
from jswarm.data.tables.table import Column, Table

MOST_CATEGORIES = 100
# Far beyond any real input, and small enough that sums in float32 stay finite.
FARTHEST = 1e12
# Inputs are kept sparse from this many to a column, and this many in all the rows.
_SPARSE_RATIO, _SPARSE_CELLS = 3, 5_000_000

type Columns = Mapping[str, Column]
type Encoded = np.ndarray | csr_array
"""A network's inputs in float32, (rows, inputs). If sparse, each row stores one entry for each of the columns."""


def _mean_and_scale(values: np.ndarray) -> tuple[float, float]:
    known = values[~np.isnan(values)]
    if not len(known) or known.min() == known.max():
        return float(known[0]) if len(known) else 0.0, 1.0
    return float(known.mean()), float(known.std()) or 1.0


def _common_categories(column: pd.Series) -> list[str]:
    counts = column.value_counts().sort_index().nlargest(MOST_CATEGORIES)
    return sorted(counts.index[counts > 1])


def _category_codes(column: Column, categories: list[str]) -> np.ndarray:
    """Each cell's place among the categories, or -1. Another spelling, such as `Male` for `male`, finds its own."""
    exact = {category: code for code, category in enumerate(categories)}
    alike = {folded(category): code for category, code in exact.items()}
    cells, spellings = pd.factorize(column)
    codes = [exact[text] if text in exact else alike.get(folded(text), -1) for text in spellings]
    return np.array([*codes, -1])[cells]


@dataclass(frozen=True, eq=False)
class Encoder:
    """Standardises numbers, fills their gaps with the mean, and makes a 0/1 input of each category.

    `categories` has an entry for each column, in order: None for numbers. A missing, rare or unseen category has
    a 0 in all of its column's inputs. The arrays have an entry for each input, which the network sees as
    `(clip(input, low, high) - mean) / scale`.
    """

    categories: dict[str, list[str] | None]
    mean: np.ndarray
    scale: np.ndarray
    low: np.ndarray | float = -np.inf
    high: np.ndarray | float = np.inf
    sparse: bool = False

    @classmethod
    def learn(cls, columns: Columns, *, sparse: bool = False) -> Self:
        """The encoder for these training rows. A sparse one leaves its 0/1 inputs uncentred."""
        categories = _categories(columns)
        inputs = []
        for name, common in categories.items():
            if common is None:
                low, high = usual_range(values := np.asarray(columns[name]))
                # The margin keeps a far value apart from the others, in case it means something.
                low, high = low - (high - low) / 2, high + (high - low) / 2
                inputs.append((*_mean_and_scale(values.clip(low, high)), low, high))
            else:
                counts = np.bincount(_category_codes(columns[name], common) + 1, minlength=len(common) + 1)
                # Scaling to unit spread would give the rarest categories the loudest voice.
                inputs += [(0 if sparse else share, 1, share == 1, 1) for share in counts[1:] / counts.sum()]
        if not inputs:
            raise ValueError("there is no input to learn from: no column holds numbers or repeated categories")
        mean, scale, lows, highs = np.array(inputs, np.float64).T
        return cls(categories, mean, scale, lows, highs, sparse)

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
            name: table.numbers(found[name]) if categories is None else table.text(found[name], categories)
            for name, categories in self.categories.items()
        }

    def expand(self, frame: pd.DataFrame) -> np.ndarray:
        """The inputs before scaling, in float64 with NaN for missing numbers: what an exported model takes."""
        return np.column_stack([values for _, values in self._inputs(self.parse(Table(frame)))]).astype(np.float64)

    def encode(self, columns: Columns) -> Encoded:
        """The network's inputs."""
        rows = len(next(iter(columns.values())))
        if not self.sparse:
            x = np.empty((len(self.mean), rows), np.float32)
            for place, values in self._inputs(columns):
                x[place] = self._scaled(place, values)
            return x.T
        entries = [(places, self._scaled(places, values)) for _, places, values in self._entries(columns)]
        places, values = (np.stack(part, axis=1).ravel() for part in zip(*entries, strict=True))
        starts = np.arange(rows + 1, dtype=np.int32) * len(entries)
        return csr_array((values, places, starts), shape=(rows, len(self.mean)))

    def doubts(self, columns: Columns) -> dict[str, dict[str, int]]:
        """For each kind of cell that the network cannot take as it is, how many each column has."""
        counts: dict[str, dict[str, int]] = {"missing": {}, "unseen or rare": {}, "far outside training": {}}
        for name, places, values in self._entries(columns):
            gaps = np.asarray(pd.isna(columns[name]))
            counts["missing"][name] = gaps.sum()
            if self.categories[name] is None:
                counts["far outside training"][name] = (~gaps & (self._clipped(places, values) != values)).sum()
            else:
                counts["unseen or rare"][name] = (~gaps & (values == 0)).sum()
        return {kind: {name: int(n) for name, n in found.items() if n} for kind, found in counts.items()}

    def _entries(self, columns: Columns) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """For each column that has inputs, the input that each of its cells sets, and to what."""
        first = 0
        for name, categories in self.categories.items():
            if categories is None:
                yield name, np.full(len(columns[name]), first, np.int32), np.asarray(columns[name])
            elif categories:
                codes = _category_codes(columns[name], categories)
                yield name, (first + codes.clip(min=0)).astype(np.int32), codes >= 0
            first += 1 if categories is None else len(categories)

    def _inputs(self, columns: Columns) -> Iterator[tuple[int, np.ndarray]]:
        place = 0
        for name, places, values in self._entries(columns):
            categories = self.categories[name]
            for _ in range(1 if categories is None else len(categories)):
                yield place, values if categories is None else values & (places == place)
                place += 1

    def _clipped(self, places: int | np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.clip(values, *(np.broadcast_to(end, self.mean.shape)[places] for end in (self.low, self.high)))

    def _scaled(self, places: int | np.ndarray, values: np.ndarray) -> np.ndarray:
        scaled = (self._clipped(places, values) - self.mean[places]) / self.scale[places]
        return np.nan_to_num(scaled).clip(-FARTHEST, FARTHEST).astype(np.float32)


def _categories(columns: Columns) -> dict[str, list[str] | None]:
    return {
        name: _common_categories(cells) if isinstance(cells, pd.Series) else None for name, cells in columns.items()
    }


def count_inputs(columns: Columns) -> tuple[int, bool]:
    """How many inputs these columns make, and whether they are best kept sparse."""
    inputs = sum(1 if common is None else len(common) for common in _categories(columns).values())
    rows = len(next(iter(columns.values())))
    return inputs, inputs >= _SPARSE_RATIO * len(columns) and rows * inputs >= _SPARSE_CELLS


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
