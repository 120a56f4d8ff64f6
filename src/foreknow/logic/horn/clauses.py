"""Convert syntax trees to clauses whose bodies are conjunctions of literals."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, product
from typing import NamedTuple

from foreknow.errors import format_count, format_suggestion
from foreknow.logic.horn.arithmetic import evaluate
from foreknow.logic.horn.builtin_predicates import BUILTINS, LISTS_LIBRARY, UNSUPPORTED_NAME
from foreknow.logic.horn.syntax import convert_to_term, parse_program
from foreknow.logic.horn.terms import Atom, Term, TermError, format_term, get_signature, is_ground
from foreknow.logic.rules.syntax import Node, RuleSource, format_rule

Location = tuple[int, int]
_MAX_BODY_COUNT = 1000
_SUM_TOLERANCE = 1e-6
_MIN_REMAINDER = 1e-12
_LISTS_DIRECTIVE = ("use_module", (("library", ("lists",)),))


class Goal(NamedTuple):
    atom: Atom
    is_negated: bool
    location: Location


class Annotation(NamedTuple):
    """The probability of a head. If `is_learned`, `term` is its initial value, or a variable if it has none."""

    term: Term
    is_learned: bool
    location: Location


class HornClause(NamedTuple):
    heads: list[Goal]
    annotations: list[Annotation]
    """One for each head, or none for a deterministic clause."""
    bodies: list[tuple[Goal, ...]]
    """The body in disjunctive normal form."""
    variables: dict[str, int]
    source: RuleSource

    def __str__(self) -> str:
        line = self.heads[0].location[0]
        return f"{self.source.name}, {format_rule(line, self.source.text.split('\n', line)[line - 1].strip())}"

    def compute_probabilities(self, terms: Sequence[Term]) -> list[float]:
        """Return the probability of each head, which is NaN if it is learned, and then 1 minus the sum of the others.

        `terms` are those of `annotations`, with their variables bound.
        """
        probabilities = [
            math.nan if annotation.is_learned else self.evaluate_probability(term, annotation.location)
            for term, annotation in zip(terms, self.annotations)
        ]
        if (total := math.fsum(value for value in probabilities if not math.isnan(value))) > 1 + _SUM_TOLERANCE:
            message = f"these probabilities sum to {total:g}, which is more than 1."
            raise self.source.build_error(self.annotations[0].location, message)
        return [*probabilities, 1 - total if total < 1 - _MIN_REMAINDER else 0.0]

    def evaluate_probability(self, term: Term, location: Location) -> float:
        try:
            value = evaluate(term)
        except TermError as error:
            raise self.source.build_error(location, str(error)) from None
        if not 0 <= value <= 1:
            raise self.source.build_error(
                location, f"a probability lies between 0 and 1, and {str(value)[:20]} does not."
            )
        return float(value)


class QueryStatement(NamedTuple):
    """A `query` or `evidence` statement. It applies to `goal` once for each answer of `generator`."""

    goal: Goal
    truth: bool | None
    """The observed value, for evidence."""
    generator: Atom
    source: RuleSource


def convert_to_goal(node: Node, variables: dict[str, int], source: RuleSource) -> Goal:
    """Convert a possibly negated atom."""
    if node.op == "not":
        goal = convert_to_goal(node.args[0], variables, source)
        return goal._replace(is_negated=not goal.is_negated)
    if node.op not in ("call", "constant"):
        hint = "Calling a variable is not supported" if node.op == "variable" else "Its name starts in lower case"
        raise source.build_error(node.position, f"a predicate is needed here, such as smokes(X). {hint}.")
    return Goal((node.value, tuple(convert_to_term(arg, variables, source) for arg in node.args)), False, node.position)


class Clauses:
    """A program: its clauses, and the evidence and queries that it states.

    The name of an auxiliary predicate, which stands for a negated compound goal or for the body of a statement,
    contains a line break, so that it cannot collide with a name in the program.
    """

    def __init__(self, sources: Sequence[RuleSource]) -> None:
        self.clauses: list[HornClause] = []
        self.evidence: list[QueryStatement] = []
        self.queries: list[QueryStatement] = []
        self.arities: dict[str, set[int]] = defaultdict(set)
        self.references: list[tuple[Goal, RuleSource]] = []
        self.uses_lists_library = False
        for self._source in sources:
            for head, body in parse_program(self._source):
                self._add_statement(head, body)

    def load_libraries(self) -> None:
        """Add the imported library predicates, except those that the program or its facts define."""
        if self.uses_lists_library:
            self._source = RuleSource(LISTS_LIBRARY, "library(lists)")
            defined = {(name, arity) for name, arities in self.arities.items() for arity in arities}
            for head, body in parse_program(self._source):
                if head and (head.value, len(head.args)) not in defined:
                    self._add_statement(head, body)

    def check_goal(self, goal: Goal, source: RuleSource) -> Goal:
        if message := self.find_undefined_error(*get_signature(goal.atom)):
            raise source.build_error(goal.location, message)
        return goal

    def find_undefined_error(self, name: str, arity: int) -> str:
        """Return an error message if no clause defines the predicate, and otherwise an empty string."""
        if name in self.arities:
            expected = format_count(min(self.arities[name]), "argument")
            return "" if arity in self.arities[name] else f"{name!r} takes {expected}, not {arity}."
        if UNSUPPORTED_NAME.fullmatch(name) or (name, arity) in BUILTINS:
            return f"the builtin {name}/{arity} is not supported here, and no clause defines it."
        if f"\n{name}(" in LISTS_LIBRARY:
            return f"no clause defines {name!r}. To import it, add :- use_module(library(lists))."
        user_predicates = [known for known in self.arities if "\n" not in known]
        return f"no clause defines {name!r}.{format_suggestion(name, user_predicates)}"

    def _add_statement(self, head: Node | None, body: Node | None) -> None:
        source = self._source
        if head is None:
            assert body is not None
            if (directive := convert_to_term(body, {}, source)) != _LISTS_DIRECTIVE:
                message = f"the directive {format_term(directive)[:60]} is not supported."
                raise source.build_error(
                    body.position, f"{message} The only supported one is {format_term(_LISTS_DIRECTIVE)}."
                )
            self.uses_lists_library = True
        elif head.op == "call" and head.value == "query":
            self.queries += (self._build_statement(argument, None, body) for argument in head.args)
        elif head.op == "call" and head.value == "evidence":
            truth = convert_to_term(head.args[1], {}, source) if head.args[1:] else "true"
            if truth not in ("true", "false", "none") or head.args[2:]:
                raise source.build_error(
                    head.position, "evidence is an atom without variables, and then true or false."
                )
            self.evidence.append(
                self._build_statement(head.args[0], None if truth == "none" else truth == "true", body)
            )
        else:
            heads = head.args if head.op == "or" else [head]
            annotations = [node.args[0] for node in heads if node.op == "annotated"]
            if len(heads) > max(len(annotations), 1):
                raise source.build_error(
                    head.position, "each head of a disjunction needs a probability, as in 0.3::a; 0.7::b."
                )
            self._add_clause([node.args[1] if annotations else node for node in heads], annotations, body)

    def _build_statement(self, node: Node, truth: bool | None, body: Node | None) -> QueryStatement:
        goal = convert_to_goal(node, {}, self._source)
        self.references.append((goal, self._source))
        while node.op == "not":
            node = node.args[0]
        generator = (self._add_auxiliary_clause(node.args, body, node.position).value, goal.atom[1])
        return QueryStatement(goal, truth, generator, self._source)

    def _add_auxiliary_clause(self, arguments: Sequence[Node], body: Node | None, location: Location) -> Node:
        head = Node("call", tuple(arguments), f"goal\n{len(self.clauses)} {location}", location)
        self._add_clause([head], [], body)
        return head

    def _add_clause(self, heads: list[Node], annotations: list[Node], body: Node | None) -> None:
        source = self._source
        variables: dict[str, int] = {}
        if negated := [head for head in heads if head.op == "not"]:
            raise source.build_error(
                negated[0].position, "a negated head is not supported. Negate its causes in the bodies."
            )
        clause = HornClause(
            [convert_to_goal(head, variables, source) for head in heads],
            [self._convert_annotation(node, variables) for node in annotations],
            list(map(tuple, self._convert_body(body, variables))) if body else [()],
            variables,
            source,
        )
        self.clauses.append(clause)
        if is_ground(annotation.term for annotation in clause.annotations if not annotation.is_learned):
            clause.compute_probabilities([annotation.term for annotation in clause.annotations])
        for head in heads:
            self.arities[head.value].add(len(head.args))

    def _convert_annotation(self, node: Node, variables: dict[str, int]) -> Annotation:
        if node.op != "call" or node.value != "t":
            return Annotation(convert_to_term(node, variables, self._source), False, node.position)
        if node.args[1:]:
            raise self._source.build_error(
                node.position, "a learned probability for each value, as in t(_, X), is not supported."
            )
        return Annotation(convert_to_term(node.args[0], {}, self._source), True, node.position)

    def _convert_body(self, node: Node, variables: dict[str, int]) -> list[list[Goal]]:
        """Return the disjunctive normal form of `node`, with the goals of each conjunction in source order."""
        if node.op == "constant" and node.value in ("true", "false", "fail"):
            return [[]] if node.value == "true" else []
        if node.op in ("and", "or"):
            operands = [self._convert_body(argument, variables) for argument in node.args]
            if node.op == "or":
                return list(chain(*operands))
            if math.prod(map(len, operands)) > _MAX_BODY_COUNT:
                raise self._source.build_error(
                    node.position, f"this body has over {_MAX_BODY_COUNT:,} alternatives. Split it."
                )
            return [list(chain(*choice)) for choice in product(*operands)]
        if node.op == "not" and (node.args[0].op != "call" and node.args[0].value in (None, "true", "false", "fail")):
            arguments = {part.value: part for part in node.walk() if part.op == "variable"}
            node = node._replace(
                args=(self._add_auxiliary_clause(list(arguments.values()), node.args[0], node.position),)
            )
        goal = convert_to_goal(node, variables, self._source)
        if get_signature(goal.atom) == ("\\=", 2):
            goal = Goal(("=", goal.atom[1]), not goal.is_negated, goal.location)
        self.references.append((goal, self._source))
        return [[goal]]
