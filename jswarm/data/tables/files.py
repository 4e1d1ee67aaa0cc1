"""Table files as people save them: delimited text, Excel workbooks and Parquet."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa

from jswarm.data.tables import layout
from jswarm.data.tables.cells import DECIMAL_MARKS, MISSING_NUMBER, is_number, to_text
from jswarm.data.tables.layout import Row
from jswarm.data.tables.leaks import without_sums
from jswarm.data.tables.table import Dialect, Table

MOST_COLUMNS = 10_000
_SAMPLE_ROWS = 300
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]

type NumberedRows = Iterator[tuple[int, Row]]


def read_table(path: str | Path, **options: Any) -> pd.DataFrame:
    """Read a table file as `jswarm fit` does, into a data frame of float64 and text columns.

    The separator, decimal mark, encoding, title rows, totals and header are worked out from the file. Where it is
    ambiguous, a ValueError says so, and one of the options settles it: `header` (True or False), `separator`,
    `decimal` ("." or ","), `encoding`, `missing` (more spellings of a missing value), `not_missing` (those, such
    as "NA", that are a category) and `sheet` (of a workbook).

    >>> _ = open("prices.csv", "w").write("Spring\\n\\nitem;price\\ntea;1.204,50\\nrice;?\\n")
    >>> jswarm.read_table("prices.csv").price.tolist()
    [1204.5, nan]
    """
    table = without_sums(open_table(Path(path), **options))
    columns = {name: table.numbers_or_text(name) for name in table.names}
    return pd.DataFrame(columns, index=table.frame.index).reset_index(drop=True)


def open_table(
    path: Path,
    *,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    missing: Sequence[str] = (),
    not_missing: Sequence[str] = (),
    sheet: str | None = None,
    training: Dialect | None = None,
) -> Table:
    """Find the rows and columns of a table file, and leave its cells as they are.

    A table to predict on is taken to be written as the `training` one was, and keeps its empty rows.
    """
    try:
        encoding = encoding and codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}; examples are utf-8, cp1251 and shift-jis") from None
    if decimal not in (None, *DECIMAL_MARKS):
        raise ValueError(f"the decimal mark is '.' or ',', not {decimal!r}")
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(separator or "", separator)
    if separator is not None and len(separator) != 1:
        raise ValueError(f"the separator is one character, 'tab' or 'space', not {separator!r}")
    notes: list[str] = []
    earlier, keep_empty = training or Dialect(), training is not None
    header = training.has_header if training and header is None else header
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            frame, header = _parquet_frame(path), True
        elif path.suffix.lower() in (".xlsx", ".xlsm"):
            cells = _worksheet(path, sheet)
            rows = enumerate((list(map(to_text, row)) for row in cells.itertuples(index=False)), start=1)
            frame, header = _frame(rows, header, notes, keep_empty)
            frame = cells.iloc[frame.index - 1, : frame.shape[1]].set_axis(frame.index).set_axis(frame.columns, axis=1)
        else:
            data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
            codec = encoding or _encoding(data, earlier.encoding)
            lines = io.TextIOWrapper(io.BytesIO(data), codec, newline="")
            sample = [line.removeprefix("\ufeff") for line in islice(lines, _SAMPLE_ROWS)]
            separator = separator or layout.guess_separator(sample, earlier.separator)
            cut = layout.split_lines(
                chain(sample, lines), separator, layout.guess_quote(sample, separator), strict=True
            )
            frame, header = _frame(cut, header, notes, keep_empty)
        if frame.empty:
            raise ValueError("it has column names but no rows")
    except UnicodeError as error:
        raise ValueError(f"{path} is not in the encoding {codec}; name its own with --encoding") from error
    except (ValueError, EOFError, BadZipFile, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from error
    # One column shows nothing of the program that wrote it.
    separator = separator if frame.shape[1] > 1 else None
    gaps, values = ([given] if isinstance(given, str) else list(given) for given in (missing, not_missing))
    return Table(frame, Dialect((), header, gaps, values, separator, decimal, encoding), earlier, notes)


def _encoding(data: bytes, earlier: str | None) -> str:
    others = ["cp1252", "gb18030"] if earlier in (None, *_UNICODE) else [earlier]
    choices: dict[str, Any] = {"include_encodings": _UNICODE + others, "no_match_encoding": others[0]}
    found = chardet.detect(data, max_bytes=len(data) + 1, compat_names=False, **choices)
    if found["encoding"] is None:
        raise ValueError("it is not a text file; tables are read from CSV and the like, .xlsx and .parquet")
    return found["encoding"]


def _parquet_frame(path: Path) -> pd.DataFrame:
    with path.open("rb") as file:
        frame = pd.read_parquet(file)
    frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
    frame.columns = _distinct_names([str(name) for name in frame.columns])
    frame.index += 1
    return frame


def _worksheet(path: Path, sheet: str | None) -> pd.DataFrame:
    try:
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except (KeyError, SyntaxError) as error:
        raise ValueError("it is not a whole Excel workbook") from error
    used = [name for name, frame in sheets.items() if not frame.empty]
    if sheet not in sheets and (sheet is not None or len(used) > 1):
        raise ValueError(f"its sheets are {', '.join(map(repr, used))}; choose one with --sheet")
    return next((sheets[name] for name in (used if sheet is None else [sheet])), pd.DataFrame())


def _frame(
    every_row: NumberedRows, header: bool | None, notes: list[str], keep_empty: bool
) -> tuple[pd.DataFrame, bool]:
    """The table among these rows as columns of text, indexed by line, and whether it had a header."""
    empty: dict[int, Row] = {}

    def with_cells() -> NumberedRows:
        for line, row in every_row:
            if any(map(str.strip, row)):
                yield line, row
            else:
                empty[line] = row

    rows = with_cells()
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise ValueError("it is empty")
    if (widest := max(len(row) for _, row in sample)) > MOST_COLUMNS:
        raise ValueError(f"it has {widest:,} columns, and at most {MOST_COLUMNS:,} are read")
    if titles := layout.count_titles([row for _, row in sample]):
        notes.append(f"Skipped as a title: everything above line {sample[titles][0]}.")
    first, *body = (row for _, row in sample[titles:])
    if body and layout.lacks_corner(first, body[0]):
        first = ["", *first]
    width = layout.usual_length([first, *body])
    even = [row for row in body if len(row) == width]
    if header is None:
        header = layout.guess_header(first, even)
    width = max(width, layout.extent(first)) if header else width
    names = [first[0].removeprefix("# "), *first[1:width]] if header else []
    numeric_start = sum(is_number(row[0]) for row in even) > len(even) / 2
    records = _records(
        chain(sample[titles + header :], rows),
        width=width,
        needed=max(map(layout.extent, [first, *even])),
        header=first if header and not any(map(is_number, first)) else None,
        numeric_start=numeric_start,
        notes=notes,
    )
    frame = _text_columns(records, _distinct_names(names + [""] * (width - len(names))))
    if keep_empty:
        # A blank line is a row only among rows of one cell.
        start, last = sample[titles][0], frame.index.max()
        kept = [
            line for line, row in empty.items() if line > start and (len(row) >= width or line < last * (width == 1))
        ]
        frame = frame.reindex(frame.index.union(pd.Index(kept, int, name="line")))
    return frame, header


def _records(
    rows: Iterable[tuple[int, Row]],
    *,
    width: int,
    needed: int,
    header: Row | None,
    numeric_start: bool,
    notes: list[str],
) -> NumberedRows:
    """Rows of exactly `width` cells, without repeats of the header, comments, or remarks under the table."""
    remark = None
    for line, row in rows:
        if row == header or (len(row) < needed and row[0].startswith("#")):
            continue
        out_of_place = width > 1 and (len(row) < needed or numeric_start) and not any(row[1:])
        if out_of_place and not is_number(row[0]) and row[0].strip() not in MISSING_NUMBER:
            remark = remark or line
            continue
        if remark:
            raise ValueError(f"line {remark} has one cell, in the middle of a table of {width} columns")
        if len(row) != width:
            if len(row) < needed or layout.extent(row) > width:
                raise ValueError(
                    f"line {line} has {len(row)} cells where others have {width}; correct it, or pass --separator"
                )
            row = (row + [""] * width)[:width]
        yield line, row
    if remark:
        notes.append(f"Skipped as a remark: everything from line {remark} on.")


def _text_columns(records: NumberedRows, names: list[str]) -> pd.DataFrame:
    # Batches move into Arrow at once, since a Python string for each cell would take several times the memory.
    lines: list[int] = []
    chunks: list[list[pa.Array]] = [[] for _ in names]
    for batch in batched(records, max(200, 200_000 // len(names))):
        lines.extend(line for line, _ in batch)
        flat = pa.array(list(chain.from_iterable(row for _, row in batch)), pa.large_string())
        for place, column in enumerate(chunks):
            column.append(flat.take(np.arange(place, len(flat), len(names))))
    columns = (pd.arrays.ArrowStringArray(pa.chunked_array(column, pa.large_string())) for column in chunks)
    return pd.DataFrame(dict(zip(names, columns, strict=True)), index=pd.Index(lines, int, name="line"), copy=False)


def position_name(place: int) -> str:
    """The name of a column that has none, from its place counted from 0."""
    return f"column {place + 1}"


def _distinct_names(names: list[str]) -> list[str]:
    distinct: dict[str, None] = {}
    for place, given in enumerate(names):
        name = " ".join(given.split()) or position_name(place)
        while name in distinct:
            name = f"{name} ({position_name(place)})"
        distinct[name] = None
    return list(distinct)
