"""Grids and lists of settings, and their groups: the settings that can share one compilation."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np

RESERVED = ("seed", "diverged", "ran_on")
MOST_RUNS = 10_000_000

type Grid = Mapping[str, Any] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class SettingValue:
    """A setting's value, with the label that stands for it in the table."""

    label: Any
    value: Any


type Setting = dict[str, SettingValue]


@dataclass(frozen=True, eq=False)
class SettingGroup:
    """Settings that differ only in their traced values. `members` are their places among all the settings."""

    static: Setting
    traced: tuple[str, ...]
    members: list[int]

    @property
    def labels(self) -> dict[str, Any]:
        return {name: item.label for name, item in self.static.items()}

    @property
    def name(self) -> str:
        fixed = [f"{name}={label!r}" for name, label in sorted(self.labels.items())]
        return ", ".join([*fixed, *self.traced])


def expand_seeds(seeds: int | Iterable[int]) -> np.ndarray:
    if isinstance(seeds, Integral) and not isinstance(seeds, bool):
        if not 1 <= int(seeds) <= MOST_RUNS:
            raise ValueError(f"seeds must be from 1 to {MOST_RUNS:,}, not {seeds}")
        return np.arange(int(seeds), dtype=np.uint32)
    listed = np.asarray(list(seeds) if isinstance(seeds, Iterable) else seeds)
    if (
        listed.ndim != 1
        or listed.dtype.kind not in "iu"
        or not listed.size
        or not 0 <= listed.min() <= listed.max() < 2**32
    ):
        raise ValueError(f"seeds must be a count, or a list of whole numbers from 0 to 2**32 - 1, not {seeds!r}")
    if len(np.unique(listed)) < len(listed):
        raise ValueError("a seed is listed twice, which would count one run as two")
    return listed.astype(np.uint32)


def expand_grid(grid: Grid | None, seeds: int = 1, static: Collection[str] = ()) -> list[Setting]:
    """Every combination of each grid's values, the last name varying fastest."""
    grids = [{}] if grid is None else [grid] if isinstance(grid, Mapping) else grid
    if not isinstance(grids, Sequence) or not grids or not all(isinstance(one, Mapping) for one in grids):
        raise ValueError(f"grid must be a dict of names to values, or a list of such dicts, not {grid!r}")
    all_axes = [{name: _axis(name, values) for name, values in one.items()} for one in grids]
    runs = seeds * sum(math.prod(map(len, axes.values())) for axes in all_axes)
    if runs > MOST_RUNS:
        raise ValueError(f"the sweep has {runs:,} runs, and the limit is {MOST_RUNS:,}")
    settings = [dict(zip(axes, row, strict=True)) for axes in all_axes for row in itertools.product(*axes.values())]
    return _widen_whole_numbers(settings, static)


def group_settings(settings: list[Setting], static: Collection[str], traced: Collection[str]) -> list[SettingGroup]:
    """Floats are traced and all else is static, except for the names in `static` and `traced`."""
    known = setting_names(settings)
    for name in (*static, *traced):
        if name not in known:
            raise ValueError(f"{name!r} is called static or traced, but the settings are {known}")
        if name in static and name in traced:
            raise ValueError(f"{name!r} cannot be both static and traced")

    def is_traced(name: str, value: Any) -> bool:
        if name in traced and not isinstance(value, Real):
            raise ValueError(f"only numbers and booleans can be traced, but {name} is {value!r}")
        return name in traced or (isinstance(value, float) and name not in static)

    groups: dict[str, SettingGroup] = {}
    seen = set()
    for place, setting in enumerate(settings):
        names = tuple(sorted(name for name, item in setting.items() if is_traced(name, item.value)))
        fresh = SettingGroup({name: item for name, item in setting.items() if name not in names}, names, [])
        group = groups.setdefault(fresh.name, fresh)
        for name, item in fresh.static.items():
            if not _same(item.value, group.static[name].value):
                raise ValueError(f"two values of {name} are both called {item.label!r}: {naming_advice(name)}")
        identity = (fresh.name, *(setting[name].value for name in names))
        if identity in seen:
            labels = {name: item.label for name, item in setting.items()}
            raise ValueError(f"the setting {labels} is listed twice, which would count one run as two")
        seen.add(identity)
        group.members.append(place)
    return list(groups.values())


def setting_names(settings: list[Setting]) -> list[str]:
    return list(dict.fromkeys(name for setting in settings for name in setting))


def naming_advice(name: str) -> str:
    return f"name the values with a dict, as in grid={{{name!r}: {{'first': ..., 'second': ...}}}}"


def _axis(name: str, values: Any) -> list[SettingValue]:
    if not isinstance(name, str) or name in RESERVED:
        raise ValueError(f"a setting cannot be called {name!r}")
    if isinstance(values, Mapping):
        axis = [SettingValue(label_of(_plain(label)), _plain(value)) for label, value in values.items()]
    elif isinstance(values, list | tuple | range) or (isinstance(values, np.ndarray | jax.Array) and values.ndim):
        if len(values) > MOST_RUNS:
            raise ValueError(f"the setting {name} has {len(values):,} values, and the limit is {MOST_RUNS:,} runs")
        listed = np.asarray(values) if isinstance(values, jax.Array) else values
        axis = [SettingValue(label_of(_plain(value)), _plain(value)) for value in listed]
    else:
        axis = [SettingValue(label_of(_plain(values)), _plain(values))]
    if not axis:
        raise ValueError(f"the setting {name} has no values")
    return axis


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0 and value.dtype.kind in "biufU":
        # By way of its shortest text, so that a float32 0.1 is shown, and found in the table, as 0.1.
        return float(str(np.asarray(value)[()])) if value.dtype.kind == "f" else value.item()
    return value


def label_of(value: Any) -> Any:
    """What the table shows: a plain value itself, a function's name, or else the value's text."""
    if value is None or isinstance(value, str | Real):
        return value
    if isinstance(value, tuple | list):
        if all(item is None or isinstance(item, str | Real) for item in value):
            return tuple(_plain(item) for item in value)
    elif getattr(value, "__name__", "<lambda>") != "<lambda>":
        return value.__name__
    return " ".join(repr(value).split())


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    structures = {jax.tree.structure(first), jax.tree.structure(second)}
    return len(structures) == 1 and all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second)))


def _widen_whole_numbers(settings: list[Setting], static: Collection[str]) -> list[Setting]:
    """In `[0, 0.5, 1]` the ends are floats too, and must not cost a compilation each."""
    real = {name for setting in settings for name, item in setting.items() if isinstance(item.value, float)}
    real -= set(static)

    def widen(name: str, item: SettingValue) -> SettingValue:
        return SettingValue(item.label, float(item.value)) if name in real and type(item.value) is int else item

    return [{name: widen(name, item) for name, item in setting.items()} for setting in settings]
