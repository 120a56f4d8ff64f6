"""The contact sheet: each source image, pose and result side by side."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from foreknow.tasks.pose_transfer.dataset import ImageSize, PosePair

MAX_SHEET_EXAMPLES = 24
_EXAMPLES_PER_ROW = 3
_MIN_TILE_SIZE = 128
_EXAMPLE_GAP = 12
_HEADER_HEIGHT = 18
_TITLE_MARGIN = 4
_TITLE_COLOR = "#374151"
_POSE_BACKGROUND = "#f3f4f6"
_KEYPOINT_RADIUS = 3


def _draw_pose(pose: np.ndarray, size: tuple[int, int]) -> Image.Image:
    image = Image.new("RGB", size, _POSE_BACKGROUND)
    for index, center in enumerate(pose * size):
        if np.isfinite(center).all():
            color = ImageColor.getrgb(f"hsl({360 * index // len(pose)}, 80%, 40%)")
            ImageDraw.Draw(image).ellipse([*(center - _KEYPOINT_RADIUS), *(center + _KEYPOINT_RADIUS)], color)
    return image


def draw_contact_sheet(examples: Sequence[tuple[PosePair, Image.Image]], image_size: ImageSize) -> Image.Image:
    """Lay out `(pair, generated image)` examples in reading order, followed by the target where the pair has one."""
    scale = math.ceil(_MIN_TILE_SIZE / max(image_size.width, image_size.height))
    tile_width = scale * image_size.width
    tile_height = scale * image_size.height
    titles = ["image", "pose", "result"]
    if any(pair.target_path for pair, _ in examples):
        titles.append("target")
    column_count = min(_EXAMPLES_PER_ROW, len(examples))
    row_count = math.ceil(len(examples) / column_count)
    column_width = len(titles) * tile_width + _EXAMPLE_GAP
    sheet_size = (column_count * column_width - _EXAMPLE_GAP, _HEADER_HEIGHT + row_count * tile_height)
    sheet = Image.new("RGB", sheet_size, "white")

    def read_image(path: str, pair: PosePair) -> Image.Image:
        return Image.fromarray(image_size.read_pixels(path, pair.source_location).transpose(1, 2, 0))

    for index, (pair, generated) in enumerate(examples):
        row, column = divmod(index, column_count)
        tiles = [read_image(pair.image_path, pair), _draw_pose(pair.pose, (tile_width, tile_height)), generated]
        if pair.target_path:
            tiles.append(read_image(pair.target_path, pair))
        for tile_index, tile in enumerate(tiles):
            corner = (column * column_width + tile_index * tile_width, _HEADER_HEIGHT + row * tile_height)
            sheet.paste(tile.resize((tile_width, tile_height), Image.Resampling.NEAREST), corner)
    for column in range(column_count):
        for tile_index, title in enumerate(titles):
            corner = (column * column_width + tile_index * tile_width + _TITLE_MARGIN, _TITLE_MARGIN)
            ImageDraw.Draw(sheet).text(corner, title, _TITLE_COLOR)
    return sheet
