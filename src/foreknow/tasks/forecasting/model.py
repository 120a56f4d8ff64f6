"""A trained forecaster: predictions with intervals, metrics, and its stored state."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch

from foreknow.data.sources import Data, PathLike
from foreknow.errors import DataError, format_option
from foreknow.evaluation.metrics import Metrics
from foreknow.physics.dynamics.state_space import StateSpaceModel
from foreknow.physics.language.problem import read_problem
from foreknow.physics.language.source import ProblemSource
from foreknow.physics.language.symbols import EquationError, collect_names
from foreknow.runtime.threads import use_single_blas_thread
from foreknow.serialization.state import ModelState, Report
from foreknow.serialization.time_encoding import restore_time_encoding, store_time_encoding
from foreknow.tasks.base import Model
from foreknow.tasks.config import EvaluationConfig, PredictionConfig
from foreknow.tasks.forecasting.backtest import Backtest, run_backtest
from foreknow.tasks.forecasting.config import ForecastingConfig
from foreknow.tasks.forecasting.dataset import SensorLayout, TimeSeries
from foreknow.tasks.forecasting.manifest import ForecasterManifest
from foreknow.tasks.forecasting.plots import plot_forecasts
from foreknow.tasks.forecasting.prediction import ForecastPrediction, iterate_predictions

PLOT_NAME = "forecast.png"


def build_state_space_model(source: ProblemSource, channels: Sequence[str], node_count: int | None) -> StateSpaceModel:
    """Build an unfitted model. A column that the equations read but do not govern gets a fully learned rate."""
    problem = read_problem(source, channels, is_dynamic=True)
    if problem.inputs:
        entries = source.entries | {"fields": [*problem.fields, *problem.inputs]}
        problem = read_problem(ProblemSource(source.name, source.text, entries), channels, is_dynamic=True)
    if problem.coefficients:
        raise EquationError(
            f"{source.name}: write ? in place of the term with {problem.coefficients[0]}, and it is learned."
        )
    model = StateSpaceModel(problem, channels, node_count)
    for name in collect_names(*model.first_order_system.diffusions) & set(problem.constants):
        source.locate_key(name).fail(
            "the size of unknown noise is always learned. Leave this term out, or give its value."
        )
    return model


class Forecaster(Model[ForecastPrediction]):
    """The model of the task `forecast`. Each row is predicted from the earlier rows of its trajectory.

    With `explain=True`, a prediction also has the full estimated state, if the model uses the equations. Memory does
    not grow with a file in which each trajectory's rows are in order of time.

    Attributes:
        horizon: How many steps ahead `evaluate` scores by default.
        report: Whether the equations are used, the inferred constants, and the scores on held-out rows.

    Example:
        >>> import foreknow as fk
        >>> t = np.linspace(0, 3, 31)
        >>> x = np.exp(-t) + np.random.default_rng(0).normal(0, 0.002, len(t))
        >>> model = fk.train("forecast", {"t": t, "x": x}, equations="x_t = -x")
        >>> round(model.predict([{"t": 4.0}])[0]["prediction"]["x"], 2)
        0.02
    """

    config_class = ForecastingConfig

    def __init__(
        self, dynamics: StateSpaceModel, layout: SensorLayout, horizon: int, node_count: int | None, report: Report
    ) -> None:
        self.dynamics = dynamics
        self.layout = layout
        self.horizon = horizon
        self.node_count = node_count
        self.report = report
        self.validation_forecasts: tuple[TimeSeries, Backtest] | None = None
        """The first validation trajectory and its forecasts, for the plot. They are not stored."""

    def generate_predictions(self, data: Data, config: PredictionConfig) -> Iterator[ForecastPrediction]:
        return iterate_predictions(self.dynamics, self.layout, data, config.explain and self.report["equations_used"])

    def backtest(self, trajectories: Sequence[TimeSeries], horizon: int | None = None) -> Backtest:
        """Forecast 1 to `horizon` steps from origins throughout `trajectories`, with calibrated intervals."""
        if all(np.isnan(series.values[1:]).all() for series in trajectories):
            raise DataError("There are too few points to score: a trajectory needs measurements after its first time.")
        with use_single_blas_thread(), np.errstate(all="ignore"):
            return run_backtest(self.dynamics, trajectories, horizon or self.horizon).calibrate(self.dynamics)

    def compute_metrics(self, data: Data, config: EvaluationConfig) -> Metrics:
        backtest = self.backtest(self.layout.read_trajectories(data), config.horizon)
        return backtest.compute_metrics(self.dynamics.arrays["channel_scale"])

    def plot(self, path: PathLike, data: Data = None) -> None:
        """Write a figure of forecasts with their intervals.

        Args:
            path: The image file to write.
            data: Measurements to plot against. Directly after training, the default is the validation data.
        """
        if data is not None:
            series = self.layout.read_trajectories(data)[0]
            backtest = self.backtest([series])
        elif self.validation_forecasts:
            series, backtest = self.validation_forecasts
        else:
            raise DataError(f"Give the measurements to plot forecasts against as {format_option('data')}.")
        plot_forecasts(self.layout, series.fill_gaps(self.dynamics.time_step)[0], backtest, path)

    def save(self, path: PathLike) -> None:
        """Write the model directory. Directly after training, it also gets the plot `forecast.png`."""
        super().save(path)
        if self.validation_forecasts:
            self.plot(Path(path) / PLOT_NAME)

    def to_state(self) -> ModelState[ForecasterManifest]:
        layout = self.layout
        manifest: ForecasterManifest = {
            "problem": self.dynamics.problem.source.entries,
            "horizon": self.horizon,
            "node_count": self.node_count,
            "layout": {
                "time_column": layout.time_column,
                "trajectory_column": layout.trajectory_column,
                "space_columns": layout.space_columns,
                "channels": layout.channels,
                "channel_columns": layout.channel_columns,
                "channel_positions": layout.channel_positions,
                "time_encoding": store_time_encoding(layout.time_encoding),
            },
        }
        tensors = {name: torch.from_numpy(np.array(array, order="C")) for name, array in self.dynamics.arrays.items()}
        return ModelState(manifest=manifest, report=self.report, tensors={"forecast": tensors})

    @classmethod
    def from_state(cls, state: ModelState[ForecasterManifest]) -> Self:
        """Invert `to_state`."""
        manifest = state.manifest
        stored_layout = manifest["layout"]
        layout = SensorLayout(
            time_column=stored_layout["time_column"],
            trajectory_column=stored_layout["trajectory_column"],
            space_columns=stored_layout["space_columns"],
            channels=stored_layout["channels"],
            channel_columns=stored_layout["channel_columns"],
            channel_positions=stored_layout["channel_positions"],
            time_encoding=restore_time_encoding(stored_layout["time_encoding"]),
        )
        dynamics = build_state_space_model(
            ProblemSource.from_input(manifest["problem"]), layout.channels, manifest["node_count"]
        )
        dynamics.arrays = {name: tensor.numpy().copy() for name, tensor in state.tensors["forecast"].items()}
        return cls(dynamics, layout, manifest["horizon"], manifest["node_count"], state.report)
