"""The figure of forecasts and their intervals against measurements."""

import numpy as np

from foreknow.data.sources import PathLike
from foreknow.report.figures import create_figure
from foreknow.tasks.forecasting.backtest import Backtest
from foreknow.tasks.forecasting.dataset import SensorLayout, TimeSeries

_MAX_CHANNELS = 6
_MAX_FORECASTS = 10


def plot_forecasts(layout: SensorLayout, series: TimeSeries, backtest: Backtest, path: PathLike) -> None:
    """Plot forecasts that do not overlap. `series` is the backtest's first trajectory, with its gaps filled."""
    horizon = backtest.horizon
    first_rows: dict[int, int] = {}
    next_free_row = 0
    for origin, (trajectory, time) in enumerate(backtest.origins):
        row = int(np.searchsorted(series.times, time)) + 1
        if trajectory == 0 and row >= next_free_row and len(first_rows) < _MAX_FORECASTS:
            first_rows[origin] = row
            next_free_row = row + horizon
    measured = series.slice_rows(0, next_free_row or horizon)
    channels = layout.channels[:_MAX_CHANNELS]
    with create_figure(path, len(channels), 1, f"Forecasts of {horizon} steps, with 90% intervals", 9) as grid:
        for channel, (axes, name) in enumerate(zip(grid[:, 0], channels)):
            for origin, row in first_rows.items():
                times = series.times[row : row + horizon]
                means = backtest.means[origin, : len(times), channel]
                half_widths = backtest.half_widths[origin, : len(times), channel]
                axes.fill_between(times, means - half_widths, means + half_widths, color="C0", alpha=0.25, linewidth=0)
                axes.plot(times, means, "C0")
            axes.plot(measured.times, measured.values[:, channel], "k.", markersize=3)
            axes.set(xlabel=layout.time_column, ylabel=name)
