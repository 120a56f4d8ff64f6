"""Collocation: statements at points as a least-squares problem in the network weights and unknown constants."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from foreknow.physics.geometry.domain import Domain, Points, count_points, select_points
from foreknow.physics.language.differentiation import check_size, differentiate
from foreknow.physics.language.program import ExpressionProgram, Operand
from foreknow.physics.language.symbols import collect_jets, compute_total_derivative, evaluate_at_site
from foreknow.physics.pinn.ansatz import get_output_jet
from foreknow.physics.pinn.network import Tape, TaylorNetwork, get_taylor_basis

_CHUNK_SIZE = 512


class CompiledExpressions:
    """Expressions that are evaluated at the same points, compiled in terms of the network outputs."""

    def __init__(
        self,
        expressions: Sequence[sp.Expr],
        fields: Mapping[str, sp.Expr],
        networks: Sequence[TaylorNetwork],
        constants: Sequence[str],
    ) -> None:
        output_locations = {
            get_output_jet(name).field: (network, index)
            for network in networks
            for index, name in enumerate(network.outputs)
        }
        depends = {name: network.axes for name, (network, _) in output_locations.items()}
        substitutions = {
            jet: evaluate_at_site(compute_total_derivative(fields[jet.field], jet.along, depends), jet.site)
            for jet in collect_jets(*expressions)
        }
        expressions = [expression.xreplace(substitutions) for expression in expressions]
        check_size(*expressions)
        outputs = collect_jets(*expressions)
        self.expression_count = len(expressions)
        self.constants = list(constants)
        self.network_calls = []
        for network, site in dict.fromkeys((output_locations[jet.field][0], jet.site) for jet in outputs):
            network_jets = [
                (index, jet)
                for index, jet in enumerate(outputs)
                if (output_locations[jet.field][0], jet.site) == (network, site)
            ]
            basis = get_taylor_basis(frozenset(jet.along for _, jet in network_jets))
            slots = [
                (index, jet.name, basis.channels.index(jet.along), output_locations[jet.field][1])
                for index, jet in network_jets
            ]
            self.network_calls.append((network, site, basis, slots))
        variables = [*outputs, *map(sp.Symbol, constants)]
        self.values = ExpressionProgram.from_expressions(expressions)
        self.partials = ExpressionProgram.from_expressions(
            differentiate(expression, variable) for expression in expressions for variable in variables
        )


@dataclass
class EvaluationContext:
    """What maps a parameter vector to fields. The vector starts with the constants, divided by `constant_scales`."""

    domain: Domain
    symbol_values: dict[str, float]
    constant_scales: dict[str, float]

    def get_constants(self, vector: np.ndarray) -> dict[str, float]:
        return {name: scale * value for (name, scale), value in zip(self.constant_scales.items(), vector)}


class CollocationBlock:
    """The residuals `weight · (expression − target)` of shape `(expressions, points)`, computed in chunks."""

    def __init__(
        self,
        expressions: CompiledExpressions,
        context: EvaluationContext,
        points: Points,
        weight: ArrayLike = 1.0,
        target: ArrayLike = 0.0,
    ) -> None:
        self.expressions = expressions
        self.context = context
        self.points = points
        self.shape = (expressions.expression_count, count_points(points))
        self.weight = np.broadcast_to(weight, self.shape)
        self.target = np.broadcast_to(target, self.shape)
        self.chunks = []
        for start in range(0, self.shape[1], _CHUNK_SIZE):
            chunk = select_points(points, point_slice := slice(start, start + _CHUNK_SIZE))
            site_points = [
                chunk | {axis: np.full(count_points(chunk), value) for axis, value in site}
                for _, site, _, _ in expressions.network_calls
            ]
            features = [
                network.compute_features(context.domain, coordinates, basis.channels)
                for (network, _, basis, _), coordinates in zip(expressions.network_calls, site_points)
            ]
            self.chunks.append((point_slice, chunk, features))

    def _run_forward_passes(self, vector: np.ndarray) -> Iterator[tuple[slice, int, dict[str, Operand], list[Tape]]]:
        known = self.context.symbol_values | self.context.get_constants(vector)
        for point_slice, chunk, features in self.chunks:
            values = known | chunk
            tapes = []
            for (network, _, basis, slots), inputs in zip(self.expressions.network_calls, features):
                output, tape = network.forward(vector, inputs, basis)
                values |= {
                    name: basis.factorials[channel] * output[channel, :, column] for _, name, channel, column in slots
                }
                tapes.append(tape)
            yield point_slice, count_points(chunk), values, tapes

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        out = np.empty(self.shape)
        for point_slice, count, values, _ in self._run_forward_passes(vector):
            out[:, point_slice] = self.expressions.values.evaluate_stacked(values, count)
        return self.weight * (out - self.target)

    def _accumulate_gradients(
        self, vector: np.ndarray, tapes: list[Tape], partials: np.ndarray, out: np.ndarray
    ) -> None:
        """Backpropagate `partials` of shape `(variables, points)` into `out`, which must be zero."""
        visited_networks = set()
        for (network, _, basis, slots), tape in zip(self.expressions.network_calls, tapes):
            cotangent = np.zeros((len(basis.channels), partials.shape[1], len(network.outputs)))
            for index, _, channel, column in slots:
                cotangent[channel, :, column] = basis.factorials[channel] * partials[index]
            target = np.zeros_like(out) if network in visited_networks else out
            network.backward(vector, tape, basis, cotangent, target)
            if network in visited_networks:
                out += target
            visited_networks.add(network)
        if constant_scales := list(self.context.constant_scales.values()):
            constant_partials = partials[-len(constant_scales) :].T * constant_scales
            out[..., : len(constant_scales)] = constant_partials if out.ndim == 2 else constant_partials.sum(0)

    def _compute_partials(self, values: dict[str, Operand], point_slice: slice, count: int) -> np.ndarray:
        partials = self.expressions.partials.evaluate_stacked(values, count).reshape(
            self.expressions.expression_count, -1, count
        )
        return np.where(np.isfinite(partials), partials, 0) * self.weight[:, None, point_slice]

    def compute_jacobian(self, vector: np.ndarray, out: np.ndarray) -> None:
        """Write the Jacobian into `out`, a zero array of shape `(expressions, points, weights)`."""
        for point_slice, count, values, tapes in self._run_forward_passes(vector):
            for rows, partials in zip(out, self._compute_partials(values, point_slice, count)):
                self._accumulate_gradients(vector, tapes, partials, rows[point_slice])

    def compute_gradient(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        """Return half the sum of squares and its gradient, without materializing the Jacobian."""
        cost = 0.0
        total = np.zeros_like(vector)
        for point_slice, count, values, tapes in self._run_forward_passes(vector):
            residuals = self.weight[:, point_slice] * (
                self.expressions.values.evaluate_stacked(values, count) - self.target[:, point_slice]
            )
            partials = (self._compute_partials(values, point_slice, count) * residuals[:, None]).sum(0)
            self._accumulate_gradients(vector, tapes, partials, chunk_gradient := np.zeros_like(vector))
            cost = cost + (residuals**2).sum() / 2
            total = total + chunk_gradient
        return cost, total


@dataclass
class LeastSquaresProblem:
    """Half the sum of squares of the blocks' residuals and of `ridge · (vector − center)`."""

    blocks: list[CollocationBlock]
    ridge: np.ndarray
    center: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def row_count(self) -> int:
        return sum(block.weight.size for block in self.blocks)

    def compute_residuals(self, vector: np.ndarray) -> np.ndarray:
        return np.concatenate([block(vector).ravel() for block in self.blocks])

    def compute_jacobian(self, vector: np.ndarray) -> np.ndarray:
        out = np.zeros((self.row_count, len(vector)))
        offset = 0
        for block in self.blocks:
            block.compute_jacobian(
                vector, out[offset : (offset := offset + block.weight.size)].reshape(*block.shape, len(vector))
            )
        return out

    def compute_gradient(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        costs, gradients = zip(*(block.compute_gradient(vector) for block in self.blocks))
        ridge_residuals = self.ridge * (vector - self.center)
        return sum(costs) + ridge_residuals @ ridge_residuals / 2, sum(gradients) + self.ridge * ridge_residuals
