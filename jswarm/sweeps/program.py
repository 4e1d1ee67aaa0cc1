"""One run as a compiled program: how many runs share a call, and on which devices."""

import functools
import math
import platform
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jswarm.backend.compiling import SIDE_BY_SIDE
from jswarm.core.tracing import Traced

# Past this many runs a device is already busy, and a lost call would cost more than it saves.
WIDEST = 1024
# The rest is left to fragmentation and to the caller's own arrays.
USABLE_MEMORY = 0.6


@dataclass(frozen=True)
class Finished:
    """The stacked outputs of some runs, and what made them."""

    outputs: Any
    seconds: float
    environment: dict[str, Any]


def count_rows(stacked: Any) -> int:
    return len(jax.tree.leaves(stacked)[0])


def take_rows(stacked: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], stacked)


def join_rows(parts: Sequence[jax.Device]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


@functools.cache
def list_versions() -> dict[str, str]:
    return {name: version(name) for name in ("jswarm", "jax", "jaxlib", "flax", "optax")}


def describe_environment(device: jax.Device) -> dict[str, str]:
    """The versions and hardware on which identical results depend."""
    hardware = {"platform": device.platform, "device": device.device_kind, "machine": platform.machine()}
    return {**list_versions(), **hardware}


def accelerator_memory(device: jax.Device) -> float | None:
    """The bytes that a device can hold: infinite if its allocator does not say, and None for a CPU."""
    return None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit", math.inf)


def fit_width(wanted: int, bytes_needed: Callable[[int], int], bytes_free: float) -> int:
    """A width of at most `wanted` that fits in memory. Each try costs a compilation, so it shrinks in proportion."""
    width = wanted
    while width > 1 and (needed := bytes_needed(width)) > bytes_free:
        width = max(1, int(width * bytes_free / needed))
    return width


class CompiledRun:
    """A traced run, ready to be called on stacked rows from any thread.

    Every call has the same shape, `width` runs on each device, and a short last call is padded. So the arithmetic of
    a run does not depend on its place, on its neighbours or on the number of devices.
    """

    def __init__(self, traced: Traced, inputs: Any, width: int | None, devices: Sequence[jax.Device]) -> None:
        self._devices = tuple(devices)
        constants, self._function = jax.tree.flatten(traced)
        self._constants = jax.device_put(constants, _sharding(self._devices))
        leaves, self._inputs = jax.tree.flatten(inputs)
        self._row_types = tuple((leaf.shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves)
        # JAX's switch is local to a thread, and the calls come from other threads.
        self._x64 = jax.config.jax_enable_x64
        self._compiling = threading.Lock()
        self._executable: Any = None
        self.width = width or self._choose_width(count_rows(inputs))
        self.batch = self.width * len(self._devices)

    def run(self, rows: Any) -> Finished:
        """Run every row, `batch` at a time."""
        count = count_rows(rows)
        padded = np.minimum(np.arange(math.ceil(count / self.batch) * self.batch), count - 1)
        leaves = jax.tree.leaves(take_rows(rows, padded))
        with jax.enable_x64(self._x64):
            with self._compiling:
                self._executable = self._executable or self._compile(self.width)
            started = time.perf_counter()
            parts = [self._call(leaves, start) for start in range(0, count, self.batch)]
        outputs = take_rows(join_rows(parts), slice(count))
        environment = describe_environment(self._devices[0]) | {"width": self.width}
        return Finished(outputs, time.perf_counter() - started, environment)

    def _call(self, leaves: list[np.ndarray], start: int) -> Any:
        outputs = self._executable(self._constants, [leaf[start : start + self.batch] for leaf in leaves])
        return jax.tree.map(np.asarray, outputs)

    def _compile(self, width: int) -> Any:
        constant_types = tuple(jax.typeof(constant) for constant in self._constants)
        return _compile(self._function, constant_types, self._inputs, self._row_types, width, self._devices, self._x64)

    def _choose_width(self, runs: int) -> int:
        # One run fits a core's cache, and a wide vmap does not: a CPU gets its breadth from threads.
        if (memory := accelerator_memory(self._devices[0])) is None:
            return 1
        # Calls of equal size: 1,025 runs are two of 513, and not two of 1,024.
        share = math.ceil(runs / len(self._devices))
        wanted = math.ceil(share / math.ceil(share / WIDEST))
        return fit_width(wanted, self._bytes_needed, USABLE_MEMORY * memory)

    def _bytes_needed(self, width: int) -> int:
        memory = self._compile(width).memory_analysis()
        return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def _sharding(devices: tuple[jax.Device, ...], *axes: str) -> NamedSharding:
    return NamedSharding(Mesh(devices, ("runs",)), PartitionSpec(*axes))


@functools.lru_cache(maxsize=64)
def _compile(
    function: Any, constant_types: tuple, inputs: Any, row_types: tuple, width: int, devices: tuple, x64: bool
) -> Any:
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
    rows = [jax.ShapeDtypeStruct((width * len(devices), *shape), dtype) for shape, dtype in row_types]
    lowered = jax.jit(on_devices, in_shardings=(shared, split)).lower(constants, rows)
    return lowered.compile(SIDE_BY_SIDE if devices[0].platform == "cpu" else None)
