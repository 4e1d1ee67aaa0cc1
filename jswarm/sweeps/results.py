"""From the outputs of runs to the columns of a table."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

# COCO's 51 targets for the error: five to a decade.
TARGETS = np.logspace(2, -8, 51)


@dataclass(frozen=True, eq=False)
class Chunk:
    """Finished runs of one group. `inputs` holds the seed and the traced settings of each, and `static` the rest."""

    group: str
    digest: str
    static: dict[str, Any]
    value_names: dict[str, dict[float, Any]]
    environment: dict[str, Any]
    inputs: dict[str, np.ndarray]
    values: dict[str, np.ndarray]
    file: str = ""

    @property
    def ran_on(self) -> str:
        return "{device} ({machine}), width {width}, jax {jax}, jswarm {jswarm}".format(**self.environment)


def list_runs(chunks: Iterable[Chunk]) -> set[tuple]:
    return {run for chunk in chunks for run in identify_runs(chunk.group, chunk.inputs)}


def identify_runs(group: str, inputs: Mapping[str, np.ndarray]) -> list[tuple]:
    """For each row, its group, its traced settings and then its seed."""
    names = [*sorted(set(inputs) - {"seed"}), "seed"]
    return [(group, *run) for run in zip(*(inputs[name].tolist() for name in names), strict=True)]


def name_outputs(outputs: Any, settings: Collection[str], in_python: bool) -> dict[str, Any]:
    """One run's outputs by column. A nested name is joined with dots, and a bare array is `value`."""

    def is_curve(node: Any) -> bool:
        return in_python and isinstance(node, list) and all(isinstance(item, Real) for item in node)

    # JAX would sort a dict, and the columns should come in the order in which they were written.
    parts = [{name: part} for name, part in outputs.items()] if isinstance(outputs, dict) else [outputs]
    columns: dict[str, Any] = {}
    for path, leaf in (pair for part in parts for pair in jax.tree.leaves_with_path(part, is_leaf=is_curve)):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "value"
        if name in ("seed", "ran_on") or name in settings or name in columns:
            raise ValueError(f"the function returns {name!r}, which is already the name of a column")
        columns[name] = _as_column(name, leaf, in_python)
    if not columns:
        raise ValueError("the function returns nothing: it should return a dict of numbers and arrays")
    if "diverged" in columns and (columns["diverged"].shape or columns["diverged"].dtype != bool):
        raise ValueError("the function returns 'diverged', which must be a single boolean")
    return columns


def _as_column(name: str, leaf: Any, in_python: bool) -> np.ndarray | jax.Array:
    if in_python and isinstance(leaf, str):
        return np.array(leaf, dtype=object)
    if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float | list):
        raise ValueError(f"the function must return numbers and arrays, but {name} is {leaf!r}")
    array = np.asarray(leaf) if in_python else jnp.asarray(leaf)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise ValueError(f"a table holds real numbers and booleans, but {name} has type {array.dtype}")
    # Neither pandas nor Parquet knows bfloat16.
    return array.astype(np.float32) if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4 else array


def mark_diverged(values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Add `diverged`, unless the function gave its own: whether a run's results hold NaN or infinity.

    Arrays are judged only where there is no real scalar, since a curve may be padded with NaN after an early stop.
    """
    if "diverged" in values:
        return dict(values)
    real = [column for column in values.values() if column.dtype.kind == "f"]
    diverged = np.zeros(len(next(iter(values.values()))), dtype=bool)
    for column in [column for column in real if column.ndim == 1] or real:
        diverged |= ~np.isfinite(column).all(axis=tuple(range(1, column.ndim)))
    return {**values, "diverged": diverged}


def build_table(
    labels: Sequence[Mapping[str, Any]], setting_of_row: np.ndarray, located: Iterable[tuple[np.ndarray, Chunk]]
) -> pd.DataFrame:
    """The table of chunks, each given with the places of its rows or -1. Of a doubled run, the first counts."""
    length, parts = len(setting_of_row), []
    empty = np.append(np.ones(length, bool), False)
    for places, chunk in located:
        if (wanted := empty[places]).any():
            parts.append((places[wanted], wanted, chunk))
            empty[places] = False
    parts.sort(key=lambda part: part[0].min())
    seeds = _fill_column(length, [(rows, chunk.inputs["seed"][wanted]) for rows, wanted, chunk in parts])
    columns: dict[str, Any] = {"seed": seeds.astype(np.int64)}
    settings = list(dict.fromkeys(name for setting in labels for name in setting))
    for name in settings:
        columns[name] = pd.Series([setting.get(name) for setting in labels]).array.take(setting_of_row)
    names = dict.fromkeys(name for *_, chunk in parts for name in chunk.values)
    for name in sorted(names, key=lambda name: name == "diverged"):
        pieces = [(rows, chunk.values[name][wanted]) for rows, wanted, chunk in parts if name in chunk.values]
        columns[name] = _fill_column(length, pieces)
    environments = {str(chunk.environment): chunk.environment for *_, chunk in parts}
    if len(environments) > 1:
        origins = [(rows, np.full(len(rows), chunk.ran_on, dtype=object)) for rows, _, chunk in parts]
        columns["ran_on"] = _fill_column(length, origins)
    table = pd.DataFrame(columns)
    table.attrs = {"settings": settings, "environments": list(environments.values())}
    return table


def _fill_column(length: int, pieces: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    if any(values.ndim > 1 for _, values in pieces):
        column = np.full(length, None, dtype=object)
        for rows, values in pieces:
            column[rows] = np.fromiter(values, dtype=object, count=len(rows))
        return column
    dtype = np.result_type(*{values.dtype for _, values in pieces})
    complete = sum(len(rows) for rows, _ in pieces) == length
    column = np.empty(length, dtype) if complete else np.full(length, np.nan, np.result_type(dtype, np.float32))
    for rows, values in pieces:
        column[rows] = values
    return column
