"""A Kalman filter and smoother that carries sensitivities to the parameters as additional columns of the mean.

For a linear model, the innovations then form a linear regression on the parameters, which gives their posterior and the
evidence exactly. The smoother gives the derivative of the evidence with respect to each variance. The kernels are
explicit loops, because numba compiles array expressions ten times more slowly.
"""

from typing import NamedTuple

import numpy as np

from foreknow.kernels.jit import compile_kernel


class LinearGaussianModel(NamedTuple):
    """The model x_t = transitions_t x_(t−1) + shift + noise, y_t = observation_matrices_t x_t + error.

    The transition is omitted where `is_first` is set, which starts a new trajectory.
    """

    is_first: np.ndarray
    transitions: np.ndarray
    observation_matrices: np.ndarray


class FilterResult(NamedTuple):
    innovations: np.ndarray
    """`(times, sensors, columns)`."""
    precisions: np.ndarray
    """The inverse innovation variances, which are 0 for missing observations."""
    gains: np.ndarray
    means: np.ndarray
    covariances: np.ndarray


@compile_kernel
def _add_outer(out: np.ndarray, left: np.ndarray, right: np.ndarray, factor: float) -> None:
    for i in range(len(left)):
        weight = factor * left[i]
        for j in range(len(right)):
            out[i, j] += weight * right[j]


@compile_kernel
def _add_weighted_rows(out: np.ndarray, weights: np.ndarray, rows: np.ndarray, factor: float) -> None:
    for i in range(len(weights)):
        weight = factor * weights[i]
        for j in range(len(out)):
            out[j] += weight * rows[i, j]


@compile_kernel
def _compute_dot(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@compile_kernel
def _add_propagated_covariance(out: np.ndarray, transition: np.ndarray, symmetric: np.ndarray) -> None:
    propagated = np.dot(np.dot(transition, symmetric), transition.T)
    for i in range(len(out)):
        for j in range(len(out)):
            out[i, j] += (propagated[i, j] + propagated[j, i]) / 2


@compile_kernel
def _run_filter_kernel(model: LinearGaussianModel, sensor_variances: np.ndarray, out: FilterResult) -> None:
    means = out.means
    covariances = out.covariances
    for t in range(len(means)):
        mean = means[t]
        covariance = covariances[t]
        if not model.is_first[t]:
            propagated = np.dot(model.transitions[t], means[t - 1])
            for i in range(mean.shape[0]):
                for j in range(mean.shape[1]):
                    mean[i, j] += propagated[i, j]
            _add_propagated_covariance(covariance, model.transitions[t], covariances[t - 1])
        for sensor in range(len(sensor_variances)):
            innovation = out.innovations[t, sensor]
            gain = out.gains[t, sensor]
            observation_row = model.observation_matrices[t, sensor]
            if innovation[0] == innovation[0]:
                _add_weighted_rows(gain, observation_row, covariance, 1.0)
                _add_weighted_rows(innovation, observation_row, mean, -1.0)
                out.precisions[t, sensor] = precision = 1 / (
                    abs(_compute_dot(observation_row, gain)) + sensor_variances[sensor]
                )
                _add_outer(mean, gain, innovation, precision)
                _add_outer(covariance, gain, gain, -precision)


def run_filter(
    model: LinearGaussianModel,
    shifts: np.ndarray,
    noise_covariances: np.ndarray,
    observations: np.ndarray,
    sensor_variances: np.ndarray,
) -> FilterResult:
    """Run the filter. Column 0 of `observations` is NaN where a measurement is missing."""
    out = FilterResult(
        observations.copy(),
        np.zeros(observations.shape[:2]),
        np.zeros(model.observation_matrices.shape),
        shifts.copy(),
        noise_covariances.copy(),
    )
    _run_filter_kernel(model, sensor_variances, out)
    out.innovations[out.precisions == 0] = 0
    return out._replace(gains=out.gains * out.precisions[..., None])


@compile_kernel
def _run_smoother_kernel(
    model: LinearGaussianModel,
    filtered: FilterResult,
    adjoints: np.ndarray,
    informations: np.ndarray,
    expected: np.ndarray,
) -> None:
    for t in range(len(adjoints) - 1, -1, -1):
        adjoint = adjoints[t]
        information = informations[t]
        for sensor in range(expected.shape[1] - 1, -1, -1):
            if filtered.precisions[t, sensor] > 0:
                error = filtered.innovations[t, sensor]
                gain = filtered.gains[t, sensor]
                observation_row = model.observation_matrices[t, sensor]
                information_gain = np.zeros(len(adjoint))
                _add_weighted_rows(information_gain, gain, information, 1.0)
                _add_weighted_rows(error, gain, adjoint, -1.0)
                expected[t, sensor] = filtered.precisions[t, sensor] + _compute_dot(gain, information_gain)
                _add_outer(adjoint, observation_row, error, 1.0)
                _add_outer(information, observation_row, observation_row, expected[t, sensor])
                _add_outer(information, observation_row, information_gain, -1.0)
                _add_outer(information, information_gain, observation_row, -1.0)
        if not model.is_first[t]:
            np.dot(model.transitions[t], adjoint, adjoints[t - 1])
            _add_propagated_covariance(informations[t - 1], model.transitions[t], information)


def run_smoother(
    model: LinearGaussianModel, filtered: FilterResult, noise_jacobians: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run the smoother's backward pass.

    Column 0 of the innovations is evaluated at the parameter mean, and the other columns along a square root of the
    parameter covariance.

    Returns:
        The adjoints r_t, for which the smoothed process noise is noises_t r_t; the observed and expected second moments
            of the process noise; and those of each sensor's error.
    """
    errors = filtered.innovations * filtered.precisions[..., None]
    expected = np.zeros(filtered.precisions.shape)
    adjoints = np.zeros((*model.transitions.shape[:2], errors.shape[2]))
    informations = np.zeros(model.transitions.shape)
    transposed = model._replace(transitions=model.transitions.swapaxes(1, 2).copy())
    _run_smoother_kernel(transposed, filtered._replace(innovations=errors), adjoints, informations, expected)
    noise_input = noise_jacobians.swapaxes(1, 2) * ~model.is_first[:, None, None]
    smoothed_noise = (noise_input @ adjoints[..., :1])[..., 0]
    curvatures = informations - adjoints[..., 1:] @ adjoints[..., 1:].swapaxes(1, 2)
    error_statistics = np.array([errors[..., 0] ** 2, expected - np.square(errors[..., 1:]).sum(2)]).sum(1)
    return (
        adjoints[..., 0],
        np.array([smoothed_noise.T @ smoothed_noise, (noise_input @ curvatures @ noise_jacobians).sum(0)]),
        error_statistics,
    )


def compute_smoothed_states(
    model: LinearGaussianModel, filtered: FilterResult, adjoints: np.ndarray, column_weights: np.ndarray
) -> np.ndarray:
    """Return the smoothed states, with the columns of the mean combined by `column_weights`."""
    next_adjoints = np.roll(
        model.transitions.swapaxes(1, 2) @ adjoints[..., None] * ~model.is_first[:, None, None], -1, 0
    )
    return filtered.means @ column_weights + (filtered.covariances @ next_adjoints)[..., 0]
