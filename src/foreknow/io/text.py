"""Files as text."""

import gzip
import io
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from foreknow.data.sources import PathLike
from foreknow.errors import DataError, format_option
from foreknow.io.encoding import detect_encoding
from foreknow.io.options import get_read_options
from foreknow.io.sheets import SHEET_SUFFIXES, read_sheet_lines

MAX_LINE = 20_000_000
_BLOCK_SIZE = 1 << 13


def get_suffix(path: PathLike) -> str:
    """Return the lower-case extension that identifies the format, ignoring a final `.gz`."""
    return Path(str(path).lower().removesuffix(".gz")).suffix


class TextFile:
    """A text file, possibly gzipped, that can be read repeatedly with the read options of its construction."""

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self._requested_encoding = get_read_options().encoding
        self._encoding: str | None = None

    def read_blocks(self) -> Iterator[str]:
        """Yield the text in blocks of whole lines, with each line ending translated to a line feed."""
        open_file = gzip.open if str(self.path).lower().endswith(".gz") else open
        try:
            with open_file(self.path, "rb") as file:
                if self._encoding is None:
                    self._encoding = detect_encoding(file, str(self.path), self._requested_encoding)
                    file.seek(0)
                text = io.TextIOWrapper(file, self._encoding)
                line_number = 1
                while block := text.read(_BLOCK_SIZE):
                    line_number += block.count("\n")
                    line_end = text.readline(MAX_LINE)
                    if len(line_end) + len(block) - block.rfind("\n") > MAX_LINE:
                        raise DataError(
                            f"{self.path}, line {line_number}: a line may hold {MAX_LINE:,} characters at most."
                        )
                    line_number += 1
                    yield block + line_end
        except UnicodeError as error:
            raise DataError(
                f"{self.path} mixes encodings, or is not in {self._encoding} ({error}). Name its encoding with "
                f"{format_option('encoding')}, or save it as UTF-8."
            ) from None
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"Cannot read {self.path}: {getattr(error, 'strerror', None) or error}.") from None


def split_lines(blocks: Iterator[str]) -> Iterator[str]:
    """Return the lines of `blocks`, each with its line feed."""
    return chain.from_iterable(map(io.StringIO, blocks))


def read_lines(path: PathLike) -> Iterator[str]:
    """Stream the lines of a file, each with its line feed. A spreadsheet gives one line of CSV for each row."""
    if get_suffix(path) in SHEET_SUFFIXES:
        return read_sheet_lines(path)
    return split_lines(TextFile(path).read_blocks())


def read_text(path: PathLike) -> str:
    return "".join(read_lines(path))
