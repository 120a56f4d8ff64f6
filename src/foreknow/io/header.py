"""The header of a table: the first row below any title rows."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

from foreknow.data.cells import to_text
from foreknow.io.numbers import is_amount

Row = tuple[int, list[Any]]
"""The line on which a row starts, and its cells."""
_MAX_WIDE_TITLE_COUNT = 4


def get_filled_width(cells: Sequence[object]) -> int:
    """Return the number of cells up to the last one that is not blank."""
    return next((index + 1 for index in reversed(range(len(cells))) if cells[index] != ""), 0)


def _has_number(cells: Sequence[object]) -> bool:
    return any(map(is_amount, cells))


def find_header_index(rows: Sequence[Row], expected_columns: Collection[str] = ()) -> int:
    """Return the index of the header in `rows`, the first rows of a table that are not blank.

    A title is recognized by its shape: it is narrower than the table. `expected_columns` only decide between rows whose
    shape does not, so a data row that contains the name of a column is not taken for the header.
    """
    expected_names = {name.casefold() for name in expected_columns}
    widths = [get_filled_width(cells) for _, cells in rows]
    width_counts = Counter(widths)
    table_width = max(width_counts, key=lambda width: (width_counts[width], width))

    def count_filled(index: int) -> int:
        return sum(cell != "" for cell in rows[index][1])

    def count_expected(index: int) -> int:
        return len(expected_names.intersection(to_text(cell).casefold() for cell in rows[index][1]))

    def is_after_gap(index: int) -> bool:
        return rows[index][0] > rows[index - 1][0] + 1

    def is_title(index: int) -> bool:
        cells = rows[index][1]
        if count_expected(index) and not _has_number(cells) and (count_filled(index) > 1 or index == 0):
            return index + 1 < len(rows) and count_filled(index) == 1 and count_expected(index + 1) > 1
        if index + 1 == len(rows):
            return False
        if widths[index] >= table_width:
            # A lone cell can be as wide as the table: a centered title, or any title if most rows fill one cell.
            is_lone = count_filled(index) == 1 and widths[index] != 2
            return is_lone and any(count_filled(below) > 1 for below in range(index + 1, min(index + 3, len(rows))))
        # A narrower row directly above data is a header that leaves its last columns unnamed.
        is_above_data = _has_number(rows[index + 1][1]) and not count_expected(index + 1)
        is_above_data &= widths[index + 1] >= table_width and not is_after_gap(index + 1)
        return not is_above_data or count_filled(index) == 1 or _has_number(cells)

    first_index = next(index for index in range(len(rows)) if not is_title(index))
    if count_expected(first_index):
        return first_index
    # A title can be as wide as a narrow table, if it contains the separator.
    for above, index in pairwise(range(first_index, min(first_index + _MAX_WIDE_TITLE_COUNT + 1, len(rows)))):
        if expected_count := count_expected(index):
            is_set_apart = is_after_gap(index) and (above == first_index or expected_count == count_filled(index))
            return index if expected_count > 1 or is_set_apart else first_index
    return first_index
