"""Measurements in time: one series for each trajectory, with a channel for each sensor."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option, format_truncated
from foreknow.evaluation.splits import TEST_FRACTION
from foreknow.io.clock import (
    TimeEncoding,
    find_time_column,
    infer_serial_clock,
    read_times,
    read_training_times,
    require_time_column,
)
from foreknow.io.columns import ColumnTable, read_table
from foreknow.io.grids import check_no_duplicates, find_trajectory_column, list_numeric_columns, split_rows
from foreknow.physics.language.problem import read_problem
from foreknow.physics.language.source import ProblemSource
from foreknow.physics.language.symbols import Jet
from foreknow.tasks.forecasting.config import ForecastingConfig

_MIN_TIME_COUNT = 12
_MAX_CHANNELS = 256
_MAX_FILLED_STEPS = 200_000
_WARM_UP_ROWS = 40
_POSITION_TOLERANCE = 1e-9
log = logging.getLogger("foreknow")


class TimeSeries(NamedTuple):
    """The measurements of one trajectory, in order of time."""

    times: np.ndarray
    values: np.ndarray
    """Shape `(times, channels)`, with NaN for missing measurements."""
    first_scored_row: int = 0
    """Earlier rows only initialize the filter."""

    def slice_rows(self, start: int, stop: int | None = None) -> "TimeSeries":
        """Return the rows `start:stop`, all of which are scored."""
        return TimeSeries(self.times[start:stop], self.values[start:stop])

    def fill_gaps(self, time_step: float) -> tuple["TimeSeries", np.ndarray]:
        """Insert empty rows into each gap of at least 1.5 steps. Also return the new index of each original row."""
        step_counts = np.maximum(np.diff(self.times) / time_step + 0.5, 1)
        if step_counts.sum() > _MAX_FILLED_STEPS + len(step_counts):
            raise DataError(
                f"The times span over {_MAX_FILLED_STEPS:,} steps of {time_step:g} with no row. "
                "Are they in other units?"
            )
        rows = np.cumsum([0, *step_counts.astype(int)])
        values = np.full((rows[-1] + 1, self.values.shape[1]), np.nan)
        values[rows] = self.values
        times = np.interp(np.arange(len(values)), rows, self.times)
        return TimeSeries(times, values, int(rows[self.first_scored_row])), rows


class TrajectoryRows(NamedTuple):
    """A trajectory and its origin in a table."""

    series: TimeSeries
    table_rows: np.ndarray
    time_indices: np.ndarray
    """For each of `table_rows`, its row in `series`."""


def compute_median_step(trajectories: Sequence[TimeSeries]) -> float:
    """Return the median difference between consecutive times."""
    return float(np.median(np.concatenate([np.diff(series.times) for series in trajectories])))


def split_chronologically(trajectories: Sequence[TimeSeries]) -> tuple[list[TimeSeries], list[TimeSeries]]:
    """Hold out the last `TEST_FRACTION` of the trajectories, or if they are too few, of each trajectory.

    The random split of the other tasks would let a model interpolate between training rows instead of forecasting.
    """
    if TEST_FRACTION * len(trajectories) >= 1:
        training_count = len(trajectories) - round(TEST_FRACTION * len(trajectories))
        return list(trajectories[:training_count]), list(trajectories[training_count:])
    training = []
    validation = []
    for series in trajectories:
        training_count = len(series.times) - round(TEST_FRACTION * len(series.times))
        training.append(series.slice_rows(0, training_count))
        if training_count < len(series.times):
            warm_up_count = min(training_count, _WARM_UP_ROWS)
            tail = series.slice_rows(training_count - warm_up_count)
            validation.append(tail._replace(first_scored_row=warm_up_count))
    return training, validation


@dataclass(frozen=True, kw_only=True)
class SensorLayout:
    """The mapping from a table's columns to channels. In a long table, a channel is one column at one position."""

    time_column: str
    trajectory_column: str | None
    space_columns: list[str]
    channels: list[str]
    channel_columns: list[str]
    channel_positions: list[list[float]]
    """For each channel, its value in each of `space_columns`."""
    time_encoding: TimeEncoding | None = None

    @property
    def key_columns(self) -> list[str]:
        """The columns that identify one sensor's series in one trajectory."""
        return [self.trajectory_column, *self.space_columns] if self.trajectory_column else self.space_columns

    @property
    def expected_columns(self) -> set[str]:
        return {self.time_column, *self.channel_columns, *self.key_columns}

    def get_channel_mask(self, table: ColumnTable) -> np.ndarray:
        """Return which rows are at the position of which channels, with shape `(rows, channels)`."""
        table.require_columns(self.space_columns, "the model")
        channel_mask = np.ones((len(table), len(self.channels)), bool)
        for column, positions in zip(self.space_columns, np.transpose(self.channel_positions)):
            distances = abs(table.parse_numbers(column, blanks=False)[:, None] - positions)
            channel_mask &= distances <= _POSITION_TOLERANCE * abs(positions).max()
        if not (has_channel := channel_mask.any(1)).all():
            raise DataError(
                f"{table.get_source_location(int(has_channel.argmin()))}: no sensor is at that position. The sensors "
                f"are {format_truncated(self.channels)}."
            )
        return channel_mask

    def split_trajectories(self, table: ColumnTable, times: np.ndarray | None = None) -> dict[str, TrajectoryRows]:
        """Return the trajectories of `table` by name. `times` replaces the time column if it is given."""
        time_column = find_time_column(table, self.time_column)
        table.require_columns([time_column], "the forecast", f" Name the times with {format_option('time')}.")
        if times is None:
            times = read_times(table, time_column, self.time_encoding, self.key_columns, is_forecast=True)
        channel_mask = self.get_channel_mask(table)
        columns = {name: table.parse_numbers(name) for name in set(self.channel_columns) & table.cells.keys()}
        trajectory_column = self.trajectory_column if self.trajectory_column in table.cells else None
        trajectories = {}
        for trajectory_name, rows in split_rows(table, trajectory_column).items():
            distinct_times, time_indices = np.unique(times[rows], return_inverse=True)
            keys = time_indices * len(self.channels) + channel_mask[rows].argmax(1)
            check_no_duplicates(table, rows, keys, [time_column, *self.space_columns])
            values = np.full((len(distinct_times), len(self.channels)), np.nan)
            for channel, name in enumerate(self.channel_columns):
                if name in columns:
                    mask = channel_mask[rows, channel]
                    values[time_indices[mask], channel] = columns[name][rows[mask]]
            trajectories[trajectory_name] = TrajectoryRows(TimeSeries(distinct_times, values), rows, time_indices)
        return trajectories

    def read_trajectories(self, data: Data) -> list[TimeSeries]:
        """Read validation or test measurements, which must have at least one of the channels."""
        table = read_table(data, self.expected_columns)
        if not set(self.channel_columns) & table.cells.keys():
            table.require_columns(self.channel_columns, "the model")
        return [trajectory.series for trajectory in self.split_trajectories(table).values()]


