"""Comparing functions by what they compute, so that equal ones share a compilation.

JAX compares functions by identity: a lambda written in a loop, or a second `optax.adam(0.01)`, compiles again.
"""

import dataclasses
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jswarm.core.jaxprs import trace
from jswarm.core.keys import without_key
from jswarm.core.struct import Struct, static

# These hold rules for differentiating or batching a call, and do not change its value.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule"}

type Fingerprint = tuple[str, tuple[Hashable, ...]]
_fingerprints: weakref.WeakKeyDictionary[Any, Fingerprint] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Keyed:
    """A static argument that is compared by `key` in place of its `value`."""

    key: Hashable
    value: Any = dataclasses.field(compare=False)
    digest: str | None = None

    @classmethod
    def of(cls, value: Any) -> "Keyed":
        """Compared as the value is, or by identity if it cannot be hashed."""
        try:
            hash(value)
        except TypeError:
            return cls(id(value), value)
        return cls(value, value)

    @classmethod
    def by_effect(cls, value: Any, use: Callable[..., Any], *args: Any) -> "Keyed":
        """Compared by the program `use(*args)`, which should exercise all that matters of `value`."""
        jaxpr, result = trace(use, *args)
        opaque: list[Hashable] = []
        digest = hashlib.sha256(_describe(jaxpr, opaque).encode()).hexdigest()
        return cls((tuple(opaque), jax.tree.structure(result)), value, digest)


class Traced(Struct):
    """A function as a pytree: its program is static, and the arrays that it closes over are leaves."""

    program: Keyed = static()
    result: Any = static()
    constants: list[Any]

    @classmethod
    def of(cls, function: Callable[..., Any], *args: Any) -> "Traced":
        """`function`, for arguments shaped like `args`."""
        jaxpr, result = trace(function, *args)
        leaves, structure = jax.tree.flatten(result)
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        body = jaxpr.jaxpr
        # The constants become arguments, so a cached program keeps no data alive.
        inputs, names = [*body.constvars, *body.invars], body.debug_info.with_unknown_names()
        bare = core.Jaxpr([], inputs, body.outvars, body.eqns, body.effects, names)
        return cls(program=Keyed(_fingerprint(bare), bare), result=(structure, shapes), constants=list(jaxpr.consts))

    @property
    def digest(self) -> str:
        """A hash of the program, the same in every process that has the same version of JAX."""
        return _fingerprint(self.program.value)[0]

    @property
    def shapes(self) -> Any:
        """The result's structure, shapes and dtypes."""
        structure, shapes = self.result
        return structure.unflatten(jax.ShapeDtypeStruct(*shape) for shape in shapes)

    def __call__(self, *args: Any) -> Any:
        outputs = jax.core.eval_jaxpr(self.program.value, [], *self.constants, *jax.tree.leaves(args))
        return self.result[0].unflatten(outputs)


def _fingerprint(jaxpr: Any) -> Fingerprint:
    """A hash of the equations, and the objects in them that only their own `==` can compare."""
    if jaxpr in _fingerprints:
        return _fingerprints[jaxpr]
    opaque: list[Hashable] = []
    numbers: dict[Any, int] = {}

    def name(variable: Any) -> str:
        if isinstance(variable, core.Literal):
            return f"{_describe(np.asarray(variable.val), opaque)}:{variable.aval}"
        return f"{numbers.setdefault(variable, len(numbers))}:{variable.aval}"

    lines = [" ".join(map(name, [*jaxpr.constvars, *jaxpr.invars]))]
    for equation in jaxpr.eqns:
        parameters = [(key, value) for key, value in sorted(equation.params.items()) if key not in _RULES]
        variables = " ".join(map(name, [*equation.invars, *equation.outvars]))
        lines.append(f"{equation.primitive.name} {_describe(parameters, opaque)} {variables}")
    lines.append(" ".join(map(name, jaxpr.outvars)))
    _fingerprints[jaxpr] = hashlib.sha256("\n".join(lines).encode()).hexdigest(), tuple(opaque)
    return _fingerprints[jaxpr]


def _describe(value: Any, opaque: list[Hashable]) -> str:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        digest, inner = _fingerprint(getattr(value, "jaxpr", value))
        opaque.extend(inner)
        return digest + _describe(list(getattr(value, "consts", [])), opaque)
    if isinstance(value, tuple | list):
        return f"({','.join(_describe(item, opaque) for item in value)})"
    if isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer):
        data = np.asarray(without_key(value))
        return f"{value.dtype}{value.shape}{hashlib.sha256(data.tobytes()).hexdigest()}"
    if isinstance(value, jax.core.Tracer) or callable(value) or " at 0x" in (text := repr(value)):
        opaque.append(Keyed.of(value))
        return type(value).__name__
    return text
