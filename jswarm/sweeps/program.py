"""One run as a compiled program: how many runs share a call, and on which devices."""

import functools
import math
import platform
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jswarm.backend.compiling import SIDE_BY_SIDE
from jswarm.backend.device import on_cpu, tuned_for_cpu
from jswarm.core.compiling import with_options
from jswarm.core.jaxprs import equations
from jswarm.core.tracing import Traced

# Past this many runs a device is already busy, and a lost call would cost more than it saves.
WIDEST = 1024
# The rest is left to fragmentation and to the caller's own arrays.
USABLE_MEMORY = 0.6


@dataclass(frozen=True)
class Finished:
    """The outputs of some runs, what made them, and how many runs one call now takes."""

    outputs: Any
    seconds: float
    batch: int
    environment: dict[str, Any]


def count_rows(stacked: Any) -> int:
    return len(jax.tree.leaves(stacked)[0])


def take_rows(stacked: Any, rows: int | slice | np.ndarray) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], stacked)


def join_rows(parts: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


@functools.cache
def list_versions() -> dict[str, str]:
    names = ("jswarm", "jax", "jaxlib", "flax", "optax")
    return {name: next((package.version for package in distributions(name=name)), "uninstalled") for name in names}


def describe_environment(device: jax.Device | None) -> dict[str, Any]:
    """The versions and hardware on which identical results depend. Plain Python has no device."""
    kind, name = (device.platform, device.device_kind) if device else ("cpu", "Python")
    return {**list_versions(), "platform": kind, "device": name, "machine": platform.machine()}


def device_memory(device: jax.Device) -> float:
    """The bytes that a device can hold: infinite if its allocator does not say."""
    return (device.memory_stats() or {}).get("bytes_limit", math.inf)


class CompiledRun:
    """A traced run, ready to be called on stacked rows from any thread.

    Every call has the same shape, `width` runs on each device, and a short last call is padded. So the arithmetic of
    a run does not depend on its place, on its neighbours or on the number of devices. `runs` is how many are to come.
    """

    def __init__(self, traced: Traced, row: Any, runs: int, width: int | None, devices: Sequence[jax.Device]) -> None:
        self._devices = tuple(devices)
        constants, function = jax.tree.flatten(traced)
        self._constants = jax.device_put(constants, _sharding(self._devices))
        leaves, inputs = jax.tree.flatten(row)
        types = tuple(tuple(map(jax.typeof, arrays)) for arrays in (self._constants, leaves))
        # JAX's switches are local to a thread, and the calls come from other threads.
        self._x64, self._on_cpu = jax.config.jax_enable_x64, on_cpu()
        settings = self._devices, self._x64, tuned_for_cpu()
        self._compile = functools.cache(functools.partial(_compile, function, inputs, *types, *settings))
        self._compiling = threading.Lock()
        self._may_narrow = width is None
        # One run fits a core's cache, and a wide vmap does not: a CPU gets its breadth from threads.
        self._width = width or (1 if self._on_cpu else self._estimate_width(traced, runs))

    @property
    def batch(self) -> int:
        return self._width * len(self._devices)

    def run(self, rows: Any) -> Finished:
        """Runs every row, at half the width each time that memory runs out."""
        while True:
            width = self._width
            try:
                with jax.enable_x64(self._x64):
                    return self._run_at(width, rows)
            except jax.errors.JaxRuntimeError as error:
                if not _lacks_memory(error):
                    raise
                if width == 1 or not self._may_narrow:
                    advice = "make the run smaller" if width == 1 else "leave width= out, and one that fits is found"
                    raise ValueError(f"the device's memory is too small for a width of {width}: {advice}") from error
                self._width = math.ceil(width / 2)

    def _run_at(self, width: int, rows: Any) -> Finished:
        with self._compiling:
            executable = self._compile(width)
        started, count, batch = time.perf_counter(), count_rows(rows), width * len(self._devices)
        padded = np.minimum(np.arange(math.ceil(count / batch) * batch), count - 1)
        leaves, parts = jax.tree.leaves(take_rows(rows, padded)), []
        for start in range(0, count, batch):
            parts.append(executable(self._constants, [leaf[start : start + batch] for leaf in leaves]))
            # An accelerator has its next call queued while the host fetches the one before.
            fetched = slice(-1, None) if self._on_cpu else slice(-2, -1)
            parts[fetched] = jax.device_get(parts[fetched])
        outputs = take_rows(join_rows(jax.device_get(parts)), slice(count))
        environment = describe_environment(self._devices[0]) | {"width": width}
        return Finished(outputs, time.perf_counter() - started, batch, environment)

    def _estimate_width(self, traced: Traced, runs: int) -> int:
        share = math.ceil(runs / len(self._devices))
        free = USABLE_MEMORY * device_memory(self._devices[0]) - sum(array.nbytes for array in self._constants)
        most, jaxpr = min(share, WIDEST), traced.program.value
        arrays: list[Any] = [variable.aval for equation in equations(jaxpr) for variable in equation.outvars]
        arrays += [variable.aval for variable in jaxpr.invars[len(self._constants) :]]
        # If all the arrays that the runs ever make would fit at once, no compilation is spent on finding out.
        if most * sum(array.size * array.dtype.itemsize for array in arrays if hasattr(array, "dtype")) > free:
            most = int(np.clip(free / self._bytes_of_a_run(), 1, most))
        # Calls of equal size: 1,025 runs are two of 513, and not two of 1,024.
        return math.ceil(share / math.ceil(share / most))

    def _bytes_of_a_run(self) -> float:
        """From the narrowest `vmap`, since on a TPU a program that is too large does not even compile."""
        try:
            memory: Any = self._compile(2).memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if not _lacks_memory(error):
                raise
            return np.finfo(float).max
        rows = memory.argument_size_in_bytes - sum(array.nbytes for array in self._constants)
        return max(1, max(rows, 0) + memory.output_size_in_bytes + memory.temp_size_in_bytes) / 2


def _lacks_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def _sharding(devices: tuple[jax.Device, ...], *axes: str) -> NamedSharding:
    return NamedSharding(Mesh(devices, ("runs",)), PartitionSpec(*axes))


@functools.lru_cache(maxsize=64)
def _compile(
    function: Any,
    inputs: Any,
    constant_types: tuple,
    row_types: tuple,
    devices: tuple,
    x64: bool,
    tuned: bool,
    width: int,
) -> jax.stages.Compiled:
    """The executable for `width` runs on each device. It takes the closed-over arrays as arguments."""

    def sweep_runs(constants: list[jax.Array], leaves: list[jax.Array]) -> Any:
        run, rows = function.unflatten(constants), inputs.unflatten(leaves)
        if width > 1:
            return jax.vmap(lambda row: run(row))(rows)
        # Even a vmap of one would turn every `cond` into a `select` that runs both branches.
        return jax.tree.map(lambda output: jax.numpy.asarray(output)[None], run(take_rows(rows, 0)))

    shared, split = _sharding(devices), _sharding(devices, "runs")
    on_devices = sweep_runs
    if len(devices) > 1:
        specs = (shared.spec, split.spec)
        on_devices = jax.shard_map(sweep_runs, mesh=split.mesh, in_specs=specs, out_specs=split.spec, check_vma=False)
    constants = [jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type) for kind in constant_types]
    rows = [jax.ShapeDtypeStruct((width * len(devices), *kind.shape), kind.dtype) for kind in row_types]
    lowered = jax.jit(on_devices, in_shardings=(shared, split)).lower(constants, rows)
    return with_options(lambda options: lowered.compile(dict(options)), SIDE_BY_SIDE if tuned else ())
