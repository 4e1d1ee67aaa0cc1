import os
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import pytest

from jswarm.core.workers import WorkerDied, leave_accelerator, open_pool


def test_a_call_that_raises_hangs_or_dies_fails_alone():
    def act(what):
        actions = {
            "raise": lambda: 1 / 0,
            "hang": lambda: time.sleep(600),
            "die": lambda: os._exit(3),
            "exit": sys.exit,
        }
        return actions[what]() if what in actions else (what, os.environ["JAX_PLATFORMS"], "jax" in sys.modules)

    with open_pool(2, act, timeout=1) as pool:
        futures = [pool.submit(what) for what in (0, "hang", "raise", 1, "die", "exit", 2)]
        failures = [type(future.exception()) for future in futures if future.exception()]
    assert failures == [TimeoutError, ZeroDivisionError, WorkerDied, WorkerDied]
    assert [futures[place].result() for place in (0, 3, 6)] == [(n, "cpu", False) for n in range(3)]


def test_an_executor_goes_on_until_overdue_calls_hold_all_its_workers():
    release = threading.Event()
    with ThreadPoolExecutor(2) as executor, open_pool(executor, timeout=0.2) as pool:
        outcomes = [pool.submit(call).exception() for call in (release.wait, int, release.wait, int)]
        release.set()
        assert executor.submit(int).result() == 0
    assert list(map(type, outcomes)) == [TimeoutError, type(None), TimeoutError, BrokenExecutor]


@pytest.mark.parametrize(
    ("workers", "message"), [(0, "from 1"), (True, "from 1"), (10**6, "from 1"), (1, "cannot be sent")]
)
def test_mistakes(workers, message):
    with pytest.raises(ValueError, match=message):
        open_pool(workers, threading.Lock().acquire)


def test_only_a_worker_of_joblib_leaves_the_accelerator(monkeypatch):
    updates = []
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr("jax.config.update", lambda *setting: updates.append(setting))
    leave_accelerator()
    monkeypatch.setattr("multiprocessing.process._current_process._name", "LokyProcess-1")
    leave_accelerator()
    assert updates == [("jax_platforms", "cpu")]
