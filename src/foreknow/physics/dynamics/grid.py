"""The method of lines: the fields of a PDE as values at grid nodes. An ODE has a grid of one node."""

from collections.abc import Sequence
from functools import cache, reduce

import numpy as np
import sympy as sp

from foreknow.physics.dynamics.stencils import build_stencil
from foreknow.physics.geometry.domain import Site
from foreknow.physics.language.conditions import Statement
from foreknow.physics.language.differentiation import differentiate
from foreknow.physics.language.problem import Problem
from foreknow.physics.language.program import ExpressionProgram, evaluate
from foreknow.physics.language.symbols import EquationError, collect_jets, collect_names

_DEFAULT_NODE_COUNTS = (1, 32, 12)
"""Nodes per axis, by the number of spatial axes."""
_MIN_NODE_COUNT = 8


class RegularGrid:
    def __init__(self, problem: Problem, nodes: int | None) -> None:
        self.domain = problem.domain
        self.axes = problem.scope.space
        if len(self.axes) > 2 or self.domain.disc:
            raise EquationError(f"{problem.source.name}: a forecast takes a box with up to 2 axes of space.")
        count = max(nodes or _DEFAULT_NODE_COUNTS[len(self.axes)], _MIN_NODE_COUNT)
        self.coordinates = [
            np.linspace(*self.domain.bounds[a], count, endpoint=a not in self.domain.periodic) for a in self.axes
        ]
        self.node_coordinates = {
            axis: mesh.ravel() for axis, mesh in zip(self.axes, np.meshgrid(*self.coordinates, indexing="ij"))
        }
        self.node_count = count ** len(self.axes)
        self.get_derivative_matrix = cache(self._build_derivative_matrix)

    def _build_operator(self, positions: Sequence[np.ndarray], along: Sequence[str]) -> np.ndarray:
        parts = zip(self.axes, self.coordinates, positions)
        return reduce(
            np.kron, [build_stencil(t, p, along.count(a), a in self.domain.periodic) for a, t, p in parts], np.eye(1)
        )

    def _build_derivative_matrix(self, along: tuple[str, ...]) -> np.ndarray:
        return self._build_operator(self.coordinates, along)

    def compute_interpolation_weights(self, site: Site) -> np.ndarray:
        """Return the node weights that interpolate a field at `site`."""
        return self._build_operator([np.array([dict(site)[axis]]) for axis in self.axes], ())[0]

    def compute_quadrature_weights(self) -> np.ndarray:
        """Return the trapezoid weights that give the spatial mean."""
        ends = [
            np.isin(self.node_coordinates[a], self.domain.bounds[a]) for a in self.axes if a not in self.domain.periodic
        ]
        return (weights := np.ones(self.node_count) / 2.0 ** np.sum(ends, axis=0)) / weights.sum()

    def compute_correlation(self, length_fraction: float) -> np.ndarray:
        """Return a squared exponential correlation matrix whose length scale is `length_fraction` of each axis."""
        squares = np.zeros((self.node_count, self.node_count))
        for axis, position in self.node_coordinates.items():
            distances = np.subtract.outer(position, position) / self.domain.get_length(axis)
            squares += (np.sin(np.pi * distances) / np.pi if axis in self.domain.periodic else distances) ** 2
        return np.exp(-squares / (2 * length_fraction**2))

    def get_face_nodes(self, axis: str, end: int, depth: int) -> np.ndarray:
        """Return the indices of the nodes that lie `depth` layers inside the lower (0) or upper (1) `end` of `axis`."""
        coordinates = self.coordinates[self.axes.index(axis)]
        return np.flatnonzero(self.node_coordinates[axis] == coordinates[-1 - depth if end else depth])


