import json
from pathlib import Path

import numpy as np
import pytest
from paths import STORED_DIRECTORY
from scipy.optimize import curve_fit

import foreknow as fk
from foreknow.cli import main
from foreknow.physics.pinn import compiled_problem
from foreknow.tasks.pde_solving.task import DivergenceError
from foreknow.tasks.registry import get_task

DECAY = {"equations": "u_t = -k*u", "conditions": "u(t=0) = A", "domain": {"t": [0, 2]}}
TIMES = np.linspace(0, 2, 40)
MEASUREMENTS = {"t": TIMES, "u": 3 * np.exp(-1.5 * TIMES) + np.random.default_rng(0).normal(0, 0.05, 40)}
SMALL_NETWORK = {"width": 8, "depth": 2}


@pytest.fixture(autouse=True)
def raise_target_error(monkeypatch):
    """Runs end at an error, not at a time, so that a slow machine gives the same result."""
    monkeypatch.setattr(compiled_problem, "TARGET_ERROR", 1e-4)


@pytest.mark.parametrize("unit", [1, 1e6, 1e-6])
def test_heat_in_any_units(unit):
    problem = {"equations": "T_t = a*T_xx", "domain": {"t": [0, 1 / unit], "x": [0, unit]}}
    problem["conditions"] = [f"T(t=0) = {unit}*(300 + cos(pi*x/{unit}))", "T_n(boundary) = 0"]
    solution = fk.solve(problem | {"constants": {"a": 0.1 * unit**3}}, **SMALL_NETWORK)
    t, x = np.random.default_rng(0).random((2, 50))
    actual = solution.at({"t": t / unit, "x": x * unit})["T"] / unit - 300
    assert abs(actual - np.cos(np.pi * x) * np.exp(-0.1 * np.pi**2 * t)).max() < 2e-4
    assert solution.report["converged"]


def test_a_disc_with_a_robin_condition():
    problem = {"equations": "laplace(u) = -4", "conditions": "u(boundary) + u_n(boundary) = 2*x - 2"}
    solution = fk.solve(problem | {"domain": {"disc": {"radius": 1}}}, **SMALL_NETWORK)
    assert solution.at({"x": 0.5, "y": -0.2})["u"] == pytest.approx(1.21, abs=1e-3)
    with pytest.raises(fk.ForeknowError, match="row 2: x = 0.8, y = 0.8 is outside"):
        solution.predict([{"x": 0, "y": 0}, {"x": 0.8, "y": 0.8}])


def test_windows_conserve_the_energy_of_an_oscillation(tmp_path):
    problem = {"equations": "x'' = -x", "conditions": ["x(0) = 1", "x'(0) = 0"], "conserved": "x^2 + x_t^2"}
    solution = fk.solve(problem | {"domain": {"t": [0, 15]}}, out=tmp_path / "model")
    assert solution.report["windows"] > 1
    assert solution.report["drift"]["x^2 + x_t^2"] < 1e-5
    t = np.linspace(0, 15, 99)
    assert fk.load(tmp_path / "model").evaluate({"t": t, "x": np.cos(t)})["max_error"] < 1e-5


def test_a_window_ends_where_a_forcing_jumps():
    solution = fk.solve({"equations": "u_t = (t > 1) - u", "conditions": "u(0) = 0", "domain": {"t": [0, 3]}})
    assert solution.at({"t": [1, 2]})["u"] == pytest.approx([0, 1 - np.exp(-1)], abs=1e-5)


def test_intervals_are_those_of_least_squares_on_the_exact_solution():
    actual = fk.solve(DECAY | {"constants": {"k": "?", "A": "?"}}, MEASUREMENTS).report["constants"]
    expected_values, covariance = curve_fit(lambda t, k, a: a * np.exp(-k * t), MEASUREMENTS["t"], MEASUREMENTS["u"])
    for entry, value, error in zip(actual.values(), expected_values, np.sqrt(covariance.diagonal())):
        assert entry["value"] == pytest.approx(value, abs=0.05 * error)
        assert np.ptp(entry["interval"]) / 2 == pytest.approx(2.024 * error, rel=0.03)


@pytest.mark.parametrize(
    ("equation", "constants", "message"),
    [
        ("u_t = -k*A*c*u", {"k": "?", "c": "?", "A": 3}, "k, c cannot be told apart"),
        ("u_t = -k", {"k": "?", "A": 3}, "not at random"),
        ("u_t = -k*u", {"k": {"min": 0, "max": 1.45}, "A": 3}, "stopped at its bound, 1.45"),
    ],
)
def test_unreliable_estimates_cause_a_warning(equation, constants, message):
    with pytest.warns(fk.ForeknowWarning, match=message):
        fk.solve(DECAY | {"equations": equation, "constants": constants}, MEASUREMENTS)


