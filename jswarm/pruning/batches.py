"""The rows that statistics come from, served in batches of bounded size as often as they are needed."""

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jswarm.core.trees import is_traced

_BATCH_ELEMENTS = 2**25
_BATCH_ROWS = 8192
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# Of a stream that can be read only once, a uniform sample this large is kept: both limits must be passed.
SAMPLE_BYTES = 2**26
SAMPLE_ROWS = 512


@dataclasses.dataclass(frozen=True)
class Batches:
    """`source()` starts a pass over the user's batches."""

    source: Callable[[], Iterable[Any]]
    rows: int
    example: Any
    size: int = _BATCH_ROWS

    @classmethod
    def of(cls, x: Any) -> "Batches":
        """From an array (or a dict or tuple of arrays), or from batches: a list, a loader, a function, a generator."""
        if hasattr(x, "__array__") or isinstance(x, Mapping | tuple):
            return cls._checked([_as_arrays(x)].copy)
        if isinstance(x, Iterator):
            return cls._checked(_sample(map(_as_arrays, x)).copy)
        if _is_list_of_numbers(x):
            return cls.of(np.asarray(x))
        if isinstance(x, Iterable) and not isinstance(x, str | bytes):
            return cls._checked(lambda: map(_as_arrays, x))
        if callable(x):
            return cls._checked(lambda: map(_as_arrays, x()))
        raise ValueError(f"x must be an array of example inputs or a stream of batches, not {type(x).__name__}")

    @classmethod
    def _checked(cls, source: Callable[[], Iterable[Any]]) -> "Batches":
        rows, example = 0, None
        for batch in _in_batches(source(), _BATCH_ROWS):
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(batch)):
                raise ValueError("x holds NaN or infinite values")
            example = _rows(batch, slice(2)) if example is None else example
            rows += _length(batch)
        if not rows:
            raise ValueError("x has no rows")
        return cls(source, rows, example)

    def sized_for(self, largest: int) -> "Batches":
        """In batches that suit a model whose largest array has `largest` elements for each row."""
        fewest = -(-self.rows // min(max(_BATCH_ELEMENTS // largest, 1), _BATCH_ROWS))
        # Equal batches compile once.
        count = next((count for count in range(fewest, 2 * fewest + 1) if self.rows % count == 0), fewest)
        return dataclasses.replace(self, size=-(-self.rows // count))

    def part(self, start: float, stop: float) -> "Batches":
        """A share `stop - start` of the rows, spread evenly, and with no period that cycling labels could share."""

        def source() -> Iterator[Any]:
            seen = 0
            for batch in self:
                places = (seen + np.arange(_length(batch))) * _GOLDEN_RATIO % 1
                yield _rows(batch, (start <= places) & (places < stop))
                seen += _length(batch)

        return dataclasses.replace(self, source=source, rows=sum(map(_length, source())))

    def __iter__(self) -> Iterator[Any]:
        empty = True
        for batch in _in_batches(self.source(), self.size):
            empty = False
            yield batch
        if empty:
            raise ValueError("x gave no rows when it was read again; pass iter(x) for a stream that can be read once")


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and bool(node) and (np.isscalar(node[0]) or _is_list_of_numbers(node[0]))


def _as_arrays(batch: Any) -> Any:
    if is_traced(batch):
        raise ValueError("prune cannot be traced, as shapes depend on the data; under jit use prune_path")
    batch = jax.tree.map(np.asarray, batch, is_leaf=_is_list_of_numbers)
    leaves = jax.tree.leaves(batch)
    if not leaves or len({leaf.shape[:1] for leaf in leaves}) != 1 or not leaves[0].ndim:
        raise ValueError("each batch of x must be an array, or arrays of the same length, with rows on the first axis")
    if any(leaf.dtype.kind in "OSUTMm" for leaf in leaves):
        raise ValueError("x must hold numbers")
    return batch


def _length(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def _rows(batch: Any, rows: slice | np.ndarray) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def _in_batches(batches: Iterable[Any], size: int) -> Iterator[Any]:
    """The same rows, `size` at a time wherever neighbouring batches have the same other axes."""

    def joined(parts: list[Any]) -> Any:
        return parts[0] if len(parts) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    for _, alike in itertools.groupby(batches, lambda batch: [leaf.shape[1:] for leaf in jax.tree.leaves(batch)]):
        parts, room = list[Any](), size
        for batch in alike:
            while _length(batch) >= room:
                yield joined([*parts, _rows(batch, slice(room))])
                batch, parts, room = _rows(batch, slice(room, None)), [], size
            if _length(batch):
                parts.append(jax.tree.map(np.copy, batch))  # a loader may write its next batch over this one
                room -= _length(batch)
        if parts:
            yield joined(parts)


def _sample(batches: Iterable[Any]) -> list[Any]:
    """All rows if they fit, or else runs of rows drawn uniformly from the whole stream."""
    generator, held, rows, size = np.random.default_rng(0), list[tuple[float, int, Any]](), 0, 0
    for place, batch in enumerate(_in_batches(batches, 64)):
        heapq.heappush(held, (generator.random(), place, jax.tree.map(np.copy, batch)))
        rows, size = rows + _length(batch), size + count_bytes(batch)
        while size > SAMPLE_BYTES and rows > SAMPLE_ROWS:
            dropped = heapq.heappop(held)[2]
            rows, size = rows - _length(dropped), size - count_bytes(dropped)
    return [batch for _, _, batch in sorted(held, key=lambda entry: entry[1])]


def count_bytes(tree: Any) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))
