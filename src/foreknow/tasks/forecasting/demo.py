"""The demo's data and knowledge: a pendulum that is measured at a small amplitude, and forecast at a large one."""

import numpy as np
from scipy.integrate import solve_ivp

EQUATIONS = """\
equations = ["angle_tt = -g*sin(angle) + ?"]

[constants]
g = "?"
"""
_GRAVITY = 9.8
_DRAG = 0.03
_TIME_STEP = 0.1
_NOISE_STD = 0.02


def _simulate_rows(initial_angle: float, row_count: int, seed: int) -> list[dict[str, float]]:
    """Return noisy angles of a pendulum with quadratic drag, which `EQUATIONS` leaves out."""

    def compute_rates(_: float, state: np.ndarray) -> list[float]:
        angle, velocity = state
        return [velocity, -_GRAVITY * np.sin(angle) - _DRAG * velocity * abs(velocity)]

    times = _TIME_STEP * np.arange(row_count)
    angles = solve_ivp(compute_rates, (0, times[-1]), [initial_angle, 0], t_eval=times, rtol=1e-8).y[0]
    angles += np.random.default_rng(seed).normal(0, _NOISE_STD, row_count)
    return [{"t": time, "angle": angle} for time, angle in zip(times.tolist(), angles.tolist())]


def simulate_pendulum() -> tuple[list[dict[str, float]], list[dict[str, float]]]:
    """Return training and test rows for `compare("forecast", training_rows, equations=EQUATIONS, test=test_rows)`."""
    return _simulate_rows(1.2, row_count=120, seed=0), _simulate_rows(2.6, row_count=70, seed=1)
