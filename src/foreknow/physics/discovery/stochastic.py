"""Drift and diffusion from the increments of paths.

An increment is compared with the mean of the drift at its two ends, and the terms at its start are the instruments.
That is exact to second order in the time step, where a plain regression is exact only to the first.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp

from foreknow.io.grids import Grid
from foreknow.physics.discovery.library import CandidateTerm
from foreknow.physics.discovery.regression import EquationFit, solve_least_squares
from foreknow.physics.discovery.subsets import select_subset
from foreknow.physics.language.program import ExpressionProgram, evaluate
from foreknow.physics.language.symbols import collect_jets

_CHUNK_SIZE = 50_000
_MAX_STEP_RATIO = 5


class Increments(NamedTuple):
    starts: dict[str, np.ndarray]
    ends: dict[str, np.ndarray]

    @classmethod
    def from_grids(cls, grids: Sequence[Grid], fields: Sequence[str]) -> "Increments":
        """Collect the steps of all trajectories, except those that span a gap."""
        paths = [np.vstack([grid.axes[0], grid.values]) for grid in grids]
        starts, ends = (np.hstack([path[:, row_slice] for path in paths]) for row_slice in (slice(-1), slice(1, None)))
        is_regular = ends[0] - starts[0] <= _MAX_STEP_RATIO * np.median(ends[0] - starts[0])
        return cls(*(dict(zip(["t", *fields], endpoint[:, is_regular])) for endpoint in (starts, ends)))

    def average_endpoints(self, expression: sp.Expr) -> np.ndarray:
        return sum(evaluate(expression, endpoint, len(endpoint["t"])) for endpoint in self) / 2  # type: ignore[return-value]


def _regress(
    steps: Increments, target: np.ndarray, weights: np.ndarray, terms: Sequence[CandidateTerm], pinned: Collection[int]
) -> EquationFit:
    program = ExpressionProgram.from_expressions(term.expression for term in terms)
    count = len(terms)
    triangle = np.zeros((0, 2 * len(terms) + 1))
    for start in range(0, len(target), _CHUNK_SIZE):
        row_slice = slice(start, start + _CHUNK_SIZE)
        first, last = (
            program.evaluate_stacked({k: v[row_slice] for k, v in endpoint.items()}, len(target[row_slice]))
            for endpoint in steps
        )
        block = np.vstack([first, (first + last) / 2, target[row_slice]]) * weights[row_slice]
        triangle = np.asarray(np.linalg.qr(np.vstack([triangle, block.T]), mode="r"))
    # What lies outside the span of the instruments is one more row, of noise alone.
    columns = np.vstack([triangle[:count, count:-1], np.zeros(count)])
    projected_target = np.append(triangle[:count, -1], np.linalg.norm(triangle[count:, -1]))
    selection = select_subset(
        columns, projected_target, np.array([term.cost for term in terms]), pinned, np.inf, len(target)
    )
    coefficients, half_widths = solve_least_squares(columns[:, selection.indices], projected_target, len(target))
    inclusion = {term.expression: float(probability) for term, probability in zip(terms, selection.inclusion)}
    return EquationFit(
        [terms[index].expression for index in selection.indices], coefficients, half_widths, inclusion, 0.0
    )


def build_expression(equation: EquationFit) -> sp.Expr:
    return sp.Add(*(float(value) * term for value, term in zip(equation.coefficients, equation.terms)))


def fit_stochastic(
    steps: Increments,
    field: str,
    terms: Sequence[CandidateTerm],
    pinned: Collection[int],
    drift: sp.Expr,
    diffusion: sp.Expr,
) -> tuple[EquationFit, EquationFit]:
    """Return the terms to add to the known `drift`, and to the square of the known `diffusion`."""
    dt = steps.ends["t"] - steps.starts["t"]
    change = steps.ends[field] - steps.starts[field]
    diffusion_terms = [
        t
        for t in terms
        if not collect_jets(t.expression) or not t.expression.is_polynomial() or sp.total_degree(t.expression) <= 4
    ]
    variance = np.full(len(dt), np.mean(change**2 / dt))
    for _ in range(3):
        drift_fit = _regress(steps, change / dt - steps.average_endpoints(drift), np.sqrt(dt / variance), terms, pinned)
        squares = (change - dt * steps.average_endpoints(drift + build_expression(drift_fit))) ** 2 / dt
        diffusion_fit = _regress(
            steps, squares - steps.average_endpoints(diffusion**2), 1 / variance, diffusion_terms, ()
        )
        variance = evaluate(diffusion**2 + build_expression(diffusion_fit), steps.starts, len(dt))
        variance = np.fmax(variance, 0.02 * np.median(squares) + 1e-9 * squares.mean())
    return drift_fit, diffusion_fit
