"""The extended Kalman filter, which reads each row only after predicting it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from foreknow.physics.dynamics.state_space import StateSpaceModel
from foreknow.tasks.forecasting.dataset import TimeSeries
from foreknow.tasks.forecasting.initialization import build_noise_bases, compute_initial_state

COVERAGE = 0.9
NORMAL_QUANTILE = 1.6449
"""The half-width of the central interval with probability `COVERAGE`, in standard deviations."""
_NOMINAL_SQUARED_ERROR = 1.3
"""The squared standardized innovation above which the process noise rises."""
_MAX_SQUARED_ERROR = 6
_ADAPTATION_RATE = 0.15
_MAX_LOG_NOISE_FACTOR = 14
_MIN_ADAPTIVE_VARIANCE = 1e-6
_MAX_STATE_STD = 100.0
_MAX_DERIVATIVE = 1e6


class FilterState(NamedTuple):
    """The Gaussian belief about a batch of states."""

    time: np.ndarray
    """Shape `(batch,)`."""
    mean: np.ndarray
    """Shape `(batch, state)`."""
    covariance: np.ndarray
    parameter_sensitivity: np.ndarray
    """The derivative of `mean` along a square root of the parameter covariance: `(batch, state, parameters)`."""
    log_noise_factor: np.ndarray
    """The log of a factor on the process noise, which rises while innovations are large. Shape `(batch,)`."""

    def select_rows(self, indices: list[int]) -> "FilterState":
        """Return a copy of the batch entries `indices`."""
        return FilterState(*(array[indices] for array in self))

    @classmethod
    def concatenate(cls, states: Sequence["FilterState"]) -> "FilterState":
        """Join batches."""
        return cls(*map(np.concatenate, zip(*states)))

    def to_final_arrays(self) -> dict[str, np.ndarray]:
        """Return the stored arrays of the state at the end of the training data."""
        return {
            "final_time": self.time,
            "final_mean": self.mean,
            "final_covariance": self.covariance,
            "final_parameter_sensitivity": self.parameter_sensitivity,
            "final_log_noise_factor": self.log_noise_factor,
        }

    @classmethod
    def from_final_arrays(cls, arrays: dict[str, np.ndarray]) -> "FilterState":
        """Invert `to_final_arrays`."""
        return cls(
            arrays["final_time"],
            arrays["final_mean"],
            arrays["final_covariance"],
            arrays["final_parameter_sensitivity"],
            arrays["final_log_noise_factor"],
        )


class FilterStep(NamedTuple):
    """The prediction of one row, with shapes `(batch, channels)`, and the state after observing that row."""

    mean: np.ndarray
    std: np.ndarray
    state: FilterState


def _clip_jacobian(jacobian: np.ndarray) -> np.ndarray:
    return np.nan_to_num(jacobian).clip(-_MAX_DERIVATIVE, _MAX_DERIVATIVE)


class ExtendedKalmanFilter:
    """Filters a batch of trajectories under a fitted model, including the uncertainty of its parameters."""

    def __init__(self, model: StateSpaceModel) -> None:
        self.model = model
        bases = build_noise_bases(model)
        variances = model.arrays["process_variance"]
        min_variance = _MIN_ADAPTIVE_VARIANCE * model.arrays["angular_frequency"]
        self._process_covariance = np.tensordot(variances, bases, 1)
        self._adaptive_covariance = np.tensordot(variances + min_variance, bases, 1)

    def build_initial_state(self, times: Sequence[float] | np.ndarray) -> FilterState:
        """Return the prior of trajectories that start at `times`."""
        means, covariances = map(np.array, zip(*(compute_initial_state(self.model, time) for time in times)))
        sensitivity = np.zeros((*means.shape, len(self.model.arrays["covariance_root"])))
        return FilterState(np.array(times), means, covariances, sensitivity, np.zeros(len(times)))

    def propagate_state(self, state: FilterState, times: np.ndarray) -> FilterState:
        """Return the belief at the later `times`, with no new measurement."""
        transition = self.model.advance_states(state.time, times - state.time, state.mean)
        state_jacobian = _clip_jacobian(transition.state_jacobian)
        noise_jacobian = _clip_jacobian(transition.noise_jacobian)
        noise = self._process_covariance + np.expm1(state.log_noise_factor)[:, None, None] * self._adaptive_covariance
        noise = noise_jacobian @ noise + noise_jacobian * transition.known_noise_variance[:, None]
        covariance = state_jacobian @ state.covariance @ state_jacobian.mT + noise @ noise_jacobian.mT
        sensitivity = (
            state_jacobian @ state.parameter_sensitivity
            + _clip_jacobian(transition.parameter_jacobian) @ self.model.arrays["covariance_root"]
        )
        # In a chaotic system, the linearized variance grows without bound although the state does not.
        stds = np.sqrt(covariance.diagonal(0, 1, 2) + np.square(sensitivity).sum(2))
        shrinkage = _MAX_STATE_STD / np.maximum(stds, _MAX_STATE_STD)[..., None]
        covariance = (covariance + covariance.mT) / 2 * shrinkage * shrinkage.mT
        return FilterState(times, transition.next_states, covariance, sensitivity * shrinkage, state.log_noise_factor)

    def observe_values(self, state: FilterState, values: np.ndarray) -> FilterStep:
        """Predict the measurements at `state.time`, and then condition on those of `values` that are not NaN."""
        arrays = self.model.arrays
        scales = arrays["channel_scale"]
        predictions, state_jacobian, constant_jacobian = self.model.observe(state.time, state.mean)
        observation_matrix = np.nan_to_num(state_jacobian) / scales[:, None]
        cross_covariance = observation_matrix @ state.covariance
        constant_root = arrays["covariance_root"][: len(self.model.constants)]
        sensitivity = (
            observation_matrix @ state.parameter_sensitivity + constant_jacobian @ constant_root / scales[:, None]
        )
        state_variances = (cross_covariance * observation_matrix).sum(2).clip(0)
        stds = scales * np.sqrt(state_variances + np.square(sensitivity).sum(2) + arrays["sensor_variance"])
        innovations = values - predictions
        is_observed = ~np.isnan(innovations)
        if not is_observed.any():
            return FilterStep(predictions, stds, state)

        observation_matrix = observation_matrix * is_observed[..., None]
        cross_covariance = cross_covariance * is_observed[..., None]
        innovation_covariance = cross_covariance @ observation_matrix.mT + np.diag(arrays["sensor_variance"])
        gain = np.linalg.solve(innovation_covariance, cross_covariance).mT
        squared_errors = np.minimum((innovations / stds) ** 2, _MAX_SQUARED_ERROR)
        excess_error = np.where(is_observed, squared_errors - _NOMINAL_SQUARED_ERROR, 0).sum(1)
        log_noise_factor = state.log_noise_factor + _ADAPTATION_RATE * excess_error / np.maximum(is_observed.sum(1), 1)
        posterior = FilterState(
            state.time,
            state.mean + (gain @ np.where(is_observed, innovations / scales, 0)[..., None])[..., 0],
            state.covariance - gain @ cross_covariance,
            state.parameter_sensitivity - gain @ sensitivity,
            log_noise_factor.clip(0, _MAX_LOG_NOISE_FACTOR),
        )
        return FilterStep(predictions, stds, posterior)

    def filter_rows(
        self, times: np.ndarray, values: np.ndarray, state: FilterState | None = None
    ) -> Iterator[FilterStep]:
        """Yield a step for each row of `times`, of shape `(steps, batch)`, and `values`, `(steps, batch, channels)`."""
        state = state or self.build_initial_state(times[0])
        for row_times, row_values in zip(times, values):
            if (row_times > state.time).any():
                state = self.propagate_state(state, row_times)
            step = self.observe_values(state, row_values)
            state = step.state
            yield step


def get_interval_factors(model: StateSpaceModel, steps_ahead: np.ndarray) -> np.ndarray:
    """Return the calibration factor of intervals, of shape `(steps, 1)`, by the steps since the last measurement."""
    factors = model.arrays["interval_factors"]
    return np.interp(steps_ahead, np.arange(1, len(factors) + 1), factors)[..., None]


def stack_trajectories(trajectories: Sequence[TimeSeries], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the times and values for `filter_rows`, padded to `length` with the last time and with NaN."""
    times = [np.pad(series.times, (0, length - len(series.times)), "edge") for series in trajectories]
    values = [
        np.pad(series.values, ((0, length - len(series.times)), (0, 0)), constant_values=np.nan)
        for series in trajectories
    ]
    return np.stack(times, 1), np.stack(values, 1)
