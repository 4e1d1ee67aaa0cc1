import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster
from pandas.testing import assert_frame_equal

import jswarm

SCRIPT = Path(__file__).with_name("chaotic_study.py")
# Not an import, so that Dask sends the function itself, as it does from a notebook.
STUDY = runpy.run_path(str(SCRIPT))
SEEDS = 41


def sweep(**options):
    return jswarm.sweep(STUDY["run"], SEEDS, STUDY["GRID"], **options)


@pytest.fixture(scope="module")
def on_one_device():
    return sweep(devices=jax.local_devices()[:1])


def test_killed_on_four_devices_and_resumed_on_fewer(tmp_path, on_one_device):
    if jax.default_backend() != "cpu":
        pytest.skip("simulated devices are CPUs, which round unlike this accelerator")
    command = [sys.executable, SCRIPT, tmp_path, str(SEEDS), "stall"]
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "4"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        devices, saved = int(child.stdout.readline()), int(child.stdout.readline())
        child.kill()
    assert devices == 4
    assert SEEDS <= saved < 2 * SEEDS
    seen = []
    resumed = sweep(out=tmp_path, progress=lambda done, total: seen.append(done))
    assert_frame_equal(resumed, on_one_device, check_exact=True)
    assert seen[0] == saved
    assert sum(pq.read_metadata(path).num_rows for path in tmp_path.glob("chunks/*.parquet")) == 2 * SEEDS


def kill_midway(victims):
    def progress(done, total):
        if victims and total / 4 <= done < total:
            os.kill(victims.pop(), signal.SIGKILL)

    return progress


def test_dask_survives_killed_workers_and_gives_an_accelerator_to_one_of_them(tmp_path, on_one_device, monkeypatch):
    def process(key):
        return jax.experimental.io_callback(lambda: time.sleep(0.1) or np.int32(os.getpid()), np.int32(0))

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster, Client(cluster) as client:
        victims = [min(client.run(os.getpid).values())]
        table = sweep(scheduler=cluster.scheduler_address, out=tmp_path, progress=kill_midway(victims))
        assert not victims
        assert_frame_equal(table, on_one_device, check_exact=True)

        client.wait_for_workers(2)
        plain = jswarm.sweep(lambda seed: {"third": seed / 3, "process": os.getpid()}, 4, scheduler=client, workers=2)
        assert plain.third.tolist() == [0, 1 / 3, 2 / 3, 1] and os.getpid() not in set(plain.process)

        monkeypatch.setattr("jswarm.sweeps.cluster._start_jax", lambda: "gpu")
        (owner,) = set(jswarm.sweep(process, 4, scheduler=client).value)
        processes = jswarm.sweep(process, 16, scheduler=client, progress=kill_midway([owner])).value
        assert (processes.nunique(), owner in set(processes), client.status) == (2, True, "running")
    assert_frame_equal(sweep(out=tmp_path), on_one_device, check_exact=True)
