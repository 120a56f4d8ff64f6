"""CSV and similar formats: the separator of a file, and its rows of cells."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain, compress, dropwhile, islice, repeat, starmap
from typing import NamedTuple

from foreknow.data.cells import to_text
from foreknow.data.sources import PathLike
from foreknow.errors import DataError
from foreknow.io.header import Row, find_header_index
from foreknow.io.row_blocks import BATCH_SIZE, ColumnBackedRows, RowBlock, RowSource
from foreknow.io.sheets import SHEET_SUFFIXES, read_sheet_rows
from foreknow.io.text import MAX_LINE, TextFile, get_suffix, split_lines

_SAMPLE_SIZE = 1000
_NO_SEPARATOR = "\0"
"""Of a file with one column, whose cells may contain any separator without quotes."""
_UNQUOTED_SEPARATORS = "\t|"
"""Files with these separators often leave a cell unquoted although it starts with a quotation mark."""


class _Dialect(NamedTuple):
    separator: str
    width: int | None = None
    """If set, a line with this many cells is a whole row, whatever quotation marks it contains."""


def _parse_csv(path: PathLike, lines: Iterable[str], separator: str, first_line: int, row_count: int) -> RowBlock:
    """Parse up to `row_count` rows. The block's `lines` has one more entry, which is the first line after it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    rows: list[list[str]] = []

    def get_line_numbers() -> list[int]:
        return list(accumulate((1 + "".join(cells).count("\n") for cells in rows), initial=first_line))

    try:
        rows.extend(islice(reader, row_count))
    except csv.Error as error:
        raise DataError(
            f"{path}, line {get_line_numbers()[-1]}: a quoted cell is not closed properly ({error}). "
            'Write a quotation mark in one as "".'
        ) from None
    is_line_per_row = reader.line_num == len(rows)
    return RowBlock(range(first_line, first_line + len(rows) + 1) if is_line_per_row else get_line_numbers(), rows)


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


def _is_unclosed(cell: str) -> bool:
    return cell.startswith('"') and '"' not in cell[1:].replace('""', "")


def _parse_lines(path: PathLike, lines: list[str], more: Iterator[str], dialect: _Dialect, first_line: int) -> RowBlock:
    """Split each of `lines`, and use CSV's quoting only where a row would not have the dialect's width otherwise.

    A row that continues past `lines` takes further lines from `more`. The result is like that of `_parse_csv`.
    """
    separator = dialect.separator
    width = dialect.width or 1
    line_numbers = [first_line]
    rows = []
    while (index := line_numbers[-1] - first_line) < len(lines):
        cells = lines[index].split(separator)
        next_line_number = line_numbers[-1] + 1
        if '"' in lines[index]:
            cells = [cell.strip() for cell in cells]
            is_continued = any(map(_is_unclosed, cells))
            if is_continued and len(cells) == width > 1:
                lines += islice(more, index + 1 == len(lines))
                is_continued = index + 1 < len(lines) and lines[index + 1].count(separator) != width - 1
            if is_continued:
                block = _parse_csv(path, chain(lines[index:], more), separator, line_numbers[-1], 1)
                cells = block.rows[0]
                next_line_number = block.lines[-1]
            else:
                cells = [cell[1:-1].replace('""', '"') if _is_quoted(cell) else cell for cell in cells]
        rows.append(cells)
        line_numbers.append(next_line_number)
    return RowBlock(line_numbers, rows)


def _split_unquoted(lines: list[str], text: str, separator: str) -> Sequence[list[str]]:
    """Split `lines`, whose concatenation is `text`. If all have the same width, one split of `text` does it."""
    separator_counts = set(map(str.count, lines, repeat(separator)))
    if len(separator_counts) > 1 or separator_counts == {0}:
        return list(map(str.split, lines, repeat(separator)))
    width = separator_counts.pop() + 1
    text = text.removesuffix("\n").replace("\n", separator)
    cells = text.split(separator)
    has_padding = f"{separator} " in text or f" {separator}" in text or text != text.strip(" ")
    if has_padding or not text.isascii() or (separator != "\t" and "\t" in text):
        cells = list(map(str.strip, cells))
    return ColumnBackedRows([cells[index::width] for index in range(width)])


def _parse_blocks(
    path: PathLike, lines: Iterator[str], dialect: _Dialect, first_line: int = 1, block_size: int = BATCH_SIZE
) -> Iterator[RowBlock]:
    """Yield the rows that are not empty lines. Cells may have surrounding whitespace."""
    while block_lines := list(islice(lines, block_size)):
        line_numbers: Sequence[int]
        rows: Sequence[list[str]]
        if '"' not in (text := "".join(block_lines)):
            rows = _split_unquoted(block_lines, text, dialect.separator)
            line_numbers = range(first_line, first_line + len(rows) + 1)
        elif dialect.width is None:
            source = chain(block_lines, lines)
            line_numbers, rows = _parse_csv(path, source, dialect.separator, first_line, len(block_lines))
        else:
            line_numbers, rows = _parse_lines(path, block_lines, lines, dialect, first_line)
        first_line = line_numbers[-1]
        line_numbers = line_numbers[:-1]
        if min(RowBlock(line_numbers, rows).get_widths()) < 2:
            mask = [len(cells) > 1 or bool(cells and not cells[0].isspace()) for cells in rows]
            line_numbers = list(compress(line_numbers, mask))
            rows = list(compress(rows, mask))
        if rows:
            yield RowBlock(line_numbers, rows)


