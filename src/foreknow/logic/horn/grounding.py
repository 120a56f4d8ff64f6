"""Ground the part of a program that a goal depends on, by tabled top-down resolution (Chen and Warren 1996)."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from foreknow.errors import IntractableError
from foreknow.inference.compiler.budget import BudgetExhaustedError, StepBudget, pause_garbage_collection
from foreknow.logic.horn.arithmetic import UnboundError
from foreknow.logic.horn.builtin_predicates import BUILTINS
from foreknow.logic.horn.clauses import Goal, HornClause
from foreknow.logic.horn.database import FACT, ClauseDatabase
from foreknow.logic.horn.terms import (
    Atom,
    Substitution,
    Term,
    TermError,
    Unifier,
    find_variables,
    get_signature,
    is_ground,
    shift_variables,
)

MAX_STEPS = 2_000_000
"""The budget for one goal, in addition to `STEPS_PER_CLAUSE` for each clause and fact."""
STEPS_PER_CLAUSE = 200
_STEPS_PER_RESOLUTION = 6
_VARIABLE_BLOCK_SIZE = 1 << 32
"""An answer's variables are renamed apart by moving them to a new block of numbers."""


class Derivation(NamedTuple):
    """A ground clause body. Atoms that hold in every world are omitted from `positive`."""

    positive: tuple[Atom, ...]
    negative: tuple[Atom, ...]
    choice: tuple[int, int] | None
    """The index of a choice, and the index of the head that it must select."""
    clause_index: int


class Choice(NamedTuple):
    """An instance of a probabilistic clause, which selects one of its heads or none."""

    clause_index: int
    heads: list[Atom]
    probabilities: list[float]


@dataclass(slots=True)
class _AnswerTable:
    """The answers to one goal, and the frames that are suspended on it."""

    goal: Atom
    answer_name: str
    """The predicate name under which the derivations of the answers are stored."""
    answers: dict[tuple[Term, ...], Atom] = field(default_factory=dict)
    consumers: list["_Frame"] = field(default_factory=list)
    disjunction: Atom | None = None
    """The atom that holds if any answer does. It is created when the goal is negated."""


class _Frame(NamedTuple):
    """A partly resolved clause body, with `goals` remaining."""

    table: _AnswerTable
    clause_index: int
    head_index: int
    goals: tuple[Goal, ...]
    bindings: Substitution
    positive: tuple[Atom, ...]
    negative: tuple[Atom, ...]

    def advance(
        self, bindings: Substitution, positive: tuple[Atom, ...] = (), negative: tuple[Atom, ...] = ()
    ) -> "_Frame":
        """Return the frame that follows the success of the first goal."""
        return _Frame(*self[:3], self.goals[1:], bindings, self.positive + positive, self.negative + negative)

    def move_to_front(self, index: int) -> "_Frame":
        return (
            self._replace(goals=(self.goals[index], *self.goals[:index], *self.goals[index + 1 :])) if index else self
        )


