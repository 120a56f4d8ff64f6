"""Read facts, queries and evidence in the vocabulary of a program, and ground the atoms that they name."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from foreknow.data.sources import Data
from foreknow.errors import DataError, RuleError
from foreknow.inference.compiler.budget import StepBudget
from foreknow.io.atoms import Fact, parse_atom, read_atoms
from foreknow.logic.horn.builtin_predicates import BUILTINS
from foreknow.logic.horn.clauses import Clauses, Goal, QueryStatement, convert_to_goal
from foreknow.logic.horn.grounding import HornGrounder
from foreknow.logic.horn.syntax import parse_goals
from foreknow.logic.horn.terms import NEGATION, Atom, Term, Unifier, format_term, get_signature, is_ground
from foreknow.logic.rules.syntax import RuleSource

_PARSE_CACHE_SIZE = 100_000
_PROLOG_SYNTAX = re.compile(r'["\[]|\(.*\(')
"""A string, a list or a nested term, which `parse_atom` does not preserve."""


class Observation(NamedTuple):
    atom: Atom
    name: str
    truth: bool
    source_location: str


def _find_constants(terms: Iterable[Term]) -> Iterator[str]:
    for term in terms:
        if isinstance(term, str):
            yield term
        elif isinstance(term, tuple):
            yield from _find_constants(term[1])


@lru_cache(_PARSE_CACHE_SIZE)
def _parse_observation(text: str) -> tuple[Atom, bool | None]:
    """Parse a ground atom and its sign, in ProbLog's notation or in that of a file of facts."""
    if _PROLOG_SYNTAX.search(text):
        source = RuleSource(text, "evidence")
        with suppress(RuleError):
            goals = [convert_to_goal(node, {}, source) for node in parse_goals(source)]
            if len(goals) == 1 and is_ground(goals[0].atom[1]):
                return goals[0].atom, not goals[0].is_negated
    fact = parse_atom(text, "evidence")
    return (fact.predicate, fact.arguments), fact.truth


