"""Relational joins on integer arrays. The size of a result is known before it is allocated."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

SizeCheck = Callable[[float], None]
"""Receives the number of rows that a join is about to allocate, and raises if that is too many."""
_MAX_KEY_RANGE = 2**62


def compute_row_keys(rows: np.ndarray) -> np.ndarray:
    """Return an integer for each row of `(rows, columns)`, such that equal rows and only those have equal keys."""
    keys = np.zeros(len(rows), dtype=np.int64)
    key_range = 1
    for column in rows.T if len(rows) else ():
        low = int(column.min())
        width = int(column.max()) - low + 1
        if key_range * width >= _MAX_KEY_RANGE:
            keys = np.unique(keys, return_inverse=True)[1]
            key_range = len(rows)
        keys = keys * width + (column - low)
        key_range = key_range * width
    return keys


def sort_unique(keys: np.ndarray) -> np.ndarray:
    """Return the sorted distinct `keys`. `np.unique` hashes integers, which is many times slower."""
    keys = np.sort(keys)
    return keys[np.r_[True, keys[1:] != keys[:-1]][: len(keys)]]


def find_distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the first occurrence of each distinct row, and for each row the distinct row it equals."""
    return np.unique(compute_row_keys(rows), return_index=True, return_inverse=True)[1:]


def group_equal_rows(rows: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each group of equal rows."""
    keys = compute_row_keys(rows)
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(rows) else []


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + count)` for each start and count.

    Example:
        >>> concatenate_ranges(np.array([5, 0]), np.array([2, 3])).tolist()
        [5, 6, 0, 1, 2]
    """
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range index of each element of `concatenate_ranges(starts, counts)`, and the elements."""
    return np.repeat(np.arange(len(counts)), counts), concatenate_ranges(starts, counts)


def match_rows(
    left: np.ndarray, right: np.ndarray, check_size: SizeCheck | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices into `left` and `right` of every pair of equal rows."""
    left_keys, right_keys = np.split(compute_row_keys(np.concatenate([left, right])), [len(left)])
    order = np.argsort(right_keys, kind="stable")
    starts = np.searchsorted(right_keys[order], left_keys)
    counts = np.searchsorted(right_keys[order], left_keys, side="right") - starts
    if check_size:
        check_size(int(counts.sum()))
    left_indices, indices = expand_ranges(starts, counts)
    return left_indices, order[indices]


def lookup_rows(rows: np.ndarray, table: np.ndarray, values: np.ndarray, default: int) -> np.ndarray:
    """Return, for each of `rows`, the entry of `values` at the equal row of `table`, or `default` if there is none.

    The rows of `table` must be distinct.
    """
    result = np.full(len(rows), default, dtype=np.int64)
    (row_indices, indices) = match_rows(rows, table)
    result[row_indices] = values[indices]
    return result


class Bindings(NamedTuple):
    """Values `(rows, names)` of named variables. In a pattern, a string is a variable and an integer a constant."""

    names: tuple[str, ...] = ()
    rows: np.ndarray = np.zeros((1, 0), dtype=np.int64)

    def fill(self, pattern: Sequence[str | int]) -> np.ndarray:
        """Return `(rows, len(pattern))`: `pattern` with its variables substituted."""
        result = np.empty((len(self.rows), len(pattern)), dtype=np.int64)
        for index, term in enumerate(pattern):
            result[:, index] = self.rows[:, self.names.index(term)] if isinstance(term, str) else term
        return result

    def join(self, pattern: Sequence[str | int], table: np.ndarray, check_size: SizeCheck) -> "Bindings":
        """Return every extension of a row under which `pattern` is a row of `table`."""
        first_columns = {term: index for index, term in reversed(list(enumerate(pattern))) if isinstance(term, str)}
        for index, term in enumerate(pattern):
            if first_columns.get(term) != index:  # type: ignore[arg-type]
                table = table[table[:, index] == (table[:, first_columns[term]] if isinstance(term, str) else term)]
        bound_names = [name for name in first_columns if name in self.names]
        new_names = [name for name in first_columns if name not in self.names]
        left_indices, right_indices = match_rows(
            self.fill(bound_names), table[:, [first_columns[name] for name in bound_names]], check_size
        )
        added = table[:, [first_columns[name] for name in new_names]][right_indices]
        return Bindings((*self.names, *new_names), np.concatenate([self.rows[left_indices], added], axis=1))

    def join_all(self, patterns: Sequence[tuple[Sequence[str | int], np.ndarray]], check_size: SizeCheck) -> "Bindings":
        """Join `(pattern, table)` pairs, smallest table first, deferring those that would form a cross product."""
        result = self
        remaining = list(patterns)
        while remaining:
            costs = [(set(result.names).isdisjoint(pattern), len(table)) for pattern, table in remaining]
            result = result.join(*remaining.pop(costs.index(min(costs))), check_size)
        return result

    def extend_to_domains(self, sizes: Mapping[str, int], check_size: SizeCheck) -> "Bindings":
        """Return the cross product with `range(size)` for each variable of `sizes` that is not yet bound."""
        result = self
        unbound_sizes = {name: size for name, size in sizes.items() if name not in self.names}
        check_size(len(self.rows) * np.prod(list(unbound_sizes.values()), dtype=float))
        for name, size in sorted(unbound_sizes.items(), key=lambda item: item[1]):
            result = result.join([name], np.arange(size)[:, None], check_size)
        return result
