"""The cell that installs jswarm, run against made-up runtimes: nothing is installed."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

NOTEBOOKS = [nbformat.read(path, 4) for path in sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))]
CELLS = [next(cell.source for cell in notebook.cells if cell.cell_type == "code") for notebook in NOTEBOOKS]
T4, V100 = "580.82.07, 7.5\n", "580.82.07, 7.0\n"


@pytest.fixture
def runtime(monkeypatch):
    def run_cell(packages=(), gpu=None, found="cpu", source="jswarm.whl", **variables):
        """What pip is asked for."""
        asked = []
        jax = SimpleNamespace(__version__="0", device_count=lambda: 1, default_backend=lambda: found)
        jax.devices = lambda: [SimpleNamespace(device_kind=found)]

        def run(command, **options):
            if command[0] != "nvidia-smi":
                asked.extend(command[5:])
                patch.setitem(sys.modules, "jax", jax)
            return SimpleNamespace(returncode=0, stdout=gpu)

        present = [SimpleNamespace(name=name, version="2.1.3") for name in ("numpy", "jax", *packages)]
        with monkeypatch.context() as patch:
            patch.setattr(importlib.metadata, "distributions", lambda: present)
            patch.setattr(shutil, "which", lambda name: gpu)
            patch.setattr(subprocess, "run", run)
            patch.setitem(sys.modules, "jax", jax) if "jswarm" in packages else patch.delitem(sys.modules, "jax")
            for name in ("TPU_ACCELERATOR_TYPE", "JAX_PLATFORMS"):
                patch.delenv(name, raising=False)
            for name, value in {"JSWARM_SOURCE": source, **variables}.items():
                patch.setenv(name, value)
            exec(CELLS[0], {})
        return asked

    return run_cell


@pytest.mark.parametrize(
    ("options", "jax"),
    [
        ({}, "jax"),
        ({"packages": ["jax-cuda12-plugin"]}, "jax"),
        ({"packages": ["jax_cuda12_plugin"], "gpu": T4, "found": "gpu"}, "jax[cuda12]"),
        ({"gpu": T4 * 2, "found": "gpu"}, "jax[cuda13]"),
        ({"gpu": V100, "found": "gpu"}, "jax[cuda12]"),
        ({"gpu": "550.54.15, 8.0\n", "found": "gpu"}, "jax[cuda12]"),
        ({"TPU_ACCELERATOR_TYPE": "v5e-1", "found": "tpu"}, "jax[tpu]"),
    ],
)
def test_the_plugin_suits_the_hardware_and_numpy_stays(runtime, options, jax):
    assert runtime(**options) == [jax, "jswarm.whl", "numpy==2.1.3"]


def test_nothing_is_installed_twice(runtime):
    assert runtime(["jswarm"]) == []


def test_a_lost_accelerator_stops_the_notebook(runtime):
    with pytest.raises(SystemExit, match="accelerator that JAX cannot use"):
        runtime(gpu=T4, found="cpu")


def test_with_no_source_colab_offers_an_upload(runtime, monkeypatch):
    with pytest.raises(SystemExit, match="Set SOURCE"):
        runtime(source="")
    files = SimpleNamespace(upload=lambda: {"jswarm-1-py3-none-any (1).whl": b"wheel"})
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(files=files))
    wheel = Path(runtime(source="")[1])
    assert (wheel.name, wheel.read_bytes()) == ("jswarm-1-py3-none-any.whl", b"wheel")
    shutil.rmtree(wheel.parent)


def test_every_notebook_has_this_cell():
    assert len({re.sub(r"(?m)^NEEDS = .*$", "", cell) for cell in CELLS}) == 1
