"""The starting point of fitting: normalization, a random hidden layer, priors, and estimates of the hidden states."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sympy as sp

from foreknow.physics.discovery import signal
from foreknow.physics.dynamics.state_space import StateSpaceModel
from foreknow.physics.language.differentiation import differentiate
from foreknow.physics.language.program import evaluate
from foreknow.physics.language.symbols import MISSING, NOISE, Jet, collect_names, isolate_jet
from foreknow.physics.scales import estimate_scales
from foreknow.tasks.forecasting.dataset import TimeSeries

_MIN_SMOOTHED_SAMPLES = 8
_ODE_HIDDEN_UNITS = 96
_PDE_HIDDEN_UNITS = 32
_MIN_HIDDEN_UNITS = 16
_MAX_WEIGHTS = 400
_HIDDEN_GAINS = (0.5, 1.5)
"""Half of the hidden units have each input gain."""
_CONSTANT_PRIOR_VARIANCE = 900.0
_INITIAL_PROCESS_VARIANCE = 0.03
_INITIAL_SENSOR_STD_RANGE = (0.01, 0.5)
_ODE_STATE_STD = 3.0
_PDE_STATE_STD = 1.5
_CONDITION_STD = 1e-3
_SPATIAL_FREQUENCY_SCALE = 4.0
# Correlation lengths, as fractions of an axis.
_FINE_LENGTH = 0.07
_INTERPOLATION_LENGTH = 0.15
_COARSE_LENGTH = 0.2
_NOISE_LENGTH = 0.25


class ChannelStatistics(NamedTuple):
    """Arrays of shape `(channels,)`. `std` is never 0."""

    mean: np.ndarray
    std: np.ndarray


class _SmoothedSeries(NamedTuple):
    values: np.ndarray
    noise_levels: np.ndarray


def _smooth_series(series: TimeSeries) -> _SmoothedSeries:
    """Smooth each channel, interpolate its missing values, and estimate its noise level."""
    smoothed = np.full(series.values.shape, np.nan)
    noise_levels = np.full(series.values.shape[1], np.nan)
    for channel, column in enumerate(series.values.T):
        if (is_observed := ~np.isnan(column)).any():
            values = column[is_observed]
            times = series.times[is_observed]
            if len(values) >= _MIN_SMOOTHED_SAMPLES:
                noise_levels[channel] = signal.estimate_noise_level(values, [times])
                feature_size = signal.estimate_feature_size(values, [times], 0, noise_levels[channel])
                values = signal.smooth_values(values, [feature_size], noise_levels[channel])
            smoothed[:, channel] = np.interp(series.times, times, values)
    return _SmoothedSeries(smoothed, noise_levels)


def compute_channel_statistics(trajectories: Sequence[TimeSeries]) -> ChannelStatistics:
    """Return each channel's mean and standard deviation. A constant channel gets a small positive deviation."""
    values = np.ma.masked_invalid(np.vstack([series.values for series in trajectories]))
    mean = values.mean(0).filled(0)
    std = values.std(0).filled(0)
    return ChannelStatistics(mean, np.where(std > 1e-9 * abs(mean), std, 1e-3 * (std.max() or 1)))


def estimate_angular_frequency(trajectories: Sequence[TimeSeries]) -> float:
    """Return the root mean square rate of the standardized channels, but at least one radian per trajectory."""
    rates = np.vstack([np.gradient(_smooth_series(series).values, series.times, axis=0) for series in trajectories])
    rates /= compute_channel_statistics(trajectories).std
    return max(float(np.sqrt(np.nanmean(rates**2))), 1 / max(np.ptp(series.times) for series in trajectories))


