"""Compiling with XLA options, which a later JAX may no longer have."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jswarm.core.trees import is_traced

type Options = tuple[tuple[str, str | int], ...]

_refused: set[tuple[str, str | int]] = set()


def with_options[T](attempt: Callable[[Options], T], options: Options) -> T:
    """`attempt(options)`, without those that XLA refuses. They serve only speed and memory."""
    options = tuple(option for option in options if option not in _refused)
    try:
        return attempt(options)
    except jax.errors.JaxRuntimeError as error:
        if not (named := {option for option in options if option[0] in str(error)}):
            raise
    _refused.update(named)
    return with_options(attempt, options)


def call_compiled[T](function: Callable[..., T], *args: Any, options: Options) -> T:
    """`jit(function)(*args)`, with these compiler options."""
    # Only the outermost jit can take options. Under another, even an operation on a constant is traced.
    if options and is_traced(args, jax.numpy.negative(0)):
        options = ()
    return with_options(lambda options: _jitted(function, options)(*args), options)


@functools.cache
def _jitted(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=dict(options))
