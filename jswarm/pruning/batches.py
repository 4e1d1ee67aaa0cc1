"""The rows that statistics come from: a sample of bounded size, which does not depend on their order."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jswarm.core.trees import is_traced

# A pytree of NumPy arrays, with the rows first in each.
type Batch = Any

_CHUNK_BYTES = 2**24
_BATCH_BYTES, _BATCH_ROWS = 2**29, 8192
_FEWEST_ROWS = 16  # are kept whatever the memory


def read(x: Any) -> Iterator[Batch]:
    """From an array (or any pytree of them but a list), or from batches: a list, a loader, a function, a generator."""
    if _is_list_of_numbers(x):
        x = np.asarray(x)
    if (
        hasattr(x, "__array__")
        or isinstance(x, Mapping | tuple)
        or not (isinstance(x, list) or jax.tree_util.all_leaves([x]))
    ):
        x = [x]
    elif not isinstance(x, Iterable) and callable(x):
        x = x()
    if not isinstance(x, Iterable) or isinstance(x, str | bytes):
        raise ValueError(f"x must be an array of example inputs or a stream of batches, not {type(x).__name__}")
    empty = True
    for batch in map(_as_arrays, x):
        for chunk in in_batches(batch, max(_CHUNK_BYTES * length(batch) // max(count_bytes(batch), 1), 2)):
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(chunk)):
                raise ValueError("x holds NaN or infinite values")
            empty = False
            yield chunk
    if empty:
        raise ValueError("x has no rows")


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and bool(node) and (np.isscalar(node[0]) or _is_list_of_numbers(node[0]))


def _as_arrays(batch: Any) -> Batch:
    if is_traced(batch):
        raise ValueError("prune cannot be traced, as shapes depend on the data; under jit use prune_path")
    batch = jax.tree.map(np.asarray, batch, is_leaf=_is_list_of_numbers)
    leaves = jax.tree.leaves(batch)
    if not leaves or len({leaf.shape[:1] for leaf in leaves}) != 1 or not leaves[0].ndim:
        raise ValueError("each batch of x must be an array, or arrays of the same length, with rows on the first axis")
    if any(leaf.dtype.kind in "OSUTMm" for leaf in leaves):
        raise ValueError("x must hold numbers")
    return batch


def length(batch: Batch) -> int:
    return len(jax.tree.leaves(batch)[0])


def take(batch: Batch, rows: slice | np.ndarray) -> Batch:
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def in_batches(rows: Batch, size: int) -> list[Batch]:
    return [take(rows, slice(start, start + size)) for start in range(0, length(rows), size)]


def count_bytes(tree: Any) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))


def row_size(batch: Batch) -> int:
    """The numbers in a row."""
    return max(sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(batch)), 1)


def _hashes(batch: Batch) -> np.ndarray:
    """A random linear function of each row's bits, modulo 2**64."""
    generator, total = np.random.default_rng(0), np.zeros(length(batch), np.uint64)
    for leaf in jax.tree.leaves(batch):
        leaf = np.ascontiguousarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype)).reshape(len(leaf), -1)
        words = leaf.view(f"u{min(leaf.itemsize, 4)}")
        total += np.einsum("ij,j->i", words, generator.integers(2**64, size=words.shape[1], dtype=np.uint64))
    return (total ^ (total >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)


def sample(batches: Iterable[Batch], numbers: float) -> list[Batch]:
    """The distinct rows of least hash that hold this many `numbers` in all, as one batch for each shape of row."""
    held: dict[str, list[tuple[np.ndarray, Batch]]] = {}
    ceiling, added = np.uint64(2**64 - 1), 0

    def trim() -> np.uint64:
        for parts in held.values():
            hashes, rows = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
            hashes, firsts = np.unique(hashes, return_index=True)
            parts[:] = [(hashes, take(rows, firsts))]
        hashes = np.concatenate([parts[0][0] for parts in held.values()])
        sizes = np.concatenate([np.full(len(parts[0][0]), row_size(parts[0][1])) for parts in held.values()])
        count = max(int(np.searchsorted(np.cumsum(sizes[hashes.argsort()]), numbers, "right")), _FEWEST_ROWS)
        last = np.sort(hashes)[count - 1] if count < len(hashes) else ceiling
        for parts in held.values():
            parts[0] = take(parts[0], slice(np.searchsorted(parts[0][0], last, "right")))
        return last

    for batch in batches:
        hashes = _hashes(batch)
        # A copy, as a loader may write its next batch over this one.
        part = take((hashes, batch), hashes <= ceiling)
        held.setdefault(str([leaf.shape[1:] for leaf in jax.tree.leaves(batch)]), []).append(part)
        added += length(part) * row_size(batch)
        if added > numbers / 2:
            ceiling, added = trim(), 0
    trim()
    return [parts[0][1] for _, parts in sorted(held.items()) if length(parts[0])]


@dataclasses.dataclass(frozen=True)
class Bucket:
    """Rows of one shape, to be run `size` at a time. The last `held` are not for fitting."""

    rows: Batch
    size: int
    held: int

    def part(self, held: bool) -> "Bucket":
        border = length(self.rows) - self.held
        return Bucket(take(self.rows, slice(border, None) if held else slice(border)), self.size, 0)

    def whole_batches(self) -> list[Batch]:
        return [batch for batch in in_batches(self.rows, self.size) if length(batch) == self.size]


def buckets(samples: Sequence[Batch], held: int, bytes_for_a_row: Callable[[Batch], float]) -> list[Bucket]:
    """Holds out `held` rows in all, or a few more so that the rest make equal batches, which compile once."""
    ends = np.cumsum([0, *map(length, samples)])
    found = []
    for rows, own in zip(samples, np.diff(np.round(ends * held / ends[-1]).astype(int)).tolist(), strict=True):
        fitted = length(rows) - own
        # Four batches leave one to validate a refit on.
        most = int(max(min(_BATCH_BYTES / bytes_for_a_row(rows), _BATCH_ROWS, fitted / 4, own or fitted), 1))
        size = min(range(most, most * 2 // 3, -1), key=lambda size: fitted % size)
        found.append(Bucket(rows, size, own + fitted % size))
    return found
