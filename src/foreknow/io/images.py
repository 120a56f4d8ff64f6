"""Images, and examples that refer to them: a directory for each class, one file, or a table of paths."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

from foreknow.data.cells import to_text
from foreknow.data.examples import Example, Examples, iterate_readable_rows
from foreknow.data.sources import Data, PathLike
from foreknow.errors import DataError
from foreknow.io.examples import is_path

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
_SAMPLE_SIZE = 20
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""
_SIXTEEN_TO_EIGHT_BITS = 65535 // 255


def _has_image_suffix(name: object) -> bool:
    return to_text(name).strip().lower().endswith(IMAGE_SUFFIXES)


def is_image_source(data: Data) -> bool:
    """Return whether `data` is a directory or the path of an image."""
    return is_path(data) and (os.path.isdir(data) or _has_image_suffix(data))


def read_images(path: PathLike) -> Examples:
    """List an image, or the images below a directory, in sorted order.

    Returns:
        Examples with the columns `image` and `label`. The label is the child of `path` that contains the image, and is
        empty for an image directly in `path`.
    """
    root = Path(path)
    files = [root] if _has_image_suffix(path) else []
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".") and name != "__MACOSX"]
        files += [Path(directory, name) for name in names if not name.startswith(".") and _has_image_suffix(name)]
    if not files:
        raise DataError(
            f"{path} holds no images. Give a table, or a directory with a subdirectory of images for each class."
        )
    rows = []
    for file in sorted(files):
        parts = file.relative_to(root).parts
        rows.append(Example({"image": str(file), "label": parts[0] if len(parts) > 1 else ""}, str(file)))
    return Examples(str(path), ["image", "label"], lambda: iter(rows))


def resolve_image_path(cell: object, table: Data) -> str:
    """Resolve a path against the directory of `table`, unless the file exists only in the working directory."""
    name = to_text(cell).strip()
    if not name:
        return ""
    directory = os.path.dirname(table) if is_path(table) else ""
    candidates = [os.path.join(directory, name), os.path.join(directory, name.replace("\\", "/")), name]
    return next(filter(os.path.exists, candidates), candidates[0])


def find_image_column(examples: Examples, table: Data = None) -> str | None:
    """Return the column in which most cells have an image suffix, if any.

    In a table with other inputs, a column that is not called `image` counts only if some of its files exist.
    """
    rows = list(islice(iterate_readable_rows(examples), _SAMPLE_SIZE))
    for column in sorted(examples.columns, key=lambda name: name.lower() != "image"):
        names = [row.values[column] for row in rows if _has_image_suffix(row.values[column])]
        if 2 * len(names) <= len(rows):
            continue
        is_unambiguous = column.lower() == "image" or len(examples.columns) <= 2
        if is_unambiguous or any(os.path.exists(resolve_image_path(name, table)) for name in names):
            return column
    return None


def resolve_image_paths(examples: Examples, column: str, table: Data) -> Examples:
    """Return `examples` with `resolve_image_path` applied to `column`."""

    def resolve_example(example: Example) -> Example:
        path = resolve_image_path(example.values[column], table)
        return Example(example.values | {column: path}, example.source_location)

    return replace(examples, rows=lambda: map(resolve_example, examples))


@contextmanager
def _wrap_image_errors(path: str, source_location: str) -> Iterator[None]:
    if not path:
        raise DataError(f"{source_location}: the image's path is blank.")
    try:
        yield
    except Image.UnidentifiedImageError:
        raise DataError(f"{source_location}: cannot read the image {path}: it is in no known format.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{source_location}: cannot read the image {path}: {cause}.") from None


def read_image_bytes(path: str, source_location: str) -> bytes:
    """Return the content of an image file. `source_location` is the row that names it, for error messages."""
    with _wrap_image_errors(path, source_location):
        return Path(path).read_bytes()


def read_image_size(path: str, source_location: str) -> tuple[int, int]:
    """Return `(width, height)` after the EXIF orientation is applied, without decoding the pixels."""
    with _wrap_image_errors(path, source_location), Image.open(path) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        return (image.height, image.width) if is_transposed else image.size


def open_image(content: bytes, target_size: int | None, path: str, source_location: str) -> Image.Image:
    """Decode an image to RGB, with its EXIF orientation applied and transparency composited on white.

    Args:
        content: The bytes of the file.
        target_size: The edge length to which the caller will resize, which lets a large JPEG be decoded at a reduced
            scale. If None, it is decoded in full.
        path: The file's path, for error messages.
        source_location: The row that names the file, for error messages.
    """
    with _wrap_image_errors(path, source_location), Image.open(io.BytesIO(content)) as original:
        if target_size:
            original.draft("RGB", (2 * target_size, 2 * target_size))
        image = ImageOps.exif_transpose(original)
        if image.mode.startswith("I;16"):
            image = image.point(lambda value: value / _SIXTEEN_TO_EIGHT_BITS)
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
