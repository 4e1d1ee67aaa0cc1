"""The notebooks run from top to bottom, at the small size that JSWARM_SMALL selects."""

import os
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    if any(name in path.read_text() for name in ("load_images", "hf_hub_download")) and "JSWARM_DATA" not in os.environ:
        pytest.skip("it needs outside data or weights, and JSWARM_DATA is unset")
    monkeypatch.setenv("JSWARM_SMALL", "1")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    nbformat.write(notebook, tmp_path / path.name)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
