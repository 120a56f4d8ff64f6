"""A table of measurements as columns of numbers."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any

import numpy as np

from foreknow.data.cells import NumericText, to_number, to_text
from foreknow.data.examples import Example, Examples, match_column_names
from foreknow.data.sources import Data, PathLike
from foreknow.errors import DataError, RowError, format_count, format_truncated
from foreknow.io.delimited import open_delimited
from foreknow.io.examples import RECORD_SUFFIXES, is_path, read_examples
from foreknow.io.numbers import NumberScanner
from foreknow.io.options import get_read_options
from foreknow.io.sheets import SHEET_SUFFIXES, open_workbook
from foreknow.io.tables import TableReader
from foreknow.io.text import TextFile, get_suffix, split_lines

CHUNK_SIZE = 5000
"""The number of rows in a part of a streamed table."""
_SAMPLE_SIZE = 200
_SPACED_SAMPLE_SIZE = 60
_TIME_NAMES = ("t", "time", "date", "datetime", "timestamp", "year", "day", "seconds")
_CASE_SENSITIVE_NAMES = ("t", "T")
"""By convention, time and temperature."""
_UNIT = re.compile(r"\s*[(\[][^=\d][^=]*[)\]]$")


def _strip_unit(column: str) -> str:
    return _UNIT.sub("", column)


def _is_float_array(cells: Any) -> bool:
    return isinstance(cells, np.ndarray) and cells.dtype.kind == "f"


def _can_capital_t_be_time(columns: Collection[str]) -> bool:
    """Return whether a column `T` is time: no other column is, and it comes first or all names are in capitals."""
    names = list(map(_strip_unit, columns))
    if any(name != "T" and name.lower() in _TIME_NAMES for name in names):
        return False
    return names[:1] == ["T"] or all(name == name.upper() for name in names)


@dataclass
class ColumnTable:
    name: str
    cells: dict[str, Any]
    """For each column, an array of floats or a list of cells."""
    get_source_location: Callable[[int], str]
    """Returns the source location of the row at an index."""
    leading_rows: "ColumnTable | None" = None
    """For a part of a file, the file's first rows, so that all parts agree on which columns are numeric."""
    expected_columns: Collection[str] = ()
    """The names that the caller asked for, such as the fields of its equations."""

    def __len__(self) -> int:
        return len(next(iter(self.cells.values()), ()))

    def require_columns(self, columns: Sequence[str], reader: str, hint: str = "") -> None:
        if not all(map(self.cells.__contains__, columns)):
            Examples(self.name, list(self.cells), lambda: iter(())).require_columns(columns, reader, hint)

    def build_missing_measurements_error(self, fields: Sequence[str]) -> DataError:
        return DataError(
            f"No column of {self.name} holds measurements of {format_truncated(fields)}. Its columns are: "
            f"{format_truncated(list(self.cells))}. Name a column after its field, or say what it reads "
            "under [sensors]."
        )

    def resolve_time_column(self, name: str) -> str:
        """Return `name` if it is a column, else the only column with a conventional name for time, else `name`."""
        if name in self.cells:
            return name
        candidates = [column for column in self.cells if _strip_unit(column).lower() in _TIME_NAMES]
        if "T" in self.expected_columns or not _can_capital_t_be_time(self.cells):
            candidates = [column for column in candidates if _strip_unit(column) != "T"]
        return candidates[0] if len(candidates) == 1 else name

    def is_numeric(self, column: str) -> bool:
        """Return whether at least half of the column's filled cells are numbers. A part uses the file's first rows."""
        if _is_float_array(self.cells[column]):
            return True
        cells = (self.leading_rows or self).cells[column]
        values = (0.0 if isinstance(cell, NumericText) else to_number(to_text(cell)) for cell in cells)
        filled_values = list(islice((value for value in values if value == value), _SAMPLE_SIZE))
        return 2 * filled_values.count(None) <= len(filled_values)

    def parse_numbers(self, column: str, blanks: bool = True) -> np.ndarray:
        """Return the column as floats. A blank cell is NaN if `blanks` is true, and an error otherwise."""
        cells = self.cells[column]
        if not _is_float_array(cells):
            values = [to_number(to_text(cell)) for cell in cells]
            if None in values:
                row = values.index(None)
                raise DataError(
                    f"{self.get_source_location(row)}: {to_text(cells[row])[:40]!r} in {column!r} is not a number."
                )
            cells = np.array(values, dtype=float)
        if (invalid_mask := np.isinf(cells) if blanks else ~np.isfinite(cells)).any():
            row = int(invalid_mask.argmax())
            raise DataError(
                f"{self.get_source_location(row)}: {column!r} is {'blank' if np.isnan(cells[row]) else 'infinite'}."
            )
        return cells.astype(float, copy=False)


