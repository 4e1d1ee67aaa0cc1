"""Compiler settings for programs made of many small steps."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jswarm.core.chunks import on_cpu
from jswarm.core.trees import is_traced

# XLA shares even a loop of a few microseconds among its threads, and the hand-over then costs more than the loop.
ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# YNNPACK's matrix product allocates at every call. From several threads at once that fragments glibc's heap by
# gigabytes over a long run, so programs that run side by side use it for all but products.
SIDE_BY_SIDE = ONE_THREAD | {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
}


def call_compiled[T](function: Callable[..., T], *args: Any, step_bytes: int) -> T:
    """`jit(function)(*args)`, on one CPU thread if `step_bytes`, the largest array of one step, is small."""
    # Only the outermost jit can take options. Under another, even an operation on a constant is traced.
    outermost = not is_traced(args, jax.numpy.negative(0))
    return _jitted(function, step_bytes < 2**18 and outermost and on_cpu())(*args)


@functools.cache
def _jitted(function: Callable[..., Any], one_thread: bool) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=ONE_THREAD if one_thread else None)
