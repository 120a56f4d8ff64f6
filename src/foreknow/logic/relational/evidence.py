"""Facts as arrays of entity indices, checked against a theory."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from foreknow.errors import ContradictionError, DataError, format_count, format_suggestion, format_truncated, warn
from foreknow.io.atoms import Fact, format_atom
from foreknow.logic.relational.theory import Predicate, Theory
from foreknow.numerics.joins import find_distinct_rows

UNKNOWN = -1
_MIN_ENTITY_SIMILARITY = 0.5
_MIN_SIMILARITY = 0.7
_MIN_TYPO_SIMILARITY = 0.8


class KnownAtoms(NamedTuple):
    """The inputs `(facts, inputs)` of one predicate, each row once, and its value there: 0, 1, or an entity."""

    rows: np.ndarray
    values: np.ndarray


class RelationalEvidence(NamedTuple):
    entities: dict[str, list[str]]
    """For each type, in the order of the axes of logits and marginals."""
    known: dict[str, KnownAtoms]
    denied: dict[str, KnownAtoms]
    """Values that a predicate with a result does not take."""

    def count_values(self, predicate: Predicate) -> int:
        return 2 if predicate.result is None else len(self.entities[predicate.types[predicate.result]])

    def get_shape(self, predicate: Predicate) -> list[int]:
        return [len(self.entities[type_name]) for type_name in predicate.inputs]


def _deduplicate_facts(facts: Sequence[Fact], rows: np.ndarray, values: np.ndarray) -> KnownAtoms:
    first, inverse = find_distinct_rows(rows)
    if len(conflicts := np.flatnonzero(values != values[first[inverse]])):
        fact = facts[conflicts[0]]
        earlier_fact = facts[first[inverse[conflicts[0]]]]
        atom = format_atom(fact.predicate, fact.arguments)
        raise ContradictionError(f"{fact.source_location}: {atom} contradicts {earlier_fact.source_location}.")
    return KnownAtoms(rows[first], values[first])


def _split_by_sign(
    predicate: Predicate, facts: list[Fact], entity_indices: list[list[int]]
) -> tuple[KnownAtoms, KnownAtoms]:
    rows = np.array(entity_indices, dtype=np.int64).reshape(len(facts), len(predicate.types))
    truth = np.array([UNKNOWN if fact.truth is None else fact.truth for fact in facts], dtype=np.int64)
    if predicate.result is None:
        return _deduplicate_facts(facts, rows, truth), KnownAtoms(rows[:0], truth[:0])
    inputs = np.delete(rows, predicate.result, 1)
    values = np.where(truth == UNKNOWN, UNKNOWN, rows[:, predicate.result])
    _deduplicate_facts(facts, rows, truth)
    stated = [fact for fact in facts if fact.truth is not False]
    return _deduplicate_facts(stated, inputs[truth != 0], values[truth != 0]), KnownAtoms(
        inputs[truth == 0], values[truth == 0]
    )


def _check_unknown_predicates(theory: Theory, locations: Mapping[str, str], without_facts: Sequence[str]) -> None:
    """Refuse facts whose predicate may be a misspelling. Other predicates that no rule uses cannot affect a result.

    Args:
        locations: For each predicate that `theory` lacks, the source location of its first fact.
        without_facts: The predicates of `theory` that have no fact.
    """
    for name, location in locations.items():
        hint = format_suggestion(name, without_facts, _MIN_SIMILARITY) or format_suggestion(
            name, theory.predicates, _MIN_TYPO_SIMILARITY
        )
        if hint or theory.alchemy:
            raise DataError(
                f"{location}: the rules have no predicate {name!r}.{hint} "
                "If it is a separate predicate, declare it in the rules with the types of its arguments."
            )
    if locations:
        names = format_truncated(list(map(repr, locations)))
        warn(f"{next(iter(locations.values()))}: no rule uses the facts of {names}.")


def gather(
    theory: Theory, facts: Iterable[Fact], entities: Mapping[str, Collection[str]] | None = None
) -> RelationalEvidence:
    """Encode `facts`. A type's entities are those listed for it, or else those in the facts and the rules."""
    types = list(dict.fromkeys(type_name for predicate in theory.predicates.values() for type_name in predicate.types))
    if unknown_names := [type_name for type_name in entities or () if type_name not in types]:
        raise DataError(
            f"No predicate declares the type {unknown_names[0]!r}.{format_suggestion(unknown_names[0], types)}"
        )
    listed = {**theory.listed, **(entities or {})}
    entity_indices = {
        type_name: {name: index for index, name in enumerate(dict.fromkeys(map(str, listed.get(type_name, ()))))}
        for type_name in types
    }
    first_seen: dict[str, tuple[str, str]] = {}

    def index_entity(name: str, type_name: str, location: str) -> int:
        if (index := entity_indices[type_name].get(name)) is not None:
            return index
        if type_name in listed:
            hint = format_suggestion(name, entity_indices[type_name], _MIN_ENTITY_SIMILARITY)
            raise DataError(f"{location}: {name!r} is not a {type_name}.{hint}")
        if (
            " " not in type_name
            and not name.isdigit()
            and (seen := first_seen.setdefault(name, (type_name, location)))[0] != type_name
        ):
            raise DataError(
                f"{location}: {name!r} stands where a {type_name} belongs, but is a {seen[0]} at {seen[1]}."
            )
        return entity_indices[type_name].setdefault(name, len(entity_indices[type_name]))

    facts_by_predicate: dict[str, tuple[list[Fact], list[list[int]]]] = defaultdict(lambda: ([], []))
    unused_predicates: dict[str, str] = {}
    folded = {name.casefold(): predicate for name, predicate in theory.predicates.items()}
    for fact in facts:
        if (predicate := theory.predicates.get(fact.predicate) or folded.get(fact.predicate.casefold())) is None:
            unused_predicates.setdefault(fact.predicate, fact.source_location)
        elif len(fact.arguments) != len(predicate.types):
            expected = format_count(len(predicate.types), "argument")
            raise DataError(f"{fact.source_location}: {fact.predicate!r} takes {expected}, not {len(fact.arguments)}.")
        else:
            facts_by_predicate[predicate.name][0].append(fact)
            facts_by_predicate[predicate.name][1].append(
                [index_entity(*pair, fact.source_location) for pair in zip(fact.arguments, predicate.types)]
            )
    _check_unknown_predicates(
        theory, unused_predicates, [name for name in theory.predicates if name not in facts_by_predicate]
    )
    for formula in theory.formulas:
        for term in (node.value for node in formula.body.walk() if node.op == "term" and not node.value.variable):
            index_entity(term.name, term.type, f"{theory.source.name}, line {theory.rules[formula.rule].line}")
    parts = {
        name: _split_by_sign(predicate, *facts_by_predicate[name]) for name, predicate in theory.predicates.items()
    }
    known, denied = ({name: pair[part_index] for name, pair in parts.items()} for part_index in (0, 1))
    return RelationalEvidence({type_name: list(names) for type_name, names in entity_indices.items()}, known, denied)
