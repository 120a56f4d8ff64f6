"""Boundary and initial conditions: their sites, conflicts between them, and whether there are enough."""

from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import sympy as sp

from foreknow.errors import format_count, format_option
from foreknow.physics.geometry.domain import BOUNDARY, Domain, Site
from foreknow.physics.language.parser import EquationText
from foreknow.physics.language.program import evaluate
from foreknow.physics.language.scope import EquationScope
from foreknow.physics.language.symbols import (
    NORMAL,
    EquationError,
    Jet,
    collect_jets,
    collect_names,
    evaluate_at_site,
    isolate_jet,
)

if TYPE_CHECKING:
    from foreknow.physics.language.problem import Problem

_MAX_CONDITIONS_PER_JET = 1000
_MAX_INTERSECTIONS = 1000
_SAMPLE_COUNT = 64
_RELATIVE_TOLERANCE = 1e-3
_UNMATCHED_ORDER = -100


class Statement(NamedTuple):
    """The equation `expression = 0` at `site`. A jet has its own site only if that differs from `site`."""

    expression: sp.Expr
    text: EquationText
    site: Site = ()


class Corner(NamedTuple):
    """A site where two conditions meet with different values, so that the solution is discontinuous."""

    site: Site
    texts: tuple[EquationText, EquationText]


def extract_site(expression: sp.Expr, text: EquationText, domain: Domain) -> Statement:
    """Return a statement whose site is the first one that occurs in `expression`."""
    sites = list(dict.fromkeys(jet.site for jet in collect_jets(expression) if jet.site))
    for site in sites:
        if site != BOUNDARY and domain.is_outside(dict(site)):
            site_text = ", ".join(f"{axis}={value:g}" for axis, value in site)
            text.fail(f"{site_text} is outside the domain, which has {domain}.")
    if len({frozenset(dict(site)) for site in sites}) > 1:
        text.fail("the positions in one condition must fix the same axes.")
    site = sites[0] if sites else ()
    return Statement(
        expression.xreplace({j: j.to_site(()) for j in collect_jets(expression) if j.site == site}), text, site
    )


def expand_condition(expression: sp.Expr, text: EquationText, domain: Domain, scope: EquationScope) -> list[Statement]:
    """Return one statement for each face that the condition covers, with normal derivatives expanded."""
    local, _, site = extract_site(expression, text, domain)
    if not site:
        text.fail(f"a condition must name its position, as in u({scope.axes[0]}=0) = 1 or u(boundary) = 0.")
    sites = [site]
    if site == BOUNDARY:
        bounded_axes = [axis for axis in scope.space if axis not in (*domain.disc, *domain.periodic)]
        sites = [BOUNDARY] if domain.disc else []
        sites += [((axis, end),) for axis in bounded_axes for end in domain.bounds[axis]]
    if not sites:
        text.fail("this domain has no boundary in space.")
    statements = []
    for site in sites:
        axis, value = site[0]
        outward = local
        while normals := [jet for jet in collect_jets(outward) if NORMAL in jet.along and NORMAL not in scope.axes]:
            if site == BOUNDARY:
                normal = {name: domain.normalize(name, sp.Symbol(name)) for name in domain.disc}
            elif len(site) == 1 and (end := domain.find_endpoint(axis, value)) is not None:
                normal = {axis: 2 * end - 1}
            else:
                text.fail("a normal derivative is taken on the boundary.")
            remaining_axes = list(normals[0].along)
            remaining_axes.remove(NORMAL)
            normal_derivative = sum(
                part * Jet(normals[0].field, [*remaining_axes, name]) for name, part in normal.items()
            )
            outward = outward.xreplace({normals[0]: normal_derivative})
        statements.append(Statement(outward, text, site))
    return statements


def _are_different(problem: "Problem", first: sp.Expr, second: sp.Expr, site: Site, other: Site = ()) -> bool:
    """Return whether two known expressions differ at `site`, relative to their magnitude over the domain."""
    if collect_names(first, second) - set(problem.domain.bounds):
        return False
    rng = np.random.default_rng(0)
    site_points = problem.domain.sample(_SAMPLE_COUNT, rng, site) | {
        axis: np.full(_SAMPLE_COUNT, value) for axis, value in other
    }
    domain_points = problem.domain.sample(_SAMPLE_COUNT, rng)
    size = max(np.nanmax(abs(evaluate(value, domain_points, _SAMPLE_COUNT)), initial=0) for value in (first, second))
    return bool((abs(evaluate(first - second, site_points, _SAMPLE_COUNT)) > _RELATIVE_TOLERANCE * size).any())


