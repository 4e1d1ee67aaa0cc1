"""Saving a run part-way, and going on from exactly there."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.flax

from jswarm.core.files import write_whole
from jswarm.core.keys import is_key, without_key
from jswarm.core.loop import Run
from jswarm.core.struct import Struct
from jswarm.core.tracing import Keyed, Traced
from jswarm.models.network import Network

FORMAT, VERSION = "jswarm-state", 1
# These change how a run is computed and not what it computes.
_INCIDENTAL = {"chunk", "devices", "row_bytes", "shapes"}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Checkpoint:
    """A file for `minimize` or `train` to save to as it goes. The same call, made again, resumes from it.

    Args:
        path: The file. One that holds another run is refused and left as it is.
        every: Steps between saves; by default a fiftieth of the run.
    """

    def __init__(self, path: str | os.PathLike[str], every: int | None = None) -> None:
        if every is not None and every < 1:
            raise ValueError(f"every must be at least 1, not {every}")
        self.path, self.every = Path(path), every
        self._identity: dict[str, str] = {}

    def restore(self, run: Run, job: Any) -> Run:
        self._identity = _identify(job, "")
        return _read(self.path, run, self._identity) if self.path.exists() else run

    def save(self, run: Run) -> None:
        _write(self.path, run, self._identity)


def save_state(path: str | os.PathLike[str], state: Any) -> None:
    """Writes an optimiser's state, or any pytree of arrays. An interrupted write leaves the old file whole."""
    _write(Path(path), state, {})


def load_state[T](path: str | os.PathLike[str], like: T) -> T:
    """The state in a file. `like` gives its structure: call `optimizer.init` as you did the first time."""
    return _read(Path(path), like, {})


def _arrays(tree: Any) -> dict[str, jax.Array]:
    return {
        jax.tree_util.keystr(path): jnp.asarray(without_key(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _write(path: Path, tree: Any, identity: dict[str, str]) -> None:
    metadata = {"format": FORMAT, "version": str(VERSION), "identity": json.dumps(identity)}
    write_whole(path, safetensors.flax.save(_arrays(tree), metadata))


def _read[T](path: Path, like: T, identity: dict[str, str]) -> T:
    try:
        with safetensors.safe_open(path, "flax") as file:
            metadata, stored = file.metadata() or {}, {name: file.get_tensor(name) for name in list(file.keys())}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint: {error}") from None
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is not a jswarm checkpoint")
    if int(metadata["version"]) > VERSION:
        raise ValueError(f"{path} was written by a newer jswarm (format {metadata['version']}): upgrade to open it")
    # Only what both sides describe is compared, so a setting that a later release adds does not lock old files out.
    theirs = json.loads(metadata["identity"])
    wanted = _arrays(like)
    differing = [name for name in identity if theirs.get(name, identity[name]) != identity[name]]
    differing += sorted(wanted.keys() ^ stored.keys())
    differing += [name for name in wanted if name in stored and _kind(stored[name]) != _kind(wanted[name])]
    if differing or bool(identity) > bool(theirs):
        part = (differing or ["kind"])[0].lstrip(".").split("@")[0]
        raise ValueError(f"{path} holds a different run (its {part} differs): name another file, or delete this one")
    leaves = [
        jax.random.wrap_key_data(stored[name], impl=jax.random.key_impl(leaf)) if is_key(leaf) else stored[name]
        for name, leaf in zip(wanted, jax.tree.leaves(like), strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _kind(array: jax.Array) -> tuple[Any, ...]:
    return array.shape, array.dtype


def _identify(value: Any, name: str) -> dict[str, str]:
    """A short description of each part of a job. A traced program can only be compared under one version of JAX."""
    if isinstance(value, Traced):
        return {f"{name}@@{jax.__version__}": value.digest} | _identify(value.constants, f"{name}.data")
    if isinstance(value, Struct):
        parts = [_identify(field, f"{name}.{key}") for key, field in vars(value).items() if key not in _INCIDENTAL]
        return {name: type(value).__name__} | {key: text for part in parts for key, text in part.items()}
    if isinstance(value, Keyed):
        return {}
    if isinstance(value, Network):
        return {}
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(value):
        if callable(leaf) or isinstance(leaf, str):
            digest.update(getattr(leaf, "__qualname__", leaf if isinstance(leaf, str) else "").encode())
        else:
            digest.update(np.ascontiguousarray(without_key(leaf)).view(np.uint8))
    return {name: digest.hexdigest()[:16]}
