"""Subset selection without a tuning threshold.

A term must pass three tests: it lowers the sum of squares significantly, it removes a substantial fraction of the
residual that noise does not explain, and it is larger than the discretization error of a simulation.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

MIN_EXPLAINED_FRACTION = 0.3
MIN_RELATIVE_MAGNITUDE = 2e-3
_BEAM_WIDTH = 4
MAX_TERMS = 12
_RANK_TOLERANCE = 1e-7


class SubsetSelection(NamedTuple):
    indices: list[int]
    inclusion: np.ndarray
    """The posterior inclusion probability of each candidate, over the visited subsets."""


class _SubsetSearch:
    """A beam search over subset sizes, which records the residual sum of squares of each bit mask."""

    def __init__(self, triangle: np.ndarray, pinned: int) -> None:
        self.columns = triangle[:, :-1]
        self.target = triangle[:, -1]
        self.pinned = pinned
        self.count = self.columns.shape[1]
        self.sums: list[dict[int, float]] = [{} for _ in range(self.count + 2)]
        self.explored: set[int] = set()

    def list_members(self, mask: int) -> list[int]:
        return [index for index in range(self.count) if mask >> index & 1]

    def explore(self, mask: int) -> None:
        """Score the subset, and those with one term more or less."""
        if mask in self.explored:
            return
        self.explored.add(mask)
        member_indices = self.list_members(mask)
        basis, triangle = np.linalg.qr(self.columns[:, member_indices])
        if (abs(triangle.diagonal()) < _RANK_TOLERANCE).any():
            return
        projection = basis.T @ self.target
        residual = self.target - basis @ projection
        residual_columns = self.columns - basis @ (basis.T @ self.columns)
        self.sums[len(member_indices)][mask] = total = float(residual @ residual)
        lengths = np.square(residual_columns).sum(0)
        inverse = np.linalg.inv(triangle)
        independent = np.flatnonzero(lengths > _RANK_TOLERANCE**2)
        after = np.maximum(total - (residual @ residual_columns[:, independent]) ** 2 / lengths[independent], 0)
        self.sums[len(member_indices) + 1].update(
            zip((mask | 1 << index for index in independent.tolist()), after.tolist())
        )
        for index, increase in zip(member_indices, (inverse @ projection) ** 2 / np.square(inverse).sum(1)):
            if not self.pinned >> index & 1:
                self.sums[len(member_indices) - 1][mask ^ 1 << index] = total + increase

    def expand_best_subsets(self, sizes: range, beam: int) -> None:
        for size in sizes:
            for mask in sorted(self.sums[size], key=self.sums[size].__getitem__)[:beam]:
                self.explore(mask)

    def run(self, max_terms: int) -> None:
        self.explore(self.pinned)
        min_terms = self.pinned.bit_count()
        top = min(self.count, 3 * max_terms, len(self.target) - 1)
        self.expand_best_subsets(range(min_terms, top + 1), 1)
        self.expand_best_subsets(range(top, min_terms, -1), 1)
        for beam in (_BEAM_WIDTH, 2):
            self.expand_best_subsets(range(min_terms, max_terms + 1), beam)
            self.expand_best_subsets(range(max_terms, min_terms, -1), beam)


def compute_significance_threshold(candidates: int, rows: int) -> float:
    """Return the largest reduction of the sum of squares, in noise variances, that is expected of a false term."""
    return float(2 * np.log(candidates) + np.log(rows))


def select_subset(
    columns: np.ndarray,
    target: np.ndarray,
    costs: np.ndarray,
    pinned: Collection[int],
    explained: float,
    rows: int = 0,
    max_terms: int = MAX_TERMS,
) -> SubsetSelection:
    """Select columns of a whitened regression, in which noise accounts for a sum of squares of `explained`."""
    rows = rows or len(target)
    lengths = np.linalg.norm(columns, axis=0)
    total_squares = float(target @ target) or 1e-300
    triangle = np.linalg.qr(
        np.column_stack([columns / np.where(lengths, lengths, 1), target / total_squares**0.5]), mode="r"
    )
    search = _SubsetSearch(np.asarray(triangle), sum(1 << index for index in set(pinned)))
    max_terms = min(max_terms + len(pinned), len(costs), max(rows // 3, len(pinned)))
    search.run(max_terms)
    sums_by_mask = {mask: total for sums in search.sums[: max_terms + 1] for mask, total in sums.items()}
    if not sums_by_mask:
        return SubsetSelection([], np.zeros(len(costs)))
    threshold = compute_significance_threshold(len(costs), rows)
    levels = np.logspace(-14, 0.01, 600)
    unexplained = np.maximum(levels - explained / total_squares * (1.1 + 3 * (2 / rows) ** 0.5), 0)
    needed = np.maximum(threshold * levels / rows, MIN_EXPLAINED_FRACTION * unexplained) + MIN_RELATIVE_MAGNITUDE**2
    cumulative_scores = np.cumsum(np.gradient(levels) / needed)
    fits = np.interp(list(sums_by_mask.values()), levels, cumulative_scores)
    masks = list(sums_by_mask)
    sizes = np.array([mask.bit_count() for mask in sums_by_mask])
    near = np.flatnonzero(fits + sizes < (fits + sizes).min() + 4)
    membership = np.array([[masks[index] >> bit & 1 for bit in range(len(costs))] for index in near])
    scores = fits[near] + membership @ costs
    weights = np.exp(-threshold / 2 * (scores - scores.min()))
    return SubsetSelection(np.flatnonzero(membership[scores.argmin()]).tolist(), weights @ membership / weights.sum())
