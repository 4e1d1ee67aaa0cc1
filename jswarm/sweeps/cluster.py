"""Chunks on the workers of a Dask cluster. Dask runs a chunk again elsewhere when its worker dies."""

import contextlib
import functools
import math
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import jax
from distributed import Client

from jswarm.backend.device import portable, tuned_for_accelerator, tuned_for_cpu
from jswarm.core.identity import fingerprint
from jswarm.core.tracing import Traced
from jswarm.sweeps.program import CompiledRun, Finished, count_rows, take_rows
from jswarm.sweeps.workload import Submit, Workload, run_in_python

_MOST_STARTS = 4
_LOADING, _ACCELERATOR = threading.Lock(), threading.Lock()


class _Seat(NamedTuple):
    """Where a process sits. Those with the same `devices` would all reach for the same accelerators."""

    devices: tuple[str | None, ...]
    process: int
    has_started_jax: bool


@dataclass(eq=False)
class _Errand:
    """A call, the workers that may take it, and its latest attempt."""

    call: tuple[Any, ...]
    allowed: frozenset[str] = frozenset()
    attempt: Future | None = None
    starts: int = 0


class Cluster:
    """The workers behind a scheduler's address, or behind a `distributed.Client` that the caller keeps.

    A process takes most of a GPU, and a TPU admits only one. So if the runs use JAX, only one of the workers that see
    the same accelerators gets work, and it drives them all. The others stand by in case it dies.
    """

    def __init__(self, scheduler: str | Client, uses_jax: bool = True, most_slots: int | None = None) -> None:
        self._owns_client = not isinstance(scheduler, Client)
        self._client = scheduler if isinstance(scheduler, Client) else Client(scheduler, set_as_default=False)
        self._uses_jax, self._most_slots = uses_jax, most_slots
        self._seats: dict[str, _Seat] = {}
        self._platforms: dict[tuple, str] = {}
        self._errands: dict[Future, _Errand] = {}

    def slots(self) -> int:
        threads = self._choose_workers() if self._uses_jax else self._client.nthreads()
        self._errands = {future: errand for future, errand in self._errands.items() if not future.done()}
        self._chosen = frozenset(threads)
        for future, errand in self._errands.items():
            # Dask would wait for ever for one of the allowed workers to come back.
            if threads and not errand.allowed & self._chosen:
                self._start(future, errand)
        # A batch system may not have granted any worker yet.
        return max(1, min(sum(threads.values()), self._most_slots or sys.maxsize))

    def open(self, workload: Workload) -> tuple[Submit, int]:
        # The result of a task, unlike scattered data, is made again if the workers that hold it die.
        recipe = self._client.submit(bytes, _pack(workload, self.slots()), pure=False)
        if workload.traced is None:
            return functools.partial(self._submit, _run_in_python, recipe), 1
        # Only a worker knows its hardware.
        batch = self._submit(_batch, recipe)
        while not wait([batch], timeout=1).done:
            self.slots()
        return functools.partial(self._submit, _run, recipe), batch.result()

    def close(self) -> None:
        for errand in self._errands.values():
            if errand.attempt:
                errand.attempt.cancel()
        if self._owns_client:
            self._client.close()

    def _submit(self, *call: Any) -> Future:
        future: Future = Future()
        self._errands[future] = _Errand(call)
        if self._chosen:
            self._start(future, self._errands[future])
        return future

    def _start(self, future: Future, errand: _Errand) -> None:
        if errand.attempt and not errand.attempt.cancel():
            return
        errand.allowed, errand.starts = self._chosen, errand.starts + 1
        if errand.starts > _MOST_STARTS:
            return future.set_exception(OSError(f"the Dask workers died {_MOST_STARTS} times under the same runs"))

        def pass_on(attempt: Future) -> None:
            if attempt.cancelled():
                errand.allowed = frozenset()
            elif error := attempt.exception():
                future.set_exception(error)
            else:
                future.set_result(attempt.result())

        errand.attempt = self._client.get_executor(pure=False, workers=list(errand.allowed)).submit(*errand.call)
        errand.attempt.add_done_callback(pass_on)

    def _choose_workers(self) -> dict[str, int]:
        """The workers that may start JAX, and how many chunks each runs at once."""
        threads, chosen, taken = self._client.nthreads(), {}, set[tuple]()
        joined = self._ask(_seat, [address for address in threads if address not in self._seats])
        self._seats |= sorted(joined.items(), key=lambda item: not item[1].has_started_jax)
        for address, seat in ((address, seat) for address, seat in self._seats.items() if address in threads):
            if seat.devices not in self._platforms:
                _refuse_our_own_accelerator(seat)
                if answer := self._ask(_start_jax, [address]):
                    self._platforms[seat.devices] = answer[address]
            if self._platforms.get(seat.devices) == "cpu":
                chosen[address] = threads[address]
            elif seat.devices in self._platforms.keys() - taken:
                chosen[address] = 1
                taken.add(seat.devices)
        return chosen

    def _ask(self, question: Callable[[], Any], addresses: list[str]) -> dict[str, Any]:
        """The answers of those workers that still live."""
        answers = self._client.run(question, workers=addresses, on_error="return") if addresses else {}
        for answer in answers.values():
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return {address: answer for address, answer in answers.items() if not isinstance(answer, OSError)}


