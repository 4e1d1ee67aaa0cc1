"""Whole processes of `jswarm fit` on large tables.

uv run python -m experiments.tables.process 100000 1000000 categories
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

RUNS = Path(__file__).parents[1] / "runs" / "tables"
IMPORTS = [sys.executable, "-c", "import jax, flax.linen, optax, sklearn.linear_model"]
# A second run finds Python's own cache of compiled modules too.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
FIT = [sys.executable, "-m", "jswarm", "fit"]


def measure(command, cwd=None, **environment):
    """Wall seconds, CPU seconds, peak gigabytes, and standard output."""
    started = time.perf_counter()
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=cwd, env=ENVIRONMENT | environment, **streams) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20, output


def large_table(rows):
    """50 columns, of which five decide the class, not linearly; one label in twenty is flipped."""
    path = RUNS / f"large-{rows}.csv"
    if not path.exists():
        generator = np.random.default_rng(0)
        x = generator.normal(size=(50, rows)).round(4)
        y = (x[0] * x[1] + np.sin(2 * x[2]) + x[3] - np.abs(x[4]) + 0.8 > 0) ^ (generator.random(rows) < 0.05)
        RUNS.mkdir(parents=True, exist_ok=True)
        columns = {f"x{place}": column for place, column in enumerate(x)}
        pyarrow.csv.write_csv(pa.table(columns | {"y": np.where(y, "yes", "no")}), path)
    report(path)


def categories():
    """5 MB: 40 columns of 100 categories each. The class is whether the first two add up to 100."""
    codes = np.random.default_rng(0).integers(100, size=(40, 31_000))
    columns = {f"c{place}": np.char.mod("k%02d", column) for place, column in enumerate(codes)}
    RUNS.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns | {"y": np.where(codes[0] + codes[1] > 99, "a", "b")})
    pyarrow.csv.write_csv(table, RUNS / "categories.csv", pyarrow.csv.WriteOptions(quoting_style="none"))
    report(RUNS / "categories.csv")


def report(path):
    wall, cpu, peak, output = measure([*FIT, str(path), "--json"], JAX_ENABLE_COMPILATION_CACHE="false")
    fit = json.loads(output)
    print(
        f"{fit['rows']:,} rows ({path.stat().st_size / 2**20:.0f} MB): {wall:.0f} s ({cpu:.0f} s of CPU), "
        f"{peak:.2f} GB; accuracy {fit['score']:.3f} with {fit['hidden']:.0f} units, linear {fit['linear_score']:.3f}"
    )


if __name__ == "__main__":
    for job in sys.argv[1:]:
        categories() if job == "categories" else large_table(int(job))
