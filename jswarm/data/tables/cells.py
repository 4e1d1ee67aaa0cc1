"""What the text of a cell means: a number in one of its spellings, a missing value, or plain text."""

import re
import unicodedata

import numpy as np
import pandas as pd

MISSING = frozenset({"", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>"})
# These are gaps only among numbers; elsewhere "-" or "None" can be a category.
MISSING_NUMBER = MISSING | {"-", "--", ".", "\u2013", "\u2014", "na", "None", "none", "#DIV/0!", "#VALUE!", "#NUM!"}
TRUTHS = {"TRUE": 1.0, "True": 1.0, "true": 1.0, "FALSE": 0.0, "False": 0.0, "false": 0.0}
DECIMAL_MARKS = (".", ",")

_SPACES = " \u00a0\u202f\u2009"
_UNITS = f"[$€£¥%{_SPACES}]*"


def number_pattern(decimal: str) -> str:
    """A regular expression for numbers with this decimal mark, with or without grouped thousands and a currency."""
    group = f"[{',' if decimal == '.' else '.'}'\u2019{_SPACES}]"
    whole = f"(?:[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[0-9]+)"
    digits = f"(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    sign = "[-+\u2212]"
    # Accounts write a negative number in brackets, or with its sign last.
    negative = rf"{_UNITS}(?:\({_UNITS}{digits}{_UNITS}\)|{digits}-){_UNITS}"
    return f"(?:(?:{sign}?{_UNITS}|{_UNITS}{sign}){digits}{_UNITS}|{negative})"


_ANY_NUMBER = re.compile("|".join(map(number_pattern, DECIMAL_MARKS)))
_MEASURE = re.compile(r"(.{0,30}[0-9])\s?([^0-9\s.,]{1,10})")


def is_number(cell: str) -> bool:
    """Whether `cell` is a number under either decimal mark."""
    return _ANY_NUMBER.fullmatch(cell.strip()) is not None


def spelled_with(cells: pd.Series, decimal: str) -> np.ndarray:
    """Which cells are numbers under this decimal mark."""
    return cells.str.fullmatch(number_pattern(decimal)).to_numpy(bool, na_value=False)


def proven_marks(with_point: np.ndarray, with_comma: np.ndarray) -> set[str]:
    """The decimal marks that some cell needs, from which cells are numbers under each."""
    needed = {".": with_point & ~with_comma, ",": with_comma & ~with_point}
    return {mark for mark, proofs in needed.items() if proofs.any()}


def look_like_fractions(cells: pd.Series, with_point: np.ndarray, two_ways: np.ndarray) -> bool:
    """Whether cells such as 2.092 are surely not thousands, as they may be beside 602, 541 and 87."""
    hundreds = with_point[~two_ways]
    return not cells.str.contains(",").any() and np.sum(np.abs(hundreds) > np.abs(with_point[two_ways]).max()) < 3


def codes_among_gaps(cells: pd.Series) -> set[str]:
    """`NA`, if most other cells are two capitals as well: beside EU and AS it is a place."""
    if not cells.isin(["NA"]).any():
        return set()
    others = cells.dropna().drop_duplicates()
    codes = others[~others.isin(MISSING)].str.fullmatch("[A-Z]{2}")
    return {"NA"} if 2 * codes.sum() > len(codes) else set()


def parse_numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """The cells as float64, with NaN for those that are not numbers. A percentage is a hundredth."""
    numbers = cells.where(spelled_with(cells, decimal))
    plain = numbers.str.replace("\u2212", "-").str.replace(f"[^-+0-9eE{decimal}]", "", regex=True)
    values = cast_numbers(plain.str.replace(",", ".").str.removesuffix("-"))
    values = np.where(numbers.str.contains(r"\(|[0-9.,]-").to_numpy(bool, na_value=False), -values, values)
    return np.where(numbers.str.contains("%").to_numpy(bool, na_value=False), values / 100, values)


def shared_unit(cells: pd.Series) -> str | None:
    """The unit, if the first hundred cells are all a number and the same short word, as in "3.5 kg"."""
    found = [_MEASURE.fullmatch(cell) for cell in cells.dropna().head(100)]
    units = {match[2] if match and is_number(match[1]) else None for match in found}
    return units.pop() if len(units) == 1 else None


def cast_numbers(cells: pd.Series) -> np.ndarray:
    """The cells as float64 if all are numbers as programs write them, and a ValueError otherwise. The fast path."""
    return cells.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)


def folded(text: str) -> str:
    """What spellings such as `Male`, `male` and `male.` share."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def to_text(value: object) -> str:
    """A typed value, from a workbook or a data frame, as it would stand in a CSV file."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return "" if value is None else str(value)
