"""The weak form on one grid: integrals against products of test functions, which take the derivatives by parts.

To first order the integrals are linear in the noise, so their covariance is known. Weighting by it makes the fit nearly
efficient, and nearly independent of the width of the test functions.
"""

from collections.abc import Mapping, Sequence
from functools import cache, reduce
from itertools import combinations_with_replacement

import numpy as np
from numpy.polynomial import Polynomial, legendre
from scipy import sparse

Orders = tuple[int, ...]
"""The derivative order along each axis."""
_DEFAULT_POWER = 8
_MAX_COARSE_SAMPLES = 200_000


@cache
def _compute_shape_derivatives(power: int, order: int, degree: int) -> tuple[list[Polynomial], np.ndarray]:
    """Return (−1)^k times each derivative of (1 − x²)^power, and its exact Legendre moments."""
    shapes = [(-1) ** k * (Polynomial([1, 0, -1]) ** power).deriv(k) for k in range(order + 1)]
    nodes, weights = legendre.leggauss(power + degree + 1)
    return shapes, np.array([shape(nodes) * weights for shape in shapes]) @ legendre.legvander(nodes, degree)


class TestFunctions:
    """The test functions along one axis. `matrices[k]`, of shape `(functions, samples)`, integrates the k-th
    derivative.
    """

    def __init__(self, coordinates: np.ndarray, spacing: float, max_count: int, order: int) -> None:
        step = float(np.median(np.diff(coordinates)))
        step = min(np.ptp(coordinates) / (len(coordinates) - 1), 1.5 * step)
        reach = max(
            min(max(2.2 * spacing, 2 * order + 2), (len(coordinates) - 1) / 4),
            min(order + 2, (len(coordinates) - 1) / 2),
        )
        power = int(np.clip(reach, order + 1, max(_DEFAULT_POWER, order + 4)))
        half_width = reach * step
        count = int(
            np.clip(np.ptp(coordinates) - 2 * half_width, 0, None) / (step * max(min(spacing, reach / 2.2), 1)) + 1.01
        )
        rows = []
        self.centers = []
        for center in np.linspace(coordinates[0] + half_width, coordinates[-1] - half_width, min(count, max_count)):
            low, high = np.searchsorted(coordinates, [center - 1.0001 * half_width, center + 1.0001 * half_width])
            if (
                weights := self._compute_weights((coordinates[low:high] - center) / half_width, power, order)
            ) is not None:
                rows.append((np.arange(low, high), weights / half_width ** np.arange(order + 1)[:, None]))
                self.centers.append(center)
        starts = np.cumsum([0, *(len(columns) for columns, _ in rows)])
        columns = np.concatenate([np.zeros(0, int), *(columns for columns, _ in rows)])
        entries = np.hstack([np.zeros((order + 1, 0)), *(weights for _, weights in rows)])
        self.matrices = [sparse.csr_array((item, columns, starts), (len(rows), len(coordinates))) for item in entries]
        self.half_width = half_width
        self.pairs = np.nonzero(abs(np.subtract.outer(self.centers, self.centers)) < 2.001 * half_width)
        self._products: dict[tuple[int, int, int], sparse.csr_array] = {}

    @staticmethod
    def _compute_weights(positions: np.ndarray, power: int, order: int) -> np.ndarray | None:
        """Return trapezoid weights corrected to be exact for polynomials on uneven samples, or None across a gap."""
        if len(positions) < order + 3 or np.diff(positions, prepend=-1, append=1).max() > 0.7:
            return None
        degree = min(len(positions) - 1, max(6, len(positions) // 3), 16)
        shapes, moments = _compute_shape_derivatives(power, order, degree)
        widths = np.gradient(positions)
        basis = legendre.legvander(positions, degree)
        trapezoid = np.array([shape(positions) for shape in shapes]) * widths
        correction = np.linalg.lstsq(basis.T, (moments - trapezoid @ basis).T)[0].T
        return trapezoid + correction if np.linalg.norm(correction[0]) < np.linalg.norm(trapezoid[0]) else None

    def compute_products(self, first: int, second: int, stride: int) -> sparse.csr_array:
        """Return the product of each pair of overlapping test functions, of shape `(pairs, samples / stride)`."""
        if (first, second, stride) not in self._products:
            result = self.matrices[first][self.pairs[0]].multiply(self.matrices[second][self.pairs[1]]).tocoo()
            shape = (result.shape[0], -(-result.shape[1] // stride))
            self._products[first, second, stride] = sparse.csr_array(
                (result.data, (result.row, result.col // stride)), shape
            )
        return self._products[first, second, stride]


def _apply(matrix: sparse.csr_array, values: np.ndarray) -> np.ndarray:
    """Multiply along the first axis, and move that axis to the end."""
    flat = values.reshape(len(values), -1)
    dense = flat.shape[1] > 16 and 20 * matrix.nnz > matrix.shape[0] * matrix.shape[1]
    return np.moveaxis(((matrix.toarray() if dense else matrix) @ flat).reshape(-1, *values.shape[1:]), 0, -1)


class WeakForm:
    def __init__(self, axes: Sequence[np.ndarray], sizes: Sequence[float], orders: Orders, max_count: int) -> None:
        """Space the test functions by the feature `sizes`. To stay within `max_count`, widen them up to 2 times, then
        drop some.
        """
        lengths = np.array([len(coordinates) for coordinates in axes])
        spacings = np.clip(
            sizes, np.minimum(2.5, lengths / 40), np.maximum(lengths / (30 if len(axes) == 1 else 25), 1)
        )
        excess = max(np.prod(lengths / spacings - 3.4) / max_count, 1) ** (1 / len(axes))
        counts = np.maximum((lengths / spacings - 3.4) / excess, 4).round().astype(int) if excess > 1 else lengths
        self.test_functions = [TestFunctions(*item) for item in zip(axes, spacings * min(excess, 2), counts, orders)]
        self.shape = tuple(len(functions.centers) for functions in self.test_functions)
        self.stride = max(int((np.prod(lengths) / _MAX_COARSE_SAMPLES) ** (1 / len(axes))), 1)
        self.active_rows = np.arange(np.prod(self.shape))
        """The flat indices of the test function products that are used."""

    def integrate(self, values: np.ndarray, all_orders: Sequence[Orders]) -> list[np.ndarray]:
        @cache
        def integrate_leading_axes(orders: Orders) -> np.ndarray:
            return (
                _apply(self.test_functions[len(orders) - 1].matrices[orders[-1]], integrate_leading_axes(orders[:-1]))
                if orders
                else values
            )

        result = [integrate_leading_axes(orders).ravel()[self.active_rows] for orders in all_orders]
        integrate_leading_axes.cache_clear()
        return result

    def apply_adjoint(self, weights: np.ndarray, orders: Orders) -> np.ndarray:
        """The adjoint of `integrate`."""
        full_weights = np.zeros(np.prod(self.shape))
        full_weights[self.active_rows] = weights
        matrices = [functions.matrices[order].T for functions, order in zip(self.test_functions, orders)]
        return reduce(lambda values, matrix: _apply(matrix, values), matrices, full_weights.reshape(self.shape))

    def compute_covariance(self, gains: Mapping[Orders, np.ndarray]) -> np.ndarray:
        """Return the covariance of Σ integrate(gain · ε, orders) for white ε. `gains` are sampled at `stride`."""
        index = [
            np.ravel_multi_index(
                np.ix_(*(functions.pairs[pair_index] for functions in self.test_functions)), self.shape
            )
            for pair_index in (0, 1)
        ]
        total = np.zeros(index[0].shape)
        for first, second in combinations_with_replacement(gains, 2):
            matrices = [
                functions.compute_products(a, b, self.stride)
                for functions, a, b in zip(self.test_functions, first, second)
            ]
            part = reduce(lambda values, matrix: _apply(matrix, values), matrices, gains[first] * gains[second])
            total += part / (1 + (first == second))
        out = np.zeros((np.prod(self.shape),) * 2)
        out[index[0], index[1]] = total
        return (out + out.T)[np.ix_(self.active_rows, self.active_rows)]
