"""A solved problem: a torch module from points to fields, which can be saved, loaded and scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.data.sources import Data, PathLike
from foreknow.errors import DataError, format_truncated
from foreknow.evaluation.metrics import Metrics
from foreknow.io.arrays import is_array_source
from foreknow.io.clock import TimeEncoding, open_timed_chunks
from foreknow.io.columns import ColumnTable
from foreknow.physics.geometry.domain import Domain, Points
from foreknow.physics.language.program import ExpressionProgram
from foreknow.physics.pinn.fit import SubdomainFit
from foreknow.physics.pinn.measurements import Measurements, Sensor, check_inside_domain, read_coordinates, read_points
from foreknow.physics.pinn.network import TaylorNetwork
from foreknow.physics.pinn.residual_report import ResidualReport
from foreknow.physics.pinn.subdomain import Subdomain
from foreknow.serialization.state import ModelState, Report
from foreknow.serialization.time_encoding import restore_time_encoding, store_time_encoding
from foreknow.tasks.base import Model
from foreknow.tasks.config import EvaluationConfig, PredictionConfig
from foreknow.tasks.pde_solving.config import PdeSolvingConfig
from foreknow.tasks.pde_solving.manifest import SolutionManifest
from foreknow.tasks.pde_solving.plots import plot_solution

PLOT_NAME = "solution.png"
_BATCH_SIZE = 65_536


class FieldPrediction(TypedDict):
    """The solution at one point."""

    prediction: dict[str, float]
    """The value of each field."""


@dataclass(frozen=True, kw_only=True)
class ProblemSummary:
    """What a solution retains of its problem."""

    fields: list[str]
    equations: list[str]
    text: str
    """The problem as the user gave it, for reference."""
    time_axis: str | None
    marching_axis: str | None
    """The axis along which the subdomains follow each other."""
    time_encoding: TimeEncoding | None


class Solution(nn.Module, Model[FieldPrediction]):
    """The result of `solve`: a differentiable module from points `(..., axes)` to fields `(..., fields)` in float64.

    Attributes:
        axes: The names of the input columns, in order.
        fields: The names of the output columns, in order.
        report: Whether the run converged, its residuals, and the inferred constants with their intervals.

    Example:
        >>> import foreknow as fk
        >>> solution = fk.solve({"equations": "u_t = 2*t", "conditions": "u(0) = 1", "domain": {"t": [0, 1]}})
        >>> solution(torch.tensor([[0.5], [1.0]])).round(decimals=3).tolist()
        [[1.25], [2.0]]
    """

    config_class = PdeSolvingConfig
    weights: Tensor
    """The parameter vector of each subdomain, of shape `(subdomains, parameters)`."""

    def __init__(self, subdomains: list[Subdomain], weights: Tensor, summary: ProblemSummary, report: Report) -> None:
        super().__init__()
        self.subdomains = subdomains
        self.summary = summary
        self.report = report
        first_domain = subdomains[0].domain
        last_domain = subdomains[-1].domain
        self.axes = list(first_domain.bounds)
        self.fields = list(summary.fields)
        bounds = {axis: (first_domain.bounds[axis][0], last_domain.bounds[axis][1]) for axis in self.axes}
        self.domain = Domain(bounds, first_domain.disc, first_domain.periodic)
        self.register_buffer("weights", weights)
        # Only the plot uses these two. They are not stored.
        self.residual_report: ResidualReport | None = None
        self.sensors: Sequence[Sensor] = ()

    @classmethod
    def from_fits(
        cls,
        fits: Sequence[SubdomainFit],
        report: Report,
        marching_axis: str | None = None,
        measurements: Measurements | None = None,
    ) -> Self:
        """Collect the trained networks of consecutive subdomains."""
        problem = fits[0].compiled.problem
        summary = ProblemSummary(
            fields=list(fits[0].compiled.ansatz.fields),
            equations=[equation.text.text for equation in problem.equations],
            text=problem.source.text or repr(problem.source.entries),
            time_axis=problem.scope.time,
            marching_axis=marching_axis,
            time_encoding=measurements.time_encoding if measurements else None,
        )
        weights = torch.from_numpy(np.stack([fit.vector for fit in fits]))
        solution = cls([Subdomain.from_fit(fit) for fit in fits], weights, summary, report)
        solution.sensors = measurements.sensors if measurements else ()
        return solution

    @property
    def constants(self) -> dict[str, float]:
        """The value of each inferred constant. `report["constants"]` has their intervals."""
        return {name: estimate["value"] for name, estimate in self.report["constants"].items()}

    def forward(self, points: Tensor) -> Tensor:
        """Return the fields `(..., fields)` at `points` of shape `(..., axes)`."""
        flat_points = points.to(self.weights).reshape(-1, len(self.axes))
        axis = self.summary.marching_axis or self.axes[0]
        starts = flat_points.new_tensor([subdomain.domain.bounds[axis][0] for subdomain in self.subdomains[1:]])
        subdomain_indices = torch.bucketize(flat_points[:, self.axes.index(axis)].contiguous(), starts)
        values = flat_points.new_zeros(len(flat_points), len(self.fields))
        for index in subdomain_indices.unique().tolist():
            mask = subdomain_indices == index
            values[mask] = self.subdomains[index](self.weights[index], dict(zip(self.axes, flat_points[mask].T)))
        return values.reshape(*points.shape[:-1], len(self.fields))

    @torch.no_grad()
    def at(self, points: Points) -> dict[str, np.ndarray]:
        """Evaluate the fields without gradients, and without checking that the points are inside the domain.

        Args:
            points: A number or an array of coordinates for each axis. They are broadcast together.

        Returns:
            An array of the broadcast shape for each field.
        """
        coordinates = np.stack(np.broadcast_arrays(*(np.asarray(points[axis], dtype=float) for axis in self.axes)), -1)
        batches = torch.from_numpy(coordinates).reshape(-1, len(self.axes)).split(_BATCH_SIZE)
        values = torch.cat([self(batch).cpu() for batch in batches]).numpy()
        return {name: column.reshape(coordinates.shape[:-1]) for name, column in zip(self.fields, values.T)}

    def _evaluate_rows(self, table: ColumnTable) -> dict[str, np.ndarray]:
        points = read_coordinates(table, self.axes, self.summary.time_axis, self.summary.time_encoding)
        check_inside_domain(self.domain, points, table)
        return self.at(points)

    def generate_predictions(self, data: Data, config: PredictionConfig) -> Iterator[FieldPrediction]:
        if is_array_source(data):
            data = read_points(data, self.axes, self.fields)
        summary = self.summary
        iterate_chunks = open_timed_chunks(data, {*self.axes, *self.fields}, summary.time_axis, summary.time_encoding)
        for table in iterate_chunks():
            values = self._evaluate_rows(table)
            for row in zip(*values.values()):
                yield {"prediction": dict(zip(values, map(float, row)))}

    def compute_metrics(self, data: Data, config: EvaluationConfig) -> Metrics:
        """Return the relative L2 error and the largest absolute error of the fields that `data` has."""
        table = read_points(data, self.axes, self.fields)
        predictions = self._evaluate_rows(table)
        columns = {name: table.parse_numbers(name) for name in self.fields if name in table.cells}
        targets = {name: column for name, column in columns.items() if not np.isnan(column).all()}
        if not targets:
            raise DataError(f"{table.name} has no values of {format_truncated(self.fields)} to score against.")
        errors = {name: predictions[name] - target for name, target in targets.items()}
        relative_errors = {
            name: float(np.sqrt(np.nansum(errors[name] ** 2) / (np.nansum(target**2) or 1)))
            for name, target in targets.items()
        }
        metrics: Metrics = {"examples": len(table), "relative_l2": max(relative_errors.values())}
        if len(relative_errors) > 1:
            metrics |= {f"relative_l2_{name}": error for name, error in relative_errors.items()}
        return metrics | {"max_error": float(max(np.nanmax(abs(error)) for error in errors.values()))}

    def plot(self, path: PathLike) -> None:
        """Write a figure of the fields to `path`. Directly after training, it includes measurements and residuals."""
        with np.errstate(all="ignore"):
            plot_solution(self, path)

    def save(self, path: PathLike) -> None:
        """Write the model directory, with the plot `solution.png` in it."""
        super().save(path)
        self.plot(Path(path) / PLOT_NAME)

    def to_state(self) -> ModelState[SolutionManifest]:
        programs = list({id(subdomain.program): subdomain.program for subdomain in self.subdomains}.values())
        manifest: SolutionManifest = {
            "fields": self.summary.fields,
            "equations": self.summary.equations,
            "problem_text": self.summary.text,
            "time_axis": self.summary.time_axis,
            "marching_axis": self.summary.marching_axis,
            "time_encoding": store_time_encoding(self.summary.time_encoding),
            "networks": [
                {
                    "axes": list(network.axes),
                    "periodic_axes": list(network.periodic),
                    "hidden_sizes": list(network.hidden),
                    "outputs": list(network.outputs),
                    "weight_offset": network.start,
                }
                for network in self.subdomains[0].networks
            ],
            "programs": [{"steps": program.steps, "results": program.results} for program in programs],
            "subdomains": [
                {
                    "bounds": {axis: list(map(float, bounds)) for axis, bounds in subdomain.domain.bounds.items()},
                    "disc_axes": list(subdomain.domain.disc),
                    "periodic_axes": list(subdomain.domain.periodic),
                    "symbol_values": subdomain.symbol_values,
                    "program_index": programs.index(subdomain.program),
                }
                for subdomain in self.subdomains
            ],
        }
        return ModelState(manifest=manifest, report=self.report, tensors={"solution": {"weights": self.weights}})

    @classmethod
    def from_state(cls, state: ModelState[SolutionManifest]) -> Self:
        """Invert `to_state`."""
        manifest = state.manifest
        networks = [
            TaylorNetwork(
                tuple(entry["axes"]),
                tuple(entry["periodic_axes"]),
                tuple(entry["hidden_sizes"]),
                tuple(entry["outputs"]),
                entry["weight_offset"],
            )
            for entry in manifest["networks"]
        ]
        programs = [ExpressionProgram(entry["steps"], entry["results"]) for entry in manifest["programs"]]
        subdomains = []
        for entry in manifest["subdomains"]:
            bounds = {axis: (low, high) for axis, (low, high) in entry["bounds"].items()}
            domain = Domain(bounds, tuple(entry["disc_axes"]), tuple(entry["periodic_axes"]))
            subdomains.append(Subdomain(domain, networks, programs[entry["program_index"]], entry["symbol_values"]))
        summary = ProblemSummary(
            fields=manifest["fields"],
            equations=manifest["equations"],
            text=manifest["problem_text"],
            time_axis=manifest["time_axis"],
            marching_axis=manifest["marching_axis"],
            time_encoding=restore_time_encoding(manifest["time_encoding"]),
        )
        return cls(subdomains, state.tensors["solution"]["weights"], summary, state.report)
