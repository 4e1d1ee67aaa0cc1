"""Compiler settings for a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jswarm.backend.device import tuned_for_cpu
from jswarm.core.trees import is_traced

# XLA shares even a loop of a few microseconds among its threads, and the hand-over then costs more than the loop.
ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# YNNPACK makes aligned allocations at every call, which glibc 2.36 can fail to reuse, so that memory grows by
# gigabytes. Its products do that when programs run side by side, and all its work in a pass over many large blocks.
_YNNPACK = "xla_cpu_experimental_ynn_fusion_type"
SIDE_BY_SIDE = ONE_THREAD | {_YNNPACK: "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"}
LONG_PASS = {_YNNPACK: ""}


def for_steps(step_bytes: int) -> dict[str, str]:
    """The options for a loop whose largest array in one step has this size."""
    return ONE_THREAD if step_bytes < 2**18 else {}


def call_compiled[T](function: Callable[..., T], *args: Any, options: dict[str, str]) -> T:
    """`jit(function)(*args)`, with these compiler options on a CPU."""
    # Only the outermost jit can take options. Under another, even an operation on a constant is traced.
    outermost = not is_traced(args, jax.numpy.negative(0))
    return _jitted(function, tuple(options.items()) if outermost and tuned_for_cpu() else ())(*args)


@functools.cache
def _jitted(function: Callable[..., Any], options: tuple[tuple[str, str], ...]) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=dict(options))
