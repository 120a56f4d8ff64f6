"""A continuous-time state-space model: dz/dt = known terms + network, observed through sensors.

States have shape `(batch, variables · nodes)` and are normalized by their characteristic magnitudes. The parameter
vector holds the normalized unknown constants, followed by the network's output weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp
import torch
from torchdiffeq import odeint

from foreknow.physics.dynamics.correction import CorrectionNetwork
from foreknow.physics.dynamics.evolution import build_first_order_system
from foreknow.physics.dynamics.grid import BoundaryConditions, RegularGrid
from foreknow.physics.language.conditions import extract_site
from foreknow.physics.language.differentiation import differentiate
from foreknow.physics.language.problem import Problem
from foreknow.physics.language.program import ExpressionProgram, Operand
from foreknow.physics.language.symbols import Jet, collect_jets

_MAX_NORMALIZED_STATE = 1e3
MAX_SUBSTEPS = 400
_PROJECTION_STEPS = 3
Arrays = dict[str, np.ndarray]


class _NodeProgram:
    """Expressions evaluated at every node, with their partial derivatives with respect to jets and constants."""

    def __init__(self, expressions: Sequence[sp.Expr], constants: Sequence[str]) -> None:
        self.values = ExpressionProgram.from_expressions(expressions)
        pairs = [
            (row, symbol)
            for row, expression in enumerate(expressions)
            for symbol in sorted(expression.free_symbols, key=str)
        ]
        self.pairs = [(row, symbol) for row, symbol in pairs if isinstance(symbol, Jet) or symbol.name in constants]
        self.partials = ExpressionProgram.from_expressions(
            differentiate(expressions[row], symbol) for row, symbol in self.pairs
        )


class Transition(NamedTuple):
    """The state after a step, and its Jacobians with respect to the initial state, the parameters and the noise."""

    next_states: np.ndarray
    state_jacobian: np.ndarray
    parameter_jacobian: np.ndarray
    noise_jacobian: np.ndarray
    known_noise_variance: np.ndarray
    """The variance rate of the noise that the equations state."""


class StateSpaceModel:
    """A problem discretized in space, with a network for the missing terms.

    Attributes:
        evolving_mask: Of shape `(variables, nodes)`: the values that no boundary condition fixes.
        governed_mask: Those of `evolving_mask` to which the known rates apply.
        arrays: The fitted arrays by their stored names. `parameters`, `prior_mean`, `prior_variance`, `variance_groups`
            and `covariance_root` describe the parameters; `process_variance` and `sensor_variance` the noise; and the
            `*_center` and `*_scale` arrays the normalization.
    """

    def __init__(self, problem: Problem, channels: Sequence[str], nodes: int | None = None) -> None:
        self.problem = problem
        self.time_axis = problem.scope.time or "t"
        self.constants = problem.constants
        self.first_order_system = build_first_order_system(problem)
        self.grid = RegularGrid(problem, nodes)
        self.state_variables = self.first_order_system.state_variables
        grid = self.grid
        self.state_size = len(self.state_variables) * grid.node_count
        self.learnable_indices = np.flatnonzero(self.first_order_system.is_learnable)
        self.boundaries = {field: BoundaryConditions(problem, grid, field) for field in problem.fields}
        self.sensors = [
            extract_site(problem.sensors[name], problem.source.locate_key(name), problem.domain) for name in channels
        ]
        for expression, text, site in self.sensors:
            if set(dict(site)) != set(grid.axes) or any(jet.site for jet in collect_jets(expression)):
                text.fail("a sensor of a forecast must be at one position in space, as in u(x=0.5).")
        self.sensor_weights = np.array([grid.compute_interpolation_weights(sensor.site) for sensor in self.sensors])
        self.inputs = self.state_variables + [Jet(field, [axis]) for field in problem.fields for axis in grid.axes]
        groups = [
            self.first_order_system.rates,
            [sensor.expression for sensor in self.sensors],
            [quantity.expression for quantity in problem.conserved],
        ]
        self.rate_program, self.sensor_program, self.conserved_program = (
            _NodeProgram(group, self.constants) for group in groups
        )
        self.diffusion_program = ExpressionProgram.from_expressions(self.first_order_system.diffusions)
        self.jet_operators = {}
        for jet in collect_jets(
            *self.inputs, *self.first_order_system.diffusions, *(expression for group in groups for expression in group)
        ):
            variable = Jet(jet.field, [axis for axis in jet.along if axis == self.time_axis])
            along = tuple(axis for axis in jet.along if axis != self.time_axis)
            if variable not in self.state_variables:
                problem.source.locate_key("sensors").fail(
                    f"{jet} is not part of the state, so it cannot be read or conserved."
                )
            self.jet_operators[jet] = (
                self.state_variables.index(variable),
                grid.get_derivative_matrix(along),
                grid.get_derivative_matrix(along) @ self.boundaries[jet.field].extension_matrix,
            )
        is_highest = [
            Jet(variable.field, (*variable.along, self.time_axis)) not in self.state_variables
            for variable in self.state_variables
        ]
        boundaries = [self.boundaries[variable.field] for variable in self.state_variables]
        self.evolving_mask = np.array([~boundary.is_constrained for boundary in boundaries])
        self.governed_mask = np.array(
            [
                ~(boundary.is_constrained | boundary.is_unconstrained & is_highest_derivative)
                for boundary, is_highest_derivative in zip(boundaries, is_highest)
            ]
        )
        faces = {
            key: nodes for boundary in self.boundaries.values() for key, nodes in boundary.unconstrained_faces.items()
        }
        self.correction = CorrectionNetwork([*map(str, self.inputs), *grid.axes], grid.node_count, list(faces.values()))
        self.use_projection = bool(problem.conserved)
        self.arrays: Arrays = {}

    @property
    def time_step(self) -> float:
        """The median sampling interval of the training data."""
        return float(self.arrays["time_step"])

    @property
    def sensor_noise(self) -> np.ndarray:
        """The standard deviation of each channel's measurement error, in the user's units."""
        return self.arrays["channel_scale"] * np.sqrt(self.arrays["sensor_variance"])

    @property
    def constant_values(self) -> dict[str, float]:
        """The value of each unknown constant, in the user's units."""
        values = self.arrays["parameters"][: len(self.constants)] * self.arrays["constant_scale"]
        return dict(zip(self.constants, values.tolist()))

    def _bind_symbols(self, t: np.ndarray, states: np.ndarray) -> dict[str, Operand]:
        arrays = self.arrays
        grid = self.grid
        normalized = states.reshape(len(states), -1, grid.node_count).clip(
            -_MAX_NORMALIZED_STATE, _MAX_NORMALIZED_STATE
        )
        state = arrays["state_center"][:, None] + arrays["state_scale"][:, None] * normalized
        values: dict[str, Operand] = self.constant_values | {self.time_axis: t[:, None]}
        if not grid.axes:
            return values | {variable.name: state[:, index] for index, variable in enumerate(self.state_variables)}
        offsets = {
            field: boundary.compute_offsets(t)
            for field, boundary in self.boundaries.items()
            if boundary.is_constrained.any()
        }
        for jet, (index, derivative_matrix, filled_matrix) in self.jet_operators.items():
            values[jet.name] = state[:, index] @ filled_matrix.T
            if jet.field in offsets and self.time_axis not in jet.along:
                values[jet.name] += offsets[jet.field] @ derivative_matrix.T
        return values | grid.node_coordinates

    def describe_state(self, t: float, states: np.ndarray) -> dict[str, float | list[float]]:
        """Return the state in the user's units: a number per variable, or a PDE's node values and coordinates."""
        values = self._bind_symbols(np.array([t]), states[None])
        return {name: np.squeeze(values[name]).tolist() for name in (*map(str, self.state_variables), *self.grid.axes)}

    @property
    def _weights(self) -> np.ndarray:
        return (
            self.arrays["parameters"][len(self.constants) :].reshape(len(self.learnable_indices), -1)
            * self.arrays["angular_frequency"]
        )

    def compute_rate_parts(self, t: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the known rates `(batch, variables, nodes)` and the network's rates for the learnable variables."""
        values = self._bind_symbols(t, states)
        known = (
            self.rate_program.values.evaluate_stacked(values, (len(states), self.grid.node_count)).swapaxes(0, 1)
            / self.arrays["state_scale"][:, None]
        )
        learned = self.correction.compute_features(self.arrays, values, len(states)) @ self._weights.T
        return known * self.governed_mask, learned.swapaxes(1, 2)

    def compute_rates(self, t: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Return the time derivative of each state."""
        known, learned = self.compute_rate_parts(t, states)
        known[:, self.learnable_indices] += learned
        return (np.where(np.isfinite(known), known, 0) * self.evolving_mask).reshape(len(states), -1)

    def compute_jacobians(self, t: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the Jacobians of the rate with respect to the state and the parameters."""
        arrays = self.arrays
        values = self._bind_symbols(t, states)
        batch_size = len(states)
        node_count = self.grid.node_count
        state_jacobian = np.zeros(
            (batch_size, len(self.state_variables), node_count, len(self.state_variables), node_count)
        )
        parameter_jacobian = np.zeros((batch_size, len(self.state_variables), node_count, len(arrays["parameters"])))
        known_partials = self.rate_program.partials.evaluate_stacked(values, (batch_size, node_count))
        pairs = [
            (row, symbol, partial * self.governed_mask[row] / arrays["state_scale"][row])
            for (row, symbol), partial in zip(
                self.rate_program.pairs, np.where(np.isfinite(known_partials), known_partials, 0)
            )
        ]
        features, network_jacobians = self.correction.compute_jacobians(arrays, values, batch_size, self._weights)
        for index, row in enumerate(self.learnable_indices.tolist()):
            start = len(self.constants) + index * features.shape[-1]
            parameter_jacobian[:, row, :, start : start + features.shape[-1]] = arrays["angular_frequency"] * features
            pairs += [
                (row, jet, network_jacobians[index][..., input_index]) for input_index, jet in enumerate(self.inputs)
            ]
        for row, symbol, partial in pairs:
            if isinstance(symbol, Jet):
                variable_index, _, matrix = self.jet_operators[symbol]
                state_jacobian[:, row, :, variable_index] += partial[..., None] * (
                    arrays["state_scale"][variable_index] * matrix
                )
            else:
                index = self.constants.index(symbol.name)
                parameter_jacobian[:, row, :, index] = partial * arrays["constant_scale"][index]
        evolving_mask = self.evolving_mask.reshape(-1, 1)
        shape = (batch_size, self.state_size, -1)
        return state_jacobian.reshape(shape) * evolving_mask, parameter_jacobian.reshape(shape) * evolving_mask

    def _reduce_over_nodes(
        self, program: _NodeProgram, weights: np.ndarray, t: np.ndarray, states: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return weighted sums over the nodes, `(batch, sums)`, and their Jacobians for the state and the constants."""
        arrays = self.arrays
        values = self._bind_symbols(t, states)
        shape = (len(states), self.grid.node_count)
        state_jacobian = np.zeros((len(states), len(weights), len(self.state_variables), self.grid.node_count))
        constant_jacobian = np.zeros((len(states), len(weights), len(self.constants)))
        for (row, symbol), partial in zip(program.pairs, program.partials.evaluate_stacked(values, shape)):
            if isinstance(symbol, Jet):
                variable_index, _, matrix = self.jet_operators[symbol]
                state_jacobian[:, row, variable_index] += (
                    arrays["state_scale"][variable_index] * (partial * weights[row]) @ matrix
                )
            else:
                index = self.constants.index(symbol.name)
                constant_jacobian[:, row, index] = arrays["constant_scale"][index] * partial @ weights[row]
        sums = np.einsum("rbn,rn->br", program.values.evaluate_stacked(values, shape), weights)
        return sums, state_jacobian.reshape(len(states), len(weights), -1), constant_jacobian

    def observe(self, t: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the sensor values and their Jacobians with respect to the state and the constants."""
        return self._reduce_over_nodes(self.sensor_program, self.sensor_weights, t, states)

    def compute_conserved_quantities(self, t: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, ...]:
        return self._reduce_over_nodes(
            self.conserved_program,
            np.tile(self.grid.compute_quadrature_weights(), (len(self.problem.conserved), 1)),
            t,
            states,
        )

    def advance_states(self, t: np.ndarray, dt: np.ndarray, states: np.ndarray) -> Transition:
        """Advance each state by its own `dt` with RK4. The Jacobians come from a linearization at the midpoint."""

        def compute_scaled_rate(fraction: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(dt[:, None] * self.compute_rates(t + float(fraction) * dt, state.numpy()))

        half_step_count = int(np.clip(np.ceil(dt.max() / self.arrays["max_substep"] / 2), 1, MAX_SUBSTEPS))
        substep_states = odeint(
            compute_scaled_rate,
            torch.from_numpy(states),
            torch.linspace(0, 1, 2 * half_step_count + 1).double(),
            method="rk4",
        ).numpy()
        midpoint_states = substep_states[half_step_count].clip(-_MAX_NORMALIZED_STATE, _MAX_NORMALIZED_STATE)
        next_states = substep_states[-1].clip(-_MAX_NORMALIZED_STATE, _MAX_NORMALIZED_STATE)
        state_jacobian, parameter_jacobian = self.compute_jacobians(t + dt / 2, midpoint_states)
        substep_matrix = state_jacobian * dt[:, None, None] / (2 * half_step_count)
        half_transition = np.eye(self.state_size)
        for order in (4, 3, 2, 1):
            half_transition = np.eye(self.state_size) + substep_matrix @ half_transition / order
        half_transition = np.linalg.matrix_power(half_transition, half_step_count)
        transition = half_transition @ half_transition
        if self.use_projection:
            initial_values, initial_normals, _ = self.compute_conserved_quantities(t, states)
            for _ in range(_PROJECTION_STEPS):
                final_values, normals, _ = self.compute_conserved_quantities(t + dt, next_states)
                lengths = np.linalg.norm(normals := np.nan_to_num(normals), axis=2, keepdims=True) + 1e-300
                pseudoinverse = np.linalg.pinv(normals / lengths, 1e-6) / lengths.swapaxes(1, 2)
                next_states = (
                    next_states - np.nan_to_num(pseudoinverse @ (final_values - initial_values)[..., None])[..., 0]
                )
            transition = transition + pseudoinverse @ (initial_normals - normals @ transition)
            half_transition = half_transition - pseudoinverse @ (normals @ half_transition)
        diffusions = self.diffusion_program.evaluate_stacked(
            self._bind_symbols(t + dt / 2, midpoint_states), (len(states), self.grid.node_count)
        )
        known_noise_variance = (
            np.nan_to_num(diffusions.swapaxes(0, 1) / self.arrays["state_scale"][:, None]).reshape(len(states), -1) ** 2
        )
        return Transition(
            next_states,
            transition,
            half_transition @ parameter_jacobian * dt[:, None, None],
            half_transition * np.sqrt(dt)[:, None, None],
            known_noise_variance,
        )
