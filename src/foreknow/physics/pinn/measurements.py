"""Measurements, from a long table or from one column for each sensor."""

import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp
from scipy.interpolate import PchipInterpolator

from foreknow.data.sources import Data
from foreknow.errors import DataError, format_count, format_truncated
from foreknow.io.arrays import is_array_source, read_arrays, shorten_name
from foreknow.io.clock import TimeEncoding, find_time_column, infer_serial_clock, read_times, read_training_times
from foreknow.io.columns import ColumnTable, read_table
from foreknow.io.grids import read_grids
from foreknow.physics.geometry.domain import BOUNDARY, Domain, Points, Site, select_points
from foreknow.physics.language.conditions import extract_site
from foreknow.physics.language.problem import Problem

_MIN_SPECTRUM_SAMPLES = 9
_NOISE_FLOOR_FACTOR = 10
_MAX_FREQUENCY_SCALE = 200.0
log = logging.getLogger("foreknow")


class Sensor(NamedTuple):
    """The measured `values` of `expression` at `points`, from the column `name`."""

    name: str
    expression: sp.Expr
    site: Site
    points: Points
    values: np.ndarray


class MeasuredInput(NamedTuple):
    """A column that the equations use as a known function of one axis."""

    axis: str
    interpolant: PchipInterpolator


def read_points(data: Data, axes: Sequence[str], expected_columns: Collection[str]) -> ColumnTable:
    """Read a table, or flatten arrays on a grid into a long table."""
    if not is_array_source(data):
        return read_table(data, {*axes, *expected_columns})
    field_names = set(expected_columns) - set(axes)
    fields = [name for name in read_arrays(data).values if shorten_name(name) in field_names]
    grids = read_grids(data, axes, fields, unit="seconds")
    blocks = [
        [values.ravel() for values in (*np.meshgrid(*grid.axes, indexing="ij"), *grid.values)] for grid in grids.grids
    ]
    cells = dict(zip([*axes, *map(shorten_name, grids.fields)], np.hstack(blocks)))
    if grids.time_encoding:
        microseconds = np.round(1e6 * (grids.time_encoding.origin + cells[axes[0]]))
        cells[axes[0]] = microseconds.astype("datetime64[us]")
    return ColumnTable(grids.name, cells, lambda row: f"{grids.name}, entry {row}")


def _find_axis_column(table: ColumnTable, axis: str, time_axis: str | None) -> str:
    column = find_time_column(table, axis) if axis == time_axis else axis
    table.require_columns([column], "the domain", " For a sensor at a fixed position, name its column like u(x=0.5).")
    return column


def read_coordinates(
    table: ColumnTable, axes: Sequence[str], time_axis: str | None, time_encoding: TimeEncoding | None
) -> Points:
    """Return the coordinates of each row, with dates converted by the `time_encoding` of a trained model."""
    columns = {axis: _find_axis_column(table, axis, time_axis) for axis in axes}
    space_axes = [axis for axis in axes if axis != time_axis]
    points = {}
    for axis, column in columns.items():
        if axis == time_axis:
            points[axis] = read_times(table, column, time_encoding, space_axes)
        else:
            points[axis] = table.parse_numbers(column, blanks=False)
    return points


def check_inside_domain(domain: Domain, points: Points, table: ColumnTable, row_mask: np.ndarray | bool = True) -> None:
    """Raise `DataError` for the first row in `row_mask` whose point is outside `domain`."""
    rows = np.flatnonzero(domain.is_outside(points) & row_mask)
    if not rows.size:
        return
    position = ", ".join(f"{axis} = {values[rows[0]]:g}" for axis, values in points.items())
    message = f"{table.get_source_location(rows[0])}: {position} is outside the domain, which has {domain}."
    if len(rows) > 1:
        message += f" The same holds for {len(rows) - 1:,} of the next {format_count(len(table) - 1 - rows[0], 'row')}."
    raise DataError(message)


def _estimate_cycle_count(coordinates: np.ndarray, values: np.ndarray) -> float:
    """Return the power-weighted mean frequency above the noise floor, in cycles per span of `coordinates`."""
    resampled = np.interp(np.linspace(coordinates[0], coordinates[-1], len(coordinates)), coordinates, values)
    power = abs(np.fft.rfft((resampled - resampled.mean()) * np.hanning(len(resampled)))) ** 2
    power = np.where(power >= min(_NOISE_FLOOR_FACTOR * np.median(power), power.max()), power, 0)
    return float(np.average(np.arange(len(power)), weights=power + 1e-300))


