"""Any model as StableHLO."""

from collections.abc import Callable
from typing import Any

import jax

from jswarm.artifacts.interface import Runner, named

_TRACEBACKS = "jax_traceback_in_locations_limit"


def to_stablehlo(function: Callable[[Any], Any], shapes: Any, *, text: bool) -> tuple[bytes, Runner]:
    """The program, as MLIR's text or in JAX's own form, and a way to run it."""

    def main(given: Any) -> Any:
        if not _is_plain(shapes):
            given = jax.tree.unflatten(jax.tree.structure(shapes), [given[name] for name in named(shapes, "inputs")])
        return _plain(function(given), "prediction")

    # A program for several platforms takes the platform as a hidden first argument, which only JAX knows to pass.
    platforms = None if text else ("cpu", "cuda", "rocm", "tpu")
    # By default every step records the paths of its source files, which are no business of the file's readers.
    limit = jax.config.values[_TRACEBACKS]
    jax.config.update(_TRACEBACKS, 0)
    try:
        program = jax.export.export(jax.jit(main, keep_unused=True), platforms=platforms)(_plain(shapes, "inputs"))
    finally:
        jax.config.update(_TRACEBACKS, limit)
    content = program.mlir_module().encode() if text else bytes(program.serialize())
    return content, lambda x: named(jax.device_get(program.call(_plain(x, "inputs"))), "prediction")


def _is_plain(tree: Any) -> bool:
    parts = jax.tree.leaves(tree, is_leaf=lambda node: type(node) not in (dict, tuple, list, type(None)))
    return jax.tree_util.all_leaves(parts)


def _plain(tree: Any, stem: str) -> Any:
    """A file cannot name the user's own classes, so a pytree with any becomes a dict of its arrays."""
    return tree if _is_plain(tree) else named(tree, stem)
