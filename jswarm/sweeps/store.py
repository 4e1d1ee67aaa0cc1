"""A sweep's folder: one Parquet file for each finished chunk, complete in itself and never changed."""

import contextlib
import json
import math
import os
import re
import uuid
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from jswarm.core.formats import Format
from jswarm.sweeps.results import Chunk, build_table, identify_runs

FORMAT = Format("jswarm-sweep", 2, "a sweep's result", unnamed="format")
# Readers of a folder of Parquet files pass over names that start with "_" or ".".
REPLACED = "_replaced"
_CHUNK = re.compile(r"[0-9a-f]{8}-[0-9a-f]{32}\.parquet")
_PARTIAL = re.compile(r"\.([0-9a-f]{8}-)?[0-9a-f]{32}\.partial")


class SweepFolder:
    """The chunks under a local path or an fsspec URL."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.name = os.fspath(folder)
        self.files, root = fsspec.url_to_fs(self.name)
        self.root = root.rstrip("/")
        self.files.invalidate_cache()
        self._leftovers = [name for name in self.names("chunks") if _PARTIAL.fullmatch(name)]

    def names(self, inside: str = "") -> list[str]:
        place = f"{self.root}/{inside}"
        paths = self.files.ls(place, detail=False) if self.files.isdir(place) else []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def get(self, name: str) -> bytes:
        return self.files.cat_file(f"{self.root}/{name}")

    def put(self, name: str | None, content: bytes) -> None:
        """Adds a file whole or not at all. With no name it only shows that the folder can be written."""
        partial = f"{self.root}/chunks/.{uuid.uuid4().hex}.partial"
        try:
            self.files.makedirs(f"{self.root}/chunks", exist_ok=True)
            with self.files.open(partial, "wb") as file:
                file.write(content)
                if isinstance(self.files, LocalFileSystem):
                    file.flush()
                    os.fsync(file.fileno())
            self.files.mv(partial, f"{self.root}/{name}") if name else self.files.rm_file(partial)
        except OSError as error:
            with contextlib.suppress(OSError):
                self.files.rm_file(partial)
            advice = "The chunks saved so far are safe; run it again to resume"
            raise OSError(f"cannot save results in {self.name}: {error.strerror or error}. {advice}") from error

    def write(self, chunk: Chunk) -> None:
        """Names are random, so two processes never write to the same file."""
        content = pa.BufferOutputStream()
        pq.write_table(_encode(chunk), content, write_page_checksum=True)
        self.put(f"chunks/{chunk.digest[:8]}-{uuid.uuid4().hex}.parquet", content.getvalue().to_pybytes())

    def read(self) -> list[Chunk]:
        names = [name for name in self.names("chunks") if name.endswith(".parquet") and not name.startswith(".")]
        chunks = {name: self._read("chunks", name) for name in names}
        if damaged := [name for name, chunk in chunks.items() if chunk is None]:
            # A synced drive can lose the end of a file after the rename.
            warnings.warn(f"in {self.name}, damaged files count as not done: {', '.join(damaged)}", stacklevel=3)
            self._leftovers += filter(_CHUNK.fullmatch, damaged)
        return [chunk for chunk in chunks.values() if chunk]

    def read_replaced(self, versions: Collection[tuple[str, str]]) -> list[Chunk]:
        """The chunks that were set aside and may be of these groups and digests."""
        inside, starts = f"chunks/{REPLACED}", {digest[:8] for _, digest in versions}
        return [chunk for name in self.names(inside) if name[:8] in starts and (chunk := self._read(inside, name))]

    def holds_runs(self, version: int | None = None) -> bool:
        """Whether any file has a chunk's name; with a version, whether a chunk of that format is or was here."""
        places = [(inside, name) for inside in ("chunks", f"chunks/{REPLACED}") for name in self.names(inside)]
        chunks = (place for place in places if _CHUNK.fullmatch(place[1]))
        if version is None:
            return any(chunks)
        return any((chunk := self._read(*place)) and chunk.digest.startswith(f"{version}:") for place in chunks)

    def exchange(self, outdated: list[Chunk], restored: list[Chunk]) -> None:
        for chunk in outdated:
            self._set_aside(chunk.file)
        for chunk in restored:
            self.files.mv(f"{self.root}/chunks/{REPLACED}/{chunk.file}", f"{self.root}/chunks/{chunk.file}")

    def tidy(self) -> None:
        """Clears what a killed sweep left. Call it last: by then another process has finished what it was writing."""
        for name in self._leftovers:
            with contextlib.suppress(OSError):
                self.files.rm_file(f"{self.root}/chunks/{name}") if name[0] == "." else self._set_aside(name)

    def _set_aside(self, name: str) -> None:
        self.files.makedirs(f"{self.root}/chunks/{REPLACED}", exist_ok=True)
        self.files.mv(f"{self.root}/chunks/{name}", f"{self.root}/chunks/{REPLACED}/{name}")

    def _read(self, inside: str, name: str) -> Chunk | None:
        content = self.get(f"{inside}/{name}")
        try:
            table = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read()
        except (pa.ArrowException, OSError):
            return None
        return _decode(table, f"{self.name}/{inside}/{name}")


