"""Comparing functions by what they compute, so that equal ones share a compilation and changed ones do not.

JAX compares functions by identity: a lambda written in a loop compiles again, and one whose globals changed does not.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.extend import core

from jswarm.core.identity import digest, fingerprint, hashable, is_own
from jswarm.core.jaxprs import has_callback, trace
from jswarm.core.struct import Struct, static

_code = jax.make_user_context(default_value=None)


@dataclasses.dataclass(frozen=True)
class Keyed:
    """A static argument that is compared by `key` in place of its `value`."""

    key: Hashable
    value: Any = dataclasses.field(compare=False)
    calls_back: bool = False

    @classmethod
    def of(cls, value: Any) -> "Keyed":
        """Compared as the value is, or by identity if it cannot be hashed."""
        return cls(hashable(value), value)

    @classmethod
    def by_shape(cls, tree: Any) -> "Keyed":
        """The shapes and dtypes of a pytree, compared as such."""
        leaves, structure = jax.tree.flatten(tree)
        shapes = tuple(
            jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype, True)) for leaf in leaves
        )
        return cls((shapes, structure), jax.tree.unflatten(structure, shapes))

    @classmethod
    def by_effect(cls, value: Any, use: Callable[..., Any], *args: Any) -> "Keyed":
        """Compared by the program `use(*args)`, which should exercise all that matters of `value`."""
        jaxpr, result = trace(use, *args)
        text, opaque = fingerprint(jaxpr)
        return cls((text, tuple(map(cls.of, opaque)), jax.tree.structure((args, result))), value, has_callback(jaxpr))

    def digested(self) -> Any:
        return self.value if isinstance(self.key, int) else self.key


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
        text, opaque = fingerprint(bare)
        program = Keyed((text, tuple(map(Keyed.of, opaque))), bare, has_callback(jaxpr))
        return cls(program=program, result=(structure, shapes), constants=list(jaxpr.consts))

    @property
    def digest(self) -> str:
        """A hash of the program, of its arrays, and of what it calls back."""
        return digest(self)

    def digested(self) -> Any:
        return self.program.value, self.constants

    @property
    def calls_back(self) -> bool:
        """Whether part of it runs in Python, where it can read what no digest sees."""
        return self.program.calls_back

    @property
    def shapes(self) -> Any:
        """The result's structure, shapes and dtypes."""
        structure, shapes = self.result
        return structure.unflatten(jax.ShapeDtypeStruct(*shape) for shape in shapes)

    def __call__(self, *args: Any) -> Any:
        outputs = jax.core.eval_jaxpr(self.program.value, [], *self.constants, *jax.tree.leaves(args))
        return self.result[0].unflatten(outputs)


def current_code(settings: Struct) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX traces again if the user's classes or functions in `settings` have changed."""
    code = list(_own_code(settings))
    return _code(digest(code)) if code else contextlib.nullcontext()


def _own_code(value: Any) -> Iterator[Any]:
    if isinstance(value, Struct):
        yield from [type(value)] if is_own(type(value)) else []
        value = list(vars(value).values())
    if isinstance(value, tuple | list):
        yield from (code for part in value for code in _own_code(part))
    elif callable(value) and jax.tree_util.all_leaves([value]):
        yield value
