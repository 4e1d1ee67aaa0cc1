"""An array axis, in terms of the groups of units that lie along it."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jswarm.pruning.labels import Kind, Label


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


def solve_widths(axes: Sequence[tuple[Label, int]], known: dict[Label, int]) -> dict[Label, int]:
    """The size of each atom that follows from the sizes of `axes` and of the `known` atoms."""
    known, progress = dict(known), True
    while progress:
        progress = False
        for label, size in axes:
            missing = set(label.atoms()) - known.keys()
            if len(missing) == 1:
                atom, progress = missing.pop(), True
                candidates = np.arange(1, atom.size + 1)
                sizes = label_width(label, {**{part: known.get(part) for part in label.atoms()}, atom: candidates})
                known[atom] = int(candidates[np.argmin(abs(sizes - size))])
    return known


def label_width(label: Label, widths: Mapping[Label, Any]) -> Any:
    """The size of an axis when some atoms have new sizes."""
    root = label.root
    if not root.parts:
        return widths.get(root, root.size)
    sizes = [label_width(part, widths) for part in root.parts]
    return math.prod(sizes) if root.kind == "product" else sum(sizes)
