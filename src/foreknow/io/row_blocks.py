"""What the parsers of delimited text and of workbooks give to the table reader: a header and blocks of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from foreknow.io.header import Row

BATCH_SIZE = 256


class ColumnBackedRows(Sequence[list[Any]]):
    """Rows of equal width with stripped cells, stored by column so that the common case needs no list for each row."""

    def __init__(self, columns: list[list[str]]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: Any) -> Any:
        cells = [column[index] for column in self.columns]
        return ColumnBackedRows(cells) if isinstance(index, slice) else cells


class RowBlock(NamedTuple):
    """Consecutive rows as the file has them, and the line on which each starts."""

    lines: Sequence[int]
    rows: Sequence[list[Any]]

    def get_widths(self) -> set[int]:
        return {len(self.rows.columns)} if isinstance(self.rows, ColumnBackedRows) else set(map(len, self.rows))


@dataclass
class RowSource:
    """The header of a table, and a way to read the rows below it."""

    name: str
    header: Row
    read_body: Callable[[], Iterator[RowBlock]]
    separator: str | None
    """None for a spreadsheet, whose cells are typed."""

    @property
    def conventional_separators(self) -> str:
        """See `NumberScanner.infer_format`. Semicolons separate cells where the comma is the decimal separator."""
        return {",": ".,", ";": ""}.get(self.separator or "", ".")
