"""The task `repose`."""

import torch

from foreknow.data.sources import Data
from foreknow.report.text import format_row
from foreknow.serialization.state import ModelState
from foreknow.tasks.base import Task
from foreknow.tasks.pose_transfer.config import PoseTransferConfig
from foreknow.tasks.pose_transfer.dataset import ImageSize, PoseTransferDataset, read_labelled_pairs
from foreknow.tasks.pose_transfer.experiment import PoseTransferExperiment
from foreknow.tasks.pose_transfer.manifest import PoseTransferManifest
from foreknow.tasks.pose_transfer.model import PoseTransferModel, PoseTransferPrediction
from foreknow.tasks.pose_transfer.network import PoseGenerator
from foreknow.tasks.pose_transfer.objective import PoseTransferObjective
from foreknow.training.context import TrainingContext
from foreknow.training.generator import fit_generator


class PoseTransferTask(Task[PoseTransferConfig, PoseTransferDataset, PoseTransferModel]):
    """Trains a pose-guided image generator, optionally with a learned constraint on the figure's parts."""

    manifest_type = PoseTransferManifest

    def load_dataset(self, data: Data, config: PoseTransferConfig) -> PoseTransferDataset:
        return PoseTransferDataset.from_pairs(read_labelled_pairs(data), config)

    def fit_model(
        self, dataset: PoseTransferDataset, config: PoseTransferConfig, context: TrainingContext
    ) -> PoseTransferModel:
        objective = PoseTransferObjective(*dataset.split_validation(config.holdout, context.seed), dataset.image_size)
        generator, report = fit_generator(objective, config, context)
        return PoseTransferModel(generator, dataset.image_size, report)

    def restore_model(self, state: ModelState[PoseTransferManifest], device: torch.device) -> PoseTransferModel:
        manifest = state.manifest
        generator = PoseGenerator(manifest["keypoint_count"], manifest["channel_count"])
        generator.load_state_dict(state.tensors["generator"])
        image_size = ImageSize(manifest["image_width"], manifest["image_height"])
        return PoseTransferModel(generator.to(device).eval(), image_size, state.report)

    def format_prediction(self, prediction: PoseTransferPrediction) -> str:
        return format_row([str(prediction["prediction"])])

    def build_experiment(self, data: Data, test: Data, config: PoseTransferConfig) -> PoseTransferExperiment:
        return PoseTransferExperiment(data, test, config)
