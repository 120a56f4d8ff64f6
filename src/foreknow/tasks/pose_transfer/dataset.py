"""Reads rows of a source image, a pose and a target image, and splits them for validation."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy import sparse
from torch import Tensor

from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option
from foreknow.evaluation.splits import split_groups
from foreknow.io.examples import read_examples
from foreknow.io.images import open_image, read_image_bytes, read_image_size, resolve_image_path
from foreknow.io.keypoints import KeypointReader
from foreknow.tasks.pose_transfer.config import MIN_IMAGE_SIZE, PoseTransferConfig
from foreknow.tasks.pose_transfer.network import STRIDE

MAX_PIXEL_VALUE = 255
_DEFAULT_MAX_IMAGE_SIZE = 96
_MAX_HOLDOUT_COUNT = 250
_MAX_VALIDATION_COUNT = 1000
_MIN_FIGURE_COUNT = 10
_COLUMN_NAMES = {
    "image": ("image", "source", "source_image"),
    "keypoints": ("target_keypoints", "target_pose", "keypoints", "pose"),
    "target": ("target", "target_image"),
    "parts": ("target_parts", "parts", "mask"),
}


class PosePair(NamedTuple):
    """One row. A path is empty if the row has none."""

    source_location: str
    image_path: str
    pose: np.ndarray
    """Shape `(keypoints, 2)`: x and y as fractions of `frame_size`, or NaN for an absent keypoint."""
    frame_size: tuple[int, int]
    """The width and height that the keypoints refer to: the target's, or without one the source image's."""
    target_path: str
    mask_path: str


def read_pairs(data: Data, requires_target: bool, keypoint_count: int | None = None) -> Iterator[PosePair]:
    """Yield the rows of `data`. Every pose must have `keypoint_count` keypoints, or as many as the first."""
    known_names = [
        variant for names in _COLUMN_NAMES.values() for name in names for variant in (name, name.replace("_", " "))
    ]
    examples = read_examples(data, known_names, known_names)
    keypoint_reader = KeypointReader(data)
    present = {column.replace(" ", "_"): column for column in examples.columns}
    columns = {
        role: next((present[name] for name in names if name in present), role) for role, names in _COLUMN_NAMES.items()
    }
    if examples.columns:
        required_roles = ("image", "keypoints", "target") if requires_target else ("image", "keypoints")
        examples.require_columns([columns[role] for role in required_roles], "repose")
    for values, location in examples:
        image_path, target_path, mask_path = (
            resolve_image_path(values.get(columns[role]), data) for role in ("image", "target", "parts")
        )
        frame_size = read_image_size(target_path if target_path or requires_target else image_path, location)
        pose = keypoint_reader.read(values[columns["keypoints"]], target_path or image_path, frame_size, location)
        keypoint_count = keypoint_count or len(pose)
        if len(pose) != keypoint_count:
            raise DataError(
                f"{location}: there are {len(pose)} keypoints, and a pose has {keypoint_count}. "
                "Write an absent one as 0, 0, 0."
            )
        yield PosePair(location, image_path, (pose / frame_size).astype(np.float32), frame_size, target_path, mask_path)


def read_labelled_pairs(data: Data, keypoint_count: int | None = None) -> list[PosePair]:
    """Return all rows of `data`, which must have at least one, and a target in each."""
    if data is None or not (pairs := list(read_pairs(data, True, keypoint_count))):
        raise DataError("repose needs a table with rows of image, keypoints and target.")
    return pairs


@dataclass(frozen=True)
class ImageSize:
    """The size of the networks' inputs and outputs. Images are stretched to it, so poses are unchanged as fractions."""

    width: int
    height: int

    @classmethod
    def from_pairs(cls, pairs: Sequence[PosePair], longer_side: int | None) -> "ImageSize":
        """Scale the median frame to `longer_side`, and round both sides to multiples of `STRIDE`."""
        sides = np.median([pair.frame_size for pair in pairs], axis=0)
        sides *= (longer_side or min(sides.max(), _DEFAULT_MAX_IMAGE_SIZE)) / sides.max()
        return cls(*(max(STRIDE * round(length / STRIDE), MIN_IMAGE_SIZE) for length in sides))

    @property
    def area(self) -> int:
        return self.width * self.height

    def read_pixels(self, path: str, source_location: str) -> np.ndarray:
        """Return an image as bytes with shape `(3, height, width)`."""
        image = open_image(read_image_bytes(path, source_location), max(self.width, self.height), path, source_location)
        return np.asarray(image.resize((self.width, self.height), Image.Resampling.BICUBIC)).transpose(2, 0, 1)

    def read_mask_colors(self, path: str, source_location: str) -> np.ndarray:
        """Return the color of each pixel of a part mask as the integer 0xRRGGBB, with shape `(height, width)`."""
        image = open_image(read_image_bytes(path, source_location), None, path, source_location)
        return np.asarray(image.resize((self.width, self.height), Image.Resampling.NEAREST)) @ (1 << 16, 1 << 8, 1)


