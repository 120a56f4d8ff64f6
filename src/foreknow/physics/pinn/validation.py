"""Checks before training that a problem is well posed and defined on its domain."""

from collections.abc import Iterable

import numpy as np
import sympy as sp

from foreknow.errors import format_count, format_option, format_truncated, warn
from foreknow.physics.geometry.domain import select_points
from foreknow.physics.language.conditions import Statement, check_condition_count
from foreknow.physics.language.problem import Problem
from foreknow.physics.language.program import evaluate
from foreknow.physics.language.symbols import EquationError, collect_jets, collect_names
from foreknow.physics.pinn.fit import SubdomainFit

_SAMPLE_COUNT = 200


def _select_statements(statements: Iterable[Statement], name: str) -> list[Statement]:
    return [statement for statement in statements if name in collect_names(statement.expression)]


def _check_equation_count(problem: Problem) -> None:
    """Too few equations usually mean that a misspelled name was read as a field: the one that occurs least."""
    fields = problem.fields
    if len(problem.equations) >= len(fields):
        return
    statements = (*problem.equations, *problem.conditions)
    rarest_field = min(fields, key=lambda field: len(_select_statements(statements, field)))
    suggestion = next(field for field in fields if field != rarest_field)
    _select_statements(problem.equations, rarest_field)[0].text.fail(
        f"the fields {format_truncated(fields)} have only {format_count(len(problem.equations), 'equation')}. If "
        f"{rarest_field!r} is a misspelt or unknown symbol, correct it: did you mean {suggestion!r}? If not, add an "
        "equation."
    )


def _check_scale_identifiability(problem: Problem) -> None:
    """Refuse an equation that is homogeneous in unknown constants which occur nowhere else."""
    for equation in problem.equations:
        other_expressions = [
            *(other.expression for other in (*problem.equations, *problem.conditions) if other is not equation),
            *problem.sensors.values(),
        ]
        exclusive_names = collect_names(equation.expression) - collect_names(*other_expressions)
        zeros = {sp.Symbol(name): sp.S.Zero for name in problem.constants if name in exclusive_names}
        if zeros and equation.expression.xreplace(zeros).is_zero:
            equation.text.fail(
                f"the constants {format_truncated(list(zeros))} cannot be told apart: they are not identifiable, as "
                "every term contains one and any multiple of them fits as well. Give one of them a value."
            )


def check_well_posed(problem: Problem, has_measurements: bool) -> None:
    """Raise `EquationError` if the equations, conditions and measurements cannot determine the fields and unknowns."""
    source_name = problem.source.name
    for field in problem.fields:
        if not _select_statements(problem.equations, field):
            raise EquationError(f"{source_name}: no equation holds the field {field}.")
    if has_measurements:
        _check_scale_identifiability(problem)
        return
    _check_equation_count(problem)
    if problem.unknowns:
        raise EquationError(
            f"{source_name}: {format_truncated(list(problem.unknowns))} can only be inferred from measurements. "
            f"Add {format_option('data')}."
        )
    check_condition_count(problem)
    jets = collect_jets(*(statement.expression for statement in (*problem.equations, *problem.conditions)))
    for field in problem.fields:
        if all(jet.along for jet in jets if jet.field == field):
            warn(f"Only derivatives of {field} occur, so it is found up to a constant. Give its value at one point.")


def _are_known_parts_defined(fit: SubdomainFit, statement: Statement) -> bool:
    """Return whether every subexpression without a field is finite, so that training could make `statement` finite."""
    points = fit.domain.sample(_SAMPLE_COUNT, np.random.default_rng(0), statement.site)
    axes = set(fit.domain.bounds)
    known_parts = (part for part in sp.preorder_traversal(statement.expression) if collect_names(part) <= axes)
    return all(np.isfinite(evaluate(part, points, _SAMPLE_COUNT)).all() for part in known_parts)


def check_defined(fit: SubdomainFit, has_measurements: bool) -> None:
    """Raise `EquationError` if a statement is not finite at the initial parameters, and training cannot change that."""
    groups = [fit.compiled.problem.equations, *([condition] for condition in fit.compiled.ansatz.soft)]
    for statements, term in zip(groups, fit.residual_terms):
        points = fit.domain.sample(_SAMPLE_COUNT, np.random.default_rng(0), term.site)
        for statement, values in zip(statements, fit.evaluate(term.expressions, points)):
            is_defined = np.isfinite(values)
            has_gradient = has_measurements or is_defined.any()
            if is_defined.all() or (has_gradient and _are_known_parts_defined(fit, statement)):
                continue
            point = select_points(points, is_defined.argmin())
            position = ", ".join(f"{axis} = {value:.4g}" for axis, value in point.items())
            statement.text.fail(f"this is undefined at {position}. Look for a division by 0, or a root or log below 0.")