def load_sweep(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """The table of every run saved in a sweep's folder, finished or not, without the function that made it.

    Example:
        >>> table = jswarm.sweep(jax.random.uniform, seeds=2, out="draws")
        >>> jswarm.load_sweep("draws").equals(table)
        True
    """
    chunks = SweepFolder(folder).read()
    if not chunks:
        raise FileNotFoundError(f"{os.fspath(folder)} holds no results of a sweep")
    labels = {}
    for chunk in chunks:
        traced = sorted(set(chunk.inputs) - {"seed"})
        for run in identify_runs(chunk.group, chunk.inputs):
            values = zip(traced, run[1:-1], strict=True)
            labels[run] = chunk.static | {name: chunk.value_names.get(name, {}).get(at, at) for name, at in values}
    places = {run: place for place, run in enumerate(sorted(labels))}
    located = ((np.array([places[run] for run in identify_runs(chunk.group, chunk.inputs)]), chunk) for chunk in chunks)
    return build_table([labels[run] for run in places], np.arange(len(places)), located)


def _encode(chunk: Chunk) -> pa.Table:
    rows = len(chunk.inputs["seed"])
    columns = {name: pa.array(column) for name, column in chunk.inputs.items()}
    # Only for other readers of Parquet; ours takes these from the header.
    columns |= {name: pa.repeat(str(label), rows) for name, label in (chunk.static | {"ran_on": chunk.ran_on}).items()}
    for name, column in chunk.values.items():
        offsets = np.arange(rows + 1) * math.prod(column.shape[1:])
        columns[name] = pa.LargeListArray.from_arrays(offsets, column.ravel()) if column.ndim > 1 else pa.array(column)
    origin = {name: getattr(chunk, name) for name in ("group", "digest", "static", "environment")}
    shapes = {name: column.shape[1:] for name, column in chunk.values.items()}
    value_names = {name: list(names.items()) for name, names in chunk.value_names.items()}
    header = FORMAT.header(origin=origin, value_names=value_names, inputs=list(chunk.inputs), shapes=shapes)
    return pa.table(columns, metadata={"jswarm": json.dumps(header)})


def _decode(table: pa.Table, path: str) -> Chunk:
    header = FORMAT.read((table.schema.metadata or {}).get(b"jswarm"), path)

    def read(name: str, shape: list[int]) -> np.ndarray:
        column = table[name].combine_chunks()
        return (column.flatten() if shape else column).to_numpy(zero_copy_only=False).reshape(len(table), *shape)

    with FORMAT.reading(path):
        origin = header["origin"]
        if header["version"] == 1:
            # Its digests were blind to callbacks, so they must equal none of today's.
            origin |= {
                "digest": f"1:{origin['digest']}",
                "environment": origin["environment"] | {"width": origin["width"]},
            }
        return Chunk(
            origin["group"],
            origin["digest"],
            _labels(origin["static"].items()),
            {name: _labels(pairs) for name, pairs in header.get("value_names", {}).items()},
            origin["environment"],
            {name: read(name, []) for name in header["inputs"]},
            {name: read(name, shape) for name, shape in header["shapes"].items()},
            file=path.rpartition("/")[2],
        )


def _labels(pairs: Iterable[Any]) -> dict[Any, Any]:
    return {name: tuple(label) if isinstance(label, list) else label for name, label in pairs}
