"""An array axis, in terms of the groups of units that lie along it."""

import dataclasses
import functools
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
import numpy as np

from jswarm.pruning.labels import Kind, Label, Labels

# How an axis was cut: (size before, size after), or ("product" or "sum", *layouts of its parts). JSON can hold it.
type Layout = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Axis:
    """One group, a run that is never cut, or the product (flatten) or sum (concatenation) of other axes."""

    size: int
    group: int | None = None
    kind: Kind = "atom"
    parts: tuple["Axis", ...] = ()

    @classmethod
    def of(cls, label: Label, groups: Mapping[Label, int]) -> "Axis":
        root = label.root
        axis = cls(root.size, groups.get(root), root.kind, tuple(cls.of(part, groups) for part in root.parts))
        return axis if axis.groups else cls(root.size)

    @functools.cached_property
    def groups(self) -> tuple[int, ...]:
        own = () if self.group is None else (self.group,)
        return tuple(dict.fromkeys([*own, *(group for part in self.parts for group in part.groups)]))

    def width(self, widths: Any) -> Any:
        """The size when group `i` has `widths[i]` units."""
        if self.parts:
            sizes = [part.width(widths) for part in self.parts]
            return math.prod(sizes) if self.kind == "product" else sum(sizes)
        return self.size if self.group is None else widths[self.group]

    def layout(self, widths: Sequence[int]) -> Layout:
        if self.parts and self.width(widths) != self.size:
            return self.kind, *(part.layout(widths) for part in self.parts)
        return self.size, int(self.width(widths))

    def nestings(self) -> Iterator[tuple[int, int]]:
        """Pairs of an outer group and one that lies within each of its units, as a head's features do."""
        for place, part in enumerate(self.parts):
            yield from part.nestings()
            outer = [group for earlier in self.parts[:place] for group in earlier.groups if self.kind == "product"]
            yield from ((one, other) for one in outer for other in part.groups)

    def mask(self, masks: Sequence[Any], xp: Any = jnp) -> Any:
        """Which entries stay when group `i` keeps the units in `masks[i]`."""
        if not self.parts:
            return xp.ones(self.size, bool) if self.group is None else masks[self.group]
        parts = [part.mask(masks, xp) for part in self.parts]
        if self.kind == "sum":
            return xp.concatenate(parts)
        return functools.reduce(lambda outer, inner: (outer[:, None] & inner[None, :]).ravel(), parts)

    def entries(self, group: int) -> np.ndarray:
        """A row for each unit of `group`, with the entries that belong to it."""
        owners = self._owners(group)
        return np.argsort(owners, kind="stable")[(owners < 0).sum() :].reshape(owners.max() + 1, -1)

    def _owners(self, group: int) -> np.ndarray:
        if not self.parts:
            return np.arange(self.size) if self.group == group else np.full(self.size, -1)
        parts = [part._owners(group) for part in self.parts]
        return np.concatenate(parts) if self.kind == "sum" else functools.reduce(np.maximum.outer, parts).ravel()


def layout_of(label: Label, widths: Mapping[Label, int]) -> Layout:
    root = label.root
    if root.parts and root.width(widths) != root.size:
        return root.kind, *(layout_of(part, widths) for part in root.parts)
    return root.size, root.width(widths)


def layout_size(layout: Layout, narrow: bool) -> int:
    """The axis's size after the cut, or before it."""
    if not isinstance(layout[0], str):
        return layout[narrow]
    sizes = [layout_size(part, narrow) for part in layout[1:]]
    return math.prod(sizes) if layout[0] == "product" else sum(sizes)


def imposed(labels: Labels, label: Label, layout: Layout) -> Iterator[tuple[Label, int]]:
    """Splits `label` as `layout` says, and gives the parts that were cut, with their new sizes."""
    kind, *parts = layout
    if not isinstance(kind, str):
        yield from [(label, layout[1])] if layout[0] != layout[1] else []
        return
    sizes = [layout_size(part, False) for part in parts]
    if kind == "product":
        labels.align([label], inner := list(map(Label, sizes)))
    else:
        inner = [labels.segment(label, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    for each, part in zip(inner, parts, strict=True):
        yield from imposed(labels, each, part)


def solve_widths(axes: Sequence[tuple[Label, int]], known: Mapping[Label, int]) -> dict[Label, int]:
    """The size of each atom that follows from the sizes of `axes` and of the `known` atoms."""
    known, progress = dict(known), True
    while progress:
        progress = False
        for label, size in axes:
            if len(missing := {atom for atom in label.atoms() if atom not in known}) == 1:
                atom, progress = missing.pop(), True
                candidates = np.arange(1, atom.size + 1)
                sizes = label.width(ChainMap({atom: candidates}, known))  # type: ignore[arg-type]
                known[atom] = int(candidates[np.argmin(abs(sizes - size))])
    return known
