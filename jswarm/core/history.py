"""A run's records, one row a step. A very long run keeps its first steps, and evenly spaced ones of the rest."""

import jax
import jax.numpy as jnp

type Record = dict[str, jax.Array]

MOST_ROWS = 2**19
_HEAD, _MOST_BYTES = MOST_ROWS // 2, 2**34


def blank(record: Record, steps: int) -> Record:
    """Room for `steps` records with the shapes and dtypes of this one."""
    rows = min(steps, MOST_ROWS)
    if (size := rows * sum(value.size * value.dtype.itemsize for value in record.values())) > _MOST_BYTES:
        raise ValueError(
            f"the history of {steps:,} steps needs {size / 2**30:,.0f} GB: take fewer, or keep no positions"
        )
    return {name: jnp.zeros((rows, *value.shape), value.dtype) for name, value in record.items()}


def row_of(step: jax.Array, steps: int) -> jax.Array:
    """Where a step, counted from 0, is recorded. A row that several share keeps the last."""
    return step if steps <= MOST_ROWS else jnp.where(step < _HEAD, step, _HEAD + (step - _HEAD) // _stride(steps))


def step_of(row: jax.Array, steps: int) -> jax.Array:
    """The last step that goes to a row."""
    later = _HEAD + jnp.minimum(row - _HEAD + 1, (steps - _HEAD) // _stride(steps) + 1) * _stride(steps) - 1
    return jnp.where(row < _HEAD, row, jnp.minimum(later, steps - 1))


def filled(history: Record, taken: jax.Array, steps: int) -> Record:
    """The history with its last record repeated over the steps not taken, and "step" if rows were shared."""
    last = jnp.maximum(taken - 1, 0)
    rows = jnp.minimum(jnp.arange(len(history["loss"])), row_of(last, steps))
    numbers = {"step": jnp.minimum(step_of(rows, steps), last) + 1} if steps > MOST_ROWS else {}
    return {name: values[rows] for name, values in history.items()} | numbers


def _stride(steps: int) -> int:
    return -(-(steps - _HEAD) // _HEAD)
