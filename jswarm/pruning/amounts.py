"""Reads how much a user asks `prune` to cut, and from which layers. Users count units, and groups may be blocks."""

import math
import numbers
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from jswarm.core.trees import require_count
from jswarm.pruning.axis import Axis
from jswarm.pruning.layers import Layer
from jswarm.pruning.structure import Structure

type Widths = Mapping[str, int] | Sequence[int] | int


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


def find_layers(structure: Structure, pattern: str) -> list[Layer]:
    """The layers that `pattern` names. The name of a stack stands for all its layers."""

    def matches(name: str) -> bool:
        return name == pattern or fnmatchcase(name, str(pattern)) or fnmatchcase(name, f"{pattern}/*")

    if layers := [each for each in structure.layers if matches(each.name) or matches(each.name.partition("[")[0])]:
        return layers
    names = ", ".join(dict.fromkeys(layer.name.partition("[")[0] for layer in structure.layers))
    raise ValueError(f"no layer is named {pattern!r}; the layers are {names}")


def cuttable_layers(structure: Structure, name: str) -> list[Layer]:
    """As `find_layers`, but it is an error that says why if they must all stay whole."""
    layers = find_layers(structure, name)
    if cuttable := [layer for layer in layers if layer.reason is None]:
        return cuttable
    raise ValueError(
        f"{name} cannot be cut: {layers[0].reason if len(layers) == 1 else 'all of its layers must stay whole'}"
    )


def without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)


def families_of(structure: Structure, free: Iterable[int], uniform: bool) -> list[tuple[int, ...]]:
    """The groups that must have one width. With `uniform` so must those whose names differ only in their numbers."""
    families: dict[Any, list[int]] = {}
    for number in free:
        first = structure.groups[structure.groups[number].family]
        if not (uniform and first.role == "features"):
            alike = without_numbers(first.name), first.width, first.role, len(first.within)
            families.setdefault(alike if uniform else first.family, []).append(number)
    return list(map(tuple, families.values()))


def steps_of(structure: Structure, multiples: Iterable[tuple[Axis, int]]) -> list[int]:
    """What each group's width must be a multiple of, for each axis to be a multiple of its number."""
    steps = [1] * len(structure.groups)
    for axis, multiple in multiples:
        for group in axis.groups if multiple > 1 else ():
            widths = [
                1 if each in structure.groups[group].within else size for each, size in enumerate(structure.widths)
            ]
            entries = np.diff(axis.width([*widths[:group], np.arange(2), *widths[group + 1 :]]))[0]
            steps[group] = math.lcm(steps[group], multiple // math.gcd(multiple, int(entries)))
    return steps


def shares_as_widths(
    structure: Structure, families: Sequence[tuple[int, ...]], shares: Sequence[float], steps: Sequence[int]
) -> list[int]:
    """Widths that leave a share of each family's layers. Whole heads go first, and their features make up the rest."""
    groups, widths = structure.groups, list(structure.widths)
    outer = {group for family in families for member in family for group in groups[member].within}
    for family, share in sorted(zip(families, shares, strict=True), key=lambda pair: len(groups[pair[0][0]].within)):
        first, step = groups[family[0]], math.lcm(*(steps[member] for member in family))
        width = share * first.width / math.prod(widths[group] / groups[group].width for group in first.within)
        width = math.ceil(width / step - 1e-9) * step if family[0] in outer else width
        for member in family:
            widths[member] = rounded(width, first.width, step)
    return widths


def asked_widths(
    structure: Structure, families: Sequence[tuple[int, ...]], asked: Widths, round_to: int, steps: Sequence[int]
) -> list[int]:
    """A width for every group, from the units of layers: by name, in order, or one number for all."""
    by_name = {layer.name: layer for layer in structure.layers}
    firsts = [by_name[structure.groups[family[0]].name] for family in families]
    if isinstance(asked, Mapping):
        pairs = [(layer, width) for name, width in asked.items() for layer in cuttable_layers(structure, name)]
    elif not isinstance(asked, Iterable) or np.ndim(asked) == 0:  # type: ignore[arg-type]
        require_count("widths", asked)
        return shares_as_widths(structure, families, [asked / each.units.size for each in firsts], steps)  # type: ignore[operator]
    elif len(asked) == len(firsts := list(dict.fromkeys(firsts))):
        pairs = list(zip(firsts, asked, strict=True))
    else:
        names = ", ".join(layer.name for layer in firsts) or "none"
        raise ValueError(f"got {len(asked)} widths, and the layers that can be cut are: {names}")

    # Layers that share a family are solved together.
    tied: list[tuple[set[tuple[int, ...]], list[tuple[Layer, int]]]] = []
    for layer, width in pairs:
        require_count(f"the width of {layer.name}", width)
        if width > layer.units.size:
            raise ValueError(f"{layer.name} has {layer.units.size} units, so it cannot keep {width}")
        own = {family for family in families if not set(layer.units.groups).isdisjoint(family)}
        if not own and width < layer.units.size:
            raise ValueError(f"{layer.name} is given a width, but skip leaves its units whole")
        met, tied = [each for each in tied if each[0] & own], [each for each in tied if not each[0] & own]
        wishes = [*(wish for each in met for wish in each[1]), (layer, rounded(width, layer.units.size, round_to))]
        tied.append((own.union(*(each[0] for each in met)), wishes))
    widths = list(structure.widths)
    for own, wishes in tied:
        inner_first = sorted(own, key=lambda family: (len(structure.groups[family[0]].within), family), reverse=True)
        widths = next(_solutions(inner_first, wishes, widths), []) or _refuse(structure, wishes)
    return widths


def _solutions(
    families: Sequence[tuple[int, ...]], wishes: Collection[tuple[Layer, int]], widths: list[int]
) -> Iterator[list[int]]:
    """Widths that give each layer its units. The earlier families stay as wide as they can."""
    if not families:
        yield widths
        return
    options, rest = np.arange(widths[families[0][0]], 0, -1), {member for family in families[1:] for member in family}
    most = [options if group in families[0] else width for group, width in enumerate(widths)]
    least = [1 if group in rest else width for group, width in enumerate(most)]
    possible = np.ones(len(options), bool)
    for layer, units in wishes:
        possible &= (layer.units.width(least) <= units) & (units <= layer.units.width(most))
    for option in options[possible].tolist():
        yield from _solutions(families[1:], wishes, [option if g in families[0] else w for g, w in enumerate(widths)])


def _refuse(structure: Structure, wishes: Sequence[tuple[Layer, int]]) -> list[int]:
    if len({width for _, width in wishes}) > 1:
        raise ValueError(f"these layers share their units, so they cannot have these widths: {_listed(wishes)}")
    layer, widths = wishes[0][0], list[Any](structure.widths)
    widths[layer.units.groups[0]] = np.arange(1, widths[layer.units.groups[0]] + 1)
    possible = layer.units.width(widths)
    near = " or ".join(map(str, sorted(possible[np.argsort(abs(possible - wishes[0][1]))[:2]])))
    raise ValueError(
        f"units go in blocks here, so these widths cannot be had: {_listed(wishes)}; {layer.name} can keep {near}"
    )


def _listed(wishes: Sequence[tuple[Layer, int]]) -> str:
    return ", ".join(f"{layer.name} {width}" for layer, width in wishes)
