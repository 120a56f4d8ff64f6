"""The Kalman smoother and the Jacobians of the dynamics, against dense and numerical references."""

import numpy as np
from scipy import linalg

from foreknow.physics.dynamics import kalman
from foreknow.physics.language.source import ProblemSource
from foreknow.tasks.forecasting.dataset import TimeSeries
from foreknow.tasks.forecasting.initialization import initialize_arrays
from foreknow.tasks.forecasting.model import build_state_space_model


def test_smoother_agrees_with_the_joint_gaussian():
    rng = np.random.default_rng(0)
    time_count = 6
    state_size = 2
    missing_row = 2
    is_first = np.arange(time_count) % 4 == 0
    transitions = rng.normal(size=(time_count, state_size, state_size))
    model = kalman.LinearGaussianModel(is_first, transitions, rng.normal(size=(time_count, 1, state_size)))
    shifts = rng.normal(size=(time_count, state_size, 1))
    observations = rng.normal(size=(time_count, 1, 1))
    observations[missing_row] = np.nan
    noise_covariances = np.tile(0.5 * np.eye(state_size), (time_count, 1, 1))
    filtered = kalman.run_filter(model, shifts, noise_covariances, observations, np.array([0.3]))
    adjoints, _, sensor_moments = kalman.run_smoother(model, filtered, transitions)
    states = kalman.compute_smoothed_states(model, filtered, adjoints, np.ones(1))

    lagged_transitions = np.roll(linalg.block_diag(*transitions * ~is_first[:, None, None]), -state_size, 1)
    propagator = np.linalg.inv(np.eye(time_count * state_size) - lagged_transitions)
    observation_matrix = np.delete(linalg.block_diag(*model.observation_matrices), missing_row, 0)
    mean = propagator @ shifts.ravel()
    covariance = 0.5 * propagator @ propagator.T
    precision = np.linalg.inv(observation_matrix @ covariance @ observation_matrix.T + 0.3 * np.eye(time_count - 1))
    weights = precision @ (np.delete(observations, missing_row) - observation_matrix @ mean)
    np.testing.assert_allclose(states.ravel(), mean + covariance @ observation_matrix.T @ weights)
    np.testing.assert_allclose(sensor_moments.ravel(), [weights @ weights, precision.trace()])


def test_jacobians_agree_with_finite_differences():
    problem = {
        "equations": ["u_t = a*u_xx - u*w_x", "w_tt = b*sin(u) + ?"],
        "constants": {"a": "?", "b": "?"},
        "conditions": ["u(x=0) = sin(t)", "u_x(x=1) = -u(x=1)"],
        "domain": {"x": [0, 1]},
    }
    rng = np.random.default_rng(0)
    times = 0.2 * np.arange(40)
    model = build_state_space_model(ProblemSource.from_input(problem), ["u(x=0.4)"], 8)
    initialize_arrays(model, [TimeSeries(times, np.cos(times)[:, None])], 0.2, 1.0, seed=0, prior_variance=1.0)
    parameters = model.arrays["parameters"] + 0.1 * rng.normal(size=len(model.arrays["parameters"]))
    states, state_direction = 0.1 * rng.normal(size=(2, 3, model.state_size))
    parameter_direction = rng.normal(size=len(parameters))

    def compute_shifted_rates(step):
        model.arrays["parameters"] = parameters + step * parameter_direction
        return model.compute_rates(times[:3], states + step * state_direction)

    expected = (compute_shifted_rates(1e-6) - compute_shifted_rates(-1e-6)) / 2e-6
    model.arrays["parameters"] = parameters
    state_jacobian, parameter_jacobian = model.compute_jacobians(times[:3], states)
    actual = (state_jacobian @ state_direction[..., None])[..., 0] + parameter_jacobian @ parameter_direction
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
