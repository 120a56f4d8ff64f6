"""Fit one equation by sparse generalized least squares, alternating between term selection and reweighting."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sympy as sp
from scipy import linalg, special

from foreknow.physics.discovery.library import CandidateTerm
from foreknow.physics.discovery.subsets import MAX_TERMS, SubsetSelection, compute_significance_threshold, select_subset
from foreknow.physics.discovery.trajectory import PreparedTrajectory
from foreknow.physics.discovery.weak_form import Orders
from foreknow.physics.language.symbols import collect_jets

MAX_UNEXPLAINED = 0.3
_TRAINING_FRACTION = 0.8
MAX_TERMS_BY_ROUND = (2, 2, 3, 5, *[MAX_TERMS] * 3)
"""The term limit of each round. It starts low, because many terms that cancel each other's noise are a stable false
solution.
"""
_ERROR_RATIOS = (1e-7, 1e-3, 0.03, 0.5, 10.0, 1e3)


@dataclass
class EquationFit:
    terms: list[sp.Expr]
    coefficients: np.ndarray
    half_widths: np.ndarray
    """The half-widths of the 95% intervals."""
    inclusion: dict[sp.Expr, float]
    unexplained: float
    """The fraction of the left side's variance, beyond noise, that the terms do not explain."""
    training_coefficients: np.ndarray | None = None
    """The coefficients fitted without the last fifth of the time span."""


