"""Rows of a table that describe its data and are not data: units below the header, and totals."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from foreknow.data.cells import MISSING_VALUE_SPELLINGS, to_number, to_text
from foreknow.errors import DataError
from foreknow.io.numbers import is_amount

_TOTAL_WORDS = (
    "(?:grand |sub-? ?)?total(?:s|e|es|t)?|sum|summe|gesamt(?:summe)?|somme|suma|soma|totaal|razem|итого|合計|合计"
)
SUMMARY_LABEL = re.compile(
    rf"(?:(?P<total>{_TOTAL_WORDS})|(?P<phrase>total [^\n]{{1,30}}|[^\n]{{1,30}} total)|average|mean) ?:?",
    re.IGNORECASE,
)
SUMMARY_STEMS = ("tota", "sum", "som", "gesamt", "razem", "итого", "合", "average", "mean")
"""Every match of `SUMMARY_LABEL` contains one of these."""
_BRACKETED = re.compile(r"\(.*\)|\[.*\]")
_MAX_UNIT_LENGTH = 24
_ROUNDING_TOLERANCE = 5e-3
_MIN_UNLABELLED_TERM_COUNT = 3


def is_unit_row(cells: Sequence[object], numeric_indices: Collection[int], location: str) -> bool:
    """Return whether `cells`, the row below the header, gives units for the columns that are numeric in all other rows.

    Raises:
        DataError: If the row has text in the numeric columns, but is not clearly a row of units.
    """
    texts = [to_text(cell) for cell in cells]
    filled = {index for index, text in enumerate(texts) if text.lower() not in MISSING_VALUE_SPELLINGS}
    units = [texts[index] for index in sorted(filled) if index in numeric_indices]
    if not units or any(is_amount(texts[index]) or to_number(texts[index]) is not None for index in filled):
        return False
    if all(
        _BRACKETED.fullmatch(texts[index]) or (index in numeric_indices and len(texts[index]) <= _MAX_UNIT_LENGTH)
        for index in filled
    ):
        return True
    if len(units) > 1 or _BRACKETED.fullmatch(units[0]):
        raise DataError(
            f"{location}: this row has text, such as {units[0]!r}, in columns that are numeric in every other row. "
            "If it holds units or a second header, delete it. A missing number is a blank cell."
        )
    return False


class SummaryCandidate(NamedTuple):
    """A row with at most one cell of text, whose numbers may be the totals of the rows above it."""

    label: str
    """The text, if it is a word such as "Total"."""
    is_irregular: bool
    """Whether the row leaves a usually filled column blank, or has its label in a numeric column."""
    is_trailing: bool


class _ColumnSums:
    def __init__(self, column_count: int) -> None:
        self.sums = [0.0] * column_count
        self.term_counts = [0] * column_count

    def add_row(self, values: Sequence[float]) -> None:
        for index, value in enumerate(values):
            if value and math.isfinite(value):
                self.sums[index] += value
                self.term_counts[index] += 1

    def compare_row(self, values: Sequence[float], tolerance: float, min_term_count: int) -> list[bool]:
        """Return, for each number in `values`, whether it is the sum of its column."""
        return [
            count >= min_term_count and math.isclose(value, total, rel_tol=tolerance)
            for value, total, count in zip(values, self.sums, self.term_counts)
            if not math.isnan(value)
        ]


def is_total_label(label: str) -> bool:
    return bool((match := SUMMARY_LABEL.fullmatch(label)) and match["total"])


def is_summary_phrase(label: str) -> bool:
    """Return whether `label` is like "North total", which could also be ordinary text."""
    return bool((match := SUMMARY_LABEL.fullmatch(label)) and match["phrase"])


def find_summary_rows(
    rows: Iterable[Sequence[float]], candidates: dict[int, SummaryCandidate], column_count: int
) -> set[int]:
    """Return the indices of the `candidates` that are totals or subtotals. `rows` has NaN where there is no number."""
    overall = _ColumnSums(column_count)
    section = _ColumnSums(column_count)
    summary_indices = set()
    for row_index, values in enumerate(rows):
        if (candidate := candidates.get(row_index)) is None:
            is_summary = False
        elif candidate.label:
            matches = overall.compare_row(values, _ROUNDING_TOLERANCE, 2)
            matches += section.compare_row(values, _ROUNDING_TOLERANCE, 1 if candidate.is_irregular else 2)
            is_summary = any(matches) or (
                candidate.is_irregular and candidate.is_trailing and not is_summary_phrase(candidate.label)
            )
        else:
            matches = overall.compare_row(values, 1e-9, _MIN_UNLABELLED_TERM_COUNT)
            is_summary = bool(matches) and all(matches)
        if is_summary:
            summary_indices.add(row_index)
            section = _ColumnSums(column_count)
        else:
            overall.add_row(values)
            section.add_row(values)
    return summary_indices
