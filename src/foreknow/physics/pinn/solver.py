"""The entry point of the solver, which chooses between an inverse, a time-marching and a steady solve."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from foreknow.errors import format_option
from foreknow.physics.language.conditions import check_condition_conflicts
from foreknow.physics.language.problem import Problem
from foreknow.physics.pinn.compiled_problem import CompiledProblem, SolverOptions
from foreknow.physics.pinn.fit import PLATEAU_RATIO, SubdomainFit
from foreknow.physics.pinn.intervals import build_inverse_report
from foreknow.physics.pinn.inverse import InverseSolver
from foreknow.physics.pinn.marching import TimeMarchingSolver, find_marching_axis
from foreknow.physics.pinn.measurements import Measurements, Sensor
from foreknow.physics.pinn.residual_report import UNDEFINED_RESIDUAL, ResidualReport
from foreknow.physics.pinn.validation import check_defined, check_well_posed
from foreknow.physics.scales import Scales, estimate_scales
from foreknow.runtime.progress import show_progress_bar
from foreknow.runtime.threads import use_single_blas_thread
from foreknow.serialization.state import Report

DEFAULT_SECONDS = 52.0
MAX_SECONDS = 540.0
TOLERANCE = 1e-3
"""The largest relative residual of a converged run."""
LOOSE_TOLERANCE = 2e-2
"""Replaces `TOLERANCE` for noisy measurements, and for conditions that are discontinuous at a corner."""
_MAX_RESERVED_SECONDS = 1.5
_MIN_EXTENSION_SECONDS = 10
_RESTART_FREQUENCY_SCALES = (5, 25, 125)
log = logging.getLogger("foreknow")


@dataclass(frozen=True)
class SolverResult:
    """The trained subdomains in order, and what training found."""

    fits: list[SubdomainFit]
    marching_axis: str | None
    residual_report: ResidualReport
    report: Report
    divergence_location: str | None
    """A phrase such as "near t = 1" if the solution blows up or is undefined."""


class _SolverRun:
    """The deadlines and the state of one run. Each `solve_*` method leaves its result in `fits`."""

    def __init__(
        self,
        compiled: CompiledProblem,
        scales: Scales,
        start_time: float,
        tolerance: float,
        report_progress: Callable[[int, str], None],
    ) -> None:
        self._compiled = compiled
        self._scales = scales
        self._start_time = start_time
        self._tolerance = tolerance
        self._report_progress = report_progress
        seconds = compiled.options.seconds
        reserved_seconds = min(0.1 * (seconds or DEFAULT_SECONDS), _MAX_RESERVED_SECONDS)
        self._default_deadline = start_time + (seconds or DEFAULT_SECONDS) - reserved_seconds
        self._max_deadline = start_time + (seconds or MAX_SECONDS) - reserved_seconds
        self._rng = np.random.default_rng(compiled.options.seed)
        self.fits = [SubdomainFit(compiled, scales, self._rng)]
        self.report: Report = {"constants": {}, "warnings": []}
        self.divergence_location: str | None = None

    def _extend_training(self, train_until: Callable[[float], None], tolerance_fraction: float) -> ResidualReport:
        """Train past the default deadline, in doubling intervals, while the residual is too large and falling."""
        residual_report = ResidualReport(self.fits)
        previous_residual = np.inf
        while tolerance_fraction * self._tolerance < residual_report.max_residual < PLATEAU_RATIO * previous_residual:
            if (now := time.monotonic()) >= self._max_deadline - 1:
                break
            train_until(min(now + max(now - self._start_time, _MIN_EXTENSION_SECONDS), self._max_deadline))
            previous_residual = residual_report.max_residual
            residual_report = ResidualReport(self.fits)
        return residual_report

    def solve_inverse(self, sensors: list[Sensor]) -> ResidualReport:
        solver = InverseSolver(self.fits[0], sensors)
        solver.run(self._default_deadline, self._report_progress)
        residual_report = self._extend_training(solver.train_final_stage, 0.5)
        self.report = dict(build_inverse_report(solver))
        return residual_report

    def solve_by_marching(self, axis: str, observed: dict[str, np.ndarray]) -> ResidualReport:
        solver = TimeMarchingSolver(self._compiled, axis, observed, self._rng)
        solver.find_windows(self._max_deadline, self._report_progress)
        self.fits = solver.fits
        if solver.divergence_time is not None:
            self.divergence_location = f"near {axis} = {solver.divergence_time:.6g}"
            return ResidualReport(self.fits)
        # Refinement gets at least twice the time that finding the windows took.
        now = time.monotonic()
        deadline = min(max(self._default_deadline, now + 2 * (now - self._start_time)), self._max_deadline)
        solver.refine_windows(deadline, self._report_progress)
        return self._extend_training(lambda deadline: solver.refine_windows(deadline, self._report_progress), 0.2)

    def solve_steady(self) -> ResidualReport:
        """After a plateau above the tolerance, restart with a steeper first layer, which resolves boundary layers."""
        target_error = self._compiled.options.target_error
        self.fits[0].train(target_error, self._default_deadline)
        best_report = ResidualReport(self.fits)
        for min_scale in _RESTART_FREQUENCY_SCALES:
            if best_report.max_residual <= self._tolerance or time.monotonic() > self._default_deadline:
                break
            frequency_scale = {axis: max(value, min_scale) for axis, value in self._scales.frequency_scale.items()}
            scales = replace(self._scales, frequency_scale=frequency_scale)
            fit = SubdomainFit(replace(self._compiled, frequency_scale=min_scale), scales, self._rng)
            fit.train(target_error, self._default_deadline)
            best_report = min(best_report, ResidualReport([fit]), key=lambda report: report.max_residual)
        self.fits = list(best_report.fits)
        return self._extend_training(lambda deadline: self.fits[0].train(target_error, deadline), 0.5)


# The matrices are small, and the thread pools of NumPy and SciPy would only wait for each other.
@use_single_blas_thread()
@np.errstate(all="ignore")
def solve_problem(
    problem: Problem, measurements: Measurements | None, options: SolverOptions, start_time: float
) -> SolverResult:
    """Train networks that satisfy `problem`, and infer its unknowns from `measurements`.

    Args:
        problem: The equations, conditions and domain.
        measurements: The sensors and the measured inputs, if there are any.
        options: The time limit, the seed and the network's size.
        start_time: The value of `time.monotonic` from which the time limit counts.

    Raises:
        EquationError: If the problem is ill posed, or undefined on its domain.
    """
    sensors = measurements.sensors if measurements else []
    corners = check_condition_conflicts(problem)
    check_well_posed(problem, bool(sensors))
    for corner in corners:
        log.info("%s and %s disagree where they meet, so the solution is rounded off there.", *corner.texts)
    observed = measurements.collect_observed_values() if measurements else {}
    min_frequency_scales = measurements.estimate_frequency_scales() if measurements else {}
    scales = estimate_scales(problem, problem.domain, observed, min_frequency_scales)
    marching_axis = None if sensors else find_marching_axis(problem)
    frequency_scale = max((value for axis, value in scales.frequency_scale.items() if axis != marching_axis), default=1)
    inputs = measurements.inputs if measurements else {}
    compiled = CompiledProblem(problem, problem.conditions, options, frequency_scale, corners, inputs)
    tolerance = LOOSE_TOLERANCE if sensors or corners else TOLERANCE
    with show_progress_bar("Solving", None) as report_progress:
        run = _SolverRun(compiled, scales, start_time, tolerance, report_progress)
        check_defined(run.fits[0], bool(sensors))
        if sensors:
            residual_report = run.solve_inverse(sensors)
        elif marching_axis:
            residual_report = run.solve_by_marching(marching_axis, observed)
        else:
            residual_report = run.solve_steady()

    divergence_location = run.divergence_location
    if not divergence_location and residual_report.max_residual >= UNDEFINED_RESIDUAL:
        divergence_location = "in part of the domain"
    is_converged = residual_report.max_residual <= tolerance and not divergence_location
    report = {"converged": is_converged, **residual_report.to_report(), **run.report}
    if not is_converged:
        report["warnings"].append(
            f"The run did not converge: on validation points the relative residual is {report['residual']:.1e} for the "
            f"equations and {residual_report.condition_residual:.1e} for the conditions, where {tolerance:g} is "
            f"allowed. Increase {format_option('seconds')}, and check that the conditions allow a smooth solution."
        )
    report["seconds"] = round(time.monotonic() - start_time, 1)
    return SolverResult(run.fits, marching_axis, residual_report, report, divergence_location)
