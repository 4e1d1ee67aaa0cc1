"""Saving a run part-way, and going on from exactly there."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jswarm.artifacts import swarm_state
from jswarm.artifacts.evaluation_log import EvaluationLog, is_log
from jswarm.artifacts.run_identity import (
    another_run,
    comparable,
    describe,
    describe_parts,
    first_difference,
    from_version_1,
)
from jswarm.core import history
from jswarm.core.driver import Job, Run
from jswarm.core.files import write_whole
from jswarm.core.formats import Format
from jswarm.core.keys import is_key, without_key
from jswarm.core.trees import require_count
from jswarm.swarm.state import State

FORMAT = Format("jswarm-state", 2, "a checkpoint")
# The file's name for each part of a run. Below these come the user's own names, and optax's.
_NAMES = {
    ".key": "key",
    ".history": "history",
    ".taken": "steps_taken",
    ".stopped": "stopped",
    ".lowest": "patience/loss",
    ".lowest_at": "patience/step",
    ".state": "swarm",
    ".state.batch_key": "batch_key",
    ".state.step": "training_step",
    ".state.running_loss": "running_loss",
    ".state.watch.latest": "validation/latest",
    ".state.watch.lowest": "validation/lowest",
    ".state.watch.variables": "validation/weights",
    ".state.trainer": "trainer",
    ".state.trainer.variables": "weights",
    ".state.trainer.moments": "optax",
    ".state.trainer.updates": "updates",
    ".state.trainer.trials": "line_search_trials",
    ".state.trainer.others": "statistics",
    ".state.trainer.swarm": "swarm",
    ".state.trainer.search.swarm": "swarm",
    ".state.trainer.search.others": "leader_statistics",
    ".state.masks": "masks",
    ".state.cuts": "cuts",
    ".state.next_chance": "next_chance",
    ".state.stages.variables": "stages/weights",
    ".state.stages.masks": "stages/masks",
    ".state.stages.widths": "stages/widths",
    ".state.stages.parameters": "stages/parameters",
    ".state.stages.loss": "stages/loss",
    ".state.stages.validation_loss": "stages/validation_loss",
    ".state.stages.step": "stages/step",
}


class Checkpoint:
    """A file for `minimize`, `train` or `prune_path` to save to as it goes. The same call, made again, resumes from it.

    Args:
        path: The file. One that holds another run is refused and left as it is.
        every: Steps between saves; by default a fiftieth of the run. With `workers`, every evaluation is saved.

    >>> settings = {"optimizer": jswarm.pso(4), "steps": 6, "checkpoint": jswarm.Checkpoint("run.ckpt", every=2)}
    >>> print(jswarm.minimize(jnp.square, 1.0, key, **settings, callback=lambda *_: True).steps)
    2
    >>> print(jswarm.minimize(jnp.square, 1.0, key, **settings).steps)
    6
    """

    def __init__(self, path: str | os.PathLike[str], every: int | None = None) -> None:
        require_count("every", 1 if every is None else every)
        self.path, self.every = Path(path), every
        self._identity: dict[str, str] = {}

    def held_optimizer(self) -> str | None:
        """The kind of optimiser in the file, such as "pso"; None if there is no file."""
        return _open(self.path, arrays=False)[1].get("optimizer") if self.path.exists() else None

    def evaluations(self, parts: Mapping[str, Any], plan: dict[str, Any]) -> EvaluationLog:
        """The file as a run with `workers` keeps it: every evaluation, as it comes in."""
        return EvaluationLog(self.path, describe_parts(parts, narrow=False), plan)

    def restore(self, job: Job[Any], fresh: Run) -> Run:
        self._identity = describe(job)
        if not self.path.exists():
            return fresh
        version, theirs, arrays = _open(self.path)
        if version == 1:
            theirs = comparable(theirs, self._identity, job)
            arrays = _run_from_version_1(arrays, fresh, job.stopping.steps)
        if part := first_difference(theirs, self._identity) if theirs else "kind":
            raise another_run(self.path, f"its {part} differs")
        run = _restored(self.path, fresh, arrays, version, _version_1_name if version == 1 else _name)
        if version == 1 and not _has_same_walls(run, fresh):
            raise another_run(self.path, "its bounds differ")
        if run.taken and (job.calls_back or not self._identity.keys() <= theirs.keys()):
            self._score_again(job, run)
        return run

    def save(self, run: Run) -> None:
        _write(self.path, run, self._identity, _name)

    def _score_again(self, job: Job[Any], run: Run) -> None:
        """Catches a change that no digest showed: in a file that a callback reads, or under other versions."""
        stored, now = _rescored(job, run)
        first = np.nan_to_num(np.abs(run.history["loss"][0]), posinf=0)
        if not np.isfinite(stored) or np.isclose(now, stored, rtol=1e-3, atol=1e-7 * first):
            return
        # A loss that never gives the same number twice cannot be checked in this way.
        if np.array_equal(_rescored(job, run)[1], now, equal_nan=True):
            raise another_run(self.path, f"its loss differs: what it scored as {stored:.6g} now scores {now:.6g}")


_rescored = jax.jit(lambda job, run: job.rescored(run))


def save_state(path: str | os.PathLike[str], state: Any) -> None:
    """Writes an optimiser's state, or any pytree of arrays. An interrupted write leaves the old file whole.

    >>> jswarm.save_state("step.state", {"step": 7})
    """
    _write(Path(path), state, {}, str)


def load_state[T](path: str | os.PathLike[str], like: T) -> T:
    """The state in a file. `like` gives its structure: call `optimizer.init` as you did the first time.

    >>> jswarm.save_state("step.state", {"step": 7})
    >>> print(jswarm.load_state("step.state", like={"step": 0})["step"])
    7
    """
    version, _, arrays = _open(Path(path))
    return _restored(Path(path), like, arrays, version, str)


def _name(path: str) -> str:
    path = path.replace(".state.training.", ".state.")
    known = max((part for part in _NAMES if f"{path}.".startswith((f"{part}.", f"{part}["))), key=len)
    return _NAMES[known] + path.removeprefix(known)


def _version_1_name(path: str) -> str:
    return path.replace(".trainer.search.", ".trainer.flight.")


def _run_from_version_1(arrays: dict[str, Any], fresh: Run, steps: int) -> dict[str, Any]:
    # It did not count the trials of line searches.
    arrays = {name: part for name, part in _parts(fresh, str)[0].items() if name == ".state.trainer.trials"} | arrays
    if steps <= history.MOST_ROWS:
        return arrays
    kept = jnp.minimum(history.step_of(jnp.arange(history.MOST_ROWS), steps), arrays[".taken"] - 1)
    return {name: array[kept] if name.startswith(".history") else array for name, array in arrays.items()}


def _has_same_walls(*runs: Run) -> bool:
    spaces = ([part.space for part in _parts(run, str)[0].values() if isinstance(part, State)] for run in runs)
    return all(
        np.allclose(before, after, atol=0 if old.is_real else 1)
        for old, new in zip(*spaces, strict=True)
        for before, after in ((old.lower, new.lower), (old.upper, new.upper))
    )


def _parts(tree: Any, name: Callable[[str], str]) -> tuple[dict[str, Any], Any]:
    """The arrays and the optimisers' states in a pytree, by name, and its structure above them."""
    parts, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda part: isinstance(part, State))
    return {name(jax.tree_util.keystr(path)): part for path, part in parts}, structure


