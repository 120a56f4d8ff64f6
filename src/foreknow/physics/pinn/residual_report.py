"""The residuals of a solution at validation points."""

from collections.abc import Sequence

import numpy as np
import sympy as sp

from foreknow.physics.geometry.domain import Points, count_points, select_points
from foreknow.physics.language.symbols import split_summands
from foreknow.physics.pinn.fit import EQUATION_TAPER_POWER, SubdomainFit
from foreknow.serialization.state import Report

UNDEFINED_RESIDUAL = 1e300
"""Replaces NaN and infinity, which JSON cannot hold."""
_VALIDATION_POINTS = 10_000
_MIN_POINTS_PER_TERM = 200
_MIN_MAGNITUDE_FRACTION = 1e-3
_DRIFT_TIME_COUNT = 10
_INTEGRATION_POINTS = 4096


def _compute_rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(np.square(values), axis=-1))


def _replace_undefined(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, nan=UNDEFINED_RESIDUAL, posinf=UNDEFINED_RESIDUAL)


class ResidualReport:
    """The root mean square residuals of the worst subdomain.

    Attributes:
        equation_residuals: One for each equation, relative to the equation's largest term.
        condition_residual: The largest among the conditions, relative to the magnitude of its field.
    """

    def __init__(self, fits: Sequence[SubdomainFit]) -> None:
        self.fits = fits
        self._problem = fits[0].compiled.problem
        self._expressions = [equation.expression for equation in self._problem.equations]
        self._magnitudes = []
        summands = [
            [term for term in sp.Add.make_args(expression) if not term.is_number] for expression in self._expressions
        ]
        equation_residuals = []
        condition_residuals = [0.0]
        for fit in fits:
            points = fit.domain.sample(max(_VALIDATION_POINTS // len(fits), _MIN_POINTS_PER_TERM), fit.rng)
            taper_weight = fit.compiled.compute_taper_weight(points, EQUATION_TAPER_POWER)
            largest_terms = [_compute_rms(taper_weight * fit.evaluate(terms, points)).max() for terms in summands]
            magnitudes = np.fmax(largest_terms, _MIN_MAGNITUDE_FRACTION / fit.residual_terms[0].weight[:, 0])
            self._magnitudes.append(magnitudes)
            equation_residuals.append(_compute_rms(taper_weight * fit.evaluate(self._expressions, points)) / magnitudes)
            for term in fit.residual_terms[1:]:
                block = fit.build_block(term, fit.domain.sample(_MIN_POINTS_PER_TERM, fit.rng, term.site))
                condition_residuals.append(_compute_rms(block(fit.vector)).max())
        self.equation_residuals = _replace_undefined(np.max(equation_residuals, axis=0))
        self.condition_residual = float(_replace_undefined(np.max(condition_residuals, keepdims=True))[0])

    @property
    def max_residual(self) -> float:
        return max(float(self.equation_residuals.max()), self.condition_residual)

    def compute_pointwise_residuals(self, points: Points) -> np.ndarray:
        """Return the largest relative residual of any equation at each point, or NaN outside the domain."""
        residuals = np.full(count_points(points), np.nan)
        for fit, magnitudes in zip(self.fits, self._magnitudes):
            if (is_inside := ~fit.domain.is_outside(points)).any():
                values = fit.evaluate(self._expressions, select_points(points, is_inside))
                residuals[is_inside] = (abs(values) / magnitudes[:, None]).max(0)
        return residuals

    def compute_drifts(self) -> dict[str, float]:
        """Return the range of each conserved quantity over time, relative to the magnitude of its terms."""
        time_axis = self._problem.scope.time or next(iter(self._problem.domain.bounds))
        times_per_window = max(_DRIFT_TIME_COUNT // len(self.fits), 2)
        drifts = {}
        for expression, is_integral, text in self._problem.conserved:
            point_count = _INTEGRATION_POINTS if is_integral else 1
            values = []
            magnitudes = []
            for fit in self.fits:
                for time in np.linspace(*fit.domain.bounds[time_axis], times_per_window):
                    points = fit.domain.sample(point_count, np.random.default_rng(0), ((time_axis, time),))
                    terms = fit.evaluate(split_summands(expression), points)
                    values.append(terms.sum(0).mean())
                    magnitudes.append(abs(terms).sum(0).mean())
            drifts[text.text] = float(np.ptp(values) / (max(magnitudes) or 1))
        return drifts

    def to_report(self) -> Report:
        """Return the entries of the training report that every kind of problem has."""
        compiled = self.fits[0].compiled
        exact_conditions = list(dict.fromkeys(condition.text.text for condition in compiled.ansatz.exact))
        equation_texts = [equation.text.text for equation in self._problem.equations]
        return {
            "residual": float(self.equation_residuals.max()),
            "residuals": dict(zip(equation_texts, self.equation_residuals.tolist())),
            "conditions_missed_by": self.condition_residual,
            "exact_conditions": exact_conditions + [f"periodic({axis})" for axis in self._problem.domain.periodic],
            "drift": self.compute_drifts(),
            "windows": len(self.fits),
            "weights": compiled.parameter_count,
        }
