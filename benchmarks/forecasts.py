"""`forecast` with and without its equations, over 5 paired seeds. Name the studies to run, or none for all."""

import sys
import time
import warnings

import numpy as np
from common import EXAMPLES_DIRECTORY, format_confidence_interval, get_column, load_or_compute, print_table_row
from physics_data import load_tracked_motion
from scipy.integrate import solve_ivp

import foreknow as fk

SENSORS = (0.4, 1.9, 3.6, 5.1)
BURGERS = {
    "equations": "u_t + u*u_x = nu*u_xx",
    "conditions": "periodic(x)",
    "domain": {"x": [0, "2*pi"]},
    "constants": {"nu": "?"},
}


def select_rows(columns, indices):
    return {name: values[indices] for name, values in columns.items()}


def load_trial(number):
    """The two angles alone. In trial 0 the arms swing, and in trial 1 they whirl."""
    measurements = load_tracked_motion("real_double_pend_h_1", ["o1", "o2"])
    return select_rows(measurements, measurements["trial"] == number)


def load_double_pendulum(number=0):
    """With no test rows given, `compare` holds out the last quarter."""
    return load_trial(number), None


def load_pendulum():
    measurements = load_tracked_motion("real_pend_h_1", ["angle"])
    return select_rows(measurements, slice(400)), select_rows(measurements, slice(400, None))


def simulate_flow_sensors(run_count, seed, times=50):
    """Burgers' equation from random starts, on 128 nodes, with a drag that the stated equation lacks; 2% noise."""
    rng = np.random.default_rng(seed)
    wavenumbers = np.fft.rfftfreq(128, 1 / 128)
    t = 0.08 * np.arange(times)

    def compute_rates(_, u):
        return np.fft.irfft(-0.5j * wavenumbers * np.fft.rfft(u * u) - 0.15 * wavenumbers**2 * np.fft.rfft(u)) - 0.1 * u

    parts = []
    for run in range(run_count):
        start = (
            np.fft.irfft(rng.normal(size=(65, 2)) @ [1, 1j] * 30 * (wavenumbers <= 3) / np.maximum(wavenumbers, 1)) + 1
        )
        modes = np.fft.rfft(solve_ivp(compute_rates, t[[0, -1]], start, t_eval=t, rtol=1e-7, atol=1e-9).y.T) / 64
        readings = (modes @ np.exp(1j * np.outer(wavenumbers, SENSORS))).real - modes[:, :1].real / 2
        parts.append(np.column_stack([np.full(times, run), t, readings + rng.normal(0, 0.01, readings.shape)]))
    return dict(zip(["run", "t", *(f"u(x={x})" for x in SENSORS)], np.vstack(parts).T))


def simulate_flow():
    return simulate_flow_sensors(8, 0), simulate_flow_sensors(8, 1)


STUDIES = {
    "double-pendulum": (load_double_pendulum, EXAMPLES_DIRECTORY / "double_pendulum.toml"),
    "whirling": (lambda: load_double_pendulum(1), EXAMPLES_DIRECTORY / "double_pendulum.toml"),
    "swinging-to-whirling": (lambda: (load_trial(0), load_trial(1)), EXAMPLES_DIRECTORY / "double_pendulum.toml"),
    "flow": (simulate_flow, BURGERS),
    "pendulum": (load_pendulum, EXAMPLES_DIRECTORY / "pendulum.toml"),
    "wrong-double-pendulum": (load_double_pendulum, ["o1_tt = 30*o2 + ?", "o2_tt = -5*o1_t^2 + ?"]),
    "wrong-flow": (simulate_flow, BURGERS | {"equations": "u_t - 2*u_x = nu*u_xx"}),
    "wrong-pendulum": (load_pendulum, "angle_tt = 2*angle - angle_t"),
}


def run_study(name):
    train, test = STUDIES[name][0]()
    equations = STUDIES[name][1]
    start = time.perf_counter()
    result = fk.compare("forecast", train, test=test, equations=equations)
    return {"without": result.scores_without, "with": result.scores_with, "each": (time.perf_counter() - start) / 5}


if __name__ == "__main__":
    warnings.simplefilter("ignore", fk.ForeknowWarning)
    print_table_row(
        "study", "steps", "error without", "error with", "ratio", "coverage without", "coverage with", "seconds a seed"
    )
    for name in sys.argv[1:] or STUDIES:
        result = load_or_compute(f"forecast-{name}", lambda: run_study(name))
        errors = [get_column(result[variant], "relative_error") for variant in ("without", "with")]
        coverages = (
            format_confidence_interval(get_column(result[variant], "coverage_90")) for variant in ("without", "with")
        )
        ratio = format_confidence_interval(np.divide(errors[1], errors[0]))
        print_table_row(
            name,
            result["with"][0]["horizon"],
            *map(format_confidence_interval, errors),
            ratio,
            *coverages,
            result["each"],
        )
