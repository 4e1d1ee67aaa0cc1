"""Training and pruning on tables, many at once: the code behind `jswarm fit` and the estimators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jswarm.artifacts.table_model import TableModel
from jswarm.data.tables.encoding import Encoder
from jswarm.data.tables.problem import Problem
from jswarm.fitting.scoring import choose_offsets
from jswarm.fitting.table_choice import choose_by_objective, choose_by_validation, draw_validation
from jswarm.fitting.table_settings import SWARMS, Program, Settings, padded_size
from jswarm.models.mlp import MLP
from jswarm.pruning.shrink import sliced
from jswarm.pruning.structure import Structure, analyse
from jswarm.sweeps.engine import map_runs
from jswarm.training.path import prune_path


@dataclass(frozen=True, eq=False)
class Trained:
    """The model that training chose, the models at every width, and the loss and the width at each step."""

    model: TableModel
    path: list[TableModel]
    losses: np.ndarray
    widths: np.ndarray


@dataclass(frozen=True, eq=False)
class _Run:
    """One walk down the widths. The rows in `held_out` get no weight, so that they can judge it."""

    problem: Problem
    encoder: Encoder
    x: np.ndarray
    y: np.ndarray
    seed: int
    held_out: np.ndarray
    penalty: float

    def decay(self, settings: Settings) -> float:
        rows = len(self.x) - len(self.held_out)
        return self.penalty / rows if settings.weight_decay is None else settings.weight_decay


def train_models(
    problems: Sequence[Problem],
    seeds: Sequence[int],
    settings: Settings,
    progress: Callable[[float], None] = lambda done: None,
) -> list[Trained]:
    """Learn the encoding, train, prune and choose a width for each problem, from its own rows alone.

    `progress` is told how many problems' worth of work is done.
    """
    runs = [_prepare(problem, seed, settings.penalties[0]) for problem, seed in zip(problems, seeds, strict=True)]
    tries = len(settings.penalties) if settings.judge == "validation" else 0
    stages: list[int | None] = [None] * len(runs)
    if tries:
        trials = [
            replace(run, held_out=draw_validation(run.problem, run.seed), penalty=penalty)
            for run in runs
            for penalty in settings.penalties
        ]
        walks = _walk_all(trials, settings, lambda done, _: progress(done / (tries + 1)))
        for place, run in enumerate(runs):
            own = slice(place * tries, (place + 1) * tries)
            paths, rows = [_models(run, walk, settings) for walk in walks[own]], trials[own][0].held_out
            best, stages[place] = choose_by_validation(paths, run.x[rows], run.y[rows])
            runs[place] = replace(run, penalty=settings.penalties[best])
    walks = _walk_all(runs, settings, lambda done, _: progress((len(runs) * tries + done) / (tries + 1)))
    return [_finish(*parts, settings) for parts in zip(runs, walks, stages, strict=True)]


def _prepare(problem: Problem, seed: int, penalty: float) -> _Run:
    problem = replace(problem, target=problem.target.learn(problem.y))
    encoder = Encoder.learn(problem.columns)
    x, y = encoder.encode(problem.columns), problem.target.encode(problem.y)
    return _Run(problem, encoder, x, y, seed, held_out=np.zeros(0, int), penalty=penalty)


@partial(jax.jit, static_argnums=0)
def _walk(program: Program, run: dict[str, jax.Array]) -> dict[str, Any]:
    decay: dict[str, Any] = {} if program.preset == "paper" else {"weight_decay": run["decay"]}
    data = run["x"], run["y"], run["weights"]
    path = prune_path(program.network, data, jax.random.key(run["seed"]), **program.arguments(), **decay)
    return {"stages": path.stages, "cuts": path.cuts, "chosen": path.chosen, "losses": path.history["loss"]}


def _walk_all(runs: list[_Run], settings: Settings, progress: Callable[[int, int], None]) -> list[dict[str, Any]]:
    size = padded_size(max(len(run.x) for run in runs))
    # Splits and folds can differ in their rare categories, so spare inputs stay 0. A swarm would pay to search more.
    spare = 0 if settings.program.trainer in SWARMS or settings.program.preset == "paper" else -settings.inputs % 8
    x = np.zeros((len(runs), size, settings.inputs + spare), np.float32)
    y = np.zeros((len(runs), size, *runs[0].y.shape[1:]), runs[0].y.dtype)
    weights = np.zeros((len(runs), size), np.float32)
    for place, run in enumerate(runs):
        rows, inputs = run.x.shape
        x[place, :rows, :inputs], y[place, :rows], weights[place, :rows] = run.x, run.y, 1
        weights[place, run.held_out] = 0
    seeds = np.array([run.seed for run in runs], np.uint32)
    decays = np.array([run.decay(settings) for run in runs], np.float32)
    stacked = {"x": x, "y": y, "weights": weights, "seed": seeds, "decay": decays}
    walks = map_runs(partial(_walk, settings.program), stacked, progress=progress)
    return [jax.tree.map(itemgetter(place), walks) for place in range(len(runs))]


def _models(run: _Run, walk: dict[str, Any], settings: Settings) -> list[TableModel]:
    """The really smaller network of each stage that was reached."""
    stages, target, models = walk["stages"], run.problem.target, []
    structure = _structure(settings.program.network, stages.variables["params"]["Dense_0"]["kernel"].shape[1])
    # An input that never varied still has its random weights, which a new value would set off.
    varied = run.x.any(axis=0)[:, None]
    for stage in range(walk["cuts"] + 1):
        layers = sliced(structure, *jax.tree.map(itemgetter(stage), (stages.variables, stages.masks)))["params"]
        inner, outer = layers["Dense_0"], layers["Dense_1"]
        inner["kernel"] = inner["kernel"][: len(varied)] * varied
        if target.outputs == 2:
            outer = {name: np.concatenate([-half, half], axis=-1) / 2 for name, half in outer.items()}
        network = settings.program.network.clone(hidden=inner["bias"].shape, outputs=target.outputs)
        variables = {"params": {"Dense_0": inner, "Dense_1": outer}}
        models.append(TableModel(network, variables, run.encoder, target, np.zeros(target.outputs)))
    return models


@lru_cache(maxsize=64)
def _structure(network: MLP, inputs: int) -> Structure:
    x = np.zeros((2, inputs), np.float32)
    return analyse(network, jax.eval_shape(network.init, jax.random.key(0), x), x)


def _finish(run: _Run, walk: dict[str, Any], stage: int | None, settings: Settings) -> Trained:
    path, stages = _models(run, walk, settings), walk["stages"]
    if settings.judge == "loop":
        stage = int(walk["chosen"])
    elif stage is None:
        stage = choose_by_objective(stages, len(path), run.decay(settings))
    if not np.isfinite(stages.loss[stage]):
        raise ValueError("training diverged; try another trainer, or a smaller weight decay")
    if (counts := run.problem.counts) is not None and settings.metric != "accuracy":
        offsets = (choose_offsets(settings.metric, model.outputs(run.x), run.y, counts) for model in path)
        path = [replace(model, offsets=shift) for model, shift in zip(path, offsets, strict=True)]
    stage_by_step = np.searchsorted(stages.step[: len(path) - 1], np.arange(len(walk["losses"])), side="right")
    widths = np.array([model.hidden for model in path])[stage_by_step]
    return Trained(path[stage], path, walk["losses"], widths)
