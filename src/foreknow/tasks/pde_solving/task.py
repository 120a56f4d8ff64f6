"""The task `solve`: forward problems, inverse problems and reconstruction from sparse measurements."""

from typing import NoReturn

import torch

from foreknow.data.sources import Data
from foreknow.errors import DataError, ForeknowError, format_count, warn
from foreknow.physics.pinn.compiled_problem import SolverOptions
from foreknow.physics.pinn.solver import solve_problem
from foreknow.report.text import format_interval, format_row, format_table
from foreknow.serialization.state import ModelState, Report
from foreknow.tasks.base import Task
from foreknow.tasks.pde_solving.config import PdeSolvingConfig
from foreknow.tasks.pde_solving.dataset import PdeDataset, read_pde_dataset
from foreknow.tasks.pde_solving.manifest import SolutionManifest
from foreknow.tasks.pde_solving.model import FieldPrediction, Solution
from foreknow.training.context import TrainingContext


class DivergenceError(ForeknowError):
    """The solution blows up or is undefined. `model` is the best so far, on the part that could be solved."""

    def __init__(self, message: str, model: Solution) -> None:
        super().__init__(message)
        self.model = model


class PdeSolvingTask(Task[PdeSolvingConfig, PdeDataset, Solution]):
    """Trains a physics-informed network with the solver in `physics.pinn`."""

    manifest_type = SolutionManifest
    is_distributed = False

    def load_dataset(self, data: Data, config: PdeSolvingConfig) -> PdeDataset:
        return read_pde_dataset(config.equations, data)

    def fit_model(self, dataset: PdeDataset, config: PdeSolvingConfig, context: TrainingContext) -> Solution:
        options = SolverOptions(
            seed=context.seed, seconds=config.seconds, width=config.width, depth=config.depth, points=config.points
        )
        result = solve_problem(dataset.problem, dataset.measurements, options, dataset.start_time)
        solution = Solution.from_fits(result.fits, result.report, result.marching_axis, dataset.measurements)
        solution.residual_report = result.residual_report
        if config.device is not None:  # The solver runs on the CPU, where the solution stays by default.
            solution.to(context.device)
        if result.divergence_location:
            message = f"The solution diverges {result.divergence_location}: it blows up, or an equation is undefined."
            if context.output_directory is not None:
                solution.save(context.output_directory)
                message += f" The best model so far is saved in {context.output_directory}."
            raise DivergenceError(message, solution)
        for message in solution.report["warnings"]:
            warn(message)
        return solution

    def restore_model(self, state: ModelState[SolutionManifest], device: torch.device) -> Solution:
        return Solution.from_state(state).to(device)

    def format_prediction(self, prediction: FieldPrediction) -> str:
        return format_row(f"{name}={value:.8g}" for name, value in prediction["prediction"].items())

    def format_report(self, report: Report) -> str:
        outcome = "Converged" if report["converged"] else "Did not converge"
        lines = [
            f"{outcome} in {report['seconds']:g} s, with {format_count(report['windows'], 'window')}. On fresh points "
            f"the relative residual is {report['residual']:.1e}, and the conditions hold to "
            f"{report['conditions_missed_by']:.1e}."
        ]
        lines += [f"{quantity} drifts by {drift:.1e}." for quantity, drift in report["drift"].items()]
        rows = [
            [
                f"{estimate['value']:.6g}",
                format_interval(estimate["interval"]),
                f"{name} (not identifiable)" if estimate["identified"] is False else name,
            ]
            for name, estimate in report["constants"].items()
        ]
        if rows:
            lines.append(format_table(["value", "95% interval", "constant"], rows))
        return "\n".join(lines)

    def build_experiment(self, data: Data, test: Data, config: PdeSolvingConfig) -> NoReturn:
        raise DataError(
            "The task 'solve' has no baseline without knowledge. To see whether equations help on measurements in "
            "time, compare with the task 'forecast'."
        )