def check_condition_conflicts(problem: "Problem") -> list[Corner]:
    """Raise `EquationError` if two conditions conflict on a face, and return the corners where faces disagree."""
    domain = problem.domain
    corners = []
    values: dict[Jet, list[tuple[Statement, sp.Expr]]] = {}
    for condition in problem.conditions:
        if pair := isolate_jet(condition.expression):
            values.setdefault(pair[0], []).append((condition, pair[1]))
            if len(values[pair[0]]) > _MAX_CONDITIONS_PER_JET:
                condition.text.fail(
                    f"over {_MAX_CONDITIONS_PER_JET} conditions set {pair[0]}. "
                    f"Give such values as {format_option('data')}."
                )
    comparison_count = 0
    pairs = ((jet, *pair) for jet, group in values.items() for pair in combinations(group, 2))
    for jet, (first_condition, first), (second_condition, second) in pairs:
        first_site = dict(first_condition.site)
        second_site = dict(second_condition.site)
        is_periodic_pair = (
            len(first_site) == 1
            and first_site.keys() == second_site.keys()
            and first_site.keys() <= set(domain.periodic)
        )
        if is_periodic_pair and all(
            domain.find_endpoint(*condition.site[0]) is not None for condition in (first_condition, second_condition)
        ):
            first = evaluate_at_site(first, first_condition.site)
            second = evaluate_at_site(second, second_condition.site)
            second_site = first_site
        if any(first_site[axis] != second_site[axis] for axis in first_site.keys() & second_site.keys()):
            continue
        if (comparison_count := comparison_count + 1) > _MAX_INTERSECTIONS:
            second_condition.text.fail(
                f"over {_MAX_INTERSECTIONS:,} pairs of conditions intersect. "
                f"Give such values as {format_option('data')}."
            )
        sites = sorted((first_condition.site, second_condition.site), key=lambda site: site != BOUNDARY)
        if _are_different(problem, first, second, *sites):
            if first_site.keys() <= second_site.keys() or second_site.keys() <= first_site.keys():
                raise EquationError(
                    f"These conditions clash: {first_condition.text} and {second_condition.text} give {jet} "
                    "two values at one position."
                )
            if not jet.along:
                corners.append(
                    Corner(tuple((first_site | second_site).items()), (first_condition.text, second_condition.text))
                )
    return corners


def check_condition_count(problem: "Problem") -> None:
    """Require, along each axis, as many conditions as the maximum-order matching of equations to fields has orders."""
    from scipy.optimize import linear_sum_assignment

    domain = problem.domain
    fields = problem.fields
    for axis in (axis for axis in domain.bounds if axis not in domain.periodic):
        orders = np.full((len(problem.equations), len(fields)), _UNMATCHED_ORDER)
        for row, equation in enumerate(problem.equations):
            for jet in (jet for jet in collect_jets(equation.expression) if jet.field in fields):
                index = (row, fields.index(jet.field))
                orders[index] = max(orders[index], jet.along.count(axis))
        required_count = int(orders[linear_sum_assignment(orders, maximize=True)].clip(0).sum())
        face = ["boundary"] if axis in domain.disc else [axis]
        conditions = {
            (condition.site, *collect_jets(condition.expression)): condition
            for condition in problem.conditions
            if list(dict(condition.site)) == face
        }
        if (count := len(conditions) * (1 + (axis in domain.disc))) < required_count:
            condition_counts = [
                sum(name in collect_names(condition.expression) for condition in conditions.values()) for name in fields
            ]
            underdetermined_field = max(
                fields, key=lambda name: problem.get_order(name, axis) - condition_counts[fields.index(name)]
            )
            end = int(
                axis != problem.scope.time
                and any(domain.find_endpoint(axis, condition.site[0][1]) == 0 for condition in conditions.values())
            )
            site_text = "boundary" if axis in domain.disc else f"{axis}={domain.bounds[axis][end]:g}"
            jet = Jet(
                underdetermined_field,
                [axis] * (condition_counts[fields.index(underdetermined_field)] if axis == problem.scope.time else 0),
            )
            raise EquationError(
                f"{problem.source.name}: a condition is missing. The equations need "
                f"{format_count(required_count, 'condition')} "
                f'along {axis}, and have {count}. Add one such as "{jet}({site_text}) = 0", or give measurements with '
                f"{format_option('data')} instead."
            )
