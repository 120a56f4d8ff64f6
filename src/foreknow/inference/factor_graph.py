"""Factor graphs over indexed categorical variables, which result from grounding relational rules."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from foreknow.numerics.joins import find_distinct_rows, group_equal_rows

FORBIDDEN = -1


class ViolatedFactorError(Exception):
    """The known values in row `row` of the slots leave a factor with only forbidden cells."""

    def __init__(self, row: int) -> None:
        self.row = row


class FactorGroup(NamedTuple):
    """Factors that share a table. A cell holds `FORBIDDEN`, 0 for no weight, or the index of a log weight."""

    scopes: np.ndarray
    table: np.ndarray
    shifts: np.ndarray
    """The offset that each factor adds to the weight indices in `table`."""
    counts: np.ndarray
    """The multiplicity of each factor."""
    origin: int
    """The caller's index of the rule or attribute, for error messages."""
    defines: bool
    """Whether the last variable is a function of the others."""


class FlatFactorGraph(NamedTuple):
    """A factor graph as CSR arrays, with factors of equal scope merged. Factor v is the unary factor of variable v."""

    sizes: np.ndarray
    first_member: np.ndarray
    members: np.ndarray
    first_cell: np.ndarray
    definition: np.ndarray
    """The factor that makes each variable a function of earlier ones, or -1."""


