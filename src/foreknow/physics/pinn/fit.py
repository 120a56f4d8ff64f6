"""Training on one subdomain: its collocation points, parameters and validation error."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp

from foreknow.numerics.second_order import SecondOrderOptimizer
from foreknow.physics.geometry.domain import BOUNDARY, Points, Site, concatenate_points, count_points, select_points
from foreknow.physics.language.conditions import Statement
from foreknow.physics.language.symbols import Jet
from foreknow.physics.pinn.ansatz import get_subdomain_symbol
from foreknow.physics.pinn.collocation import CollocationBlock, EvaluationContext, LeastSquaresProblem
from foreknow.physics.pinn.compiled_problem import CompiledProblem
from foreknow.physics.scales import Scales

STEPS_PER_ROUND = 12
EQUATION_TAPER_POWER = 3
_CONDITION_TAPER_POWER = 2
_CONDITION_WEIGHT = 4.0
_POINTS_PER_CONDITION_POINT = 12
_CANDIDATES_PER_POINT = 5
_MAX_CANDIDATES = 100_000
_RETAINED_FRACTION = 0.5
_EDGE_FRACTION = 0.2
_LOG10_PERTURBATION_RANGE = (-3, -1.5)
PLATEAU_RATIO = 0.8
"""Training has reached a plateau if the error stays above this fraction of its earlier value."""


class ResidualTerm(NamedTuple):
    """Expressions that must equal `target`, or 0, at a site."""

    expressions: tuple[sp.Expr, ...]
    site: Site
    weight: np.ndarray
    """The reciprocal magnitude of each expression, of shape `(expressions, 1)`."""
    target: Callable[[Points], np.ndarray] | None = None


class SubdomainFit:
    """The training state of one subdomain.

    Attributes:
        vector: The normalized unknown constants, followed by the weights of each network.
        error: The normalized root mean square residual on the latest validation points.
        residual_terms: The equations, followed by one term for each condition that the ansatz does not enforce.
    """

    def __init__(self, compiled: CompiledProblem, scales: Scales, rng: np.random.Generator) -> None:
        self.compiled = compiled
        self.scales = scales
        self.rng = rng
        self.domain = scales.domain
        self.context = self._build_context()
        self.constant_count = len(compiled.problem.constants)
        self.vector = np.zeros(compiled.parameter_count)
        self.low = np.full(compiled.parameter_count, -np.inf)
        self.high = np.full(compiled.parameter_count, np.inf)
        self._initialize_parameters()
        self.initial_vector = self.vector.copy()
        self.optimizer = SecondOrderOptimizer()
        self.error = np.inf
        self.residual_terms = [self.build_residual_term(compiled.problem.equations)]
        self.residual_terms += [self.build_residual_term([condition]) for condition in compiled.ansatz.soft]
        self._points_by_term: dict[int, Points] = {}

    def _build_context(self) -> EvaluationContext:
        scales = self.scales
        symbol_values = {
            get_subdomain_symbol("reach", axis).name: self.domain.get_length(axis) / scales.frequency_scale[axis]
            for axis in self.domain.bounds
        }
        for name in self.compiled.ansatz.fields:
            symbol_values[get_subdomain_symbol("scale", name).name] = scales.scale[name]
            symbol_values[get_subdomain_symbol("offset", name).name] = scales.offset[name]
        constant_scales = {name: scales.scale[name] for name in self.compiled.problem.constants}
        return EvaluationContext(self.domain, symbol_values, constant_scales)

    def _initialize_parameters(self) -> None:
        for index, (name, scale) in enumerate(self.context.constant_scales.items()):
            unknown = self.compiled.problem.unknowns[name]
            self.vector[index] = self.scales.offset[name] / scale
            self.low[index] = unknown.min / scale
            self.high[index] = unknown.max / scale
        input_gains = {
            axis: max(radians / (np.pi if axis in self.domain.periodic else 2), 1)
            for axis, radians in self.scales.frequency_scale.items()
        }
        field_network, *coefficient_networks = self.compiled.networks
        field_network.initialize(self.vector, input_gains, self.rng)
        for network in coefficient_networks:
            network.initialize(self.vector, {}, self.rng)

    def build_residual_term(self, statements: Sequence[Statement]) -> ResidualTerm:
        """Return the normalized residuals of `statements`, which share one site."""
        magnitudes = [[self.scales.estimate_variation(expression, site)] for expression, _, site in statements]
        expressions = tuple(statement.expression for statement in statements)
        return ResidualTerm(expressions, statements[0].site, 1 / np.array(magnitudes))

    def list_curvatures(self) -> list[tuple[sp.Expr, float]]:
        """Return each second derivative of a coefficient field, with its characteristic magnitude."""
        return [
            (Jet(name, [axis, axis]), self.scales.offset[name] * (2 / self.domain.get_length(axis)) ** 2)
            for name, unknown in self.compiled.problem.unknowns.items()
            for axis in unknown.of
        ]

    def evaluate(self, expressions: Sequence[sp.Expr], points: Points) -> np.ndarray:
        """Return the values of `expressions`, of shape `(expressions, points)`."""
        compiled_expressions = self.compiled.compile_expressions(*expressions)
        return CollocationBlock(compiled_expressions, self.context, self.compiled.add_inputs(points))(self.vector)

    def evaluate_fields(self, points: Points) -> np.ndarray:
        """Return the values of the fields, of shape `(fields, points)`."""
        return self.evaluate([Jet(name) for name in self.compiled.problem.fields], points)

    def build_block(self, term: ResidualTerm, points: Points, weight: float = 1.0) -> CollocationBlock:
        """Return the residuals of `term` at `points`, as a function of the parameter vector."""
        taper_power = _CONDITION_TAPER_POWER if term.site else EQUATION_TAPER_POWER
        weights = term.weight * weight * self.compiled.compute_taper_weight(points, taper_power)
        target = term.target(points) if term.target else 0.0
        expressions = self.compiled.compile_expressions(*term.expressions)
        return CollocationBlock(expressions, self.context, self.compiled.add_inputs(points), weights, target)

    def _get_point_count(self, site: Site) -> int:
        if not site:
            return self.compiled.point_count
        free_axis_count = len(self.domain.bounds) - len(site)
        return max(self.compiled.point_count * free_axis_count // _POINTS_PER_CONDITION_POINT, 1)

    def resample(self, weight: float = 1.0) -> list[CollocationBlock]:
        """Update `error` on new points, and draw the next collocation points in proportion to the residual."""
        blocks = []
        mean_square = 0.0
        for index, term in enumerate(self.residual_terms):
            term_weight = _CONDITION_WEIGHT if term.site else 1
            count = self._get_point_count(term.site)
            uniform_count = 1 if count == 1 else max(min(_CANDIDATES_PER_POINT * count, _MAX_CANDIDATES), count)
            points = self.domain.sample(uniform_count, self.rng, term.site, _EDGE_FRACTION)
            previous_points = self._points_by_term.get(index) if count > 1 else None
            if previous_points:
                points = concatenate_points(points, self._perturb_points(previous_points, term.site))
            squared_residuals = np.square(self.build_block(term, points)(self.vector)).sum(0)
            mean_square += squared_residuals[:uniform_count].mean() * term_weight**2
            if count > 1 and np.isfinite(squared_residuals).any():
                points = self._sample_by_residual(points, squared_residuals, count, previous_points)
            self._points_by_term[index] = points
            blocks.append(self.build_block(term, points, weight * term_weight / np.sqrt(count_points(points))))
        self.error = float(np.sqrt(mean_square)) if np.isfinite(mean_square) else np.inf
        return blocks

    def _sample_by_residual(
        self, candidates: Points, squared_residuals: np.ndarray, count: int, previous_points: Points | None
    ) -> Points:
        """Draw `count` points without replacement, of which `_RETAINED_FRACTION` come from `previous_points`."""
        is_defined = np.isfinite(squared_residuals)
        residuals = np.sqrt(np.where(is_defined, squared_residuals, 0))
        weights = np.where(is_defined, residuals + residuals.mean() + 1e-300, 1e-305)
        order = np.argsort(self.rng.exponential(size=len(weights)) / weights)
        if not previous_points:
            return select_points(candidates, order[:count])
        retained_count = int(_RETAINED_FRACTION * count)
        retained_points = select_points(previous_points, self.rng.permutation(count)[:retained_count])
        return concatenate_points(select_points(candidates, order[: count - retained_count]), retained_points)

    def _perturb_points(self, points: Points, site: Site) -> Points:
        """Return random neighbors of `points`, so that a thin boundary layer stays sampled."""
        if site == BOUNDARY:
            return points
        radius = 10 ** self.rng.uniform(*_LOG10_PERTURBATION_RANGE, count_points(points))
        perturbed = {}
        for axis, values in points.items():
            offsets = self.domain.get_length(axis) * self.rng.normal(0, radius)
            perturbed[axis] = values if axis in dict(site) else values + offsets
        return select_points(perturbed, ~self.domain.is_outside(perturbed, tolerance=0))

    def build_least_squares(self, blocks: list[CollocationBlock], ridge: float = 0.0) -> LeastSquaresProblem:
        """Return the problem of `blocks`, with a `ridge` penalty on the network weights but not on the constants."""
        ridges = np.full(len(self.vector), ridge)
        ridges[: self.constant_count] = 0
        return LeastSquaresProblem(blocks, ridges, self.initial_vector, self.low, self.high)

    def train(
        self, target_error: float, deadline: float, max_rounds: float = np.inf, min_plateau_rounds: int = 25
    ) -> None:
        """Train until `target_error`, `deadline` or a plateau, and keep the parameters with the lowest error."""
        best_errors: list[float] = []
        best_vector = self.vector
        while True:
            blocks = self.resample()
            if not best_errors or self.error <= best_errors[-1]:
                best_vector = self.vector
            best_errors.append(min([self.error, *best_errors[-1:]]))
            round_count = len(best_errors)
            lookback = max(min_plateau_rounds, round_count // 2)
            is_plateau = round_count > lookback and not best_errors[-1] < PLATEAU_RATIO * best_errors[-lookback - 1]
            if self.error < target_error or is_plateau or round_count > max_rounds or time.monotonic() > deadline:
                break
            least_squares = self.build_least_squares(blocks)
            self.vector = self.optimizer.minimize(least_squares, self.vector, STEPS_PER_ROUND, deadline)
        self.vector = best_vector
        self.error = best_errors[-1]
