"""Recognize a column of dates or times, however it is stored, and read it as seconds since 1970-01-01 UTC."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from foreknow.data.cells import to_text
from foreknow.errors import DataError
from foreknow.io.columns import ColumnTable
from foreknow.io.dates import ISO_8601, TIME_OF_DAY, AmbiguousDateError, has_utc_offset, infer_date_format, parse_dates
from foreknow.io.time_of_day import DAY, HOUR

SERIAL_DATE = "serial"
"""The format of spreadsheet serial dates: days since `SERIAL_EPOCH`."""
YEAR_MONTH = "YYYYMM"
SERIAL_EPOCH = datetime(1899, 12, 30, tzinfo=UTC).timestamp()
_SERIAL_RANGE = (18_264, 73_051)
"""From 1950 to 2100."""
_YEAR_MONTH_RANGE = (180_001, 219_912)
_UNDELIMITED_DATE_RANGE = (1e5, 1e8)
_MIN_VALID_FRACTION = 0.9
_SAMPLE_SIZE = 200
_DATE_COLUMN = re.compile(r"(?<![a-z])(date|datetime|timestamp)s?(?![a-z])", re.IGNORECASE)
_DAYLIGHT_SAVING_ZONES = ("Europe/London", "Europe/Berlin", "Europe/Athens", "America/New_York", "Australia/Sydney")
"""Between them, these change their clocks at the same local times as most zones with daylight saving."""


def is_in_serial_range(values: np.ndarray) -> bool:
    """Return whether all `values` could be spreadsheet serial dates."""
    return bool(_SERIAL_RANGE[0] <= values.min() and values.max() <= _SERIAL_RANGE[1])


def _infer_numeric_format(table: ColumnTable, column: str, training_format: str | None) -> str | None:
    values = table.parse_numbers(column, blanks=False)
    is_named_date = bool(_DATE_COLUMN.search(column))
    if is_in_serial_range(values) and (is_named_date or training_format == SERIAL_DATE):
        return SERIAL_DATE
    if (values % 1).any() or values.min() < _UNDELIMITED_DATE_RANGE[0]:
        return None
    distinct = np.unique(values)
    sample = distinct[:: len(distinct) // _SAMPLE_SIZE + 1]
    if np.isfinite(parse_dates(sample.tolist(), ISO_8601)).mean() > _MIN_VALID_FRACTION:
        return ISO_8601
    is_year_month = _YEAR_MONTH_RANGE[0] <= distinct[0] and distinct[-1] <= _YEAR_MONTH_RANGE[1]
    if is_year_month and np.isin(distinct % 100, range(1, 13)).all():
        return YEAR_MONTH
    if is_named_date and values.max() < _UNDELIMITED_DATE_RANGE[1]:
        row = int(np.isnan(parse_dates(values.tolist(), ISO_8601)).argmax())
        raise DataError(
            f"{table.get_source_location(row)}: {values[row]:.0f} in {column!r} is not a date of the form "
            "YYYYMMDD. Write the dates as 2024-01-31, or rename the column to 't' if it holds elapsed time."
        )
    return None


def infer_time_format(table: ColumnTable, column: str, training_format: str | None = None) -> str | None:
    """Return the format of the dates or times in `column`, or None if it holds plain numbers.

    `training_format` is the format of a model's training data. It resolves an ambiguous order of day and month.
    """
    if table.is_numeric(column):
        return _infer_numeric_format(table, column, training_format)
    cells = table.cells[column]
    try:
        return infer_date_format(cells, column, table.get_source_location, required=True)
    except AmbiguousDateError:
        if training_format and "%" in training_format and not np.isnan(parse_dates(cells, training_format)).any():
            return training_format
        raise


def parse_time_column(table: ColumnTable, column: str, time_format: str) -> np.ndarray:
    """Return the seconds of each row. A blank or invalid cell is an error."""
    cells = table.cells[column]
    if time_format == SERIAL_DATE:
        return SERIAL_EPOCH + np.round(DAY * table.parse_numbers(column, blanks=False), 3)
    if time_format == YEAR_MONTH:
        seconds = parse_dates((100 * table.parse_numbers(column, blanks=False) + 1).tolist(), ISO_8601)
    else:
        seconds = parse_dates(table.parse_numbers(column).tolist() if table.is_numeric(column) else cells, time_format)
    if np.isnan(seconds).any():
        row = int(np.isnan(seconds).argmax())
        text = to_text(cells[row]).strip()[:40]
        problem = f"{text!r} in {column!r} is not a number or a date" if text else f"{column!r} is blank"
        raise DataError(f"{table.get_source_location(row)}: {problem}.")
    return seconds


def find_companion_column(table: ColumnTable, column: str, time_format: str) -> str | None:
    """Return the `Date` column that goes with a column of times of day, or the `Time` column that goes with dates."""
    for name in table.cells:
        if name == column:
            continue
        if time_format == TIME_OF_DAY and _DATE_COLUMN.search(name):
            return name
        is_named_time = name.lower().partition("(")[0].strip() == "time" and not table.is_numeric(name)
        if time_format != TIME_OF_DAY and is_named_time and infer_date_format(table.cells[name], name) == TIME_OF_DAY:
            return name
    return None


def _is_clock_change(before: float, after: float, shift: float) -> bool:
    """Return whether some zone moves its clocks by `shift` seconds between two consecutive local times."""
    with suppress(ZoneInfoNotFoundError):
        for zone in map(ZoneInfo, _DAYLIGHT_SAVING_ZONES):
            earlier = datetime.fromtimestamp(before, UTC).replace(tzinfo=zone)
            later = datetime.fromtimestamp(after, UTC).replace(tzinfo=zone, fold=1)
            if round(after - before - (later.timestamp() - earlier.timestamp())) == shift:
                return True
    return False


def check_utc_offsets(table: ColumnTable, column: str, seconds: np.ndarray) -> None:
    """Refuse local times whose elapsed time is unknown: offsets on some rows only, or a daylight saving jump."""
    cells = table.cells[column]
    has_offset = np.fromiter(map(has_utc_offset, cells), bool, len(cells))
    hint = "Write each time with its UTC offset, as in 2024-03-31T03:00+02:00, or with Z if it is UTC."
    if has_offset.any():
        if not has_offset.all():
            row = int(has_offset.argmin())
            raise DataError(
                f"{table.get_source_location(row)}: {to_text(cells[row])!r} has no UTC offset, but other rows do. "
                f"{hint}"
            )
        return
    steps = np.diff(seconds)
    if not (steps > 0).any() or (step := np.median(steps[steps > 0])) > HOUR:
        return
    for shift in (HOUR, -HOUR):
        rows = np.flatnonzero(steps == step + shift) + 1
        # Clocks change once a year in each direction. More jumps than that are gaps or repeats in the data.
        if len(np.unique(seconds[rows])) > np.ptp(seconds) // (365 * DAY) + 1:
            continue
        for row in rows[np.unique(seconds[rows], return_index=True)[1]].tolist():
            if _is_clock_change(seconds[row - 1], seconds[row], shift):
                raise DataError(
                    f"{table.get_source_location(row)}: {column!r} goes from {to_text(cells[row - 1])!r} to "
                    f"{to_text(cells[row])!r}, which looks like a daylight saving change. {hint}"
                )
