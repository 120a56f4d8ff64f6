"""The loss and the metric of pose transfer, and the training of its part segmenter."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from foreknow.data.examples import iterate_batches
from foreknow.errors import DataError
from foreknow.runtime.progress import show_progress_bar
from foreknow.tasks.pose_transfer.dataset import ImageSize, PosePair, stack_images, stack_poses
from foreknow.tasks.pose_transfer.network import PoseGenerator
from foreknow.tasks.pose_transfer.part_segmentation import PartAgreementCritic, PartSegmenter, assign_nearest_keypoints
from foreknow.tasks.pose_transfer.similarity import compute_figure_ssim, compute_ssim_map
from foreknow.training.generator import GeneratorDefaults, GeneratorObjective, GeneratorStep, GeneratorTraining

_MAX_CACHED_PIXELS = 300_000_000
_MAX_PART_COUNT = 32
_BATCH_SIZE = 8
_MAX_EPOCHS = 200
_MAX_STEP_COUNT = 6000
_MAX_FULL_TRAINING_AREA = 2 * 64 * 64
"""Larger images get proportionally fewer steps, which bounds the training time."""
_SEGMENTER_STEP_FRACTION = 0.2
_SEGMENTER_LEARNING_RATE = 1e-2


class PoseTransferObjective(GeneratorObjective[PoseGenerator, PosePair]):
    """Minimizes the mean absolute error plus `1 - SSIM` between the generated image and the target."""

    metric_name = "ssim"

    def __init__(self, pairs: Sequence[PosePair], validation_pairs: Sequence[PosePair], image_size: ImageSize) -> None:
        self.pairs = pairs
        self.validation_examples = validation_pairs
        self.image_size = image_size
        self.example_lengths = [1] * len(pairs)
        self._pixel_cache: dict[str, np.ndarray] = {}

    def _read_pixels(self, path: str, source_location: str) -> np.ndarray:
        if path in self._pixel_cache:
            return self._pixel_cache[path]
        pixels = self.image_size.read_pixels(path, source_location)
        if len(self._pixel_cache) * self.image_size.area < _MAX_CACHED_PIXELS:
            self._pixel_cache[path] = pixels
        return pixels

    def load_batch(self, pairs: Sequence[PosePair], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return the source images, the poses and the targets."""
        images = stack_images([self._read_pixels(pair.image_path, pair.source_location) for pair in pairs])
        targets = stack_images([self._read_pixels(pair.target_path, pair.source_location) for pair in pairs])
        return images.to(device), stack_poses(pairs).to(device), targets.to(device)

    @cached_property
    def _masked_pairs(self) -> list[PosePair]:
        """One training pair for each distinct part mask."""
        return list({pair.mask_path: pair for pair in self.pairs if pair.mask_path}.values())

    @cached_property
    def _mask_colors(self) -> np.ndarray:
        """The sorted colors of all part masks. A color's index is its part's."""
        colors = np.zeros(0, int)
        for pair in self._masked_pairs:
            colors = np.union1d(colors, self.image_size.read_mask_colors(pair.mask_path, pair.source_location))
            if len(colors) > _MAX_PART_COUNT:
                raise DataError(
                    f"{pair.source_location}: with {pair.mask_path}, the masks have over {_MAX_PART_COUNT} colours. "
                    "Draw each part in one flat colour, and save the masks as PNG."
                )
        return colors

    def compute_fingerprint(self, uses_constraint: bool) -> Sequence[object]:
        """Hash every image. Reading them also reports an invalid file before training starts."""
        digest = hashlib.sha256()
        all_pairs = [*self.pairs, *self.validation_examples]
        with show_progress_bar("Reading images", len(all_pairs)) as advance:
            for pair in all_pairs:
                digest.update(pair.pose.tobytes())
                for path in (pair.image_path, pair.target_path):
                    digest.update(self._read_pixels(path, pair.source_location).tobytes())
                advance(1, "")
        fingerprint: list[object] = [len(self.pairs), digest.hexdigest()]
        if uses_constraint:
            fingerprint += [[pair.mask_path for pair in self._masked_pairs], self._mask_colors.tolist()]
        return fingerprint

    def choose_defaults(self) -> GeneratorDefaults:
        steps_per_epoch = len(self.pairs) / _BATCH_SIZE
        step_budget = _MAX_STEP_COUNT * min(1, _MAX_FULL_TRAINING_AREA / self.image_size.area)
        return GeneratorDefaults(
            batch_size=_BATCH_SIZE,
            step_count=math.ceil(np.clip(step_budget, steps_per_epoch, _MAX_EPOCHS * steps_per_epoch)),
            learning_rate=3e-3,
            constraint_weight=0.01,
            critic_learning_rate=1e-4,
            final_fraction=0.15,
        )

    def build_generator(self) -> PoseGenerator:
        return PoseGenerator(len(self.pairs[0].pose))

    def build_critic(self, training: GeneratorTraining[PoseGenerator, PosePair]) -> PartAgreementCritic:
        """Train a segmenter on the part masks or, if there are none, on the neighborhoods of the keypoints."""
        device = training.context.device
        segmenter = PartSegmenter(len(self._mask_colors) or training.generator.keypoint_count + 1).to(device)
        candidates = self._masked_pairs or self.pairs

        def compute_loss(batch: np.ndarray, step: int) -> Tensor:
            pairs = [candidates[index % len(candidates)] for index in batch]
            _, poses, targets = self.load_batch(pairs, device)
            if not self._masked_pairs:
                return segmenter.compute_loss(targets, assign_nearest_keypoints(poses, *targets.shape[2:]))
            colors = np.stack(
                [self.image_size.read_mask_colors(pair.mask_path, pair.source_location) for pair in pairs]
            )
            part_indices = torch.from_numpy(np.searchsorted(self._mask_colors, colors))
            return segmenter.compute_loss(targets, part_indices.to(device))

        step_count = math.ceil(_SEGMENTER_STEP_FRACTION * training.step_count)
        training.fit_critic_network("Part segmenter", segmenter, compute_loss, _SEGMENTER_LEARNING_RATE, step_count)
        return PartAgreementCritic(segmenter).to(device)

    def compute_step(self, generator: PoseGenerator, batch: np.ndarray, step: int, sample_count: int) -> GeneratorStep:
        images, poses, targets = self.load_batch([self.pairs[index] for index in batch], generator.device)
        noise = None
        if sample_count:
            shape = (sample_count, generator.channel_count)
            noise = torch.from_numpy(np.stack([np.random.default_rng([step, row]).random(shape) for row in batch], 1))
        outputs = generator(images, poses, noise, mixed_precision=True)
        # An output that clamps to its target has no error, which makes a white or black background easy to learn.
        generated = outputs[0].where(outputs[0].clamp(0, 1) != targets, targets)
        loss = (generated - targets).abs().mean() + (1 - compute_ssim_map(generated, targets).mean())
        return GeneratorStep(loss, outputs[1:].clamp(0, 1), targets)

    @torch.no_grad()
    def score_examples(self, generator: PoseGenerator, examples: Sequence[PosePair]) -> np.ndarray:
        scores = []
        for batch in iterate_batches(examples, _BATCH_SIZE):
            images, poses, targets = self.load_batch(batch, generator.device)
            generated = generator(images, poses, mixed_precision=True)[0].clamp(0, 1)
            scores += compute_figure_ssim(generated, targets).tolist()
        return np.c_[scores, np.ones(len(scores))]
