"""CSV files in which users' text stays text when a spreadsheet opens them."""

import re
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from jswarm.data.tables.cells import is_number

_FORMULA = re.compile(r"\s*(?:[=@]|[-+]+[^-+])|[\t\r]")


def _defused(value: Any) -> Any:
    if isinstance(value, str) and _FORMULA.match(value) and not is_number(value):
        return f"'{value}"
    return value


def write_csv(frame: pd.DataFrame, file: Path | TextIO) -> None:
    """Write `frame` without its index. Text that would run as a formula gets a leading apostrophe; -1 stays -1."""
    safe = frame.apply(lambda column: column if column.dtype.kind in "biuf" else column.map(_defused))
    safe.rename(columns=_defused).to_csv(file, index=False, lineterminator="\n")
