"""Resolve the names in a syntax tree and build its SymPy expression, node by node and without `eval`."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy as sp
from lark import Token, Tree

from foreknow.errors import format_count, format_suggestion
from foreknow.physics.geometry.domain import BOUNDARY, Site
from foreknow.physics.language.differentiation import (
    MAX_NODES,
    MAX_TREE_DEPTH,
    ExpressionSizeError,
    check_size,
    measure_tree,
)
from foreknow.physics.language.parser import EquationText
from foreknow.physics.language.symbols import (
    NORMAL,
    Jet,
    absolute,
    collect_jets,
    compute_total_derivative,
    cosh,
    evaluate_at_site,
    sign,
    sinh,
    tanh,
)

MAX_ORDER = 4
_MAX_INTEGER_EXPONENT = 64
_MAX_MAGNITUDE = 1e300
_MAX_SUBSCRIPT_AXES = 12
_MAX_PROBLEM_NODES = 100_000
_SYMPY_FUNCTION_NAMES = "sin cos tan asin acos atan asinh acosh atanh exp log sqrt erf".split()  # noqa: SIM905
FUNCTIONS: dict[str, Callable[..., sp.Expr]] = {name: getattr(sp, name) for name in _SYMPY_FUNCTION_NAMES} | {
    "ln": sp.log,
    "arctan": sp.atan,
    "sinh": sinh,
    "cosh": cosh,
    "tanh": tanh,
    "sech": lambda a: 1 / cosh(a),
    "abs": absolute,
    "sign": sign,
    "step": lambda a: (1 + sign(a)) / 2,
    "atan2": sp.atan2,
    "max": lambda a, b: (a + b + absolute(a - b)) / 2,
    "min": lambda a, b: (a + b - absolute(a - b)) / 2,
}
OPERATORS = ("diff", "laplace")
_NAMED_NUMBERS = {"pi": math.pi, "π": math.pi, "e": math.e}


def split_axes(suffix: str, axes: Collection[str]) -> tuple[str, ...] | None:
    """Split a subscript into axis names, such as `"xxt"` into `("x", "x", "t")`, or return None."""
    if not suffix or len(suffix) > _MAX_SUBSCRIPT_AXES * max(map(len, axes), default=0):
        return None if suffix else ()
    for axis in sorted(axes, key=len, reverse=True):
        if suffix.startswith(axis) and (remainder := split_axes(suffix[len(axis) :], axes)) is not None:
            return (axis, *remainder)
    return None


@dataclass
class EquationScope:
    """The axes and names that an expression may refer to."""

    axes: Sequence[str]
    time: str | None = None
    symbols: dict[str, sp.Expr] = field(default_factory=dict)
    """Fields, constants and named expressions."""
    dependent_axes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The axes of each field that depends on only some of the axes."""
    radius: float | None = None
    expanded_node_count: int = 0
    """How many more tree nodes than characters the expressions read so far have."""

    @property
    def space(self) -> list[str]:
        return [axis for axis in self.axes if axis != self.time]

    def split_name(self, name: str) -> tuple[str, tuple[str, ...]]:
        """Return a name's stem and the axes of its subscript and primes."""
        stem = name.rstrip("'")
        primes = (self.time or self.axes[0],) * (len(name) - len(stem)) if self.axes else ()
        base, _, suffix = stem.rpartition("_")
        if stem not in self.symbols and stem not in self.axes and base:
            along = split_axes(suffix, [*self.axes, *[NORMAL] * (base in self.symbols)])
            if along:
                return base, along + primes
        return stem, primes

    def read_expression(self, text: EquationText, tree: Tree | None = None) -> sp.Expr:
        """Return the expression in `text`. For an equation, return its left side minus its right side."""
        operands = [_ExpressionBuilder(self, text).visit(operand) for operand in (tree or text.parse()).children]
        expression = operands[0] - sp.Add(*operands[1:])
        self.expanded_node_count += max(measure_tree(expression).node_count - len(text.text), 0)
        if self.expanded_node_count > _MAX_PROBLEM_NODES:
            text.fail(f"the problem's expressions expand to over {_MAX_PROBLEM_NODES:,} nodes, which is too many.")
        if high_order_jets := [jet for jet in collect_jets(expression) if len(jet.along) > MAX_ORDER]:
            text.fail(f"{high_order_jets[0]} is past the fourth order. Name a lower derivative as a field of its own.")
        return expression


