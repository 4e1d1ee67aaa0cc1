"""`vmap` with bounded memory."""

from collections.abc import Callable
from typing import Any

import jax

from jswarm.core.jaxprs import has_convolution, largest_array, trace


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def working_bytes() -> int:
    """How large an intermediate array should get: it fits a CPU's cache, or fills an accelerator."""
    return 2**19 if on_cpu() else 2**29


def map_in_chunks(function: Callable[[Any], Any], stacked: Any, chunk: int | None = None) -> Any:
    """`function` over the first axis of `stacked`, `chunk` at a time. By default the chunk follows from its arrays."""
    count = len(jax.tree.leaves(stacked)[0])
    # jit traces the function once, however often it is looked at or called below.
    function = jax.jit(function)
    if chunk is None:
        jaxpr, _ = trace(function, jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stacked))
        # On a CPU, vmap turns a convolution into a grouped one, which is slower than a loop.
        most = 1 if on_cpu() and has_convolution(jaxpr) else max(1, working_bytes() // largest_array(jaxpr))
        # A remainder would be compiled a second time.
        chunk = max(size for size in range(1, min(most, count) + 1) if count % size == 0)
        if 2 * chunk < min(most, count):
            chunk = most
    if chunk >= count > 1:
        return jax.vmap(function)(stacked)
    return jax.lax.map(function, stacked, batch_size=chunk if chunk > 1 else None)
