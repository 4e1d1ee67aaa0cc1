"""Reads how much a user asks `prune` to cut, and from which layers."""

import numbers
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from jswarm.core.trees import require_count
from jswarm.pruning.structure import Structure


def check_amount(**amounts: Any) -> None:
    """Exactly one way of saying how much, within its range."""
    given = {name: value for name, value in amounts.items() if value is not None}
    if len(given) != 1 and given.keys() != {"merge_above", "fold_below"}:
        got = f"got {' and '.join(given)}" if given else "got none"
        raise ValueError(f"say how much to prune with exactly one of {', '.join(amounts)}; {got}")
    for name, value in given.items():
        if name == "widths":
            continue
        if isinstance(value, bool) or np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
            raise ValueError(f"{name} must be a number, not {value!r}")
        if name == "keep" and not 0 < value <= 1:
            raise ValueError(f"keep is the fraction of units that stays: above 0 and at most 1, not {value}")
        if name == "merge_above" and not 0 <= value <= 1:
            raise ValueError(f"merge_above is a correlation, from 0 to 1, not {value}")
        if not value >= 0:
            raise ValueError(f"{name} must be zero or more, not {value}")


def limit_of(budget: Any, whole: float) -> float:
    """A budget as a count: a float up to 1 is a fraction of the `whole`."""
    return float(budget) * whole if not isinstance(budget, numbers.Integral) and budget <= 1 else float(budget)


def rounded(width: float, full: int, multiple: int) -> int:
    """The nearest multiple, and at least one; a layer that is asked to stay whole does."""
    return full if width >= full else min(max(int(width / multiple + 0.5), 1) * multiple, full)


def find_groups(structure: Structure, pattern: str) -> list[int]:
    """The groups of the layers that `pattern` names; none if those layers cannot be cut."""

    def matches(name: str) -> bool:
        return name == pattern or fnmatchcase(name, str(pattern)) or fnmatchcase(name, f"{pattern}/*")

    layers = [layer for layer in structure.layers if matches(layer.name)]
    if layers:
        return list(dict.fromkeys(group for layer in layers for group in layer.units.groups))
    if exact := [number for number, group in enumerate(structure.groups) if group.name == pattern]:
        return exact
    names = ", ".join(layer.name for layer in structure.layers)
    raise ValueError(f"no layer is named {pattern!r}; the layers are {names}")


def asked_widths(structure: Structure, widths: Any, free: Collection[int]) -> list[int]:
    """A width for every group, from widths by name, in order, or one for all."""
    full = structure.widths
    if isinstance(widths, Mapping):
        pairs = [(group, width) for name, width in widths.items() for group in cuttable_groups(structure, name)]
        if skipped := [structure.groups[group].name for group, _ in pairs if group not in free]:
            raise ValueError(f"{skipped[0]} is given a width, but skip leaves its units whole")
    elif np.ndim(widths) == 0:
        require_count("widths", widths)
        pairs = [(group, min(widths, full[group])) for group in free]
    elif len(widths) == len(free):
        pairs = list(zip(free, widths, strict=True))
    else:
        names = ", ".join(structure.groups[group].name for group in free) or "none"
        raise ValueError(f"got {len(widths)} widths, and the layers that can be cut are: {names}")
    asked: dict[int, int] = {}
    for number, width in pairs:
        group = structure.groups[number]
        require_count(f"the width of {group.name}", width)
        if width > group.width:
            raise ValueError(f"{group.name} has {group.width} units, so it cannot keep {width}")
        if asked.setdefault(number, width) != width:
            raise ValueError(f"got two widths, {asked[number]} and {width}, for the units of {', '.join(group.layers)}")
    return [int(asked.get(number, width)) for number, width in enumerate(full)]


def cuttable_groups(structure: Structure, name: str) -> list[int]:
    """As `find_groups`, but a layer that must stay whole is an error that says why."""
    groups = find_groups(structure, name)
    if not groups:
        reasons = (layer.reason for layer in structure.layers if layer.name == name)
        raise ValueError(f"{name} cannot be cut: {next(reasons, 'all of its layers must stay whole')}")
    return groups
