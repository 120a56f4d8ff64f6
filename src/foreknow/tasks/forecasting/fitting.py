"""Fit hidden states, constants and weights by Gauss-Newton, and every variance by maximizing the evidence.

Each round linearizes all steps at once around the current states, and solves that model exactly. The variances of the
network's weights and of the process noise fall where the equations suffice.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import linalg

from foreknow.physics.dynamics import kalman
from foreknow.physics.dynamics.state_space import MAX_SUBSTEPS, StateSpaceModel
from foreknow.physics.language.differentiation import differentiate
from foreknow.physics.language.symbols import collect_jets
from foreknow.tasks.forecasting.dataset import TimeSeries
from foreknow.tasks.forecasting.initialization import build_noise_bases, compute_initial_state, estimate_states

_MAX_ROUNDS = 25
_VARIANCE_UPDATES_PER_ROUND = 2
_MAX_VARIANCE_RATIO = 10
_MIN_ROWS = 200
_MAX_ROWS = 4000
_MAX_ENTRIES = 1.5e7
_MAX_GAP_STEPS = 100
_SEGMENT_COUNT = 8
_MIN_SEGMENT_ROWS = 100
_FROZEN_PRIOR_FACTOR = 1e-9
_MIN_STEP_SIZE_LIMIT = 0.2
_MIN_DIFFUSIVITY_RATIO = 0.3
_LARGE_CONSTANT_FACTOR = 16
log = logging.getLogger("foreknow.training")


def _split_segments(model: StateSpaceModel, trajectories: Sequence[TimeSeries]) -> list[TimeSeries]:
    """Split the trajectories at long gaps. If a round would have too many rows, keep evenly spaced segments."""
    segments = []
    for series in trajectories:
        gap_ends = np.flatnonzero(np.diff(series.times) > _MAX_GAP_STEPS * model.time_step) + 1
        for start, stop in pairwise([0, *gap_ends, len(series.times)]):
            if stop - start > 1:
                segments.append(series.slice_rows(start, stop).fill_gaps(model.time_step)[0])
    entries_per_row = (model.state_size + len(model.sensors)) * (model.state_size + len(model.arrays["parameters"]))
    max_rows = int(np.clip(_MAX_ENTRIES / entries_per_row, _MIN_ROWS, _MAX_ROWS))
    if sum(len(segment.times) for segment in segments) <= max_rows:
        return segments
    length = max(max_rows // _SEGMENT_COUNT, _MIN_SEGMENT_ROWS)
    segments = [
        segment.slice_rows(start, start + length)
        for segment in segments
        for start in range(0, len(segment.times) - 1, length)
    ]
    segment_count = int(max_rows / np.mean([len(segment.times) for segment in segments]))
    return [
        segments[index] for index in np.unique(np.linspace(0, len(segments) - 1, segment_count).round().astype(int))
    ]


def _update_variances(variances: np.ndarray, observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return MacKay's fixed-point update from the observed and the expected second moments."""
    ratios = (observed + 1e-300) / np.maximum(expected, 1e-300)
    return variances * np.clip(ratios, 1 / _MAX_VARIANCE_RATIO, _MAX_VARIANCE_RATIO)


def _get_constant_bounds(model: StateSpaceModel) -> np.ndarray:
    """Return the normalized lower and upper bounds, of shape `(2, constants)`."""
    unknowns = [model.problem.unknowns[name] for name in model.constants]
    return np.reshape([(unknown.min, unknown.max) for unknown in unknowns], (-1, 2)).T / model.arrays["constant_scale"]


def _is_diffusivity(model: StateSpaceModel, name: str) -> bool:
    """Return whether the constant `name` multiplies a second or fourth spatial derivative."""
    rates = model.first_order_system.rates
    cofactors = (differentiate(rate, symbol) for rate in rates for symbol in rate.free_symbols if str(symbol) == name)
    return any(len(jet.along) - jet.along.count(model.time_axis) in (2, 4) for jet in collect_jets(*cofactors))


