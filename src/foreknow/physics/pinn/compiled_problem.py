"""A problem compiled for networks of a chosen size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import sympy as sp

from foreknow.physics.geometry.domain import BOUNDARY, Points
from foreknow.physics.language.conditions import Corner, Statement
from foreknow.physics.language.problem import Problem
from foreknow.physics.language.program import ExpressionProgram
from foreknow.physics.pinn.ansatz import build_ansatz
from foreknow.physics.pinn.collocation import CompiledExpressions
from foreknow.physics.pinn.measurements import MeasuredInput
from foreknow.physics.pinn.network import TaylorNetwork

TARGET_ERROR = 2e-7
_TAPER_RADIUS = 0.2
_COEFFICIENT_WIDTH = 8
_UNITS_PER_RADIAN = 1.5
_MIN_DEFAULT_POINTS = 200
_MAX_DEFAULT_POINTS = 5000


@dataclass(frozen=True, kw_only=True)
class SolverOptions:
    """The solver's settings. None selects a value from the problem."""

    seed: int = 0
    seconds: float | None = None
    width: int | None = None
    depth: int | None = None
    points: int | None = None

    @property
    def target_error(self) -> float:
        """The error at which training stops. It is lower if `seconds` is set, so that the time is used."""
        return TARGET_ERROR / 100 if self.seconds else TARGET_ERROR


@dataclass
class CompiledProblem:
    """The network architectures and the ansatz of a problem, which its subdomains share."""

    problem: Problem
    conditions: Sequence[Statement]
    options: SolverOptions
    frequency_scale: float = 1.0
    """The phase change of the solution over half of the domain, in radians. It sets the width of the first layer."""
    corners: Sequence[Corner] = ()
    inputs: Mapping[str, MeasuredInput] = field(default_factory=dict)

    def __post_init__(self) -> None:
        problem = self.problem
        domain = problem.domain
        hidden_sizes = self._choose_hidden_sizes()
        self.networks = [
            TaylorNetwork(tuple(domain.bounds), domain.periodic, hidden_sizes, problem.fields, len(problem.constants))
        ]
        for name in problem.coefficients:
            axes = problem.unknowns[name].of
            hidden_sizes = (_COEFFICIENT_WIDTH * len(axes), _COEFFICIENT_WIDTH)
            self.networks.append(TaylorNetwork(axes, domain.periodic, hidden_sizes, (name,), self.networks[-1].stop))
        self.parameter_count = self.networks[-1].stop
        self.ansatz = build_ansatz(problem, self.conditions)
        self._cache: dict[tuple[sp.Expr, ...], CompiledExpressions] = {}

    def _choose_hidden_sizes(self) -> tuple[int, ...]:
        field_count = len(self.problem.fields)
        axis_count = len(self.problem.domain.bounds)
        if axis_count == 1:
            default_width = min(10 + 2 * field_count, 40)
            default_depth = 2
            max_first_width = 200
        else:
            default_width = min(17 + field_count + 4 * (axis_count - 2), 30)
            default_depth = 3
            max_first_width = 60
        width = self.options.width or default_width
        depth = self.options.depth or default_depth
        first_width = max(width, min(int(_UNITS_PER_RADIAN * self.frequency_scale), max_first_width))
        return (first_width, *[width] * (depth - 1))

    @cached_property
    def field_program(self) -> ExpressionProgram:
        """The program from network outputs to fields."""
        return ExpressionProgram.from_expressions(self.ansatz.fields.values())

    @property
    def point_count(self) -> int:
        """The number of interior collocation points in one round."""
        residuals_per_parameter = 1.6 if len(self.problem.domain.bounds) == 1 else 2.7
        default_count = int(residuals_per_parameter * self.parameter_count / len(self.problem.equations))
        return self.options.points or max(min(default_count, _MAX_DEFAULT_POINTS), _MIN_DEFAULT_POINTS)

    def compile_expressions(self, *expressions: sp.Expr) -> CompiledExpressions:
        """Return `expressions` in terms of the network outputs. Results are cached."""
        if expressions not in self._cache:
            self._cache[expressions] = CompiledExpressions(
                expressions, self.ansatz.fields, self.networks, self.problem.constants
            )
        return self._cache[expressions]

    def add_inputs(self, points: Points) -> Points:
        """Return `points` with the interpolated value of each measured input."""
        return points | {name: interpolant(points[axis]) for name, (axis, interpolant) in self.inputs.items()}

    def compute_taper_weight(self, points: Points, power: int) -> np.ndarray | float:
        """Return a weight that falls to 0 at corners, where no smooth field can satisfy the equations."""
        domain = self.problem.domain
        weight: np.ndarray | float = 1.0
        for corner in self.corners:
            offsets = [
                domain.normalize(axis, points[axis]) - domain.normalize(axis, coordinate)
                for axis, coordinate in corner.site
                if (axis, coordinate) not in BOUNDARY
            ]
            if BOUNDARY[0] in corner.site:
                offsets.append(np.hypot(*(domain.normalize(axis, points[axis]) for axis in domain.disc)) - 1)
            squared_distance = np.sum(np.square(offsets), axis=0)
            weight = weight * (squared_distance / (squared_distance + _TAPER_RADIUS**2)) ** (power / 2)
        return weight
