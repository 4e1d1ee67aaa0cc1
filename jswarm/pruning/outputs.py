"""How far a pruned model's outputs are from the original's, each against its own spread."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jswarm.core.tracing import Traced
from jswarm.models.network import Network, Variables
from jswarm.pruning.batches import Bucket, in_batches, length, take
from jswarm.pruning.flow import path_name
from jswarm.pruning.pieces import run
from jswarm.pruning.sensitivity import Track, quietly

_SAMPLE = 2**23  # numbers of each output, from which its spread is found
_MASK_BELOW, _MASK_GAP = -500, 30


def predictions(network: Network, variables: Variables, bucket: Bucket, track: Track = quietly) -> Iterator[Any]:
    """The outputs of each batch, shaped (rows, positions, columns). A short batch is filled up, to compile once."""
    traced = None
    for batch in track(in_batches(bucket.rows, bucket.size), "Running the model"):
        rows, filled = length(batch), take(batch, np.arange(bucket.size) % length(batch))
        traced = traced or Traced.of(network.predict, variables, filled)

        def shaped(output: jax.Array, rows: int = rows) -> np.ndarray:
            array = np.asarray(output, np.float64 if output.dtype == np.float64 else np.float32)
            array = array if array.shape[:1] == (bucket.size,) else np.broadcast_to(array, (rows, *array.shape))
            return array[:rows].reshape(rows, -1, array.shape[-1] if array.ndim > 1 else 1)

        yield jax.tree.map(shaped, run(traced, variables, filled))


@dataclasses.dataclass(frozen=True)
class Errors:
    """`squares` has the squared relative error of each row (first axis) in each output."""

    names: Sequence[str]
    squares: np.ndarray

    def each(self) -> dict[str, float]:
        return dict(zip(self.names, np.sqrt(self.squares.mean(0)).tolist(), strict=True))

    def at_most(self) -> float:
        """The worst output's error, with two standard errors to spare, since these rows are only a sample."""
        return float(np.sqrt(self.squares.mean(0) + 2 * self.squares.std(0) / np.sqrt(len(self.squares))).max())


@dataclasses.dataclass(frozen=True)
class Spread:
    """The scale of each column of each output, and a `keys` number for each row that follows from its outputs alone."""

    names: Sequence[str]
    scales: Sequence[np.ndarray]
    keys: Sequence[np.ndarray]

    @classmethod
    def of(cls, network: Network, variables: Variables, buckets: Sequence[Bucket], track: Track = quietly) -> "Spread":
        generator, total = np.random.default_rng(0), sum(length(bucket.rows) for bucket in buckets)
        samples, keys = dict[str, list[np.ndarray]](), list[np.ndarray]()
        for bucket in buckets:
            found = []
            for outputs in predictions(network, variables, bucket, track):
                found.append(np.zeros(length(outputs)))
                for path, output in jax.tree.leaves_with_path(outputs):
                    first = np.nan_to_num(output[..., :16], posinf=0, neginf=0).sum(1, dtype=np.float64)
                    found[-1] += first @ np.random.default_rng(0).normal(size=first.shape[1])
                    rows = output.reshape(-1, output.shape[-1])
                    count = min(-(-_SAMPLE * len(output) // (total * rows.shape[1])), len(rows))
                    samples.setdefault(path_name(path), []).append(rows[generator.choice(len(rows), count, False)])
            keys.append(np.concatenate(found))
        joined = [
            np.concatenate(parts if len({part.shape[1] for part in parts}) == 1 else [p.reshape(-1, 1) for p in parts])
            for parts in samples.values()
        ]
        return cls(list(samples), list(map(_scales, joined)), keys)

    def errors(
        self, before: tuple[Network, Variables], after: tuple[Network, Variables], rows: Sequence[Bucket]
    ) -> Errors:
        squares = []
        for bucket in rows:
            for pair in zip(predictions(*before, bucket), predictions(*after, bucket), strict=True):
                squares.append(list(map(_squares, *map(jax.tree.leaves, pair), self.scales)))
        return Errors(self.names, np.concatenate(squares, axis=1).T)


def _squares(old: np.ndarray, new: np.ndarray, scales: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        # An output may be infinite on purpose, as a masked logit is.
        return np.mean((np.where(old == new, 0, old - new) / scales.astype(old.dtype)) ** 2, (1, 2), np.float64)


def _unmasked(values: np.ndarray) -> np.ndarray:
    """Which values are real, and not a mask such as -1e9: far below all the rest, with a wide gap between."""
    finite = np.isfinite(values)
    low = finite & (values < _MASK_BELOW)
    depths = np.append(-values[finite & ~low].min(initial=-1), np.unique(-values[low]))
    gaps = np.flatnonzero(depths[1:] / _MASK_GAP > depths[:-1])
    return finite & (values >= -depths[gaps[0]]) if len(gaps) and (finite & ~low).any() else finite


def _scales(values: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, so that pixels do not hide the logits beside them.

    A column that rarely moves, such as the chance of a rare class, is judged by the whole output's spread. Scales are
    such that giving each column's mean is an error of 1.
    """
    real = _unmasked(values)
    counts, values = np.maximum(real.sum(0), 1), np.where(real, values, 0).astype(np.float64)
    deviations = np.where(real, values - values.sum(0) / counts, 0)
    variances, size = (deviations**2).sum(0) / counts, (values**2).sum(0) / counts
    variances[variances < 1e-12 * size] = 0
    if not variances.any():
        # Outputs that never vary, as with one row, are their own scale.
        return np.full(len(variances), np.sqrt(size.mean()) or 1)
    typical = np.median(abs(deviations - np.median(deviations, 0)), 0)
    steady = (typical**2 > variances / 100) & (variances > 0) & ((values < 0) | (values > 1)).any()
    squares = np.where(steady, variances, np.maximum(variances, variances.mean()))
    return np.sqrt(squares * np.mean(variances * real.mean(0) / squares))
