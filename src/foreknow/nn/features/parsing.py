"""Parse the cells of one column as numbers, dates, vectors or terms."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import regex

from foreknow.data.cells import MISSING_VALUE_SPELLINGS, is_list, normalize_text, to_number, to_text
from foreknow.data.examples import Example
from foreknow.errors import RowError, format_option
from foreknow.io.numbers import NumberFormat, parse_number

_SECONDS_PER_DAY = 86_400
_EPOCH_WEEKDAY = 3
_MAX_AFFIX_LENGTH = 4
_PLAIN_TYPES = {str, int, float, bool, type(None), np.float64, np.float32, np.int64}
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{So}]|[\p{L}\p{M}]+|\d+|\p{P}")
_WEIGHTED_WORD = re.compile(r"(\w+)(?::(\d*\.?\d+(?:e[-+]?\d+)?)\b)?")
EMBEDDED_NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,]\d+)*")


def join_cell(cell: object) -> str:
    """Return the text of a cell, with `|` between the items of a list."""
    return "|".join(map(to_text, cell)) if is_list(cell) else to_text(cell)  # type: ignore[call-overload]


def parse_cell_number(cell: object) -> float | None:
    """Return NaN for a missing value, and None for a cell that is not a number."""
    number = to_number(to_text(cell))
    return parse_number(cell, NumberFormat()) if number is None else number


def parse_vector(cell: object) -> np.ndarray | None:
    """Return a list of numbers, typed or written in JSON, as a 1-D array. Any other cell gives None."""
    with suppress(ValueError, TypeError, OverflowError, RecursionError):
        items = json.loads(cell) if isinstance(cell, str) and cell.startswith("[") else cell
        if is_list(items) and (vector := np.array(items, dtype=float)).ndim == 1:
            return vector
    return None


def _split_words(cell: object) -> dict[str, float]:
    """Return the words, list items, prefixes and suffixes of a cell. The affixes carry the structure of a code."""
    text = normalize_text(join_cell(cell))
    items = [f"={item.strip()}" for item in text.split("|")] if "|" in text or is_list(cell) else []
    lengths = range(1, _MAX_AFFIX_LENGTH + 1) if text else ()
    affixes = [affix for length in lengths for affix in (f"^{text[:length]}", f"{text[-length:]}$")]
    return dict.fromkeys([*_WORD.findall(text), *items, *affixes], 1.0)


def _split_weighted_words(cell: object) -> dict[str, float]:
    """Return the words of a cell, each with the weight that follows it after a colon (`12:0.5`), or 1."""
    return {word: float(weight or 1) for word, weight in _WEIGHTED_WORD.findall(join_cell(cell).lower())}


TOKENIZERS: dict[str, Callable[[object], dict[str, float]]] = {
    "value": lambda cell: {normalize_text(to_text(cell)): 1.0},
    "number": lambda cell: {to_text(parse_cell_number(cell)): 1.0},
    "words": _split_words,
    "weighted_words": _split_weighted_words,
}
"""Functions from a cell to its terms and their weights. The keys are stored in models."""


def extract_date_part(seconds: np.ndarray, part: str) -> np.ndarray:
    """Return one component of some times, given in seconds since 1970, as `(rows, width)`. NaN stays NaN."""
    days, time_of_day = np.divmod(np.nan_to_num(seconds), _SECONDS_PER_DAY)
    dates = days.astype(np.int64).astype("datetime64[D]")
    match part:
        case "weekday":
            values = np.eye(7)[(dates.astype(np.int64) + _EPOCH_WEEKDAY) % 7]
        case "month":
            values = np.eye(12)[dates.astype("datetime64[M]").astype(np.int64) % 12]
        case "hour":
            values = np.eye(24)[(time_of_day // 3600).astype(np.int64)]
        case "day_of_month":
            values = (dates - dates.astype("datetime64[M]")).astype(float)[:, None]
        case "day_of_year":
            values = (dates - dates.astype("datetime64[Y]")).astype(float)[:, None]
        case "time_of_day":
            values = time_of_day[:, None]
        case _:
            values = seconds[:, None]
    return np.where(np.isnan(seconds)[:, None], np.nan, values)


class FeatureColumn:
    """The cells of one column, parsed at most once for all the features that read it. An absent cell is blank."""

    def __init__(self, name: str, examples: Sequence[Example]) -> None:
        self.name = name
        self.examples = examples
        self.cells = [example.values.get(name) for example in examples]
        self._seconds: np.ndarray | None = None

    def _create_row_error(self, row_index: int, expected: str) -> RowError:
        return RowError(
            f"{self.examples[row_index].source_location}: {self.name!r} is a column of {expected}, but holds "
            f"{self.cells[row_index]!r:.80}. Correct the cell or leave it blank, or train with "
            f"{format_option('ignore', self.name)}."
        )

    @cached_property
    def is_filled(self) -> np.ndarray:
        """A Boolean mask of the cells that are not a spelling of a missing value."""
        return np.array(
            [to_text(cell).strip().lower() not in MISSING_VALUE_SPELLINGS for cell in self.cells], dtype=bool
        )

    @cached_property
    def number_candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """The value of each cell or NaN, and a Boolean mask of the cells that are not numbers."""
        if set(map(type, self.cells)) <= _PLAIN_TYPES:
            with suppress(ValueError, OverflowError):
                return np.array(self.cells, dtype=float), np.zeros(len(self.cells), dtype=bool)
        numbers = list(map(parse_cell_number, self.cells))
        return np.array(numbers, dtype=float), np.array([number is None for number in numbers], dtype=bool)

    def parse_numbers(self) -> np.ndarray:
        """Return the values, with NaN for blanks. Raise `RowError` for a cell that is not a number."""
        numbers, is_invalid = self.number_candidates
        if is_invalid.any():
            raise self._create_row_error(int(is_invalid.argmax()), "numbers")
        return numbers

    def parse_embedded_numbers(self) -> np.ndarray:
        """Return the first number inside each cell, such as 12 for `12 kg`, or NaN."""
        matches = (EMBEDDED_NUMBER.search(to_text(cell)) for cell in self.cells)
        return np.array([match and parse_cell_number(match[0]) for match in matches], dtype=float)

    def parse_dates(self, date_format: str) -> np.ndarray:
        """Return seconds since 1970, with NaN for blanks. Raise `RowError` for a cell in another format."""
        from foreknow.io.dates import parse_dates

        if self._seconds is None:
            seconds = parse_dates(self.cells, date_format)
            if (is_invalid := np.isnan(seconds) & self.is_filled).any():
                raise self._create_row_error(int(is_invalid.argmax()), f"dates in the format {date_format!r}")
            self._seconds = seconds
        return self._seconds

    def parse_vectors(self, length: int) -> np.ndarray:
        """Return `(rows, length)`, with NaN for blanks. Raise `RowError` for any other cell of another length."""
        vectors = np.full((len(self.cells), length), np.nan)
        for row_index, cell in enumerate(self.cells):
            vector = parse_vector(cell)
            if vector is not None and len(vector) == length:
                vectors[row_index] = vector
            elif to_text(cell).strip().lower() not in MISSING_VALUE_SPELLINGS:
                raise self._create_row_error(row_index, f"lists of {length} numbers")
        return vectors


def read_columns(names: Sequence[str], examples: Sequence[Example]) -> dict[str, FeatureColumn]:
    """Return one `Column` for each distinct name."""
    return {name: FeatureColumn(name, examples) for name in dict.fromkeys(names)}
