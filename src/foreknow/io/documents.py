"""Documents from a directory, a file, a table or a list."""

import hashlib
import logging
import mimetypes
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from foreknow.data.cells import to_text
from foreknow.data.documents import Document
from foreknow.data.sources import Data, PathLike
from foreknow.errors import DataError, format_count, format_truncated
from foreknow.io.delimited import read_rows
from foreknow.io.examples import TABLE_SUFFIXES, is_path, read_examples
from foreknow.io.fact_rows import SAMPLE_SIZE, find_first_table_row, is_delimited_file
from foreknow.io.markup import extract_html_text, extract_markdown_text
from foreknow.io.office import extract_office_text
from foreknow.io.text import get_suffix, read_text

_TEXT_COLUMNS = ("text", "content", "contents", "body", "passage", "document", "paragraph", "description")
_TITLE_COLUMNS = ("title", "name", "subject")
_NAME_COLUMNS = ("id", "_id", "doc_id")
_MIN_TEXT_WORDS = 4
"""A cell with this many words is a text and not a column name."""
_MIN_TEXT_LENGTH = 60
"""A column with this many characters in a cell, on average, holds text and not titles or identifiers."""
_TEXT_READERS: dict[str, Callable[[Path], str]] = {
    **dict.fromkeys((".txt", ".text", ".rst", ""), read_text),
    **dict.fromkeys((".md", ".markdown"), lambda path: extract_markdown_text(read_text(path))),
    **dict.fromkeys((".html", ".htm", ".xhtml"), lambda path: extract_html_text(read_text(path))),
    **dict.fromkeys((".pdf", ".docx"), extract_office_text),
}
_ASSET_TYPES = ("image/", "audio/", "video/", "font/", "text/css", "text/javascript")
_SYSTEM_PREFIXES = (".", "~$", "Thumbs.db", "desktop.ini", "__MACOSX")
logger = logging.getLogger("foreknow")


def read_documents(data: Data) -> list[Document]:
    """In a directory, media files are skipped; any other file that cannot be read is an error."""
    if isinstance(data, list | tuple) and all(isinstance(item, Document) for item in data):
        return list(data)
    if isinstance(data, list | tuple) and all(isinstance(item, Path) for item in data):
        return [document for path in data for document in read_documents(path)]
    if not is_path(data):
        documents = list(_read_table(data))
    elif Path(data).is_dir():
        documents = _read_directory(Path(data))
    else:
        documents = _read_file(Path(data), Path(data).name)
    if not documents:
        raise DataError(f"{data if is_path(data) else 'The data'} holds no document with text in it.")
    return documents


def _list_files(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Follow symbolic links, entering each directory once."""
    visited.add(directory.resolve())
    try:
        paths = sorted(path for path in directory.iterdir() if not path.name.startswith(_SYSTEM_PREFIXES))
    except OSError as error:
        raise DataError(f"Cannot read {directory}: {error.strerror}.") from None
    for path in paths:
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in visited:
            yield from _list_files(path, visited)


def _read_directory(directory: Path) -> list[Document]:
    documents = []
    assets = []
    errors = []
    for path in _list_files(directory, set()):
        name = path.relative_to(directory).as_posix()
        if (mimetypes.guess_type(path)[0] or "").startswith(_ASSET_TYPES):
            assets.append(name)
            continue
        try:
            documents += _read_file(path, name)
        except DataError as error:
            errors.append(str(error))
    if errors:
        raise DataError(
            f"Cannot read {format_count(len(errors), 'file')} in {directory}. Convert each, or move it out:\n  "
            + format_truncated(errors, 200, "\n  ")
        )
    if assets:
        logger.info("Skipped %s: %s.", format_count(len(assets), "media file"), format_truncated(assets))
    return documents


def _read_file(path: Path, name: str) -> list[Document]:
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if get_suffix(path) in TABLE_SUFFIXES:
        return list(_read_table(path))
    if get_suffix(path) not in _TEXT_READERS:
        raise DataError(f"{path} is not text, Markdown, HTML, PDF, Word (.docx) or a table.")
    title = Path(path.name.removesuffix(".gz")).stem.replace("_", " ")
    return list(_create_document(name, title, _TEXT_READERS[get_suffix(path)](path)))


def _create_document(name: str, title: str, text: str) -> Iterator[Document]:
    if text.strip():
        yield Document(name or title or hashlib.sha256(ascii(text).encode()).hexdigest()[:12], title, text)


def _has_header(path: PathLike) -> bool:
    rows = [cells for _, cells in islice(read_rows(path, 1), SAMPLE_SIZE)]
    first_row = rows[find_first_table_row(rows, max(map(len, rows)))]
    if any(len(cell.split()) >= _MIN_TEXT_WORDS for cell in first_row):
        return False
    return any(cell.casefold() in _TEXT_COLUMNS for cell in first_row)


def _read_headerless_table(path: PathLike) -> Iterator[Document]:
    """The longest column is the text, with any others that hold sentences. A short first column is the title."""
    rows = list(read_rows(path, 1))
    first_row = rows[0][1]
    for line, cells in rows:
        if len(cells) != len(first_row):
            raise DataError(
                f"{path}, line {line}: this row has {format_count(len(cells), 'cell')}, not {len(first_row)}."
            )
    lengths = [sum(map(len, column)) / len(rows) for column in zip(*(cells for _, cells in rows))]
    text_indices = [index for index, length in enumerate(lengths) if length >= min(max(lengths), _MIN_TEXT_LENGTH)]
    if len(first_row[lengths.index(max(lengths))].split()) < _MIN_TEXT_WORDS:
        raise DataError(f"{path} lacks a column called 'text'. Its columns are: {format_truncated(first_row)}.")
    for _, cells in rows:
        title = "" if 0 in text_indices else cells[0]
        yield from _create_document("", title, "\n\n".join(cells[index] for index in text_indices))


def _read_table(data: Data) -> Iterator[Document]:
    """Several text columns, such as `description` and `body`, are paragraphs of one document."""
    if is_delimited_file(data) and not _has_header(data):
        yield from _read_headerless_table(data)
        return
    known_columns = (*_TEXT_COLUMNS, *_TITLE_COLUMNS, *_NAME_COLUMNS)
    table = read_examples(data, known_columns, known_columns)
    text_columns = [column for column in table.columns if column in _TEXT_COLUMNS]
    table.require_columns(text_columns or ["text"], "a document")
    label_columns = [[c for c in names if c in table.columns][:1] for names in (_NAME_COLUMNS, _TITLE_COLUMNS)]
    for values, _ in table:
        name, title, text = (
            "\n\n".join(to_text(values.get(column)).strip() for column in columns).strip()
            for columns in (*label_columns, text_columns)
        )
        yield from _create_document(name, title, text)
