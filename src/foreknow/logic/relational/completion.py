"""Score candidate facts with first-order rules, for a graph whose facts are true but incomplete.

A new fact r(h, t) gains λ for each clause instance that it alone would make true, and loses λ for each that it would
make false. An instance that some other unknown fact could still satisfy is not false.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np

from foreknow.data.facts import Facts
from foreknow.errors import IntractableError, format_count, warn
from foreknow.logic.relational.checker import read_theory
from foreknow.logic.relational.grounding import MAX_INSTANCES
from foreknow.logic.relational.normal_form import ConversionError, convert_to_clauses
from foreknow.logic.relational.theory import Predicate, TaskVocabulary, find_free_variables
from foreknow.logic.rules.syntax import RuleSource
from foreknow.numerics.joins import Bindings, find_distinct_rows, lookup_rows

Ends = tuple[str | int, ...]
Atom = tuple[int, Ends]
_ROW = "#"


class CompletionClause(NamedTuple):
    """Violated where all `premises` hold, no `conclusions` do, and each pair of `tests` has its stated equality."""

    rule: int
    premises: list[Atom]
    conclusions: list[Atom]
    tests: list[tuple[Ends, bool]]
    names: list[str]


class Votes(NamedTuple):
    """One entry for each instance that a tail for the query in some row would make true (+1) or false (−1)."""

    rules: np.ndarray
    rows: np.ndarray
    tails: np.ndarray
    signs: np.ndarray


class Completion:
    def __init__(self, source: RuleSource, facts: Facts) -> None:
        predicates = [Predicate(name, ("entity", "entity"), declared=True) for name in facts.relations]
        self.theory = read_theory(source, False, TaskVocabulary(predicates, {"entity": facts.entities}))
        self.rules = self.theory.rules
        self._facts = facts
        self._clauses = list(self._build_clauses())
        self._tables = [facts.triples[facts.triples[:, 1] == index][:, ::2] for index in range(len(facts.relations))]
        self.entailed = self._compute_closure()
        """`(facts, 3)`: what follows from the facts by hard rules."""

    def _build_clauses(self) -> Iterator[CompletionClause]:
        numbers = {name: index for index, name in enumerate(self._facts.entities)}
        for rule, body, _ in self.theory.formulas:
            location = (self.rules[rule].line, 1)
            if body.has_operator("exists", "count"):
                raise self.theory.source.build_error(location, "a rule for 'link' holds neither 'exists' nor a count.")
            try:
                parts = convert_to_clauses(body)
            except ConversionError as error:
                raise self.theory.source.build_error(location, str(error)) from None
            for part in parts:
                clause = CompletionClause(rule, [], [], [], list(find_free_variables(part)))
                for literal in part.args:
                    atom = literal.args[0] if (is_negated := literal.op == "not") else literal
                    ends = tuple(t.value.name if t.value.variable else numbers[t.value.name] for t in atom.args)
                    if atom.op == "equal":
                        clause.tests.append((ends, is_negated))
                    else:
                        (clause.premises if is_negated else clause.conclusions).append(
                            (self._facts.relations.index(atom.value), ends)
                        )
                yield clause

    def _enumerate_instances(
        self,
        clause: CompletionClause,
        start: Bindings,
        tables: Sequence[tuple[Ends, np.ndarray]],
        absent_atoms: Sequence[Atom],
    ) -> Bindings:
        def check(count: float) -> None:
            if count > MAX_INSTANCES:
                raise IntractableError(
                    f"{self.theory.describe(clause.rule)}\nThis rule needs {count:,.0f} instances at once, and the "
                    f"limit is {MAX_INSTANCES:,}. Tie its variables with a relation that has fewer facts."
                )

        bindings = start.join_all(tables, check).extend_to_domains(
            dict.fromkeys(clause.names, len(self._facts.entities)), check
        )
        valid_mask = np.ones(len(bindings.rows), dtype=bool)
        for ends, equal in clause.tests:
            valid_mask &= np.equal(*bindings.fill(ends).T) == equal
        for relation, ends in absent_atoms:
            valid_mask &= (
                lookup_rows(bindings.fill(ends), self._tables[relation], np.ones(len(self._tables[relation])), 0) == 0
            )
        return bindings._replace(rows=bindings.rows[valid_mask])

    def _get_tables(self, atoms: Sequence[Atom]) -> list[tuple[Ends, np.ndarray]]:
        return [(ends, self._tables[relation]) for relation, ends in atoms]

    def _compute_closure(self) -> np.ndarray:
        hard = [c for c in self._clauses if self.rules[c.rule].is_hard]
        added = [self._facts.triples[:0]]
        size = 0
        while size < len(added):
            size = len(added)
            for clause in (clause for clause in hard if len(clause.conclusions) == 1):
                relation, ends = clause.conclusions[0]
                if len(
                    new := self._enumerate_instances(
                        clause, Bindings(), self._get_tables(clause.premises), clause.conclusions
                    ).fill(ends)
                ):
                    new = new[find_distinct_rows(new)[0]]
                    self._tables[relation] = np.concatenate([self._tables[relation], new])
                    added.append(np.insert(new, 1, relation, axis=1))
        for clause in (clause for clause in hard if not clause.conclusions):
            names, rows = self._enumerate_instances(clause, Bindings(), self._get_tables(clause.premises), ())
            if len(rows):
                where = ", ".join(f"{name} = {self._facts.entities[index]}" for name, index in zip(names, rows[0]))
                warn(
                    f"The facts break a hard rule {format_count(len(rows), 'time')}, as at {where}:\n  "
                    f"{self.theory.describe(clause.rule)}"
                )
        return np.concatenate(added)

    def _enumerate_matches(
        self, clause: CompletionClause
    ) -> Iterator[tuple[Sequence[Atom], Sequence[Atom], Sequence[Atom], int]]:
        """Yield the atoms that match a new fact, those that must be known, those that must not, and the sign."""
        if len(clause.conclusions) == 1 or not self.rules[clause.rule].is_hard:
            yield from (
                ([atom], clause.premises, [o for o in clause.conclusions if o != atom], 1)
                for atom in clause.conclusions
            )
        for atoms in chain(*(combinations(clause.premises, size) for size in (1, 2, 3) if not clause.conclusions)):
            if len({relation for relation, _ in atoms}) == 1:
                yield atoms, [other for other in clause.premises if other not in atoms], (), -1

    def count_votes(self, queries: np.ndarray) -> Votes:
        """For queries `(queries, 2)` of a head and a relation, where relation r's inverse is `relations + r`."""
        vote_blocks = [np.zeros((4, 0), dtype=np.int64)]
        identity_table = np.arange(len(self._facts.entities)).repeat(2).reshape(-1, 2)
        for clause in self._clauses:
            for atoms, premises, absent_atoms, sign in self._enumerate_matches(clause):
                for head_position in (0, 1):
                    if not len(
                        rows := np.flatnonzero(queries[:, 1] == atoms[0][0] + head_position * len(self._tables))
                    ):
                        continue
                    tail = atoms[0][1][1 - head_position]
                    heads = np.c_[rows, queries[rows, 0]]
                    tables = [((_ROW, ends[head_position]), heads) for _, ends in atoms] + self._get_tables(premises)
                    tables += [((tail, ends[1 - head_position]), identity_table) for _, ends in atoms[1:]]
                    pairs = self._enumerate_instances(clause, Bindings((_ROW,), rows[:, None]), tables, absent_atoms)
                    vote_blocks.append(pairs.fill((clause.rule, _ROW, tail, sign)).T)
        return Votes(*np.concatenate(vote_blocks, axis=1))