class BoundaryConditions:
    """The boundary conditions of one field, as an affine map: values = `extension_matrix` @ state + offsets.

    On a face that needs a condition and has none, `is_unconstrained` is set, and the values are estimated from the
    sensors.
    """

    def __init__(self, problem: Problem, grid: RegularGrid, field: str) -> None:
        self.grid = grid
        self.time_axis = problem.scope.time or "t"
        self.extension_matrix = np.eye(grid.node_count)
        self.is_unconstrained = np.zeros(grid.node_count, bool)
        self.unconstrained_faces: dict[tuple[str, int, int], np.ndarray] = {}
        rows = dict[int, np.ndarray]()
        self._boundary_values = []
        assigned_nodes = set[int]()
        for axis in (axis for axis in grid.axes if axis not in grid.domain.periodic):
            axis_conditions = [
                condition
                for condition in problem.conditions
                if list(dict(condition.site)) == [axis] and field in collect_names(condition.expression)
            ]
            for end in (0, 1):
                face_conditions = [
                    condition
                    for condition in axis_conditions
                    if grid.domain.find_endpoint(axis, condition.site[0][1]) == end
                ]
                order = problem.get_order(field, axis)
                for depth in range(len(face_conditions), (order + 1) // 2 if len(axis_conditions) < order else 0):
                    self.is_unconstrained[grid.get_face_nodes(axis, end, depth)] = True
                    self.unconstrained_faces[axis, end, depth] = grid.get_face_nodes(axis, end, depth)
                for depth, condition in enumerate(face_conditions):
                    nodes = grid.get_face_nodes(axis, end, depth)
                    face_nodes = grid.get_face_nodes(axis, end, 0)
                    is_unassigned = np.array([node not in assigned_nodes for node in nodes])
                    matrix, boundary_value = self._linearize_condition(condition, field)
                    rows |= dict(zip(nodes[is_unassigned], matrix[face_nodes[is_unassigned]]))
                    self._boundary_values.append(
                        (ExpressionProgram.from_expressions([boundary_value]), face_nodes[is_unassigned])
                    )
                    assigned_nodes |= set(nodes)
        self.is_constrained = np.isin(np.arange(grid.node_count), list(rows))
        self.is_unconstrained &= ~self.is_constrained
        if rows:
            matrix = np.array(list(rows.values()))
            nodes = np.array(list(rows))
            constrained_matrix = matrix[:, nodes]
            self._constraint_inverse = np.zeros((grid.node_count, len(nodes)))
            self._constraint_inverse[nodes] = np.linalg.pinv(constrained_matrix)
            self.extension_matrix = self.extension_matrix * ~self.is_constrained - self._constraint_inverse @ (
                matrix * ~self.is_constrained
            )

    def _linearize_condition(self, condition: Statement, field: str) -> tuple[np.ndarray, sp.Expr]:
        grid = self.grid
        condition_jets = collect_jets(condition.expression)
        coefficients = [differentiate(condition.expression, jet) for jet in condition_jets]
        boundary_value = -condition.expression.xreplace(dict.fromkeys(condition_jets, 0))
        is_single_field = all(
            jet.field == field and not jet.site and self.time_axis not in jet.along for jet in condition_jets
        )
        if (
            not is_single_field
            or collect_names(*coefficients) - set(grid.axes)
            or collect_names(sp.S.Zero + boundary_value) - {*grid.axes, self.time_axis}
        ):
            condition.text.fail(
                "a forecast takes conditions that are known, and linear in one field. Without this one, the "
                "edge is estimated from the sensors."
            )
        parts = (
            evaluate(s, grid.node_coordinates, grid.node_count)[:, None] * grid.get_derivative_matrix(j.along)
            for j, s in zip(condition_jets, coefficients)
        )
        return sum(parts, np.zeros(1)), boundary_value

    def compute_offsets(self, times: np.ndarray) -> np.ndarray | float:
        if not self._boundary_values:
            return 0.0
        values = self.grid.node_coordinates | {self.time_axis: times[:, None]}
        boundary_value = [
            program.evaluate_stacked(values, (len(times), self.grid.node_count))[0][:, face_nodes]
            for program, face_nodes in self._boundary_values
        ]
        return np.hstack(boundary_value) @ self._constraint_inverse.T
