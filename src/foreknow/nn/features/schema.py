"""Infer the type of a column from its training cells, and the features that represent it."""

from collections import Counter
from contextlib import suppress

import numpy as np

from foreknow.data.cells import is_list, normalize_text, to_text
from foreknow.errors import DataError
from foreknow.nn.features.feature import Feature
from foreknow.nn.features.parsing import EMBEDDED_NUMBER, FeatureColumn, join_cell, parse_cell_number, parse_vector

MAX_ONE_HOT_CATEGORIES = 32
_MIN_TYPED_FRACTION = 0.75
"""If this fraction of the filled cells are numbers or dates, any other cell is an error and not a category."""
_MAX_ORDINAL_LEVELS = 10
_MIN_CODE_FRACTION = 0.05
_MIN_CODE_COUNT = 3
_MIN_REPEATED_FRACTION = 0.2
_MIN_COMPACT_DATE = 18_000_101
TYPE_SAMPLE_SIZE = 200
_DATE_SAMPLE_SIZE = 12
_MIN_PROSE_SPACES = 3
_DATE_PARTS = ("timestamp", "weekday", "month", "day_of_month", "day_of_year", "time_of_day", "hour")


def _sample_filled_cells(column: FeatureColumn, size: int) -> list[object]:
    """Return up to `size` filled cells, evenly spaced over the column."""
    row_indices = np.flatnonzero(column.is_filled)
    return [column.cells[index] for index in row_indices[:: max(1, -(-len(row_indices) // size))]]


def _has_digit(cell: object) -> bool:
    return any(map(str.isdigit, to_text(cell)))


def _is_date(cell: object, name: str) -> bool:
    from foreknow.io.dates import AmbiguousDateError, infer_date_format

    try:
        return infer_date_format([cell], name) is not None
    except AmbiguousDateError:
        return True


def is_date_column(column: FeatureColumn) -> bool:
    cells = _sample_filled_cells(column, _DATE_SAMPLE_SIZE)
    allowed_failures = (1 - _MIN_TYPED_FRACTION) * len(cells)
    for cell in cells:
        allowed_failures -= not (_has_digit(cell) and _is_date(cell, column.name))
        if allowed_failures < 0:
            return False
    return bool(cells)


def _is_number_column(column: FeatureColumn) -> bool:
    """Return whether the column is numeric, so that any cell which is not a number is a mistake in the data."""
    numbers, is_invalid = column.number_candidates
    invalid_cells = [to_text(column.cells[index]) for index in np.flatnonzero(is_invalid)]
    if not invalid_cells:
        return True
    numbers = numbers[~np.isnan(numbers)]
    filled_count = len(numbers) + len(invalid_cells)
    code_count = sum(map(_has_digit, set(invalid_cells)))
    is_code_column = code_count >= max(_MIN_CODE_COUNT, _MIN_CODE_FRACTION * len(np.unique(numbers)))
    holds_levels = len(np.unique(numbers)) <= _MAX_ORDINAL_LEVELS  # Such as 1, 2, 3, "4+", or yes, no, "maybe".
    return len(numbers) >= _MIN_TYPED_FRACTION * filled_count and not is_code_column and not holds_levels


def _get_vector_length(column: FeatureColumn) -> int:
    """Return the length that all filled cells share as lists of numbers, or 0."""
    vectors = (parse_vector(column.cells[index]) for index in np.flatnonzero(column.is_filled))
    first = next(vectors, None)
    if first is None or any(vector is None or len(vector) != len(first) for vector in vectors):
        return 0
    return len(first)


def is_prose_column(column: FeatureColumn) -> bool:
    """Return whether the cells are mostly distinct strings of several words, other than dates, amounts or lists."""
    cells = column.cells[:TYPE_SAMPLE_SIZE]
    texts = [cell for cell in cells if isinstance(cell, str) and parse_vector(cell) is None]
    return (
        len(set(texts)) > len(cells) / 2
        and sum(text.count(" ") for text in texts) >= _MIN_PROSE_SPACES * len(cells)
        and sum(parse_cell_number(text) is None for text in texts) > len(cells) / 2
        and not is_date_column(column)
    )


def is_sentence_column(column: FeatureColumn) -> bool:
    """Return whether most words start with a letter that is not a capital, unlike those of addresses and names."""
    words = [word for cell in column.cells[:TYPE_SAMPLE_SIZE] for word in to_text(cell).split()]
    return sum(word[0].isalpha() and not word[0].isupper() for word in words) > len(words) / 2


def _infer_date_features(column: FeatureColumn, required: bool) -> list[Feature]:
    from foreknow.io.dates import infer_date_format

    date_format = infer_date_format(
        column.cells, column.name, lambda row: column.examples[row].source_location, required=required
    )
    if date_format is None:
        return []
    features = [
        Feature(column.name, date_format=date_format, part=part, is_speculative=part != "timestamp")
        for part in _DATE_PARTS
    ]
    return [
        feature.fit_scaling(column)
        for feature in features
        if not feature.is_speculative or np.nanvar(feature.read_values(column), axis=0).any()
    ]


def _infer_number_features(column: FeatureColumn) -> list[Feature]:
    numbers = column.parse_numbers()
    numbers = numbers[np.isfinite(numbers)]
    if not len(numbers):
        return []
    could_be_dates = numbers.min() >= _MIN_COMPACT_DATE and not (numbers % 1).any()
    if could_be_dates and (features := _infer_date_features(column, required=False)):
        return features
    return [Feature(column.name).fit_scaling(column)]


def _infer_string_features(column: FeatureColumn) -> list[Feature]:
    name = column.name
    counts = Counter(normalize_text(join_cell(cell)) for cell in column.cells)
    holds_lists = any(map(is_list, column.cells)) or any("|" in text for text in counts)
    repeated_count = sum(count for text, count in counts.items() if count > 1 and text)
    repeats = repeated_count > _MIN_REPEATED_FRACTION * (len(column.cells) - counts[""])
    if repeats and len(counts) <= MAX_ONE_HOT_CATEGORIES and not holds_lists:
        return [Feature(name).fit_vocabulary(column)]
    features = [Feature(name, tokenizer="words", is_speculative=True).fit_vocabulary(column)]
    if repeats:
        features.append(Feature(name, is_speculative=True).fit_vocabulary(column, min_count=1))
    cells = _sample_filled_cells(column, TYPE_SAMPLE_SIZE)
    if sum(len(EMBEDDED_NUMBER.findall(to_text(cell))) == 1 for cell in cells) > _MIN_TYPED_FRACTION * len(cells):
        features.append(Feature(name, part="embedded_number", is_speculative=True).fit_scaling(column))
    return features


def _infer_typed_features(column: FeatureColumn) -> list[Feature] | None:
    """Return None for a column that holds neither numbers, dates nor vectors."""
    if _is_number_column(column):
        return _infer_number_features(column)
    if (length := _get_vector_length(column)) > 1:
        return [Feature(column.name, value_count=length).fit_scaling(column)]
    return _infer_date_features(column, required=True) if is_date_column(column) else None


def infer_features(column: FeatureColumn, strict: bool = True) -> list[Feature]:
    """Return the fitted features of a column. Only a column whose cells are all blank has none.

    Args:
        column: The training cells.
        strict: Whether an invalid or ambiguous cell among numbers or dates is an error. If False, such a column is
            read as strings.
    """
    features = None
    with suppress(*([] if strict else [DataError])):
        features = _infer_typed_features(column)
    return _infer_string_features(column) if features is None else features
