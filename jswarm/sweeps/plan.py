"""The runs of one group of settings: their program, their inputs and their places in the table."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jswarm.core.keys import without_key
from jswarm.core.struct import Struct, static
from jswarm.core.tracing import Traced
from jswarm.sweeps.engine import Workload
from jswarm.sweeps.results import identify_runs, name_outputs
from jswarm.sweeps.settings import Setting, SettingGroup, setting_names

_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class NamedOutputs(Struct):
    """A run's outputs in the order in which the function gave them."""

    names: tuple[str, ...] = static()
    arrays: list[Any]


@dataclass(frozen=True, eq=False)
class GroupPlan:
    """A row of the workload is a seed and the traced settings. `places` has the table's row for each run."""

    group: SettingGroup
    workload: Workload
    places: dict[tuple, int]

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all that the runs compute, and of the data that they compute it on."""
        digest = hashlib.sha256(self.workload.traced.digest.encode())
        digest.update(repr(self.workload.traced.shapes.names).encode())
        for leaf in jax.tree.leaves(self.workload.traced):
            digest.update(np.asarray(without_key(leaf)).tobytes())
        return digest.hexdigest()


def plan_group(
    function: Callable[..., Any], group: SettingGroup, settings: list[Setting], seeds: np.ndarray, width: int | None
) -> GroupPlan:
    """Trace the function for one group, so that a mistake in any group shows before any work."""
    fixed = {name: item.value for name, item in group.static.items()}
    try:
        inspect.signature(function).bind("key", **fixed, **dict.fromkeys(group.traced))
    except TypeError as error:
        names = [*fixed, *group.traced]
        raise ValueError(f"the function cannot be called with a key and the settings {names}: {error}") from None

    inputs = {"seed": np.tile(seeds, len(group.members))}
    for name in group.traced:
        inputs[name] = np.repeat([settings[member][name].value for member in group.members], len(seeds))
        _check_traceable(name, inputs[name])
    taken = setting_names(settings)

    def run(row: dict[str, jax.Array]) -> NamedOutputs:
        traced_settings = {name: value for name, value in row.items() if name != "seed"}
        names, arrays = name_outputs(function(jax.random.key(row["seed"]), **fixed, **traced_settings), taken)
        return NamedOutputs(names=names, arrays=arrays)

    try:
        traced = Traced.of(run, {name: column[0] for name, column in inputs.items()})
    except _NEEDS_A_VALUE as error:
        raise ValueError(_explain(error, group.traced)) from error
    rows = np.add.outer(np.array(group.members) * len(seeds), np.arange(len(seeds))).ravel().tolist()
    places = dict(zip(identify_runs(group.name, inputs), rows, strict=True))
    return GroupPlan(group, Workload(run, traced, inputs, width), places)


def _check_traceable(name: str, values: np.ndarray) -> None:
    if values.dtype.kind == "f":
        if np.isnan(values).any():
            raise ValueError(f"the setting {name} has the value NaN")
    elif values.dtype == object or (values.astype(jax.dtypes.canonicalize_dtype(values.dtype)) != values).any():
        raise ValueError(f"a value of {name} is too large for JAX's integers, so it cannot be traced")


def _explain(error: Exception, traced: tuple[str, ...]) -> str:
    cause = f"the function needs the value of a traced number ({str(error).splitlines()[0].rstrip('.')})"
    advice = "It is compiled, so it must use jax.numpy and return arrays, without float(), `if` or NumPy on them"
    if not traced:
        return f"{cause}. {advice}"
    return f"{cause}. If that is a setting, name it in static={list(traced)}, at a compilation for each value. {advice}"
