"""Finds the features inside attention heads that may be given any basis.

Scores are unchanged if a head's queries are multiplied by a matrix and its keys by the inverse transpose, provided that
only reshaping lies between the projections and the product. Values and the output projection are such a pair too.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import scipy.sparse

from jswarm.core.jaxprs import bind
from jswarm.pruning.flow import CASTS, Step, Value
from jswarm.pruning.labels import Label
from jswarm.pruning.products import Product

_MOVES = {"reshape", "transpose", "squeeze", "slice", "split", "unstack", "broadcast_in_dim", "tile"}


@dataclasses.dataclass(frozen=True)
class Features:
    """Outputs of a layer, or inputs if it `reads` them. `entries` is shaped (bases, heads that share one, features)."""

    kernel: str
    entries: np.ndarray
    reads: bool = False


@dataclasses.dataclass(frozen=True)
class Pairing:
    """Queries and keys, or values and the output projection, that `step` brings together along `atom`."""

    step: Step
    atom: Label
    first: Features
    second: Features


def find_pairings(steps: Sequence[Step], products: Mapping[str, Product]) -> Iterator[Pairing]:
    makers = {(product.offset_step or product.step): path for path, product in products.items()}
    readers = {product.step: path for path, product in products.items()}
    for step in (step for step in steps if step.is_attention):
        summed = [label.root for label in step.summed_labels()]
        if len(summed) == 1 and summed[0].kind == "atom":
            sources = [_source(operand, summed[0], makers, products) for operand in step.operands]
            if sources[0] is not None and sources[1] is not None:
                yield from _scores(step, summed[0], sources[0], sources[1])
        for side, operand in enumerate(step.operands):
            for axis in step.free(side):
                atom = operand.axes[axis].root
                if atom.kind == "atom" and (source := _source(operand, atom, makers, products)):
                    yield from _values(step, side, axis, source, readers, products)


def _passes(step: Step, value: Value, atom: Label) -> bool:
    """Whether `step` only moves `value`, or scales all the features of a head alike."""
    if step.name in ("mul", "div"):
        other = step.operands[step.operands[0] is value]
        alike = atom not in other.atoms and step.results[0].shape == value.shape
        return alike and not other.from_input and (step.name == "mul" or step.operands[0] is value)
    return step.name in _MOVES or (step.name in CASTS and step.results[0].is_float)


def _moved(step: Step, result: Value, numbers: np.ndarray) -> np.ndarray:
    return np.asarray(bind(step.equation, numbers)[step.results.index(result)]) if step.name in _MOVES else numbers


def _is_read_once(value: Value) -> bool:
    """Whether each entry has one reader, as when a fused projection is sliced in three."""
    if len(value.readers) == 1:
        return True
    reads = np.zeros(value.shape, np.int8)
    for step in value.readers:
        if step is None or step.name != "slice":
            return False
        reads[*map(slice, step.equation.params["start_indices"], step.equation.params["limit_indices"])] += 1
    return bool(reads.max() <= 1)


def _source(
    value: Value, atom: Label, makers: Mapping[Step, str], products: Mapping[str, Product]
) -> tuple[str, np.ndarray] | None:
    """The layer of whose outputs `value` is a rearrangement, and the output that each of its entries is."""
    step = value.step
    if step is None or atom not in value.atoms or not _is_read_once(value):
        return None
    if step in makers:
        product = products[makers[step]]
        numbers = _numbered(product, value) if product.geometry.parts == 1 else None
        return None if numbers is None else (makers[step], numbers)
    operand = next((operand for operand in step.operands if operand.from_input), None)
    source = _source(operand, atom, makers, products) if operand and _passes(step, operand, atom) else None
    return None if source is None else (source[0], _moved(step, value, source[1]))


def _numbered(product: Product, value: Value) -> np.ndarray | None:
    """The number of the unit at each entry of `value`, which is the layer's result with its offset added."""
    geometry, output = product.geometry, product.output
    shape = [size if axis in geometry.outputs[geometry.rank :] else 1 for axis, size in enumerate(output.shape)]
    numbers = np.broadcast_to(np.arange(np.prod(shape), dtype=np.int32).reshape(shape), output.shape)
    while output is not value and (step := output.sole_reader) is not None:
        if step.name not in CASTS | {"transpose"} and step is not product.offset_step:
            return None
        output = step.results[0]
        numbers = _moved(step, output, numbers)
    return numbers