def stack_images(images: Sequence[np.ndarray]) -> Tensor:
    """Convert results of `ImageSize.read_pixels` to a tensor `(examples, 3, height, width)` in [0, 1]."""
    return torch.from_numpy(np.stack(images)) / MAX_PIXEL_VALUE


def stack_poses(pairs: Sequence[PosePair]) -> Tensor:
    """Return the poses with shape `(examples, keypoints, 2)`."""
    return torch.from_numpy(np.stack([pair.pose for pair in pairs]))


def group_by_figure(pairs: Sequence[PosePair]) -> list[list[PosePair]]:
    """Group the pairs that shared files connect. With fewer than `_MIN_FIGURE_COUNT` groups, group by target."""
    paths, path_indices = np.unique([(pair.target_path, pair.image_path) for pair in pairs], return_inverse=True)
    targets, images = path_indices.reshape(-1, 2).T
    adjacency = sparse.coo_array((np.ones(len(pairs)), (targets, images)), (len(paths), len(paths)))
    figure_count, figure_indices = sparse.csgraph.connected_components(adjacency, directed=False)
    groups = defaultdict(list)
    for key, pair in zip(figure_indices[targets] if figure_count >= _MIN_FIGURE_COUNT else targets, pairs):
        groups[key].append(pair)
    return list(groups.values())


def exclude_targets(pairs: Sequence[PosePair], scored_pairs: Sequence[PosePair], option: str) -> list[PosePair]:
    """Return the training `pairs` whose target is not that of one of `scored_pairs`, which the option `option` gave."""
    scored_targets = {os.path.realpath(pair.target_path) for pair in scored_pairs}
    remaining = [pair for pair in pairs if os.path.realpath(pair.target_path) not in scored_targets]
    if not remaining:
        raise DataError(f"Every training target is also a target in {format_option(option)}. Give other pairs there.")
    return remaining


@dataclass(frozen=True)
class PoseTransferDataset:
    """Pairs with targets. No target is in both lists."""

    image_size: ImageSize
    pairs: Sequence[PosePair]
    dev_pairs: Sequence[PosePair] = ()

    @classmethod
    def from_pairs(cls, pairs: Sequence[PosePair], config: PoseTransferConfig) -> "PoseTransferDataset":
        """Choose the image size, and add the pairs of `config.dev`."""
        image_size = ImageSize.from_pairs(pairs, config.size)
        if config.dev is None:
            return cls(image_size, pairs)
        dev_pairs = read_labelled_pairs(config.dev, len(pairs[0].pose))
        return cls(image_size, exclude_targets(pairs, dev_pairs, "dev"), dev_pairs)

    def split_validation(self, holdout: float, seed: int) -> tuple[Sequence[PosePair], Sequence[PosePair]]:
        """Return the training pairs, and the validation pairs thinned evenly to at most `_MAX_VALIDATION_COUNT`."""
        training = self.pairs
        validation = self.dev_pairs
        if not validation:
            fraction = min(holdout, _MAX_HOLDOUT_COUNT / len(training))
            training, validation = split_groups(group_by_figure(training), fraction, seed)
        return training, validation[:: len(validation) // _MAX_VALIDATION_COUNT + 1]
