"""Conversions of a table cell to text, a number or a list of values."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any, Self

from foreknow.errors import DataError

MISSING_VALUE_SPELLINGS = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "none", "-"})
"""Spellings of a missing number. As text or as a label, only the empty cell is missing."""
_CURRENCY_AMOUNT = re.compile(r"([-(]?[$€£¥]? ?-?)([0-9]+(?:\.[0-9]+)?)( ?[$€£¥]?[-)]?)")
"""A number with a currency symbol, or a negative number in parentheses or with a trailing minus sign."""
_FORMULA = re.compile(r'[\s\0\ufeff"]*[-+=@－＋＝＠]\s*\S')
_BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class NumericText(str):
    """A cell as written, such as `1.250,00 €`, with the numeric value that its column's format gives it.

    If the column does not determine the value, `error` says why. It is raised only when the cell is used as a number,
    so an ambiguous column that nothing reads does not stop a job.
    """

    value: float = math.nan
    error: str = ""

    @classmethod
    def from_value(cls, text: str, value: float) -> Self:
        cell = cls(text)
        cell.value = value
        return cell

    @classmethod
    def from_error(cls, text: str, error: str) -> Self:
        cell = cls(text)
        cell.error = error
        return cell

    def __float__(self) -> float:
        if self.error:
            raise DataError(self.error)
        return self.value

    def __str__(self) -> str:
        return self

    def strip(self, chars: str | None = None, /) -> str:
        stripped = super().strip(chars)
        return self if stripped == self else stripped


def to_text(cell: object) -> str:
    """Return the cell as a string. None and NaN give "", and an integral float has no decimal point."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(int(cell) if cell.is_integer() else cell)
    if isinstance(cell, bool):
        return str(cell).lower()
    return "" if cell is None or type(cell).__name__ in ("NAType", "NaTType") else str(cell)


def escape_spreadsheet_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet program would evaluate as a formula."""
    return f"'{text}" if _FORMULA.match(text) and to_number(str.__str__(text)) is None else text


def to_number(text: str) -> float | None:
    """Parse a number. Return NaN for a missing value, and None for text that is not a number.

    Example:
        >>> [to_number(text) for text in ["2.5", "($30)", "yes", "n/a", "abc"]]
        [2.5, -30.0, 1.0, nan, None]
    """
    if isinstance(text, NumericText):
        return float(text)
    try:
        return float(text) if "_" not in text else None
    except ValueError:
        word = unicodedata.normalize("NFKC", text).strip().lower()
    if match := _CURRENCY_AMOUNT.fullmatch(word.replace("−", "-")):
        return -float(match[2]) if "-" in match[1] + match[3] or "(" in match[1] else float(match[2])
    return math.nan if word in MISSING_VALUE_SPELLINGS else _BOOLEAN_VALUES.get(word)


def is_number(text: str) -> bool:
    """Return whether `text` is a number written in digits. This does not raise for an ambiguous `NumericText`."""
    return isinstance(text, NumericText) or (to_number(text) is not None and any(map(str.isdigit, text)))


def normalize_text(text: str) -> str:
    """Normalize Unicode, letter case and whitespace, so that spellings of one category compare equal."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def get_spelling_key(label: str) -> str:
    """Return a key that is equal for spellings of one label. Single letters and numbers are not normalized."""
    return normalize_text(label).removesuffix(".") if sum(map(str.isalpha, label)) > 1 else label


def is_list(cell: object) -> bool:
    """Return whether `cell` is a collection of values, such as a list or an array, and not a string or a dict."""
    return isinstance(cell, Collection) and not isinstance(cell, str | bytes | dict)


def to_name_list(names: str | Iterable[str] | None) -> list[str]:
    """Normalize an option that takes one name, several names or None."""
    return [names] if isinstance(names, str) else list(names or ())


def split_values(cell: Any) -> list[str]:
    """Return the distinct nonblank values of a list, or of text in which `|` separates them."""
    parts = map(to_text, cell) if is_list(cell) else to_text(cell).split("|")
    return list(dict.fromkeys(filter(None, map(str.strip, parts))))
