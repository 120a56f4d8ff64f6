"""The symbols of an equation: coordinates, constants, and jets, which are fields and their derivatives."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import sympy as sp

from foreknow.physics.geometry.domain import BOUNDARY, Site
from foreknow.physics.language.differentiation import (
    MAX_DERIVED_NODES,
    MAX_NODES,
    check_size,
    differentiate,
    estimate_expansion,
    measure_tree,
)
from foreknow.physics.language.differentiation import EquationError as EquationError

NORMAL = "n"
_MAX_DISTRIBUTED_SUMS = 12
NOISE = sp.Symbol("noise")
MISSING = sp.Symbol("?")


class Jet(sp.Symbol):
    """A field differentiated once along each axis in `along` and evaluated at `site`, such as `u_xx(t=0)`."""

    __slots__ = ("along", "field", "site")
    field: str
    along: tuple[str, ...]
    site: Site

    def __new__(cls, field: str, along: Iterable[str] = (), site: Site = ()) -> "Jet":
        along = tuple(sorted(along))
        site = tuple(sorted(site))
        site_text = "boundary" if site == BOUNDARY else ", ".join(f"{axis}={value:.15g}" for axis, value in site)
        name = f"{field}_{''.join(along)}" if along else field
        if site:
            name += f"({site_text})"
        jet = sp.Symbol.__xnew__(cls, name)
        jet.field = field
        jet.along = along
        jet.site = site
        return jet

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.field, self.along, self.site), {}

    def to_site(self, site: Site) -> "Jet":
        """Return the same derivative evaluated at `site`."""
        return Jet(self.field, self.along, site)


class _RealFunction(sp.Function):
    """A function of a real argument, which SymPy evaluates on numbers and otherwise knows nothing about.

    SymPy's versions allow complex arguments. The derivatives of its `sign` and `Abs` cannot be evaluated, and its
    hyperbolic functions take exponential time to construct when they are nested. The class name is the operation
    name in a `Program`.
    """

    sympy_function: ClassVar[type[sp.Function]]

    @classmethod
    def eval(cls, value: sp.Expr) -> sp.Expr | None:
        return cls.sympy_function(value) if value.is_number else None


class sign(_RealFunction):
    sympy_function = sp.sign

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return sp.S.Zero


class absolute(_RealFunction):
    sympy_function = sp.Abs

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return sign(self.args[0])


class sinh(_RealFunction):
    sympy_function = sp.sinh

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return cosh(self.args[0])


class cosh(_RealFunction):
    sympy_function = sp.cosh

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return sinh(self.args[0])


class tanh(_RealFunction):
    sympy_function = sp.tanh

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return 1 - self**2


def collect_jets(*expressions: sp.Expr) -> list[Jet]:
    """Return the distinct jets in `expressions`, sorted by name."""
    return sorted({jet for expression in expressions for jet in expression.atoms(Jet)}, key=lambda jet: jet.name)


def collect_names(*expressions: sp.Expr) -> set[str]:
    """Return the names of the free symbols. A jet contributes the name of its field."""
    return {getattr(symbol, "field", symbol.name) for expression in expressions for symbol in expression.free_symbols}


def compute_total_derivative(
    expression: sp.Expr,
    along: Iterable[str],
    depends: Mapping[str, Iterable[str]] = {},
    max_nodes: int = MAX_DERIVED_NODES,
) -> sp.Expr:
    """Return the total derivative. A field varies along every axis, unless `depends` lists its axes.

    Raises:
        ExpressionSizeError: The derivative has more than `max_nodes` tree nodes.
    """
    for axis in along:
        terms = [differentiate(expression, sp.Symbol(axis))]
        node_count = 0
        for jet in collect_jets(expression):
            if axis in depends.get(jet.field, [axis]) and axis not in dict(jet.site):
                terms.append(differentiate(expression, jet) * Jet(jet.field, (*jet.along, axis), jet.site))
                if (node_count := node_count + measure_tree(terms[-1]).node_count) > max_nodes:
                    break
        check_size(*terms, limit=max_nodes)
        expression = sp.Add(*terms)
    return expression


def evaluate_at_site(expression: sp.Expr, site: Site) -> sp.Expr:
    """Substitute the coordinates of `site`, and attach `site` to each jet that has none."""
    substitutions = {sp.Symbol(axis): sp.Float(value) for axis, value in site if site != BOUNDARY}
    return expression.xreplace(
        substitutions | {jet: jet.to_site(site) for jet in collect_jets(expression) if not jet.site}
    )


def isolate_jet(expression: sp.Expr) -> tuple[Jet, sp.Expr] | None:
    """Solve `expression = 0` for its only jet. Return None unless it is linear with a constant coefficient."""
    if (
        len(all_jets := collect_jets(expression)) != 1
        or not (coefficient := differentiate(expression, all_jets[0])).is_number
        or coefficient.is_zero
    ):
        return None
    return all_jets[0], -expression.xreplace({all_jets[0]: sp.S.Zero}) / coefficient


def split_summands(expression: sp.Expr) -> tuple[sp.Expr, ...]:
    """Return the additive terms, with products distributed over sums if the result is small."""
    is_small = sum(len(addition.args) - 1 for addition in expression.atoms(sp.Add)) <= _MAX_DISTRIBUTED_SUMS
    is_small = is_small and estimate_expansion(expression, False) * measure_tree(expression).node_count <= MAX_NODES
    return sp.Add.make_args(sp.expand_mul(expression) if is_small else expression)
