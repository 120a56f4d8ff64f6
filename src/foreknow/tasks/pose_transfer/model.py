"""A trained `repose` model."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

import torch
from PIL import Image
from torch import Tensor

from foreknow.data.examples import iterate_batches
from foreknow.data.sources import Data
from foreknow.errors import DataError
from foreknow.evaluation.metrics import Metrics
from foreknow.serialization.directory import wrap_errors
from foreknow.serialization.state import ModelState, Report
from foreknow.tasks.base import Model
from foreknow.tasks.config import EvaluationConfig, PredictionConfig
from foreknow.tasks.pose_transfer.config import PoseTransferConfig
from foreknow.tasks.pose_transfer.contact_sheet import MAX_SHEET_EXAMPLES, draw_contact_sheet
from foreknow.tasks.pose_transfer.dataset import (
    MAX_PIXEL_VALUE,
    ImageSize,
    PosePair,
    read_pairs,
    stack_images,
    stack_poses,
)
from foreknow.tasks.pose_transfer.manifest import PoseTransferManifest
from foreknow.tasks.pose_transfer.network import PoseGenerator
from foreknow.tasks.pose_transfer.similarity import compute_figure_ssim

_BATCH_SIZE = 16
_CONTACT_SHEET_NAME = "contact-sheet.png"
_MAX_STEM_LENGTH = 50
_DIGEST_LENGTH = 12
logger = logging.getLogger("foreknow")


class PoseTransferPrediction(TypedDict):
    prediction: Image.Image | str
    """The generated image or, with the option `out`, the path of its file."""


def _write_image(image: Image.Image, path: Path) -> str:
    with wrap_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    return str(path)


@dataclass(repr=False, eq=False)
class PoseTransferModel(Model[PoseTransferPrediction]):
    """Generates the figure of each row's `image` in the pose of its `keypoints`.

    `predict` returns PIL images. With `out`, it writes them to that directory, with a contact sheet of the first rows,
    and returns their paths. A file's name has a hash of its content, so no image replaces another. `evaluate` returns
    the "ssim" inside the bounding box of the target's figure and the "mean_absolute_error", both at `image_size`.
    """

    config_class = PoseTransferConfig

    generator: PoseGenerator
    image_size: ImageSize
    report: Report = field(default_factory=dict)

    @torch.no_grad()
    def _generate_batches(self, data: Data, requires_target: bool) -> Iterator[tuple[Sequence[PosePair], Tensor]]:
        device = self.generator.device
        for pairs in iterate_batches(read_pairs(data, requires_target, self.generator.keypoint_count), _BATCH_SIZE):
            images = stack_images(
                [self.image_size.read_pixels(pair.image_path, pair.source_location) for pair in pairs]
            )
            yield pairs, self.generator(images.to(device), stack_poses(pairs).to(device))[0].clamp(0, 1).cpu()

    def generate_predictions(self, data: Data, config: PredictionConfig) -> Iterator[PoseTransferPrediction]:
        sheet_examples: list[tuple[PosePair, Image.Image]] = []
        for pairs, generated in self._generate_batches(data, requires_target=False):
            for pair, pixels in zip(pairs, (MAX_PIXEL_VALUE * generated).round().byte().permute(0, 2, 3, 1).numpy()):
                image = Image.fromarray(pixels)
                resized = image.resize(pair.frame_size, Image.Resampling.BICUBIC)
                if config.out is None:
                    yield {"prediction": resized}
                    continue
                if len(sheet_examples) < MAX_SHEET_EXAMPLES:
                    sheet_examples.append((pair, image))
                digest = hashlib.sha256(pixels.tobytes() + repr(pair.frame_size).encode()).hexdigest()
                name = f"{Path(pair.image_path).stem[:_MAX_STEM_LENGTH]}-{digest[:_DIGEST_LENGTH]}.png"
                yield {"prediction": _write_image(resized, Path(config.out, name))}
        if config.out is not None and sheet_examples:
            sheet = draw_contact_sheet(sheet_examples, self.image_size)
            logger.info("Wrote %s.", _write_image(sheet, Path(config.out, _CONTACT_SHEET_NAME)))

    def compute_metrics(self, data: Data, config: EvaluationConfig) -> Metrics:
        total_ssim = total_error = 0.0
        example_count = 0
        for pairs, generated in self._generate_batches(data, requires_target=True):
            targets = stack_images(
                [self.image_size.read_pixels(pair.target_path, pair.source_location) for pair in pairs]
            )
            total_ssim += compute_figure_ssim(generated, targets).sum().item()
            total_error += (generated - targets).abs().mean((1, 2, 3)).sum().item()
            example_count += len(pairs)
        if not example_count:
            raise DataError("There is no pair to score.")
        return {
            "ssim": total_ssim / example_count,
            "mean_absolute_error": total_error / example_count,
            "examples": example_count,
        }

    def to_state(self) -> ModelState[PoseTransferManifest]:
        manifest: PoseTransferManifest = {
            "keypoint_count": self.generator.keypoint_count,
            "channel_count": self.generator.channel_count,
            "image_width": self.image_size.width,
            "image_height": self.image_size.height,
        }
        return ModelState(manifest=manifest, report=self.report, tensors={"generator": self.generator.state_dict()})