class _Linearization(NamedTuple):
    """In `shifts` and `observations`, column 0 is the residual and the others are its derivatives by parameter."""

    linear_model: kalman.LinearGaussianModel
    shifts: np.ndarray
    observations: np.ndarray
    noise_jacobian: np.ndarray
    known_noise_variance: np.ndarray


class _GaussNewtonStep(NamedTuple):
    log_evidence: float
    parameter_change: np.ndarray
    state_change: np.ndarray


class GaussNewtonFit:
    """The estimated `states` at `times`, for the concatenated `segments`. Fitting changes `model.arrays`."""

    def __init__(self, model: StateSpaceModel, trajectories: Sequence[TimeSeries]) -> None:
        self.model = model
        self.segments = _split_segments(model, trajectories)
        self.times = np.concatenate([segment.times for segment in self.segments])
        self.states = np.vstack([estimate_states(model, segment) for segment in self.segments])
        self._values = np.concatenate([segment.values for segment in self.segments])
        self._is_first = np.concatenate([np.arange(len(segment.times)) == 0 for segment in self.segments])
        self._initial_states = [compute_initial_state(model, segment.times[0]) for segment in self.segments]
        self._noise_bases = build_noise_bases(model)

    def _choose_max_substep(self) -> None:
        """Choose a substep at which Runge-Kutta is stable on the fastest mode, and accurate on the slow ones."""
        model = self.model
        is_pde = bool(model.grid.axes)
        rows = slice(None, None, len(self.times) // (8 if is_pde else 60) + 1)
        state_jacobians = model.compute_jacobians(self.times[rows], self.states[rows])[0]
        spectral_radius = abs(np.linalg.eigvals(state_jacobians)).max() + 1e-300
        max_substep = min((1.8 if is_pde else 0.7) / spectral_radius, 0.4 / model.arrays["angular_frequency"])
        if 2 * MAX_SUBSTEPS * max_substep < model.time_step:
            raise FloatingPointError("they are too stiff for the time step")
        model.arrays["max_substep"] = np.array(max_substep)

    def _linearize(self) -> _Linearization:
        model = self.model
        is_first = self._is_first
        scales = model.arrays["channel_scale"]
        rows = np.arange(len(is_first))
        previous_rows = np.where(is_first, rows, rows - 1)
        previous_times = self.times[previous_rows]
        transition = model.advance_states(previous_times, self.times - previous_times, self.states[previous_rows])
        shifts = np.concatenate([(transition.next_states - self.states)[..., None], transition.parameter_jacobian], -1)
        shifts[is_first, :, 0] = [mean for mean, _ in self._initial_states] - self.states[is_first]
        predictions, state_jacobian, constant_jacobian = model.observe(self.times, self.states)
        observations = np.zeros((*predictions.shape, shifts.shape[-1]))
        observations[..., 0] = (self._values - predictions) / scales
        observations[..., 1 : 1 + len(model.constants)] = -constant_jacobian / scales[:, None]
        linear_model = kalman.LinearGaussianModel(is_first, transition.state_jacobian, state_jacobian / scales[:, None])
        return _Linearization(
            linear_model, shifts, observations, transition.noise_jacobian, transition.known_noise_variance
        )

    def _solve_linearization(self, linearization: _Linearization, free_count: float) -> _GaussNewtonStep:
        """Solve for the first `free_count` parameters and the states, and update every variance once."""
        arrays = self.model.arrays
        groups = arrays["variance_groups"]
        constant_count = len(self.model.constants)
        linear_model, shifts, observations, noise_jacobian, known_noise_variance = linearization
        noise_covariances = noise_jacobian @ np.tensordot(arrays["process_variance"], self._noise_bases, 1)
        noise_covariances = (noise_covariances + noise_jacobian * known_noise_variance[:, None]) @ noise_jacobian.mT
        noise_covariances[self._is_first] = [covariance for _, covariance in self._initial_states]
        filtered = kalman.run_filter(linear_model, shifts, noise_covariances, observations, arrays["sensor_variance"])

        # The whitened innovations are a ridge regression on the parameters, in units of their prior deviations.
        is_observed = filtered.precisions > 0
        whitened = (filtered.innovations * np.sqrt(filtered.precisions)[..., None])[is_observed]
        prior_stds = np.sqrt(arrays["prior_variance"][groups])
        prior_stds *= np.where(np.arange(len(groups)) < free_count, 1, _FROZEN_PRIOR_FACTOR)
        gram = whitened.T @ whitened
        deviations = (arrays["parameters"] - arrays["prior_mean"]) / prior_stds
        cholesky_factor = linalg.cholesky(gram[1:, 1:] * np.outer(prior_stds, prior_stds) + np.eye(len(groups)))
        root = linalg.solve_triangular(cholesky_factor, np.eye(len(groups)))
        change = -root @ (root.T @ (gram[0, 1:] * prior_stds + deviations))
        arrays["covariance_root"] = prior_stds[:, None] * root
        column_weights = np.append(1, prior_stds * change)
        cost = np.square(whitened @ column_weights).sum() + np.square(deviations + change).sum()
        log_evidence = (np.log(filtered.precisions[is_observed]).sum() - cost) / 2
        log_evidence -= np.log(cholesky_factor.diagonal()).sum()

        # The smoother takes the innovations at the posterior mean, and along the root of the posterior covariance.
        basis = np.column_stack([column_weights, np.vstack([np.zeros(len(groups)), arrays["covariance_root"]])])
        innovations = (filtered.innovations.reshape(-1, len(basis)) @ basis).reshape(filtered.innovations.shape)
        adjoints, noise_moments, sensor_moments = kalman.run_smoother(
            linear_model, filtered._replace(innovations=innovations), noise_jacobian
        )
        state_change = kalman.compute_smoothed_states(linear_model, filtered, adjoints, column_weights)

        if free_count > constant_count:
            observed = np.bincount(groups, (deviations + change) ** 2)[constant_count:]
            expected = np.bincount(groups, 1 - np.square(root).sum(1) + 1e-4)[constant_count:]
            weight_variances = _update_variances(arrays["prior_variance"][constant_count:], observed, expected)
            arrays["prior_variance"][constant_count:] = weight_variances.clip(1e-12, 1e3)
        group_moments = np.einsum("kij,gij->kg", noise_moments, self._noise_bases)
        process_variances = _update_variances(arrays["process_variance"], *group_moments)
        frequency = arrays["angular_frequency"]
        arrays["process_variance"] = process_variances.clip(1e-10 * frequency, 1e3 * frequency)
        arrays["sensor_variance"] = _update_variances(arrays["sensor_variance"], *sensor_moments).clip(1e-8, 1e6)
        return _GaussNewtonStep(float(log_evidence), column_weights[1:], state_change)

    def _apply_step(self, step: _GaussNewtonStep, max_step_size: float) -> float:
        """Return the step size, at which no constant more than doubles. A diffusivity keeps its sign."""
        model = self.model
        count = len(model.constants)
        constants = model.arrays["parameters"][:count]
        state_limit = 1 / max(float(np.quantile(abs(step.state_change), 0.99)), 1e-9)
        constant_limits = np.maximum(abs(constants), 1) / (abs(step.parameter_change[:count]) + 1e-300)
        step_size = min([max_step_size, state_limit, *constant_limits])
        parameters = model.arrays["parameters"] + step_size * step.parameter_change
        for index, name in enumerate(model.constants):
            if _is_diffusivity(model, name):
                parameters[index] = constants[index] * max(parameters[index] / constants[index], _MIN_DIFFUSIVITY_RATIO)
        parameters[:count] = np.clip(parameters[:count], *_get_constant_bounds(model))
        model.arrays["parameters"] = parameters
        self.states = self.states + step_size * step.state_change
        return step_size

    def compute_known_fraction(self) -> float:
        """Return the sum of squares of the known rates, divided by the sum of that and the network's."""
        model = self.model
        known_rates, learned_rates = model.compute_rate_parts(self.times, self.states)
        mask = model.governed_mask[model.learnable_indices]
        known_squares = np.square(np.nan_to_num(known_rates[:, model.learnable_indices] * mask)).sum()
        learned_squares = np.square(np.nan_to_num(learned_rates * mask)).sum()
        return float(known_squares / (known_squares + learned_squares or 1))

    def run(self, max_rounds: int = _MAX_ROUNDS, free_count: float = np.inf) -> float:
        """Fit the first `free_count` parameters and return the log evidence, or raise `FloatingPointError`."""
        previous_evidence = -np.inf
        max_step_size = 1.0
        tolerance = 0.1 + 5e-4 * np.isfinite(self._values).sum()
        for index in range(max_rounds):
            try:
                self._choose_max_substep()
                linearization = self._linearize()
                for _ in range(_VARIANCE_UPDATES_PER_ROUND):
                    step = self._solve_linearization(linearization, free_count)
                evidence = step.log_evidence
            except (np.linalg.LinAlgError, ValueError):
                evidence = np.nan
            if not np.isfinite(evidence):
                raise FloatingPointError("they blow up, or are undefined, near the measurements")
            if evidence < previous_evidence - 1:
                max_step_size = max(max_step_size / 2, _MIN_STEP_SIZE_LIMIT)
            else:
                max_step_size = min(1.5 * max_step_size, 1)
            step_size = self._apply_step(step, max_step_size)
            log.debug("Round %d: evidence %.1f, constants %s.", index + 1, evidence, self.model.constant_values)
            if abs(evidence - previous_evidence) < tolerance and step_size == max_step_size:
                break
            previous_evidence = evidence
        return evidence


def _initialize_pde_fit(model: StateSpaceModel, trajectories: Sequence[TimeSeries]) -> GaussNewtonFit | None:
    """Fit the states and then the constants with the network frozen, from small and from large constants.

    A few sensors say little about spatial derivatives, so a free network could replace the constants.
    """
    count = len(model.constants)
    initial_arrays = model.arrays
    has_no_guess = [model.problem.unknowns[name].guess is None for name in model.constants]
    trials = []
    for factor in (1, _LARGE_CONSTANT_FACTOR) if any(has_no_guess) else (1,):
        model.arrays = arrays = {name: array.copy() for name, array in initial_arrays.items()}
        constants = arrays["parameters"][:count] * np.where(has_no_guess, factor, 1)
        arrays["parameters"][:count] = np.clip(constants, *_get_constant_bounds(model))
        arrays["prior_mean"] = arrays["parameters"].copy()
        fit = GaussNewtonFit(model, trajectories)
        with suppress(FloatingPointError):
            fit.run(max_rounds=2, free_count=0)
            trials.append((fit.run(max_rounds=6, free_count=count), arrays, fit))
    _, model.arrays, best_fit = max(trials, key=lambda trial: trial[0], default=(0, initial_arrays, None))
    return best_fit


def fit_parameters(model: StateSpaceModel, trajectories: Sequence[TimeSeries]) -> GaussNewtonFit:
    """Fit an initialized model. Conservation is enforced only once the states nearly satisfy it."""
    model.use_projection = False
    fit = _initialize_pde_fit(model, trajectories) if model.grid.axes else None
    fit = fit or GaussNewtonFit(model, trajectories)
    fit.run()
    if model.problem.conserved:
        model.use_projection = True
        fit.run(_MAX_ROUNDS // 2)
    return fit


def refit_parameters(model: StateSpaceModel, trajectories: Sequence[TimeSeries]) -> GaussNewtonFit:
    """Continue fitting on more rows. If that diverges, the model keeps its parameters."""
    initial_arrays = {name: array.copy() for name, array in model.arrays.items()}
    fit = GaussNewtonFit(model, trajectories)
    try:
        if model.problem.conserved or model.grid.axes:
            # The states converge first, with more process noise and with the parameters frozen.
            model.use_projection = False
            model.arrays["prior_mean"] = initial_arrays["parameters"].copy()
            model.arrays["process_variance"] += 1e-3 * initial_arrays["angular_frequency"]
            fit.run(max_rounds=3, free_count=0)
            model.use_projection = bool(model.problem.conserved)
            model.arrays["prior_mean"] = initial_arrays["prior_mean"]
        fit.run()
    except FloatingPointError:
        model.arrays = initial_arrays
        model.use_projection = bool(model.problem.conserved)
        fit = GaussNewtonFit(model, trajectories)
    return fit
