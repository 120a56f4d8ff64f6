"""One trajectory prepared for regression: the weak-form integrals of any term, and their noise covariance."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import sympy as sp

from foreknow.io.grids import Grid
from foreknow.physics.discovery import signal
from foreknow.physics.discovery.library import CandidateTerm
from foreknow.physics.discovery.weak_form import Orders, WeakForm
from foreknow.physics.language.differentiation import MAX_NODES, check_size, differentiate
from foreknow.physics.language.program import ExpressionProgram, Operand, evaluate
from foreknow.physics.language.symbols import Jet, collect_jets

_CHUNK_SIZE = 100_000


@cache
def _compile_unbiased_estimator(expression: sp.Expr, fields: tuple[str, ...]) -> ExpressionProgram:
    """Compile exp(−σ²/2 · ∂²) applied to `expression`, whose mean on noisy values is its value on the true ones."""
    for name in fields:
        jet = Jet(name)
        variance = sp.Symbol(f"variance {name}")
        depth = sp.degree(expression, jet) // 2 if expression.has(jet) and expression.is_polynomial(jet) else 0
        terms = [expression]
        for index in range(1, depth + 1):
            terms.append(-variance / (2 * index) * differentiate(differentiate(terms[-1], jet), jet))
            check_size(*terms, limit=MAX_NODES)
        expression = sp.Add(*terms)
    return ExpressionProgram.from_expressions([expression])


class PreparedTrajectory:
    def __init__(self, grid: Grid, gap_mask: np.ndarray | None, axes: Sequence[str], fields: Sequence[str]) -> None:
        self.grid = grid
        self.gap_mask = gap_mask
        self.axes = list(axes)
        self.fields = tuple(fields)
        self.noise_levels = [signal.estimate_noise_level(values, grid.axes) for values in grid.values]
        self.feature_sizes = [
            min(
                signal.estimate_feature_size(values, grid.axes, axis, noise)
                for values, noise in zip(grid.values, self.noise_levels)
            )
            for axis in range(len(axes))
        ]
        self.smoothed_values = [
            signal.smooth_values(values, self.feature_sizes, noise)
            for values, noise in zip(grid.values, self.noise_levels)
        ]
        self.symbol_values: dict[str, Operand] = dict(zip(axes, np.ix_(*grid.axes)))
        self.symbol_values |= {f"variance {name}": noise**2 for name, noise in zip(fields, self.noise_levels)}

    def is_autocorrelated(self, field: str) -> bool:
        """Return whether the lag-1 autocorrelation of `field` is significantly positive."""
        values = self.grid.values[self.fields.index(field)][:1000]
        values = values - values.mean(0)
        return bool(np.vdot(values[1:], values[:-1]) > 2.2 * np.vdot(values, values) / values.size**0.5)

    def get_orders(self, term: CandidateTerm) -> Orders:
        return tuple(term.along.count(axis) for axis in self.axes)

    def prepare_weak_form(self, terms: Sequence[CandidateTerm], max_rows: int) -> None:
        self.weak_form = weak_form = WeakForm(
            self.grid.axes, self.feature_sizes, tuple(np.max(list(map(self.get_orders, terms)), 0)), max_rows
        )
        if self.gap_mask is not None and len(weak_form.active_rows):
            hole_integrals, total_integrals = (
                weak_form.integrate(v, [(0,) * len(self.axes)])[0]
                for v in (1.0 * self.gap_mask, 1.0 + 0 * self.gap_mask)
            )
            weak_form.active_rows = weak_form.active_rows[abs(hole_integrals) < 1e-3 * total_integrals]
        self.symbol_values |= {
            jet.name: self.compute_derivative(jet) for jet in collect_jets(*(term.inner for term in terms)) if jet.along
        }

    def compute_derivative(self, jet: Jet) -> np.ndarray:
        """Return the derivative `jet` of the smoothed field."""
        if not jet.along:
            return self.smoothed_values[self.fields.index(jet.field)]
        axis = self.axes.index(jet.along[-1])
        if jet.name not in self.symbol_values:
            self.symbol_values[jet.name] = signal.differentiate_spline(
                self.compute_derivative(Jet(jet.field, jet.along[:-1])), self.grid.axes[axis], axis
            )
        return self.symbol_values[jet.name]

    def integrate_terms(self, terms: Sequence[CandidateTerm], values: np.ndarray | None = None) -> np.ndarray:
        """Return the weak-form integrals, of shape `(rows, terms)`."""
        known = self.symbol_values | dict(zip(self.fields, self.grid.values if values is None else values))
        out = np.empty((len(self.weak_form.active_rows), len(terms)))
        groups = dict[sp.Expr, list[int]]()
        for index, term in enumerate(terms):
            groups.setdefault(term.inner.as_coeff_Mul()[1], []).append(index)
        integrand = np.empty(self.grid.values.shape[1:])
        chunk_length = max(_CHUNK_SIZE // integrand[0].size, 1)
        for inner, members in groups.items():
            program = _compile_unbiased_estimator(inner, self.fields)
            for time_slice in (slice(start, start + chunk_length) for start in range(0, len(integrand), chunk_length)):
                integrand[time_slice] = program(
                    {k: v[time_slice] if np.shape(v)[:1] == integrand.shape[:1] else v for k, v in known.items()}
                )[0]
            for index, column in zip(
                members, self.weak_form.integrate(integrand, [self.get_orders(terms[index]) for index in members])
            ):
                out[:, index] = float(terms[index].inner.as_coeff_Mul()[0]) * column
        return out

    def compute_noise_gains(
        self, terms: Sequence[CandidateTerm], weights: Sequence[float]
    ) -> list[dict[Orders, np.ndarray]]:
        """Return each field's noise sensitivity of Σ weight · term, sampled at the weak form's stride."""
        coarse = (slice(None, None, self.weak_form.stride),) * len(self.axes)
        known = self.symbol_values | dict(zip(self.fields, self.smoothed_values))
        known = {name: value[coarse] if np.ndim(value) else value for name, value in known.items()}
        all_gains: list[dict[Orders, np.ndarray]] = [{} for _ in self.fields]
        for gains, name, noise in zip(all_gains, self.fields, self.noise_levels):
            for term, weight in zip(terms, weights):
                if term.inner.has(Jet(name)):
                    partial = np.nan_to_num(evaluate(differentiate(term.inner, Jet(name)), known, known[name].shape))
                    gains[self.get_orders(term)] = gains.get(self.get_orders(term), 0) + noise * weight * partial
        return all_gains

    def subtract_noise(self, gains: list[dict[Orders, np.ndarray]], weighted_residual: np.ndarray) -> np.ndarray:
        """Subtract the most likely noise given the residual r, where `weighted_residual` is covariance⁻¹ r."""
        apply_adjoint = cache(lambda orders: self.weak_form.apply_adjoint(weighted_residual, orders))
        shifts = [
            noise * sum(gain * apply_adjoint(orders) for orders, gain in field_gains.items())
            for field_gains, noise in zip(gains, self.noise_levels)
        ]
        return np.array([values - shift for values, shift in zip(self.grid.values, shifts)])

    def compute_error_covariance(self) -> np.ndarray:
        """Return the covariance of the integrals of a white error in the equation itself."""
        shape = [-(-length // self.weak_form.stride) for length in self.grid.values.shape[1:]]
        gram = self.weak_form.compute_covariance({(0,) * len(self.axes): np.ones(shape)})
        return gram + 0.05 * np.diag(gram.diagonal())

    def select_rows_before(self, time: float) -> np.ndarray:
        """Return a mask of the rows whose test functions end at or before `time`."""
        first = self.weak_form.test_functions[0]
        return (np.array(first.centers) + first.half_width <= time)[
            np.unravel_index(self.weak_form.active_rows, self.weak_form.shape)[0]
        ]