class HornGrounder:
    """A ground program that grows with each call of `solve`. Goals run from left to right, as in ProbLog."""

    def __init__(self, clauses: Sequence[HornClause], facts: Sequence[Atom]) -> None:
        self.clauses = clauses
        self.derivations: dict[Atom, list[Derivation]] = {}
        self.choices: list[Choice] = []
        self._database = ClauseDatabase(clauses, facts)
        self._max_steps = MAX_STEPS + STEPS_PER_CLAUSE * (len(clauses) + len(facts))
        self._budget = StepBudget(self._max_steps)
        self._unifier = Unifier(self._budget)
        self._tables: dict[Atom, _AnswerTable] = {}
        self._agenda: deque[_Frame] = deque()
        self._negations: list[tuple[_Frame, _AnswerTable]] = []
        self._certain_atoms: set[Atom] = set()
        self._derivation_keys: set[tuple[object, ...]] = set()
        self._choice_indices: dict[tuple[int, tuple[Term, ...]], int] = {}
        self._last_variable = 0

    @pause_garbage_collection()
    def solve(self, goal: Atom) -> dict[tuple[Term, ...], Atom]:
        """Return the arguments of each answer to `goal`, with the atom in `derivations` that gives its truth."""
        self._budget.remaining_steps = self._max_steps
        frame = None
        try:
            table = self._get_table(goal, {})
            while self._agenda or self._negations:
                if self._agenda:
                    self._resolve_frame(frame := self._agenda.popleft())
                else:
                    frame, negated_table = self._negations.pop()
                    self._resume_negation(frame, negated_table)
        except BaseException as error:
            # The derivations found so far remain valid, but the tables are incomplete.
            self._tables.clear()
            self._agenda.clear()
            self._negations.clear()
            clause = self.clauses[frame.clause_index] if frame and frame.clause_index != FACT else None
            if isinstance(error, TermError) and frame and clause:
                raise clause.source.build_error((frame.goals or clause.heads)[0].location, str(error)) from None
            if isinstance(error, BudgetExhaustedError | TermError):
                raise IntractableError(
                    f"{clause or goal[0]}\nGrounding exceeded the limit of {self._max_steps:,} steps. "
                    "Bound the recursion, or replace variables of the query with constants."
                ) from None
            raise
        return table.answers

    def add_negation(self, goal: Atom) -> Atom:
        """Return an atom that holds if `goal`, which must have been solved, has no true answer."""
        disjunction = self._get_disjunction(self._get_table(goal, {}))
        negation = (f"{disjunction[0]}\nnot", disjunction[1])
        self._add_derivation(negation, Derivation((), (disjunction,), None, FACT))
        return negation

    def _get_table(self, atom: Atom, bindings: Substitution) -> _AnswerTable:
        """Return the table of `atom` under `bindings`. For a new table, schedule the clauses that match it."""
        renaming: dict[int, int] = {}
        goal = (atom[0], self._unifier.resolve(atom[1], bindings, renaming))
        if (table := self._tables.get(goal)) is None:
            is_shared = not renaming or get_signature(goal) not in self._database.mode_dependent
            table = self._tables[goal] = _AnswerTable(goal, goal[0] if is_shared else f"{goal[0]}\n{goal[1]}")
            definitions = self._database.find_definitions(goal)
            self._budget.subtract(_STEPS_PER_RESOLUTION + 2 * len(definitions))
            for arguments, clause_index, head_index in definitions:
                head_bindings: Substitution = {}
                if self._unifier.unify(arguments, goal[1], head_bindings):
                    for body in [()] if clause_index == FACT else self.clauses[clause_index].bodies:
                        self._schedule(_Frame(table, clause_index, head_index, body, head_bindings, (), ()))
        return table

    def _schedule(self, frame: _Frame) -> None:
        self._budget.subtract(_STEPS_PER_RESOLUTION + len(frame.bindings) / 8)
        self._agenda.append(frame)

    def _resolve_frame(self, frame: _Frame) -> None:
        """Resolve the first goal that can run. Arithmetic on unbound variables waits for the goals after it."""
        if not frame.goals:
            self._complete_frame(frame)
            return
        try:
            self._call_goal(frame.move_to_front(self._select_goal(frame)))
        except UnboundError:
            for index, goal in enumerate(frame.goals[1:], 1):
                if not self._database.is_instantiation_test(goal):
                    with suppress(UnboundError):
                        self._call_goal(frame.move_to_front(index))
                        return
            raise

    def _select_goal(self, frame: _Frame) -> int:
        """Among leading goals whose order does not matter, return the index of the first with a bound argument."""
        for index, (atom, is_negated, _) in enumerate(frame.goals if frame.goals[1:] else ()):
            if (
                is_negated
                or not self._database.is_defined(atom)
                or get_signature(atom) in self._database.order_dependent
            ):
                break
            if not atom[1] or not all(isinstance(term, int) for term in self._unifier.resolve(atom[1], frame.bindings)):
                return index
        return 0

    def _call_goal(self, frame: _Frame) -> None:
        atom, is_negated, _ = frame.goals[0]
        if not self._database.is_defined(atom) and get_signature(atom) in BUILTINS:
            solutions = self._solve_builtin(atom, frame.bindings)
            if is_negated:
                solutions = iter([frame.bindings] if next(solutions, None) is None else [])
            for bindings in solutions:
                self._schedule(frame.advance(bindings))
        elif is_negated:
            self._negations.append((frame, self._get_table(atom, frame.bindings)))
        else:
            table = self._get_table(atom, frame.bindings)
            table.consumers.append(frame)
            for answer in table.answers.values():
                self._consume_answer(frame, answer)

    def _solve_builtin(self, atom: Atom, bindings: Substitution) -> Iterator[Substitution]:
        arguments = self._unifier.resolve(atom[1], bindings)
        for solution in BUILTINS[get_signature(atom)](*arguments):
            self._budget.subtract(_STEPS_PER_RESOLUTION)
            if self._unifier.unify(arguments, solution, extended := bindings.copy()):
                yield extended

    def _consume_answer(self, frame: _Frame, answer: Atom) -> None:
        arguments = answer[1]
        if not is_ground(arguments):
            self._last_variable += _VARIABLE_BLOCK_SIZE
            arguments = shift_variables(arguments, self._last_variable)
        self._unifier.unify(frame.goals[0].atom[1], arguments, bindings := frame.bindings.copy())
        self._schedule(frame.advance(bindings, () if answer in self._certain_atoms else (answer,)))

    def _resume_negation(self, frame: _Frame, table: _AnswerTable) -> None:
        """Continue past a negated goal, unless it holds in every world.

        The agenda is empty, so `table` is complete unless its predicate reaches a negation.
        """
        if not table.answers and get_signature(table.goal) not in self._database.with_negation:
            self._schedule(frame.advance(frame.bindings))
            return
        if (disjunction := self._get_disjunction(table)) not in self._certain_atoms:
            self._schedule(frame.advance(frame.bindings, negative=(disjunction,)))

    def _get_disjunction(self, table: _AnswerTable) -> Atom:
        if table.disjunction is None:
            table.disjunction = table.goal if is_ground(table.goal[1]) else (f"{table.goal[0]}\nany", table.goal[1])
            for answer in table.answers.values():
                self._add_disjunct(table, answer)
        return table.disjunction

    def _add_disjunct(self, table: _AnswerTable, answer: Atom) -> None:
        if table.disjunction and table.disjunction != answer:
            positive = () if answer in self._certain_atoms else (answer,)
            self._add_derivation(table.disjunction, Derivation(positive, (), None, FACT))

    def _add_derivation(self, atom: Atom, derivation: Derivation) -> None:
        positive, negative, choice, _ = derivation
        key = (atom, choice, negative, frozenset(positive) if positive[1:] else positive)
        if atom in self._certain_atoms or key in self._derivation_keys:
            return
        if positive or negative or choice:
            self._derivation_keys.add(key)
            self.derivations.setdefault(atom, []).append(derivation)
        else:
            self._certain_atoms.add(atom)
            self.derivations[atom] = [derivation]

    def _complete_frame(self, frame: _Frame) -> None:
        """Record the derivation of a frame without goals, and pass a new answer to the consumers of its table."""
        table = frame.table
        answer = (table.answer_name, self._unifier.resolve(table.goal[1], frame.bindings, {}))
        is_probabilistic = frame.clause_index != FACT and self.clauses[frame.clause_index].annotations
        choice = (self._get_choice_index(frame), frame.head_index) if is_probabilistic else None
        self._add_derivation(answer, Derivation(frame.positive, frame.negative, choice, frame.clause_index))
        if answer[1] not in table.answers:
            table.answers[answer[1]] = answer
            self._add_disjunct(table, answer)
            for consumer in table.consumers:
                self._consume_answer(consumer, answer)

    def _get_choice_index(self, frame: _Frame) -> int:
        """Each binding of all the variables of a probabilistic clause is an independent choice."""
        clause = self.clauses[frame.clause_index]
        values = self._unifier.resolve(range(len(clause.variables)), frame.bindings, {})
        if (frame.clause_index, values) not in self._choice_indices:
            self._budget.subtract(2 * _STEPS_PER_RESOLUTION * len(clause.heads))
            for head in clause.heads:
                if unbound := [index for index in find_variables(head.atom[1]) if not is_ground([values[index]])]:
                    name = list(clause.variables)[unbound[0]].split()[0]
                    message = f"{name} is not bound. Put it in a predicate of the body that is not negated."
                    raise clause.source.build_error(head.location, message)
            heads = [(head.atom[0], self._unifier.resolve(head.atom[1], frame.bindings)) for head in clause.heads]
            terms = self._unifier.resolve((annotation.term for annotation in clause.annotations), frame.bindings)
            self.choices.append(Choice(frame.clause_index, heads, clause.compute_probabilities(terms)))
            self._choice_indices[frame.clause_index, values] = len(self.choices) - 1
        return self._choice_indices[frame.clause_index, values]
