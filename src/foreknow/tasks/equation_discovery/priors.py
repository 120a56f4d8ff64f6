"""Prior knowledge about the equations: additional candidate terms, required terms, and known parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import sympy as sp

from foreknow.errors import format_option, format_suggestion
from foreknow.physics.discovery.library import CandidateTerm, build_term
from foreknow.physics.language.differentiation import estimate_expansion
from foreknow.physics.language.parser import EquationText
from foreknow.physics.language.scope import EquationScope
from foreknow.physics.language.symbols import NOISE, Jet, collect_jets, split_summands
from foreknow.tasks.equation_discovery.config import EquationDiscoveryConfig

_MAX_EXPANDED_TERMS = 100


def _parse_term(text: EquationText, scope: EquationScope) -> sp.Expr:
    expression = scope.read_expression(text)
    if estimate_expansion(expression) > _MAX_EXPANDED_TERMS:
        text.fail(f"multiplied out, this has over {_MAX_EXPANDED_TERMS} terms or a degree above that.")
    if expression.is_zero or any(jet.site or not set(jet.along) <= set(scope.axes) for jet in collect_jets(expression)):
        text.fail("a term is an expression of the fields, their derivatives and the axes, other than 0.")
    return expression


@dataclass
class EquationPriors:
    """The parsed options `terms` and `pin`."""

    extra_terms: list[sp.Expr] = field(default_factory=list)
    pinned_terms: list[tuple[str | None, sp.Expr]] = field(default_factory=list)
    """Each with the field whose equation requires it, or None for every equation."""
    known_parts: dict[str, sp.Expr] = field(default_factory=dict)
    """By field, the part of the right side whose coefficients are known."""
    orders: dict[str, int] = field(default_factory=dict)
    """By field, the order of the time derivative that a pin names."""

    @classmethod
    def from_config(cls, config: EquationDiscoveryConfig, axes: Sequence[str], fields: Sequence[str]) -> Self:
        """Parse the terms and pins. A pin is `u*u_x`, `u_t: u*u_x`, or with known coefficients `u_t = -u*u_x`."""
        symbols = {name: Jet(name) for name in fields} | ({"noise": NOISE} if config.stochastic else {})
        scope = EquationScope(axes, "t", symbols)
        left_sides = {Jet(name, "t" * order).name: (name, order) for name in fields for order in (1, 2)}
        priors = cls()
        for text in config.terms:
            priors.extra_terms.append(_parse_term(EquationText(text, format_option("terms")), scope).as_coeff_Mul()[1])
        for pin in config.pin:
            left_side, separator, right_side = map(str.strip, pin.rpartition(":" if ":" in pin else "="))
            name = None
            if separator:
                if left_side not in left_sides:
                    suggestion = format_suggestion(left_side, left_sides)
                    message = f"{left_side!r} is not the time derivative of a field.{suggestion}"
                    EquationText(pin, format_option("pin")).fail(message)
                name, order = left_sides[left_side]
                priors.orders[name] = order
            expression = _parse_term(EquationText(right_side, format_option("pin")), scope)
            if name and separator == "=":
                priors.known_parts[name] = priors.known_parts.get(name, 0) + expression
            else:
                priors.pinned_terms += [(name, term.as_coeff_Mul()[1]) for term in sp.Add.make_args(expression)]
        return priors

    def extend_library(self, default_terms: Sequence[CandidateTerm]) -> list[CandidateTerm]:
        """Return `default_terms` followed by the extra and pinned terms that they lack."""
        terms = {term.expression: term for term in default_terms}
        for expression in (*self.extra_terms, *(expression for _, expression in self.pinned_terms)):
            if expression not in terms:
                terms[expression] = build_term(expression)
        return list(terms.values())

    def find_pinned_indices(self, name: str, terms: Sequence[CandidateTerm]) -> list[int]:
        """Return the indices of the `terms` that the equation of the field `name` requires."""
        pinned = [expression for field_name, expression in self.pinned_terms if field_name in (None, name)]
        return [index for index, term in enumerate(terms) if term.expression in pinned]

    def list_known_terms(self, name: str) -> list[tuple[float, CandidateTerm]]:
        """Return the known terms of the field `name`, each with its coefficient."""
        summands = split_summands(self.known_parts[name]) if name in self.known_parts else ()
        factored = (summand.as_coeff_Mul() for summand in summands)
        return [(float(coefficient), build_term(expression)) for coefficient, expression in factored]
