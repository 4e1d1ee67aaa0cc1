"""The one notion of "the same run": a traced program, its arrays, and the code and closure of what it calls back.

A digest is the same in every process with the same versions of Python and JAX. Trace under `backend.portable()` for one
that is also the same on every device.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import logging
import re
import sysconfig
import types
import weakref
from collections.abc import Hashable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jswarm.core.jaxprs import bind, trace
from jswarm.core.keys import without_key

# These hold rules for differentiating or batching a call. A derivative is compared by its own trace.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule"}
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen")
_PLAIN = (type(None), bool, int, float, complex, str, bytes, PurePath, np.dtype)


class Fingerprint(NamedTuple):
    """A hash of a jaxpr's equations, and the objects in them that no text describes, such as callbacks."""

    text: str
    opaque: tuple[Any, ...]


_fingerprints: weakref.WeakKeyDictionary[Any, Fingerprint] = weakref.WeakKeyDictionary()


def digest(*values: Any) -> str:
    """A hash of arrays, pytrees, traced programs and Python functions, by what they hold now.

    A function counts with its code, its closure, and the globals that it reads. A library's function counts without
    its globals, and what cannot be pickled, such as a lock, by its type alone. An object may say what counts of it
    with a method `digested`.
    """
    total = hashlib.sha256()
    for part in _parts(values, {}):
        total.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return total.hexdigest()


def hashable(value: Any) -> Hashable:
    """The value itself, or its identity if it cannot be hashed. The caller keeps it alive."""
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


def fingerprint(jaxpr: Any, derivatives: bool = True) -> Fingerprint:
    """Of a jaxpr, with the constants of a closed one."""
    opaque: list[Any] = []
    numbers: dict[Any, int] = {}

    def describe(value: Any) -> str:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            inner = fingerprint(value, derivatives)
            opaque.extend(inner.opaque)
            return inner.text
        if isinstance(value, tuple | list):
            return f"({','.join(map(describe, value))})"
        if isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer):
            return digest(value)
        if isinstance(value, jax.sharding.Mesh) and value.empty:
            return "no mesh"
        if isinstance(value, jax.core.Tracer) or callable(value) or " at 0x" in (text := repr(value)):
            opaque.append(value)
            return type(value).__name__
        return text

    def name(variable: Any) -> str:
        if isinstance(variable, core.Literal):
            return f"{np.asarray(variable.val).tobytes().hex()}={variable.aval}"
        return f"{numbers.setdefault(variable, len(numbers))}:{variable.aval}"

    body = getattr(jaxpr, "jaxpr", jaxpr)
    if (known := _fingerprints.get(body) if derivatives else None) is None:
        lines = [" ".join(map(name, [*body.constvars, *body.invars]))]
        for equation in body.eqns:
            parameters = [(key, value) for key, value in sorted(equation.params.items()) if key not in _RULES]
            variables = " ".join(map(name, [*equation.invars, *equation.outvars]))
            lines.append(f"{equation.primitive.name} {describe(parameters)} {variables}")
            if derivatives and (backward := _own_derivative(equation)) is not None:
                inner = fingerprint(backward, derivatives=False)
                lines.append(inner.text)
                opaque.extend(inner.opaque)
        lines.append(" ".join(map(name, body.outvars)))
        known = Fingerprint(hashlib.sha256("\n".join(lines).encode()).hexdigest(), tuple(opaque))
        if derivatives:
            _fingerprints[body] = known
    opaque[:] = known.opaque
    # Not kept with the rest: a NumPy array can be changed in place.
    constants = describe(list(getattr(jaxpr, "consts", [])))
    return Fingerprint(known.text + constants, tuple(opaque))


def _own_derivative(equation: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """The backward pass of a call for which the user wrote a rule."""
    if equation.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return None
    if _is_library(equation.params["call_jaxpr"].jaxpr.debug_info.func_filename or ""):
        return None

    def backward(*inputs: Any) -> Any:
        fixed = equation.params["num_consts"]
        outputs, pull = jax.vjp(lambda *live: bind(equation, *inputs[:fixed], *live), *inputs[fixed:])
        return pull(outputs)

    # A swarm needs no derivative, so a rule that fails is no error here.
    with contextlib.suppress(Exception):
        return trace(backward, *(variable.aval for variable in equation.invars))[0]
    return None


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file


def is_own(value: type | types.ModuleType) -> bool:
    """Whether the user wrote this class or module, so that its code may change under the same name."""
    module = inspect.getmodule(value)
    if module is None or module.__name__ == "__main__":
        return True
    if file := getattr(module, "__file__", None):
        return not _is_library(file) and file.endswith(".py")
    return getattr(module.__spec__, "origin", None) not in ("built-in", "frozen")


def _parts(value: Any, open_: dict[int, tuple[int, Any]]) -> Iterator[Any]:
    """Texts and buffers that describe `value`. `open_` has the code that was met, and the objects being described."""
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, jax.core.Tracer):
        yield str(value.aval)
    elif isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype != object:
        yield f"{value.dtype}{value.shape}"
        yield np.ascontiguousarray(without_key(value)).reshape(-1).view(np.uint8)
    elif id(value) in open_:
        yield f"again {open_[id(value)][0]}"
    else:
        open_[id(value)] = len(open_), value
        for inner in _contents(value):
            yield from _parts(inner, open_)
        yield "end"
        if not isinstance(value, types.FunctionType | type):
            del open_[id(value)]


def _contents(value: Any) -> list[Any]:
    if isinstance(value, tuple | list) and not hasattr(value, "__dict__"):
        return [len(value), *value]
    if type(value) is dict:
        return [*value.items()]
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return [*fingerprint(value)]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        return _function_contents(value)
    if isinstance(value, type):
        own = [vars(base) for base in value.__mro__ if is_own(base)]
        members = [(name, item) for each in own for name, item in each.items() if _is_behaviour(name, item)]
        return [value.__qualname__, *members]
    if isinstance(value, types.ModuleType | logging.Logger):
        return [getattr(value, "__name__", "")]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property | functools.cached_property | staticmethod | classmethod):
        return [getattr(value, name, None) for name in ("fget", "func", "__func__")]
    if isinstance(value, jax.tree_util.PyTreeDef):
        return [re.sub(" at 0x[0-9a-f]+", "", str(value))]
    if hasattr(type(value), "digested"):
        return [value.digested()]
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        # A Flax module also holds a private serial number.
        fields = {field.name for field in dataclasses.fields(value)}
        return [type(value), *(item for item in vars(value).items() if item[0] in fields or item[0][0] != "_")]
    if callable(value) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return [type(value), getattr(value, "__dict__", None)]
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _is_behaviour(name: str, item: Any) -> bool:
    return isinstance(item, types.FunctionType) or not name.startswith(("__", "_abc_"))


def _function_contents(function: types.FunctionType) -> list[Any]:
    code, cells = function.__code__, []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            cells.append(cell.cell_contents)
    contents = [code, function.__defaults__, function.__kwdefaults__, cells]
    if _is_library(code.co_filename):
        return contents
    names = sorted(_names(code))
    # `settings.SHIFT` reads the global `settings`, and then a name in that module.
    scopes = [function.__globals__]
    for scope in scopes:
        read = [(name, scope[name]) for name in names if name in scope]
        contents += read
        modules = [item for item in [*cells, *dict(read).values()] if isinstance(item, types.ModuleType)]
        scopes += [vars(item) for item in modules if is_own(item) and not any(vars(item) is old for old in scopes)]
    return contents


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))
