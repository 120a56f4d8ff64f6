"""Fit models with and without the equations, select one by validation forecasts, and refit it on all rows."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from foreknow.errors import DataError, warn
from foreknow.physics.dynamics.state_space import StateSpaceModel
from foreknow.physics.language.source import ProblemSource
from foreknow.runtime.threads import use_single_blas_thread
from foreknow.serialization.state import Report
from foreknow.tasks.forecasting.backtest import Backtest, run_backtest
from foreknow.tasks.forecasting.config import MAX_HORIZON, ForecastingConfig
from foreknow.tasks.forecasting.dataset import ForecastDataset, TimeSeries, compute_median_step, split_chronologically
from foreknow.tasks.forecasting.filtering import ExtendedKalmanFilter
from foreknow.tasks.forecasting.fitting import GaussNewtonFit, fit_parameters, refit_parameters
from foreknow.tasks.forecasting.initialization import (
    compute_channel_statistics,
    estimate_angular_frequency,
    initialize_arrays,
)
from foreknow.tasks.forecasting.model import Forecaster, build_state_space_model

_MAX_COMPONENTS = 8
_FINAL_STATE_ROWS = 60
_DEFAULT_HORIZON_RANGE = (5, 30)
_CORRECTION_PRIOR_VARIANCE = 0.01
_BASELINE_PRIOR_VARIANCE = 1.0
_UNDEFINED_ERROR = 1e12
_MAX_BLOCKS = 6
_MIN_DOMINANT_FRACTION = 0.7
_MAX_ERROR_RATIO_IF_DOMINANT = 1.2
_MAX_ERROR_RATIO_IF_OVERRIDDEN = 0.7
_NORMAL_QUANTILE_95 = 1.96
log = logging.getLogger("foreknow.training")


def _build_baseline_problem(channels: Sequence[str], trajectories: Sequence[TimeSeries], order: int) -> ProblemSource:
    """Return equations of `order` with every term missing. Many channels are reduced to principal components."""
    means, stds = compute_channel_statistics(trajectories)
    loadings = np.eye(len(channels))
    if len(channels) > _MAX_COMPONENTS:
        values = np.nan_to_num((np.vstack([series.values for series in trajectories]) - means) / stds)
        _, singular_values, right_vectors = np.linalg.svd(values / len(values) ** 0.5, full_matrices=False)
        loadings = (right_vectors.T * singular_values)[:, :_MAX_COMPONENTS]
    sensors = {}
    for name, mean, weights in zip(channels, means.tolist(), (stds[:, None] * loadings).tolist()):
        terms = [f"{weight!r}*z{component}" for component, weight in enumerate(weights) if weight]
        sensors[name] = " + ".join([repr(mean), *terms])
    equations = [f"z{component}_{'t' * order} = ?" for component in range(loadings.shape[1])]
    return ProblemSource.from_input({"equations": equations, "sensors": sensors})


class ForecastCandidate(NamedTuple):
    """A model that was fitted without the validation rows."""

    model: StateSpaceModel
    validation: Backtest
    known_fraction: float
    """See `GaussNewtonFit.compute_known_fraction`."""

    @property
    def errors(self) -> np.ndarray:
        """The normalized mean squared error of the forecast from each origin."""
        errors = (self.validation.means - self.validation.targets) / self.model.arrays["channel_scale"]
        return np.nan_to_num(np.nanmean(errors**2, axis=(1, 2)), nan=_UNDEFINED_ERROR)


class ForecasterSelector:
    """Fits the candidates on construction.

    Attributes:
        with_equations: The candidate with the user's equations, or None if there are none or it could not be fitted.
        baseline: The better of a first-order and a second-order model without equations.
    """

    def __init__(self, dataset: ForecastDataset, config: ForecastingConfig, seed: int) -> None:
        self._dataset = dataset
        self._config = config
        self._seed = seed
        if dataset.validation_trajectories is None:
            self._training, self._validation = split_chronologically(dataset.trajectories)
        else:
            self._training = dataset.trajectories
            self._validation = dataset.validation_trajectories
        self._time_step = compute_median_step(dataset.trajectories)
        self._angular_frequency = estimate_angular_frequency(self._training)
        self._horizon = self._choose_horizon()
        self._failure_reason = ""
        self.with_equations = None
        if dataset.source:
            log.info("Fitting a model with the equations.")
            self.with_equations = self._fit_candidate(dataset.source, _CORRECTION_PRIOR_VARIANCE)
        baselines = []
        for order in (1, 2):
            log.info("Fitting a model of order %d without equations.", order)
            source = _build_baseline_problem(dataset.layout.channels, self._training, order)
            if candidate := self._fit_candidate(source, _BASELINE_PRIOR_VARIANCE):
                baselines.append(candidate)
        if not baselines:
            raise DataError("No model could be fitted to these measurements. Look for outliers and for jumps in time.")
        self.baseline = min(baselines, key=lambda candidate: candidate.errors.mean())

    def _choose_horizon(self) -> int:
        """Return the option, or else the problem's entry, or else about one period."""
        source = self._dataset.source
        horizon = self._config.horizon or (source.entries.get("horizon") if source else None)
        if horizon is None:
            period_steps = int(np.clip(2 * np.pi / self._angular_frequency / self._time_step, *_DEFAULT_HORIZON_RANGE))
            return min(period_steps, max(len(series.times) - series.first_scored_row for series in self._validation))
        if type(horizon) is not int or not 0 < horizon <= MAX_HORIZON:
            raise DataError(f"The problem's horizon must be an integer from 1 to {MAX_HORIZON:,}, got {horizon!r}.")
        return horizon

    def _fit_candidate(self, source: ProblemSource, prior_variance: float) -> ForecastCandidate | None:
        with use_single_blas_thread(), np.errstate(all="ignore"):
            model = build_state_space_model(source, self._dataset.layout.channels, self._config.nodes)
            initialize_arrays(
                model, self._training, self._time_step, self._angular_frequency, self._seed, prior_variance
            )
            try:
                fit = fit_parameters(model, self._training)
                validation = run_backtest(model, self._validation, self._horizon)
                return ForecastCandidate(model, validation, fit.compute_known_fraction())
            except (FloatingPointError, np.linalg.LinAlgError) as error:
                self._failure_reason = self._failure_reason or str(error)
                return None

    def compute_confidence(self) -> float:
        """Return the probability that the equations give the better forecasts, from blocks of validation origins.

        Equations that dominate the rates win a tie. Those that the network has to override must win by a margin.
        """
        if not self.with_equations:
            return 0.0
        is_overridden = 0 < self.with_equations.known_fraction < _MIN_DOMINANT_FRACTION
        max_ratio = _MAX_ERROR_RATIO_IF_OVERRIDDEN if is_overridden else _MAX_ERROR_RATIO_IF_DOMINANT
        gains = max_ratio * self.baseline.errors - self.with_equations.errors
        block_means = np.array([block.mean() for block in np.array_split(gains, min(len(gains), _MAX_BLOCKS))])
        if len(block_means) < 2 or not block_means.std():
            return float(gains.mean() > 0)
        return float(stats.t.cdf(block_means.mean() / stats.sem(block_means), len(block_means) - 1))

    def select_candidate(self) -> ForecastCandidate:
        """Return the candidate that probably forecasts better, and warn if that excludes the equations."""
        if self.with_equations and self.compute_confidence() > 0.5:
            return self.with_equations
        if self._dataset.source:
            reason = "held-out forecasts were not clearly better with them"
            if not self.with_equations:
                reason = self._failure_reason
            warn(f"The equations were set aside: {reason}. The model uses the measurements alone.")
        return self.baseline

    def build_forecaster(self, candidate: ForecastCandidate) -> Forecaster:
        """Calibrate the candidate's intervals, and refit its model in place on all rows."""
        model = candidate.model
        model.arrays["interval_factors"] = candidate.validation.fit_interval_factors()
        validation = candidate.validation.calibrate(model)
        with use_single_blas_thread(), np.errstate(all="ignore"):
            fit = refit_parameters(model, self._dataset.trajectories)
            if len(self._dataset.trajectories) == 1:
                self._store_final_state(fit)
            report = self._build_report(fit, validation, uses_equations=candidate is self.with_equations)
        forecaster = Forecaster(model, self._dataset.layout, self._horizon, self._config.nodes, report)
        forecaster.validation_forecasts = (self._validation[0], validation)
        return forecaster

    def _store_final_state(self, fit: GaussNewtonFit) -> None:
        """Store the states of the only trajectory, so that predictions can continue or interpolate it."""
        arrays = fit.model.arrays
        tail = self._dataset.trajectories[0].slice_rows(-_FINAL_STATE_ROWS).fill_gaps(self._time_step)[0]
        *_, last_step = ExtendedKalmanFilter(fit.model).filter_rows(tail.times[:, None], tail.values[:, None])
        arrays |= last_step.state.to_final_arrays()
        is_complete = len(fit.segments) == 1 and fit.times[-1] == tail.times[-1]
        arrays["training_times"] = fit.times if is_complete else last_step.state.time
        arrays["training_states"] = fit.states if is_complete else last_step.state.mean

    def _build_report(self, fit: GaussNewtonFit, validation: Backtest, uses_equations: bool) -> Report:
        model = fit.model
        arrays = model.arrays
        standard_errors = np.linalg.norm(arrays["covariance_root"][: len(model.constants)], axis=1)
        half_widths = _NORMAL_QUANTILE_95 * standard_errors * arrays["constant_scale"]
        return {
            "equations_used": uses_equations,
            "confidence": self.compute_confidence(),
            "known_share": fit.compute_known_fraction(),
            "constants": {
                name: {"value": value, "interval": [value - half_width, value + half_width]}
                for (name, value), half_width in zip(model.constant_values.items(), half_widths.tolist())
            },
            "sensor_noise": dict(zip(self._dataset.layout.channels, model.sensor_noise.tolist())),
            "error_without_equations": float(np.sqrt(self.baseline.errors.mean())),
            "held_out": validation.compute_metrics(arrays["channel_scale"]),
        }
