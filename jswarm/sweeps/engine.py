"""Cuts runs into chunks and hands them to an executor: threads here, Dask's on a cluster."""

import functools
import math
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing
from typing import Any

import jax
import numpy as np

from jswarm.backend.device import following, on_cpu
from jswarm.core.keys import is_key
from jswarm.core.struct import Struct, static
from jswarm.core.tracing import Traced
from jswarm.sweeps.program import CompiledRun, Finished, count_rows, join_rows, take_rows
from jswarm.sweeps.workload import Dispatcher, Submit, Workload, run_in_python

# A chunk is the work that a kill can lose. It grows with the sweep, so that a long one leaves few files.
CHUNK_SECONDS = 0.5
CHUNK_SHARE_OF_ELAPSED = 0.01
LONGEST_CHUNK_SECONDS = 60.0

type Progress = Callable[[int, int], None]


@functools.cache
def count_cores() -> int:
    """The cores that this process may use, which in a container are fewer than the machine has."""
    import joblib

    return joblib.cpu_count()


class Threads:
    """This host: a thread for each core of a CPU, or one thread that drives all the accelerators."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._devices = devices
        self._threads = max(1, count_cores() // len(self._devices)) if on_cpu() else 1
        self._pool = ThreadPoolExecutor(self._threads, thread_name_prefix="jswarm")

    def slots(self) -> int:
        return self._threads

    def open(self, workload: Workload) -> tuple[Submit, int]:
        assert workload.traced is not None
        row, runs = take_rows(workload.inputs, 0), count_rows(workload.inputs)
        program = CompiledRun(workload.traced, row, runs, workload.width, self._devices)
        return lambda rows: self._pool.submit(program.run, rows), program.batch

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class PythonWorkers:
    """Processes of ours, or the user's executor, for plain Python. Each process gets the functions only once."""

    def __init__(self, workers: Any, functions: list[Callable[[Any], Any]]) -> None:
        from jswarm.core.workers import open_pool

        self._functions = functions
        self._pool = open_pool(workers, lambda place, rows: run_in_python(functions[place], rows))

    def slots(self) -> int:
        return self._pool.slots

    def open(self, workload: Workload) -> tuple[Submit, int]:
        return functools.partial(self._pool.submit, self._functions.index(workload.function)), 1

    def close(self) -> None:
        self._pool.close()


def tracing_for(devices: Sequence[jax.Device] | None) -> AbstractContextManager[Any]:
    """A context in which programs are tuned for these devices."""
    if devices is not None and not len(devices):
        raise ValueError("devices is empty")
    return following(None if devices is None else jax.device_put(0, devices[0]))


def open_dispatcher(devices: Sequence[jax.Device] | None, scheduler: Any) -> Dispatcher:
    if scheduler is None:
        default = jax.default_device.value
        chosen = [default] if isinstance(default, jax.Device) else jax.local_devices(backend=default)
        return Threads(chosen if devices is None else devices)
    if devices is not None:
        raise ValueError("give devices or scheduler, not both: each Dask worker uses its own devices")
    from jswarm.sweeps.cluster import Cluster

    return Cluster(scheduler)


class _Backlog:
    """The rows of a workload that have not been handed out."""

    def __init__(self, workload: Workload, dispatcher: Dispatcher) -> None:
        self.workload = workload
        self.submit, self.batch = dispatcher.open(workload)
        self.seconds_per_row = math.inf
        self.rows = range(count_rows(workload.inputs))

    def take(self, seconds: float, slots: int) -> slice:
        """About `seconds` of work; less near the end, so that all workers finish together."""
        wanted = min(seconds / self.seconds_per_row, len(self.rows) / (2 * slots))
        size = max(1, int(wanted / self.batch)) * self.batch
        taken, self.rows = self.rows[:size], self.rows[size:]
        return slice(taken.start, taken.stop)


