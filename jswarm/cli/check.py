"""Checks the results and times jswarm on this machine's accelerator or CPU. Exits with 1 if anything fails.

As `python -m jswarm.cli.check` it needs none of the packages for tables, plots and the command line.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import jax

from jswarm.cli import check_timings, checks
from jswarm.core.files import write_whole
from jswarm.core.text import printable
from jswarm.sweeps.program import describe_environment

# No timing starts after this, so that the whole ends within eight minutes.
LAST_START = 360.0


def run(seconds: float, as_json: bool, out: Path | None) -> bool:
    """Prints the report, and keeps `out` up to date with it, so that a run that is cut off leaves its figures."""
    if out is not None and out.exists():
        raise FileExistsError(f"{out} exists; give --out a new name")
    started = time.perf_counter()
    counts = {
        "devices": jax.local_device_count(),
        "cores": os.cpu_count(),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
    }
    environment = describe_environment(jax.local_devices()[0]) | counts
    report: dict[str, Any] = {"environment": environment, "checks": [], "scaling": [], "images": []}

    def note(line: str) -> None:
        report["seconds"] = time.perf_counter() - started
        if out is not None:
            write_whole(out, json.dumps(report, indent=2).encode())
        if not as_json:
            print(printable(line), flush=True)

    def verdict(name: str, passed: bool, detail: str) -> None:
        report["checks"].append({"check": name, "passed": bool(passed), "detail": detail})
        note(f"{'ok    ' if passed else 'FAILED'} {name} ({detail})")

    note(_listed(environment))
    # On untried hardware, what still works is worth knowing too.
    for name, check in checks.list_checks().items():
        try:
            verdict(name, *check())
        except Exception as error:
            verdict(name, False, f"{type(error).__name__}: {error}"[:300])
    for timing in (check_timings.images, check_timings.scaling) if seconds else ():
        try:
            for figures in timing(seconds):
                report[timing.__name__].append(figures)
                note(_listed(figures))
                if report["seconds"] > LAST_START:
                    raise TimeoutError(f"stopped after {report['seconds']:.0f} s")
        except Exception as error:
            verdict(f"the timing of {timing.__name__} finishes", False, f"{type(error).__name__}: {error}"[:300])
    if as_json:
        print(json.dumps(report))
    return all(outcome["passed"] for outcome in report["checks"])


def _listed(figures: dict[str, Any]) -> str:
    shown = {name: f"{value:.3g}" if isinstance(value, float) else value for name, value in figures.items()}
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in shown.items() if value != "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m jswarm.cli.check", description=__doc__)
    parser.add_argument("--seconds", type=float, default=10.0, help="The longest sweep to time; 0 skips the timings.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--out", type=Path, help="Write that object to this file too.")
    options = parser.parse_args()
    sys.exit(0 if run(options.seconds, options.json, options.out) else 1)