def test_a_coefficient_field_and_a_measured_forcing():
    problem = {"equations": "u_t = k(t)*f", "domain": {"t": [0, 2]}, "constants": {"k": "?"}}
    u = TIMES**2 / 2 + TIMES**3 / 3 + TIMES + TIMES**2 / 2 + np.random.default_rng(0).normal(0, 1e-3, 40)
    solution = fk.solve(problem, {"t": TIMES, "u": u, "f": 1 + TIMES})
    np.testing.assert_allclose(solution.at({"t": TIMES[5:-5]})["k"], 1 + TIMES[5:-5], rtol=0.01)


def test_sensors_replace_boundary_and_initial_conditions():
    problem = {"equations": "u_t = a*u_xx", "conditions": ["u(x=0) = top"], "domain": {"t": [0, 2], "x": [0, 1]}}
    problem |= {"constants": {"a": "?"}, "sensors": {"low": "u(x=1)"}}
    rng = np.random.default_rng(0)
    positions = {"top": 0, "u(x=0.3)": 0.3, "x=0.6": 0.6, "low": 1}
    data = {name: np.exp(-x) * np.sin(2 * TIMES - x) + rng.normal(0, 5e-3, 40) for name, x in positions.items()}
    solution = fk.solve(problem, {"Time (s)": TIMES} | data, **SMALL_NETWORK)
    assert solution.constants["a"] == pytest.approx(1, rel=0.05)
    assert len(solution.report["sensors"]) == 4


def test_a_blow_up_is_an_error_with_the_model_so_far(tmp_path, monkeypatch):
    monkeypatch.setattr("foreknow.physics.pinn.marching._MIN_WINDOW_FRACTION", 1e-3)
    monkeypatch.setattr("foreknow.physics.pinn.marching._TRIAL_ROUNDS", 4)
    with pytest.raises(DivergenceError, match=r"near t = (0\.99|1)"):
        fk.solve({"equations": "u_t = u^2", "conditions": "u(0) = 1", "domain": {"t": [0, 2]}}, out=tmp_path / "m")
    assert fk.load(tmp_path / "m").predict({"t": [0.5]})[0]["prediction"]["u"] == pytest.approx(2, abs=1e-4)


def test_an_impossible_problem_does_not_converge():
    problem = {"equations": "u_x = 0", "conditions": ["u(0) = 0", "u(1) = 1"], "domain": {"x": [0, 1]}}
    with pytest.warns(fk.ForeknowWarning, match="did not converge"):
        assert not fk.solve(problem, seconds=0.3).report["converged"]


@pytest.mark.parametrize(
    ("changes", "data", "message"),
    [
        ({"constants": {"k": "?", "A": 1}}, None, "Add `data`"),
        ({"constants": {"k": "?", "A": 1}}, {"t": [1, 5], "u": [1, 2]}, "row 2: t = 5 is outside"),
        ({"constants": {"k": "?", "A": 1}}, {"t": [1], "w": [1]}, "No column"),
        (
            {"equations": "m*u_t = -k*u", "constants": {"k": "?", "m": "?", "A": 1}},
            MEASUREMENTS,
            "k, m cannot be told apart",
        ),
        ({"constants": {"k": "log(t - 1)", "A": 1}}, None, "undefined at t = 0"),
    ],
)
def test_invalid_input_is_refused(changes, data, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.solve(DECAY | changes, data)


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("p.toml").write_text('equations = ["u_t = -u"]\nconditions = ["u(t=0) = 1"]\n[domain]\nt = [0, 1]')
    Path("points.csv").write_text("Points\n\nT;note\n0,5;a\n1;b\n")
    for arguments in (["solve", "p.toml", "--out", "m"], ["predict", "m", "points.csv", "--json"]):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Converged")
    assert Path("m/solution.png").is_file()
    assert [json.loads(line)["prediction"]["u"] for line in lines[-2:]] == pytest.approx(np.exp([-0.5, -1]), abs=1e-5)


def test_format_1_model_predicts_as_before_and_after_saving(tmp_path):
    stored = fk.load(STORED_DIRECTORY / "format-1-solve")
    stored.save(tmp_path / "model")
    for solution in (stored, fk.load(tmp_path / "model")):
        rows = solution.predict({"t": [0.1, 0.9], "x": [1.0, 4.0]})
        assert [row["prediction"]["u"] for row in rows] == pytest.approx(
            [0.7613935103082419, -0.307692223354234], rel=1e-9
        )
        assert solution.report["exact_conditions"] == ["u(t=0) = sin(x)", "periodic(x)"]


def test_report_lists_drifts_and_constants():
    report = {"converged": False, "seconds": 2.5, "windows": 2, "residual": 0.03, "conditions_missed_by": 0.0}
    constants = {
        "k": {"value": 1.5, "interval": [1.25, 1.75], "identified": True},
        "c": {"value": -2.0, "interval": None, "identified": False},
    }
    assert get_task("solve").format_report(report | {"drift": {"x^2": 1e-6}, "constants": constants}).splitlines() == [
        "Did not converge in 2.5 s, with 2 windows. On fresh points the relative residual is 3.0e-02, and the "
        "conditions hold to 0.0e+00.",
        "x^2 drifts by 1.0e-06.",
        "value  95% interval  constant",
        "  1.5  1.25 to 1.75  k",
        "   -2          none  c (not identifiable)",
    ]
