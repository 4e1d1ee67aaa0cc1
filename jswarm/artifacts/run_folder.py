"""The folder that `jswarm fit --out` writes: whole or absent, and never on top of other work."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MANIFEST = "run.json"
_FORMAT, _VERSION = "jswarm-run", 1
_INPUTS = {"table": "tables", "images": "images"}
# Files that only report on the model; a user may delete or edit them and still predict.
_REPORTS = (".png", ".csv", "scores.json")


def _checksums(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): _checksum(path) for path in files}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a folder written by `jswarm fit --out`: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
        found = manifest["format"], manifest["version"]
        manifest = {"kind": str(manifest["kind"]), "files": dict(manifest["files"])}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is cut off or was edited") from error
    if found != (_FORMAT, _VERSION):
        raise ValueError(f"{path} has format {found[0]} {found[1]}; this jswarm reads {_FORMAT} {_VERSION}")
    return manifest


def kind_of(folder: Path) -> str:
    """Check that the model in `folder` is as it was written, and return its kind: "table" or "images"."""
    manifest = _manifest(folder)
    for name, checksum in manifest["files"].items():
        if name.endswith(_REPORTS):
            continue
        if not (folder / name).is_file():
            raise ValueError(f"{folder / name} is missing; fit the model again")
        if _checksum(folder / name) != checksum:
            raise ValueError(f"{folder / name} is cut off or was edited; fit the model again")
    return manifest["kind"]


def opened(folder: str | Path, kind: str) -> Path:
    """`folder`, once it is known to hold an intact model of this kind."""
    if (found := kind_of(Path(folder))) != kind:
        raise ValueError(f"{folder} holds a model for {_INPUTS.get(found, found)}, not for {_INPUTS[kind]}")
    return Path(folder)


def _check_free(folder: Path, replace: bool) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / MANIFEST).is_file():
        raise FileExistsError(f"{folder} exists and was not written by `jswarm fit`; give --out a new folder")
    if not replace:
        raise FileExistsError(f"{folder} holds an earlier run; give --out a new folder, or add --replace")
    written = _manifest(folder)["files"]
    for name, checksum in _checksums(folder).items():
        if name != MANIFEST and written.get(name) != checksum:
            raise FileExistsError(f"{folder / name} was added or changed since the run; move it, or give a new --out")


@contextmanager
def writing(folder: Path, kind: str, *, replace: bool = False) -> Iterator[Path]:
    """Yield an empty folder to fill, which becomes `folder` only if the block succeeds.

    `folder` must be new or empty; with `replace`, it may hold an earlier run and nothing else.
    """
    _check_free(folder, replace)
    place = folder.resolve()
    if Path.cwd().is_relative_to(place):
        raise ValueError("--out cannot be the current folder; name a new one inside it")
    place.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{place.name}-", dir=place.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        manifest = {"format": _FORMAT, "version": _VERSION, "kind": kind, "files": _checksums(new)}
        (new / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        _check_free(folder, replace)
        if place.exists():
            place.rename(old)
        new.rename(place)
    finally:
        if old.exists() and not place.exists():
            old.rename(place)
        shutil.rmtree(scratch)
