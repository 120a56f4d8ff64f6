"""The rows of a CSV file or a spreadsheet as a table.

A first pass over all rows infers the number format of each column and finds rows of units and totals. Each later pass
converts one batch of rows at a time, so memory does not grow with the file.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, repeat
from typing import Any, NoReturn

from foreknow.data.cells import NumericText, is_number, to_number, to_text
from foreknow.data.examples import Example, Examples, LocationAfterGap, RowErrorAfterGap, match_column_names
from foreknow.errors import DataError, RowError, format_count
from foreknow.io.header import Row
from foreknow.io.numbers import NumberFormat, NumberScanner, is_amount
from foreknow.io.options import get_read_options
from foreknow.io.row_blocks import ColumnBackedRows, RowBlock, RowSource
from foreknow.io.summaries import (
    SUMMARY_LABEL,
    SUMMARY_STEMS,
    SummaryCandidate,
    find_summary_rows,
    is_summary_phrase,
    is_total_label,
    is_unit_row,
)

_TAIL_SIZE = 20
_MAX_TRAILING_SUMMARY_COUNT = 3
_create_example: Callable[[tuple[dict[str, Any], str]], Example] = partial(tuple.__new__, Example)
"""`Example._make` without its Python frame, which would be a tenth of the time of reading a table."""
log = logging.getLogger("foreknow")


@dataclass
class Batch:
    """Consecutive rows, by column."""

    lines: Sequence[int]
    columns: list[Sequence[Any]]
    gaps: dict[int, int] = field(default_factory=dict)
    """For the index of a row, the number of skipped rows directly above it."""


@dataclass
class _Profile:
    number_formats: list[NumberFormat | None]
    skipped_rows: set[int] = field(default_factory=set)
    """Indices among the rows that are neither blank nor malformed."""
    has_unit_row: bool = False


def _raise_error(error: Exception) -> NoReturn:
    raise error


class TableReader:
    """Reads a `RowSource`. `expected_columns` match in any letter case; `verbatim_columns` are never numbers."""

    def __init__(self, source: RowSource, expected_columns: Collection[str], verbatim_columns: Collection[str]) -> None:
        self.source = source
        self._decimal = get_read_options().decimal
        header = match_column_names(
            [" ".join(to_text(cell).splitlines()) for cell in source.header[1]], expected_columns
        )
        self._named_indices = [index for index, name in enumerate(header) if name]
        self.columns = [header[index] for index in self._named_indices]
        verbatim_names = set(verbatim_columns)
        self._parsed_indices = [index for index, name in enumerate(self.columns) if name not in verbatim_names]
        location = self.locate_line(source.header[0])
        if repeated := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise DataError(f"{location}: two columns are called {repeated[0]!r}. Is the header row missing?")
        if all(to_number(name) is not None for name in self.columns):
            raise DataError(f"{location}: the header row is missing. Add one that names each column.")

    def locate_line(self, line: int) -> str:
        return f"{self.source.name}, line {line}"

    def _create_batch(self, block: RowBlock, gaps: dict[int, int]) -> Batch:
        lines = block.lines
        if isinstance(block.rows, ColumnBackedRows):
            return Batch(lines, [block.rows.columns[index] for index in self._named_indices], gaps)
        columns = list(zip(*block.rows))
        if self.source.separator is None:
            return Batch(lines, [columns[index] for index in self._named_indices], gaps)
        return Batch(lines, [list(map(str.strip, columns[index])) for index in self._named_indices], gaps)

    def _create_width_error(self, line: int, cell_count: int, gap: int) -> RowError:
        header_line, header = self.source.header
        hint = f" A cell that holds {self.source.separator!r} must be in quotes." if self.source.separator else ""
        message = (
            f"{self.locate_line(line)}: this row has {format_count(cell_count, 'cell')}, but the header on line "
            f"{header_line} has {len(header)}.{hint}"
        )
        return RowErrorAfterGap.from_gap(message, gap)

    def _read_raw_batches(self, skipped_rows: Set[int] = frozenset()) -> Iterator[Batch | RowError]:
        """Yield rows as written, without blank rows, repetitions of the header and `skipped_rows`."""
        header = self.source.header[1]
        width = len(header)
        min_width = self._named_indices[-1] + 1
        gap = 0
        row_index = 0
        for block in self.source.read_body():
            has_skipped_row = skipped_rows and not skipped_rows.isdisjoint(
                range(row_index, row_index + len(block.rows))
            )
            if not gap and not has_skipped_row and block.get_widths() == {width}:
                batch = self._create_batch(block, {})
                if "" not in batch.columns[0] and header[self._named_indices[0]] not in batch.columns[0]:
                    row_index += len(block.rows)
                    yield batch
                    continue
            valid_rows: list[Row] = []
            gaps: dict[int, int] = {}
            for line, raw_cells in zip(*block):
                cells = [cell.strip() for cell in raw_cells] if self.source.separator else raw_cells
                if cells.count("") == len(cells) or (width > 1 and cells == header):
                    gap += 1
                    continue
                if len(cells) < min_width or any(cell != "" for cell in cells[width:]):
                    if valid_rows:
                        yield self._create_batch(RowBlock(*zip(*valid_rows)), gaps)
                    valid_rows = []
                    gaps = {}
                    yield self._create_width_error(line, len(cells), gap)
                    gap = 0
                    continue
                row_index += 1
                if row_index - 1 in skipped_rows:
                    gap += row_index > 1  # A row of units belongs to the header.
                    continue
                if gap:
                    gaps[len(valid_rows)] = gap
                    gap = 0
                valid_rows.append((line, cells))
            if valid_rows:
                yield self._create_batch(RowBlock(*zip(*valid_rows)), gaps)

    def _scan_cells(self, scanner: NumberScanner, cells: Sequence[Any]) -> None:
        (scanner.add_cells if self.source.separator else scanner.add_typed_cells)(cells)

    @cached_property
    def _profile(self) -> _Profile:
        scanners = {index: NumberScanner() for index in self._parsed_indices}
        if not scanners:
            return _Profile([None] * len(self.columns))
        first_row: Row | None = None
        labelled_rows: dict[int, Row] = {}
        tail: deque[Batch] = deque(maxlen=2)
        row_count = 0
        for batch in self._read_raw_batches():
            if isinstance(batch, RowError):
                continue
            for index, scanner in scanners.items():
                self._scan_cells(scanner, batch.columns[index][first_row is None :])
            first_row = first_row or _get_row(batch, 0)
            labelled_rows |= {row_count + index: _get_row(batch, index) for index in _find_summary_labels(batch)}
            row_count += len(batch.lines)
            tail.append(batch)
        profile = _Profile([None] * len(self.columns))
        if first_row is None:
            return profile
        numeric_indices = {
            index
            for index, scanner in scanners.items()
            if scanner.number_count
            and scanner.text_count <= sum(not is_amount(row[1][index]) for row in labelled_rows.values())
        }
        profile.has_unit_row = is_unit_row(first_row[1], numeric_indices, self.locate_line(first_row[0]))
        for index, scanner in scanners.items():
            if not profile.has_unit_row:
                self._scan_cells(scanner, [first_row[1][index]])
            profile.number_formats[index] = scanner.infer_format(self._decimal, self.source.conventional_separators)
        tail_rows = [_get_row(batch, index) for batch in tail for index in range(len(batch.lines))[-_TAIL_SIZE:]]
        summary_rows = self._find_summary_rows(profile, labelled_rows, tail_rows, row_count, numeric_indices)
        profile.skipped_rows = summary_rows | ({0} if profile.has_unit_row else set())
        if profile.has_unit_row:
            log.info("%s is skipped as a row of units.", self.locate_line(first_row[0]))
        if summary_rows:
            log.info("%s: skipped %s of totals.", self.source.name, format_count(len(summary_rows), "row"))
        return profile

    def _find_summary_rows(
        self,
        profile: _Profile,
        labelled_rows: dict[int, Row],
        tail_rows: list[Row],
        row_count: int,
        numeric_indices: set[int],
    ) -> set[int]:
        """Return the indices of rows of totals. The table is read again only if a row looks like one."""
        usually_filled = [
            index
            for index in range(len(self.columns))
            if 2 * sum(cells[index] != "" for _, cells in tail_rows) > len(tail_rows)
        ]
        candidates = {}
        for row_index, (_, cells) in ({row_count - 1: tail_rows[-1]} | labelled_rows).items():
            text_indices = [index for index, cell in enumerate(cells) if cell != "" and not is_amount(cell)]
            if len(text_indices) > 1 or not any(is_amount(cells[index]) for index in self._parsed_indices):
                continue
            is_irregular = any(cells[index] == "" for index in usually_filled)
            is_irregular |= any(index in numeric_indices for index in text_indices)
            label = to_text(cells[text_indices[0]]) if text_indices and row_index in labelled_rows else ""
            if is_irregular or (label and not is_summary_phrase(label)):
                is_trailing = row_index >= row_count - _MAX_TRAILING_SUMMARY_COUNT
                candidates[row_index] = SummaryCandidate(label, is_irregular, is_trailing)
        if not candidates:
            return set()
        summary_rows = find_summary_rows(self._read_values(profile), candidates, len(self._parsed_indices))
        last = candidates.get(row_count - 1)
        if last and row_count - 1 not in summary_rows and is_total_label(last.label):
            line, cells = tail_rows[-1]
            if cells.index(last.label) in self._parsed_indices:
                raise DataError(
                    f"{self.locate_line(line)}: the last row is labelled {last.label!r}, but its numbers are not the "
                    "sums of their columns. Delete it if it is a summary, or move it up if it is data."
                )
        return summary_rows

    def _read_values(self, profile: _Profile) -> Iterator[Sequence[float]]:
        for batch in self._read_raw_batches():
            if isinstance(batch, Batch):
                columns = self._convert_batch(batch, profile).columns
                yield from zip(*(map(_get_value, columns[index]) for index in self._parsed_indices))

    def _convert_batch(self, batch: Batch, profile: _Profile) -> Batch:
        for index, number_format in enumerate(profile.number_formats):
            cells = batch.columns[index]
            if number_format and not number_format.is_plain:

                def describe_cell(row_index: int, cells: Sequence[Any] = cells, name: str = self.columns[index]) -> str:
                    return f"{self.locate_line(batch.lines[row_index])}: {cells[row_index]!r} in {name!r}"

                convert = number_format.convert_cells if self.source.separator else number_format.convert_typed_cells
                cells = convert(cells, describe_cell)
            if self.source.separator is None:
                cells = [to_text(cell) if isinstance(cell, int | float) else cell for cell in cells]
            batch.columns[index] = cells
        return batch

    def read_batches(self) -> Iterator[Batch | RowError]:
        """Yield the data rows, and an error in place of each malformed row."""
        profile = self._profile
        for batch in self._read_raw_batches(profile.skipped_rows):
            yield batch if isinstance(batch, RowError) else self._convert_batch(batch, profile)

    def _create_examples(self, batch: Batch | RowError) -> Iterable[Example]:
        if isinstance(batch, RowError):
            return map(_raise_error, [batch])
        prefix = f"{self.source.name}, line "
        locations = [f"{prefix}{line}" for line in batch.lines]
        for index, gap in batch.gaps.items():
            locations[index] = LocationAfterGap.from_gap(locations[index], gap)
        values = map(dict, map(zip, repeat(self.columns), zip(*batch.columns)))
        return map(_create_example, zip(values, locations))

    def to_examples(self) -> Examples:
        # Unlike a generator, `chain` can be resumed after a `RowError`.
        return Examples(
            self.source.name,
            list(self.columns),
            lambda: chain.from_iterable(map(self._create_examples, self.read_batches())),
        )


def _get_row(batch: Batch, index: int) -> Row:
    return batch.lines[index], [column[index] for column in batch.columns]


def _get_value(cell: object) -> float:
    if isinstance(cell, NumericText):
        return cell.value
    return float(to_number(text) or 0) if is_number(text := to_text(cell)) else math.nan


def _find_summary_labels(batch: Batch) -> set[int]:
    """Return the indices of the rows whose first filled cell is a word such as "Total"."""
    first_cells = batch.columns[0]
    if "" in first_cells:
        first_cells = [next((cell for cell in cells if cell != ""), "") for cells in zip(*batch.columns)]
    texts = first_cells if set(map(type, first_cells)) == {str} else list(map(to_text, first_cells))
    text = "\n".join(texts).lower()
    if not any(map(text.__contains__, SUMMARY_STEMS)):
        return set()
    return {index for index, cell in enumerate(texts) if SUMMARY_LABEL.fullmatch(cell)}
