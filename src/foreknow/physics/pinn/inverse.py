"""Problems with measurements. The network first fits the data, and the weight of the equations then rises in stages.

The cost is mean(misfit²) + weight² · mean(residual²). At the last weight the residual is far below the noise, so the
fit is that of least squares on the exact solution.
"""

import logging
import time
from collections.abc import Callable

import numpy as np
from scipy import optimize

from foreknow.physics.geometry.domain import select_points
from foreknow.physics.language.symbols import collect_names
from foreknow.physics.pinn.collocation import CollocationBlock, LeastSquaresProblem
from foreknow.physics.pinn.fit import STEPS_PER_ROUND, SubdomainFit
from foreknow.physics.pinn.measurements import Sensor

_EQUATION_WEIGHTS = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_WEIGHT_PRIOR_STD = 5.0
_CURVATURE_PRIOR_STD = 5.0
_CURVATURE_POINT_COUNT = 64
_INITIAL_NOISE = 0.03
_NOISE_PRIOR_COUNT = 3
"""The number of pseudo-observations that shrink a sensor's noise towards the pooled value."""
_MAX_EARLY_POINTS = 3000
_MAX_FINAL_POINTS = 30_000
_MAX_INITIALIZATION_POINTS = 500
_RESTART_COUNT = 5
_MAX_RESIDUAL = 1e6
_EXACT_FIT_ERROR = 1e-8
log = logging.getLogger("foreknow.training")


