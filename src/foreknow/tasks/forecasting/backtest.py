"""Forecasts from many origins, each made from the rows up to its origin alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foreknow.evaluation.metrics import Metrics
from foreknow.physics.dynamics.state_space import StateSpaceModel
from foreknow.tasks.forecasting.dataset import TimeSeries
from foreknow.tasks.forecasting.filtering import (
    COVERAGE,
    NORMAL_QUANTILE,
    ExtendedKalmanFilter,
    FilterState,
    get_interval_factors,
    stack_trajectories,
)

_MAX_ORIGINS = 120
_MAX_FILTERED_ROWS = 3000
_MIN_HISTORY_ROWS = 20
_TRUNCATED_HISTORY_ROWS = 200
_NARROWING_PENALTY = 4


class Backtest(NamedTuple):
    """Forecasts and their targets. The arrays have shape `(origins, steps ahead, channels)`."""

    origins: list[tuple[int, float]]
    """The trajectory index and the time of each origin."""
    targets: np.ndarray
    """NaN where nothing was measured."""
    means: np.ndarray
    half_widths: np.ndarray
    """Of the 90% intervals."""

    @property
    def horizon(self) -> int:
        return self.means.shape[1]

    def fit_interval_factors(self) -> np.ndarray:
        """Return, as a power law in the steps ahead, the factor that would have given the intervals their coverage.

        Few forecasts are independent, so the log factor is shrunk towards 0 by its variance and then raised by half of
        it. Narrowing an interval takes more evidence than widening it.
        """
        error_ratios = abs(self.means - self.targets) / self.half_widths
        steps_ahead = np.arange(1, self.horizon + 1)
        has_targets = np.isfinite(error_ratios).any((0, 2))
        log_quantiles = np.log(np.nanquantile(error_ratios[:, has_targets], COVERAGE, axis=(0, 2)) + 1e-3)
        line = np.polyfit(np.log(steps_ahead[has_targets]), log_quantiles, min(len(log_quantiles) - 1, 1))
        log_factors = np.polyval(line, np.log(steps_ahead))
        variances = (1 + steps_ahead) / 2 / (np.isfinite(error_ratios[:, 0]).sum() + 1)
        shrinkage = log_factors**2 / (log_factors**2 + variances * np.where(log_factors < 0, _NARROWING_PENALTY, 1))
        return np.exp(log_factors * shrinkage + variances / 2)

    def calibrate(self, model: StateSpaceModel) -> "Backtest":
        """Return a copy whose intervals are scaled by the factors that `model` stores."""
        return self._replace(half_widths=self.half_widths * get_interval_factors(model, np.arange(1, self.horizon + 1)))

    def compute_metrics(self, channel_scales: np.ndarray) -> Metrics:
        """Return the root mean square error, also relative to `channel_scales`, and the coverage of the intervals."""
        errors = self.means - self.targets
        return {
            "examples": len(errors),
            "horizon": self.horizon,
            "rmse": float(np.sqrt(np.nanmean(errors**2))),
            "relative_error": float(np.sqrt(np.nanmean((errors / channel_scales) ** 2))),
            "coverage_90": float((abs(errors) <= self.half_widths)[~np.isnan(errors)].mean()),
        }


def _choose_origins(trajectories: Sequence[TimeSeries]) -> list[tuple[int, int]]:
    """Return up to `_MAX_ORIGINS` evenly spaced pairs of a trajectory index and a row before a measurement."""
    origins = []
    for index, series in enumerate(trajectories):
        first_target_row = max(series.first_scored_row, min(_MIN_HISTORY_ROWS, len(series.times) // 3), 1)
        target_rows = range(first_target_row, len(series.times))
        origins += [(index, row - 1) for row in target_rows if not np.isnan(series.values[row]).all()]
    return origins[:: math.ceil(len(origins) / _MAX_ORIGINS) or 1]


def _filter_to_origins(
    kalman_filter: ExtendedKalmanFilter, trajectories: Sequence[TimeSeries], origins: list[tuple[int, int]]
) -> FilterState:
    """Return the state at each origin. In long or many trajectories, only a truncated history is filtered."""
    if max(len(series.times) for series in trajectories) > _MAX_FILTERED_ROWS or len(trajectories) > _MAX_ORIGINS:
        trajectories = [
            trajectories[index].slice_rows(max(row - _TRUNCATED_HISTORY_ROWS, 0), row + 1) for index, row in origins
        ]
        origins = [(index, len(history.times) - 1) for index, history in enumerate(trajectories)]
    times, values = stack_trajectories(trajectories, max(len(series.times) for series in trajectories))
    states = {}
    for row, step in enumerate(kalman_filter.filter_rows(times, values)):
        for index, origin_row in origins:
            if origin_row == row:
                states[index, row] = step.state.select_rows([index])
    return FilterState.concatenate([states[origin] for origin in origins])


def run_backtest(model: StateSpaceModel, trajectories: Sequence[TimeSeries], horizon: int) -> Backtest:
    """Forecast 1 to `horizon` steps from origins throughout `trajectories`. The intervals are not calibrated."""
    kalman_filter = ExtendedKalmanFilter(model)
    trajectories = [series.fill_gaps(model.time_step)[0] for series in trajectories]
    origins = _choose_origins(trajectories)
    origin_states = _filter_to_origins(kalman_filter, trajectories, origins)
    futures = [trajectories[index].slice_rows(row + 1, row + 1 + horizon) for index, row in origins]
    times, targets = stack_trajectories(futures, horizon)
    steps = kalman_filter.filter_rows(times, np.full_like(targets, np.nan), origin_states)
    means, stds = zip(*((step.mean, step.std) for step in steps))
    return Backtest(
        [(index, float(trajectories[index].times[row])) for index, row in origins],
        targets.swapaxes(0, 1),
        np.stack(means, 1),
        NORMAL_QUANTILE * np.stack(stds, 1),
    )
