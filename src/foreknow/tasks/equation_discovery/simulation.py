"""The discovered equations, integrated over the last fifth of a trajectory, which their coefficients exclude."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import sympy as sp
from scipy import integrate, interpolate

from foreknow.physics.discovery.regression import get_validation_start
from foreknow.physics.discovery.trajectory import PreparedTrajectory
from foreknow.physics.dynamics.stencils import build_stencil
from foreknow.physics.language.program import ExpressionProgram
from foreknow.physics.language.scope import MAX_ORDER
from foreknow.physics.language.symbols import Jet, collect_jets

_MIN_NODES = 32
_MAX_NODES_BY_DIMENSION = {1: 512, 2: 64}
_MAX_IMPLICIT_STATE_SIZE = 512
_MAX_TIMES = 400
_MAX_STEPS = 4000
_BOUNDARY_WIDTH = 3
_TOLERANCE = 1e-6
_MAX_SQUARED_ERROR = 1e4


class SimulationAxis(NamedTuple):
    """The grid of one spatial axis."""

    nodes: np.ndarray
    is_periodic: bool


def _is_periodic(values: np.ndarray, axis: int, noise_level: float) -> bool:
    """Return whether second differences across the two ends of `axis` are about as small as those next to them."""
    lines = np.moveaxis(values, axis, 0)
    across_ends, interior = (np.diff(np.roll(lines, shift, 0)[:6], 2, axis=0) for shift in (3, -2))
    return bool(np.std(across_ends) <= 2 * np.std(interior) + noise_level + 1e-4 * values.std())


def _drop_spatial_derivatives(jet: Jet) -> Jet:
    return Jet(jet.field, [axis for axis in jet.along if axis == "t"])


class ValidationSimulation:
    """A lazy method-of-lines simulation. Nonperiodic boundaries and fields without an equation follow the data.

    Args:
        trajectory: The measurements.
        rates: The right side for each field's highest time derivative.
        allow_periodic: Whether an axis on which the data appears periodic is treated as such.
    """

    def __init__(self, trajectory: PreparedTrajectory, rates: Mapping[Jet, sp.Expr], allow_periodic: bool) -> None:
        self._trajectory = trajectory
        self._allow_periodic = allow_periodic
        self.axes = trajectory.axes
        times = trajectory.grid.axes[0]
        first_row = int(np.searchsorted(times, get_validation_start(trajectory)))
        self._rows = np.arange(first_row, len(times))[:: (len(times) - first_row) // _MAX_TIMES + 1]
        self.times = times[self._rows]
        self.fields = [jet.field for jet in rates]
        self._variables = [Jet(jet.field, jet.along[:order]) for jet in rates for order in range(len(jet.along))]
        derivatives = [Jet(variable.field, (*variable.along, "t")) for variable in self._variables]
        self._rates = [rates.get(derivative, derivative) for derivative in derivatives]

    @cached_property
    def space_axes(self) -> list[SimulationAxis]:
        """The simulation grid, with about two nodes for each feature of the data."""
        trajectory = self._trajectory
        space_axes = []
        for axis, coordinates in enumerate(trajectory.grid.axes[1:], 1):
            is_periodic = self._allow_periodic and all(
                _is_periodic(values[self._rows], axis, noise_level)
                for values, noise_level in zip(trajectory.grid.values, trajectory.noise_levels)
            )
            node_count = max(int(2 * len(coordinates) / trajectory.feature_sizes[axis]), _MIN_NODES)
            node_count = min(node_count, len(coordinates), _MAX_NODES_BY_DIMENSION[len(self.axes) - 1])
            end = coordinates[-1] + (coordinates[1] - coordinates[0] if is_periodic else 0)
            nodes = np.linspace(coordinates[0], end, node_count, endpoint=not is_periodic)
            space_axes.append(SimulationAxis(nodes, is_periodic))
        return space_axes

    def _resample(self, values: np.ndarray) -> np.ndarray:
        values = values[self._rows]
        for axis, (nodes, _) in enumerate(self.space_axes, 1):
            values = interpolate.make_interp_spline(self._trajectory.grid.axes[axis], values, axis=axis)(nodes)
        return values

    @cached_property
    def measured(self) -> dict[str, np.ndarray]:
        """Each field's held-out data on the simulation grid, of shape `(times, *nodes)`."""
        values_by_field = dict(zip(self._trajectory.fields, self._trajectory.grid.values))
        return {name: self._resample(values_by_field[name]) for name in self.fields}

    def _build_boundary_mask(self) -> np.ndarray:
        is_boundary = np.zeros([len(axis.nodes) for axis in self.space_axes], bool)
        for index, axis in enumerate(self.space_axes):
            if not axis.is_periodic:
                np.moveaxis(is_boundary, index, 0)[list(range(-_BOUNDARY_WIDTH, _BOUNDARY_WIDTH))] = True
        return is_boundary

    @cached_property
    def simulated(self) -> dict[str, np.ndarray]:
        """The counterpart of `measured`. It is NaN from where the integration fails or reaches `_MAX_STEPS`."""
        program = ExpressionProgram.from_expressions(self._rates)
        base_jets = {jet: _drop_spatial_derivatives(jet) for jet in collect_jets(*self._rates)}
        smoothed = {
            jet: self._resample(self._trajectory.compute_derivative(jet))
            for jet in {*base_jets.values(), *self._variables}
        }
        interpolants = {jet: interpolate.make_interp_spline(self.times, values, 1) for jet, values in smoothed.items()}
        initial_state = np.array([smoothed[variable][0] for variable in self._variables])
        stencils = {
            name: [build_stencil(nodes, nodes, order, is_periodic) for order in range(MAX_ORDER + 1)]
            for name, (nodes, is_periodic) in zip(self.axes[1:], self.space_axes)
        }
        positions = dict(zip(self.axes[1:], np.ix_(*(axis.nodes for axis in self.space_axes))))
        is_boundary = self._build_boundary_mask()

        def unpack_state(t: float, flat_state: np.ndarray) -> dict[Jet, np.ndarray]:
            state = dict(zip(self._variables, flat_state.reshape(initial_state.shape)))
            for jet, interpolant in interpolants.items():
                if jet not in state:
                    state[jet] = interpolant(t)
                elif is_boundary.any():
                    state[jet] = np.where(is_boundary, interpolant(t), state[jet])
            return state

        def compute_rates(t: float, flat_state: np.ndarray) -> np.ndarray:
            state = unpack_state(t, flat_state)
            values = {"t": t} | positions
            for jet, base_jet in base_jets.items():
                derivative = state[base_jet]
                for axis, matrices in stencils.items():
                    derivative = np.tensordot(derivative, matrices[jet.along.count(axis)], (0, 1))
                values[jet.name] = derivative
            rates = np.array([np.broadcast_to(rate, is_boundary.shape) for rate in program(values)])
            return np.where(is_boundary, 0.0, rates).ravel()

        scales = np.repeat([smoothed[variable].std() + 1e-300 for variable in self._variables], is_boundary.size)
        solver_class = integrate.LSODA if initial_state.size <= _MAX_IMPLICIT_STATE_SIZE else integrate.RK45
        solver = solver_class(
            compute_rates,
            self.times[0],
            initial_state.ravel(),
            self.times[-1],
            rtol=_TOLERANCE,
            atol=_TOLERANCE * scales,
        )
        simulated = {name: np.full_like(self.measured[name], np.nan) for name in self.fields}
        next_row = 0
        for _ in range(_MAX_STEPS):
            if solver.status != "running" or solver.step():
                break
            stop_row = int(np.searchsorted(self.times, solver.t, "right"))
            for row in range(next_row, stop_row):
                state = unpack_state(self.times[row], solver.dense_output()(self.times[row]))
                for name in self.fields:
                    simulated[name][row] = state[Jet(name)]
            next_row = stop_row
        return simulated

    @cached_property
    def error(self) -> float | None:
        """The root mean square error, noise included, in standard deviations of the data. None if it diverges."""
        values_by_field = dict(zip(self._trajectory.fields, self._trajectory.grid.values))
        with np.errstate(all="ignore"):
            squared_errors = [
                np.mean((self.simulated[name] - measured) ** 2) / values_by_field[name].var()
                for name, measured in self.measured.items()
            ]
        return float(np.mean(squared_errors) ** 0.5) if np.max(squared_errors) < _MAX_SQUARED_ERROR else None
