import time

import numpy as np
import pytest
import torch
from paths import ROOT_DIRECTORY

from foreknow.numerics import second_order
from foreknow.physics import Residual
from foreknow.physics.language.problem import read_problem
from foreknow.physics.pinn.compiled_problem import CompiledProblem, SolverOptions
from foreknow.physics.pinn.fit import SubdomainFit
from foreknow.physics.scales import estimate_scales
from foreknow.tasks.pde_solving.model import Solution

PROBLEM = {
    "equations": ["u_t + a*u*v_xxx = (k*u_x)_x + u_xxyy", "v_ty = sin(u) + b*v_yyyy"],
    "conditions": ["u(t=0) = b*x", "v(x=0) = 2*v_x(x=3)", "periodic(y)"],
    "domain": {"t": [0, 1], "x": [0, 3], "y": [-2, 2]},
    "constants": {"a": {"guess": 0.3}, "b": {"guess": -2}, "k": {"of": ["x"], "guess": 1, "min": 0}},
}


def build_fit(problem, **options):
    parsed = read_problem(problem)
    compiled = CompiledProblem(parsed, parsed.conditions, SolverOptions(**options))
    return SubdomainFit(compiled, estimate_scales(parsed, parsed.domain, {}), np.random.default_rng(0))


@pytest.fixture(scope="module")
def fit():
    fit = build_fit(PROBLEM, width=4, depth=2, points=12)
    fit.vector[2:] += 0.3 * fit.rng.normal(size=len(fit.vector) - 2)
    return fit


def test_taylor_derivatives_agree_with_autograd(fit):
    residual = Residual(PROBLEM).double()
    solution = Solution.from_fits([fit], {})
    points = residual.sample(9)
    actual = fit.evaluate(fit.residual_terms[0].expressions, dict(zip("txy", points.detach().numpy().T)))
    np.testing.assert_allclose(actual.T, residual(solution(points), points).detach(), rtol=1e-9)


def test_jacobian_and_gradient_agree_with_differences(fit):
    least_squares = fit.build_least_squares(fit.resample())
    direction = fit.rng.normal(size=len(fit.vector))
    forward_residuals, backward_residuals = (
        least_squares.compute_residuals(fit.vector + step * direction) for step in (1e-6, -1e-6)
    )
    jacobian = least_squares.compute_jacobian(fit.vector)
    np.testing.assert_allclose(
        jacobian @ direction, (forward_residuals - backward_residuals) / 2e-6, rtol=1e-5, atol=1e-8
    )
    np.testing.assert_allclose(
        least_squares.compute_gradient(fit.vector)[1], least_squares.compute_residuals(fit.vector) @ jacobian, atol=1e-9
    )


def test_scales_come_from_a_dominant_balance():
    parsed = read_problem(ROOT_DIRECTORY / "examples/orbit.toml")
    scales = estimate_scales(parsed, parsed.domain.slice_axis("t", 0, 1), {}).scale
    assert all(0.1 < scale < 10 for scale in scales.values())


def test_a_network_past_the_second_order_limit_still_trains():
    fit = build_fit({"equations": "u_t = -u", "conditions": "u(0) = 1", "domain": {"t": [0, 1]}}, width=70, points=50)
    assert len(fit.vector) > second_order.MAX_WEIGHTS
    fit.train(1e-3, time.monotonic() + 60, max_rounds=1)
    assert fit.evaluate_fields({"t": np.array([1.0])}).item() == pytest.approx(np.exp(-1), abs=1e-3)


def test_residual_is_zero_on_a_solution_and_fits_a_constant():
    heat = {"equations": "u_t = k*u_xx", "conditions": ["u(t=0) = sin(x)", "periodic(x)"]}
    heat |= {"domain": {"t": [0, 1], "x": [0, "2*pi"]}}

    def compute_exact_solution(points):
        return torch.exp(-0.3 * points[:, :1]) * torch.sin(points[:, 1:])

    assert Residual(heat, constants={"k": 0.3}).loss(compute_exact_solution) < 1e-10
    assert Residual(heat, constants={"k": 0.3}).loss(lambda points: 2 * compute_exact_solution(points)) > 0.1
    residual = Residual(heat, constants={"k": {"guess": 1, "min": 0}})
    optimizer = torch.optim.SGD(residual.parameters(), 1.0)
    points = residual.sample(64)
    for _ in range(40):
        optimizer.zero_grad()
        residual.penalty(compute_exact_solution(points), inputs=points).mean().backward()
        optimizer.step()
    assert residual.constants["k"] == pytest.approx(0.3, abs=1e-4)


def test_a_learned_confidence_is_the_precision_of_the_residual():
    residual = Residual("u_t = 0", axes="t", confidence="?")
    points = torch.rand(8, 1, requires_grad=True)
    optimizer = torch.optim.SGD([residual.log_precision], 1.0)
    for _ in range(40):
        optimizer.zero_grad()
        residual.penalty(0.5 * points, inputs=points).mean().backward()
        optimizer.step()
    assert residual.log_precision.exp().item() == pytest.approx(4, rel=1e-3)
