import numpy as np
import pytest
import sympy as sp
import torch

from foreknow.physics import EquationError
from foreknow.physics.language.conditions import check_condition_conflicts, check_condition_count
from foreknow.physics.language.problem import read_problem
from foreknow.physics.language.program import ExpressionProgram, evaluate
from foreknow.physics.language.symbols import Jet, collect_jets, collect_names, compute_total_derivative
from foreknow.physics.pinn.ansatz import build_ansatz, get_output_jet

BOX = {"t": [0, 1], "x": [-1, 2]}


def build_problem(equations, conditions=(), domain=BOX, **other_entries):
    return read_problem({"equations": equations, "conditions": conditions, "domain": domain, **other_entries})


@pytest.mark.parametrize(
    ("text", "value"),
    [("-2^2", -4), ("2^3^2", 512), ("2**-1", 0.5), ("8/4/2", 1), ("1 - 2 - 3", -4), ("1e-3*2", 0.002),
     ("max(x, 1) + min(x, 1)", 1.5), ("(x < 1) * 3", 3), ("abs(-x)", 0.5), ("diff(x^3, x, 2)", 3), ("(x^2)_x", 1)],
)  # fmt: skip
def test_arithmetic(text, value):
    expression = build_problem(f"{text} = u_t").equations[0].expression
    assert evaluate(expression, {"x": np.array([0.5]), "u_t": 0.0}, 1) == pytest.approx(value)


def test_spellings_of_a_derivative_agree():
    spellings = ["u_txx", "u_xtx", "(u_xx)_t", "diff(u, x, 2, t)", "laplace(u')"]
    assert {build_problem(f"{text} = 0").equations[0].expression for text in spellings} == {Jet("u", "txx")}


def test_a_coefficient_field_varies_only_along_its_axes():
    problem = build_problem("(k(x)*u)_t = (k*u_x)_x", constants={"k": "?"})
    assert {jet.name for jet in collect_jets(problem.equations[0].expression)} == {"k", "k_x", "u_t", "u_x", "u_xx"}


def test_numpy_and_torch_agree_with_sympy():
    x = sp.Symbol("x")
    expression = sp.sin(x) ** -2 * sp.exp(x / 3) + sp.atan2(x, 2) - sp.erf(x) * sp.sqrt(x) + 2**x
    program = ExpressionProgram.from_expressions([expression])
    expected = float(expression.subs(x, 0.7))
    assert program({"x": np.array(0.7)})[0] == pytest.approx(expected)
    assert program({"x": torch.tensor(0.7)}, tensors=True)[0].item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("u_t = nuu*u_xx", r"line 2, column 21: unknown symbol 'nuu'. Did you mean 'nu'"),
        ("u_t = nu*u_xz", "not made of the axes.*Did you mean 'u_xx?'"),
        ("u_t = sinn(u)", "Did you mean 'sin'"),
        ("u_t = 2u", "column 22: an operator is missing"),
        ("u_t = (u + 1", "not closed"),
        ("u_t = u +* 2", "column 24: a number or a name"),
        ("u_t = u_xxxxx", "fourth order"),
        ("u_t = 1/0", "not a finite"),
        ("u_t = 9^9^9^9", "not a finite"),
        ("u_t = exp(exp(exp(99)))", "not a finite"),
        ("u_t = " + "sin(" * 200 + "u" + ")" * 200, "nested"),
        ("u_t = __import__('os').getcwd()", "no meaning"),
        ("u_t = u.__class__", "no meaning"),
        ("u_t = eval(u)", "unknown function"),
    ],
)
def test_errors_have_a_source_location(tmp_path, equation, message):
    path = tmp_path / "p.toml"
    path.write_text(f'# A test\nequations = ["{equation}"]\n[domain]\nt = [0, 1]\nx = [0, 1]\n[constants]\nnu = 1')
    with pytest.raises(EquationError, match=message):
        read_problem(path)


def test_cyclic_and_exponential_definitions_are_refused():
    with pytest.raises(EquationError, match="defined by each other"):
        build_problem("u_t = a", constants={"a": "b", "b": "a + 1"})
    doubling = {f"a{n + 1}": f"sin(a{n}) * cos(a{n})" for n in range(40)}
    with pytest.raises(EquationError, match="too many"):
        build_problem("u_t = a40", constants={"a0": "x"} | doubling)


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        (["u(x=2) = 0", "u(x=2) = 1"], r"clash: 'u\(x=2\) = 0'.*'u\(x=2\) = 1'"),
        (["u(boundary) = 0", "2*u(x=2) = t"], "clash"),
        (["periodic(x)", "u(x=-1) = 0", "u(x=2) = 1"], "clash"),
        (["u(x=3) = 0"], "x=3 is outside the domain"),
        (["u(boundary) = 0"], r"along t.*u\(t=0\)"),
        (["u(t=0) = 0", "u(x=-1) = 0"], r"along x.*u\(x=2\)"),
    ],
)
def test_conflicting_or_missing_conditions_are_refused(conditions, message):
    with pytest.raises(EquationError, match=message):
        problem = build_problem("u_t = u_xx", conditions)
        check_condition_conflicts(problem)
        check_condition_count(problem)


def test_a_discontinuity_at_a_corner_is_not_a_conflict():
    problem = build_problem("u_t = u_xx", ["u(t=0) = 1", "u(x=-1) = 0", "u(x=2) = 1"])
    assert [dict(corner.site) for corner in check_condition_conflicts(problem)] == [{"t": 0, "x": -1}]
    assert [condition.text.text for condition in build_ansatz(problem, problem.conditions).soft] == ["u(t=0) = 1"]


@pytest.mark.parametrize(
    ("equation", "conditions", "domain"),
    [
        ("u_tt = u_xx", ["u(t=0) = x^2", "u_t(t=0) = x", "u(x=-1) = 1 - t", "u(x=2) = 4 + 2*sin(t)"], BOX),
        ("u_xxxx = 1", ["u(x=0) = 1", "u_x(x=0) = 2", "u(x=3) = -1", "u_n(x=3) = 5"], {"x": [0, 3]}),
        ("laplace(u) = 1", ["u(boundary) = x*exp(y)"], {"x": [0, 1], "y": [1, 3]}),
        ("laplace(u) = 1", ["u(boundary) = x*y"], {"disc": {"centre": [1, 2], "radius": 0.5}}),
    ],
)
def test_conditions_hold_whatever_the_network(equation, conditions, domain):
    problem = build_problem(equation, conditions, domain)
    ansatz = build_ansatz(problem, problem.conditions)
    field = ansatz.fields["u"].xreplace({get_output_jet("u"): sp.cos(sum(map(sp.Symbol, problem.domain.bounds)))})
    assert not ansatz.soft
    for expression, _, site in problem.conditions:
        substituted = expression.xreplace(
            {jet: compute_total_derivative(field, jet.along) for jet in collect_jets(expression)}
        )
        values = dict.fromkeys(collect_names(substituted), 0.7) | problem.domain.sample(
            20, np.random.default_rng(0), site
        )
        assert abs(evaluate(substituted, values, 20)).max() < 1e-12
