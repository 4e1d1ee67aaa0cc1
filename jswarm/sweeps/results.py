"""From the outputs of runs to the columns of a table."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class Chunk:
    """Finished runs of one group. `inputs` holds the seed and the traced settings of each, and `static` the rest."""

    group: str
    digest: str
    static: dict[str, Any]
    environment: dict[str, Any]
    inputs: dict[str, np.ndarray]
    values: dict[str, np.ndarray]


def identify_runs(group: str, inputs: Mapping[str, np.ndarray]) -> list[tuple]:
    """For each row, its group, its traced settings and then its seed."""
    names = [*sorted(set(inputs) - {"seed"}), "seed"]
    return [(group, *run) for run in zip(*(inputs[name].tolist() for name in names), strict=True)]


def name_outputs(outputs: Any, settings: Collection[str]) -> tuple[tuple[str, ...], list[jax.Array]]:
    """The column names and arrays of one run's outputs. A nested name is joined with dots; a bare array is `value`."""
    # JAX would sort a dict, and the columns should come in the order in which they were written.
    parts = [{name: part} for name, part in outputs.items()] if isinstance(outputs, dict) else [outputs]
    columns: dict[str, jax.Array] = {}
    for path, leaf in (pair for part in parts for pair in jax.tree.leaves_with_path(part)):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "value"
        if name == "seed" or name in settings or name in columns:
            raise ValueError(f"the function returns {name!r}, which is already the name of a column")
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
            raise ValueError(f"the function must return numbers and arrays, but {name} is {leaf!r}")
        array = jnp.asarray(leaf)
        if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
            raise ValueError(f"a table holds real numbers and booleans, but {name} has type {array.dtype}")
        # Neither pandas nor Parquet knows bfloat16.
        narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
        columns[name] = array.astype(jnp.float32) if narrow else array
    if not columns:
        raise ValueError("the function returns nothing: it should return a dict of numbers and arrays")
    if "diverged" in columns and (columns["diverged"].shape or columns["diverged"].dtype != bool):
        raise ValueError("the function returns 'diverged', which must be a single boolean")
    return tuple(columns), list(columns.values())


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
    labels: Sequence[Mapping[str, Any]], setting_of_row: np.ndarray, places: dict[tuple, int], chunks: Sequence[Chunk]
) -> pd.DataFrame:
    """The table of the runs that have `places`, each from the first chunk that holds it."""
    length, parts = len(places), []
    for chunk in chunks:
        found = np.array([places.pop(run, -1) for run in identify_runs(chunk.group, chunk.inputs)])
        if (wanted := found >= 0).any():
            parts.append((found[wanted], wanted, chunk))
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
    table = pd.DataFrame(columns)
    environments = {str(chunk.environment): chunk.environment for *_, chunk in parts}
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
