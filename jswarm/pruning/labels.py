"""Union-find over the axes of a program's arrays: axes with one label must keep the same units."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from jax.export import is_symbolic_dim

type Kind = Literal["atom", "product", "sum"]

MIXED = "its units are mixed by a reshape or a slice"


class Label:
    """An axis. A flatten makes a product of labels and a concatenation a sum; any other label is an atom."""

    def __init__(self, size: int, kind: Kind = "atom", parts: Sequence["Label"] = ()) -> None:
        self.size: int = size if is_symbolic_dim(size) else int(size)  # type: ignore[assignment]
        self.kind, self.parts = kind, tuple(parts)
        self._parent = self

    @property
    def root(self) -> "Label":
        label = self
        while label._parent is not label:
            label._parent = label._parent._parent
            label = label._parent
        return label

    def atoms(self) -> Iterator["Label"]:
        root = self.root
        if root.kind == "atom":
            yield root
        for part in root.parts:
            yield from part.atoms()

    def width(self, widths: "Mapping[Label, Any]") -> Any:
        """The size when some atoms have new sizes."""
        root = self.root
        if not root.parts:
            return widths.get(root, root.size)
        sizes = [part.width(widths) for part in root.parts]
        return math.prod(sizes) if root.kind == "product" else sum(sizes)

    def coordinates(self, atom: "Label") -> np.ndarray:
        """For each entry of this axis its place along `atom`, or -1 if it has none."""
        root = self.root
        if not root.parts:
            return np.arange(root.size) if root is atom else np.full(root.size, -1)
        parts = [part.coordinates(atom) for part in root.parts]
        return np.concatenate(parts) if root.kind == "sum" else functools.reduce(np.maximum.outer, parts).ravel()

    def runs(self) -> list["Label"]:
        """The terms of a sum, however it is nested."""
        root = self.root
        return [run for part in root.parts for run in part.runs()] if root.kind == "sum" else [root]


def atoms_of(labels: Iterable[Label]) -> list[Label]:
    return [atom for label in labels for atom in label.atoms()]


def combine(kind: Kind, parts: Sequence[Label]) -> Label:
    """The axis made by flattening `parts` ("product") or by joining them end to end ("sum")."""
    sizes = [part.size for part in parts]
    size, neutral = (math.prod(sizes), 1) if kind == "product" else (sum(sizes), 0)
    parts = [part for part in parts if part.size != neutral]
    if len(parts) == 1:
        return parts[0]
    return Label(size, kind, parts) if parts and size != 0 else Label(size)


def _size(labels: Sequence[Label]) -> int:
    return math.prod(label.size for label in labels)


class Labels:
    """Ties labels together, and remembers why some must stay whole."""

    def __init__(self) -> None:
        self.locks: list[tuple[Label, str]] = []

    def lock(self, labels: Iterable[Label], reason: str) -> None:
        self.locks.extend((label, reason) for label in labels)

    def locked(self, size: int, reason: str) -> Label:
        label = Label(size)
        self.lock([label], reason)
        return label

    def reasons(self) -> dict[Label, str]:
        """Each locked atom, with the first reason found for it."""
        return {atom: reason for label, reason in reversed(self.locks) for atom in label.atoms()}

    def tie(self, first: Label, second: Label) -> None:
        first, second = first.root, second.root
        if first is second:
            return
        if first.kind == "atom":
            first._parent = second
        elif second.kind == "atom":
            second._parent = first
        elif first.kind == second.kind == "product":
            self.align(first.parts, second.parts)
        elif [run.size for run in first.runs()] == [run.size for run in second.runs()] and first.kind == second.kind:
            for one, other in zip(first.runs(), second.runs(), strict=True):
                self.tie(one, other)
        else:
            self.lock([first, second], MIXED)

    def align(self, first: Sequence[Label], second: Sequence[Label]) -> None:
        """Ties two factorisations of one run of elements, as a reshape does."""
        left, right = ([label for label in side if label.size != 1] for side in (first, second))
        if any(label.size == 0 for label in left):
            self.lock([*left, *right], MIXED)
            return
        while left:
            one, other = [left.pop(0)], [right.pop(0)]
            while (mine := _size(one)) != (theirs := _size(other)):
                # Symbolic sizes have no order, but one may divide the other.
                shorter = mine % theirs != 0 if is_symbolic_dim(mine * theirs) else mine < theirs
                short, rest = (one, left) if left and (shorter or not right) else (other, right)
                short.append(rest.pop(0))
            if len(one) > 1 and len(other) > 1:
                self.lock([*one, *other], MIXED)
            else:
                self.tie(combine("product", one), combine("product", other))

    def segment(self, label: Label, start: int, stop: int) -> Label:
        """The label of `label[start:stop]`. An atom becomes a sum, so that the ends fall between its parts."""
        root = label.root
        if (start, stop) == (0, root.size):
            return root
        if any(map(is_symbolic_dim, (start, stop, root.size))) or (root.kind == "product" and stop > start):
            self.lock([root], MIXED)
            return self.locked(stop - start, MIXED)
        if stop <= start:
            return Label(0)
        if root.kind == "atom":
            before, inside, after = Label(start), Label(stop - start), Label(root.size - stop)
            root._parent = combine("sum", [before, inside, after])
            return inside
        pieces = []
        for part, end in zip(root.parts, accumulate(part.size for part in root.parts), strict=True):
            begin = end - part.size
            pieces.append(self.segment(part, max(start - begin, 0), min(stop - begin, part.size)))
        return combine("sum", pieces)
