"""Convert equations to a first-order system, by solving them for their highest time derivatives."""

from typing import NamedTuple

import sympy as sp

from foreknow.errors import format_truncated
from foreknow.physics.language.differentiation import MAX_NODES, check_size, differentiate
from foreknow.physics.language.problem import Problem
from foreknow.physics.language.symbols import MISSING, NOISE, EquationError, Jet, collect_jets


class FirstOrderSystem(NamedTuple):
    state_variables: list[Jet]
    """The state variables: each field and its time derivatives below the highest."""
    rates: list[sp.Expr]
    diffusions: list[sp.Expr]
    """The coefficient of each state variable's independent white noise."""
    is_learnable: list[bool]
    """Whether each rate has a learned term. If any equation contains `?`, only those equations do."""


def _is_zero(expression: sp.Expr) -> bool:
    """Test only numbers, because `is_zero` is slow on large expressions."""
    return bool(expression.is_Number and expression.is_zero)


def _solve_linear_system(matrix: sp.Matrix, right_sides: list[sp.Expr]) -> list[sp.Expr] | None:
    """Solve by Gaussian elimination, or return None if `matrix` is singular. `LUsolve` has no size limit."""
    rows = [[*row, right_side] for row, right_side in zip(matrix.tolist(), right_sides)]
    for column in range(len(rows)):
        candidates = [index for index in range(column, len(rows)) if not _is_zero(rows[index][column])]
        if not candidates:
            return None
        pivot_index = next((index for index in candidates if rows[index][column].is_number), candidates[0])
        rows.insert(column, pivot_row := rows.pop(pivot_index))
        for row in rows[column + 1 :]:
            if not _is_zero(row[column]):
                factor = row[column] / pivot_row[column]
                row[column + 1 :] = [a - factor * b for a, b in zip(row[column + 1 :], pivot_row[column + 1 :])]
                check_size(*row, limit=MAX_NODES)
    solution: list[sp.Expr] = []
    for index, row in reversed(list(enumerate(rows))):
        known_part = sp.Add(*(factor * value for factor, value in zip(row[index + 1 : -1], solution)))
        solution.insert(0, (row[-1] - known_part) / row[index])
        check_size(*solution)
    return solution


def build_first_order_system(problem: Problem) -> FirstOrderSystem:
    """Return the system of `problem`. The rate of a field without an equation is learned entirely."""
    time = problem.scope.time or "t"
    name = problem.source.name
    orders = {field: problem.get_order(field, time) for field in problem.fields}
    highest_derivatives = [Jet(field, [time] * order) for field, order in orders.items() if order]
    if len(highest_derivatives) != len(problem.equations):
        raise EquationError(
            f"{name}: each equation must give the time derivative of one field, as in x_t = v or x_tt = -x, but "
            f"{len(problem.equations)} equations hold those of {len(highest_derivatives)}. "
            "Name other quantities under [constants]."
        )
    placeholders = [(sp.Dummy(), sp.Dummy()) for _ in highest_derivatives]
    residuals = [
        item.expression.xreplace({MISSING: a, NOISE: b}) for item, (a, b) in zip(problem.equations, placeholders)
    ]
    matrix = sp.Matrix(
        [[differentiate(residual, highest) for highest in highest_derivatives] for residual in residuals]
    )
    if matrix.has(*highest_derivatives) or any(
        j.along.count(time) >= max(orders[j.field], 1) and j not in highest_derivatives
        for j in collect_jets(*residuals)
        if j.field in orders
    ):
        raise EquationError(
            f"{name}: the equations must be linear in {format_truncated(highest_derivatives)}, with no other "
            "derivative of those."
        )
    solution = _solve_linear_system(
        matrix, [-residual.xreplace(dict.fromkeys(highest_derivatives, sp.S.Zero)) for residual in residuals]
    )
    if solution is None:
        raise EquationError(f"{name}: the equations cannot be solved for {format_truncated(highest_derivatives)}.")
    solved = dict(zip(highest_derivatives, solution))
    zero_placeholders = {placeholder: sp.S.Zero for pair in placeholders for placeholder in pair}
    has_missing_term = any(item.expression.has(MISSING) for item in problem.equations)
    system = FirstOrderSystem([], [], [], [])
    for field, order in orders.items():
        for depth in range(max(order, 1)):
            next_derivative = Jet(field, [time] * (depth + 1))
            rate = next_derivative if depth + 1 < order else solved.get(next_derivative, sp.S.Zero)
            diffusions = [
                differentiate(rate, noise).xreplace(zero_placeholders) for _, noise in placeholders if rate.has(noise)
            ]
            system.state_variables.append(Jet(field, [time] * depth))
            system.rates.append(rate.xreplace(zero_placeholders))
            system.diffusions.append(
                diffusions[0] if len(diffusions) == 1 else sp.sqrt(sp.Add(*(item**2 for item in diffusions)))
            )
            system.is_learnable.append(
                depth + 1 >= order and (not has_missing_term or not order or rate.has(*(a for a, _ in placeholders)))
            )
    return system
