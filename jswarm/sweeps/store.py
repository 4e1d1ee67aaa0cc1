"""A sweep's folder: one Parquet file for each finished chunk, complete in itself and never changed."""

import contextlib
import json
import math
import os
import uuid
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from jswarm.sweeps.results import build_table

FORMAT = 1


@dataclass(frozen=True)
class Origin:
    """What made a chunk."""

    group: str
    digest: str
    static: dict[str, Any]
    width: int
    environment: dict[str, str]


@dataclass(frozen=True)
class Record:
    """A finished chunk. `inputs` holds the seed and the traced settings of each row."""

    origin: Origin
    inputs: dict[str, np.ndarray]
    values: dict[str, np.ndarray]


class Store:
    """The chunks under a local path or an fsspec URL."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.name = os.fspath(folder)
        self._files, root = fsspec.url_to_fs(self.name)
        self._chunks = f"{root.rstrip('/')}/chunks"

    def create(self) -> None:
        self._files.makedirs(self._chunks, exist_ok=True)

    def read(self) -> list[Record]:
        self._files.invalidate_cache()
        paths = sorted(self._files.ls(self._chunks, detail=False)) if self._files.exists(self._chunks) else []
        records = []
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
                    records.append(_decode(table, path))
        return records

    def write(self, record: Record) -> None:
        """Add a chunk whole or not at all. Names are random, so two processes never write to the same file."""
        name = f"{record.origin.digest[:8]}-{uuid.uuid4().hex}"
        partial = f"{self._chunks}/.{name}.partial"
        content = pa.BufferOutputStream()
        pq.write_table(_encode(record), content, write_page_checksum=True)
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
    records = sorted(Store(folder).read(), key=lambda record: record.origin.group)
    if not records:
        raise FileNotFoundError(f"{os.fspath(folder)} holds no results of a sweep")
    runs: dict[tuple, tuple[int, int]] = {}
    for index, record in enumerate(records):
        for row, run in enumerate(identify_runs(record.inputs)):
            runs.setdefault((record.origin.group, *run), (index, row))
    labels, seeds = [], []
    places: list[dict[int, int]] = [{} for _ in records]
    for place, run in enumerate(sorted(runs)):
        index, row = runs[run]
        inputs = {name: column[row].item() for name, column in records[index].inputs.items()}
        seeds.append(inputs.pop("seed"))
        labels.append({**records[index].origin.static, **inputs})
        places[index][row] = place
    parts = [select_rows(record, rows) for record, rows in zip(records, places, strict=True) if rows]
    table = build_table(labels, np.arange(len(labels)), np.array(seeds), parts)
    table.attrs["environments"] = list_environments([record.origin for record in records])
    return table


def identify_runs(inputs: Mapping[str, np.ndarray]) -> list[tuple]:
    """For each row, its traced settings and then its seed."""
    names = [*sorted(set(inputs) - {"seed"}), "seed"]
    return list(zip(*(inputs[name].tolist() for name in names), strict=True))


def select_rows(record: Record, places: Mapping[int, int]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A part for `build_table`, from the record's rows and the place of each in the table."""
    rows = list(places)
    return np.array(list(places.values())), {name: column[rows] for name, column in record.values.items()}


def list_environments(origins: list[Origin]) -> list[dict[str, Any]]:
    distinct = {json.dumps({**origin.environment, "width": origin.width}) for origin in origins}
    return [json.loads(text) for text in sorted(distinct)]


def _encode(record: Record) -> pa.Table:
    rows = len(record.inputs["seed"])
    columns = {name: pa.array(column) for name, column in record.inputs.items()}
    # Only for other readers of Parquet; ours takes the static settings from the header.
    columns |= {name: pa.repeat(str(label), rows) for name, label in record.origin.static.items()}
    for name, column in record.values.items():
        offsets = np.arange(rows + 1) * math.prod(column.shape[1:])
        columns[name] = pa.LargeListArray.from_arrays(offsets, column.ravel()) if column.ndim > 1 else pa.array(column)
    shapes = {name: column.shape[1:] for name, column in record.values.items()}
    header = {"format": FORMAT, "origin": asdict(record.origin), "inputs": list(record.inputs), "shapes": shapes}
    return pa.table(columns, metadata={"jswarm": json.dumps(header)})


def _decode(table: pa.Table, path: str) -> Record:
    header = json.loads((table.schema.metadata or {}).get(b"jswarm", "{}"))
    if "format" not in header:
        raise ValueError(f"{path} was not written by a sweep: choose another folder, or move the file")
    if header["format"] != FORMAT:
        raise ValueError(f"{path} has format {header['format']}, and this version of jswarm reads format {FORMAT}")

    def read(name: str, shape: list[int]) -> np.ndarray:
        column = table[name].combine_chunks()
        return (column.flatten() if shape else column).to_numpy(zero_copy_only=False).reshape(len(table), *shape)

    origin = header["origin"]
    static = {name: tuple(label) if isinstance(label, list) else label for name, label in origin["static"].items()}
    return Record(
        Origin(**{**origin, "static": static}),
        {name: read(name, []) for name in header["inputs"]},
        {name: read(name, shape) for name, shape in header["shapes"].items()},
    )
