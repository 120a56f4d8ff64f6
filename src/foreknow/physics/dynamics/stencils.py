"""Differentiation and interpolation on evenly spaced nodes, as matrices."""

import math

import numpy as np


def build_stencil(nodes: np.ndarray, positions: np.ndarray, order: int, periodic: bool) -> np.ndarray:
    """Return the `(positions, nodes)` matrix of the `order`-th derivative, by Fourier series or local polynomials."""
    count = len(nodes)
    step = nodes[1] - nodes[0]
    offsets = (np.asarray(positions) - nodes[0]) / step
    if periodic:
        wavenumbers = 2j * np.pi * np.fft.fftfreq(count)
        return np.fft.fft(np.exp(np.outer(offsets, wavenumbers)) * (wavenumbers / step) ** order / count).real
    width = min(5 + 2 * (order > 2), count)
    matrix = np.zeros((len(offsets), count))
    for row, offset in zip(matrix, offsets):
        first = int(np.clip(round(offset) - width // 2, 0, count - width))
        powers = np.vander(np.arange(first, first + width) - offset, increasing=True)
        row[first : first + width] = np.linalg.inv(powers)[order] * math.factorial(order) / step**order
    return matrix