@dataclass(frozen=True)
class ForecastDataset:
    """The measurements and the equations of a training run."""

    layout: SensorLayout
    trajectories: list[TimeSeries]
    validation_trajectories: list[TimeSeries] | None
    """None if the end of `trajectories` is to be held out."""
    source: ProblemSource | None


def _infer_layout(table: ColumnTable, source: ProblemSource | None, config: ForecastingConfig) -> SensorLayout:
    time_column = require_time_column(table, config.time, "the forecast")
    trajectory_column = find_trajectory_column(table, None, [time_column, *(source.identifiers if source else ())])
    columns = list_numeric_columns(table, time_column, [trajectory_column])
    space_axes: list[str] = []
    space_columns: list[str] = []
    if source:
        problem = read_problem(source, columns, is_dynamic=True)
        table.require_columns(list(problem.sensors), "[sensors]")
        space_axes = problem.scope.space
        if set(space_axes) <= set(columns):
            space_columns = space_axes
        if not problem.sensors:
            raise table.build_missing_measurements_error(problem.fields)
        if unused := [name for name in columns if name not in (*problem.sensors, *problem.inputs, *space_columns)]:
            log.info("These columns are not in the equations, and are not used: %s.", format_truncated(unused))
        columns = [*problem.sensors, *problem.inputs]
    if config.nodes is not None and not space_axes:
        raise DataError(f"{format_option('nodes', config.nodes)} needs equations with a spatial axis in [domain].")
    columns = [name for name in columns if not np.isnan(table.parse_numbers(name)).all()]
    positions: list[list[float]] = [[]]
    if space_columns:
        positions = np.unique([table.parse_numbers(axis, blanks=False) for axis in space_columns], axis=1).T.tolist()
    channels = [(name, position) for name in columns for position in positions]
    if not 0 < len(channels) <= _MAX_CHANNELS:
        raise DataError(f"{table.name} has {len(channels):,} series of numbers; a forecast takes 1 to {_MAX_CHANNELS}.")
    return SensorLayout(
        time_column=time_column,
        trajectory_column=trajectory_column,
        space_columns=space_columns,
        channels=[Jet(name, (), tuple(zip(space_columns, position))).name for name, position in channels],
        channel_columns=[name for name, _ in channels],
        channel_positions=[position for _, position in channels],
    )


def _check_trajectories(trajectories: Sequence[TimeSeries], channels: Sequence[str], table_name: str) -> None:
    time_count = max((int((~np.isnan(series.values)).any(1).sum()) for series in trajectories), default=1)
    if time_count < _MIN_TIME_COUNT:
        raise DataError(
            f"{table_name} has too few points: {time_count} times in a trajectory, where it takes {_MIN_TIME_COUNT}."
        )
    values = np.vstack([series.values for series in trajectories])
    if not (np.fmax.reduce(values) > np.fmin.reduce(values)).any():
        raise DataError(f"{format_truncated(channels)} in {table_name} is constant, so there is nothing to forecast.")


def read_forecast_dataset(data: Data, config: ForecastingConfig) -> ForecastDataset:
    """Read the measurements `data`, and the equations and validation measurements that `config` names."""
    source = None if config.equations is None else ProblemSource.from_input(config.equations)
    if data is None:
        raise DataError("A forecast is trained on measurements: a table with a column of times.")
    expected_columns = (source.identifiers | set(source.axes)) - {"t"} if source else set()
    table = read_table(data, expected_columns | {config.time} if config.time else expected_columns)
    layout = _infer_layout(table, source, config)
    time_unit = source.entries.get("time_unit") if source else None
    times, time_encoding = read_training_times(table, layout.time_column, time_unit, layout.key_columns)
    layout = replace(layout, time_encoding=time_encoding or infer_serial_clock(times))
    trajectories = [
        series
        for series, _, _ in layout.split_trajectories(table, times).values()
        if len(series.times) > 1 and not np.isnan(series.values).all()
    ]
    _check_trajectories(trajectories, layout.channels, table.name)
    validation_trajectories = None if config.dev is None else layout.read_trajectories(config.dev)
    return ForecastDataset(layout, trajectories, validation_trajectories, source)
