"""Rows of data with their source locations."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import GeneratorType
from typing import Any, NamedTuple, Self

from foreknow.errors import DataError, RowError, format_suggestion, format_truncated

_MIN_SUGGESTION_SIMILARITY = 0.5


class Example(NamedTuple):
    """One row of data."""

    values: dict[str, Any]
    source_location: str
    """The file and line, or the row number, for error messages."""


class LocationAfterGap(str):
    """The location of a row below rows that the reader skipped, such as blank ones.

    Training ignores the gap. Prediction writes a result for each skipped row, so that results and rows stay aligned.
    """

    skipped_row_count: int = 0

    @classmethod
    def from_gap(cls, location: str, skipped_row_count: int) -> Self:
        result = cls(location)
        result.skipped_row_count = skipped_row_count
        return result


class RowErrorAfterGap(RowError):
    """A `RowError` for a row that has `skipped_row_count` skipped rows directly above it."""

    skipped_row_count: int = 0

    @classmethod
    def from_gap(cls, message: str, skipped_row_count: int) -> Self:
        error = cls(message)
        error.skipped_row_count = skipped_row_count
        return error


@dataclass
class Examples:
    """A re-iterable stream of examples. Each call of `rows` starts a new pass over the source."""

    name: str
    columns: list[str]
    rows: Callable[[], Iterator[Example]]
    declared_values: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The possible values of each column for which the file declares them."""

    def __iter__(self) -> Iterator[Example]:
        return self.rows()

    def require_columns(self, columns: Iterable[str], reader: str, hint: str = "") -> None:
        """Raise `DataError` if any of `columns` is missing.

        Args:
            columns: The required column names.
            reader: What reads them, for the message, such as "the network".
            hint: A sentence to append to the message, with a leading space.
        """
        present = set(self.columns)
        if missing := [column for column in columns if column not in present]:
            noun = "columns" if len(missing) > 1 else "column"
            suggestion = format_suggestion(missing[0], self.columns, _MIN_SUGGESTION_SIMILARITY)
            raise DataError(
                f"{self.name} lacks the {noun} {format_truncated(list(map(repr, missing)))}, which {reader} reads. "
                f"Its columns are: {format_truncated(self.columns)}.{suggestion}{hint}"
            )


def match_column_names(columns: Sequence[str], expected_columns: Iterable[str]) -> list[str]:
    """Return `columns`, respelling those that differ from one of `expected_columns` only in letter case.

    Example:
        >>> match_column_names(["Text", "Age"], ["text"])
        ['text', 'Age']
    """
    expected = dict.fromkeys(expected_columns)
    present = set(columns)
    spellings = {name.casefold(): name for name in expected if name not in present}
    return [column if column in expected else spellings.pop(column.casefold(), column) for column in columns]


def iterate_batches[Item](items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield consecutive lists of `size` items. The last may be shorter."""
    stream = iter(items)
    return iter(lambda: list(islice(stream, size)), [])


def iterate_skipping_errors[Item](rows: Iterable[Item], on_error: Callable[[int, RowError], object]) -> Iterator[Item]:
    """Yield the readable rows. For each other row, call `on_error(count_of_yielded_rows, error)`.

    A `map` can continue after an exception and a generator cannot, so readers raise `RowError` only inside a `map`.
    """
    stream = iter(rows)
    count = 0
    while True:
        try:
            row = next(stream)
        except StopIteration:
            return
        except RowError as error:
            if isinstance(stream, GeneratorType):
                raise
            on_error(count, error)
        else:
            count += 1
            yield row


def iterate_readable_rows[Item](rows: Iterable[Item]) -> Iterator[Item]:
    """Skip unreadable rows silently, for sampling a file. A later full pass reports them."""
    return iterate_skipping_errors(rows, lambda count, error: None)
