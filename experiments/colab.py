"""Runs notebooks as Colab would meet them: `python -m experiments.colab VERSIONS NOTEBOOK... [--python python3.13]`.

Each notebook gets a new environment with the packages pinned in the file VERSIONS (Colab publishes its own in
the repository googlecolab/backend-info) and no jswarm, and runs there from a wheel, with NumPy already
loaded. With `--write`, the outputs are saved into the notebooks.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat
from jupyter_client import KernelManager

ROOT = Path(__file__).parents[1]


def environment(python, versions, place):
    """A new environment, and a wheel of this clone."""
    subprocess.run([python, "-m", "venv", place / "env"], check=True)
    pip = [place / "env" / "bin" / "python", "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "--quiet", "install", "--no-compile", "--requirement", versions, "ipykernel", "ipywidgets"], check=True
    )
    subprocess.run([*pip, "--quiet", "wheel", "--no-deps", "--wheel-dir", place, ROOT], check=True)
    return place / "env", next(place.glob("jswarm-*.whl"))


def run(path, python, wheel, folder):
    notebook = nbformat.read(path, as_version=4)
    kernel = KernelManager(transport="ipc", ip=str(folder / "kernel"))
    loaded = "--IPKernelApp.exec_lines=import numpy"
    kernel.kernel_spec.argv = [str(python), "-m", "ipykernel_launcher", loaded, "-f", "{connection_file}"]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    client = nbclient.NotebookClient(notebook, km=kernel, record_timing=False, coalesce_streams=True)
    client.execute(cwd=folder, env=variables | {"JSWARM_SOURCE": str(wheel)}, cleanup_kc=True)
    return without_progress_bars(notebook)


def without_progress_bars(notebook):
    notebook.metadata.pop("widgets", None)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [out for out in cell.outputs if out.output_type != "display_data" or "image/png" in out.data]
    return notebook


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", type=Path)
    parser.add_argument("notebooks", type=Path, nargs="+")
    parser.add_argument("--python", default="python3.13")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        fresh, wheel = environment(options.python, options.versions, Path(scratch))
        pinned = {line.split("==")[0] for line in options.versions.read_text().split() if "==" in line}
        for path in options.notebooks:
            folder, started = Path(tempfile.mkdtemp(dir=scratch)), time.perf_counter()
            python = shutil.copytree(fresh, folder / "env", symlinks=True, copy_function=os.link) / "bin" / "python"
            notebook = run(path, python, wheel, folder)
            frozen = subprocess.run([python, "-m", "pip", "freeze"], capture_output=True, text=True).stdout.split()
            changed = set(frozen) - set(options.versions.read_text().split())
            replaced = sorted(line for line in changed if line.split("==")[0] in pinned)
            print(f"{path} ran to its end in {time.perf_counter() - started:.0f} s, with", *replaced, flush=True)
            if found := re.findall(f".*(?:{re.escape(scratch)}|{re.escape(str(ROOT))}).*", nbformat.writes(notebook)):
                print("Its outputs name this machine's folders, so they are not saved:", *found, sep="\n", flush=True)
            elif options.write:
                nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
