"""The task `infill`."""

import torch

from foreknow.data.sources import Data
from foreknow.report.text import format_row
from foreknow.serialization.state import ModelState
from foreknow.tasks.base import Task
from foreknow.tasks.infilling.config import InfillingConfig
from foreknow.tasks.infilling.dataset import InfillingDataset, read_distinct_sentences
from foreknow.tasks.infilling.experiment import InfillingExperiment
from foreknow.tasks.infilling.manifest import InfillingManifest
from foreknow.tasks.infilling.model import InfillingModel, InfillingPrediction
from foreknow.tasks.infilling.network import InfillGenerator, TokenLimits
from foreknow.tasks.infilling.objective import InfillingObjective
from foreknow.training.context import TrainingContext
from foreknow.training.generator import fit_generator


class InfillingTask(Task[InfillingConfig, InfillingDataset, InfillingModel]):
    """Fine-tunes a T5 model to fill blanks, optionally with a learned constraint on their content."""

    manifest_type = InfillingManifest

    def load_dataset(self, data: Data, config: InfillingConfig) -> InfillingDataset:
        return InfillingDataset.from_sentences(read_distinct_sentences(data, config.text_column), config)

    def fit_model(self, dataset: InfillingDataset, config: InfillingConfig, context: TrainingContext) -> InfillingModel:
        generator, report = fit_generator(InfillingObjective(dataset, config, context.seed), config, context)
        return InfillingModel(generator, config.text_column, report)

    def restore_model(self, state: ModelState[InfillingManifest], device: torch.device) -> InfillingModel:
        limits = TokenLimits(state.manifest["max_fill_tokens"], state.manifest["context_tokens"])
        generator = InfillGenerator(str(state.directories["generator"]), limits)
        return InfillingModel(generator.to(device).eval(), state.manifest["text_column"], state.report)

    def format_prediction(self, prediction: InfillingPrediction) -> str:
        if prediction["prediction"] is None:
            return format_row(["", f"No prediction. {prediction['reason']}"])
        return format_row([prediction["prediction"], f"{prediction['probability']:.3f}"])

    def build_experiment(self, data: Data, test: Data, config: InfillingConfig) -> InfillingExperiment:
        return InfillingExperiment(data, test, config)
