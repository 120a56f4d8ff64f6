"""Convert a table's time column to elapsed time, in the same way for training and for prediction."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from foreknow.data.cells import to_text
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option, format_suggestion
from foreknow.io.columns import CHUNK_SIZE, ColumnTable, read_chunks, read_table
from foreknow.io.dates import ISO_8601, STRPTIME_DEFAULT_DATE, TIME_OF_DAY
from foreknow.io.examples import is_path
from foreknow.io.time_of_day import DAY, HOUR, align_to_training, unwrap_midnight
from foreknow.io.timestamps import (
    SERIAL_EPOCH,
    check_utc_offsets,
    find_companion_column,
    infer_time_format,
    is_in_serial_range,
    parse_time_column,
)

SECONDS_PER_UNIT = {"seconds": 1.0, "minutes": 60.0, "hours": HOUR, "days": DAY, "years": 365.25 * DAY}
_MIN_STEP_IN_YEARS = 360 * DAY
_MIN_STEP_IN_DAYS = 600.0
_MAX_STEP_VARIATION = 0.05
_TIME_SUFFIX = re.compile(r"(^|[\sT])\d+:.*")
PartReader = Callable[[], Iterator[ColumnTable]]
"""Each call returns a new iterator over the consecutive parts of one table."""


class TimeEncoding(NamedTuple):
    """The mapping from dates to numbers that a model was trained with. It is stored as a JSON array."""

    origin: float
    """The instant of time 0, in seconds since 1970-01-01 UTC. Times of day count as times on 1900-01-01."""
    unit: str
    date_format: str | None = None
    """The format of the training data. If None, numbers are never read as dates and times of day do not wrap."""
    duration: float = 0.0
    """The seconds between the first and the last training time."""


class _ElapsedTimes(np.ndarray):
    """Marks a column that is converted already, so that its values are not taken for numeric dates."""


def find_time_column(table: ColumnTable, name: str) -> str:
    """Return `name` if the table has it, else its conventional time column. `Date` and `Time` count as one."""
    if (column := table.resolve_time_column(name)) in table.cells:
        return column
    columns = {column.lower(): column for column in table.cells}
    if "date" in columns and "time" in columns and not table.is_numeric(columns["time"]):
        return columns["time"]
    return name


def require_time_column(table: ColumnTable, name: str | None, reader: str) -> str:
    """Return the column `name`, or by default the conventional time column, for a task that has no declared axes.

    `T` is usually a temperature, so it is the default only if its values are evenly spaced, as sampling times are.
    """
    column = name or find_time_column(table, "t")
    hint = f" Name the time column with {format_option('time')}."
    table.require_columns([column], reader, hint)
    if not name and column.partition("(")[0].partition("[")[0].strip() == "T" and table.is_numeric(column):
        steps = np.diff(np.unique(table.parse_numbers(column, blanks=False)))
        if len(steps) and np.ptp(steps) > _MAX_STEP_VARIATION * np.median(steps):
            raise DataError(f"{column!r} in {table.name} may not be time.{hint}")
    return column


def _group_rows(table: ColumnTable, key_columns: Sequence[str]) -> list[np.ndarray]:
    """Return the row indices of each series. Key columns that would leave mostly single rows are ignored."""
    codes = np.zeros(len(table), dtype=int)
    for column in filter(table.cells.__contains__, key_columns):
        column_codes = pd.factorize(np.array(list(map(to_text, table.cells[column])), dtype=object))[0]
        combined = pd.factorize(codes * len(table) + column_codes)[0]
        codes = combined if combined.max() < len(table) / 2 else codes
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def _read_seconds(
    table: ColumnTable, column: str, time_format: str, key_columns: Sequence[str], training_format: str | None = None
) -> tuple[np.ndarray, str]:
    """Return seconds since 1970 and the format of the dates, joining separate date and time columns."""
    seconds = parse_time_column(table, column, time_format)
    companion = find_companion_column(table, column, time_format) if training_format != TIME_OF_DAY else None
    if companion and (companion_format := infer_time_format(table, companion, training_format)):
        companion_seconds = parse_time_column(table, companion, companion_format)
        date_format, dates = (
            (companion_format, companion_seconds) if time_format == TIME_OF_DAY else (time_format, seconds)
        )
        if date_format != TIME_OF_DAY and not (dates % DAY).any():
            return seconds + companion_seconds, date_format
    if time_format != TIME_OF_DAY:
        return seconds, time_format
    if np.ptp(seconds) < DAY:
        seconds = unwrap_midnight(seconds, _group_rows(table, key_columns), table.get_source_location)
    return seconds + STRPTIME_DEFAULT_DATE, TIME_OF_DAY


def _convert_to_elapsed(seconds: np.ndarray, clock: TimeEncoding) -> np.ndarray:
    """Return the time since `clock.origin` in `clock.unit`. Anniversaries are whole years, despite leap days."""
    if clock.unit == "years":
        instants = np.array([clock.origin, *seconds]).astype("datetime64[s]").tolist()
        if len({(instant.month, instant.day, instant.hour, instant.minute) for instant in instants}) == 1:
            return np.array([instant.year - instants[0].year for instant in instants[1:]], dtype=float)
    return (seconds - clock.origin) / SECONDS_PER_UNIT[clock.unit]


def read_training_times(
    table: ColumnTable, column: str, unit: str | None = None, key_columns: Sequence[str] = ()
) -> tuple[np.ndarray, TimeEncoding | None]:
    """Read a time column, and choose the origin and unit for its dates.

    Args:
        table: The training data.
        column: The time column. Plain numbers are returned unchanged, and dates count from the earliest.
        unit: A key of `SECONDS_PER_UNIT`. By default it is years, days or seconds, by the median sampling interval.
        key_columns: The columns that identify a series, within which times of day are unwrapped at midnight.

    Returns:
        The time of each row, and the clock for `read_times`, which is None for plain numbers.
    """
    if unit not in (None, *SECONDS_PER_UNIT):
        units = ", ".join(SECONDS_PER_UNIT)
        raise DataError(
            f"time_unit must be one of {units}, got {unit!r}.{format_suggestion(str(unit), SECONDS_PER_UNIT)}"
        )
    if (time_format := infer_time_format(table, column)) is None:
        return table.parse_numbers(column, blanks=False), None
    seconds, date_format = _read_seconds(table, column, time_format, key_columns)
    if date_format != TIME_OF_DAY:
        check_utc_offsets(table, column, seconds)
    step = np.median(np.diff(np.unique(seconds))).round() if np.ptp(seconds) else 0
    default_unit = "years" if step > _MIN_STEP_IN_YEARS else "days" if step >= _MIN_STEP_IN_DAYS else "seconds"
    clock = TimeEncoding(float(seconds.min()), unit or default_unit, date_format, float(np.ptp(seconds)))
    return _convert_to_elapsed(seconds, clock), clock


def infer_serial_clock(times: np.ndarray) -> TimeEncoding | None:
    """Return a clock that maps dates to serial dates, if the plain numbers `times` could be serial dates."""
    return TimeEncoding(SERIAL_EPOCH, "days") if is_in_serial_range(times) else None


def read_times(
    table: ColumnTable,
    column: str,
    clock: TimeEncoding | None,
    key_columns: Sequence[str] = (),
    is_forecast: bool = False,
) -> np.ndarray:
    """Read a time column on the time axis of a trained model.

    Args:
        table: The rows to predict or to score.
        column: The time column. Plain numbers are taken as elapsed times.
        clock: The result of `read_training_times`. If None, dates count from the earliest in `table`.
        key_columns: As in `read_training_times`.
        is_forecast: Whether the rows may follow the training data. Dates then require a `clock`.
    """
    if isinstance(table.cells[column], _ElapsedTimes):
        return np.asarray(table.cells[column])
    training_format = clock.date_format if clock else None
    is_plain = not training_format and table.is_numeric(column)
    if is_plain or (time_format := infer_time_format(table, column, training_format)) is None:
        return table.parse_numbers(column, blanks=False)
    first_cell = f"{table.get_source_location(0)}: {to_text(table.cells[column][0])!r} in {column!r}"
    if clock is None:
        if is_forecast:
            raise DataError(f"{first_cell} is a date, but the model was trained on numeric times. Give numbers.")
        return read_training_times(table, column, None, key_columns)[0]
    if training_format is None:
        seconds = parse_time_column(table, column, time_format)
        return _convert_to_elapsed(seconds + STRPTIME_DEFAULT_DATE * (time_format == TIME_OF_DAY), clock)
    seconds, date_format = _read_seconds(table, column, time_format, key_columns, training_format)
    if (date_format == TIME_OF_DAY) != (training_format == TIME_OF_DAY):
        expected = "times of day without dates" if training_format == TIME_OF_DAY else "dates"
        raise DataError(f"{first_cell} does not match the training data, which had {expected}.")
    if date_format == TIME_OF_DAY and parse_time_column(table, column, TIME_OF_DAY).max() < DAY:
        seconds = clock.origin + align_to_training(seconds - clock.origin, clock.duration, first_cell, is_forecast)
    return _convert_to_elapsed(seconds, clock)


def _infer_streaming_format(read_table_parts: PartReader, column: str, clock: TimeEncoding) -> str | None:
    """Return the date format of a whole file, or None if the file cannot be converted part by part."""
    first_part = next(read_table_parts())
    if clock.date_format == TIME_OF_DAY or find_companion_column(first_part, column, ISO_8601):
        return None
    if first_part.is_numeric(column):
        return infer_time_format(first_part, column, clock.date_format)
    # One cell for each distinct date determines the format, in memory that does not grow with the number of rows.
    samples: dict[str, tuple[str, str]] = {}
    for part in read_table_parts():
        for row, text in enumerate(map(to_text, part.cells[column])):
            if (date := _TIME_SUFFIX.sub("", text)) not in samples:
                samples[date] = (text, part.get_source_location(row))
    texts, locations = zip(*samples.values())
    sample_table = ColumnTable(first_part.name, {column: list(texts)}, locations.__getitem__)
    time_format = infer_time_format(sample_table, column, clock.date_format)
    return None if time_format == TIME_OF_DAY else time_format


def _convert_part(part: ColumnTable, column: str, time_format: str, clock: TimeEncoding) -> ColumnTable:
    elapsed = _convert_to_elapsed(parse_time_column(part, column, time_format), clock)
    return replace(part, cells=part.cells | {column: elapsed.view(_ElapsedTimes)})


def open_timed_chunks(
    data: Data,
    expected_columns: Collection[str],
    time: str | None,
    clock: TimeEncoding | None,
    whole_times: bool = False,
) -> PartReader:
    """Return a reader of a table in parts, in which dates have the meaning that they have in the whole table.

    The table is a single part if it is in memory already, or if a row's time depends on other rows.

    Args:
        data: A path or a table in memory.
        wanted: The column names to match in any letter case.
        time: The name of the time column, if there is one.
        clock: The model's clock.
        whole_times: Whether consecutive rows with the same time must stay in one part.
    """
    if is_path(data):
        read_table_parts = partial(read_chunks, data, expected_columns, time if whole_times else None)
        first_part = next(read_table_parts())
        if not time or (column := find_time_column(first_part, time)) not in first_part.cells:
            return read_table_parts
        training_format = clock.date_format if clock else None
        if first_part.is_numeric(column) and not (
            training_format and infer_time_format(first_part, column, training_format)
        ):
            return read_table_parts
        time_format = (
            clock and len(first_part) >= CHUNK_SIZE and _infer_streaming_format(read_table_parts, column, clock)
        )
        if clock and time_format:
            return lambda: (_convert_part(part, column, time_format, clock) for part in read_table_parts())
    table = read_table(data, expected_columns)
    return lambda: iter([table])
