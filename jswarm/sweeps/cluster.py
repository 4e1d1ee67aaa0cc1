"""Chunks on the workers of a Dask cluster. Dask runs a chunk again elsewhere when its worker dies."""

import functools
import threading
from typing import Any

import cloudpickle
import jax
from distributed import Client

from jswarm.core.tracing import Traced
from jswarm.sweeps.engine import Submit, Workload
from jswarm.sweeps.program import CompiledRun, Finished, take_rows

_LOADING = threading.Lock()


class Cluster:
    """The workers behind a scheduler's address, or behind a `distributed.Client` that the caller keeps."""

    def __init__(self, scheduler: Any) -> None:
        self._owns_client = not isinstance(scheduler, Client)
        self._client = Client(scheduler, set_as_default=False) if self._owns_client else scheduler
        self._executor = self._client.get_executor(pure=False)

    def slots(self) -> int:
        # A batch system may not have granted any worker yet.
        return max(1, sum(self._client.nthreads().values()))

    def open(self, workload: Workload) -> tuple[Submit, int]:
        # The result of a task, unlike scattered data, is made again if the workers that hold it die.
        recipe = self._client.submit(bytes, _pack(workload), pure=False)
        # Only a worker knows its hardware. Its choice then holds for all, so that every worker rounds alike.
        width, batch = self._client.submit(_measure, recipe, workload.width, pure=False).result()
        return functools.partial(self._executor.submit, _run, recipe, width), batch

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        if self._owns_client:
            self._client.close()


def _pack(workload: Workload) -> bytes:
    """A workload as Dask sends any function, with the settings of JAX that change what tracing it gives."""
    settings = jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision, jax.config.jax_default_prng_impl
    return cloudpickle.dumps(
        (workload.function, workload.inputs, workload.traced.digest, jax.default_backend(), *settings)
    )


@functools.lru_cache(maxsize=16)
def _unpack(recipe: bytes, width: int | None) -> CompiledRun:
    function, inputs, digest, backend, x64, precision, generator = cloudpickle.loads(recipe)
    with jax.enable_x64(x64), jax.default_matmul_precision(precision), jax.default_prng_impl(generator):
        traced = Traced.of(function, take_rows(inputs, 0))
        # On another kind of device the same source may rightly trace to another program.
        if backend == jax.default_backend() and traced.digest != digest:
            raise ValueError(
                "a Dask worker has other code or other versions than this process: install the same on both"
            )
        return CompiledRun(traced, inputs, width, jax.local_devices())


def _load(recipe: bytes, width: int | None) -> CompiledRun:
    with _LOADING:
        return _unpack(recipe, width)


def _measure(recipe: bytes, width: int | None) -> tuple[int, int]:
    program = _load(recipe, width)
    return program.width, program.batch


def _run(recipe: bytes, width: int, rows: Any) -> Finished:
    return _load(recipe, width).run(rows)
