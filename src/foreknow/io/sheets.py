"""Workbooks as rows of typed cells. Sheets with the same header form one table."""

import csv
import io
import zipfile
from collections.abc import Collection, Iterator
from itertools import islice
from os import PathLike
from typing import Any, NamedTuple, Self
from xml.etree import ElementTree

from foreknow.data.cells import to_text
from foreknow.data.examples import iterate_batches
from foreknow.errors import DataError, format_option, format_suggestion, format_truncated, warn
from foreknow.io.header import Row, find_header_index, get_filled_width
from foreknow.io.options import get_read_options
from foreknow.io.row_blocks import BATCH_SIZE, RowBlock, RowSource

SHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_CELLS = 50_000_000
_SAMPLE_SIZE = 1000
_ODF_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
CellRange = tuple[tuple[int, int], tuple[int, int]]
"""The zero-based row and column of the first cell and of the last."""


class _SheetLine(int):
    """A row number that names its sheet when it is formatted in a message."""

    sheet_name: str

    @classmethod
    def from_sheet(cls, line: int, sheet_name: str) -> Self:
        sheet_line = cls(line)
        sheet_line.sheet_name = sheet_name
        return sheet_line

    def __str__(self) -> str:
        return f"{int(self)} of sheet {self.sheet_name!r}"


class _Sheet(NamedTuple):
    name: str
    rows: list[Row]
    header_index: int

    @property
    def column_keys(self) -> list[str]:
        cells = self.rows[self.header_index][1]
        return [to_text(cell).casefold() for cell in cells[: get_filled_width(cells)]]


def _read_ods_merged_ranges(path: str | PathLike[str], sheet_name: str) -> Iterator[CellRange]:
    """Yield the merged ranges of an OpenDocument sheet, which python-calamine does not report."""
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as content:
        is_selected = False
        row_index = 0
        for event, element in ElementTree.iterparse(content, ("start", "end")):
            if event == "start" and element.tag == f"{_ODF_TABLE}table":
                is_selected = element.get(f"{_ODF_TABLE}name") == sheet_name
                row_index = 0
            elif event == "end" and element.tag == f"{_ODF_TABLE}table-row":
                column_index = 0
                for cell in element if is_selected else ():
                    height = int(cell.get(f"{_ODF_TABLE}number-rows-spanned", 1))
                    width = int(cell.get(f"{_ODF_TABLE}number-columns-spanned", 1))
                    if height * width > 1:
                        yield (row_index, column_index), (row_index + height - 1, column_index + width - 1)
                    column_index += int(cell.get(f"{_ODF_TABLE}number-columns-repeated", 1))
                row_index += int(element.get(f"{_ODF_TABLE}number-rows-repeated", 1))
                element.clear()


def _create_sheet(sheet: Any, merged_ranges: list[CellRange], expected_columns: Collection[str]) -> _Sheet | None:
    """Find the header of a calamine sheet, and copy the value of each merged range to the cells that it covers."""
    first_row, first_column = sheet.start
    grid = [
        [cell.replace("\xa0", " ").strip() if type(cell) is str else cell for cell in cells]
        for cells in sheet.to_python()
    ]
    wide_ranges = []
    for (top, left), (bottom, right) in merged_ranges:
        row_index = top - first_row
        column_index = left - first_column
        if not (0 <= row_index < len(grid) and 0 <= column_index < sheet.width):
            continue
        row_indices = range(row_index, min(bottom - first_row + 1, len(grid)))
        for index in row_indices:
            grid[index][column_index] = grid[row_index][column_index]
        if right > left:
            wide_ranges.append((row_indices, range(column_index, min(right - first_column + 1, sheet.width))))
    filled_rows = ((index, cells) for index, cells in enumerate(grid) if get_filled_width(cells))
    if not (sample := list(islice(filled_rows, _SAMPLE_SIZE))):
        return None
    header_index = sample[find_header_index(sample, expected_columns)][0]
    # A cell that is merged over several named columns is a heading for them, and their names are the header.
    if header_index + 1 < len(grid) and any(
        row_indices[-1] == header_index
        and len(column_indices) > 1
        and all(type(cell := grid[header_index + 1][index]) is str and cell for index in column_indices)
        for row_indices, column_indices in wide_ranges
    ):
        header_index += 1
        grid[header_index] = [name or heading for name, heading in zip(grid[header_index], grid[header_index - 1])]
    for row_indices, column_indices in wide_ranges:
        for cells in (grid[index] for index in row_indices if index > header_index):
            if cells.count("") < len(cells) - 1:  # A lone merged cell is a note, not a value of each column.
                cells[column_indices.start : column_indices.stop] = [cells[column_indices.start]] * len(column_indices)
    return _Sheet(sheet.name, list(enumerate(grid, first_row + 1)), header_index)