def _write(path: Path, tree: Any, identity: Mapping[str, str], name: Callable[[str], str]) -> None:
    arrays: dict[str, np.ndarray] = {}
    for prefix, part in _parts(tree, name)[0].items():
        named = (
            {f"/{key}": array for key, array in swarm_state.stored(part).items()}
            if isinstance(part, State)
            else {"": part}
        )
        arrays |= {prefix + key: np.asarray(without_key(array), order="C") for key, array in named.items()}
    header = {key: str(value) for key, value in FORMAT.header(identity=json.dumps(identity)).items()}
    write_whole(path, safetensors.numpy.save(arrays, header))


def _open(path: Path, arrays: bool = True) -> tuple[int, dict[str, str], dict[str, Any]]:
    if is_log(path):
        raise another_run(path, "it was made with workers")
    with FORMAT.reading(path, safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
        header = FORMAT.read(file.metadata(), path)
        identity = json.loads(header["identity"])
        stored = {name: file.get_tensor(name) for name in list(file.keys()) if arrays}
    return header["version"], from_version_1(identity) if header["version"] == 1 else identity, stored


def _restored[T](path: Path, like: T, arrays: dict[str, Any], version: int, name: Callable[[str], str]) -> T:
    wanted, structure = _parts(like, name)
    left = {key: jnp.asarray(array) for key, array in arrays.items()}

    def take(prefix: str, part: Any) -> Any:
        if isinstance(part, State):
            own = [key for key in left if key.startswith(prefix + ("." if version == 1 else "/"))]
            return swarm_state.restored(
                part, {key[len(prefix) + (version > 1) :]: left.pop(key) for key in own}, version
            )
        array, usual = left.pop(prefix, None), jnp.asarray(without_key(part))
        if array is None or (array.shape, array.dtype) != (usual.shape, usual.dtype):
            raise ValueError(f"its {prefix.lstrip('.')} differs")
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(part)) if is_key(part) else array

    try:
        restored = structure.unflatten([take(prefix, part) for prefix, part in wanted.items()])
    except ValueError as error:
        raise another_run(path, str(error)) from None
    if left:
        raise another_run(path, f"its {min(left).lstrip('.')} differs")
    return restored
