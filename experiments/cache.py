"""Where an experiment keeps its finished runs, so that it resumes, but never after the library has changed."""

import hashlib
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]


def folder(name, *sources):
    """A folder under experiments/runs for this state of `sources`: paths in the repository, by default the library.

    Name the experiment's own files too. A peer's runs depend on those alone.
    """
    paths = [ROOT / source for source in sources or ["jswarm"]]
    digest = hashlib.sha256(version("jax").encode())
    for file in sorted(file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])):
        digest.update(file.read_bytes())
    place = ROOT / "experiments" / "runs" / name / digest.hexdigest()[:12]
    place.mkdir(parents=True, exist_ok=True)
    return place
