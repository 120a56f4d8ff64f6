"""A forecast for each row of a table, which is read in chunks. A chunk's trajectories are filtered in batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from foreknow.data.examples import iterate_batches
from foreknow.data.sources import Data
from foreknow.errors import DataError
from foreknow.io.clock import open_timed_chunks
from foreknow.io.columns import ColumnTable, read_table
from foreknow.physics.dynamics.state_space import StateSpaceModel
from foreknow.runtime.threads import use_single_blas_thread
from foreknow.tasks.forecasting.dataset import SensorLayout, TimeSeries
from foreknow.tasks.forecasting.filtering import (
    NORMAL_QUANTILE,
    ExtendedKalmanFilter,
    FilterState,
    get_interval_factors,
    stack_trajectories,
)

_MAX_CONTINUATION_STEPS = 5
_MAX_BATCH_ENTRIES = 1_000_000


class ForecastPrediction(TypedDict):
    """The forecast of one row."""

    prediction: dict[str, float]
    """The mean of each measurement column."""
    interval: dict[str, list[float]]
    """The bounds of each 90% interval."""
    state: NotRequired[dict[str, float | list[float]]]
    """With `explain`, the estimated state after reading the row."""


@dataclass(slots=True)
class _TrajectoryProgress:
    """What persists of a trajectory from one chunk to the next."""

    last_time: float
    has_measurements: bool
    state: FilterState | None = None
    steps_since_measurement: int = 0


class _TrajectorySegment(NamedTuple):
    """The rows of one trajectory in one chunk."""

    progress: _TrajectoryProgress
    initial_state: FilterState
    training_times: np.ndarray
    """The times that lie within the training data."""
    future: TimeSeries
    """The later rows, with a row for every step from `initial_state` on."""
    row_indices: np.ndarray
    """The indices in `future` of the chunk's rows."""


class _RowForecasts(NamedTuple):
    """Arrays with one row for each forecast."""

    times: np.ndarray
    means: np.ndarray
    half_widths: np.ndarray
    states: np.ndarray


def _scan_trajectories(layout: SensorLayout, chunks: Iterable[ColumnTable]) -> dict[str, _TrajectoryProgress]:
    """Return an entry for each trajectory, or none if a trajectory goes back in time between chunks."""
    progress_by_name: dict[str, _TrajectoryProgress] = {}
    for table in chunks:
        for name, (series, _, _) in layout.split_trajectories(table).items():
            previous = progress_by_name.get(name, _TrajectoryProgress(-np.inf, False))
            if series.times[0] <= previous.last_time:
                return {}
            has_measurements = previous.has_measurements or not np.isnan(series.values).all()
            progress_by_name[name] = _TrajectoryProgress(series.times[-1], has_measurements)
    return progress_by_name


def _choose_initial_state(kalman_filter: ExtendedKalmanFilter, time: float, has_measurements: bool) -> FilterState:
    """Return the final state of the training data if the rows continue it, and otherwise the prior at `time`."""
    model = kalman_filter.model
    if "final_time" not in model.arrays:
        if not has_measurements:
            raise DataError("This model was trained on several trajectories. Start each with some measured rows.")
        return kalman_filter.build_initial_state([time])
    final_state = FilterState.from_final_arrays(model.arrays)
    final_time = final_state.time[0]
    if has_measurements and not final_time < time <= final_time + _MAX_CONTINUATION_STEPS * model.time_step:
        return kalman_filter.build_initial_state([time])
    if time < model.arrays["training_times"][0]:
        raise DataError(f"The time {time:g} is before the training data, and no measured row leads to it.")
    return final_state


def _build_segment(
    kalman_filter: ExtendedKalmanFilter, progress: _TrajectoryProgress, series: TimeSeries
) -> _TrajectorySegment:
    state = progress.state or _choose_initial_state(kalman_filter, series.times[0], progress.has_measurements)
    state_time = state.time[0]
    past_count = int(np.searchsorted(series.times, state_time))
    future = series.slice_rows(past_count)
    needs_initial_row = not len(future.times) or future.times[0] > state_time
    if needs_initial_row:
        empty_row = np.full_like(series.values[:1], np.nan)
        future = TimeSeries(np.append(state_time, future.times), np.vstack([empty_row, future.values]))
    future, row_indices = future.fill_gaps(kalman_filter.model.time_step)
    if needs_initial_row:
        row_indices = row_indices[1:]
    return _TrajectorySegment(progress, state, series.times[:past_count], future, row_indices)