def solve_least_squares(columns: np.ndarray, target: np.ndarray, rows: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients and the half-widths of their 95% intervals."""
    lengths = np.linalg.norm(columns, axis=0) + 1e-300
    degrees_of_freedom = max((rows or len(target)) - columns.shape[1], 1)
    inverse = np.linalg.pinv(columns / lengths) / lengths[:, None]
    residual_std = np.linalg.norm(target - columns @ (weights := inverse @ target)) / degrees_of_freedom**0.5
    return weights, special.stdtrit(degrees_of_freedom, 0.975) * residual_std * np.linalg.norm(inverse, axis=1)


def _fit_whitening_factors(
    noises: list[np.ndarray], errors: list[np.ndarray], residuals: list[np.ndarray], fixed_ratio: float | None
) -> tuple[list[np.ndarray], float]:
    """Return the Cholesky factors of noise + τ · error, and τ, which is `fixed_ratio` or else the most likely value."""
    observed = sum(residual @ residual for residual in residuals)
    unit = max(sum(map(np.trace, noises)), 1e-6 * observed, 1e-200) / sum(map(np.trace, errors))
    best: tuple[float, list[np.ndarray], float] = (np.inf, [], 0)
    for size in [max(fixed_ratio, unit * _ERROR_RATIOS[0])] if fixed_ratio else unit * np.array(_ERROR_RATIOS):
        factors = [
            linalg.cholesky(noise + size * error, lower=True, check_finite=False)
            for noise, error in zip(noises, errors)
        ]
        total = np.square(_whiten(factors, residuals)).sum() + 1e-300
        score = sum(map(len, residuals)) / 2 * np.log(total) + sum(
            np.log(factor.diagonal()).sum() for factor in factors
        )
        if score > best[0] + 10:
            break
        best = min(best, (score, factors, size), key=lambda candidate: candidate[0])
    return best[1:]


def _whiten(factors: Sequence[np.ndarray], parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(
        [linalg.solve_triangular(factor, part, lower=True, check_finite=False) for factor, part in zip(factors, parts)]
    )


def _compute_inverse_trace(factor: np.ndarray, matrix: np.ndarray) -> float:
    inverse = linalg.lapack.dpotri(factor, lower=True)[0]
    return float(2 * (inverse * matrix).sum() - inverse.diagonal() @ matrix.diagonal())


class _WhitenedRegression(NamedTuple):
    """The regression, whitened for one set of terms."""

    columns: np.ndarray
    target: np.ndarray
    misfit: float
    factors: list[np.ndarray]
    noises: list[np.ndarray]
    error: float


class _Regression:
    def __init__(
        self,
        trajectories: Sequence[PreparedTrajectory],
        left: Sequence[tuple[float, CandidateTerm]],
        terms: Sequence[CandidateTerm],
        term_integrals: Sequence[np.ndarray],
    ) -> None:
        self.trajectories = trajectories
        self.terms = terms
        self.term_integrals = term_integrals
        self.signs = [sign for sign, _ in left]
        self.left_terms = [term for _, term in left]
        self.targets = [trajectory.integrate_terms(self.left_terms) @ self.signs for trajectory in trajectories]
        self.underived_indices = [
            index for index, term in enumerate(terms) if not any(jet.along for jet in collect_jets(term.inner))
        ]
        """The indices of the terms that use no smoothed derivative."""
        self.errors = [trajectory.compute_error_covariance() for trajectory in trajectories]

    def compute_noise_covariances(
        self, chosen: list[int], weights: np.ndarray
    ) -> tuple[list[list[dict[Orders, np.ndarray]]], list[np.ndarray]]:
        gains = [
            trajectory.compute_noise_gains(
                self.left_terms + [self.terms[index] for index in chosen], [*self.signs, *-weights]
            )
            for trajectory in self.trajectories
        ]
        return gains, [
            sum(map(trajectory.weak_form.compute_covariance, filter(None, field_gains)), 0 * error_covariance)
            for trajectory, field_gains, error_covariance in zip(self.trajectories, gains, self.errors)
        ]

    def whiten(self, chosen: list[int], weights: np.ndarray, error: float | None = None) -> _WhitenedRegression:
        """Whiten the regression for the terms `chosen`.

        Noise in a column is correlated with the residual, which biases the fit and admits false terms. The columns are
        therefore computed from data from which the noise that explains the residual is subtracted.
        """
        residuals = [
            target - integrals[:, chosen] @ weights for target, integrals in zip(self.targets, self.term_integrals)
        ]
        gains, noises = self.compute_noise_covariances(chosen, weights)
        denoised = list(self.term_integrals)
        factors, error = _fit_whitening_factors(noises, self.errors, residuals, error)
        misfit = _whiten(factors, residuals)
        for index, trajectory in enumerate(self.trajectories):
            if trajectory.weak_form.stride == 1:
                weighted_residual = linalg.cho_solve(
                    (factors[index], True), residuals[index], check_finite=False
                ) / max(np.mean(misfit**2), 1)
                integrals = self.term_integrals[index].copy()
                integrals[:, self.underived_indices] = trajectory.integrate_terms(
                    [self.terms[k] for k in self.underived_indices],
                    trajectory.subtract_noise(gains[index], weighted_residual),
                )
                denoised[index] = np.where(np.isfinite(integrals), integrals, self.term_integrals[index])
        whitened = _whiten(factors, denoised)
        return _WhitenedRegression(
            whitened, whitened[:, chosen] @ weights + misfit, float(misfit @ misfit), factors, noises, error
        )

    def prune(
        self, selection: SubsetSelection, fit: _WhitenedRegression, pinned: Collection[int]
    ) -> tuple[SubsetSelection, _WhitenedRegression]:
        """Remove weak terms by refitting without them, since a noisy column can appear significant under its own
        weighting.
        """
        while free := [
            k for k, index in enumerate(selection.indices) if index not in pinned and len(selection.indices) > 1
        ]:
            weights, half_widths = solve_least_squares(fit.columns[:, selection.indices], fit.target)
            rows = len(fit.target)
            weakest = min(free, key=lambda k: abs(weights[k]) / half_widths[k])
            if (2 * weights[weakest] / half_widths[weakest]) ** 2 > 20 * rows:
                break
            remaining = [index for k, index in enumerate(selection.indices) if k != weakest]
            trial = fit
            for _ in range(2):
                trial = self.whiten(
                    remaining, solve_least_squares(trial.columns[:, remaining], trial.target)[0], fit.error
                )
            score_gain = (trial.misfit / fit.misfit - 1) * rows - compute_significance_threshold(len(self.terms), rows)
            if score_gain > 0:
                break
            selection.inclusion[selection.indices[weakest]] = special.expit(score_gain / 2)
            selection = selection._replace(indices=remaining)
            fit = trial
        return selection, fit


def fit_equation(
    trajectories: Sequence[PreparedTrajectory],
    left: Sequence[tuple[float, CandidateTerm]],
    terms: Sequence[CandidateTerm],
    term_integrals: Sequence[np.ndarray],
    pinned: Collection[int],
) -> EquationFit | None:
    """Select and fit terms, or return None. `left` is the time derivative minus known terms, and `term_integrals`
    holds each trajectory's integrals.
    """
    regression = _Regression(trajectories, left, terms, term_integrals)
    costs = np.array([term.cost for term in terms])
    target = np.concatenate(regression.targets)
    columns = np.vstack(term_integrals)
    rate = left[0][1]
    noise_variance = sum(map(np.trace, regression.compute_noise_covariances([], np.zeros(0))[1]))
    is_autocorrelated = any(trajectory.is_autocorrelated(rate.inner.name) for trajectory in trajectories)
    if len(left) == 1 and not (is_autocorrelated and target @ target > noise_variance * (1.3 + 6 / len(target) ** 0.5)):
        return None
    selection = select_subset(columns, target, costs, pinned, noise_variance, max_terms=MAX_TERMS_BY_ROUND[0])
    weights = solve_least_squares(columns[:, selection.indices], target)[0]
    for max_terms in MAX_TERMS_BY_ROUND[1:]:
        fit = regression.whiten(previous_indices := selection.indices, weights)
        explained = sum(map(_compute_inverse_trace, fit.factors, fit.noises))
        selection = select_subset(fit.columns, fit.target, costs, pinned, explained)
        if is_limited := len(selection.indices) > max_terms + len(pinned):
            selection = select_subset(fit.columns, fit.target, costs, pinned, explained, max_terms=max_terms)
        previous_weights = weights
        weights, half_widths = solve_least_squares(fit.columns[:, selection.indices], fit.target)
        if (
            not is_limited
            and selection.indices == previous_indices
            and (abs(weights - previous_weights) <= np.maximum(half_widths, 1e-3 * abs(previous_weights))).all()
        ):
            break
    selection, fit = regression.prune(selection, fit, pinned)
    whitened = fit.columns[:, selection.indices]
    weights, half_widths = solve_least_squares(whitened, fit.target)
    residual_variance = np.square(target - columns[:, selection.indices] @ weights).sum() - sum(
        map(np.trace, fit.noises)
    )
    total_variance = (
        sum(np.square(trajectory.integrate_terms([rate])).sum() for trajectory in trajectories) - noise_variance
    )
    inclusion = {term.expression: min(float(probability), 1.0) for term, probability in zip(terms, selection.inclusion)}
    unexplained = float(np.clip(residual_variance / max(total_variance, 1e-300), 0, 1))
    equation = EquationFit(
        [terms[index].expression for index in selection.indices], weights, half_widths, inclusion, unexplained
    )
    # Time is the slowest index of the rows, so whitening never mixes a later row into an earlier one.
    training_rows = np.concatenate(
        [trajectory.select_rows_before(get_validation_start(trajectory)) for trajectory in trajectories]
    )
    equation.training_coefficients = (
        solve_least_squares(whitened[training_rows], fit.target[training_rows])[0]
        if training_rows.sum() > len(weights)
        else None
    )
    return equation if (selection.indices or len(left) > 1) and (pinned or unexplained < MAX_UNEXPLAINED) else None


def get_validation_start(trajectory: PreparedTrajectory) -> float:
    times = trajectory.grid.axes[0]
    return float(times[int(_TRAINING_FRACTION * (len(times) - 1))])
