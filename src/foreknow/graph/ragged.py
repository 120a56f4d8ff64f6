"""Index arithmetic on groups of unequal size, which are stored end to end."""

import numpy as np

from foreknow.numerics.joins import expand_ranges


def compute_offsets(groups: np.ndarray, count: int) -> np.ndarray:
    """Return `(count + 1,)` offsets: group `g` occupies `offsets[g] : offsets[g + 1]` after sorting by group."""
    return np.concatenate([[0], np.bincount(groups, minlength=count).cumsum()])


def expand_groups(offsets: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(segment_ids, indices)` with one entry for each item of each of `groups`.

    `segment_ids` are positions in `groups`, and `indices` are the items.
    """
    return expand_ranges(offsets[groups], offsets[groups + 1] - offsets[groups])


def locate_keys(sorted_keys: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(query_indices, key_indices)` of the `queries` that occur in `sorted_keys`."""
    key_indices = sorted_keys.searchsorted(queries)
    if not len(sorted_keys):
        return key_indices[:0], key_indices[:0]
    query_indices = np.flatnonzero(sorted_keys.take(key_indices, mode="clip") == queries)
    return query_indices, key_indices[query_indices]
