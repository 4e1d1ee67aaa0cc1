"""The runs of one group of settings: their program, their identity, their inputs and their places in the table."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jswarm.backend.device import portable
from jswarm.core.identity import digest
from jswarm.core.struct import Struct, static
from jswarm.core.tracing import Traced
from jswarm.sweeps.program import Finished, list_versions, take_rows
from jswarm.sweeps.results import Chunk, mark_diverged, name_outputs
from jswarm.sweeps.settings import Setting, SettingGroup, setting_names
from jswarm.sweeps.workload import Workload

_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_PLAIN_PYTHON = "To call a plain Python function without compiling it, give workers="


class NamedOutputs(Struct):
    """A run's outputs in the order in which the function gave them."""

    names: tuple[str, ...] = static()
    arrays: list[Any]


@dataclass(frozen=True, eq=False)
class SeededCall:
    """The user's function with a group's static settings, as a function of a row: a seed and the other settings."""

    function: Callable[..., Any]
    fixed: dict[str, Any]
    taken: list[str]
    in_python: bool

    def __call__(self, row: Mapping[str, Any]) -> NamedOutputs:
        settings = {name: value.item() if self.in_python else value for name, value in row.items()}
        seed = settings.pop("seed")
        first = seed if self.in_python and takes_seed(self.function) else jax.random.key(seed)
        try:
            columns = name_outputs(self.function(first, **self.fixed, **settings), self.taken, self.in_python)
        except Exception as error:
            if self.in_python:
                error.add_note(f"In the run with seed {seed} and the settings {self.fixed | settings}")
            elif takes_seed(self.function):
                error.add_note(f"The function was traced, with a JAX key as its first argument. {_PLAIN_PYTHON}")
            raise
        return NamedOutputs(names=tuple(columns), arrays=list(columns.values()))

    def digest(self, row: Mapping[str, Any]) -> str:
        """A hash of all that it computes on such rows, and of the data, which is the same on every kind of device."""
        if self.in_python:
            bound = inspect.signature(self.function).bind(None, **self.fixed, **dict.fromkeys(row.keys() - {"seed"}))
            bound.apply_defaults()
            arguments = {**bound.arguments, **bound.kwargs}
            # No trace shows what the libraries do here, so their versions stand in for it.
            named = sorted(item for item in arguments.items() if item[0] not in _catch_all(self.function))
            return digest(self.function, named, list_versions())
        with portable():
            traced = Traced.of(self, row)
        return digest(traced, traced.shapes.names)


def takes_seed(function: Callable[..., Any]) -> bool:
    return next(iter(inspect.signature(function).parameters), None) == "seed"


def _catch_all(function: Callable[..., Any]) -> list[str]:
    return [name for name, item in inspect.signature(function).parameters.items() if item.kind == item.VAR_KEYWORD]


@dataclass(frozen=True, eq=False)
class GroupPlan:
    """`places` has the table's row for each row of the workload; `value_names` the labels of named traced values."""

    group: SettingGroup
    call: SeededCall
    workload: Workload
    places: np.ndarray
    value_names: dict[str, dict[float, Any]]

    @functools.cached_property
    def digest(self) -> str:
        return self.call.digest(take_rows(self.workload.inputs, 0))

    @functools.cached_property
    def _runs(self) -> pd.MultiIndex:
        return pd.MultiIndex.from_arrays(list(self.workload.inputs.values()))

    def locate(self, chunk: Chunk) -> np.ndarray:
        """The table's row for each of the chunk's, or -1 if the plan does not ask for that run."""
        rows = self._runs.get_indexer(pd.MultiIndex.from_arrays([chunk.inputs[name] for name in self.workload.inputs]))
        return np.where(rows < 0, -1, self.places[rows])

    def missing(self, chunks: Iterable[Chunk]) -> np.ndarray:
        """The rows of the workload that none of these chunks holds."""
        held = [self.locate(chunk) for chunk in chunks if chunk.group == self.group.name]
        return np.flatnonzero(~np.isin(self.places, np.concatenate([[-1], *held])))

    def on(self, inputs: dict[str, np.ndarray]) -> Workload:
        return replace(self.workload, inputs=inputs)

    def chunks(self, inputs: dict[str, np.ndarray], finished: Finished) -> Iterator[Chunk]:
        """One chunk, or several where plain Python gave outputs that do not stack. They have no digest yet."""
        start = 0
        for outputs in _stack_alike(finished.outputs) if self.call.in_python else [finished.outputs]:
            rows = take_rows(inputs, slice(start, start := start + len(outputs.arrays[0])))
            values = mark_diverged(dict(zip(outputs.names, outputs.arrays, strict=True)))
            yield Chunk(self.group.name, "", self.group.labels, self.value_names, finished.environment, rows, values)


def _stack_alike(runs: list[NamedOutputs]) -> Iterator[NamedOutputs]:
    for _, alike in itertools.groupby(runs, lambda run: (run.names, [(a.shape, a.dtype) for a in run.arrays])):
        yield jax.tree.map(lambda *arrays: np.stack(arrays), *alike)


def plan_group(
    function: Callable[..., Any],
    group: SettingGroup,
    settings: list[Setting],
    seeds: np.ndarray,
    width: int | None,
    in_python: bool,
) -> GroupPlan:
    """Traces the function for one group, so that a mistake in any group shows before any work."""
    fixed = {name: item.value for name, item in group.static.items()}
    try:
        inspect.signature(function).bind("key", **fixed, **dict.fromkeys(group.traced))
    except TypeError as error:
        names = [*fixed, *group.traced]
        raise ValueError(f"the function cannot be called with a key and the settings {names}: {error}") from None

    inputs, value_names = {"seed": np.tile(seeds, len(group.members))}, {}
    for name in group.traced:
        items = [settings[member][name] for member in group.members]
        inputs[name] = np.repeat([item.value for item in items], len(seeds))
        value_names[name] = {item.value: item.label for item in items if item.label != item.value}
        _check_traceable(name, inputs[name])
    call = SeededCall(function, fixed, setting_names(settings), in_python)
    try:
        traced = None if in_python else Traced.of(call, take_rows(inputs, 0))
    except _NEEDS_A_VALUE as error:
        raise ValueError(_explain(error, group.traced)) from error
    places = np.add.outer(np.array(group.members) * len(seeds), np.arange(len(seeds))).ravel()
    return GroupPlan(group, call, Workload(call, traced, inputs, width), places, value_names)


def _check_traceable(name: str, values: np.ndarray) -> None:
    if values.dtype.kind == "f":
        if np.isnan(values).any():
            raise ValueError(f"the setting {name} has the value NaN")
    elif values.dtype == object or (values.astype(jax.dtypes.canonicalize_dtype(values.dtype)) != values).any():
        raise ValueError(f"a value of {name} is too large for JAX's integers, so it cannot be traced")


def _explain(error: Exception, traced: tuple[str, ...]) -> str:
    cause = f"the function needs the value of a traced number ({str(error).splitlines()[0].rstrip('.')})"
    setting = f"If that is a setting, name it in static={list(traced)}, at a compilation for each value. "
    advice = "It is compiled, so it must use jax.numpy and return arrays, without float(), `if` or NumPy on them"
    return f"{cause}. {setting if traced else ''}{advice}. {_PLAIN_PYTHON}"
