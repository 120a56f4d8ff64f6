"""Forward problems. Time is divided into windows that are as long as a small network can fit.

A first pass finds the windows, like the step-size control of an ODE solver. A second refines them in order.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import optimize

from foreknow.physics.geometry.domain import Points
from foreknow.physics.language.conditions import Statement
from foreknow.physics.language.problem import Problem
from foreknow.physics.language.program import ExpressionProgram
from foreknow.physics.language.symbols import Jet, absolute, collect_jets, collect_names, sign
from foreknow.physics.pinn.compiled_problem import CompiledProblem
from foreknow.physics.pinn.fit import ResidualTerm, SubdomainFit
from foreknow.physics.scales import Scales, estimate_frequency_scales, estimate_scales

_PDE_TRIAL_ERROR = 3e-3
_ODE_TRIAL_ERROR = 1e-6
_TRIAL_ROUNDS = 8
_MAX_STEPS_OF_EASY_WINDOW = 6 * _TRIAL_ROUNDS
_GROWTH_FACTOR = 1.5
_MAX_STRETCH = 1.3
"""A window is stretched by up to this factor to end at the next discontinuity."""
_ODE_DAMPING = 1e-4
_ODE_FREQUENCY_SCALE = 4.0
_MIN_WINDOW_FRACTION = 1e-9
_MAX_WINDOWS = 2000
_SCALE_SAMPLE_COUNT = 256
_ROOT_SEARCH_POINTS = 4001
log = logging.getLogger("foreknow.training")


def find_marching_axis(problem: Problem) -> str | None:
    """Return the axis, if any, on which every condition is an initial condition."""
    domain = problem.domain
    axis = problem.scope.time or next(iter(domain.bounds))
    sites = [
        dict(site)
        for condition in problem.conditions
        for site in (condition.site, *(jet.site for jet in collect_jets(condition.expression)))
    ]
    endpoints = {domain.find_endpoint(axis, site[axis]) for site in sites if axis in site}
    is_evolution = problem.scope.time or len(domain.bounds) == 1
    return axis if is_evolution and endpoints == {0} and axis not in (*domain.periodic, *domain.disc) else None


def _find_roots(program: ExpressionProgram, axis: str, times: np.ndarray) -> list[float]:
    is_positive = program.evaluate_stacked({axis: times}, len(times))[0] > 0
    return [
        optimize.brentq(lambda t: program({axis: t})[0], times[index], times[index + 1], xtol=1e-15 * np.ptp(times))
        for index in np.flatnonzero(is_positive[1:] != is_positive[:-1])
    ]


def _find_discontinuities(problem: Problem, axis: str) -> list[float]:
    """Return the times at which a known function has a step or a kink. A window ends at each."""
    arguments = {
        function.args[0]
        for statement in (*problem.equations, *problem.conditions)
        for function in statement.expression.atoms(sign, absolute)
    }
    times = np.linspace(*problem.domain.bounds[axis], _ROOT_SEARCH_POINTS)
    roots = {
        root
        for argument in arguments
        if collect_names(argument) == {axis}
        for root in _find_roots(ExpressionProgram.from_expressions([argument]), axis, times)
    }
    distinct_roots = {round(float(problem.domain.normalize(axis, root)), 9): root for root in roots}
    return [root for normalized, root in distinct_roots.items() if abs(normalized) < 1]


class TimeMarchingSolver:
    """Solves an initial value problem along `axis`, one window at a time.

    Attributes:
        fits: The windows so far, in order.
        divergence_time: The time at which the solution blew up, if it did.
    """

    def __init__(
        self, compiled: CompiledProblem, axis: str, observed: dict[str, np.ndarray], rng: np.random.Generator
    ) -> None:
        self.problem = problem = compiled.problem
        self.axis = axis
        self.fits: list[SubdomainFit] = []
        self.divergence_time: float | None = None
        self._observed = observed
        self._rng = rng
        self._first_window_problem = compiled
        boundary_conditions = [condition for condition in problem.conditions if axis not in dict(condition.site)]
        self._later_window_problem = replace(compiled, conditions=boundary_conditions)
        self._state_jets = [
            Jet(name, [axis] * order) for name in problem.fields for order in range(problem.get_order(name, axis))
        ]
        self._is_ode = len(problem.domain.bounds) == 1
        self._discontinuities = _find_discontinuities(problem, axis)

    def _build_window(self, low: float, high: float) -> SubdomainFit:
        problem = self.problem
        domain = problem.domain.slice_axis(self.axis, low, high)
        min_frequency_scales = {self.axis: _ODE_FREQUENCY_SCALE} if self._is_ode else {}
        if not self.fits:
            scales = estimate_scales(problem, domain, self._observed, min_frequency_scales)
            fit = SubdomainFit(self._first_window_problem, scales, self._rng)
        else:
            previous = self.fits[-1]
            interface_points = domain.sample(_SCALE_SAMPLE_COUNT, self._rng, ((self.axis, low),))
            interface_means = previous.evaluate_fields(interface_points).mean(1)
            previous_values = previous.evaluate_fields(previous.domain.sample(_SCALE_SAMPLE_COUNT, self._rng))
            offset = dict(previous.scales.offset)
            scale = dict(previous.scales.scale)
            for name, mean, amplitude in zip(problem.fields, interface_means, np.ptp(previous_values, axis=1) / 2):
                offset[name] = mean
                scale[name] = max(amplitude, scale[name] / 2, 1e-6 * abs(mean))
            scales = Scales(domain, estimate_frequency_scales(problem, domain, min_frequency_scales), offset, scale)
            fit = SubdomainFit(self._later_window_problem, scales, self._rng)
            fit.residual_terms.append(self._build_continuity_term(previous, fit))
        if self._is_ode:
            fit.optimizer.damping = _ODE_DAMPING
        return fit

    def _build_continuity_term(self, previous: SubdomainFit, fit: SubdomainFit) -> ResidualTerm:
        def evaluate_previous_state(points: Points) -> np.ndarray:
            return previous.evaluate(self._state_jets, points)

        site = ((self.axis, fit.domain.bounds[self.axis][0]),)
        statements = [Statement(jet, self.problem.equations[0].text, site) for jet in self._state_jets]
        return fit.build_residual_term(statements)._replace(target=evaluate_previous_state)

    def _build_conservation_terms(self, fit: SubdomainFit) -> list[ResidualTerm]:
        """Return a term that keeps an ODE's conserved quantities at their initial values, so that they cannot drift."""
        problem = self.problem
        if not (self._is_ode and problem.conserved and self.fits):
            return []
        statements = [Statement(quantity.expression, quantity.text) for quantity in problem.conserved]
        term = fit.build_residual_term(statements)
        initial_point = {self.axis: np.array(problem.domain.bounds[self.axis][:1])}
        return [term._replace(target=lambda _: self.fits[0].evaluate(term.expressions, initial_point))]

    def _is_blowing_up(self, fit: SubdomainFit) -> bool:
        """Return whether a field has grown fivefold and is at its maximum, while the windows have just shrunk."""
        windows = [*self.fits, fit]
        scales = np.array([[window.scales.scale[name] for name in self.problem.fields] for window in windows])
        lengths = [window.domain.get_length(self.axis) for window in windows]
        has_grown = (scales[-1] > 5 * scales[0]) & (scales[-1] >= scales.max(0))
        return bool(has_grown.any()) and min(lengths[-2:]) < max(lengths[:-1]) / 3

    def _fit_next_window(self, low: float, length: float, target_error: float, deadline: float) -> SubdomainFit:
        """Return the window from `low`, halved until brief training reaches `target_error`, plateaus or times out."""
        start, end = self.problem.domain.bounds[self.axis]
        next_discontinuity = min(candidate for candidate in (*self._discontinuities, end) if candidate > low)
        is_window_limit_reached = len(self.fits) >= _MAX_WINDOWS
        longer_fit = None
        while True:
            trial_start_time = time.monotonic()
            if trial_start_time > deadline or is_window_limit_reached:
                high = end
            elif low + _MAX_STRETCH * length >= next_discontinuity:
                high = next_discontinuity
            else:
                high = low + length
            fit = self._build_window(low, high)
            fit.train(target_error, deadline, max_rounds=_TRIAL_ROUNDS, min_plateau_rounds=3)
            log.debug("Window [%g, %g]: error %.1e after %d steps.", low, high, fit.error, fit.optimizer.step_count)
            now = time.monotonic()
            length = (high - low) / (4 if self._is_ode and fit.error > 1e3 * target_error else 2)
            if longer_fit and target_error < fit.error and longer_fit.error < min(1.5 * fit.error, 10 * target_error):
                return longer_fit
            required_seconds = 0 if self._is_ode else 4 * (end - low) / length * (now - trial_start_time)
            if fit.error <= target_error or now + required_seconds > deadline or is_window_limit_reached:
                if fit.error > 10 * _PDE_TRIAL_ERROR and self._is_blowing_up(fit):
                    self.divergence_time = low
                return fit
            if length < _MIN_WINDOW_FRACTION * (end - start):
                if fit.error > 1e3 * target_error:
                    self.divergence_time = low
                return fit
            longer_fit = fit

    def find_windows(self, deadline: float, report_progress: Callable[[int, str], None]) -> None:
        """Fill `fits` with briefly trained windows, up to the end of the domain or to `divergence_time`."""
        start, end = self.problem.domain.bounds[self.axis]
        low = start
        length = end - start
        target_error = _ODE_TRIAL_ERROR if self._is_ode else _PDE_TRIAL_ERROR
        start_time = time.monotonic()
        while low < end and self.divergence_time is None:
            fit = self._fit_next_window(low, length, target_error, deadline)
            now = time.monotonic()
            # On an untrained network, these terms would lead to spurious local minima.
            fit.residual_terms += self._build_conservation_terms(fit)
            if self.divergence_time is None or not self.fits:
                self.fits.append(fit)
            length = fit.domain.get_length(self.axis)
            if fit.optimizer.step_count <= _MAX_STEPS_OF_EASY_WINDOW:
                length *= _GROWTH_FACTOR
            low = fit.domain.bounds[self.axis][1]
            will_miss_deadline = (now - start_time) * (end - low) > (deadline - now) * (low - start)
            if self._is_ode and will_miss_deadline and len(self.fits) > 3:
                target_error = min(_GROWTH_FACTOR * target_error, _PDE_TRIAL_ERROR / 10)
            report_progress(0, f"{self.axis} = {low:.4g}")

    def refine_windows(self, deadline: float, report_progress: Callable[[int, str], None]) -> None:
        """Train each window further, dividing the time until `deadline` evenly among those that remain."""
        target_error = self._first_window_problem.options.target_error
        for index, fit in enumerate(self.fits):
            now = time.monotonic()
            window_deadline = now + (deadline - now) / (len(self.fits) - index)
            if self._is_ode:
                fit.train(target_error, window_deadline, max_rounds=10, min_plateau_rounds=2)
            else:
                fit.train(target_error, window_deadline)
            report_progress(0, f"residual {fit.error:.1e}")