def _open_space_separated(path: PathLike) -> Examples | None:
    """Open numbers between spaces, as instruments and `savetxt` write them. The header may be a comment."""
    file = TextFile(path)
    sample = list(islice(split_lines(file.read_blocks()), _SPACED_SAMPLE_SIZE))
    rows = [(number, line.split()) for number, line in enumerate(sample, 1) if line.strip()]
    is_numeric = [len(cells) > 1 and None not in map(to_number, cells) for _, cells in rows]
    if not rows or not is_numeric[-1] or any("\t" in line.strip() for line in sample):
        return None
    first_index = is_numeric.index(True)
    first_line = rows[first_index][0]
    width = len(rows[first_index][1])
    text_rows = [" ".join(cells).lstrip("#%").split() for _, cells in rows[:first_index]]
    text_rows = [cells for cells in text_rows if any(map(_strip_unit, cells))]  # Not a row of bracketed units.
    header = text_rows[-1] if text_rows else []
    if len(set(header)) != width:
        raise DataError(
            f"{path}, line {first_line}: this row has {width} numbers, but the line above names "
            f"{format_count(len(set(header)), 'column')}. Name every column there."
        )

    def read_rows() -> Iterator[Example]:
        for number, line in islice(enumerate(split_lines(file.read_blocks()), 1), first_line - 1, None):
            if (cells := line.split()) and line.lstrip()[0] not in "#%":
                if len(cells) != width:
                    raise DataError(f"{path}, line {number}: this row has {len(cells)} cells, not {width}.")
                yield Example(dict(zip(header, cells)), f"{path}, line {number}")

    return Examples(str(path), header, read_rows)


def _load_with_numpy(reader: TableReader) -> ColumnTable | None:
    """Read a long file of nothing but a header, commas and plain numbers, for which NumPy is several times faster."""
    source = reader.source
    if source.separator != "," or get_read_options().decimal == ",":
        return None
    if len(list(islice(source.read_body(), 2))) == 2:
        with suppress(ValueError, OSError):
            values = np.loadtxt(
                source.name, delimiter=",", skiprows=source.header[0], ndmin=2, comments=None, encoding="latin-1"
            )
            if values.shape[1] == len(reader.columns):
                cells = dict(zip(reader.columns, values.T))
                return ColumnTable(
                    source.name, cells, lambda row: next(islice(reader.to_examples(), row, None)).source_location
                )
    return None


def _collect_batches(reader: TableReader) -> ColumnTable:
    columns: list[list[Any]] = [[] for _ in reader.columns]
    lines: list[int] = []
    for batch in reader.read_batches():
        if isinstance(batch, RowError):
            raise batch
        lines += batch.lines
        for column, cells in zip(columns, batch.columns):
            column += cells
    return ColumnTable(
        reader.source.name, dict(zip(reader.columns, columns)), lambda row: reader.locate_line(lines[row])
    )


def _collect_examples(examples: Examples, rows: Iterable[Example]) -> ColumnTable:
    cells: dict[str, list[Any]] = {name: [] for name in examples.columns}
    locations = []
    for values, location in rows:
        locations.append(location)
        for name, column in cells.items():
            column.append(values.get(name))
    return ColumnTable(examples.name, cells, locations.__getitem__)


