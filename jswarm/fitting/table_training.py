"""Training and pruning on tables, many at once: the code behind `jswarm fit` and the estimators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from scipy.special import softmax

from jswarm.artifacts.table_model import TableModel
from jswarm.data.tables.encoding import Encoded, Encoder, Target
from jswarm.data.tables.problem import Problem
from jswarm.fitting.scoring import choose_offsets
from jswarm.fitting.table_settings import TableLoop, TableSettings, padded_size
from jswarm.sweeps.engine import map_runs
from jswarm.training import widths
from jswarm.training.path import prune_path

_VALIDATION_SHARE, _MOST_VALIDATION_ROWS = 0.25, 20_000


@dataclass(frozen=True, eq=False)
class TableTraining:
    """The model that training chose, the models at every width, and the loss and the width at each step."""

    model: TableModel
    path: list[TableModel]
    losses: np.ndarray
    widths: np.ndarray


@dataclass(frozen=True, eq=False)
class _Attempt:
    """One walk down the widths. The rows in `held_out` get no weight, so that they can judge it."""

    problem: Problem
    encoder: Encoder
    target: Target
    x: Encoded
    y: np.ndarray
    seed: int
    held_out: np.ndarray
    penalty: float

    def decay(self, settings: TableSettings) -> float:
        rows = len(self.y) - len(self.held_out)
        return self.penalty / rows if settings.weight_decay is None else settings.weight_decay


def train_models(
    problems: Sequence[Problem],
    seeds: Sequence[int],
    settings: TableSettings,
    progress: Callable[[float], None] = lambda done: None,
) -> list[TableTraining]:
    """Learn the encoding, train, prune and choose a width for each problem, from its own rows alone.

    `progress` is told how many problems' worth of work is done.
    """
    runs = [_prepare(problem, seed, settings) for problem, seed in zip(problems, seeds, strict=True)]
    tries = len(settings.penalties) if settings.judge == "validation" else 0
    stages: list[int | None] = [None] * len(runs)
    if tries:
        checked = [replace(run, held_out=_draw_validation(run.problem, run.seed)) for run in runs]
        trials = [replace(run, penalty=penalty) for run in checked for penalty in settings.penalties]
        walks = _walk_all(trials, settings, lambda done, _: progress(done / (tries + 1)))
        for place, run in enumerate(checked):
            x, y = run.x[run.held_out], run.y[run.held_out]
            paths = (_models(run, walk, settings) for walk in walks[place * tries : (place + 1) * tries])
            errors = np.array([[_row_errors(model, x, y) for model in path] for path in paths])
            best, stages[place] = widths.narrowest_within_noise(errors)
            runs[place] = replace(runs[place], penalty=settings.penalties[best])
    walks = _walk_all(runs, settings, lambda done, _: progress((len(runs) * tries + done) / (tries + 1)))
    return [_finish(*parts, settings) for parts in zip(runs, walks, stages, strict=True)]


def _prepare(problem: Problem, seed: int, settings: TableSettings) -> _Attempt:
    encoder, target = Encoder.learn(problem.columns, sparse=settings.sparse), problem.target.learn(problem.y)
    x, y = encoder.encode(problem.columns), target.encode(problem.y)
    return _Attempt(problem, encoder, target, x, y, seed, np.zeros(0, int), settings.penalties[0])


def _draw_validation(problem: Problem, seed: int) -> np.ndarray:
    """Row numbers that are spread evenly over the classes, or over the target's range, with all their copies.

    This is NumPy rather than `split_rows`, which would compile for each number of rows.
    """
    shuffled = np.random.default_rng(seed).permutation(np.unique(problem.originals))
    count = min(round(len(shuffled) * _VALIDATION_SHARE), _MOST_VALIDATION_ROWS)
    picks = ((np.arange(count) + 0.5) * len(shuffled) / count).astype(int)
    return np.flatnonzero(np.isin(problem.originals, shuffled[np.argsort(problem.y[shuffled], kind="stable")][picks]))


def _row_errors(model: TableModel, x: Encoded, y: np.ndarray) -> np.ndarray:
    """The squared error; for classes, the mean of the 0/1 error and the Brier score, which varies less."""
    outputs = model.outputs(x)
    if model.target.labels is None:
        return np.square(outputs - y)[:, 0]
    misses = softmax(outputs, axis=1)
    misses[np.arange(len(y)), y] -= 1
    return ((outputs.argmax(axis=1) != y) + np.square(misses).sum(axis=1) / 2) / 2


@partial(jax.jit, static_argnums=0)
def _walk(loop: TableLoop, run: dict[str, jax.Array]) -> dict[str, Any]:
    decay: dict[str, Any] = {} if loop.preset == "paper" else {"weight_decay": run["decay"]}
    data = run["x"], run["y"], run["weights"]
    path = prune_path(loop.model, data, jax.random.key(run["seed"]), **loop.arguments(), **decay)
    return {"stages": path.stages, "cuts": path.cuts, "chosen": path.chosen, "losses": path.history["loss"]}


def _walk_all(runs: list[_Attempt], settings: TableSettings, progress: Callable[..., None]) -> list[dict[str, Any]]:
    size = max(padded_size(max(len(run.y) for run in runs)), settings.least_rows)
    # Splits and folds can differ in their rare categories, so spare inputs stay 0.
    shape = (2, len(runs[0].encoder.categories)) if settings.sparse else (settings.padded_inputs,)
    x = np.zeros((len(runs), size, *shape), np.float32)
    y = np.zeros((len(runs), size, *runs[0].y.shape[1:]), runs[0].y.dtype)
    weights = np.zeros((len(runs), size), np.float32)
    for place, run in enumerate(runs):
        rows, own = len(run.y), run.x
        if not isinstance(own, np.ndarray):
            own = np.stack([own.indices.reshape(rows, -1), own.data.reshape(rows, -1)], axis=1, dtype=np.float32)
        # Batches would be wasted on much padding, so there the rows repeat and share their weight.
        source = np.arange(size if settings.least_rows else rows) % rows
        shares = 1 / np.bincount(source)
        shares[run.held_out] = 0
        filled = place, slice(len(source))
        x[*filled, ..., : own.shape[-1]], y[filled], weights[filled] = own[source], run.y[source], shares[source]
    seeds = np.array([run.seed for run in runs], np.uint32)
    decays = np.array([run.decay(settings) for run in runs], np.float32)
    stacked = {"x": x, "y": y, "weights": weights, "seed": seeds, "decay": decays}
    walks = map_runs(partial(_walk, settings.loop), stacked, progress=progress)
    return [jax.tree.map(itemgetter(place), walks) for place in range(len(runs))]


def _models(run: _Attempt, walk: dict[str, Any], settings: TableSettings) -> list[TableModel]:
    """The really smaller network of each stage that was reached."""
    stages, target, models = walk["stages"], run.target, []
    for stage in range(walk["cuts"] + 1):
        layers, masks = jax.tree.map(itemgetter(stage), (stages.variables["params"], stages.masks))
        kept = masks[0] if masks else slice(None)
        inner = {"kernel": layers["Dense_0"]["kernel"][: run.x.shape[1], kept], "bias": layers["Dense_0"]["bias"][kept]}
        outer = layers["Dense_1"] | {"kernel": layers["Dense_1"]["kernel"][kept]}
        if target.outputs == 2:
            outer = {name: np.concatenate([-half, half], axis=-1) / 2 for name, half in outer.items()}
        network = settings.loop.network.clone(hidden=inner["bias"].shape, outputs=target.outputs)
        variables = {"params": {"Dense_0": inner, "Dense_1": outer}}
        models.append(
            TableModel(network, variables, run.encoder, target, np.zeros(target.outputs), run.problem.dialect)
        )
    return models


def _finish(run: _Attempt, walk: dict[str, Any], stage: int | None, settings: TableSettings) -> TableTraining:
    path, stages = _models(run, walk, settings), walk["stages"]
    if settings.judge == "loop":
        stage = int(walk["chosen"])
    elif stage is None:
        # The loss alone would not do: on a small table even one unit can fit every row, but only with large weights.
        squares = sum(np.square(layer["kernel"]).sum(axis=(1, 2)) for layer in stages.variables["params"].values())
        stage = int(widths.narrowest_within((stages.loss + run.decay(settings) / 2 * squares)[: len(path)]))
    if not np.isfinite(stages.loss[stage]):
        raise ValueError("training diverged; try another trainer, or a smaller weight decay")
    if (counts := run.problem.counts) is not None and settings.metric != "accuracy":
        offsets = (choose_offsets(settings.metric, model.outputs(run.x), run.y, counts) for model in path)
        path = [replace(model, offsets=shift) for model, shift in zip(path, offsets, strict=True)]
    stage_by_step = np.searchsorted(stages.step[: len(path) - 1], np.arange(len(walk["losses"])), side="right")
    hidden = np.array([model.hidden for model in path], np.int16)[stage_by_step]
    return TableTraining(path[stage], path, walk["losses"], hidden)