def estimate_states(model: StateSpaceModel, series: TimeSeries) -> np.ndarray:
    """Return rough states of shape `(times, state)`.

    A measured variable is interpolated over space, a time derivative is a finite difference, and any other variable is
    at its prior mean.
    """
    state_scales = model.arrays["state_scale"]
    channel_scales = model.arrays["channel_scale"]
    variable_count = len(model.state_variables)
    smoothed = _smooth_series(series).values
    prior_mean, _ = compute_initial_state(model, series.times[0])
    states = np.tile(prior_mean, (len(smoothed), 1)).reshape(len(smoothed), variable_count, -1)
    offsets, jacobian, _ = model.observe(series.times[:1], np.zeros((1, model.state_size)))
    for index, variable in enumerate(model.state_variables):
        channels = [
            channel
            for channel, (expression, _, _) in enumerate(model.sensors)
            if (differentiate(expression, variable).is_Float or expression == variable)
            and not np.isnan(smoothed[0, channel])
        ]
        if channels:
            observation_matrix = jacobian[0, channels].reshape(len(channels), variable_count, -1)[:, index]
            observation_matrix = observation_matrix / channel_scales[channels, None]
            cross_covariance = observation_matrix @ model.grid.compute_correlation(_INTERPOLATION_LENGTH)
            gram = cross_covariance @ observation_matrix.T
            gain = np.linalg.solve(gram + 1e-3 * gram.diagonal().max() * np.eye(len(channels)), cross_covariance)
            states[:, index] = (smoothed[:, channels] - offsets[0, channels]) / channel_scales[channels] @ gain
        elif variable.along:
            derivative = np.gradient(states[:, index - 1], series.times, axis=0)
            states[:, index] = derivative * state_scales[index - 1] / state_scales[index]
    return states.reshape(len(smoothed), -1)


