"""Infer the date format of one column, and parse cells with it into seconds since 1970-01-01 UTC."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from foreknow.data.cells import MISSING_VALUE_SPELLINGS, to_text
from foreknow.errors import DataError, format_option
from foreknow.io.options import get_read_options

ISO_8601 = "ISO8601"
"""The format of typed datetimes, and of text that starts with a four-digit year, such as `20231231`."""
TIME_OF_DAY = "time"
"""The format of times without a date, which parse to seconds since midnight."""

_ORDERED_FORMATS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
_UNAMBIGUOUS_FORMATS = (
    *("%Y %m %d", "%m %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%d %B %y"),
    *("%Y %b %d", "%b %Y", "%B %Y", "%Y %b", TIME_OF_DAY),
)
_TIME_FORMATS = [
    f"{hour}:%M{second}{meridiem}{offset}"
    for offset in ("", "%z")
    for hour, meridiem in (("%H", ""), ("%I", "%p"))
    for second in (":%S", "", ":%S.%f")
]
_ZONE_OFFSETS = {"UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
_ZONE_OFFSETS |= {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONE_SUFFIX = re.compile(rf"(?<=[\dMm]) ?({'|'.join(_ZONE_OFFSETS)})$")
_ISO_PREFIX = re.compile(r"\d{4}([-/]\d|\.\d+\.\d)|(1[89]|2[01])\d{6}($|[ T]\d\d:?\d\d)")
_TIME_START = re.compile(r"(?:^|[\sT])(?=\d+:\d\d)")
_DATE_SEPARATORS = re.compile(
    r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)|[-/.,\s年月日]", re.IGNORECASE
)
_DURATION = re.compile(r"(\d+ days?,? )?\d+:[0-5]\d:[0-5]\d(\.\d+)?")
_DECIMAL_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")
_OFFSET_SUFFIX = re.compile(r"[:T][\d.,]+ ?([AP]M ?)?(Z|[-+]\d\d(:?\d\d)?)$", re.IGNORECASE)
_MAX_DATE_LENGTH = 64
_SAMPLE_SIZE = 20
STRPTIME_DEFAULT_DATE = pd.Timestamp("1900-01-01", tz="UTC").timestamp()


class AmbiguousDateError(DataError):
    """A column holds dates, but more than one order of day, month and year fits all of them."""


def _normalize_cells(cells: Iterable[object]) -> np.ndarray:
    """Return an object array of stripped text, with `""` for each missing value."""
    texts = (to_text(pd.Timedelta(cell) if isinstance(cell, np.timedelta64) else cell).strip() for cell in cells)
    return np.array(
        ["" if text.lower() in MISSING_VALUE_SPELLINGS or text == "NaT" else text for text in texts], dtype=object
    )


def _convert_to_seconds(texts: Sequence[str] | np.ndarray, pandas_format: str) -> np.ndarray:
    # pandas reads the words "now" and "today" under every format.
    candidates = [text if not text.isalpha() else "" for text in texts]
    timestamps = pd.to_datetime(candidates, format=pandas_format, errors="coerce", utc=True)
    return (timestamps.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def _parse_times_of_day(texts: Sequence[str]) -> np.ndarray:
    """Return seconds since midnight UTC; 0 for an empty text, and NaN for an invalid one."""
    compact_texts = np.array(["".join(text.split()).replace(",", ".") for text in texts], dtype=object)
    seconds = np.where(compact_texts == "", 0.0, np.nan)
    for time_format in _TIME_FORMATS:
        if (unparsed := np.isnan(seconds)).any():
            seconds[unparsed] = _convert_to_seconds(compact_texts[unparsed], time_format) - STRPTIME_DEFAULT_DATE
    return seconds


def _parse_texts(texts: Iterable[str], date_format: str) -> np.ndarray:
    """Parse normalized texts with `date_format` alone. A text that does not match is NaN."""
    texts = [
        _ZONE_SUFFIX.sub(lambda zone: f"{_ZONE_OFFSETS[zone[1]]:+03}:00", text) if len(text) <= _MAX_DATE_LENGTH else ""
        for text in texts
    ]
    if date_format == ISO_8601:
        texts = [f"{text[:8]}T{text[8:]}" if text.isdigit() and text[8:] else text for text in texts]
        return _convert_to_seconds([text if _ISO_PREFIX.match(text) else "" for text in texts], ISO_8601)
    parts = [[*_TIME_START.split(text, maxsplit=1), ""] for text in texts]
    if date_format == TIME_OF_DAY:
        seconds = np.array([0.0 if time and not date else np.nan for date, time, *_ in parts])
    else:
        dates = ["" if _DECIMAL_NUMBER.fullmatch(date) else _DATE_SEPARATORS.sub(" ", date) for date, *_ in parts]
        seconds = _convert_to_seconds([" ".join(date.split()) for date in dates], date_format)
    indices = np.flatnonzero(~np.isnan(seconds))
    seconds[indices] += _parse_times_of_day([parts[index][1] for index in indices])
    if date_format == TIME_OF_DAY:
        durations = [index for index in np.flatnonzero(np.isnan(seconds)) if _DURATION.fullmatch(texts[index])]
        seconds[durations] = pd.to_timedelta([texts[index] for index in durations], errors="coerce").total_seconds()
    return seconds


def parse_dates(cells: Iterable[object], date_format: str) -> np.ndarray:
    """Parse a column of text or typed datetimes.

    Args:
        cells: The cells of one column.
        date_format: A result of `infer_date_format`. ISO 8601 cells are accepted under every format with a date.

    Returns:
        Seconds since 1970-01-01 UTC as float64, with NaN for a missing or invalid cell. A time without a UTC offset
        is taken as UTC.
    """
    codes, texts = pd.factorize(_normalize_cells(cells))
    seconds = _parse_texts(texts, date_format)
    if date_format not in (ISO_8601, TIME_OF_DAY) and (unparsed := np.isnan(seconds)).any():
        seconds[unparsed] = _parse_texts(texts[unparsed], ISO_8601)
    return seconds[codes]


def has_utc_offset(cell: object) -> bool:
    """Return whether a date cell states its UTC offset or time zone."""
    text = to_text(cell).strip()
    return bool(_OFFSET_SUFFIX.search(text) or _ZONE_SUFFIX.search(text))


@lru_cache(maxsize=4096)
def _parse_cached(text: str, date_format: str) -> float:
    return float(parse_dates([text], date_format)[0])


def parse_date(cell: object, date_format: str) -> float:
    """Parse one cell as `parse_dates` does, which is much faster for many cells."""
    return _parse_cached(to_text(cell), date_format)


def infer_date_format(
    cells: Iterable[object], column: str, locate: Callable[[int], str] | None = None, *, required: bool = False
) -> str | None:
    """Return the format that fits every non-missing cell of a column, or None if there is none.

    Args:
        cells: The cells of one column. Numbers are dates only in the forms `YYYYMMDD` and `YYYYMMDDhhmm[ss]`.
        column: The column's name, for error messages.
        locate: Maps an index into `cells` to its source location, for error messages.
        required: Whether to raise a `DataError` that names the invalid cell, instead of returning None.

    Raises:
        AmbiguousDateError: Several orders of day, month and year fit, and the `date_order` option is not set.
    """
    all_texts = _normalize_cells(cells)
    texts = pd.unique(all_texts[all_texts != ""])

    def describe_cell(text: str) -> str:
        location = f"{locate(int((all_texts == text).argmax()))}: " if locate else ""
        return f"{location}{text[:_MAX_DATE_LENGTH]!r} in {column!r}"

    if not len(texts):
        if required:
            raise DataError(f"The column {column!r} is empty.")
        return None
    date_order = get_read_options().date_order
    ordered_formats = _ORDERED_FORMATS[date_order] if date_order else sum(_ORDERED_FORMATS.values(), ())
    readings: dict[str, np.ndarray] = {}
    first_invalid_index = 0
    for date_format in (ISO_8601, *_UNAMBIGUOUS_FORMATS, *ordered_formats):
        seconds = _parse_texts(texts[:_SAMPLE_SIZE], date_format)
        if len(texts) > _SAMPLE_SIZE and not np.isnan(seconds).any():
            seconds = _parse_texts(texts, date_format)
        if np.isnan(seconds).any():
            first_invalid_index = max(first_invalid_index, int(np.isnan(seconds).argmax()))
        elif date_format not in ordered_formats:
            return date_format
        # A leading two-digit year is rare, so it competes only if it puts the dates closer together.
        elif date_format not in _ORDERED_FORMATS["ymd"] or all(np.ptp(seconds) < np.ptp(x) for x in readings.values()):
            readings[date_format] = seconds
    if not readings:
        if required:
            raise DataError(f"{describe_cell(texts[first_invalid_index])} is not a number or a date.")
        return None
    date_format, seconds = next(iter(readings.items()))
    if (differs := (np.array(list(readings.values())) != seconds).any(axis=0)).any():
        orders = [order for order, formats in _ORDERED_FORMATS.items() if readings.keys() & formats]
        alternatives = "the year first or last" if "ymd" in orders else "the day or the month first"
        raise AmbiguousDateError(
            f"{describe_cell(texts[differs.argmax()])} could have {alternatives}. "
            f"Set {format_option('date_order')} to {' or '.join(orders)}."
        )
    return date_format
