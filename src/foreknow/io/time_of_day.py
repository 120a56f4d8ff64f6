"""Convert times of day, which wrap at midnight, to elapsed seconds."""

from collections.abc import Callable, Sequence

import numpy as np

from foreknow.errors import DataError

HOUR = 3600.0
DAY = 24 * HOUR
_MAX_ADJACENT_STEPS = 5
"""Two times are adjacent if they are at most this many median sampling intervals apart."""
_HINT = "Add the date to each time."


def _get_median_step(seconds: np.ndarray) -> float:
    steps = np.diff(np.unique(seconds))
    return float(np.median(steps)) if len(steps) else 0.0


def _unwrap_unordered(seconds: np.ndarray, location: str) -> np.ndarray:
    """Start the day after the longest gap, for times whose row order carries no information."""
    distinct = np.unique(seconds)
    gaps = np.diff(distinct, prepend=distinct[-1] - DAY)
    if gaps.max() > DAY / 2:
        return seconds + DAY * (seconds < distinct[gaps.argmax()])
    if gaps.max() > 2 * gaps[0]:
        raise DataError(f"{location}: the times of day are not in order, and may or may not pass midnight. {_HINT}")
    return seconds


def _unwrap_sequence(seconds: np.ndarray, rows: np.ndarray, locate: Callable[[int], str]) -> np.ndarray:
    """Unwrap the times of one series. `rows` holds the row index of each time."""
    steps = np.diff(seconds)
    if not (steps < 0).any():
        adjacent = _MAX_ADJACENT_STEPS * _get_median_step(seconds)
        if steps.max(initial=0) > max(DAY / 2, adjacent) and DAY - np.ptp(seconds) <= adjacent:
            raise DataError(
                f"{locate(rows[steps.argmax() + 1])}: the times of day jump by {steps.max() / HOUR:.1f} hours, as "
                f"they would if a series that passes midnight had been sorted. {_HINT}"
            )
        return seconds
    for direction in (1, -1):
        if (direction * steps % DAY).max() <= DAY / 2:
            days = np.cumsum([0, *(direction * steps < 0)]) * direction
            return seconds + DAY * (days - days.min())
    hours = seconds // HOUR
    after_noon = (hours[:-1] == 12) & (hours[1:] == 1)
    if hours.min() >= 1 and hours.max() <= 12 and (after_noon == (steps < 0)).all():
        raise DataError(f"{locate(rows[after_noon.argmax() + 1])}: the hour goes from 12 to 1. Add AM and PM.")
    is_mostly_ascending = np.mean(steps < 0) < 0.1
    if is_mostly_ascending and (steps <= -DAY / 2).any():
        raise DataError(
            f"{locate(rows[(steps % DAY).argmax() + 1])}: the time of day goes back, or forward by over 12 hours, in "
            f"a series that passes midnight. {_HINT}"
        )
    return _unwrap_unordered(seconds, locate(rows[(steps < 0).argmax() + 1]))


def unwrap_midnight(seconds: np.ndarray, series_rows: Sequence[np.ndarray], locate: Callable[[int], str]) -> np.ndarray:
    """Add a day each time that a series passes midnight.

    Args:
        seconds: Seconds since midnight, one value per row.
        series_rows: The row indices of each series, in file order. All series start within one day.
        locate: Maps a row index to its source location.

    Raises:
        DataError: The row order and the gaps leave the day of some time undetermined.
    """
    unwrapped = np.empty_like(seconds)
    for rows in series_rows:
        unwrapped[rows] = _unwrap_sequence(seconds[rows], rows, locate)
    starts = np.array([unwrapped[rows].min() for rows in series_rows])
    # A series that starts just after midnight belongs to the same night as one that starts just before it.
    if np.diff(np.unique(starts)).max(initial=0) > DAY / 2:
        for rows, shift in zip(series_rows, _unwrap_unordered(starts, locate(0)) - starts):
            unwrapped[rows] += shift
    return unwrapped


def align_to_training(elapsed: np.ndarray, duration: float, location: str, is_forecast: bool) -> np.ndarray:
    """Shift unwrapped times by whole days, onto the days that the training data covered or that follow them.

    Args:
        elapsed: Seconds since the first training time, up to a multiple of one day.
        duration: The seconds between the first and the last training time.
        location: The source location of the first row, for error messages.
        is_forecast: Whether times may follow the training data, rather than lie within it.
    """
    start = elapsed.min() % DAY
    span = np.ptp(elapsed)
    if is_forecast:
        gap = (start - duration) % DAY
        is_training_data = start == 0 and span == duration and gap > _MAX_ADJACENT_STEPS * _get_median_step(elapsed)
        if not is_training_data:
            start = max(start, duration + gap - DAY * (gap > DAY / 2))
    elif start + DAY + span <= duration:
        raise DataError(f"{location}: the measurements cover this time of day more than once. Give elapsed times.")
    return elapsed - elapsed.min() + start
