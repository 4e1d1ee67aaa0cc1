"""The folder that `jswarm fit --out` writes: whole or absent, and never on top of other work."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from jswarm.core.formats import Format

MANIFEST = "run.json"
_FORMAT = Format("jswarm-run", 1, "a run folder's manifest")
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
    manifest = _FORMAT.read(path.read_bytes(), path)
    with _FORMAT.reading(path, ValueError):
        return {"kind": str(manifest["kind"]), "files": dict(manifest["files"])}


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
    place = folder.resolve()
    if Path.cwd().is_relative_to(place):
        raise ValueError("--out cannot be the current folder; name a new one inside it")
    with _scratch_for(place) as scratch:
        _check_free(folder, replace)
        (new := scratch / "new").mkdir()
        yield new
        (new / MANIFEST).write_text(json.dumps(_FORMAT.header(kind=kind, files=_checksums(new)), indent=2) + "\n")
        try:
            _check_free(folder, replace)
        except FileExistsError as error:
            spare = next(path for n in count(2) if not (path := place.with_name(f"{place.name}-{n}")).exists())
            raise FileExistsError(f"{folder} changed during the run, so the model is in {new.rename(spare)}") from error
        if place.exists():
            place.rename(scratch / "old")
        new.rename(place)


@contextmanager
def _scratch_for(place: Path) -> Iterator[Path]:
    """A folder beside `place` for one run at a time. What a killed run left there is put back or cleared."""
    scratch = place.with_name(f".{place.name}.jswarm-partial")
    scratch.mkdir(parents=True, exist_ok=True)

    def clear() -> None:
        if (scratch / "old").exists() and not place.exists():
            (scratch / "old").rename(place)
        for part in ("new", "old"):
            shutil.rmtree(scratch / part, ignore_errors=True)

    try:
        held = FileLock(scratch / "lock").acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"another run is writing {place}; wait for it, or give a new --out") from None
    try:
        with held:
            try:
                clear()
                yield scratch
            finally:
                clear()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
