"""Symbolic work is bounded, and grows linearly with the number of sensors."""

import sys

import numpy as np
import pytest
import sympy as sp

import foreknow as fk
from foreknow.physics import SDE, EquationError
from foreknow.physics.dynamics.evolution import build_first_order_system
from foreknow.physics.language.differentiation import differentiate
from foreknow.physics.language.problem import read_problem
from foreknow.physics.language.program import evaluate
from foreknow.physics.language.source import ProblemSource
from foreknow.physics.pinn.measurements import Measurements, read_points

NESTED_SINES = "sin(" * 25 + "{}" + ")" * 25


def test_derivatives_agree_with_sympy():
    rng = np.random.default_rng(0)
    x, y = sp.symbols("x y")
    operations = [sp.Add, sp.Mul, sp.atan2, lambda a, b: (2 + a**2) ** b, lambda a, b: sp.erf(a) / sp.cosh(b)]

    def generate_expression(depth):
        if not depth:
            return [x, y, x / 2, x + 1][rng.integers(4)]
        return operations[rng.integers(len(operations))](generate_expression(depth - 1), generate_expression(depth - 1))

    for _ in range(6):
        expression = generate_expression(3)
        actual, expected = (
            evaluate(e, {"x": 0.3, "y": 0.7}, 1) for e in (differentiate(expression, x), expression.diff(x))
        )
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"equations": [f"u_t = diff({NESTED_SINES.format('u')}, x, 4)"]}, "column 7: .* over 20,000 nodes"),
        ({"equations": ["u_t = (" + "*".join(f"sin(x+{i})" for i in range(300)) + ")_x"]}, "too many"),
        ({"constants": {"a0": "x"} | {f"a{i + 1}": f"sin(a{i})" for i in range(2000)}}, "nested over 120"),
        (
            {
                "equations": [f"u{i}_t = a10" for i in range(100)],
                "constants": {"a0": "x"} | {f"a{i + 1}": f"sin(a{i})*cos(a{i})" for i in range(10)},
            },
            "problem's expressions expand",
        ),
    ],
)
def test_oversized_expressions_are_refused(entries, message):
    with pytest.raises(EquationError, match=message):
        read_problem({"equations": ["u_t = u"], "domain": {"t": [0, 1], "x": [0, 1]}} | entries)


@pytest.mark.parametrize("name", ["sinh", "cosh", "tanh"])
def test_nested_hyperbolic_functions_are_differentiated(name):
    text = f"{name}(0.3*" * 12 + "x" + ")" * 12
    problem = read_problem({"equations": [f"u_x = ({text})_x"], "domain": {"x": [0, 1]}})
    value = 0.5
    expected = 1.0
    for _ in range(12):
        expected *= 0.3 * getattr(np, name)(0.3 * value + 1e-30j).imag / 1e-30
        value = getattr(np, name)(0.3 * value)
    assert evaluate(-problem.equations[0].expression, {"x": 0.5, "u_x": 0.0}, 1) == pytest.approx(expected, 1e-9, 0)


def test_oversized_derived_expressions_are_refused():
    rows = [" + ".join(f"sin(u{i} + {j}*u{j})*u{j}_t" for j in range(14)) + " = 1" for i in range(14)]
    with pytest.raises(EquationError, match="too many"):
        SDE(rows)
    times = np.linspace(0, 1, 30)
    with pytest.raises(EquationError, match="`terms`: multiplied out"):
        fk.discover({"t": times, "a": times**2, "b": times**3}, terms="((a + b)^64 + 1)^64")


def test_a_mass_matrix_is_inverted():
    problem = read_problem(["b_t + c_t = 1", "a*a_t + b_t = 2", "a_t - c_t = b"], is_dynamic=True)
    system = build_first_order_system(problem)
    rates = {
        variable.name: evaluate(rate, {"a": 3.0, "b": 5.0}, 1)[0]
        for variable, rate in zip(system.state_variables, system.rates)
    }
    expected = np.linalg.solve([[0, 1, 1], [3, 1, 0], [1, 0, -1]], [1, 2, 5])
    assert [rates[name] for name in "abc"] == pytest.approx(expected)
    with pytest.raises(EquationError, match="cannot be solved"):
        build_first_order_system(read_problem(["a_t + b_t = 1", "2*a_t + 2*b_t = a"], is_dynamic=True))


def count_calls_to_read_sensors(sensor_count):
    sensors = "".join(f's{index} = "u(x={index / sensor_count})"\n' for index in range(sensor_count))
    columns = {"t": np.arange(3.0)} | {f"s{index}": np.ones(3) for index in range(sensor_count)}
    call_count = 0

    def count_call(*_):
        nonlocal call_count
        call_count += 1

    sys.setprofile(count_call)
    try:
        source = ProblemSource.from_input(
            f'equations = ["u_t = u_xx"]\n[domain]\nt = [0, 2]\nx = [0, 1]\n[sensors]\n{sensors}'
        )
        table = read_points(columns, source.axes, source.identifiers)
        assert len(Measurements(read_problem(source, list(table.cells)), table).sensors) == sensor_count
    finally:
        sys.setprofile(None)
    return call_count


def test_sensors_are_read_in_linear_work():
    count_calls_to_read_sensors(2)
    assert count_calls_to_read_sensors(300) < 12 * count_calls_to_read_sensors(30)
