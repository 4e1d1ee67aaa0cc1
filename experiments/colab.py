"""Runs notebooks as Colab would meet them: `python -m experiments.colab VERSIONS NOTEBOOK... [--python python3.13]`.

It makes a new environment with the packages pinned in the file VERSIONS (Colab publishes its own in the repository
googlecolab/backend-info) and no jswarm, builds a wheel, and runs each notebook there, with NumPy already loaded.
With `--write`, the outputs are saved into the notebooks.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat
from jupyter_client import KernelManager

ROOT = Path(__file__).parents[1]


def environment(python, versions, place):
    """The Python of a new environment, and a wheel of this clone."""
    subprocess.run([python, "-m", "venv", place / "env"], check=True)
    pip = [place / "env" / "bin" / "python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "--no-compile", "--requirement", versions, "ipykernel"], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", place, ROOT], check=True)
    return pip[0], next(place.glob("jswarm-*.whl"))


def run(path, python, wheel, folder):
    notebook = nbformat.read(path, as_version=4)
    kernel = KernelManager()
    loaded = "--IPKernelApp.exec_lines=import numpy"
    kernel.kernel_spec.argv = [str(python), "-m", "ipykernel_launcher", loaded, "-f", "{connection_file}"]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    client = nbclient.NotebookClient(notebook, km=kernel, record_timing=False, coalesce_streams=True)
    client.execute(cwd=folder, env=variables | {"JSWARM_SOURCE": str(wheel)}, cleanup_kc=True)
    return notebook


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", type=Path)
    parser.add_argument("notebooks", type=Path, nargs="+")
    parser.add_argument("--python", default="python3.13")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        python, wheel = environment(options.python, options.versions, Path(scratch))
        for path in options.notebooks:
            started = time.perf_counter()
            notebook = run(path, python, wheel, tempfile.mkdtemp(dir=scratch))
            print(f"{path} ran to its end in {time.perf_counter() - started:.0f} s", flush=True)
            if options.write:
                if found := re.search("|".join(map(re.escape, [scratch, str(ROOT)])), nbformat.writes(notebook)):
                    sys.exit(f"{path} was not written, as its outputs name the folder {found[0]}")
                nbformat.write(notebook, path)
        frozen = subprocess.run([python, "-m", "pip", "freeze"], capture_output=True, text=True).stdout.split()
        replaced = {line.split("==")[0] for line in options.versions.read_text().split() if "==" in line}
        print("Colab's packages are now:", *(line for line in frozen if line.split("==")[0] in replaced))


if __name__ == "__main__":
    main()
