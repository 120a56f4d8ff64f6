"""First-order rules as plain data, once they are checked.

Formulas are the connectives, `atom`, `equal` and `exists`. The sides of `equal` are `value`s and `term`s.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from foreknow.logic.rules.syntax import Node, Rule, RuleSource


class TypedTerm(NamedTuple):
    name: str
    variable: bool
    type: str


class Predicate(NamedTuple):
    name: str
    types: tuple[str, ...]
    result: int | None = None
    """Which argument, if any, has exactly one value for each choice of the others."""
    closed: bool = False
    declared: bool = False

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(type_name for index, type_name in enumerate(self.types) if index != self.result)


class TaskVocabulary(NamedTuple):
    """The predicates and entities of a task, whose rules contain no declarations."""

    predicates: Sequence[Predicate]
    entities: Mapping[str, list[str]]
    expand: Callable[[Node, bool], Node] = lambda call, as_value: call
    """Expands a call that abbreviates another."""


class Formula(NamedTuple):
    """The unit of grounding: a rule, or one of the features among which Alchemy divides its weight."""

    rule: int
    body: Node
    weight_fraction: float


@dataclass
class Theory:
    source: RuleSource
    alchemy: bool
    rules: list[Rule]
    formulas: list[Formula]
    predicates: dict[str, Predicate]
    listed: dict[str, list[str]]
    """The entities of the types whose declaration lists them."""

    def describe(self, rule: int) -> str:
        return f"{self.source.name}, {self.rules[rule]}"


def find_free_variables(node: Node) -> dict[str, str]:
    """Return the type of each free variable."""
    if node.op == "term":
        return {node.value.name: node.value.type} if node.value.variable else {}
    types_by_name = {name: type_name for arg in node.args for name, type_name in find_free_variables(arg).items()}
    return {
        name: type_name for name, type_name in types_by_name.items() if node.op != "exists" or name not in node.value
    }
