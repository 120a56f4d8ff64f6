"""Conditions that hold by construction: field = lift + envelope · network.

The lift satisfies the conditions, and the envelope vanishes at their sites. Both are extended one condition at a time,
as in Newton interpolation. A condition that would violate an earlier one, or make the field nonsmooth, is left to the
loss.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp

from foreknow.physics.geometry.domain import BOUNDARY, Site
from foreknow.physics.language.conditions import Statement
from foreknow.physics.language.declarations import Unknown
from foreknow.physics.language.problem import Problem
from foreknow.physics.language.program import evaluate
from foreknow.physics.language.symbols import (
    Jet,
    absolute,
    collect_names,
    compute_total_derivative,
    evaluate_at_site,
    isolate_jet,
    sign,
)

_SAMPLE_COUNT = 48
_RELATIVE_TOLERANCE = 1e-7


def get_output_name(field: str) -> str:
    """Return the name of the symbol that denotes the network's output for `field`."""
    return f"raw {field}"


def get_output_jet(field: str) -> Jet:
    """Return the jet that denotes the network's output for `field`."""
    return Jet(get_output_name(field))


def get_subdomain_symbol(kind: str, name: str) -> sp.Symbol:
    """Return the symbol of a per-window value: a field's "scale" or "offset", or the envelope "reach" of an axis."""
    return sp.Symbol(f"{kind} {name}")


class _FaceCondition(NamedTuple):
    statement: Statement
    axis: str
    order: int
    value: sp.Expr


class Ansatz(NamedTuple):
    """Each field's expression, the conditions that it satisfies exactly, and those left to the loss."""

    fields: dict[str, sp.Expr]
    exact: list[Statement]
    soft: list[Statement]


def _list_face_conditions(problem: Problem, field: str, conditions: Sequence[Statement]) -> list[_FaceCondition]:
    """Return the values and normal derivatives given on faces, with the disc and homogeneous axes first."""
    domain = problem.domain
    face_conditions = []
    for condition in conditions:
        if len(condition.site) != 1 or not (pair := isolate_jet(condition.expression)) or pair[0].field != field:
            continue
        jet, value = pair
        axis, coordinate = condition.site[0]
        is_on_face = (
            axis not in (*domain.periodic, *domain.disc, "boundary")
            and domain.find_endpoint(axis, coordinate) is not None
        )
        is_smooth = not value.has(sign, absolute, sp.atan2) and not collect_names(value) & set(problem.inputs)
        if is_smooth and (is_on_face or condition.site == BOUNDARY) and set(jet.along) <= {axis}:
            face_conditions.append(
                _FaceCondition(condition, axis, len(jet.along), evaluate_at_site(value, condition.site))
            )
    inhomogeneous_axes = {condition.axis for condition in face_conditions if not condition.value.is_zero}
    return sorted(
        face_conditions,
        key=lambda v: (v.axis != "boundary", v.axis == problem.scope.time, v.axis in inhomogeneous_axes, *v[1:3]),
    )


