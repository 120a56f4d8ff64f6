"""A pose in a table cell: COCO's x, y and visibility for each point, pairs of x and y, or a JSON file of either."""

import json
import math
import os
import re
from functools import lru_cache

import numpy as np

from foreknow.data.cells import is_list, to_text
from foreknow.data.sources import Data
from foreknow.errors import DataError
from foreknow.io.images import resolve_image_path
from foreknow.io.text import read_text

_MAX_KEYPOINTS = 256
_MAX_VISIBILITY = 2
_CACHED_FILE_COUNT = 4
_SEPARATORS = re.compile(r"[\s,;|\[\]()]+")
_INNERMOST_GROUP = re.compile(r"[\[(]([^\[\]()]*)[\])]")


def _parse_numbers(text: str) -> list[float]:
    words = filter(None, _SEPARATORS.split(text.lower()))
    return [math.nan if word in ("null", "none") else float(word) for word in words]


def _parse_keypoints(cell: object) -> np.ndarray:
    """Return `(points, 2)`, or `(points, 3)` with visibilities. Raise `ValueError` or `TypeError` for other content."""
    if isinstance(cell, str):
        groups = _INNERMOST_GROUP.findall(cell)
        cell = list(map(_parse_numbers, groups if len(groups) > 1 else [cell]))
    numbers = np.array(cell, dtype=float)
    if numbers.ndim == 2 and len(numbers) > 1 and numbers.shape[1] in (2, 3):
        return numbers
    if numbers.size not in numbers.shape:
        raise ValueError(f"Expected a flat list or one row for each point, got the shape {numbers.shape}.")
    has_visibility = numbers.size % 3 == 0 and not (numbers.ravel()[2::3] > _MAX_VISIBILITY).any()
    return numbers.reshape(-1, 3 if has_visibility else 2)


def _read_pose_file(path: str) -> dict[str, list[object]]:
    """Return the poses in a JSON file by the file name of their image, or under "" if it names no images."""
    content = json.loads(read_text(path))
    if isinstance(content, dict) and "annotations" in content:
        image_names = {image["id"]: os.path.basename(image["file_name"]) for image in content.get("images", ())}
        poses: dict[str, list[object]] = {}
        for annotation in content["annotations"]:
            if any(annotation.get("keypoints", ())):
                poses.setdefault(image_names.get(annotation.get("image_id"), ""), []).append(annotation["keypoints"])
        return poses
    entries = content if isinstance(content, list) and content and isinstance(content[0], dict) else [content]
    return {"": [entry["keypoints"] if isinstance(entry, dict) else entry for entry in entries]}


def _check_inside_image(points: np.ndarray, image_path: str, image_size: tuple[int, int], location: str) -> None:
    outside_indices = np.flatnonzero(((points < 0) | (points > image_size)).any(1))
    if len(outside_indices):
        x, y = points[outside_indices[0]]
        width, height = image_size
        raise DataError(
            f"{location}: keypoint {outside_indices[0] + 1}, at x = {x:g} and y = {y:g}, is outside {image_path}, "
            f"which is {width} wide and {height} high."
        )
    if np.nanmax(points) <= 1:
        raise DataError(f"{location}: the keypoints look like fractions of the image size. Give them in pixels.")


class KeypointReader:
    """Reads the poses of one table. It caches JSON files, because all rows may name the same large one.

    Args:
        table: The table, against whose directory the paths of JSON files are resolved.
    """

    def __init__(self, table: Data) -> None:
        self._table = table
        self._read_pose_file = lru_cache(_CACHED_FILE_COUNT)(_read_pose_file)

    def _find_pose(self, filename: str, image_path: str, location: str) -> object:
        try:
            poses = self._read_pose_file(resolve_image_path(filename, self._table))
        except DataError as error:
            raise DataError(f"{location}: {error}") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise DataError(f'{location}: {filename} is not JSON with COCO\'s "keypoints" or "annotations".') from None
        matches = next(iter(poses.values())) if len(poses) == 1 else poses.get(os.path.basename(image_path), [])
        if len(matches) != 1:
            raise DataError(f"{location}: {filename} has {len(matches)} poses for {image_path}, and a row takes one.")
        return matches[0]

    def read(self, cell: object, image_path: str, image_size: tuple[int, int], location: str) -> np.ndarray:
        """Return the keypoints `(points, 2)` in pixels, with NaN for absent points.

        Args:
            cell: Numbers as a list or as text, a dict with `keypoints`, or the path of a JSON file.
            image_path: The image that the pose belongs to.
            image_size: Its width and height.
            location: The row's source location, for error messages.
        """
        if isinstance(cell, dict):
            cell = cell.get("keypoints")
        if not is_list(cell):
            text = to_text(cell).strip()
            cell = self._find_pose(text, image_path, location) if text.lower().endswith(".json") else text
        try:
            numbers = _parse_keypoints(cell)
        except (ValueError, TypeError):
            raise DataError(
                f"{location}: keypoints are x, y and visibility for each point, or a JSON file, not {cell!r:.60}."
            ) from None
        if len(numbers) > _MAX_KEYPOINTS:
            raise DataError(f"{location}: a pose may have {_MAX_KEYPOINTS} keypoints at most, not {len(numbers):,}.")
        points = numbers[:, :2].copy()
        is_absent = np.isnan(numbers).any(1) | (points == -1).all(1) | (numbers[:, 2:] <= 0).any(1)
        if is_absent.all():
            raise DataError(f"{location}: the keypoints are missing.")
        points[is_absent] = np.nan
        _check_inside_image(points, image_path, image_size, location)
        return points
