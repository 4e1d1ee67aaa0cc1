"""Kills a sweep at random moments, fills its disk, and checks each resume: python -m experiments.sweep_survival"""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq
from pandas.testing import assert_frame_equal

import jswarm
from experiments.sweep_scaling import run

SEEDS, GRID = 40, {"inertia": [0.6, 0.7, 0.8], "steps": 200}


def victim(folder, largest_file):
    """Sweep, and say when the first chunk is saved. A limit on file size then stands in for a full disk."""

    def progress(done, total):
        if done:
            print(done, flush=True)
            if largest_file:
                resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    jswarm.sweep(run, SEEDS, GRID, out=folder, progress=progress)


def saved_rows(folder):
    return sum(pq.read_metadata(path).num_rows for path in Path(folder).glob("chunks/*.parquet"))


def resume(folder, unbroken):
    saved, seen = saved_rows(folder), []
    resumed = jswarm.sweep(run, SEEDS, GRID, out=folder, progress=lambda done, total: seen.append(done))
    assert_frame_equal(resumed, unbroken, check_exact=True)
    assert seen[0] == saved and saved_rows(folder) == len(unbroken), "a saved run was run again"
    return saved


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--victim", nargs=2, metavar=("FOLDER", "LARGEST_FILE"))
    options = parser.parse_args()
    if options.victim:
        return victim(options.victim[0], int(options.victim[1]))

    unbroken = jswarm.sweep(run, SEEDS, GRID)
    started = time.perf_counter()
    jswarm.sweep(run, SEEDS, GRID)
    duration, moments = time.perf_counter() - started, random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": f"{scratch}/compiled"}

        def start(folder, largest_file):
            command = [sys.executable, "-m", "experiments.sweep_survival", "--victim", folder, str(largest_file)]
            return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

        saved = []
        for kill in range(options.kills):
            with start(folder := f"{scratch}/{kill}", 0) as child:
                child.stdout.readline()
                time.sleep(moments.uniform(0, duration))
                child.kill()
            saved.append(resume(folder, unbroken))
        print(f"{options.kills} kills, with {sorted(saved)} of {len(unbroken)} runs saved: every resume was identical")
        complaint = start(folder := f"{scratch}/full", 1000).communicate()[1].splitlines()[-1]
        print(f"Full disk, with {resume(folder, unbroken)} saved: the resume was identical. It had said: {complaint}")


if __name__ == "__main__":
    main()