def _seat() -> _Seat:
    visible = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS", "SLURM_JOB_ID")
    devices = socket.gethostname(), "cpu" * (jax.config.jax_platforms == "cpu"), *map(os.environ.get, visible)
    return _Seat(devices, os.getpid(), _start_jax.cache_info().currsize > 0)


@functools.cache
def _start_jax() -> str:
    return jax.default_backend()


def _refuse_our_own_accelerator(seat: _Seat) -> None:
    if jax.default_backend() != "cpu" and seat.devices == _seat().devices and seat.process != os.getpid():
        raise ValueError(
            "this process holds the accelerator that a Dask worker on this host would use: start it with "
            "JAX_PLATFORMS=cpu and the workers without, or leave scheduler= out to use all of this host's devices"
        )


def _pack(workload: Workload, slots: int) -> bytes:
    """A workload as Dask sends any function, with the settings of JAX that change what tracing it gives."""
    if workload.traced is None:
        return cloudpickle.dumps(workload.function)
    share = take_rows(workload.inputs, 0), math.ceil(count_rows(workload.inputs) / slots), workload.width
    program = fingerprint(workload.traced.program.value).text, jax.default_backend()
    settings = jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision, jax.config.jax_default_prng_impl
    return cloudpickle.dumps((workload.function, share, program, settings, tuned_for_cpu() or tuned_for_accelerator()))


@functools.lru_cache(maxsize=16)
def _unpack(recipe: bytes) -> CompiledRun:
    function, (row, runs, width), (program, backend), (x64, precision, generator), tuned = cloudpickle.loads(recipe)
    tuning = contextlib.nullcontext() if tuned else portable()
    with jax.enable_x64(x64), jax.default_matmul_precision(precision), jax.default_prng_impl(generator), tuning:
        traced = Traced.of(function, row)
        # On another kind of device the same source may rightly trace to another program.
        if backend == jax.default_backend() and fingerprint(traced.program.value).text != program:
            raise ValueError("a Dask worker has other code or versions than this process: install the same on both")
        return CompiledRun(traced, row, runs, width, jax.local_devices())


def _load(recipe: bytes) -> CompiledRun:
    with _LOADING:
        return _unpack(recipe)


def _batch(recipe: bytes) -> int:
    return _load(recipe).batch


def _run(recipe: bytes, rows: Any) -> Finished:
    # A worker's threads would each fill the accelerator's memory.
    with contextlib.nullcontext() if jax.default_backend() == "cpu" else _ACCELERATOR:
        return _load(recipe).run(rows)


_load_function = functools.lru_cache(maxsize=16)(cloudpickle.loads)


def _run_in_python(recipe: bytes, rows: Any) -> Finished:
    return run_in_python(_load_function(recipe), rows)