def run_workloads(workloads: Sequence[Workload], dispatcher: Dispatcher) -> Generator[tuple[Workload, slice, Finished]]:
    """Yield each chunk as it finishes, with its workload and its rows. After a failure, those under way finish."""
    unopened = list(reversed(workloads))
    backlogs: list[_Backlog] = []
    running: dict[Future[Finished], tuple[_Backlog, slice]] = {}
    started = time.perf_counter()
    failure = None
    while unopened or backlogs or running:
        slots = dispatcher.slots()
        elapsed = time.perf_counter() - started
        seconds = min(max(CHUNK_SECONDS, CHUNK_SHARE_OF_ELAPSED * elapsed), LONGEST_CHUNK_SECONDS)
        # One chunk waits in reserve, so that no worker idles while the caller stores a result.
        while (unopened or backlogs) and len(running) <= slots:
            ready = [backlog for backlog in backlogs if backlog.seconds_per_row < math.inf]
            if unopened and not ready:  # The open workloads are still compiling: let the next compile beside them.
                backlogs.append(_Backlog(unopened.pop(), dispatcher))
            backlog = ready[0] if ready else backlogs[-1]
            rows = backlog.take(seconds, slots)
            running[backlog.submit(take_rows(backlog.workload.inputs, rows))] = backlog, rows
            if not backlog.rows:
                backlogs.remove(backlog)
        # The timeout lets workers that join a cluster get work.
        for future in wait(running, timeout=1.0, return_when=FIRST_COMPLETED).done:
            backlog, rows = running.pop(future)
            if future.exception():
                failure, unopened, backlogs = failure or future.exception(), [], []
                continue
            chunk = future.result()
            backlog.batch, backlog.seconds_per_row = chunk.batch, max(chunk.seconds, 1e-6) / (rows.stop - rows.start)
            yield backlog.workload, rows, chunk
    if failure:
        raise failure


def map_runs(
    function: Callable[[Any], Any],
    inputs: Any,
    *,
    progress: Progress | None = None,
    width: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    scheduler: Any = None,
) -> Any:
    """`jax.vmap(function)(inputs)`, spread over every core or device, in chunks that fit memory.

    Args:
        function: A traceable function of one row of `inputs`. The arrays that it closes over are not compiled in,
            so an equal function over other data of the same shapes reuses the compilation.
        inputs: A pytree of arrays or keys, with one row per run.
        progress: Called with the runs done and the runs in all, at the start and after each chunk.
        width: As in `sweep`.
        devices: As in `sweep`.
        scheduler: As in `sweep`.

    Returns:
        The outputs of `function` as NumPy arrays (keys stay keys), with one row per run.

    Example:
        >>> jswarm.map_runs(lambda row: row["x"].sum(), {"x": np.ones((3, 2))}).tolist()
        [2.0, 2.0, 2.0]
    """
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(inputs)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(inputs)]
        raise ValueError(f"every input needs one row per run, and at least one run, but the shapes are {shapes}")
    rows = jax.tree.map(np.asarray, _unwrap_keys(inputs))

    def run(row: Any) -> Any:
        return _unwrap_keys(function(_wrap_keys(row)))

    report = progress or (lambda done, total: None)
    parts, done, total = {}, 0, count_rows(rows)
    report(done, total)
    with tracing_for(devices), closing(open_dispatcher(devices, scheduler)) as dispatcher:
        traced = Traced.of(run, take_rows(rows, 0))
        for _, chunk_rows, chunk in run_workloads([Workload(run, traced, rows, width)], dispatcher):
            parts[chunk_rows.start] = jax.tree.leaves(chunk.outputs)
            done += chunk_rows.stop - chunk_rows.start
            report(done, total)
    leaves = join_rows([parts[start] for start in sorted(parts)])
    return _wrap_keys(jax.tree.unflatten(jax.tree.structure(traced.shapes), leaves))


class _KeyBits(Struct):
    """A key as plain integers, which NumPy can slice and join."""

    bits: Any
    generator: Any = static()


def _unwrap_keys(tree: Any) -> Any:
    def unwrap(leaf: Any) -> Any:
        if is_key(leaf):
            return _KeyBits(bits=jax.random.key_data(leaf), generator=jax.random.key_impl(leaf))
        return leaf

    return jax.tree.map(unwrap, tree)


def _wrap_keys(tree: Any) -> Any:
    def wrap(leaf: Any) -> Any:
        return jax.random.wrap_key_data(leaf.bits, impl=leaf.generator) if isinstance(leaf, _KeyBits) else leaf

    return jax.tree.map(wrap, tree, is_leaf=lambda node: isinstance(node, _KeyBits))
