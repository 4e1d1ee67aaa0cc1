"""What a checkpoint records of its run, to refuse another: a digest for each argument and setting, under its name."""

import hashlib
import re
import sys
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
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
_CODE = "code"
_VERSION_1_KINDS = {"Swarm": "pso", "Search": "swarm"}


def describe(job: Job[Any], narrow: bool = True) -> dict[str, str]:
    rules = {name: getattr(job.stopping, name) for name in ("steps", "evaluations", "target", "patience")}
    return describe_parts(job.identity() | rules, narrow)


def describe_parts(parts: Mapping[str, Any], narrow: bool = True) -> dict[str, str]:
    """With `narrow`, numbers count as JAX will hold them, so that NumPy's and JAX's arrays are alike."""

    def described(name: str, value: Any) -> dict[str, str]:
        if isinstance(value, Struct) and not isinstance(value, Traced):
            own = is_own(type(value))
            kind = type(value).__name__.lower() if own else value.stored_as
            head = ({name: kind} if kind else {}) | (_code(name, type(value)) if own else {})
            return head | each(f"{name}.", {key: part for key, part in vars(value).items() if key not in _INCIDENTAL})
        if isinstance(value, tuple | list) and any(isinstance(item, Struct) for item in value):
            return each(f"{name}.", dict(enumerate(value)))
        leaves = jax.tree.leaves(value, is_leaf=lambda leaf: isinstance(leaf, Traced))
        if all(isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | str) for leaf in leaves):
            return {name: _values(leaves, narrow)}
        return {name: _CODE} | _code(name, value)

    def each(prefix: str, parts: Mapping[Any, Any]) -> dict[str, str]:
        return {key: text for name, part in parts.items() for key, text in described(f"{prefix}{name}", part).items()}

    return each("", parts)


def first_difference(theirs: Mapping[str, str], ours: Mapping[str, str]) -> str | None:
    """Only what both sides describe is compared, so a setting that a later release adds does not lock old files out."""
    return next((name.split("@")[0] for name, text in ours.items() if theirs.get(name, text) != text), None)


def another_run(path: Path, why: str) -> ValueError:
    return ValueError(f"{path} holds a different run ({why}): name another file, or delete this one")


def _code(name: str, value: Any) -> dict[str, str]:
    # Traces and bytecode can only be compared under the versions that made them.
    return {f"{name}@{version('jswarm')}/{jax.__version__}/{sys.implementation.cache_tag}": digest(value)}


def _values(leaves: list[Any], narrow: bool = False) -> str:
    """Part of the format, so that settings and data can be compared across releases."""
    total = hashlib.sha256()
    for leaf in leaves:
        array = np.frombuffer(leaf.encode(), np.uint8) if isinstance(leaf, str) else np.asarray(without_key(leaf))
        dtype = jax.dtypes.canonicalize_dtype(array.dtype) if narrow else array.dtype
        total.update(np.ascontiguousarray(array, dtype).view(np.uint8))
    return total.hexdigest()[:16]


def from_version_1(identity: Mapping[str, str]) -> dict[str, str]:
    """Version 1 used the names of the code."""
    renamed = {}
    for path, text in identity.items():
        name = re.sub(r"^\.(job\.task\.data\.|job\.task\.|job\.|stopping\.)?", "", path)
        renamed[re.sub(r"^trainer\b", "optimizer", name)] = _VERSION_1_KINDS.get(text, text.lower())
    return renamed


def comparable(theirs: Mapping[str, str], ours: Mapping[str, str], job: Job[Any]) -> dict[str, str]:
    """What a version 1 identity can be held to. Its digests of code missed changes, and some numbers were wide."""
    wide = describe(job, narrow=False)
    unknown = {name for name, text in ours.items() if text == _CODE or name.endswith("bounds")}
    # It did not count an NNX module's own weights as a warm start.
    unknown |= {name for name in ("variables", "validate_every") if _values([]) in (theirs.get(name), ours.get(name))}
    return {
        name: ours[name] if text == wide.get(name) else text for name, text in theirs.items() if name not in unknown
    }
