"""Fields on a grid in time and space, from arrays or from a long table. Each trajectory is one grid."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np

from foreknow.data.cells import to_name_list, to_text
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option, format_truncated
from foreknow.io.arrays import NamedArrays, is_array_source, read_arrays
from foreknow.io.clock import TimeEncoding, read_training_times, require_time_column
from foreknow.io.columns import ColumnTable, read_table
from foreknow.io.dates import TIME_OF_DAY
from foreknow.io.timestamps import find_companion_column

TRAJECTORY_NAMES = ("trajectory", "traj", "trajectory_id", "trial", "run", "series", "path", "experiment", "episode")
_MIN_FILL_FRACTION = 0.2
_MAX_COMPONENTS = 6
log = logging.getLogger("foreknow")


class Grid(NamedTuple):
    """The fields of one trajectory."""

    axes: list[np.ndarray]
    """The increasing coordinates of each axis, with time first."""
    values: np.ndarray
    """`(fields, *axes)`, with NaN in the gaps."""


@dataclass
class Grids:
    """All the trajectories of one source."""

    name: str
    fields: list[str]
    grids: list[Grid]
    time: str
    """The name of the column or array of times."""
    time_encoding: TimeEncoding | None = None


def find_trajectory_column(table: ColumnTable, column: str | None, reserved_names: Sequence[str]) -> str | None:
    """Return `column`, or else a column with a conventional name whose values repeat."""
    if column:
        table.require_columns([column], format_option("trajectory"))
        return column
    candidates = [
        name for name in table.cells if name.lower() in (*TRAJECTORY_NAMES, "id") and name not in reserved_names
    ]
    return next((name for name in candidates if 2 * len(set(table.cells[name])) <= len(table)), None)


def list_numeric_columns(table: ColumnTable, time: str, excluded: Sequence[str | None]) -> list[str]:
    """Return the numeric columns that hold neither times nor their dates, and are not in `excluded`."""
    skipped = {time, *excluded, None if table.is_numeric(time) else find_companion_column(table, time, TIME_OF_DAY)}
    return [name for name in table.cells if name not in skipped and table.is_numeric(name)]


def split_rows(table: ColumnTable, trajectory: str | None) -> dict[str, np.ndarray]:
    """Return the row indices of each trajectory, by sorted name."""
    if trajectory is None:
        return {"": np.arange(len(table))}
    is_numeric = table.is_numeric(trajectory)
    cells = table.parse_numbers(trajectory, blanks=False) if is_numeric else list(map(to_text, table.cells[trajectory]))
    keys, key_indices, counts = np.unique(cells, return_inverse=True, return_counts=True)
    groups = np.split(np.argsort(key_indices, kind="stable"), np.cumsum(counts)[:-1])
    return dict(zip(map(to_text, keys.tolist()), groups))


def check_no_duplicates(table: ColumnTable, rows: np.ndarray, keys: np.ndarray, axes: Sequence[str]) -> None:
    """Raise `DataError` if two of `rows` have equal `keys`. The message shows their values in the columns `axes`."""
    order = np.argsort(keys, kind="stable")
    if (duplicates := np.flatnonzero(np.diff(keys[order]) == 0)).size:
        first, second = rows[order[duplicates[0] : duplicates[0] + 2]].tolist()
        position = ", ".join(f"{axis} = {to_text(table.cells[axis][first])}" for axis in axes)
        raise DataError(
            f"{table.get_source_location(second)}: a time is repeated; {position} is also at "
            f"{table.get_source_location(first)}. Remove one. If the rows are of different trajectories or positions, "
            "add a column `trajectory`, or name the axes of space."
        )


def _build_grid(
    table: ColumnTable,
    rows: np.ndarray,
    axes: Sequence[str],
    axis_columns: Sequence[np.ndarray],
    field_columns: Sequence[np.ndarray],
) -> Grid:
    """Scatter the `rows` of one trajectory onto the grid of their distinct coordinates."""
    coordinates = [np.unique(column[rows]) for column in axis_columns]
    shape = tuple(map(len, coordinates))
    if _MIN_FILL_FRACTION * np.prod(shape, dtype=float) > len(rows):
        raise DataError(
            f"The points of {table.name} are not on a grid: {len(rows):,} rows have "
            f"{format_truncated(shape, 3, ' by ')} different values of {format_truncated(axes)}. For scattered points, "
            "`solve` infers an equation's constants."
        )
    indices = [np.searchsorted(axis_values, column[rows]) for axis_values, column in zip(coordinates, axis_columns)]
    flat_indices = np.ravel_multi_index(indices, shape)
    if np.bincount(flat_indices).max() > 1:
        check_no_duplicates(table, rows, flat_indices, axes)
    values = np.full((len(field_columns), np.prod(shape)), np.nan)
    for field_values, column in zip(values, field_columns):
        field_values[flat_indices] = column[rows]
    return Grid(coordinates, values.reshape(-1, *shape))


def _read_table_grids(
    data: Data, axes: list[str], fields: list[str], trajectory: str | None, unit: str | None
) -> Grids:
    space = axes[1:]
    named_time = None if axes[0] == "t" else axes[0]
    table = read_table(data, [*space, *fields, *filter(None, [named_time, trajectory])])
    time = require_time_column(table, named_time, "discover")
    if time in (*space, *fields):
        raise DataError(f"{time!r} in {table.name} cannot be both the time and a field. Set {format_option('time')}.")
    axes = [time, *space]
    table.require_columns([*axes, *fields], "discover")
    trajectory = find_trajectory_column(table, trajectory, [*axes, *fields])
    numeric_columns = list_numeric_columns(table, time, [*axes, trajectory])
    fields = fields or [name for name in numeric_columns if not np.isnan(table.parse_numbers(name)).all()]
    if not fields:
        raise DataError(f"{table.name} has no column of numbers besides {format_truncated(axes)}.")
    times, time_encoding = read_training_times(table, time, unit, [*filter(None, [trajectory]), *space])
    axis_columns = [times, *(table.parse_numbers(axis, blanks=False) for axis in space)]
    field_columns = list(map(table.parse_numbers, fields))
    trajectory_rows = split_rows(table, trajectory).values()
    grids = [_build_grid(table, rows, axes, axis_columns, field_columns) for rows in trajectory_rows]
    return Grids(table.name, fields, grids, time, time_encoding)


class _ArrayAxis(NamedTuple):
    name: str
    coordinates: np.ndarray
    meshgrid_dimension: int | None = None
    """If the axis is stored as a meshgrid array, the dimension along which it varies."""
    time_encoding: TimeEncoding | None = None


def _read_axis(arrays: NamedArrays, name: str, unit: str | None) -> _ArrayAxis:
    if (dates := arrays.values[name]).dtype.kind in "mM" and dates.ndim == 1:
        table = ColumnTable(arrays.name, {name: dates}, lambda index: f"{name}[{index}]")
        times, time_encoding = read_training_times(table, name, unit)
        return _ArrayAxis(name, times, time_encoding=time_encoding)
    values = arrays.get_real_array(name)
    varying_dimensions = [dimension for dimension in range(values.ndim) if np.ptp(values, axis=dimension).any()]
    if np.isnan(values).any() or len(varying_dimensions) != 1:
        raise DataError(f"{name!r} in {arrays.name} is not an axis: it must vary along one dimension, with no gaps.")
    [dimension] = varying_dimensions
    coordinates = np.moveaxis(values, dimension, 0).reshape(values.shape[dimension], -1)[:, 0]
    return _ArrayAxis(name, coordinates, dimension if values.ndim > 1 else None)


def _match_dimensions(
    arrays: NamedArrays, field: str, axes: Sequence[_ArrayAxis], layout: Sequence[str]
) -> tuple[int, ...]:
    """Return the dimension of `field` that corresponds to each axis."""
    shape = arrays.values[field].shape
    dimension_names = arrays.dimensions.get(field, ())
    layout = [arrays.find_name(name) if name in arrays.values or len(layout) == len(axes) else name for name in layout]

    def can_be_dimension(axis: _ArrayAxis, dimension: int) -> bool:
        if dimension < len(layout) and layout[dimension] != axis.name:
            return False
        if dimension_names and dimension_names[dimension] not in arrays.dimensions.get(axis.name, ()):
            return False
        if arrays.values[axis.name].shape == shape and axis.meshgrid_dimension not in (None, dimension):
            return False
        return shape[dimension] == len(axis.coordinates)

    candidates = permutations(range(len(shape)), len(axes))
    orders = [order for order in candidates if all(map(can_be_dimension, axes, order))]
    sizes = ", ".join(f"{axis.name} has {len(axis.coordinates)}" for axis in axes)
    if not orders or len(shape) > len(axes) + 1:
        raise DataError(f"The axes do not fit {field!r} in {arrays.name}: its shape is {shape}, but {sizes} values.")
    if len(orders) > 1:
        example = format_option("layout", ",".join(axis.name for axis in axes))
        raise DataError(
            f"The axes of {field!r} in {arrays.name} are ambiguous: its shape is {shape}, and {sizes} values. "
            f"Give their order, as in {example} for discover, or save each axis as a meshgrid array of that shape."
        )
    return orders[0]


def _stack_fields(
    arrays: NamedArrays, fields: Sequence[str], axes: Sequence[_ArrayAxis], layout: Sequence[str]
) -> np.ndarray:
    """Return `(extra, fields, *axes)`, where `extra` is the dimension that matches no axis, or else has length 1."""
    blocks = []
    for field in fields:
        dimensions = _match_dimensions(arrays, field, axes, layout)
        block = np.moveaxis(arrays.get_real_array(field), dimensions, range(-len(axes), 0))
        blocks.append(block if block.ndim > len(axes) else block[None])
    if len(set(map(len, blocks))) > 1:
        raise DataError(
            f"The fields {format_truncated(fields)} in {arrays.name} differ in shape. Choose some with "
            f"{format_option('fields')}."
        )
    return np.stack(blocks, 1)


def _check_no_unnamed_axis(arrays: NamedArrays, field: str, size: int, candidates: Iterable[str]) -> None:
    """Raise `DataError` if one of `candidates` could hold the coordinates of the extra dimension of `field`."""
    for name in candidates:
        if arrays.values[name].shape == (size,) and name.lower() not in TRAJECTORY_NAMES:
            raise DataError(
                f"{field!r} in {arrays.name} has an axis of {size} values that is not named, so the axes do not fit "
                f"it. If that is {name!r}, add {format_option('space', name)}; if it counts trajectories, add "
                f"{format_option('trajectory', name)}."
            )


def _sort_along_axes(values: np.ndarray, axes: Sequence[_ArrayAxis], source_name: str) -> np.ndarray:
    """Reorder `values` `(trajectories, fields, *axes)` by increasing coordinates, which must be distinct."""
    for index, axis in enumerate(axes):
        order = np.argsort(axis.coordinates)
        ordered = axis.coordinates[order]
        if (duplicates := np.flatnonzero(np.diff(ordered) == 0)).size:
            noun = "position" if index else "time"
            raise DataError(
                f"{source_name}: a {noun} is repeated; {axis.name} = {ordered[duplicates[0]]:g} occurs twice."
            )
        if (ordered != axis.coordinates).any():
            values = values.take(order, axis=2 + index)
    return values


def _read_array_grids(
    data: Data,
    axis_names: list[str],
    fields: list[str],
    trajectory: str | None,
    unit: str | None,
    layout: Sequence[str],
) -> Grids:
    arrays = read_arrays(data)
    axis_names = list(map(arrays.find_name, axis_names))
    fields = list(map(arrays.find_name, fields))
    sizes = {name: array.size for name, array in arrays.values.items() if name not in (*axis_names, trajectory)}
    fields = fields or [name for name, size in sizes.items() if size == max(sizes.values())]
    if not fields:
        raise DataError(f"{arrays.name} has no array besides {format_truncated(axis_names)}.")
    time_shape = arrays.values[axis_names[0]].shape
    if len(time_shape) == 1 and all(arrays.values[name].shape == time_shape for name in (*axis_names, *fields)):
        columns = {name: array for name, array in arrays.values.items() if array.shape == time_shape}
        table = ColumnTable(arrays.name, columns, lambda index: f"{arrays.name}, entry {index}")
        return _read_table_grids(table, axis_names, fields, trajectory, unit)

    axes = [_read_axis(arrays, name, unit) for name in axis_names]
    values = _stack_fields(arrays, fields, axes, layout)
    extra_size = len(values)
    if extra_size > 1 and not trajectory:
        _check_no_unnamed_axis(arrays, fields[0], extra_size, sizes)
        if extra_size <= _MAX_COMPONENTS and len(axes) == len(fields) == 1:
            values = values.swapaxes(0, 1)
            fields = [f"{fields[0]}{index + 1}" for index in range(extra_size)]
            log.info(
                "The array is read as the fields %s. With %s, it is trajectories of one.",
                format_truncated(fields),
                format_option("trajectory"),
            )
    values = _sort_along_axes(values, axes, arrays.name)
    grids = [Grid([np.sort(axis.coordinates) for axis in axes], trajectory_values) for trajectory_values in values]
    return Grids(arrays.name, fields, grids, axis_names[0], axes[0].time_encoding)


def read_grids(
    data: Data,
    axes: Sequence[str],
    fields: Sequence[str] = (),
    trajectory: str | None = None,
    unit: str | None = None,
    layout: Sequence[str] = (),
) -> Grids:
    """Read fields on a grid.

    Args:
        data: A table with a row for each point, an array file, or a dict of arrays.
        axes: The name of the time, followed by those of the spatial axes.
        fields: The fields to read. By default, all other numeric columns, or the largest arrays.
        trajectory: The column or array that identifies trajectories.
        unit: The unit of time to which dates are converted.
        layout: The names of an array's dimensions in order, as a list or separated by commas. It is needed if their
            lengths are ambiguous.

    Example:
        >>> [grid] = read_grids({"t": [0, 1], "x": [0, 1, 2], "u": np.zeros((3, 2))}, ["t", "x"]).grids
        >>> grid.values.shape
        (1, 2, 3)
    """
    if repeated := [name for name in (*axes, *fields) if [*axes, *fields].count(name) > 1]:
        raise DataError(f"{repeated[0]!r} is named twice among the axes and fields.")
    if is_array_source(data):
        layout = [name.strip() for entry in to_name_list(layout) for name in entry.split(",")]
        return _read_array_grids(data, list(axes), list(fields), trajectory, unit, layout)
    return _read_table_grids(data, list(axes), list(fields), trajectory, unit)