@dataclass
class _ExpressionBuilder:
    """A syntax tree visitor with one method for each rule of the grammar."""

    scope: EquationScope
    text: EquationText

    def visit(self, node: Any) -> sp.Expr:
        try:
            value = getattr(self, f"_visit_{node.data}")(*node.children)
            check_size(value, limit=MAX_NODES)
        except ZeroDivisionError:
            value = sp.nan
        except ExpressionSizeError as error:
            self.text.fail(str(error)[0].lower() + str(error)[1:], node.meta.start_pos)
        statistics = measure_tree(value)
        if statistics.depth > MAX_TREE_DEPTH:
            self.text.fail(
                f"with its constants expanded, this is nested over {MAX_TREE_DEPTH} deep.", node.meta.start_pos
            )
        if not statistics.is_finite_real or (value.is_number and not (value.is_real and abs(value) < _MAX_MAGNITUDE)):
            self.text.fail("this is not a finite real number.", node.meta.start_pos)
        return value

    def _visit_number(self, token: Token) -> sp.Expr:
        return sp.Float(float(token)) if float(token) else sp.S.Zero

    def _visit_sign(self, operator: Token, operand: Tree) -> sp.Expr:
        return self.visit(operand) * (1 if operator == "+" else -1)

    def _visit_sum(self, *parts: Any) -> sp.Expr:
        return sp.Add(self.visit(parts[0]), *map(self._visit_sign, parts[1::2], parts[2::2]))

    def _visit_product(self, *parts: Any) -> sp.Expr:
        factors = (
            self.visit(part) ** (-1 if operator == "/" else 1) for operator, part in zip(parts[1::2], parts[2::2])
        )
        return sp.Mul(self.visit(parts[0]), *factors)

    def _visit_power(self, base: Tree, exponent: Tree) -> sp.Expr:
        power = self.visit(exponent)
        is_integer = power.is_number and abs(power) <= _MAX_INTEGER_EXPONENT and float(power).is_integer()
        factor, remainder = self.visit(base).as_coeff_Mul()
        return (remainder * (factor if abs(factor) == 1 else sp.Float(factor))) ** (
            sp.Integer(power) if is_integer else power
        )

    def _visit_compare(self, left: Tree, operator: Token, right: Tree) -> sp.Expr:
        return FUNCTIONS["step"]((self.visit(left) - self.visit(right)) * (1 if ">" in operator else -1))

    def _visit_fixed(self, name: Token, _: Tree) -> sp.Expr:
        self.text.fail("only a field can be evaluated at a position, as in u(x=0).", name.start_pos)

    def _differentiate(self, value: sp.Expr, along: Sequence[str], token: Token) -> sp.Expr:
        if len(along) > MAX_ORDER:
            self.text.fail("derivatives go to the fourth order. Name a lower one as a field.", token.start_pos)
        return compute_total_derivative(value, along, self.scope.dependent_axes, MAX_NODES)

    def _visit_subscript(self, inner: Tree, token: Token) -> sp.Expr:
        if (along := split_axes(token[1:], self.scope.axes)) is None:
            self.text.fail(f"{token[1:]!r} is not made of the axes {', '.join(self.scope.axes)}.", token.start_pos)
        return self._differentiate(self.visit(inner), along, token)

    def _visit_name(self, token: Token) -> sp.Expr:
        scope = self.scope
        stem, along = self.scope.split_name(str(token))
        if stem in scope.symbols or stem in scope.axes:
            return self._differentiate(scope.symbols.get(stem, sp.Symbol(stem)), along, token)
        if token in _NAMED_NUMBERS:
            return sp.Float(_NAMED_NUMBERS[token])
        base, _, suffix = stem.rpartition("_")
        if token == "?":
            hint = "Only a forecast learns missing terms. Name an unknown constant or field in [constants]."
        elif token in FUNCTIONS:
            hint = f"It is a function: write {token}(...)."
        elif isinstance(scope.symbols.get(base), Jet) and scope.axes:
            suggestion = format_suggestion(
                str(token), [f"{base}_{axis * order}" for axis in scope.axes for order in (1, 2, 3, 4)]
            )
            hint = f"{suffix!r} is not made of the axes {', '.join(scope.axes)}.{suggestion}"
        else:
            suggestion = format_suggestion(stem, [*(name for name in scope.symbols if name != "?"), *scope.axes, "pi"])
            hint = f'{suggestion.lstrip()} If it is a constant, give it a value or "?" under [constants].'
        self.text.fail(f"unknown symbol {str(token)!r}. {hint}", token.start_pos)

    def _visit_call(self, token: Token, *arguments: Any) -> sp.Expr:
        scope = self.scope
        if scope.split_name(str(token))[0] in scope.symbols:
            value = self._visit_name(token)
            if value.is_number or value.is_Symbol and not isinstance(value, Jet):  # noqa: RUF021
                self.text.fail(f"{token} is a constant. Write a product as {token}*(...).", token.start_pos)
            return evaluate_at_site(value, self._read_site(token, arguments))
        if token == "diff":
            along: list[str] = []
            for part in map(self.visit, arguments[1:]):
                if str(part) not in scope.axes and not (along and part.is_number and float(part) in (1, 2, 3, 4)):
                    self.text.fail("write diff(expression, axis) or diff(expression, axis, order).", token.start_pos)
                along += along[-1:] * (int(part) - 1) if part.is_number else [str(part)]
            return self._differentiate(self.visit(arguments[0]), along, token)
        if token not in (*FUNCTIONS, *OPERATORS):
            suggestion = format_suggestion(str(token), [*FUNCTIONS, *OPERATORS, *scope.symbols])
            self.text.fail(f"unknown function or field {str(token)!r}.{suggestion}", token.start_pos)
        if len(arguments) != (count := 1 + (token in ("atan2", "min", "max"))):
            self.text.fail(f"{token} takes {format_count(count, 'argument')}.", token.start_pos)
        values = list(map(self.visit, arguments))
        if token == "laplace":
            return sp.Add(*(self._differentiate(values[0], (axis, axis), token) for axis in scope.space))
        return FUNCTIONS[token](*values)

    def _read_site(self, token: Token, arguments: Sequence[Any]) -> Site:
        """Return the site of a call such as `u(x=0)`, `u(boundary)`, `u(0)`, `u(x, 0)` or `u(x, t)`."""
        axes = list(self.scope.axes)
        site = {}
        positional_values = []
        for argument in arguments:
            name = argument.children[0] if argument.data in ("name", "fixed") else None
            if argument.data == "name" and name == "boundary":
                return BOUNDARY
            if argument.data == "name" and name in axes:
                axes.remove(name)
                continue
            if not (value := self.visit(argument.children[1] if argument.data == "fixed" else argument)).is_number:
                self.text.fail(
                    f"a coordinate must be a known number. Write a product as {token}*(...).", token.start_pos
                )
            if argument.data != "fixed":
                positional_values.append(float(value))
            elif name in axes:
                axes.remove(name)
                site[str(name)] = float(value)
            elif name == "r" and float(value) == self.scope.radius:
                return BOUNDARY
            else:
                self.text.fail(
                    f"{str(name)!r} is not a free axis.{format_suggestion(str(name), axes)}", argument.meta.start_pos
                )
        if positional_values and not len(positional_values) == len(axes) == 1:
            self.text.fail(f"say which axis is fixed, as in {token}({self.scope.axes[0]}=0).", token.start_pos)
        return tuple((site | dict(zip(axes, positional_values))).items())
