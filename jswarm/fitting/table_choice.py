"""Choosing the smallest network that is as good as the best, from training rows alone."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from jswarm.artifacts.table_model import TableModel
from jswarm.data.tables.problem import Problem
from jswarm.training.outcome import Stage

_VALIDATION_SHARE, _MOST_VALIDATION_ROWS = 0.25, 20_000
# What counts as no worse than the best: a share of it, a difference, and a number of standard errors.
_SHARE, _DIFFERENCE, _ERRORS = 0.025, 0.002, 0.5


def choose_by_objective(stages: Stage, reached: int, weight_decay: float) -> int:
    """The last stage whose training loss, with its weight decay, is close to the lowest.

    The loss alone would not do: on a small table even one unit can fit every row, but only with large weights.
    """
    squares = sum(np.square(layer["kernel"]).sum(axis=(1, 2)) for layer in stages.variables["params"].values())
    objectives = np.nan_to_num(stages.loss + weight_decay / 2 * squares, nan=np.inf)[:reached]
    return int(np.flatnonzero(objectives <= objectives.min() * (1 + _SHARE))[-1])


def draw_validation(problem: Problem, seed: int) -> np.ndarray:
    """Row numbers that are spread evenly over the classes, or over the target's range.

    This is NumPy rather than `split_rows`, which would compile for each number of rows.
    """
    rows = len(problem.y)
    shuffled = np.random.default_rng(seed).permutation(rows)
    count = min(round(rows * _VALIDATION_SHARE), _MOST_VALIDATION_ROWS)
    return shuffled[np.argsort(problem.y[shuffled], kind="stable")][
        ((np.arange(count) + 0.5) * rows / count).astype(int)
    ]


def choose_by_validation(paths: Sequence[Sequence[TableModel]], x: np.ndarray, y: np.ndarray) -> tuple[int, int]:
    """The path and the stage of the narrowest network that these rows cannot tell from the best.

    The paths come in order of rising weight decay. Where one unit will do, it gets the most decay that will do.
    """
    errors = np.nan_to_num([[_row_errors(model, x, y) for model in path] for path in paths], nan=1e30)
    means = errors.mean(axis=-1)
    gaps = errors - errors[np.unravel_index(means.argmin(), means.shape)]
    noise = _ERRORS * gaps.std(axis=-1) / np.sqrt(len(y))
    # The best of many is partly lucky, so the last stage, which is almost a linear model, gets more of the doubt.
    noise[:, -1] *= 2
    as_good = gaps.mean(axis=-1) <= np.maximum(noise, max(_DIFFERENCE, _SHARE / 2 * means.min()))
    if as_good[:, -1].any():
        return int(np.flatnonzero(as_good[:, -1])[-1]), means.shape[1] - 1
    stage = int(np.flatnonzero(as_good.any(axis=0))[-1])
    return int(means[:, stage].argmin()), stage


def _row_errors(model: TableModel, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The squared error; for classes, the mean of the 0/1 error and the Brier score, which varies less."""
    outputs = model.outputs(x)
    if model.target.labels is None:
        return np.square(outputs - y)[:, 0]
    misses = softmax(outputs, axis=1)
    misses[np.arange(len(y)), y] -= 1
    return ((outputs.argmax(axis=1) != y) + np.square(misses).sum(axis=1) / 2) / 2
