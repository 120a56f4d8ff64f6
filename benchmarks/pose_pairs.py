"""Converts the sprites of the `poses` data set to input files for `repose`: images, part masks and tables of pairs.

The splits have disjoint characters. The poses of dev and test do not occur in training, as sources or as targets.
"""

import csv
import json

import numpy as np
from common import get_dataset_directory
from PIL import Image

PART_NAMES = ("body", "eyes", "legs", "feet", "torso", "hands", "hair")
SPLIT_SIZES = {"train": (1500, 4), "dev": (200, 2), "test": (500, 2), "judge": (1000, 2)}
"""The `(character_count, pairs_per_character)` of each split. "judge" trains the validation model."""
IMAGE_SHAPE = (64, 64)
GREY_LEVEL_STEP = 30
"""A pixel of a part mask has this value times the 1-based index of its part in `PART_NAMES`."""
MAX_TRANSPARENT_ALPHA = 127
GLOVE_PROBABILITY = 0.3


def write_pose_dataset(directory, sizes=SPLIT_SIZES):
    """Write the images and one table per split, such as `train.csv`, to `directory`, and return `directory`."""
    with np.load(get_dataset_directory("poses") / "lpc_layers.npz") as file:
        arrays = dict(file)
    rng = np.random.default_rng(0)
    used_characters = set()
    canonical_frames = arrays["frame_same_as"]
    poses = rng.permutation(np.intersect1d(*canonical_frames))
    frames = {"dev": poses[:16], "test": poses[16:48], "train": poses[48:], "judge": poses}
    layers = {
        (body, part): [name for name in arrays["layer_names"] if name.startswith(f"{body}.{part}.")]
        for body in ("male", "female")
        for part in PART_NAMES
    }
    (directory / "images").mkdir(parents=True, exist_ok=True)

    def render_frame(character, frame, name):
        image = Image.new("RGBA", IMAGE_SHAPE)
        part_mask = np.zeros(IMAGE_SHAPE, np.uint8)
        for layer in character:
            image.alpha_composite(Image.fromarray(arrays[layer][frame]))
            part_mask[arrays[layer][frame, ..., 3] > MAX_TRANSPARENT_ALPHA] = GREY_LEVEL_STEP * (
                1 + PART_NAMES.index(layer.split(".")[1])
            )
        image.save(directory / f"images/{name}.png", compress_level=1)
        Image.fromarray(part_mask).save(directory / f"images/{name}-parts.png", compress_level=1)
        return f"images/{name}"

    for split, (character_count, pairs_per_character) in sizes.items():
        rows = []
        while len(rows) < character_count * pairs_per_character:
            body = rng.integers(2)
            has_gloves = rng.random() < GLOVE_PROBABILITY
            part_names = [part for part in PART_NAMES if has_gloves or part != "hands"]
            character = tuple(rng.choice(layers[("male", "female")[body], part]) for part in part_names)
            if character in used_characters:
                continue
            used_characters.add(character)
            sampled_frames = rng.choice(frames[split], pairs_per_character, replace=False)
            names = [render_frame(character, frame, f"{len(used_characters)}-{frame}") for frame in sampled_frames]
            for index, frame in enumerate(sampled_frames):
                points = [[x, y, 2] if x >= 0 else [0, 0, 0] for x, y in arrays["keypoints"][body, frame].tolist()]
                keypoints_json = json.dumps(np.round(points, 1).ravel().tolist())
                rows.append(
                    [f"{names[index - 1]}.png", keypoints_json, f"{names[index]}.png", f"{names[index]}-parts.png"]
                )
        with open(directory / f"{split}.csv", "w", newline="") as file:
            csv.writer(file).writerows([["image", "keypoints", "target", "parts"], *rows])
    return directory
