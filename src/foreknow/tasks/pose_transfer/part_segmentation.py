"""A network that segments a figure into parts, and the critic that is built on it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from foreknow.runtime.devices import use_mixed_precision
from foreknow.tasks.pose_transfer.network import (
    build_convolution,
    build_upsampler,
    compute_pixel_centers,
    normalize_images,
)

_KEYPOINT_RADIUS = 0.1
_DIVERGENCE_SCALE = 10.0


class PartSegmenter(nn.Module):
    """Maps images `(examples, 3, height, width)` to logits `(examples, height / 2, width / 2, part_count)`."""

    def __init__(self, part_count: int, channel_count: int = 16) -> None:
        super().__init__()
        fine = channel_count
        coarse = 2 * channel_count
        self.stem = nn.Sequential(nn.Conv2d(3, fine, kernel_size=4, stride=2, padding=1), nn.ReLU())
        self.downsampler = nn.Sequential(build_convolution(fine, coarse, 2), nn.ReLU())
        self.bottleneck = nn.Sequential(
            build_convolution(coarse, coarse, 2),
            nn.ReLU(),
            build_convolution(coarse, coarse),
            nn.ReLU(),
            build_upsampler(coarse, coarse),
        )
        self.upsampler = nn.Sequential(build_convolution(coarse, coarse), nn.ReLU(), build_upsampler(coarse, fine))
        self.head = nn.Sequential(build_convolution(fine, fine), nn.ReLU(), nn.Conv2d(fine, part_count, 1))

    def forward(self, images: Tensor) -> Tensor:
        with use_mixed_precision(images.device, True):
            fine = self.stem(normalize_images(images).contiguous(memory_format=torch.channels_last))
            middle = self.downsampler(fine)
            return self.head(fine + self.upsampler(middle + self.bottleneck(middle))).movedim(1, -1).float()

    def compute_loss(self, images: Tensor, part_indices: Tensor) -> Tensor:
        """Return the cross-entropy for `part_indices`, `(examples, height, width)`. An output covers 2 x 2 pixels."""
        labels = functional.pixel_unshuffle(part_indices[:, None], 2).movedim(1, -1)
        return -self(images).log_softmax(-1).gather(-1, labels).mean()


def assign_nearest_keypoints(poses: Tensor, height: int, width: int) -> Tensor:
    """Return substitute masks `(examples, height, width)`: 1 + the nearest keypoint within a radius, or else 0."""
    offsets = compute_pixel_centers(height, width, poses.device)[None, :, :, None] - poses[:, None, None]
    squared_distances, nearest = offsets.square().sum(-1).nan_to_num(torch.inf).min(-1)
    return torch.where(squared_distances < _KEYPOINT_RADIUS**2, nearest + 1, 0)


class PartAgreementCritic(nn.Module):
    """Scores a draw by `-10 * KL(segmentation of the target || segmentation of the draw)`, averaged over pixels."""

    def __init__(self, segmenter: PartSegmenter) -> None:
        super().__init__()
        self.segmenter = segmenter
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, draws: Tensor, _: None, targets: Tensor) -> Tensor:
        """Return the scores `(samples, examples)` of `draws`, `(samples, examples, 3, height, width)`."""
        # With the parts before the pixels, the softmax is vectorized over rows of pixels.
        logits = self.segmenter(torch.cat([targets[None], draws]).flatten(0, 1)).movedim(-1, 1).contiguous()
        log_probs = logits.log_softmax(1).unflatten(0, (-1, len(targets)))
        target_log_probs, draw_log_probs = log_probs.split([1, len(draws)])
        divergences = (target_log_probs.exp() * (target_log_probs - draw_log_probs)).sum(2)
        return self.offset - _DIVERGENCE_SCALE * divergences.mean((2, 3))