class QueryReader:
    """A checked program with its facts. Every atom that a method returns has been grounded by `grounder`."""

    def __init__(self, sources: Sequence[RuleSource], facts: Data) -> None:
        self.program = program = Clauses(sources)
        goals = [goal for goal, _ in program.references]
        heads = [head for clause in program.clauses for head in clause.heads]
        self._constants = set(_find_constants(goal.atom for goal in (*heads, *goals)))
        used_arities = dict(get_signature(goal.atom) for goal in goals)
        derived_names = {
            head.atom[0]
            for clause in program.clauses
            if clause.annotations or any(clause.bodies)
            for head in clause.heads
        }
        deterministic_facts = []
        observed_facts = []
        for fact in read_atoms(facts):
            if fact.predicate in used_arities and fact.predicate not in program.arities:
                program.arities[fact.predicate].add(used_arities[fact.predicate])
            atom = self._check_atom((fact.predicate, fact.arguments), fact.source_location)
            if fact.truth and fact.predicate not in derived_names:
                deterministic_facts.append(atom)
            else:
                observed_facts.append(fact)
        self._constants.update(_find_constants(deterministic_facts))
        program.load_libraries()
        for goal, source in program.references:
            if get_signature(goal.atom) not in BUILTINS:
                program.check_goal(goal, source)
        self.grounder = HornGrounder(program.clauses, deterministic_facts)
        self._observed_atoms: dict[Atom, tuple[Atom, str]] = {}
        self._stated_evidence = [*self._read_stated_evidence(), *self._observe_facts(observed_facts)]

    def _match_spelling(self, term: Term) -> Term:
        """Return the program's spelling of a constant from outside it, whose text does not tell its type."""
        if not isinstance(term, str):
            return term
        spellings = (term, f'"{term}"', f"'{term}'", term.strip("\"'"), f"{term}.0")
        return next((spelling for spelling in spellings if spelling in self._constants), term)

    def _check_atom(self, atom: Atom, source_location: str) -> Atom:
        if message := self.program.find_undefined_error(*get_signature(atom)):
            raise DataError(f"{source_location}: {message}")
        return atom[0], tuple(map(self._match_spelling, atom[1]))

    def _instantiate(self, statement: QueryStatement) -> Iterator[Goal]:
        goal = self.program.check_goal(statement.goal, statement.source)
        return (goal._replace(atom=(goal.atom[0], answer)) for answer in list(self.grounder.solve(statement.generator)))

    def _read_stated_evidence(self) -> Iterator[Observation]:
        for statement in self.program.evidence:
            for atom, is_negated, location in self._instantiate(statement):
                if not is_ground(atom[1]):
                    raise statement.source.build_error(location, "evidence is an atom without variables.")
                if statement.truth is not None:
                    self.grounder.solve(atom)
                    source_location = f"{statement.source.name}, line {location[0]}"
                    yield Observation(atom, format_term(atom), statement.truth != is_negated, source_location)

    def _observe(self, atom: Atom, truth: bool | None, source_location: str) -> list[Observation]:
        if atom not in self._observed_atoms:
            matched = self._check_atom(atom, source_location)
            self.grounder.solve(matched)
            self._observed_atoms[atom] = (matched, format_term(matched))
        return [] if truth is None else [Observation(*self._observed_atoms[atom], truth, source_location)]

    def _observe_facts(self, facts: Iterable[Fact]) -> Iterator[Observation]:
        for predicate, arguments, truth, source_location in facts:
            yield from self._observe((predicate, arguments), truth, source_location)

    def read_evidence(self, evidence: Data, source_location: str) -> list[Observation]:
        """Return the program's own evidence, and then `evidence`: a dict from atoms to truth values, or facts."""
        if isinstance(evidence, Mapping):
            items = list(evidence.items())
        elif isinstance(evidence, list | tuple) and all(isinstance(item, str) for item in evidence):
            items = [(text, True) for text in evidence]
        else:
            return [*self._stated_evidence, *self._observe_facts(read_atoms(evidence))]
        observations = list(self._stated_evidence)
        for text, value in items:
            atom, sign = _parse_observation(text)
            observations += self._observe(
                atom, None if value is None or sign is None else bool(value) == sign, source_location
            )
        return observations

    def _parse_patterns(self, text: str, source_name: str) -> Iterator[Goal]:
        """Parse comma-separated goals. A predicate's name alone stands for all its atoms."""
        source = RuleSource(text, source_name)
        for node in parse_goals(source):
            goal = convert_to_goal(node, {}, source)
            name, arguments = goal.atom
            for arity in [len(arguments)] if arguments else sorted(self.program.arities.get(name, [0])):
                atom = (name, tuple(map(self._match_spelling, arguments)) or tuple(range(arity)))
                yield self.program.check_goal(goal._replace(atom=atom), source)

    def read_queries(self, texts: Sequence[str] | None) -> dict[str, Atom]:
        """Return the answers to the goals in `texts`, or to the program's own queries, by name."""
        if texts is None:
            goals = [goal for statement in self.program.queries for goal in self._instantiate(statement)]
        else:
            goals = [goal for text in texts for goal in self._parse_patterns(text, "query")]
        queried = {}
        for pattern, is_negated, _ in goals:
            answers = self.grounder.solve(pattern)
            if is_negated:
                queried[NEGATION + format_term(pattern)] = self.grounder.add_negation(pattern)
            elif is_ground(pattern[1]):
                queried[format_term(pattern)] = pattern
            else:
                queried |= sorted((format_term((pattern[0], arguments)), atom) for arguments, atom in answers.items())
        return queried

    def find_choices(self, text: str) -> list[int]:
        """Return the indices of the choices whose heads all match the pattern in `text`. They have the same heads."""
        pattern = next(self._parse_patterns(text, "logits")).atom
        self.grounder.solve(pattern)
        unifier = Unifier(StepBudget(math.inf))
        choices = self.grounder.choices
        indices = [
            index
            for index, choice in enumerate(choices)
            if all(unifier.unify([pattern], [head], {}) for head in choice.heads)
        ]
        if len({tuple(choices[index].heads) for index in indices}) != 1:
            raise DataError(f"logits[{text!r}] must match one probabilistic fact, or all the heads of one disjunction.")
        return indices