def _select_sheet_names(workbook: Any, path: str | PathLike[str]) -> list[str]:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    visible_names = [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
    if (requested := get_read_options().sheet) is None:
        return visible_names
    if matches := [sheet.name for sheet in worksheets if sheet.name.casefold() == requested.casefold()]:
        return matches[:1]
    if len(visible_names) == 1:  # The option may be meant for another workbook of the same job.
        warn(f"{path} has no sheet {requested!r}, so its only sheet, {visible_names[0]!r}, is read.")
        return visible_names
    raise DataError(
        f"{path} has no sheet {requested!r}. Its sheets are: {format_truncated(visible_names)}."
        f"{format_suggestion(requested, visible_names)}"
    )


def _load_sheets(path: str | PathLike[str], expected_columns: Collection[str]) -> list[_Sheet]:
    import python_calamine as calamine

    is_ods = str(path).lower().endswith(".ods")
    sheets = []
    cell_count = 0
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            for name in _select_sheet_names(workbook, path):
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=not is_ods)
                if (cell_count := cell_count + sheet.height * sheet.width) > MAX_CELLS:
                    raise DataError(f"{path} spans more than {MAX_CELLS:,} cells. Save it as CSV.")
                if sheet.start is not None:
                    ranges = list(_read_ods_merged_ranges(path, name)) if is_ods else sheet.merged_cell_ranges
                    sheets.append(_create_sheet(sheet, ranges, expected_columns))
    except (calamine.CalamineError, OSError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise DataError(f"Cannot read {path} as a spreadsheet: {error}.") from None
    if not any(sheets):
        raise DataError(f"{path} is empty.")
    return list(filter(None, sheets))


def _join_sheets(path: str | PathLike[str], expected_columns: Collection[str]) -> _Sheet:
    """Return the first sheet, extended by the data rows of the others, whose columns may be in another order."""
    sheets = _load_sheets(path, expected_columns)
    first = sheets[0]
    if len(sheets) == 1:
        return first
    keys = first.column_keys
    rows: list[Row] = []
    for sheet in sheets:
        sheet_keys = sheet.column_keys
        if sheet_keys != keys and (sorted(sheet_keys) != sorted(keys) or len(set(keys)) < len(keys)):
            raise DataError(
                f"The sheets {first.name!r} and {sheet.name!r} of {path} have different headers. Choose one with "
                f"{format_option('sheet')}: {format_truncated([repr(sheet.name) for sheet in sheets])}."
            )
        indices = {key: index for index, key in enumerate(sheet_keys)}
        order = range(len(keys)) if sheet_keys == keys else [indices[key] for key in keys]
        for line, cells in sheet.rows[0 if sheet is first else sheet.header_index + 1 :]:
            rows.append((_SheetLine.from_sheet(line, sheet.name), [cells[index] for index in order]))
    return _Sheet(first.name, rows, first.header_index)


def open_workbook(path: str | PathLike[str], expected_columns: Collection[str]) -> RowSource:
    """Return the table in the sheet that the `sheet` option names, or else in all visible sheets."""
    _, rows, header_index = _join_sheets(path, expected_columns)
    blocks = [RowBlock(*zip(*batch)) for batch in iterate_batches(rows[header_index + 1 :], BATCH_SIZE)]
    return RowSource(str(path), rows[header_index], blocks.__iter__, None)


def read_sheet_rows(path: str | PathLike[str]) -> list[Row]:
    """Return the rows of `open_workbook`'s table, with its titles and its header."""
    return _join_sheets(path, ()).rows


def read_sheet_lines(path: str | PathLike[str]) -> Iterator[str]:
    """Return one line of CSV for each row, counting from the sheet's row 1."""
    rows = read_sheet_rows(path)
    text = io.StringIO()
    text.write("\n" * (rows[0][0] - 1))
    csv.writer(text, lineterminator="\n").writerows(map(to_text, cells) for _, cells in rows)
    text.seek(0)
    return text
