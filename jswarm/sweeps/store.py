"""A sweep's folder: one Parquet file for each finished chunk, complete in itself and never changed."""

import contextlib
import json
import math
import os
import uuid
import warnings

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from jswarm.core.formats import Format
from jswarm.sweeps.results import Chunk, build_table, identify_runs

FORMAT = Format("jswarm-sweep", 1, "a sweep's result", unnamed="format")


class SweepFolder:
    """The chunks under a local path or an fsspec URL."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.name = os.fspath(folder)
        self._files, root = fsspec.url_to_fs(self.name)
        self._chunks = f"{root.rstrip('/')}/chunks"

    def create(self) -> None:
        self._files.makedirs(self._chunks, exist_ok=True)

    def read(self) -> list[Chunk]:
        self._files.invalidate_cache()
        paths = sorted(self._files.ls(self._chunks, detail=False)) if self._files.exists(self._chunks) else []
        chunks = []
        for path in paths:
            name = path.rpartition("/")[2]
            if name.endswith(".parquet") and not name.startswith("."):
                content = self._files.cat_file(path)
                try:
                    table = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read()
                except (pa.ArrowException, OSError):
                    # A synced drive can lose the end of a file after the rename.
                    warnings.warn(f"{path} is damaged, so its runs count as not done; delete it", stacklevel=3)
                else:
                    chunks.append(_decode(table, path))
        return chunks

    def write(self, chunk: Chunk) -> None:
        """Add a chunk whole or not at all. Names are random, so two processes never write to the same file."""
        name = f"{chunk.digest[:8]}-{uuid.uuid4().hex}"
        partial = f"{self._chunks}/.{name}.partial"
        content = pa.BufferOutputStream()
        pq.write_table(_encode(chunk), content, write_page_checksum=True)
        try:
            with self._files.open(partial, "wb") as file:
                file.write(content.getvalue().to_pybytes())
                if isinstance(self._files, LocalFileSystem):
                    file.flush()
                    os.fsync(file.fileno())
            self._files.mv(partial, f"{self._chunks}/{name}.parquet")
        except OSError as error:
            with contextlib.suppress(OSError):
                self._files.rm_file(partial)
            advice = "The chunks saved so far are safe; run it again to resume"
            raise OSError(f"cannot save results in {self.name}: {error.strerror or error}. {advice}") from error


def load_sweep(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """The table of every run saved in a sweep's folder, finished or not, without the function that made it."""
    chunks = SweepFolder(folder).read()
    if not chunks:
        raise FileNotFoundError(f"{os.fspath(folder)} holds no results of a sweep")
    labels = {}
    for chunk in chunks:
        traced = sorted(set(chunk.inputs) - {"seed"})
        for run in identify_runs(chunk.group, chunk.inputs):
            labels[run] = chunk.static | dict(zip(traced, run[1:-1], strict=True))
    places = {run: place for place, run in enumerate(sorted(labels))}
    return build_table([labels[run] for run in places], np.arange(len(places)), places, chunks)


def _encode(chunk: Chunk) -> pa.Table:
    rows = len(chunk.inputs["seed"])
    columns = {name: pa.array(column) for name, column in chunk.inputs.items()}
    # Only for other readers of Parquet; ours takes the static settings from the header.
    columns |= {name: pa.repeat(str(label), rows) for name, label in chunk.static.items()}
    for name, column in chunk.values.items():
        offsets = np.arange(rows + 1) * math.prod(column.shape[1:])
        columns[name] = pa.LargeListArray.from_arrays(offsets, column.ravel()) if column.ndim > 1 else pa.array(column)
    origin = {name: getattr(chunk, name) for name in ("group", "digest", "static", "environment")}
    shapes = {name: column.shape[1:] for name, column in chunk.values.items()}
    header = FORMAT.header(origin=origin, inputs=list(chunk.inputs), shapes=shapes)
    return pa.table(columns, metadata={"jswarm": json.dumps(header)})


def _decode(table: pa.Table, path: str) -> Chunk:
    header = FORMAT.read((table.schema.metadata or {}).get(b"jswarm"), path)

    def read(name: str, shape: list[int]) -> np.ndarray:
        column = table[name].combine_chunks()
        return (column.flatten() if shape else column).to_numpy(zero_copy_only=False).reshape(len(table), *shape)

    with FORMAT.reading(path):
        origin = header["origin"]
        return Chunk(
            origin["group"],
            origin["digest"],
            {name: tuple(label) if isinstance(label, list) else label for name, label in origin["static"].items()},
            origin["environment"] | ({"width": origin["width"]} if "width" in origin else {}),
            {name: read(name, []) for name in header["inputs"]},
            {name: read(name, shape) for name, shape in header["shapes"].items()},
        )
