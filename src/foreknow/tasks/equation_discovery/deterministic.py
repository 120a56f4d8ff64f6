"""ODEs and PDEs: one regression in weak form for each field."""

from collections.abc import Sequence

import numpy as np
import sympy as sp

from foreknow.errors import DataError, format_option, format_truncated
from foreknow.physics.discovery.library import CandidateTerm, build_default_terms, format_expression, format_sum
from foreknow.physics.discovery.regression import EquationFit, fit_equation
from foreknow.physics.discovery.trajectory import PreparedTrajectory
from foreknow.physics.language.symbols import Jet, collect_jets
from foreknow.tasks.equation_discovery.priors import EquationPriors
from foreknow.tasks.equation_discovery.result import Discovery, describe_terms
from foreknow.tasks.equation_discovery.simulation import ValidationSimulation

_MAX_ROWS = 700
_MIN_ROW_LIMIT = 30
_MIN_ROWS = 8
_EDGE_SAMPLES = 6
_ACCEPTABLE_UNEXPLAINED = 0.02
_MIN_SECOND_ORDER_IMPROVEMENT = 10
_MIN_ANGLE_RANGE = 1
_MAX_ANGLE_STEP = 1.5


def _find_angle_fields(trajectories: Sequence[PreparedTrajectory]) -> list[str]:
    """Return the fields that range widely enough for a sine to differ from a line, and whose steps are small."""
    values = [trajectory.grid.values for trajectory in trajectories]
    ranges = np.ptp(np.hstack(values), axis=1)
    steps = np.quantile(abs(np.hstack(list(map(np.diff, values)))), 0.9, axis=1)
    is_angle = (ranges > _MIN_ANGLE_RANGE) & (steps < _MAX_ANGLE_STEP)
    return [name for name, is_selected in zip(trajectories[0].fields, is_angle) if is_selected]


def _build_library(trajectories: list[PreparedTrajectory], priors: EquationPriors, order: int) -> list[CandidateTerm]:
    space_axes = trajectories[0].axes[1:]
    sample_count = sum(trajectory.grid.values[0].size for trajectory in trajectories)
    angles = [] if space_axes else _find_angle_fields(trajectories)
    default_terms = build_default_terms(trajectories[0].fields, space_axes, angles, order, sample_count - _EDGE_SAMPLES)
    return [
        term
        for term in priors.extend_library(default_terms)
        if all(jet.along.count("t") < order for jet in collect_jets(term.expression))
    ]


def _fit_fields(
    trajectories: list[PreparedTrajectory],
    priors: EquationPriors,
    terms: list[CandidateTerm],
    fields: Sequence[str],
    order: int,
) -> dict[str, EquationFit]:
    """Return an equation of `order` for each of `fields` that a few of `terms` explain."""
    left_sides = {}
    for name in fields:
        derivative = CandidateTerm(Jet(name, "t" * order), Jet(name), ("t",) * order)
        left_sides[name] = [(1.0, derivative), *((-value, term) for value, term in priors.list_known_terms(name))]
    all_terms = terms + [term for left_side in left_sides.values() for _, term in left_side]
    max_rows = max(int(_MAX_ROWS / len(trajectories) ** 0.7), _MIN_ROW_LIMIT)
    for trajectory in trajectories:
        trajectory.prepare_weak_form(all_terms, max_rows)
    trajectories = [trajectory for trajectory in trajectories if len(trajectory.weak_form.active_rows)]
    if sum(len(trajectory.weak_form.active_rows) for trajectory in trajectories) < _MIN_ROWS - 2 * order:
        raise DataError("There are too few points between the gaps to find an equation.")
    integrals = [trajectory.integrate_terms(terms) for trajectory in trajectories]
    if not (is_defined := np.isfinite(np.vstack(integrals)).all(0)).all():
        undefined_term = format_expression(terms[is_defined.argmin()].expression)
        raise DataError(f"The term {undefined_term} is undefined at some of the data.")
    fits = {
        name: fit_equation(trajectories, left_sides[name], terms, integrals, priors.find_pinned_indices(name, terms))
        for name in fields
    }
    return {name: fit for name, fit in fits.items() if fit}


def find_deterministic_equations(
    trajectories: list[PreparedTrajectory], priors: EquationPriors, order: int | None, result: Discovery
) -> None:
    """Add the equations to `result`. A field that no first-order equation explains well is tried at second order."""
    fields = trajectories[0].fields
    fits: dict[str, EquationFit] = {}
    orders: dict[str, int] = {}
    for trial_order in (1, 2):
        target_fields = [
            name
            for name in fields
            if priors.orders.get(name, order) in (None, trial_order)
            and (name not in fits or fits[name].unexplained > _ACCEPTABLE_UNEXPLAINED)
        ]
        if not target_fields:
            continue
        terms = _build_library(trajectories, priors, trial_order)
        result.candidates = max(result.candidates, len(terms))
        for name, fit in _fit_fields(trajectories, priors, terms, target_fields, trial_order).items():
            if name not in fits or fit.unexplained < fits[name].unexplained / _MIN_SECOND_ORDER_IMPROVEMENT:
                fits[name] = fit
                orders[name] = trial_order

    rates = {}
    for name in filter(fits.__contains__, fields):
        left_side = Jet(name, "t" * orders[name])
        fit = fits[name]
        known_terms = [(value, term.expression) for value, term in priors.list_known_terms(name)]
        result.equations[left_side.name] = format_sum(*zip(*known_terms, *zip(fit.coefficients, fit.terms)))
        result.terms[left_side.name] = describe_terms(fit, known_terms)
        result.unexplained[left_side.name] = fit.unexplained
        coefficients = fit.coefficients if fit.training_coefficients is None else fit.training_coefficients
        weighted_terms = (*known_terms, *zip(coefficients, fit.terms))
        rates[left_side] = sp.Add(*(float(value) * term for value, term in weighted_terms))
    result.noise = dict(zip(fields, np.mean([trajectory.noise_levels for trajectory in trajectories], 0).tolist()))
    if rates:
        longest = max(trajectories, key=lambda trajectory: trajectory.grid.values.size)
        result.candidate_simulations = [ValidationSimulation(longest, rates, allow) for allow in (True, False)]
    if unexplained_fields := [name for name in fields if name not in fits]:
        note = (
            f"No sparse combination of the {result.candidates} candidate terms explains how "
            f"{format_truncated(unexplained_fields)} changes. It may be noise, or need a term that "
            f"{format_option('terms')} can add."
        )
        if len(trajectories[0].axes) == 1:
            note += f" For a random path, try {format_option('stochastic', True)}."
        result.notes.append(note)
