"""Summaries and comparisons as Markdown and LaTeX. A value's interval goes in the value's cell."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

# An underscore inside a word has no meaning in Markdown, and names are full of them.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$!#]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)


def to_markdown(frame: pd.DataFrame, digits: int = 3) -> str:
    """A Markdown table, with numbers to `digits` significant digits, or more where an interval needs them."""
    numeric, rows = format_cells(frame, digits, lambda text: _MARKDOWN.sub(r"\\\g<0>", text))
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * (width - 1) + (":" if right else "-") for width, right in zip(widths, numeric, strict=True)])

    def line(row: list[str]) -> str:
        cells = zip(row, widths, numeric, strict=True)
        return f"| {' | '.join(cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells)} |\n"

    return "".join(map(line, rows))


def to_latex(frame: pd.DataFrame, digits: int = 3) -> str:
    """A `tabular` for the booktabs package, with numbers as in `to_markdown`."""
    numeric, rows = format_cells(frame, digits, lambda text: text.translate(_LATEX))

    def line(row: list[str], mathematics: list[bool]) -> str:
        cells = zip(row, mathematics, strict=True)
        return " & ".join(_typeset(cell) if is_number and cell else cell for cell, is_number in cells) + r" \\"

    alignment = "".join("r" if right else "l" for right in numeric)
    head = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", line(rows[0], [False] * len(numeric)), r"\midrule"]
    return "\n".join([*head, *(line(row, numeric) for row in rows[1:]), r"\bottomrule", r"\end{tabular}", ""])


def format_cells(frame: pd.DataFrame, digits: int, escape: Callable[[str], str]) -> tuple[list[bool], list[list[str]]]:
    """Whether each column holds numbers, and the text of the header and of each row."""
    frame = _flatten(frame)
    bounded = [name for name in frame.columns if {f"{name}_low", f"{name}_high"} <= set(frame.columns)]
    ends = {f"{name}_{end}" for name in bounded for end in ("low", "high")}
    numeric, columns = [], []
    for name in (name for name in frame.columns if name not in ends):
        numeric.append(frame[name].dtype.kind in "iuf")
        if name in bounded:
            triples = frame[[name, f"{name}_low", f"{name}_high"]].to_numpy(float)
            cells = [format_interval(mean, low, high, digits) for mean, low, high in triples]
        elif numeric[-1]:
            # A setting was chosen, not measured: rounding could make two of them look alike.
            shown = 12 if name in frame.attrs.get("settings", ()) else digits
            cells = [_format_number(number, shown) for number in frame[name].tolist()]
        else:
            cells = ["" if pd.isna(cell) is True else escape(" ".join(str(cell).split())) for cell in frame[name]]
        columns.append([escape(" ".join(str(name).split())), *cells])
    return numeric, [list(row) for row in zip(*columns, strict=True)]


def _flatten(frame: pd.DataFrame) -> pd.DataFrame:
    """The same table with one row of headings, and with its index as columns unless that only numbers the rows."""
    frame = pd.DataFrame(frame) if isinstance(frame, pd.Series) else frame
    if isinstance(frame.columns, pd.MultiIndex):
        frame = frame.set_axis([" ".join(map(str, parts)).strip() for parts in frame.columns], axis=1)
    if frame.index.names == [None] and frame.index.dtype.kind in "iu":
        return frame
    # Blank headings of unequal lengths stay distinct.
    names = [" " * place if name is None or name in frame else name for place, name in enumerate(frame.index.names)]
    flat = frame.reset_index(names=names)
    flat.attrs["settings"] = [*names, *frame.attrs.get("settings", ())]
    return flat


def format_interval(mean: float, low: float, high: float, digits: int = 3) -> str:
    """`0.953 [0.941, 0.964]`, with enough digits to tell the ends apart."""
    if not np.isfinite([mean, low, high]).all() or low == high:
        return _format_number(mean, digits)
    largest = math.floor(math.log10(max(abs(low), abs(high))))
    digits = min(7, max(digits, largest - math.floor(math.log10(high - low)) + 1))
    style = f"z.{max(0, digits - 1 - largest)}f" if -4 < largest < 7 else f".{digits - 1}e"
    return f"{mean:{style}} [{low:{style}}, {high:{style}}]"


def _format_number(number: Any, digits: int) -> str:
    if pd.isna(number):
        return ""
    if isinstance(number, int) or 10 ** (digits - 1) <= abs(number) < 1e7:
        return f"{number:.0f}"
    return f"{number:.{digits}g}"


def _typeset(number: str) -> str:
    powers = re.sub(r"e\+?(-?)0*(\d+)", r"{\\times}10^{\1\2}", number)
    return "$" + powers.replace("inf", r"\infty").replace(" [", r"\;[") + "$"
