"""The comparison of forecasts with and without the equations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import cast

import numpy as np

from foreknow.data.sources import Data
from foreknow.errors import DataError
from foreknow.evaluation.comparison import BASELINE, WITH_KNOWLEDGE, ExampleDescription, Experiment, Variant
from foreknow.evaluation.metrics import ExampleScores, Metric, Metrics
from foreknow.evaluation.splits import MIN_TEST_COUNT
from foreknow.tasks.forecasting.backtest import Backtest
from foreknow.tasks.forecasting.config import ForecastingConfig
from foreknow.tasks.forecasting.dataset import ForecastDataset, split_chronologically
from foreknow.tasks.forecasting.initialization import compute_channel_statistics
from foreknow.tasks.forecasting.model import Forecaster
from foreknow.tasks.forecasting.selection import ForecasterSelector
from foreknow.training.context import TrainingContext

_MIN_BOOTSTRAP_BLOCKS = 5
_MAX_DISPLAYED_CHANNELS = 6


def _format_last_steps(backtest: Backtest, values: np.ndarray) -> list[str]:
    """Format `values`, of shape `(origins, steps, channels)`, at the last step of each forecast that has a target."""
    last_steps = [np.flatnonzero(~np.isnan(targets).all(1))[-1] for targets in backtest.targets]
    return [
        ", ".join(f"{value:.4g}" for value in forecast[step, :_MAX_DISPLAYED_CHANNELS])
        for forecast, step in zip(values, last_steps)
    ]


class ForecastExperiment(Experiment[Forecaster]):
    """An example is the forecast from one origin. The score is the fraction of the baseline's squared error removed."""

    metric = Metric("share of squared error removed", has_exact_match=False, is_error_reduction=True)

    def __init__(self, dataset: ForecastDataset, test: Data, config: ForecastingConfig) -> None:
        if test is None:
            training_trajectories, self._test_trajectories = split_chronologically(dataset.trajectories)
            dataset = replace(dataset, trajectories=training_trajectories)
        else:
            self._test_trajectories = dataset.layout.read_trajectories(test)
        self._dataset = dataset
        self._config = config
        self._channel_scales = compute_channel_statistics(dataset.trajectories).std
        self._time_count = sum(
            len(series.times) - max(series.first_scored_row, 1) for series in self._test_trajectories
        )
        if self._time_count < MIN_TEST_COUNT:
            raise DataError(
                f"Too few times for a verdict: {self._time_count} to test on, and it takes {MIN_TEST_COUNT}."
            )

    def fit_variants(self, context: TrainingContext) -> Iterator[tuple[Variant, Forecaster]]:
        selector = ForecasterSelector(self._dataset, self._config, context.seed)
        forecaster = selector.build_forecaster(selector.select_candidate())
        yield WITH_KNOWLEDGE, forecaster
        if forecaster.report["equations_used"]:
            forecaster = selector.build_forecaster(selector.baseline)
        yield BASELINE, forecaster

    def score_examples(self, fitted: Forecaster) -> ExampleScores:
        backtest = fitted.backtest(self._test_trajectories)
        self._describe_examples(backtest)
        squared_errors = np.nansum(((backtest.targets - backtest.means) / self._channel_scales) ** 2, axis=(1, 2))
        predictions = _format_last_steps(backtest, backtest.means)
        return ExampleScores.from_values(predictions, squared_errors, backtest.compute_metrics(self._channel_scales))

    def _describe_examples(self, backtest: Backtest) -> None:
        """Set `test_examples` and `group_starts`, which are the same for every variant and seed."""
        layout = self._dataset.layout
        channel_names = ", ".join(layout.channels[:_MAX_DISPLAYED_CHANNELS])
        self.test_examples = [
            ExampleDescription(f"trajectory {index + 1}, from {layout.time_column} = {time:g}", channel_names, target)
            for (index, time), target in zip(backtest.origins, _format_last_steps(backtest, backtest.targets))
        ]
        # Overlapping forecasts are correlated, so the bootstrap resamples blocks of about one horizon.
        block_count = max(self._time_count // backtest.horizon, _MIN_BOOTSTRAP_BLOCKS)
        self.group_starts = np.unique(np.linspace(0, len(backtest.origins), block_count, endpoint=False).astype(int))

    def describe_scores(self, baseline: Sequence[ExampleScores], with_knowledge: Sequence[ExampleScores]) -> str:
        baseline_metrics = [cast(Metrics, run.details) for run in baseline]
        baseline_error = fmean(metrics["relative_error"] for metrics in baseline_metrics)
        knowledge_error = fmean(cast(Metrics, run.details)["relative_error"] for run in with_knowledge)
        reduction = fmean(run.score for run in with_knowledge)
        return (
            f"the error of forecasts up to {baseline_metrics[0]['horizon']} steps ahead is {baseline_error:.3g} "
            f"standard deviations without the equations and {knowledge_error:.3g} with them, so the squared error is "
            f"{abs(reduction):.1%} {'lower' if reduction >= 0 else 'higher'}"
        )
