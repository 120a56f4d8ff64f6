"""The generator: a U-Net on an image and a pose, with attention from the generated image to the source image."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from foreknow.runtime.devices import use_mixed_precision

STRIDE = 8
"""The width and the height of an image must be multiples of this."""
_PATCH_SIZE = 2
_PATCH_CHANNELS = 3 * _PATCH_SIZE**2
_HEATMAP_DEVIATIONS = (0.03, 0.12)
"""The standard deviations of each keypoint's Gaussian heatmaps, as fractions of the image."""
_MIN_HEATMAP_EXPONENT = -30
"""Avoids subnormal numbers, which are slow on a CPU."""
_ABSENT_COORDINATE = -9.0
"""Far enough outside the image that an absent keypoint's heatmaps are 0."""
_INPUT_SCALE = 4
_DROPOUT_RATE = 0.1


def compute_pixel_centers(height: int, width: int, device: torch.device) -> Tensor:
    """Return the x and y of each pixel's center as fractions of the image, with shape `(height, width, 2)`."""
    y, x = ((torch.arange(length, device=device) + 0.5) / length for length in (height, width))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def normalize_images(images: Tensor) -> Tensor:
    """Map values in [0, 1] to [2, -2]."""
    return _INPUT_SCALE / 2 - _INPUT_SCALE * images


def build_convolution(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=stride, padding=1)


def build_upsampler(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 1), nn.Upsample(scale_factor=2))


def _compute_gaussian(offsets: Tensor, deviation: float) -> Tensor:
    return (-((offsets / deviation) ** 2) / 2).clamp_min(_MIN_HEATMAP_EXPONENT).exp()


class ModulatedResidualBlock(nn.Module):
    """Two convolutions with a skip connection. A context vector may scale and shift the channels between them."""

    def __init__(self, channel_count: int, context_size: int = 0) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channel_count)
        self.first_conv = build_convolution(channel_count, channel_count)
        self.second_conv = build_convolution(channel_count, channel_count)
        self.modulation = nn.Linear(context_size, 2 * channel_count) if context_size else None

    def forward(self, states: Tensor, context: Tensor | None = None) -> Tensor:
        hidden = self.first_conv(self.norm(states.movedim(1, -1)).movedim(-1, 1))
        if self.modulation:
            scale, shift = self.modulation(context)[..., None, None].chunk(2, 1)
            hidden = torch.addcmul(shift, hidden, 1 + scale)
        return states + self.second_conv(hidden.relu())


