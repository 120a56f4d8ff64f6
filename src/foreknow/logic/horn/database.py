"""Index a program's clauses by their heads, and classify its predicates."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from foreknow.logic.horn.builtin_predicates import INSTANTIATION_TESTS
from foreknow.logic.horn.clauses import Goal, HornClause
from foreknow.logic.horn.terms import Atom, Signature, Term, find_variables, get_signature

FACT = -1
"""The clause index of a fact that was given apart from the program."""


class Definition(NamedTuple):
    """One head of a clause."""

    arguments: tuple[Term, ...]
    clause_index: int
    head_index: int


class ClauseDatabase:
    """The definitions of each predicate.

    Attributes:
        order_dependent: Predicates that reach a builtin, a negation, a compound term or an unbound head variable. Goals
            of the other predicates give the same answers in any order.
        mode_dependent: Predicates that may negate or test a variable that only the caller can bind, so the truth of an
            answer depends on which arguments of the call were bound.
        with_negation: Predicates that reach a negation.
    """

    def __init__(self, clauses: Sequence[HornClause], facts: Iterable[Atom]) -> None:
        self.definitions: dict[Signature, list[Definition]] = {}
        for fact in facts:
            self.definitions.setdefault(get_signature(fact), []).append(Definition(fact[1], FACT, 0))
        self._callers: dict[Signature, set[Signature]] = defaultdict(set)
        for clause_index, clause in enumerate(clauses):
            for head_index, head in enumerate(clause.heads):
                signature = get_signature(head.atom)
                self.definitions.setdefault(signature, []).append(Definition(head.atom[1], clause_index, head_index))
                for goal in (goal for body in clause.bodies for goal in body):
                    self._callers[get_signature(goal.atom)].add(signature)
        self._indexes: dict[tuple[Signature, tuple[int, ...]], dict[tuple[Term, ...] | None, list[Definition]]] = {}
        rules = [(head.atom, body) for clause in clauses for head in clause.heads for body in clause.bodies]
        self.order_dependent = self._add_callers(head for head, body in rules if not self._is_datalog(head, body))
        self.mode_dependent = self._add_callers(head for head, body in rules if self._has_argument_test(head, body))
        self.with_negation = self._add_callers(
            head for head, body in rules if any(goal.is_negated and self.is_defined(goal.atom) for goal in body)
        )

    def is_defined(self, atom: Atom) -> bool:
        return get_signature(atom) in self.definitions

    def is_instantiation_test(self, goal: Goal) -> bool:
        """Whether binding the variables of `goal` before it runs can turn its failure into success, or the reverse."""
        return goal.is_negated or (get_signature(goal.atom) in INSTANTIATION_TESTS and not self.is_defined(goal.atom))

    def _add_callers(self, atoms: Iterable[Atom]) -> set[Signature]:
        """Return the predicates of `atoms` and all that call them, directly or indirectly."""
        signatures = set(map(get_signature, atoms))
        pending = list(signatures)
        while pending:
            callers = self._callers[pending.pop()] - signatures
            signatures |= callers
            pending += callers
        return signatures

    def _is_datalog(self, head: Atom, body: Sequence[Goal]) -> bool:
        terms = [term for goal in body for term in goal.atom[1]]
        return (
            all(self.is_defined(goal.atom) and not goal.is_negated for goal in body)
            and not any(isinstance(term, tuple) for term in (*head[1], *terms))
            and set(find_variables(head[1])) <= set(terms)
        )

    def _has_argument_test(self, head: Atom, body: Sequence[Goal]) -> bool:
        unbound = set(find_variables(head[1]))
        for goal in body:
            variables = set(find_variables(goal.atom[1]))
            if self.is_instantiation_test(goal):
                if unbound & variables:
                    return True
            elif goal.atom[0] == "=" and unbound & variables:
                unbound |= variables
            elif self.is_defined(goal.atom):
                unbound -= variables
        return False

    def find_definitions(self, goal: Atom) -> list[Definition]:
        """Return the definitions that may unify with `goal`, through an index on the positions of its constants."""
        signature = get_signature(goal)
        positions = tuple([position for position, term in enumerate(goal[1]) if isinstance(term, str)])
        if (index := self._indexes.get((signature, positions))) is None:
            index = self._indexes[signature, positions] = {None: []}
            for definition in self.definitions.get(signature, ()):
                key = tuple(definition.arguments[position] for position in positions)
                index.setdefault(None if any(isinstance(term, int) for term in key) else key, []).append(definition)
        return index.get(tuple([goal[1][position] for position in positions]), []) + index[None]
