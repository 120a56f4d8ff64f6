"""Second-order optimizers for nonlinear least squares in float64."""

import time
from typing import Protocol

import numpy as np
from scipy import linalg, optimize

MAX_WEIGHTS = 4000
MAX_JACOBIAN_ENTRIES = 80_000_000
"""Above either limit, a Levenberg-Marquardt step needs too much memory, and L-BFGS is used."""
_FINITE_DIFFERENCE_STEP = 0.1
_MAX_ACCELERATION_RATIO = 1.5
_MAX_ATTEMPTS = 12
_LBFGS_ITERATIONS_PER_STEP = 25


class LeastSquares(Protocol):
    """The cost ½|residuals|² + ½|ridge · (vector − center)|², with `vector` bounded by `low` and `high`."""

    ridge: np.ndarray
    center: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def row_count(self) -> int: ...

    def compute_residuals(self, vector: np.ndarray) -> np.ndarray: ...

    def compute_jacobian(self, vector: np.ndarray) -> np.ndarray: ...

    def compute_gradient(self, vector: np.ndarray) -> tuple[float, np.ndarray]: ...


def fits_in_memory(problem: LeastSquares) -> bool:
    return len(problem.low) <= MAX_WEIGHTS and problem.row_count * len(problem.low) <= MAX_JACOBIAN_ENTRIES


def _compute_cost(problem: LeastSquares, vector: np.ndarray, residuals: np.ndarray) -> float:
    return float(residuals @ residuals + np.square(problem.ridge * (vector - problem.center)).sum()) / 2


class SecondOrderOptimizer:
    """Levenberg-Marquardt with geodesic acceleration; L-BFGS where the Jacobian is too large to hold.

    The damping lasts from call to call, so the problem's points may change in between.
    """

    def __init__(self) -> None:
        self.damping = 1e-1
        self.step_count = 0
        self.cost = np.inf

    def minimize(self, problem: LeastSquares, vector: np.ndarray, steps: int, deadline: float) -> np.ndarray:
        """Return a vector of no higher cost, after `steps` iterations or at the `time.monotonic` value `deadline`."""
        with np.errstate(all="ignore"):
            if not fits_in_memory(problem):
                return self._run_lbfgs(problem, vector, _LBFGS_ITERATIONS_PER_STEP * steps, deadline)
            residuals = problem.compute_residuals(vector)
            self.cost = _compute_cost(problem, vector, residuals)
            for _ in range(steps):
                if time.monotonic() > deadline or not (update := self._take_step(problem, vector, residuals)):
                    break
                vector, residuals = update
        return vector

    def _take_step(self, problem: LeastSquares, vector: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, ...]:
        self.step_count += 1
        jacobian = problem.compute_jacobian(vector)
        gradient = residuals @ jacobian + problem.ridge**2 * (vector - problem.center)
        is_at_bound = ((vector <= problem.low) & (gradient > 0)) | ((vector >= problem.high) & (gradient < 0))
        jacobian[:, is_at_bound] = 0
        gradient[is_at_bound] = 0
        curvature = linalg.blas.dsyrk(1.0, jacobian.T, lower=True)
        diagonal = curvature.diagonal() + problem.ridge**2
        initial_damping = self.damping
        self.damping = max(self.damping, 1e-17 * diagonal.max())
        for attempt in range(_MAX_ATTEMPTS):
            np.fill_diagonal(curvature, diagonal + self.damping)
            factor, failed = linalg.lapack.dpotrf(curvature, lower=True, clean=False)
            if not failed:
                velocity = -linalg.lapack.dpotrs(factor, gradient, lower=True)[0]
                probed = (
                    problem.compute_residuals(vector + _FINITE_DIFFERENCE_STEP * velocity) - residuals
                ) / _FINITE_DIFFERENCE_STEP
                curvature_gradient = (2 / _FINITE_DIFFERENCE_STEP * (probed - jacobian @ velocity)) @ jacobian
                acceleration = -linalg.lapack.dpotrs(factor, curvature_gradient, lower=True)[0]
                if np.linalg.norm(acceleration) <= _MAX_ACCELERATION_RATIO * np.linalg.norm(velocity):
                    trial = np.clip(vector + velocity + acceleration / 2, problem.low, problem.high)
                    if (
                        cost := _compute_cost(problem, trial, trial_residuals := problem.compute_residuals(trial))
                    ) < self.cost:
                        self.cost = cost
                        self.damping = self.damping / (2 if attempt else 3)
                        return trial, trial_residuals
            self.damping *= 3 * (1 + attempt // 2)
        self.damping = initial_damping
        return ()

    def _run_lbfgs(self, problem: LeastSquares, vector: np.ndarray, steps: int, deadline: float) -> np.ndarray:
        def compute_log_cost(trial: np.ndarray) -> tuple[float, np.ndarray]:
            cost, gradient = problem.compute_gradient(trial)
            return (np.log(cost), gradient / cost) if 0 < cost < np.inf else (1e3, np.zeros_like(trial))

        def check_deadline(_: np.ndarray) -> None:
            if time.monotonic() > deadline:
                raise StopIteration

        bounded = np.isfinite([problem.low, problem.high]).any()
        bounds = optimize.Bounds(problem.low, problem.high) if bounded else None
        options = {"maxiter": steps, "maxcor": 30, "ftol": 0, "gtol": 0}
        result = optimize.minimize(
            compute_log_cost,
            vector,
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            callback=check_deadline,
            options=options,
        )
        self.step_count = self.step_count + result.nit // _LBFGS_ITERATIONS_PER_STEP + 1
        self.cost = float(np.exp(min(result.fun, 700)))
        return result.x
