"""Candidate terms. Where possible, a term is represented as a derivative, so that noise is not differentiated."""

from collections.abc import Iterable, Sequence
from itertools import combinations_with_replacement, permutations, product
from typing import NamedTuple

import sympy as sp

from foreknow.physics.language.differentiation import differentiate
from foreknow.physics.language.symbols import Jet, collect_jets, collect_names, compute_total_derivative

_COST_PER_DEGREE = 0.15
_COST_PER_DERIVATIVE = 0.02


class CandidateTerm(NamedTuple):
    """A candidate whose `expression` is the derivative of `inner` along the axes `along`."""

    expression: sp.Expr
    inner: sp.Expr
    along: tuple[str, ...] = ()

    @property
    def cost(self) -> float:
        """A complexity penalty near 1, which selects the simpler of two terms that fit equally well."""
        fields = collect_jets(self.inner)
        degree = (
            sp.total_degree(self.inner, *fields) if fields and self.inner.is_polynomial(*fields) else 2 * bool(fields)
        )
        return 1 + _COST_PER_DEGREE * min(max(int(degree) - 1, 0), 3) + _COST_PER_DERIVATIVE * len(self.along)


def _build_derivative_term(inner: sp.Expr, along: Sequence[str]) -> CandidateTerm:
    expression = sp.expand(compute_total_derivative(inner, along))
    factor = min(abs(part.as_coeff_Mul()[0]) for part in sp.Add.make_args(expression))
    return CandidateTerm(expression / factor, inner / factor, tuple(along))


def build_term(expression: sp.Expr) -> CandidateTerm:
    """Represent `u_xx` or `f(u)·u_x` as a derivative. Other terms use derivatives of the smoothed data."""
    derivative_jets = [jet for jet in collect_jets(expression) if jet.along]
    if len(derivative_jets) == 1 and not (cofactor := differentiate(expression, derivative_jets[0])).has(
        derivative_jets[0]
    ):
        field = Jet(derivative_jets[0].field)
        along = derivative_jets[0].along
        if (expression - cofactor * derivative_jets[0]).is_zero and not collect_names(cofactor) & set(along):
            if not collect_jets(cofactor):
                return CandidateTerm(expression, cofactor * field, along)
            if len(along) == 1 and collect_jets(cofactor) == [field] and cofactor.is_polynomial(field):
                return CandidateTerm(expression, sp.Poly(cofactor, field).integrate().as_expr(), along)
    return CandidateTerm(expression, expression)


def _list_monomials(fields: Sequence[str], degrees: Iterable[int]) -> list[sp.Expr]:
    return [sp.Mul(*map(Jet, factors)) for d in degrees for factors in combinations_with_replacement(fields, d)]


def build_default_terms(
    fields: Sequence[str], space: Sequence[str], angles: Sequence[str], order: int, row_count: int
) -> list[CandidateTerm]:
    """Return the default library, with the sine and cosine of `angles`. A small `row_count` lowers an ODE's degree."""
    terms = [CandidateTerm(sp.S.One, sp.S.One)]
    count = len(fields)
    if not space:
        degree = 5 if count == 1 else 3 if count <= 4 else 2
        while degree > 2 and len(_list_monomials(fields, range(degree + 1))) > row_count / 2:
            degree -= 1
        terms += [CandidateTerm(monomial, monomial) for monomial in _list_monomials(fields, range(1, degree + 1))]
        terms += [
            CandidateTerm(function(Jet(name)), function(Jet(name))) for name in angles for function in (sp.sin, sp.cos)
        ]
    else:
        is_scalar_1d = count == len(space) == 1
        degrees = [6] * 5 if is_scalar_1d else [4, 3, 3, 1, 1] if count == 1 else [3, 2, 1 + (count == 2), 1, 1]
        for depth, degree in enumerate(degrees):
            axis_tuples = combinations_with_replacement(space, depth)
            selected_axis_tuples = [along for along in axis_tuples if depth < 4 or along.count(along[0]) % 2 == 0]
            terms += [
                _build_derivative_term(*pair)
                for pair in product(_list_monomials(fields, range(1, degree + 1)), selected_axis_tuples)
            ]
        terms += [build_term(Jet(a) * Jet(b, [axis])) for (a, b), axis in product(permutations(fields, 2), space)]
    if order == 2:
        terms += [
            _build_derivative_term(Jet(name) ** power, "t")
            for name in fields
            for power in ((1,) if space else (1, 2, 3))
        ]
    return terms


def format_expression(expression: sp.Expr) -> str:
    """Format `expression` in the equation language."""
    integers = {number: sp.Integer(number) for number in expression.atoms(sp.Float) if float(number).is_integer()}
    return sp.sstr(expression.xreplace(integers), full_prec=False).replace("**", "^").replace("absolute(", "abs(")


def format_sum(coefficients: Iterable[float], terms: Iterable[sp.Expr]) -> str:
    """Format a linear combination of `terms`, with coefficients of 5 significant digits."""
    text = ""
    for value, term in zip(coefficients, terms):
        if value < 0:
            text += " - " if text else "-"
        elif text:
            text += " + "
        text += repr(float(f"{abs(value):.5g}"))
        if term != 1:
            factor = format_expression(term)
            text += f"*({factor})" if term.is_Add or factor.startswith("-") else f"*{factor}"
    return text or "0"