class SourceAttention(nn.Module):
    """Residual attention from each position of the generated image to all positions of the source image."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (
            nn.Sequential(nn.LayerNorm(channel_count), nn.Linear(channel_count, channel_count)) for _ in range(3)
        )

    def forward(self, states: Tensor, source_states: Tensor) -> Tensor:
        targets = states.movedim(1, -1)
        sources = source_states.movedim(1, -1).flatten(1, 2)
        queries = self.query(targets).flatten(1, 2) * targets.shape[-1] ** -0.5
        weights = (queries @ self.key(sources).mT).softmax(-1)
        return states + (weights @ self.value(sources)).view_as(targets).movedim(-1, 1)


class PoseGenerator(nn.Module):
    """Generates the figure of a source image in a new pose.

    Args:
        keypoint_count: The number of keypoints in a pose.
        channel_count: The number of channels at the highest resolution.
    """

    def __init__(self, keypoint_count: int, channel_count: int = 32) -> None:
        super().__init__()
        self.keypoint_count = keypoint_count
        self.channel_count = channel_count
        fine, middle, coarse, context_size = (factor * channel_count for factor in (1, 2, 3, 4))
        self.image_stem = nn.Sequential(build_convolution(_PATCH_CHANNELS + 2, fine), nn.ReLU())
        self.image_downsampler = nn.Sequential(build_convolution(fine, middle, 2), ModulatedResidualBlock(middle))
        self.image_summarizer = nn.Sequential(nn.ReLU(), build_convolution(middle, coarse, 2), nn.ReLU())
        self.pose_stem = nn.Conv2d(len(_HEATMAP_DEVIATIONS) * keypoint_count + 2, fine, 1)
        self.pose_downsampler = nn.Sequential(nn.ReLU(), build_convolution(fine, middle, 2), nn.ReLU())
        self.fusion = build_convolution(2 * middle, coarse, 2)
        self.context = nn.Sequential(
            nn.Linear(coarse + 3 * keypoint_count, context_size),
            nn.ReLU(),
            nn.Linear(context_size, context_size),
            nn.LayerNorm(context_size),
        )
        self.blocks = nn.ModuleList(
            ModulatedResidualBlock(size, context_size) for size in (coarse, coarse, middle, middle, fine)
        )
        self.upsamplers = nn.ModuleList([build_upsampler(coarse, middle), build_upsampler(middle, fine)])
        self.attention = SourceAttention(middle)
        self.skip = nn.Conv2d(fine, fine, 1)
        self.head = build_convolution(fine, _PATCH_CHANNELS)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def _compute_states(self, images: Tensor, poses: Tensor) -> Tensor:
        """Return the input of `head`, which all draws of an example share."""
        example_count, _, height, width = images.shape
        centers = compute_pixel_centers(height // _PATCH_SIZE, width // _PATCH_SIZE, images.device)
        x, y = poses.nan_to_num(_ABSENT_COORDINATE)[:, None, None].unbind(-1)
        x_offsets = centers[:1, :, :1] - x
        y_offsets = centers[:, :1, 1:] - y
        heatmaps = [
            _INPUT_SCALE * (_compute_gaussian(x_offsets, deviation) * _compute_gaussian(y_offsets, deviation))
            for deviation in _HEATMAP_DEVIATIONS
        ]
        coordinates = (_INPUT_SCALE * centers - _INPUT_SCALE / 2).expand(example_count, -1, -1, -1)
        patches = functional.pixel_unshuffle(normalize_images(images), _PATCH_SIZE).movedim(1, -1)
        fine_image = self.image_stem(torch.cat([patches, coordinates], -1).movedim(-1, 1))
        fine_pose = self.pose_stem(torch.cat([*heatmaps, coordinates], -1).movedim(-1, 1))
        middle_image = self.image_downsampler(fine_image)
        middle_pose = self.pose_downsampler(fine_pose)

        is_present = poses[..., :1].isfinite()
        scaled_poses = (2 * _INPUT_SCALE * poses - _INPUT_SCALE).nan_to_num(0.0)
        pose_vectors = torch.cat([scaled_poses, is_present], -1).flatten(1)
        context = self.context(torch.cat([self.image_summarizer(middle_image).amax((2, 3)), pose_vectors], 1))

        states = self.blocks[0](self.fusion(torch.cat([middle_image, middle_pose], 1)), context)
        states = self.blocks[1](states, context)
        states = self.blocks[2](self.upsamplers[0](states) + middle_pose, context)
        states = self.blocks[3](self.attention(states, middle_image), context)
        return self.blocks[4](self.upsamplers[1](states) + fine_pose + self.skip(fine_image), context)

    def forward(
        self, images: Tensor, poses: Tensor, noise: Tensor | None = None, mixed_precision: bool = False
    ) -> Tensor:
        """Generate images.

        Args:
            images: Source images in [0, 1], `(examples, 3, height, width)`.
            poses: Keypoints as fractions of the image, or NaN if absent, `(examples, keypoints, 2)`.
            noise: Uniform values, `(samples, examples, channel_count)`, that select the channels each draw drops.
            mixed_precision: Whether to use reduced precision where the device supports it.

        Returns:
            The deterministic output followed by the draws, `(1 + samples, examples, 3, height, width)`, not clamped.
        """
        with use_mixed_precision(images.device, mixed_precision):
            states = self._compute_states(images, poses)
            if noise is not None:
                dropout_mask = (noise >= _DROPOUT_RATE).flatten(0, 1)[..., None, None] / (1 - _DROPOUT_RATE)
                states = torch.cat([states, torch.cat([states] * len(noise)) * dropout_mask.to(states)])
            outputs = functional.pixel_shuffle(self.head(states).float().contiguous(), _PATCH_SIZE)
        return (0.5 + outputs / _INPUT_SCALE).view(-1, *images.shape)
