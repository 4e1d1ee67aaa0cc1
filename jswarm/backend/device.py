"""Which kind of device a program is being traced for, and the switch that turns all tuning off."""

import contextlib
import os
from typing import Any

import jax

# JAX keeps these in the key of every trace, so a program made for one setting is never used for another.
_assumed = jax.make_user_context(default_value=None)
_portable = jax.make_user_context(default_value=os.environ.get("JSWARM_PORTABLE") == "1")


def portable() -> contextlib.AbstractContextManager[Any]:
    """A context with no tuning for any kind of device, as `JSWARM_PORTABLE=1` gives a whole process.

    Use it to rule the tuning out as the cause of a fault, or to trace on a CPU what another device will run.

    >>> with jswarm.portable():
    ...     result = jswarm.minimize(jnp.square, 1.0, key, optimizer=jswarm.pso(), steps=30)
    >>> bool(result.loss < 1e-3)
    True
    """
    return _portable(True)


def assume(name: str) -> contextlib.AbstractContextManager[Any]:
    """A context that takes the branches meant for "cpu", "gpu" or "tpu"."""
    return contextlib.nullcontext() if name == platform() else _assumed(name)


def following(*trees: Any) -> contextlib.AbstractContextManager[Any]:
    """A context for the device that these arrays were put on, if they were: JAX will run there."""
    arrays = (leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array))
    placed = (array for array in arrays if not isinstance(array, jax.core.Tracer) and array.committed)
    return assume(
        _assumed.value or next((device.platform for array in placed for device in array.devices()), platform())
    )


def platform() -> str:
    """The kind of device in use: "cpu", "gpu" or "tpu"."""
    device = jax.default_device.value
    return _assumed.value or getattr(device, "platform", device) or jax.default_backend()


def on_cpu() -> bool:
    return platform() == "cpu"


def tuned_for_cpu() -> bool:
    return not _portable.value and on_cpu()


def tuned_for_accelerator() -> bool:
    return not _portable.value and not on_cpu()


def apart[T](value: T) -> T:
    """Keeps XLA from fusing a value into its readers, which helps only on a CPU."""
    return jax.lax.optimization_barrier(value) if tuned_for_cpu() else value


def exact_products() -> contextlib.AbstractContextManager[Any]:
    """A context in which float32 products keep all their bits, unless the user has set a precision.

    GPUs and TPUs round them by default, and a small regression then stalls far above its optimum. A CPU loses
    nothing by it, and so traces the same program as they do.
    """
    if jax.default_matmul_precision.value is not None:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")
