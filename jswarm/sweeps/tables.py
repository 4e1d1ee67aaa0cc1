"""Summaries and comparisons as Markdown and LaTeX. A value's interval goes in the value's cell."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

# An underscore inside a word has no meaning in Markdown, and names are full of them.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$!#]|(?<![^\W_])_|_(?![^\W_])")
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho varsigma sigma tau "
    "upsilon phi chi psi omega"
)
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    # pdflatex stops at a Greek letter, and methods have names such as (μ, λ)-ES.
    | {chr(0x3B1 + place): "o" if name == "omicron" else f"$\\{name}$" for place, name in enumerate(_GREEK.split())}
)


@dataclass(frozen=True)
class ResultCell:
    """A median with its quartiles, or a mean with its deviation; its row's best; and a test's mark."""

    numbers: tuple[float, ...]
    best: float
    mark: str

    def is_best(self, digits: int) -> bool:
        """Numbers that read alike are alike in boldness."""
        return _format_number(self.numbers[0], digits) == _format_number(self.best, digits)

    def texts(self, digits: int) -> tuple[str, str]:
        """The centre and the spread, which needs a digit less."""
        spread = [_format_number(number, max(1, digits - 1)) for number in self.numbers[1:]]
        centre = _format_number(self.numbers[0], digits)
        return centre, f"[{', '.join(spread)}]" if len(spread) > 1 else f"± {spread[0]}" * bool(spread[0])

    def __str__(self) -> str:
        return " ".join(filter(None, [*self.texts(3), self.mark]))


def to_markdown(frame: pd.DataFrame, digits: int = 3) -> str:
    """A Markdown table, with numbers to `digits` significant digits, or more where an interval needs them.

    Example:
        >>> import pandas as pd
        >>> print(jswarm.to_markdown(pd.DataFrame({"x": [1.0], "x_low": [0.5], "x_high": [1.5]})))
        |                 x |
        | ----------------: |
        | 1.00 [0.50, 1.50] |
        <BLANKLINE>
    """

    def result(cell: ResultCell) -> str:
        centre, spread = cell.texts(digits)
        return " ".join(filter(None, [f"**{centre}**" if cell.is_best(digits) else centre, spread, cell.mark]))

    numeric, rows = _format_cells(frame, digits, lambda text: _MARKDOWN.sub(r"\\\g<0>", text), str, result)
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * (width - 1) + (":" if right else "-") for width, right in zip(widths, numeric, strict=True)])

    def line(row: list[str]) -> str:
        cells = zip(row, widths, numeric, strict=True)
        return f"| {' | '.join(cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells)} |\n"

    return "".join(map(line, rows))


def to_latex(frame: pd.DataFrame, digits: int = 3) -> str:
    """A `tabular` for the booktabs package, with numbers as in `to_markdown`.

    Example:
        >>> import pandas as pd
        >>> print(jswarm.to_latex(pd.DataFrame({"p": [0.25]})).splitlines()[4].split()[0])
        $0.25$
    """

    def result(cell: ResultCell) -> str:
        centre, spread = map(_typeset, cell.texts(digits))
        first = (rf"{{\boldmath{centre}}}" if cell.is_best(digits) else centre) + rf"\,${cell.mark}$" * bool(cell.mark)
        return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{first}\\[-2pt]{{\scriptsize {spread}}}\end{{tabular}}"

    numeric, rows = _format_cells(frame, digits, escape_latex, _typeset, result)
    lines = [" & ".join(row) + r" \\" for row in rows]
    # The counts and ranks under a table of results get a rule.
    if ruled := [place for place, line in enumerate(lines[:-1], start=1) if r"\begin{tabular}" in line]:
        lines[ruled[-1]] = "\\midrule\n" * (r"\begin{tabular}" not in lines[-1]) + lines[ruled[-1]]
    alignment = "".join("r" if right else "l" for right in numeric)
    head = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", lines[0], r"\midrule"]
    return "\n".join([*head, *lines[1:], r"\bottomrule", r"\end{tabular}", ""])


def escape_latex(text: str) -> str:
    return text.translate(_LATEX)


def _format_cells(
    frame: pd.DataFrame,
    digits: int,
    escape: Callable[[str], str],
    typeset: Callable[[str], str],
    result: Callable[[ResultCell], str],
) -> tuple[list[bool], list[list[str]]]:
    """Whether each column holds numbers, and the text of the header and of each row."""

    def text(cell: object) -> str:
        if isinstance(cell, ResultCell):
            return result(cell)
        return "" if pd.isna(cell) is True else escape(" ".join(str(cell).split()))

    frame = _flatten(frame)
    bounded = [name for name in frame.columns if {f"{name}_low", f"{name}_high"} <= set(frame.columns)]
    ends = {f"{name}_{end}" for name in bounded for end in ("low", "high")}
    numeric, columns = [], []
    for name in (name for name in frame.columns if name not in ends):
        if name in bounded:
            triples = frame[[name, f"{name}_low", f"{name}_high"]].to_numpy(float)
            cells = [typeset(format_interval(mean, low, high, digits)) for mean, low, high in triples]
        elif frame[name].dtype.kind in "iuf":
            # A setting was chosen, not measured: rounding could make two of them look alike.
            shown = 12 if name in frame.attrs.get("settings", ()) else digits
            cells = [typeset(_format_number(number, shown)) for number in frame[name].tolist()]
        else:
            cells = list(map(text, frame[name]))
        numeric.append(frame[name].dtype.kind in "iuf" or any(isinstance(cell, ResultCell) for cell in frame[name]))
        columns.append([text(name), *cells])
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
    return number and "$" + powers.replace("inf", r"\infty").replace(" [", r"\;[").replace("±", r"\pm") + "$"
