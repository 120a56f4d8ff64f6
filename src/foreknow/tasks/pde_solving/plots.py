"""The figure of a solution's fields, with the measurements and the residual."""

import math
from typing import TYPE_CHECKING

import numpy as np

from foreknow.data.sources import PathLike
from foreknow.report.figures import create_figure, plot_heatmap

if TYPE_CHECKING:
    from foreknow.tasks.pde_solving.model import Solution

_MAX_FIELDS = 11
_MAX_COLUMNS = 3
_MAX_MARKERS = 500
_MAX_TITLE_EQUATIONS = 4
_CURVE_RESOLUTION = 2000
_HEATMAP_RESOLUTION = 160
_MIN_RESIDUAL = 1e-16


def _choose_plotted_axes(solution: "Solution") -> list[str]:
    if len(solution.axes) <= 2:
        return solution.axes
    return list(solution.domain.disc) or [axis for axis in solution.axes if axis != solution.summary.time_axis][:2]


def plot_solution(solution: "Solution", path: PathLike) -> None:
    """Write one panel for each field. Axes beyond two are fixed: time at its end, and space at its midpoint."""
    domain = solution.domain
    plotted_axes = _choose_plotted_axes(solution)
    is_curve = len(plotted_axes) == 1
    resolution = _CURVE_RESOLUTION if is_curve else _HEATMAP_RESOLUTION
    coordinates = [np.linspace(*domain.bounds[axis], resolution) for axis in plotted_axes]
    shape = (resolution,) * len(plotted_axes)
    fixed_coordinates = {
        axis: high if axis == solution.summary.time_axis else (low + high) / 2
        for axis, (low, high) in domain.bounds.items()
        if axis not in plotted_axes
    }
    points = dict(zip(plotted_axes, np.meshgrid(*coordinates, indexing="ij")))
    points |= {axis: np.full(shape, value) for axis, value in fixed_coordinates.items()}
    panels = dict(list(solution.at(points).items())[:_MAX_FIELDS])
    if solution.residual_report:
        flat_points = {axis: values.ravel() for axis, values in points.items()}
        residuals = solution.residual_report.compute_pointwise_residuals(flat_points)
        panels["log10 of the relative residual"] = np.log10(residuals + _MIN_RESIDUAL).reshape(shape)

    title = "\n".join(solution.summary.equations[:_MAX_TITLE_EQUATIONS])
    title += "".join(f", at {axis} = {value:g}" for axis, value in fixed_coordinates.items())
    if not solution.report["converged"]:
        title += "\nThis run did not converge."
    sensors = () if fixed_coordinates else solution.sensors
    column_count = min(len(panels), _MAX_COLUMNS)
    with create_figure(path, math.ceil(len(panels) / column_count), column_count, title) as grid:
        for axes, (name, values) in zip(grid.flat, panels.items()):
            if is_curve:
                axes.plot(coordinates[0], values)
                axes.set(xlabel=plotted_axes[0], title=name)
                axes.locator_params("x", nbins=5)
            else:
                plot_heatmap(axes, plotted_axes, coordinates, np.where(domain.is_outside(points), np.nan, values), name)
            for sensor in sensors:
                if str(sensor.expression) == name:
                    stride = len(sensor.values) // _MAX_MARKERS + 1
                    horizontal = sensor.points[plotted_axes[0]]
                    vertical = sensor.values if is_curve else sensor.points[plotted_axes[1]]
                    axes.plot(horizontal[::stride], vertical[::stride], "k.", markersize=4 if is_curve else 1)
        for axes in grid.flat[len(panels) :]:
            axes.set_visible(False)
