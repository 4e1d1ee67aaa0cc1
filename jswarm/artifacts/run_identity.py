"""What a checkpoint records of its run, to refuse another: a digest for each argument and setting, under its name."""

import hashlib
import re
import sys
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from jswarm.core.driver import Job
from jswarm.core.identity import digest, is_own
from jswarm.core.keys import without_key
from jswarm.core.struct import Struct
from jswarm.core.tracing import Traced

# These change how a run is computed and not what it computes, or follow from other settings.
_INCIDENTAL = {"chunk", "devices", "most_trials", "averages"}
_VERSION_1_KINDS = {"Swarm": "pso", "Search": "swarm"}


def describe(job: Job[Any]) -> dict[str, str]:
    rules = {name: getattr(job.stopping, name) for name in ("steps", "evaluations", "target", "patience")}
    return {key: text for name, part in (job.identity() | rules).items() for key, text in _described(name, part).items()}


def vouches(theirs: Mapping[str, str], ours: Mapping[str, str]) -> bool:
    """Whether every part could be compared."""
    return ours.keys() <= theirs.keys()


def _described(name: str, value: Any) -> dict[str, str]:
    if isinstance(value, Struct) and not isinstance(value, Traced):
        own = is_own(type(value))
        parts = {name: type(value).__name__.lower() if own else value.stored_as} if own or value.stored_as else {}
        for key, field in vars(value).items():
            parts |= {} if key in _INCIDENTAL else _described(f"{name}.{key}", field)
        return parts | (_code(name, type(value)) if own else {})
    if isinstance(value, tuple | list) and any(isinstance(item, Struct) for item in value):
        return {key: text for at, item in enumerate(value) for key, text in _described(f"{name}.{at}", item).items()}
    leaves = jax.tree.leaves(value, is_leaf=lambda leaf: isinstance(leaf, Traced))
    if not all(isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | str) for leaf in leaves):
        return {name: "code"} | _code(name, value)
    return {name: _values(leaves)}


def _code(name: str, value: Any) -> dict[str, str]:
    # Traces and bytecode can only be compared under the versions that made them.
    return {f"{name}@{version('jswarm')}/{jax.__version__}/{sys.implementation.cache_tag}": digest(value)}


def _values(leaves: list[Any]) -> str:
    """Part of the format, so that settings and data can be compared across releases."""
    total = hashlib.sha256()
    for leaf in leaves:
        total.update(leaf.encode() if isinstance(leaf, str) else np.ascontiguousarray(without_key(leaf)).view(np.uint8))
    return total.hexdigest()[:16]


def from_version_1(identity: Mapping[str, str]) -> dict[str, str]:
    """Version 1 used the code's own names, and described code in ways that missed changes."""
    renamed = {}
    for path, text in identity.items():
        name = re.sub(r"^\.(job\.task\.data\.|job\.task\.|job\.|stopping\.)?", "", path)
        name = re.sub(r"^trainer\b", "optimizer", name)
        is_digest = re.fullmatch("[0-9a-f]{16}", text)
        renamed[name] = text if is_digest else _VERSION_1_KINDS.get(text, text.lower())
    return renamed
