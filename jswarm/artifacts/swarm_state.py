"""An optimiser's state as named arrays. The names belong to the file format, and outlive those of the code."""

import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jswarm.core.keys import is_key, without_key
from jswarm.swarm.evosax import Wrapped
from jswarm.swarm.scores import with_remainders
from jswarm.swarm.state import State

_NAMES = {
    ".space.start": "start",
    ".space.lower": "lower",
    ".space.upper": "upper",
    ".space.closed": "closed",
    ".extent": "extent",
    ".positions": "positions",
    ".velocities": "velocities",
    ".scores.loss": "losses",
    ".scores.violation": "violations",
    ".scores.remainder": "loss_remainders",
    ".scores.constraints": "constraints",
    ".bests": "personal_bests",
    ".best_scores.loss": "personal_losses",
    ".best_scores.violation": "personal_violations",
    ".best_scores.remainder": "personal_loss_remainders",
    ".best_scores.constraints": "personal_constraints",
    ".best": "best",
    ".best_score.loss": "best_loss",
    ".best_score.violation": "best_violation",
    ".best_score.remainder": "best_loss_remainder",
    ".best_score.constraints": "best_constraints",
    ".pending": "pending",
    ".retrying": "second_round",
    ".stalls": "personal_stalls",
    ".swarm_stall": "swarm_stall",
    ".age": "age",
    ".step": "step",
    ".steps": "planned_steps",
    ".evaluations": "evaluations",
}
# The arrays under these are numbered in order.
_GROUPS = {
    ".space.fixed": "frozen",
    ".counts": "count",
    ".memory": "memory",
    ".parts": "part",
}
# Version 1 used the paths of its code. These are the ones that have moved since.
_MOVED = {".basis": ".parts['LearnedBasis']", ".stall_watch": ".parts['Restarts']"}


def stored(state: State) -> dict[str, jax.Array]:
    """Every array of `state`, under its name in the newest format. A typed random key stays one."""
    return dict(zip(_names(state).values(), jax.tree.leaves(state), strict=True))


def restored(like: State, arrays: Mapping[str, jax.Array], version: int) -> State:
    """A state with the structure of `like`. A ValueError names the first array that is missing, extra or unlike."""
    like = with_remainders(like, "best_loss_remainder" in arrays)
    if version == 1:
        arrays = _from_version_1(like, arrays)
    wanted = stored(like)
    for name in sorted(wanted.keys() | arrays.keys()):
        if name not in wanted or name not in arrays or not _fits(arrays[name], wanted[name]):
            raise ValueError(f"its {name} differs")
    return jax.tree.unflatten(jax.tree.structure(like), [_as(arrays[name], leaf) for name, leaf in wanted.items()])


def _from_version_1(like: State, arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    moved, added = dict(_MOVED), {".space.closed": like.space.closed}
    if isinstance(like.memory, Wrapped):
        # An evosax algorithm worked in the user's own units.
        moved[".memory"] = ".memory.inner"
        added |= {".memory.origin": jnp.zeros_like(like.best), ".memory.unit": jnp.ones_like(like.best)}
    for path, array in arrays.items():
        old = next((old for old in moved if path.startswith(old)), None)
        added[path if old is None else path.replace(old, moved[old], 1)] = array
    # Walls that were one number for all coordinates may now be one for each, or the other way round.
    for path, wall in ((".space.lower", like.space.lower), (".space.upper", like.space.upper)):
        if path in added and added[path].shape != wall.shape:
            added[path] = wall
    names = _names(like)
    return {names.get(path, path): array for path, array in added.items()}


def _names(state: State) -> dict[str, str]:
    """The stored name of each path, in the order of the leaves."""
    numbers = {group: itertools.count() for group in _GROUPS}

    def name(path: str) -> str:
        group = next((group for group in _GROUPS if path.startswith(group)), None)
        return _NAMES[path] if group is None else f"{_GROUPS[group]}/{next(numbers[group])}"

    return {path: name(path) for path in (jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(state))}


def _fits(array: jax.Array, like: jax.Array) -> bool:
    ours, theirs = (jax.typeof(without_key(value)) for value in (array, like))
    return (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


def _as(array: jax.Array, like: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(without_key(array), impl=jax.random.key_impl(like)) if is_key(like) else array
