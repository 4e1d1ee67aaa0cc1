"""Calls of a plain Python function, in processes of ours or on a user's executor. Workers need not import JAX."""

import functools
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from numbers import Integral
from typing import Any, Self

import cloudpickle
from joblib.externals import loky

MOST_PROCESSES = 256
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class WorkerDied(RuntimeError):
    """A call ended its process, as a crash or the lack of memory does."""


class Pool:
    """Calls one function. A call that raises, or runs past `timeout` seconds, fails its own future and no other.

    Attributes:
        slots: How many calls run at once.
    """

    def __init__(self, function: Callable[..., Any], slots: int, timeout: float | None) -> None:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout is a number of seconds above 0, not {timeout!r}")
        self.slots, self._function, self._timeout = slots, function, timeout
        # A thread watches over each running call.
        self._watchers = ThreadPoolExecutor(slots, thread_name_prefix="jswarm")
        self._closed = False

    def submit(self, *args: Any) -> Future[Any]:
        """Starts `function(*args)` once a slot is free."""
        return self._watchers.submit(self._call, args)

    def warm_up(self) -> None:
        """Starts the workers now, and not at their first calls."""

    def _call(self, args: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    def _overdue(self) -> TimeoutError:
        return TimeoutError(f"the call took more than {self._timeout:g} s")

    def close(self) -> None:
        """Drops the calls that have not finished."""
        self._closed = True
        self._watchers.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Processes(Pool):
    """An executor of one process for each slot, since an executor that loses a process fails all its calls."""

    def __init__(self, function: Callable[..., Any], slots: int, timeout: float | None) -> None:
        super().__init__(function, slots, timeout)
        try:
            self._pickled = cloudpickle.dumps(function)
        except Exception as error:  # Each object fails in its own way.
            raise ValueError(
                f"the function cannot be sent to another process ({error}); make what it holds inside it, "
                "or pass a ThreadPoolExecutor as workers"
            ) from error
        threads = str(max(1, loky.cpu_count() // slots))
        limits = {"JAX_PLATFORMS": "cpu", **dict.fromkeys(_THREAD_LIMITS, threads)}
        self._environment = {name: os.environ.get(name) or value for name, value in limits.items()}
        self._executors: dict[int, Any] = {}
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        for _ in range(self.slots):
            self._watchers.submit(self._own_executor)

    def _own_executor(self) -> Any:
        """That of this thread, with the function loaded: imports do not count against the timeout."""
        with self._lock:
            if self._closed:
                raise BrokenExecutor("the pool is closed")
            if fresh := threading.get_ident() not in self._executors:
                start = {"initializer": _begin, "initargs": (self._pickled, os.getpid()), "env": self._environment}
                self._executors[threading.get_ident()] = executor = loky.ProcessPoolExecutor(1, **start)
                loading = executor.submit(_load)
        if fresh and (error := loading.exception()):
            self._executors.pop(threading.get_ident()).shutdown(kill_workers=True)
            raise BrokenExecutor(f"a worker could not load the function: {error!r}") from error
        return self._executors[threading.get_ident()]

    def _call(self, args: tuple[Any, ...]) -> Any:
        try:
            if wait([future := self._own_executor().submit(_run, *args)], self._timeout).done:
                return future.result()
            failure: Exception = self._overdue()
        except loky.process_executor.TerminatedWorkerError:
            failure = WorkerDied("the call ended its process")
        self._executors.pop(threading.get_ident()).shutdown(kill_workers=True)
        raise failure

    def close(self) -> None:
        with self._lock:
            super().close()
        for executor in list(self._executors.values()):
            executor.shutdown(kill_workers=True)


class _Borrowed(Pool):
    """The user's executor, which stays open. It cannot stop a call, so an overdue one is left to run."""

    def __init__(self, function: Callable[..., Any], executor: Any, timeout: float | None) -> None:
        if hasattr(executor, "get_executor"):
            slots, executor = sum(executor.nthreads().values()), executor.get_executor(pure=False)
        else:
            slots = getattr(executor, "_max_workers", None) or getattr(executor, "num_workers", loky.cpu_count())
        super().__init__(function, max(1, slots), timeout)
        self._executor: Executor = executor
        self._abandoned: list[Future[Any]] = []

    def _call(self, args: tuple[Any, ...]) -> Any:
        # Unlike pickle, this lets a lambda or a notebook's function travel.
        future = self._executor.submit(loky.wrap_non_picklable_objects(functools.partial(self._function, *args), False))
        started = time.monotonic()
        while not wait([future], 0.05).done:
            hung = sum(not call.done() for call in self._abandoned)
            if self._closed or hung >= self.slots:
                future.cancel()
                raise BrokenExecutor("every worker of the executor is held by a call that is overdue")
            # Behind an abandoned call, this one may not have begun.
            started = time.monotonic() if hung and not future.running() else started
            if self._timeout is not None and time.monotonic() - started > self._timeout:
                self._abandoned += [] if future.cancel() else [future]
                raise self._overdue()
        return future.result()


def open_pool(workers: Any, function: Callable[..., Any] | None = None, timeout: float | None = None) -> Pool:
    """A pool of `workers` processes (-1 for one a core), or on an executor or a Dask client.

    Our processes get `function` once, keep JAX on the CPU and share the cores, unless the environment says
    otherwise; one that a call kills is replaced. Without a `function`, each call's first argument is one.
    """
    function = function or _apply
    if hasattr(workers, "submit"):
        return _Borrowed(function, workers, timeout)
    if (
        isinstance(workers, bool)
        or not isinstance(workers, Integral)
        or not (workers == -1 or 0 < int(workers) <= MOST_PROCESSES)
    ):
        raise ValueError(
            f"workers is from 1 to {MOST_PROCESSES} processes, -1 for all cores, or an executor; not {workers!r}"
        )
    return _Processes(function, loky.cpu_count() if workers == -1 else int(workers), timeout)


def leave_accelerator() -> None:
    """In a worker of joblib, keep JAX on the CPU, unless JAX_PLATFORMS is set or JAX has begun.

    Each process would otherwise claim most of a GPU's memory, and a TPU admits only one.
    """
    if multiprocessing.current_process().name.startswith("LokyProcess") and not os.environ.get("JAX_PLATFORMS"):
        import jax

        jax.config.update("jax_platforms", "cpu")


def _apply(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


# What follows runs in a worker.
_held: dict[str, Any] = {}


def _begin(pickled: bytes, parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    _held["pickled"] = pickled
    threading.Thread(target=end_with_parent, daemon=True).start()


def _load() -> None:
    if "function" not in _held:
        _held["function"] = cloudpickle.loads(_held["pickled"])


def _run(*args: Any) -> Any:
    _load()
    try:
        return _held["function"](*args)
    except SystemExit as error:
        raise WorkerDied(f"the call exited with {error.code!r}") from error