class Measurements:
    """The columns of a table, matched to the sensors and inputs of a problem."""

    def __init__(self, problem: Problem, table: ColumnTable) -> None:
        self.time_encoding: TimeEncoding | None = None
        self._problem = problem
        self._table = table
        self._coordinates: dict[str, np.ndarray] = {}
        table.require_columns(list(problem.sensors), "[sensors]")
        self.sensors = [sensor for name in problem.sensors if (sensor := self._read_sensor(name))]
        self.inputs = {name: self._interpolate_input(name) for name in problem.inputs}
        if not self.sensors and not self.inputs:
            raise table.build_missing_measurements_error(problem.fields)
        time_column = find_time_column(table, problem.scope.time or "")
        used_columns = {*problem.sensors, *problem.inputs, *self._coordinates, time_column}
        if unused_columns := [name for name in table.cells if name not in used_columns]:
            log.info("These columns are not used: %s.", format_truncated(unused_columns))

    def _read_sensor(self, name: str) -> Sensor | None:
        """Return the column's values in a canonical order, or None if it is empty."""
        problem = self._problem
        table = self._table
        expression, text, site = extract_site(problem.sensors[name], problem.source.locate_key(name), problem.domain)
        if site == BOUNDARY:
            text.fail("a sensor must be at a position such as x=0, not on the whole boundary.")
        values = table.parse_numbers(name)
        points = {axis: self._read_axis(axis) for axis in problem.domain.bounds if axis not in dict(site)}
        points |= {axis: np.full(len(table), value) for axis, value in site}
        is_observed = ~np.isnan(values)
        check_inside_domain(problem.domain, points, table, is_observed)
        if not is_observed.any():
            return None
        values = values[is_observed]
        points = select_points(points, is_observed)
        order = np.lexsort([values, *points.values()])
        return Sensor(name, expression, site, select_points(points, order), values[order])

    def _read_axis(self, axis: str) -> np.ndarray:
        if axis not in self._coordinates:
            scope = self._problem.scope
            column = _find_axis_column(self._table, axis, scope.time)
            if axis == scope.time:
                unit = self._problem.source.entries.get("time_unit")
                times, time_encoding = read_training_times(self._table, column, unit, scope.space)
                self.time_encoding = time_encoding or infer_serial_clock(times)
                self._coordinates[axis] = times
            else:
                self._coordinates[axis] = self._table.parse_numbers(column, blanks=False)
        return self._coordinates[axis]

    def _interpolate_input(self, name: str) -> MeasuredInput:
        """Return the column `name` as a function of time, or of the only axis that the table has."""
        table = self._table
        bounds = self._problem.domain.bounds
        time_axis = self._problem.scope.time
        values = table.parse_numbers(name)
        table_axes = [
            axis for axis in bounds if (find_time_column(table, axis) if axis == time_axis else axis) in table.cells
        ]
        axis = table_axes[0] if len(table_axes) == 1 else time_axis or next(iter(bounds))
        coordinates, values = np.unique(np.column_stack([self._read_axis(axis), values])[~np.isnan(values)], axis=0).T
        if len(coordinates) < 2 or not np.diff(coordinates).all():
            raise DataError(f"{name!r} in {table.name} is read as a function of {axis}, so it needs one value at each.")
        low, high = bounds[axis]
        max_spacing = np.diff(coordinates).max()
        if coordinates[0] > low + max_spacing or coordinates[-1] < high - max_spacing:
            raise DataError(f"{name!r} in {table.name} must cover {axis} from {low:g} to {high:g}.")
        return MeasuredInput(axis, PchipInterpolator(coordinates, values))

    def collect_observed_values(self) -> dict[str, np.ndarray]:
        """Return the values of each input, and of each field that is measured directly."""
        observed = {name: interpolant(interpolant.x) for name, (_, interpolant) in self.inputs.items()}
        for name in self._problem.fields:
            if parts := [sensor.values for sensor in self.sensors if str(sensor.expression) == name]:
                observed[name] = np.concatenate(parts)
        return observed

    def estimate_frequency_scales(self) -> dict[str, float]:
        """Return the mean frequency of the measurements along each axis, in radians per half axis."""
        frequency_scales: dict[str, float] = {}
        for sensor in self.sensors:
            varying_axes = [axis for axis, coordinates in sensor.points.items() if np.ptp(coordinates)]
            if len(varying_axes) == 1 and len(sensor.values) >= _MIN_SPECTRUM_SAMPLES and np.ptp(sensor.values):
                (axis,) = varying_axes
                cycle_count = _estimate_cycle_count(sensor.points[axis], sensor.values)
                radians = np.pi * cycle_count * self._problem.domain.get_length(axis) / np.ptp(sensor.points[axis])
                frequency_scales[axis] = max(frequency_scales.get(axis, 1.0), min(float(radians), _MAX_FREQUENCY_SCALE))
        return frequency_scales
