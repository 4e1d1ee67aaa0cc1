"""How a table lies in a file: its separator, where it starts, and whether its first row holds names."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median_high

from jswarm.data.tables.cells import MISSING_NUMBER, is_number

type Row = list[str]

# Columns that were lined up by hand are set apart by runs of tabs, or of any blanks.
_RUNS = {"\t+": re.compile(r"\t+"), " ": re.compile(r"\t")}


def split_lines(
    lines: Iterable[str], separator: str, quote: str = '"', *, strict: bool = False
) -> Iterator[tuple[int, Row]]:
    """The rows, with their line numbers. A space as separator stands for any run of blanks."""
    if separator in _RUNS:
        lines = (_RUNS[separator].sub(separator[0], line).strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator[0], quotechar=quote, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(f"the row at line {line} has a stray quotation mark or a huge cell ({error})") from error


def usual_length(rows: Sequence[Row]) -> int:
    """The commonest number of cells in a row; of equals, the one seen last, since titles come first."""
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def guess_separator(lines: Sequence[str], likely: str | None = None) -> str:
    """The `likely` separator if it cuts these lines evenly; else the one that does so best, into the most numbers."""
    evenness, numbers = {}, {}
    for separator in dict.fromkeys(["\t", ";", ",", "|", *_RUNS, likely or ","]):
        rows = [row for _, row in split_lines(lines, separator, guess_quote(lines, separator)) if filled(row)]
        if rows and (length := usual_length(rows)) > 1:
            even = [row for row in rows if len(row) == length]
            evenness[separator] = len(even) / len(rows)
            numbers[separator] = sum(is_number(cell) for row in even[-20:] for cell in row) / length / len(even[-20:])
    if likely and likely not in _RUNS and evenness.get(likely) == 1:
        return likely
    marks = [separator for separator in evenness if separator not in _RUNS]
    if not marks:
        return " " if evenness.get(" ", 0) > 0.9 else ","
    most_even = max(evenness[separator] for separator in marks)
    best = max((separator for separator in marks if evenness[separator] > most_even - 0.1), key=numbers.__getitem__)
    # Columns aligned with blanks can hold a tab or a comma too, but cutting there leaves no numbers.
    if numbers[best] == 0 and numbers.get(" ", 0) > 0.5 and evenness[" "] > 0.9:
        return " "
    return max([best, *(_RUNS if best == "\t" else ())], key=lambda separator: evenness.get(separator, 0))


def guess_quote(lines: Sequence[str], separator: str) -> str:
    """The single quote if it closes every cell that it opens, and more cells than the double one does."""
    text, edge = "".join(lines), re.escape(separator[0]) + r"\r\n"
    singles, doubles = (len(re.findall(f"(?<![^{edge}]) ?{mark}", text)) for mark in "'\"")
    closed = len(re.findall(rf"(?<![^{edge}]) ?'(?:[^'\r\n]|'')*+'(?![^{edge}])", text))
    return "'" if closed == singles > doubles else '"'


def filled(row: Row) -> int:
    """How many cells hold anything."""
    return sum(bool(cell.strip()) for cell in row)


def extent(row: Row) -> int:
    """The length of a row without its trailing empty cells."""
    return max((place + 1 for place, cell in enumerate(row) if cell.strip()), default=0)


def count_titles(rows: Sequence[Row]) -> int:
    """How many rows stand above the table: those that are too short or too empty to be part of it."""
    length = usual_length(rows)
    body = [row for row in rows if len(row) == length]
    reach, typical = median_high(map(extent, body)), median_high(map(filled, body))

    def is_title(row: Row, below: Row) -> bool:
        if filled(row) > 1 and all(is_number(cell) for cell in row if cell.strip()):
            return False
        if lacks_corner(row, below):
            return False
        sparse = filled(row) <= typical / 2 and not is_number(row[0])
        return len(row) < reach or sparse or (row[0].startswith("#") and _all_names(below) and not _all_names(body[-1]))

    return next((place for place, pair in enumerate(pairwise(rows)) if not is_title(*pair)), len(rows) - 1)


def lacks_corner(row: Row, below: Row) -> bool:
    """Whether `row` is a header with no cell above the row names, as R writes it."""
    return 1 < filled(row) == len(row) == extent(below) - 1 and _all_names(row) and not _all_names(below)


def _all_names(row: Row) -> bool:
    return not any(map(is_number, row))


def guess_header(first: Row, body: Sequence[Row]) -> bool:
    """Whether `first` names the columns of `body`. Raises where the evidence points both ways."""
    if not body:
        return _all_names(first)
    above_numbers: list[tuple[str, list[str]]] = []
    new_category: list[bool] = []
    for top, *column in zip(first, *body, strict=False):
        cells = [cell.strip() for cell in column if cell.strip() not in MISSING_NUMBER]
        if top.strip() in MISSING_NUMBER or not cells:
            continue
        if sum(map(is_number, cells)) > 0.8 * len(cells):
            above_numbers.append((top.strip(), cells))
        elif len(set(cells)) <= len(cells) / 2:
            new_category.append(top.strip() not in cells)
    numeric = [(top, cells) for top, cells in above_numbers if is_number(top)]
    words = len(above_numbers) - len(numeric)
    if words and words >= len(numeric):
        return True
    if not above_numbers and (all(new_category) or not any(new_category)):
        return all(new_category)
    named = words > 0 or (bool(new_category) and all(new_category))
    counting = _counts_up([top for top, _ in numeric])
    unlike = sum(_stands_out(top, cells) for top, cells in numeric) > len(numeric) / 2
    if counting and (named or unlike):
        return True
    if numeric and not (named or counting or unlike):
        return False
    shown = ", ".join(cell.strip() for cell in first[:5])
    raise ValueError(f"cannot tell whether the first row ({shown}) names the columns; pass --header or --no-header")


def _counts_up(cells: Sequence[str]) -> bool:
    """Whether the cells run like 0, 1, 2 or 2019, 2020, 2021."""
    if len(cells) < 3 or not all(cell.isdecimal() for cell in cells):
        return False
    return all(int(after) == int(before) + 1 for before, after in pairwise(cells))


def _stands_out(top: str, cells: Sequence[str]) -> bool:
    """Whether a number is unlike those below it: whole above fractions, or far outside their range."""
    if len(cells) < 10:
        return False
    if top.isdecimal() and not any(cell.lstrip("-").isdecimal() for cell in cells):
        return True
    try:
        value, values = float(top), [float(cell) for cell in cells]
    except ValueError:
        return False
    low, high = min(values), max(values)
    return low < high and not low - 3 * (high - low) <= value <= high + 3 * (high - low)