class InverseSolver:
    """Fits the fields and the unknowns of one subdomain to measurements.

    Attributes:
        sensors: The subsample of the measurements that the current stage uses.
        noise: The pooled root mean square misfit, relative to `sensor_scales`.
        relative_noise: Each sensor's relative misfit divided by `noise`.
    """

    def __init__(self, fit: SubdomainFit, sensors: list[Sensor]) -> None:
        self.fit = fit
        self.equation_weight = 0.0
        self.sensor_scales = np.array(
            [fit.scales.estimate_variation(sensor.expression, sensor.site) for sensor in sensors]
        )
        self.noise = _INITIAL_NOISE
        self.relative_noise = np.ones(len(sensors))
        self._all_sensors = sensors
        self._weight_factor = max(fit.scales.frequency_scale.values()) ** 0.5
        self._subsample_sensors(_MAX_EARLY_POINTS)

    def _subsample_sensors(self, max_points: int) -> None:
        """Subsample the sensors to about `max_points` in total, starting with the largest."""
        counts = np.array([len(sensor.values) for sensor in self._all_sensors])
        limits = range(max_points, 0, -10)
        limit = next((limit for limit in limits if np.minimum(counts, limit).sum() <= max_points), limits[-1])
        self.sensors = []
        for sensor, count in zip(self._all_sensors, counts):
            indices = np.sort(self.fit.rng.permutation(count)[:limit])
            points = select_points(sensor.points, indices)
            self.sensors.append(sensor._replace(points=points, values=sensor.values[indices]))
        self._sensor_counts = np.minimum(counts, limit)
        self.measurement_count = int(self._sensor_counts.sum())

    def compute_misfits(self) -> list[np.ndarray]:
        """Return the prediction minus the measurement, for each sensor."""
        return [self.fit.evaluate([sensor.expression], sensor.points)[0] - sensor.values for sensor in self.sensors]

    def _estimate_noise(self) -> None:
        """Estimate each sensor's noise, shrunk to the pooled value so that an exact fit has a finite weight."""
        squared_sums = np.array([misfit @ misfit for misfit in self.compute_misfits()]) / self.sensor_scales**2
        if 0 < squared_sums.sum() < np.inf:
            self.noise = float(np.sqrt(squared_sums.sum() / self.measurement_count))
            variances = (squared_sums + _NOISE_PRIOR_COUNT * self.noise**2) / (self._sensor_counts + _NOISE_PRIOR_COUNT)
            self.relative_noise = np.sqrt(variances) / self.noise

    def build_least_squares(self) -> LeastSquaresProblem:
        """Return the cost, with the measurements' rows first and weak priors on weights and coefficient curvature."""
        fit = self.fit
        compile_expressions = fit.compiled.compile_expressions
        sensor_weights = 1 / (self.sensor_scales * self.relative_noise * np.sqrt(self.measurement_count))
        blocks = []
        for sensor, weight in zip(self.sensors, sensor_weights):
            expressions = compile_expressions(sensor.expression)
            points = fit.compiled.add_inputs(sensor.points)
            blocks.append(CollocationBlock(expressions, fit.context, points, weight, sensor.values))
        if self.equation_weight:
            blocks += fit.resample(self.equation_weight)
        row_noise = self.noise / np.sqrt(self.measurement_count)
        points = fit.domain.sample(_CURVATURE_POINT_COUNT, fit.rng)
        for second_derivative, magnitude in fit.list_curvatures():
            weight = row_noise / (_CURVATURE_POINT_COUNT**0.5 * _CURVATURE_PRIOR_STD * magnitude)
            blocks.append(CollocationBlock(compile_expressions(second_derivative), fit.context, points, weight))
        return fit.build_least_squares(blocks, row_noise / _WEIGHT_PRIOR_STD)

    def train_stage(self, equation_weight: float, deadline: float, max_rounds: float, tolerance: float) -> None:
        """Train at one weight until the misfit is stationary and dominates the cost, or until a plateau.

        `tolerance` is a change of the sum of squares, in units of the noise variance.
        """
        fit = self.fit
        self.equation_weight = equation_weight
        relative_tolerance = tolerance / self.measurement_count
        best_costs = [np.inf]
        while time.monotonic() < deadline and len(best_costs) <= max_rounds:
            previous_noise = self.noise
            fit.vector = fit.optimizer.minimize(self.build_least_squares(), fit.vector, STEPS_PER_ROUND, deadline)
            self._estimate_noise()
            equation_cost_ratio = (equation_weight * fit.error / self.noise) ** 2 if equation_weight else 0.0
            best_costs.append(min(best_costs[-1], self.noise**2 * (1 + equation_cost_ratio)))
            is_converged = max(abs(self.noise / previous_noise - 1), equation_cost_ratio) < relative_tolerance
            lookback = max(4, len(best_costs) // 2)
            is_plateau = len(best_costs) > lookback + 1 and (
                best_costs[-1] > best_costs[-lookback - 1] * (1 - relative_tolerance)
            )
            if is_converged or is_plateau or max(self.noise, fit.error) < _EXACT_FIT_ERROR:
                break
        constants = fit.vector[: fit.constant_count]
        log.debug("Weight %g: misfit %.4g, error %.1e, %s.", equation_weight, self.noise, fit.error, constants)

    def _initialize_constants(self) -> None:
        """If every field is measured, fit the constants to the network's derivatives, from several initial values."""
        fit = self.fit
        count = fit.constant_count
        problem = fit.compiled.problem
        measured_fields = collect_names(*(sensor.expression for sensor in self.sensors if not sensor.site))
        if not count or problem.coefficients or not measured_fields >= set(problem.fields):
            return
        indices = fit.rng.permutation(self._sensor_counts[0])[:_MAX_INITIALIZATION_POINTS]
        block = fit.build_block(fit.residual_terms[0], select_points(self.sensors[0].points, indices))
        current = fit.vector[:count].copy()
        bounds = (fit.low[:count], fit.high[:count])
        has_guess = np.array([problem.unknowns[name].guess is not None for name in problem.constants])

        def compute_residuals(constants: np.ndarray) -> np.ndarray:
            residuals = block(np.concatenate([constants, fit.vector[count:]])).ravel()
            return np.nan_to_num(residuals, nan=_MAX_RESIDUAL).clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)

        restarts = np.where(has_guess, current, current * 10 ** fit.rng.uniform(-1, 1, (_RESTART_COUNT, count)))
        results = [
            optimize.least_squares(compute_residuals, np.clip(initial_values, *bounds), bounds=bounds, max_nfev=15)
            for initial_values in np.unique([current, *restarts], axis=0)
        ]
        min_cost = min(result.cost for result in results)
        optima = [result.x for result in results if result.cost <= 1.01 * min_cost]
        nearest = min(optima, key=lambda constants: abs(constants - current).sum())
        fit.vector[:count] = np.where(abs(nearest) > 1e-3 * abs(current), nearest, current)

    def run(self, deadline: float, report_progress: Callable[[int, str], None]) -> None:
        """Run every stage, dividing the time until `deadline` among them."""
        now = time.monotonic()
        self.train_stage(0.0, now + (deadline - now) / 10, max_rounds=4, tolerance=10)
        self._initialize_constants()
        for index, weight in enumerate(_EQUATION_WEIGHTS[:-1]):
            now = time.monotonic()
            stage_deadline = now + (deadline - now) / (len(_EQUATION_WEIGHTS) + 1 - index)
            self.train_stage(weight * self._weight_factor, stage_deadline, max_rounds=40, tolerance=10)
            report_progress(0, f"misfit {self.noise:.1e}, residual {self.fit.error:.1e}")
        self.train_final_stage(deadline)

    def train_final_stage(self, deadline: float) -> None:
        """Train at the largest equation weight, on up to `_MAX_FINAL_POINTS` measurements."""
        self._subsample_sensors(_MAX_FINAL_POINTS)
        self.train_stage(_EQUATION_WEIGHTS[-1] * self._weight_factor, deadline, max_rounds=np.inf, tolerance=0.3)
