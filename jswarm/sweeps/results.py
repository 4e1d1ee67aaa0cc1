"""From the outputs of runs to the columns of a table."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd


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
    labels: Sequence[Mapping[str, Any]],
    setting_of_row: np.ndarray,
    seed_of_row: np.ndarray,
    parts: Sequence[tuple[np.ndarray, Mapping[str, np.ndarray]]],
) -> pd.DataFrame:
    """The table of all runs. Each part holds the places of some rows and their values; together they fill it."""
    columns: dict[str, Any] = {"seed": seed_of_row.astype(np.int64)}
    settings = list(dict.fromkeys(name for setting in labels for name in setting))
    for name in settings:
        columns[name] = pd.Series([setting.get(name) for setting in labels]).array.take(setting_of_row)
    parts = sorted(parts, key=lambda part: part[0].min())
    names = dict.fromkeys(name for _, values in parts for name in values)
    for name in sorted(names, key=lambda name: name == "diverged"):
        pieces = [(rows, values[name]) for rows, values in parts if name in values]
        columns[name] = _fill_column(len(seed_of_row), pieces)
    table = pd.DataFrame(columns)
    table.attrs["settings"] = settings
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