def _heads(numbers: np.ndarray, axis: int) -> np.ndarray:
    """The distinct runs of unit numbers along `axis`."""
    runs = np.moveaxis(numbers, axis, -1).reshape(-1, numbers.shape[axis])
    return runs[np.unique(runs[:, 0], return_index=True)[1]]


def _scores(step: Step, atom: Label, *sources: tuple[str, np.ndarray]) -> Iterator[Pairing]:
    heads, meeting = [], []
    for side, (_, numbers) in enumerate(sources):
        heads.append(_heads(numbers, step.summed(side)[0]))
        firsts = numbers.transpose(*step.batched(side), *step.free(side), *step.summed(side))[..., 0]
        batches = np.prod(firsts.shape[: len(step.batched(side))], dtype=int)
        meeting.append(np.searchsorted(heads[side][:, 0], firsts.reshape(batches, -1)) + side * len(heads[0]))
    # Heads that meet in the product must share a basis, as grouped queries do with their key.
    met, count = np.concatenate(meeting, axis=1), len(heads[0]) + len(heads[1])
    edges = np.ones(met.size), (np.repeat(met[:, 0], met.shape[1]), met.ravel())
    bases = scipy.sparse.csgraph.connected_components(scipy.sparse.coo_array(edges, (count, count)), False)[1]
    entries = list(map(_by_basis, heads, np.split(bases, [len(heads[0])])))
    if entries[0] is not None and entries[1] is not None:
        yield Pairing(step, atom, Features(sources[0][0], entries[0]), Features(sources[1][0], entries[1]))


def _values(
    step: Step,
    side: int,
    axis: int,
    source: tuple[str, np.ndarray],
    readers: Mapping[Step, str],
    products: Mapping[str, Product],
) -> Iterator[Pairing]:
    atom, value, heads = step.operands[side].axes[axis].root, step.results[0], _heads(source[1], axis)
    numbers = source[1].transpose(*step.batched(side), *step.free(side), *step.summed(side))
    numbers = numbers.reshape(*numbers.shape[: numbers.ndim - len(step.summed(side))], -1)
    if (numbers != numbers[..., :1]).any():
        return
    others = len(step.free(1 - side))
    start = len(step.batched(side)) if side else len(value.shape) - others
    numbers = np.broadcast_to(np.expand_dims(numbers[..., 0], tuple(range(start, start + others))), value.shape)
    while (reader := value.sole_reader) is not None and len(reader.results) == 1 and _passes(reader, value, atom):
        value = reader.results[0]
        numbers = _moved(reader, value, numbers)
    if reader is None or reader not in readers or reader.name != "dot_general" or reader.batched(0):
        return
    product = products[readers[reader]]
    inputs = [value.axes[each] for each in reader.summed(1 - product.side)]
    rows = numbers.transpose(product.geometry.inputs).reshape(-1, np.prod([label.size for label in inputs]))
    places = np.maximum.reduce(np.broadcast_arrays(*np.ix_(*(label.coordinates(atom) for label in inputs)))).ravel()
    if (rows != rows[:1]).any() or (places < 0).any():
        return
    runs = np.argsort(places, kind="stable").reshape(atom.size, -1).T
    bases = np.searchsorted(heads[:, 0], rows[0, runs[:, 0]]) % len(heads)
    entries = _by_basis(runs, bases)
    if entries is not None and len(entries) == len(heads) and (rows[0, runs] == heads[bases]).all():
        yield Pairing(step, atom, Features(source[0], heads[:, None]), Features(readers[reader], entries, True))


def _by_basis(heads: np.ndarray, bases: np.ndarray) -> np.ndarray | None:
    counts = np.bincount(bases)
    if (counts != counts[0]).any() or len(np.unique(heads)) < heads.size:
        return None
    return heads[np.argsort(bases, kind="stable")].reshape(len(counts), counts[0], -1)