def _is_valid_lift(problem: Problem, field: str, lift: sp.Expr, enforced: Sequence[_FaceCondition]) -> bool:
    """Return whether `lift` satisfies `enforced`, is smooth across periodic bounds, and has finite derivatives."""
    domain = problem.domain
    rng = np.random.default_rng(0)
    symbol_values = {
        name: rng.uniform(0.5, 1.5)
        for name in sorted(collect_names(lift, *(condition.value for condition in enforced)))
    }
    symbol_values |= {get_subdomain_symbol("reach", axis).name: domain.get_length(axis) for axis in domain.bounds}

    def evaluate_on_site(expression: sp.Expr, site: Site = ()) -> np.ndarray:
        return evaluate(
            expression, symbol_values | domain.sample(_SAMPLE_COUNT, np.random.default_rng(0), site), _SAMPLE_COUNT
        )

    def are_close(a: np.ndarray, b: np.ndarray, lift_derivative: sp.Expr) -> bool:
        return bool(
            (abs(a - b) <= _RELATIVE_TOLERANCE * max(abs(evaluate_on_site(lift_derivative)).max(), abs(b).max())).all()
        )

    for condition in enforced:
        lift_derivative = compute_total_derivative(lift, [condition.axis] * condition.order)
        if not are_close(
            evaluate_on_site(lift_derivative, condition.statement.site),
            evaluate_on_site(condition.value, condition.statement.site),
            lift_derivative,
        ):
            return False
    center_site = tuple((axis, sum(domain.bounds[axis]) / 2) for axis in domain.disc)
    for axis, ends in domain.bounds.items():
        for order in range(problem.get_order(field, axis) + 1):
            lift_derivative = compute_total_derivative(lift, [axis] * order)
            low, high = (evaluate_on_site(lift_derivative, ((axis, end),)) for end in ends)
            if not np.isfinite([low, high, evaluate_on_site(lift_derivative, center_site)]).all():
                return False
            if (
                axis in domain.periodic
                and order < max(problem.get_order(field, axis), 1)
                and not are_close(low, high, lift_derivative)
            ):
                return False
    return True


def _build_field(problem: Problem, field: str, conditions: Sequence[Statement]) -> tuple[sp.Expr, list[Statement]]:
    domain = problem.domain
    lift = sp.S.Zero
    candidates = _list_face_conditions(problem, field, conditions)
    enforced: list[_FaceCondition] = []
    envelopes: dict[str, sp.Expr] = {}
    for condition in candidates:
        site = condition.statement.site
        along = [condition.axis] * condition.order
        if condition.order != sum(other.statement.site == site for other in enforced):
            continue
        envelope = envelopes.get(condition.axis, sp.S.One)
        mismatch = condition.value - evaluate_at_site(compute_total_derivative(lift, along), site)
        candidate_lift = lift + mismatch * envelope / evaluate_at_site(compute_total_derivative(envelope, along), site)
        if not _is_valid_lift(problem, field, candidate_lift, [*enforced, condition]):
            continue
        if site == BOUNDARY:
            factor = domain.disc_envelope
        elif len({other.statement.site for other in candidates if other.axis == condition.axis}) == 2:
            factor = (sp.Symbol(condition.axis) - site[0][1]) * (2 / domain.get_length(condition.axis))
        else:
            factor = sp.tanh((sp.Symbol(condition.axis) - site[0][1]) / get_subdomain_symbol("reach", condition.axis))
        lift = candidate_lift
        envelopes[condition.axis] = envelope * factor
        enforced.append(condition)
    network_term = get_subdomain_symbol("scale", field) * sp.Mul(*envelopes.values()) * get_output_jet(field)
    return (lift if enforced else get_subdomain_symbol("offset", field)) + network_term, [
        condition.statement for condition in enforced
    ]


def _build_coefficient(name: str, unknown: Unknown) -> sp.Expr:
    """Return an expression that stays within the bounds and equals the offset where the network's output is 0."""
    offset = get_subdomain_symbol("offset", name)
    low = unknown.min
    high = unknown.max
    if np.isfinite([low, high]).all():
        return low + (high - low) / (1 + (high - offset) / (offset - low) * sp.exp(-get_output_jet(name)))
    if bounds := [bound for bound in (low, high) if np.isfinite(bound)]:
        return bounds[0] + (offset - bounds[0]) * sp.exp(get_output_jet(name))
    return offset + get_subdomain_symbol("scale", name) * get_output_jet(name)


def build_ansatz(problem: Problem, conditions: Sequence[Statement]) -> Ansatz:
    built = {field: _build_field(problem, field, conditions) for field in problem.fields}
    exact = [condition for _, enforced in built.values() for condition in enforced]
    fields = {field: expression for field, (expression, _) in built.items()}
    fields |= {name: _build_coefficient(name, problem.unknowns[name]) for name in problem.coefficients}
    return Ansatz(fields, exact, [condition for condition in conditions if condition not in exact])