def compute_initial_state(model: StateSpaceModel, time: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the prior mean and covariance of the state, which is broad except for initial conditions at `time`."""
    grid = model.grid
    mean = np.zeros((len(model.state_variables), grid.node_count))
    stds = np.full(len(model.state_variables), _PDE_STATE_STD if grid.axes else _ODE_STATE_STD)
    for expression, _, site in model.problem.conditions:
        is_at_time = list(dict(site)) == [model.time_axis] and abs(site[0][1] - time) <= model.time_step / 2
        if not is_at_time or not (isolated := isolate_jet(expression)):
            continue
        variable, right_side = isolated
        if variable in model.state_variables and collect_names(right_side) <= {*grid.axes, model.time_axis}:
            index = model.state_variables.index(variable)
            values = evaluate(right_side, grid.node_coordinates | {model.time_axis: time}, grid.node_count)
            mean[index] = (values - model.arrays["state_center"][index]) / model.arrays["state_scale"][index]
            stds[index] = _CONDITION_STD
    correlation = (grid.compute_correlation(_COARSE_LENGTH) + 0.3 * grid.compute_correlation(_FINE_LENGTH)) / 1.3
    return mean.ravel(), np.kron(np.diag(stds**2), correlation)


def build_noise_bases(model: StateSpaceModel) -> np.ndarray:
    """Return matrices `(groups, state, state)`. The process noise is their sum, each with a learned variance."""
    bases = []
    for index, variable in enumerate(model.state_variables):
        if Jet(variable.field, (*variable.along, model.time_axis)) in model.state_variables:
            continue  # Noise enters only through a field's highest time derivative.
        boundary = model.boundaries[variable.field]
        components = [(~boundary.is_constrained, _NOISE_LENGTH)]
        if model.grid.axes:
            components.append((~boundary.is_constrained, _FINE_LENGTH))
        if boundary.is_unconstrained.any():
            components.append((boundary.is_unconstrained, _COARSE_LENGTH))
        selector = np.diag(np.arange(len(model.state_variables)) == index)
        for node_mask, length in components:
            bases.append(np.kron(selector, np.outer(node_mask, node_mask) * model.grid.compute_correlation(length)))
    return np.array(bases)


def _compute_normalization(
    model: StateSpaceModel, trajectories: Sequence[TimeSeries], angular_frequency: float
) -> dict[str, np.ndarray]:
    """Return the centers and scales of the states, network inputs and constants, and the initial constants."""
    problem = model.problem
    domain = problem.domain
    observed: dict[str, np.ndarray] = {}
    for sensor, column in zip(model.sensors, np.vstack([series.values for series in trajectories]).T):
        name = str(sensor.expression)
        observed[name] = np.append(observed.get(name, []), column[~np.isnan(column)])
    zeros = {NOISE: sp.S.Zero, MISSING: sp.S.Zero}
    equations = [equation._replace(expression=equation.expression.xreplace(zeros)) for equation in problem.equations]
    start = trajectories[0].times[0]
    window = domain.slice_axis(model.time_axis, start, start + 2 / angular_frequency)
    frequency_scales = dict.fromkeys(model.grid.axes, _SPATIAL_FREQUENCY_SCALE)
    scales = estimate_scales(replace(problem, equations=tuple(equations)), window, observed, frequency_scales)
    statistics = []
    for jet in model.inputs:
        values = observed.get(jet.name, np.zeros(0))
        if jet in model.state_variables and len(values) and values.std():
            statistics.append((values.mean(), values.std()))
        else:
            statistics.append((0.0 if jet.along else scales.offset[jet.field], scales.estimate_variation(jet)))
    statistics += [(sum(domain.bounds[axis]) / 2, domain.get_length(axis) / 4) for axis in model.grid.axes]
    input_centers, input_scales = np.transpose(statistics)
    constant_scales = np.array([scales.scale[name] for name in model.constants])
    return {
        "input_center": input_centers,
        "input_scale": input_scales,
        "state_center": input_centers[: len(model.state_variables)],
        "state_scale": input_scales[: len(model.state_variables)],
        "constant_scale": constant_scales,
        "parameters": [scales.offset[name] for name in model.constants] / constant_scales,
    }


def initialize_arrays(
    model: StateSpaceModel,
    trajectories: Sequence[TimeSeries],
    time_step: float,
    angular_frequency: float,
    seed: int,
    prior_variance: float,
) -> None:
    """Set `model.arrays`. Each linear weight has its own variance, and hidden units share one for each gain."""
    arrays = _compute_normalization(model, trajectories, angular_frequency)
    constant_count = len(model.constants)
    input_count = len(arrays["input_scale"])
    output_count = len(model.learnable_indices)
    linear_count = model.correction.linear_feature_count
    max_units = _PDE_HIDDEN_UNITS if model.grid.axes else _ODE_HIDDEN_UNITS
    units_per_gain = max(min(max_units, _MAX_WEIGHTS // output_count), _MIN_HIDDEN_UNITS) // 2
    hidden_weights = np.random.default_rng(seed).normal(size=(1 + input_count, 2 * units_per_gain))
    hidden_weights *= np.repeat(_HIDDEN_GAINS, units_per_gain)
    hidden_weights[1:] /= np.sqrt(input_count)

    output_groups = np.append(np.arange(linear_count), np.repeat([linear_count, linear_count + 1], units_per_gain))
    weight_groups = [constant_count + output_groups + output * (linear_count + 2) for output in range(output_count)]
    groups = np.concatenate([np.arange(constant_count), *weight_groups])
    output_variances = np.append(np.ones(linear_count), [1 / units_per_gain, 0.1 / units_per_gain])
    weight_variances = np.tile(output_variances, output_count) * prior_variance
    parameters = np.append(arrays["parameters"], np.zeros(len(groups) - constant_count))

    channel_scales = compute_channel_statistics(trajectories).std
    noise_levels = np.ma.masked_invalid([_smooth_series(series).noise_levels for series in trajectories])
    model.arrays = arrays | {
        "hidden_weights": hidden_weights,
        "variance_groups": groups,
        "angular_frequency": np.array(angular_frequency),
        "time_step": np.array(time_step),
        "max_substep": np.array(time_step),
        "channel_scale": channel_scales,
        "parameters": parameters,
        "prior_mean": parameters.copy(),
        "prior_variance": np.append(np.full(constant_count, _CONSTANT_PRIOR_VARIANCE), weight_variances),
        "sensor_variance": np.clip(noise_levels.mean(0).filled(0) / channel_scales, *_INITIAL_SENSOR_STD_RANGE) ** 2,
        "process_variance": np.full(len(build_noise_bases(model)), _INITIAL_PROCESS_VARIANCE * angular_frequency),
    }
