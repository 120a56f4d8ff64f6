"""Signal processing on a noisy grid: gaps, noise level, feature size and smoothing."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import interpolate, ndimage, signal

from foreknow.io.grids import Grid

_MAX_VALUES = 400_000
_MAX_INTERPOLATED_DEPTH = 2


def close_gaps(grid: Grid) -> tuple[Grid, np.ndarray | None]:
    """Drop empty slices and interpolate other missing values. Also return a mask of the values far from any
    observation.
    """
    axes = list(grid.axes)
    values = grid.values
    if not np.isnan(values).any():
        return grid, None
    for axis_index in range(len(axes)):
        has_values = ~np.moveaxis(np.isnan(values).any(0), axis_index, 0).reshape(len(axes[axis_index]), -1).all(1)
        axes[axis_index] = axes[axis_index][has_values]
        values = values.compress(has_values, axis=1 + axis_index)
    missing = np.isnan(values).any(0)
    if not missing.any():
        return Grid(axes, values), None
    for axis_index in np.argsort([-len(axis) for axis in axes]):
        lines = np.moveaxis(values, 1 + axis_index, -1)
        for index in map(tuple, np.argwhere(np.isnan(lines).any(-1))):
            if (is_observed := ~np.isnan(line := lines[index])).sum() > 2:
                interpolant = interpolate.Akima1DInterpolator(
                    axes[axis_index][is_observed], line[is_observed], method="makima"
                )
                line[~is_observed] = interpolant(
                    axes[axis_index][~is_observed].clip(*axes[axis_index][is_observed][[0, -1]])
                )
    is_far_from_data = ndimage.distance_transform_cdt(missing) > _MAX_INTERPOLATED_DEPTH
    return Grid(axes, np.nan_to_num(values)), ndimage.binary_dilation(
        is_far_from_data, iterations=_MAX_INTERPOLATED_DEPTH
    ) & missing


def _sample_lines(values: np.ndarray, axis: int) -> np.ndarray:
    """Return a subsample of the 1-D lines along `axis`, of shape `(lines, length)`."""
    moved = np.moveaxis(values, axis, -1)
    step = max(int((values.size / _MAX_VALUES) ** (1 / max(values.ndim - 1, 1))), 1)
    return moved[(slice(None, None, step),) * (values.ndim - 1)].reshape(-1, moved.shape[-1])


def estimate_noise_level(values: np.ndarray, axes: list[np.ndarray]) -> float:
    """Estimate the noise's standard deviation from sixth divided differences, as the minimum over the axes."""
    levels = []
    for axis_index, coordinates in enumerate(axes):
        width = min(7, len(coordinates))
        coordinates = coordinates[:_MAX_VALUES]
        windows = sliding_window_view(coordinates / np.median(np.diff(coordinates)), width)
        weights = 1 / np.prod([windows - windows[:, [k]] + np.eye(width)[k] for k in range(width)], axis=0)
        weights /= np.linalg.norm(weights, axis=1, keepdims=True)
        differences = np.einsum(
            "lnk,nk->ln",
            sliding_window_view(_sample_lines(values, axis_index)[:, : len(coordinates)], width, axis=1),
            weights,
        )
        levels.append(min(np.sqrt(np.mean(differences**2)), 3 * np.median(abs(differences))))
    return float(min(levels))


def estimate_feature_size(values: np.ndarray, axes: list[np.ndarray], axis: int, noise: float) -> float:
    """Return half of the shortest wavelength, in samples, at which the spectrum exceeds the noise."""
    lines = _sample_lines(values, axis)
    _, power = signal.welch(lines, nperseg=min(lines.shape[1], max(2048, lines.shape[1] // 8)), detrend="constant")
    power = power.mean(0)
    excess = np.cumsum(power - max(2 * 2.0 * noise**2, 1e-5 * power.max()))
    return (len(power) - 1) / max(int(excess.argmax()) + 1, 2)


def smooth_values(values: np.ndarray, feature_sizes: list[float], noise: float) -> np.ndarray:
    """Apply a quartic Savitzky-Golay filter whose window is about the shortest wavelength."""
    for axis, size in enumerate(feature_sizes):
        if (
            noise > 1e-3 * values.std()
            and (width := min(2 * int(1.2 * size) + 1, (values.shape[axis] - 1) | 1, 201)) > 5
        ):
            values = signal.savgol_filter(values, width, 4, axis=axis)
    return values


def differentiate_spline(values: np.ndarray, coordinates: np.ndarray, axis: int) -> np.ndarray:
    return interpolate.make_interp_spline(coordinates, values, min(5, len(coordinates) - 1), axis=axis)(coordinates, 1)