def _batch_segments(model: StateSpaceModel, segments: Sequence[_TrajectorySegment]) -> Iterator[list[int]]:
    """Yield the indices of segments of similar length, in batches whose states and results stay small."""
    log_lengths = [len(segment.future.times).bit_length() for segment in segments]
    for log_length, indices in groupby(np.argsort(log_lengths, kind="stable").tolist(), log_lengths.__getitem__):
        entry_count = model.state_size * (model.state_size + len(model.arrays["covariance_root"]) + 2**log_length)
        yield from iterate_batches(indices, max(_MAX_BATCH_ENTRIES // entry_count, 1))


def _interpolate_training_rows(model: StateSpaceModel, times: np.ndarray) -> _RowForecasts:
    arrays = model.arrays
    states = np.column_stack(
        [np.interp(times, arrays["training_times"], column) for column in arrays["training_states"].T]
    )
    half_widths = np.tile(NORMAL_QUANTILE * model.sensor_noise, (len(times), 1))
    return _RowForecasts(times, model.observe(times, states)[0], half_widths, states)


def _filter_segments(
    kalman_filter: ExtendedKalmanFilter, segments: Sequence[_TrajectorySegment]
) -> Iterator[_RowForecasts]:
    """Yield the forecasts of each segment, and advance its progress to its last row."""
    model = kalman_filter.model
    last_rows = np.array([len(segment.future.times) - 1 for segment in segments])
    initial_state = FilterState.concatenate([segment.initial_state for segment in segments])
    times, values = stack_trajectories([segment.future for segment in segments], last_rows.max() + 1)
    step_results = []
    for row, step in enumerate(kalman_filter.filter_rows(times, values, initial_state)):
        step_results.append((step.mean, step.std, step.state.mean))
        for index in np.flatnonzero(last_rows == row).tolist():
            segments[index].progress.state = step.state.select_rows([index])
    for segment, means, stds, states in zip(segments, *(np.stack(arrays, 1) for arrays in zip(*step_results))):
        progress, _, training_times, future, rows = segment
        is_empty = np.isnan(future.values).all(1)
        measured_rows = np.where(is_empty, -progress.steps_since_measurement, np.arange(len(future.times)))
        last_measured_rows = np.maximum.accumulate(measured_rows)
        progress.steps_since_measurement = len(future.times) - 1 - last_measured_rows[-1]
        factors = get_interval_factors(model, rows - last_measured_rows[(rows - 1).clip(0)])
        forecasts = _RowForecasts(future.times[rows], means[rows], NORMAL_QUANTILE * stds[rows] * factors, states[rows])
        if len(training_times):
            interpolated = _interpolate_training_rows(model, training_times)
            forecasts = _RowForecasts(*map(np.concatenate, zip(interpolated, forecasts)))
        yield forecasts


def _forecast_chunk(
    kalman_filter: ExtendedKalmanFilter,
    layout: SensorLayout,
    table: ColumnTable,
    progress_by_name: dict[str, _TrajectoryProgress],
) -> _RowForecasts:
    """Forecast each row of `table`, and remove the trajectories that end in it from `progress_by_name`."""
    model = kalman_filter.model
    trajectories_by_name = layout.split_trajectories(table)
    trajectories = list(trajectories_by_name.values())
    segments = []
    for name, (series, _, _) in trajectories_by_name.items():
        segments.append(_build_segment(kalman_filter, progress_by_name[name], series))
        if series.times[-1] == progress_by_name[name].last_time:
            del progress_by_name[name]
    shape = (len(table), len(layout.channels))
    results = _RowForecasts(
        np.empty(len(table)), np.empty(shape), np.empty(shape), np.empty((len(table), model.state_size))
    )
    for batch in _batch_segments(model, segments):
        for index, forecasts in zip(batch, _filter_segments(kalman_filter, [segments[index] for index in batch])):
            _, table_rows, time_indices = trajectories[index]
            for result, values in zip(results, forecasts):
                result[table_rows] = values[time_indices]
    return results


def iterate_predictions(
    model: StateSpaceModel, layout: SensorLayout, data: Data, include_state: bool
) -> Iterator[ForecastPrediction]:
    """Yield a forecast for each row. If a first pass finds rows out of order in time, the table is read whole."""
    columns = layout.expected_columns
    iterate_chunks = open_timed_chunks(data, columns, layout.time_column, layout.time_encoding, whole_times=True)
    kalman_filter = ExtendedKalmanFilter(model)
    chunks: Iterable[ColumnTable] = iterate_chunks()
    if not (progress_by_name := _scan_trajectories(layout, iterate_chunks())):
        chunks = [read_table(data, columns)]
        progress_by_name = _scan_trajectories(layout, chunks)
    for table in chunks:
        with use_single_blas_thread(), np.errstate(all="ignore"):
            forecasts = _forecast_chunk(kalman_filter, layout, table, progress_by_name)
        for channel_mask, time, means, half_widths, state in zip(layout.get_channel_mask(table), *forecasts):
            result: ForecastPrediction = {"prediction": {}, "interval": {}}
            for channel in channel_mask.nonzero()[0]:
                name = layout.channel_columns[channel]
                mean = float(means[channel])
                half_width = float(half_widths[channel])
                result["prediction"][name] = mean
                result["interval"][name] = [mean - half_width, mean + half_width]
            if include_state:
                result["state"] = model.describe_state(time, state)
            yield result
