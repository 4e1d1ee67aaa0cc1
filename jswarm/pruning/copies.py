"""Finds units that come in independent copies, such as those of experts, each of which may keep its own best."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from jswarm.pruning.flow import PRODUCTS, Flow, Leaves, Value, at_any_depth
from jswarm.pruning.labels import Label, atoms_of
from jswarm.pruning.rules import GROUPED


@dataclasses.dataclass(frozen=True)
class Holding:
    """A variable with the units along `axis`. `units` and `copies` say whose each entry is, and broadcast to it."""

    axis: int
    units: np.ndarray  # -1 for an entry of other units
    copies: np.ndarray


@dataclasses.dataclass(frozen=True)
class Copies:
    """Putting each copy's units in an order of its own changes no output."""

    count: int
    holdings: Mapping[str, Holding]

    def reordered(self, leaves: Leaves, orders: np.ndarray) -> Leaves:
        """The variables among `leaves` that change when unit `j` of copy `c` becomes its unit `orders[c, j]`."""
        changed = {}
        for path in self.holdings.keys() & leaves.keys():
            holding = self.holdings[path]
            units = holding.units.ravel()
            entries = np.argsort(units, kind="stable")[(units < 0).sum() :].reshape(orders.shape[1], -1)
            columns = np.zeros(len(units), int)
            columns[entries] = np.arange(entries.shape[1])
            moved = entries[orders[holding.copies, holding.units], columns.reshape(holding.units.shape)]
            sources = np.where(holding.units < 0, np.arange(len(units)).reshape(holding.units.shape), moved)
            changed[path] = np.take_along_axis(np.asarray(leaves[path]), sources, holding.axis)
        return changed


def find_copies(flow: Flow, groups: Mapping[Label, int]) -> dict[int, Copies]:
    """A group has copies along each axis that always goes with it, and that no step mixes."""
    beside, mixed = dict[Label, set[Label]](), defaultdict[Label, set[Label]](set)
    steps = list(at_any_depth(flow.steps))
    for value in [*flow.variables.values(), *(result for step in steps for result in step.results)]:
        holders = [atom for label in value.axes for atom in set(label.atoms())]
        once = {atom for atom in holders if holders.count(atom) == 1}
        for atom in groups.keys() & holders:
            beside[atom] = beside.get(atom, once) & once if atom in once else set()
    for step in steps:
        locked = atoms_of(label for label, reason in step.locks if reason != GROUPED)
        summed = atoms_of(step.summed_labels()) if step.name in PRODUCTS else []
        for atom in groups.keys() & {atom for operand in step.operands for atom in operand.atoms}:
            mixed[atom].update(locked, [] if atom in summed else summed)
    found = {}
    for atom, group in groups.items():
        values = {path: value for path, value in flow.variables.items() if atom in value.atoms}
        outer = beside[atom] - mixed[atom] - {atom}
        along = [each for each in dict.fromkeys(next(iter(values.values())).atoms) if each in outer]
        along = [each for each in along if groups.get(each, -1) < group and each.size > 1]
        holdings = {path: _holding(value, atom, along) for path, value in values.items() if along}
        if along and not any(((each.copies < 0) & (each.units >= 0)).any() for each in holdings.values()):
            found[group] = Copies(int(np.prod([each.size for each in along])), holdings)
    return found


def _holding(value: Value, atom: Label, along: list[Label]) -> Holding:
    def coordinates(atom: Label) -> tuple[int, np.ndarray]:
        axis = next(axis for axis, label in enumerate(value.axes) if atom in label.atoms())
        shape = [-1 if other == axis else 1 for other in range(len(value.axes))]
        return axis, value.axes[axis].coordinates(atom).reshape(shape)

    copies = np.zeros((), int)
    for outer in along:
        places = coordinates(outer)[1]
        copies = np.where((places < 0) | (copies < 0), -1, copies * outer.size + places)
    return Holding(*coordinates(atom), copies)
