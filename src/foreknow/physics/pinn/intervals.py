"""Intervals for inferred constants, from the curvature of the cost with the network's weights integrated out."""

from typing import NamedTuple, TypedDict

import numpy as np
from scipy import linalg, spatial, special

from foreknow.errors import format_option, format_truncated
from foreknow.numerics.second_order import fits_in_memory
from foreknow.physics.pinn.inverse import InverseSolver

_UPPER_QUANTILE = 0.975
_MAX_VARIANCE_INFLATION = 1e8
_HIGH_VARIANCE_INFLATION = 100
_MIN_DEGREES_OF_FREEDOM = 0.5
_LARGE_MISFIT = 0.02
_LARGE_CORRELATION = 0.4
_MAX_CORRELATION = 0.98
_MIN_CORRELATION_Z_SCORE = 4
_CHUNK_SIZE = 4000


class InferredConstant(TypedDict):
    """One entry of `report["constants"]`."""

    value: float
    interval: list[float] | None
    identified: bool | None


class SensorMisfit(TypedDict):
    """One entry of `report["sensors"]`."""

    points: int
    misfit: float


class InverseReport(TypedDict):
    """The entries that an inverse problem adds to the report."""

    constants: dict[str, InferredConstant]
    sensors: dict[str, SensorMisfit]
    warnings: list[str]


class _ConstantCovariance(NamedTuple):
    root: np.ndarray
    """A square root of the normalized constants' covariance, of shape `(constants, parameters)`."""
    degrees_of_freedom: float


def _compute_misfit_correlation(inverse: InverseSolver, misfits: list[np.ndarray]) -> float:
    """Return the correlation of neighboring misfits if it is significant, which indicates a wrong equation."""
    products: list[float] = []
    squares: list[float] = []
    domain = inverse.fit.domain
    for sensor, misfit, scale in zip(inverse.sensors, misfits, inverse.sensor_scales * inverse.relative_noise):
        if len(misfit) > 2:
            positions = np.column_stack([domain.normalize(axis, values) for axis, values in sensor.points.items()])
            nearest = spatial.KDTree(positions).query(positions, 2)[1]
            neighbors = np.where(nearest[:, 0] == np.arange(len(positions)), nearest[:, 1], nearest[:, 0])
            products.extend(misfit * misfit[neighbors] / scale**2)
            squares.extend(misfit**2 / scale**2)
    correlation = sum(products) / (sum(squares) or 1)
    is_significant = correlation * len(products) ** 0.5 > _MIN_CORRELATION_Z_SCORE
    return min(correlation, _MAX_CORRELATION) if is_significant else 0.0


def _compute_covariance(inverse: InverseSolver, correlation: float) -> _ConstantCovariance | None:
    """Return the Laplace approximation, inflated for correlated misfits, or None if the Jacobian is too large."""
    fit = inverse.fit
    least_squares = inverse.build_least_squares()
    if not fits_in_memory(least_squares):
        return None
    jacobian = least_squares.compute_jacobian(fit.vector)
    min_ridge = 1e-14 * max(np.linalg.norm(jacobian, axis=0).max(), 1e-100)
    triangle = np.diag(np.maximum(least_squares.ridge, min_ridge))
    for start in range(0, len(jacobian), _CHUNK_SIZE):
        triangle = np.asarray(np.linalg.qr(np.vstack([triangle, jacobian[start : start + _CHUNK_SIZE]]), mode="r"))
    root = linalg.solve_triangular(triangle, np.eye(len(triangle)))
    measurement_rows = jacobian[: inverse.measurement_count]
    effective_parameter_count = sum(
        np.square(measurement_rows[start : start + _CHUNK_SIZE] @ root).sum()
        for start in range(0, len(measurement_rows), _CHUNK_SIZE)
    )
    degrees_of_freedom = inverse.measurement_count - effective_parameter_count
    residuals = least_squares.compute_residuals(fit.vector)
    variance = residuals @ residuals / max(degrees_of_freedom, 1e-9) * (1 + correlation) / (1 - correlation)
    return _ConstantCovariance(root[: fit.constant_count] * np.sqrt(variance), degrees_of_freedom)


def _add_intervals(report: InverseReport, inverse: InverseSolver, covariance: _ConstantCovariance) -> None:
    """Set each constant's "interval" and "identified", and warn of those that the data does not determine."""
    fit = inverse.fit
    root, degrees_of_freedom = covariance
    standard_errors = np.linalg.norm(root, axis=1)
    half_widths = special.stdtrit(max(degrees_of_freedom, _MIN_DEGREES_OF_FREEDOM), _UPPER_QUANTILE) * standard_errors
    correlation_root = root / (standard_errors[:, None] + 1e-300)
    _, singular_values, right_vectors = np.linalg.svd(correlation_root.T, full_matrices=False)
    variance_inflations = np.square(right_vectors / np.maximum(singular_values, 1e-15)[:, None]).sum(0)
    collinear = []
    undetermined = []
    for index, (name, scale) in enumerate(fit.context.constant_scales.items()):
        unknown = fit.compiled.problem.unknowns[name]
        estimate = report["constants"][name]
        value = estimate["value"]
        half_width = float(half_widths[index] * scale)
        max_inflation = _HIGH_VARIANCE_INFLATION if half_width > abs(value) else _MAX_VARIANCE_INFLATION
        if variance_inflations[index] > max_inflation:
            collinear.append(name)
        else:
            estimate["interval"] = [max(value - half_width, unknown.min), min(value + half_width, unknown.max)]
            if half_width > max(abs(value), scale) or degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
                undetermined.append(name)
        estimate["identified"] = name not in (*collinear, *undetermined)
        if not fit.low[index] < fit.vector[index] < fit.high[index]:
            report["warnings"].append(f"{name} stopped at its bound, {value:g}.")
    if collinear:
        report["warnings"].append(
            f"The constants {format_truncated(collinear)} cannot be told apart: they are not identifiable, as a change "
            "in one compensates for a change in another. Give one a value, or measure another quantity."
        )
    if undetermined:
        report["warnings"].append(
            f"The measurements do not determine {format_truncated(undetermined)}: not identifiable from this data."
        )


def build_inverse_report(inverse: InverseSolver) -> InverseReport:
    """Return the constants with their 95% intervals, each sensor's misfit, and the warnings."""
    fit = inverse.fit
    misfits = inverse.compute_misfits()
    report: InverseReport = {
        "constants": {
            name: {"value": float(value), "interval": None, "identified": None}
            for name, value in fit.context.get_constants(fit.vector).items()
        },
        "sensors": {
            sensor.name: {"points": len(misfit), "misfit": float(np.sqrt(np.mean(misfit**2)))}
            for sensor, misfit in zip(inverse.sensors, misfits)
        },
        "warnings": [],
    }
    correlation = _compute_misfit_correlation(inverse, misfits)
    if correlation > _LARGE_CORRELATION and inverse.noise > _LARGE_MISFIT:
        report["warnings"].append(
            f"The solution misses the measurements by {inverse.noise:.0%} of their range, and not at random. The "
            "equations, a condition or a guess may be wrong."
        )
    if report["constants"]:
        if covariance := _compute_covariance(inverse, correlation):
            _add_intervals(report, inverse, covariance)
        else:
            report["warnings"].append(
                f"The network is too large for intervals. Reduce {format_option('width')} or {format_option('depth')}."
            )
    return report