def _condition_table(slots: np.ndarray, table: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Group the rows of `slots` by their known values and repeated variables.

    Yield the row indices of each group, its remaining scopes, and `table` conditioned on the known values.
    """
    patterns = np.minimum(slots, 0).astype(np.int32)
    for axis in range(slots.shape[1]):
        first_equal_axes = (slots[:, : axis + 1] == slots[:, axis, None]).argmax(1)
        patterns[:, axis] += np.where(slots[:, axis] >= 0, first_equal_axes, 0)
    for rows in group_equal_rows(patterns):
        pattern = patterns[rows[0]]
        free_axes = [axis for axis, first in enumerate(pattern) if first == axis]
        grids = np.indices([table.shape[axis] for axis in free_axes], sparse=True)
        residual = np.asarray(table[tuple(~first if first < 0 else grids[free_axes.index(first)] for first in pattern)])
        for axis in reversed(range(len(free_axes))):
            if (residual == residual.take([0], axis)).all():
                residual = np.asarray(residual.take(0, axis))
                del free_axes[axis]
        yield rows, slots[rows][:, free_axes], residual


class FactorGraph:
    """A factor graph under construction.

    The methods take `slots`, `(factors, table axes)`, in which an entry is a variable index, or `~value` if known.
    """

    def __init__(self, weight_count: int) -> None:
        self.sizes: list[int] = []
        self.factors: list[FactorGroup] = []
        self.constant = np.zeros(weight_count + 1)
        """The multiplicity of each log weight in the factors without variables. Weight indices start at 1."""

    def add_variables(self, count: int, size: int) -> np.ndarray:
        """Add `count` variables with `size` values each, and return their indices."""
        self.sizes += [size] * count
        return np.arange(len(self.sizes) - count, len(self.sizes))

    def add(self, slots: np.ndarray, table: np.ndarray, origin: int, shifts: np.ndarray | None = None) -> None:
        """Add one factor with `table` for each row of `slots`, or raise `ViolatedFactorError`."""
        shifts = np.zeros(len(slots), dtype=np.int32) if shifts is None else shifts
        for rows, scopes, residual in _condition_table(slots, table):
            if (residual == FORBIDDEN).all():
                raise ViolatedFactorError(rows[0])
            if residual.ndim:
                first, inverse = find_distinct_rows(np.column_stack([scopes, shifts[rows]]))
                self.factors.append(
                    FactorGroup(scopes[first], residual, shifts[rows[first]], np.bincount(inverse), origin, False)
                )
            elif residual:
                np.add.at(self.constant, residual + shifts[rows], 1)

    def define(self, slots: np.ndarray, function: np.ndarray, size: int, origin: int) -> np.ndarray:
        """Return a slot for each row of `slots` that equals the table `function`, whose values are below `size`."""
        result = np.empty(len(slots), dtype=np.int64)
        for rows, scopes, residual in _condition_table(slots, function):
            if not residual.ndim:
                result[rows] = ~int(residual)
            elif np.array_equal(residual, np.arange(size)):
                result[rows] = scopes[:, 0]
            else:
                first, inverse = find_distinct_rows(scopes)
                new_variables = self.add_variables(len(first), size)
                table = np.where(residual[..., None] == np.arange(size), 0, FORBIDDEN)
                self.factors.append(
                    FactorGroup(
                        np.c_[scopes[first], new_variables],
                        table,
                        np.zeros_like(new_variables),
                        np.ones_like(new_variables),
                        origin,
                        True,
                    )
                )
                result[rows] = new_variables[inverse]
        return result

    @cached_property
    def first_value(self) -> np.ndarray:
        """The offset of each variable's values among all values. The graph must not change after this is read."""
        return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])

    @cached_property
    def flattened(self) -> tuple[FlatFactorGraph, sparse.csr_array, np.ndarray]:
        """The flat graph, the `(cells, weights)` multiplicities, and the indices of the forbidden cells."""
        by_shape = defaultdict(list)
        for factors in self.factors:
            orders = np.argsort(factors.scopes, axis=1)
            for rows in group_equal_rows(orders):
                order = orders[rows[0]]
                table = factors.table.transpose(order)
                by_shape[table.shape].append((factors.scopes[np.ix_(rows, order)], table.ravel(), factors, rows))
        variable_count = len(self.sizes)
        sizes = np.array(self.sizes, dtype=np.int64)
        members = [np.arange(variable_count)]
        arities = [np.ones(variable_count, dtype=np.int64)]
        widths = [sizes]
        definition = np.full(variable_count, -1)
        cell_count = int(self.first_value[-1])
        factor_count = variable_count
        empty = np.empty(0, dtype=np.int64)
        forbidden = [empty]
        entries = [(empty, empty, empty)]
        for shape, parts in by_shape.items():
            scopes = np.concatenate([part[0] for part in parts])
            width = int(np.prod(shape))
            if len(shape) == 1:
                factor_indices = scopes[:, 0]
                starts = self.first_value[scopes[:, 0]]
            else:
                first, inverse = find_distinct_rows(scopes)
                factor_indices = factor_count + inverse
                starts = cell_count + inverse * width
                members.append(scopes[first].ravel())
                arities.append(np.full(len(first), len(shape)))
                widths.append(np.full(len(first), width))
                cell_count = cell_count + len(first) * width
                factor_count = factor_count + len(first)
            part_offsets = np.cumsum([len(part[0]) for part in parts])
            for (part_scopes, codes, factors, rows), start, part_factor_indices in zip(
                parts, np.split(starts, part_offsets), np.split(factor_indices, part_offsets)
            ):
                forbidden.append((start[:, None] + np.flatnonzero(codes == FORBIDDEN)).ravel())
                weighted = np.flatnonzero(codes > 0)
                cell_indices = start[:, None] + weighted
                weight_indices = factors.shifts[rows, None] + codes[weighted]
                entries.append(
                    (cell_indices.ravel(), weight_indices.ravel(), np.repeat(factors.counts[rows], len(weighted)))
                )
                if factors.defines:
                    definition[part_scopes[:, -1]] = part_factor_indices
        cell_indices, weight_indices, counts = map(np.concatenate, zip(*entries))
        weight_counts = sparse.csr_array(
            (counts.astype(float), (cell_indices, weight_indices)), shape=(cell_count, len(self.constant))
        )
        first_member, first_cell = (
            np.concatenate([[0], np.cumsum(np.concatenate(lengths))]) for lengths in (arities, widths)
        )
        flattened = FlatFactorGraph(sizes, first_member, np.concatenate(members), first_cell, definition)
        return flattened, weight_counts, np.concatenate(forbidden)