def _parse_rows(path: PathLike, lines: Iterable[str], dialect: _Dialect, block_size: int = BATCH_SIZE) -> Iterator[Row]:
    blocks = _parse_blocks(path, iter(lines), dialect, block_size=block_size)
    return chain.from_iterable(starmap(zip, blocks))


def _strip_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Strip each cell, and drop the rows that are blank."""
    return ((line, stripped) for line, cells in rows if any(stripped := [cell.strip() for cell in cells]))


def _parse_sample(path: PathLike, lines: list[str], dialect: _Dialect) -> list[Row]:
    rows: list[Row] = []
    with suppress(DataError):  # The sample may end inside a cell. A real error is raised when the file is read.
        rows.extend(_strip_rows(_parse_rows(path, lines, dialect, block_size=1)))
    return rows


def _infer_dialect(path: PathLike, lines: list[str], separator: str) -> _Dialect:
    if separator not in _UNQUOTED_SEPARATORS:
        return _Dialect(separator)
    widths = [len(cells) for _, cells in _parse_sample(path, lines, _Dialect(separator)) if len(cells) > 1]
    widths = widths or [line.count(separator) + 1 for line in lines if separator in line]
    return _Dialect(separator, Counter(widths).most_common(1)[0][0] if widths else 1)


def _read_lines(file: TextFile) -> Iterator[str]:
    return split_lines(block.replace("\xa0", " ") for block in file.read_blocks())


def _read_sample(file: TextFile) -> list[str]:
    lines = list(islice(_read_lines(file), _SAMPLE_SIZE))
    if not any(map(str.strip, lines)):
        raise DataError(f"{file.path} is empty.")
    return lines


def open_delimited(path: PathLike, expected_columns: Collection[str]) -> RowSource:
    """Find the header, under the separator that makes the most rows as wide as it."""
    file = TextFile(path)
    lines = _read_sample(file)
    sample_text = "".join(lines)
    expected_names = {name.casefold() for name in expected_columns}
    dialects = [_infer_dialect(path, lines, separator) for separator in "\t;,|" if separator in sample_text]
    dialects.append(_Dialect(_NO_SEPARATOR, 1))
    candidates = []
    for dialect in dialects:
        if rows := _parse_sample(path, lines, dialect):
            rows = rows[find_header_index(rows, expected_columns) :]
            header = rows[0][1]
            score = (
                not expected_names.isdisjoint(map(str.casefold, header)),
                any(map(str.isalpha, "".join(header))),
                len(header) > 1,
                sum(len(cells) == len(header) for _, cells in rows),
            )
            candidates.append((score, dialect, rows[0]))
    if not candidates:
        raise DataError(f"{path} has no row with a filled cell. Is a quoted cell left open?")
    _, dialect, header_row = max(candidates, key=lambda candidate: candidate[0])
    if len(header_row[1]) == 1:
        dialect = _Dialect(_NO_SEPARATOR, 1)

    def read_body() -> Iterator[RowBlock]:
        blocks = _parse_blocks(path, islice(_read_lines(file), header_row[0] - 1, None), dialect, header_row[0])
        for block in islice(blocks, 1):
            if len(block.rows) > 1:
                yield RowBlock(block.lines[1:], block.rows[1:])
        yield from blocks

    return RowSource(str(path), header_row, read_body, dialect.separator)


def _infer_headerless_dialect(path: PathLike, lines: list[str], width: int, separators: str) -> _Dialect | None:
    """Return the dialect that splits the most rows alike, or None if none splits half of them."""
    max_title_count = 3
    candidates: list[tuple[tuple[float, bool, float], _Dialect | None]] = [((0.5, False, 0.0), None)]
    for separator in filter("".join(lines).__contains__, separators):
        dialect = _infer_dialect(path, lines, separator)
        rows = _parse_sample(path, lines, dialect)
        widths = Counter(len(cells) for _, cells in rows)
        modal_width = max(widths.keys() - {1}, key=widths.__getitem__, default=0)
        regular_count = widths[modal_width] + min(widths[1], widths[modal_width] - 1, max_title_count)
        continuation_count = sum(cell.count("\n") for _, cells in rows for cell in cells if len(cells) == modal_width)
        fraction = min(1, (regular_count + continuation_count) / sum(map(bool, map(str.strip, lines))))
        candidates.append(((min(fraction, 0.8), modal_width == width, fraction), dialect))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def read_rows(path: PathLike, width: int, separators: str = "\t|,;") -> Iterator[tuple[int, list[str]]]:
    """Return the line and the cells of each row of a file that may have no header. Blank rows are skipped.

    The separator is the one of `separators` that splits the most rows alike, preferably into `width` cells. If none
    splits most rows, each line is one cell. If `width` is at least 3, leading rows with one filled cell are titles.
    """
    if get_suffix(path) in SHEET_SUFFIXES:
        rows = _strip_rows((line, list(map(to_text, cells))) for line, cells in read_sheet_rows(path))
    else:
        file = TextFile(path)
        dialect = _infer_headerless_dialect(path, _read_sample(file), width, separators)
        if dialect is None:
            lines = enumerate(map(str.strip, _read_lines(file)), 1)
            return _strip_rows((n, [line[1:-1].replace('""', '"') if _is_quoted(line) else line]) for n, line in lines)
        rows = _strip_rows(_parse_rows(path, _read_lines(file), dialect))
    return dropwhile(lambda row: width > 2 and sum(map(bool, row[1])) == 1, rows)
