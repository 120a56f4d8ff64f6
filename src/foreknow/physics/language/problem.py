"""A validated problem: equations, conditions, unknowns and sensors on a domain."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import sympy as sp
from lark import Tree

from foreknow.data.sources import Knowledge
from foreknow.errors import format_suggestion
from foreknow.physics.geometry.domain import Domain
from foreknow.physics.language.conditions import Statement, expand_condition
from foreknow.physics.language.declarations import (
    TIME_AXIS_NAMES,
    Unknown,
    list_names,
    read_disc,
    read_domain,
    read_scope,
)
from foreknow.physics.language.parser import EquationText
from foreknow.physics.language.scope import EquationScope
from foreknow.physics.language.source import ProblemSource
from foreknow.physics.language.symbols import NORMAL, collect_jets, collect_names, isolate_jet


class ConservedQuantity(NamedTuple):
    """A quantity that is constant in time."""

    expression: sp.Expr
    is_integral: bool
    """Whether the quantity is the expression's integral over space."""
    text: EquationText


@dataclass(frozen=True)
class Problem:
    source: ProblemSource
    scope: EquationScope
    domain: Domain
    fields: tuple[str, ...]
    unknowns: dict[str, Unknown]
    equations: tuple[Statement, ...]
    conditions: tuple[Statement, ...]
    conserved: tuple[ConservedQuantity, ...]
    sensors: dict[str, sp.Expr]
    """The expression that each measurement column observes."""
    inputs: tuple[str, ...]
    """The measurement columns that equations or conditions use as known functions."""

    @property
    def constants(self) -> list[str]:
        """The names of the unknown constants."""
        return [name for name, unknown in self.unknowns.items() if not unknown.of]

    @property
    def coefficients(self) -> list[str]:
        """The names of the unknown coefficient fields."""
        return [name for name, unknown in self.unknowns.items() if unknown.of]

    def get_order(self, field: str, axis: str) -> int:
        """Return the highest order of the derivatives of `field` along `axis` in the equations."""
        equation_jets = collect_jets(*(equation.expression for equation in self.equations))
        return max((jet.along.count(axis) for jet in equation_jets if jet.field == field), default=0)


def _read_equation(text: EquationText, scope: EquationScope) -> Statement:
    expression = scope.read_expression(text)
    if not collect_jets(expression):
        text.fail(f"this equation holds no field. Write a derivative as u_{scope.axes[0]}, or list the `fields`.")
    if any(jet.site or NORMAL in set(jet.along) - set(scope.axes) for jet in collect_jets(expression)):
        text.fail("an equation holds everywhere. A statement about one position belongs under `conditions`.")
    return Statement(expression, text)


def _read_conserved_quantity(text: EquationText, scope: EquationScope) -> ConservedQuantity:
    tree = text.parse()
    inner = tree.children[0]
    integral = inner.data == "call" and inner.children[0] == "integral"
    expression = scope.read_expression(text, Tree("start", inner.children[1:2]) if integral else tree)
    if len(tree.children) > 1 or not collect_jets(expression) or integral != (len(scope.axes) > 1):
        text.fail("a conserved quantity is an expression of the fields, inside integral(...) if they vary in space.")
    return ConservedQuantity(expression, integral, text)


def _infer_sensor_expression(column: str, scope: EquationScope, fields: list[str]) -> str | None:
    """Return the expression that a column name denotes: `u`, `u_x`, `u(x=0.5)`, or with one field `x=0.5` or `0.5`."""
    if scope.split_name(column.partition("(")[0].strip())[0] in (*fields, *scope.dependent_axes):
        return column
    position = re.fullmatch(r"(?:(\w+) ?= ?)?([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", column)
    is_unambiguous = (
        position and len(fields) == len(scope.space) == 1 < len(scope.axes) and position[1] in (None, *scope.space)
    )
    return f"{fields[0]}({scope.space[0]}={position[2]})" if position and is_unambiguous else None


def read_problem(problem: Knowledge, columns: Collection[str] = (), is_dynamic: bool = False) -> Problem:
    """Parse and validate a problem.

    Args:
        problem: Knowledgething that `Source.of` accepts.
        columns: The column names of the measurements.
        dynamic: Whether time is unbounded, and `?` and `noise` are allowed, as in a forecast or an SDE.

    Raises:
        EquationError: The problem is invalid.
    """
    source = ProblemSource.from_input(problem)
    disc = read_disc(source)
    axes = source.axes
    if is_dynamic and not any(axis.lower() in TIME_AXIS_NAMES for axis in axes):
        axes.insert(0, "t")
    if not axes:
        source.locate_key("domain").fail(
            "the domain is missing. Add [domain], with a line such as t = [0, 1] for each axis."
        )
    scope, fields, unknowns = read_scope(source, axes, columns, is_dynamic)
    domain = read_domain(source, scope, disc)
    conditions = []
    equations = tuple(_read_equation(text, scope) for text in source.list_texts("equations"))
    sensors = {
        name: scope.read_expression(source.locate(str(text))) for name, text in source.entries["sensors"].items()
    }
    for name in columns:
        if name not in sensors and (sensor_text := _infer_sensor_expression(name, scope, fields)):
            sensors[name] = scope.read_expression(EquationText(sensor_text, f"The column {name!r}"))
    for text in source.list_texts("conditions"):
        tree = text.parse()
        if list_names(tree)[:1] == ["periodic"] and tree.children[0].data == "call":
            for axis in list_names(tree)[1:] or [""]:
                if axis not in domain.bounds or axis in domain.disc:
                    text.fail(f"{axis!r} is not an axis of the box.{format_suggestion(axis, axes)}")
            domain = replace(domain, periodic=(*domain.periodic, *list_names(tree)[1:]))
        elif (
            (pair := isolate_jet(expression := scope.read_expression(text, tree)))
            and pair[0].site
            and str(pair[1]) in columns
        ):
            sensors[str(pair[1])] = pair[0]
        else:
            conditions.append((expression, text))
    expanded_conditions = tuple(
        condition for pair in conditions for condition in expand_condition(*pair, domain, scope)
    )
    used = collect_names(*(statement.expression for statement in (*equations, *expanded_conditions)))
    inputs = tuple(name for name in columns if name in used and name not in (*axes, *fields, *unknowns))
    conserved = tuple(_read_conserved_quantity(text, scope) for text in source.list_texts("conserved"))
    for name in unknowns.keys() - used - collect_names(*sensors.values()):
        source.locate_key(name).fail(f"{name} is unknown, but no equation, condition or sensor holds it.")
    return Problem(
        source, scope, domain, tuple(fields), unknowns, equations, expanded_conditions, conserved, sensors, inputs
    )