def _convert_array(column: Any, name: str) -> Any:
    """Return an in-memory column as an array, or as a list if its strings need the column's number format."""
    array = np.asarray(column)
    if array.ndim != 1:
        raise DataError("The columns of a table are lists of one length.")
    if array.dtype.kind not in "OU":
        return array
    scanner = NumberScanner()
    scanner.add_typed_cells(cells := list(column) if isinstance(column, list) else array.tolist())
    if (number_format := scanner.infer_format(get_read_options().decimal, conventional=".")) is None:
        return array
    return number_format.convert_typed_cells(cells, lambda row: f"row {row + 1}: {cells[row]!r} in {name!r}")


def _open_source(data: Data, expected_columns: Collection[str]) -> Examples | TableReader:
    """Open `data` with its column names as written, which `_rename_columns` needs in order to tell `T` from `t`."""
    if not is_path(data) or get_suffix(data) in RECORD_SUFFIXES:
        return read_examples(data, [name for name in expected_columns if name not in _CASE_SENSITIVE_NAMES])
    if get_suffix(data) in SHEET_SUFFIXES:
        return TableReader(open_workbook(data, expected_columns), (), ())
    return _open_space_separated(data) or TableReader(open_delimited(data, expected_columns), (), ())


def _rename_columns(table: ColumnTable, expected_columns: Collection[str]) -> ColumnTable:
    """Give each expected column its expected spelling, without a unit in brackets."""
    if not len(table):
        raise DataError(f"{table.name} has no rows.")
    expected = dict.fromkeys(expected_columns)
    unitless_names = [name if name in expected else _strip_unit(name) for name in table.cells]
    is_t_matched = "t" in unitless_names or _can_capital_t_be_time(table.cells)
    spellings = [name for name in expected if name != "t" or is_t_matched]
    unitless_names = match_column_names(unitless_names, spellings)
    counts = Counter(unitless_names)
    names = [new if new in expected and counts[new] == 1 else old for old, new in zip(table.cells, unitless_names)]
    return ColumnTable(
        table.name,
        dict(zip(names, table.cells.values())),
        table.get_source_location,
        expected_columns=frozenset(expected),
    )


def read_table(data: Data, expected_columns: Collection[str] = ()) -> ColumnTable:
    """Read a file, a DataFrame, a list of dicts or a dict of columns.

    `expected_columns` match in any letter case.
    """
    if isinstance(data, ColumnTable):
        return data
    if isinstance(data, Mapping) or (hasattr(data, "columns") and hasattr(data, "to_numpy")):
        cells = {str(name).strip(): _convert_array(column, str(name)) for name, column in data.items()}
        if len(cells) < len(list(data)):
            raise DataError("Two columns of the table have the same name.")
        if len(set(map(len, cells.values()))) > 1:
            raise DataError("The columns of a table are lists of one length.")
        return _rename_columns(ColumnTable("The data", cells, lambda row: f"row {row + 1}"), expected_columns)
    source = _open_source(data, expected_columns)
    if isinstance(source, Examples):
        return _rename_columns(_collect_examples(source, source), expected_columns)
    return _rename_columns(_load_with_numpy(source) or _collect_batches(source), expected_columns)


def read_chunks(path: PathLike, expected_columns: Collection[str], time: str | None = None) -> Iterator[ColumnTable]:
    """Stream `read_table`'s table in parts of `PART` rows. A run of rows with the same `time` stays in one part."""
    source = _open_source(path, expected_columns)
    examples = source if isinstance(source, Examples) else source.to_examples()
    top = _rename_columns(_collect_examples(examples, islice(examples, _SAMPLE_SIZE)), expected_columns)
    column = dict(zip(top.cells, examples.columns)).get(top.resolve_time_column(time)) if time else None
    runs = groupby(examples, lambda row: row.values.get(column) if column else row.source_location)
    while True:
        rows: list[Example] = []
        for _, run in runs:
            rows += run
            if len(rows) >= CHUNK_SIZE:
                break
        if not rows:
            return
        yield replace(_rename_columns(_collect_examples(examples, rows), expected_columns), leading_rows=top)
