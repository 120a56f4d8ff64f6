"""The task `forecast`: a state-space model whose dynamics are known equations plus a network."""

import logging

import torch

from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option
from foreknow.report.text import format_row
from foreknow.serialization.state import ModelState, Report
from foreknow.tasks.base import Task
from foreknow.tasks.forecasting.config import ForecastingConfig
from foreknow.tasks.forecasting.dataset import ForecastDataset, read_forecast_dataset
from foreknow.tasks.forecasting.experiment import ForecastExperiment
from foreknow.tasks.forecasting.manifest import ForecasterManifest
from foreknow.tasks.forecasting.model import Forecaster
from foreknow.tasks.forecasting.prediction import ForecastPrediction
from foreknow.tasks.forecasting.selection import ForecasterSelector
from foreknow.training.context import TrainingContext

log = logging.getLogger("foreknow")


def _log_report(report: Report) -> None:
    scores = report["held_out"]
    log.info(
        "Held out, %d steps ahead: the error is %.3g standard deviations.", scores["horizon"], scores["relative_error"]
    )
    if report["equations_used"]:
        log.info(
            "Without the equations it is %.3g. Confidence in them: %.2f. They give %.0f%% of the rates.",
            report["error_without_equations"],
            report["confidence"],
            100 * report["known_share"],
        )
    for name, estimate in report["constants"].items():
        log.info("%s = %.5g (95%% interval %.5g to %.5g)", name, estimate["value"], *estimate["interval"])


class ForecastingTask(Task[ForecastingConfig, ForecastDataset, Forecaster]):
    """Fits models with and without the equations on the CPU, and keeps the one that forecasts better."""

    manifest_type = ForecasterManifest
    is_distributed = False

    def load_dataset(self, data: Data, config: ForecastingConfig) -> ForecastDataset:
        return read_forecast_dataset(data, config)

    def fit_model(self, dataset: ForecastDataset, config: ForecastingConfig, context: TrainingContext) -> Forecaster:
        selector = ForecasterSelector(dataset, config, context.seed)
        forecaster = selector.build_forecaster(selector.select_candidate())
        _log_report(forecaster.report)
        return forecaster

    def restore_model(self, state: ModelState[ForecasterManifest], device: torch.device) -> Forecaster:
        return Forecaster.from_state(state)

    def format_prediction(self, prediction: ForecastPrediction) -> str:
        return format_row(f"{name}={value:.8g}" for name, value in prediction["prediction"].items())

    def build_experiment(self, data: Data, test: Data, config: ForecastingConfig) -> ForecastExperiment:
        if config.equations is None:
            raise DataError(f"There is no knowledge to compare. Add {format_option('equations')}.")
        return ForecastExperiment(self.load_dataset(data, config), test, config)
