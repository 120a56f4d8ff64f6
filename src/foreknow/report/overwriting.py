"""Guards that keep a command from replacing a file that foreknow did not write."""

from collections.abc import Callable
from pathlib import Path

from foreknow.data.sources import PathLike
from foreknow.errors import DataError, format_option

SIGNATURE = "Written by foreknow"
"""Every generated page and plot holds this text in its metadata."""
_METADATA_BYTES = 4096
_METADATA_KEYS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator", ".eps": "Creator", ".ps": "Creator"}


def get_figure_metadata(path: PathLike) -> dict[str, str] | None:
    """Return the `metadata` for `Figure.savefig` that signs the file, or None if its format has no metadata."""
    key = _METADATA_KEYS.get(Path(path).suffix.lower())
    return {key: SIGNATURE} if key else None


def has_signature(path: Path) -> bool:
    """Return whether `SIGNATURE` is near the start of the file, or near its end, where a PDF keeps its metadata."""
    with path.open("rb") as file:
        head = file.read(_METADATA_BYTES)
        file.seek(max(path.stat().st_size - 4 * _METADATA_BYTES, 0))
        return SIGNATURE.encode() in head + file.read()


def check_replaceable(path: PathLike, overwrite: bool, is_generated: Callable[[Path], bool] = has_signature) -> None:
    """Raise `DataError` if `path` is a nonempty file for which `is_generated` is false, unless `overwrite` is set."""
    file = Path(path)
    try:
        is_protected = not overwrite and file.is_file() and file.stat().st_size > 0 and not is_generated(file)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}.") from None
    if is_protected:
        raise DataError(
            f"{path} exists, and foreknow did not write it. Choose another path, or give "
            f"{format_option('overwrite', True)} to replace it."
        )
