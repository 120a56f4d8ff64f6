"""A table of facts: (subject, relation, object), with aliases for the entities."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from foreknow.data.cells import normalize_text

Triple = tuple[str, str, str]
ALIAS = "alias"
ALIAS_RELATION = re.compile(r"alias(es)?|aka|also[ _]known[ _]as|other[ _]names?", re.IGNORECASE)
_ALIAS_OR_SYNONYM_RELATION = re.compile(rf"{ALIAS_RELATION.pattern}|synonyms?", re.IGNORECASE)
RELATIVE_IRI_BASE = "http://localhost/"
"""The prefix of IRIs that were relative in their file, and so identify nothing outside it."""


def _is_iri(alias: str) -> bool:
    return "://" in alias


def _drop_duplicates(triples: np.ndarray) -> np.ndarray:
    order = np.lexsort(triples.T)
    return np.delete(triples, order[1:][(np.diff(triples[order], axis=0) == 0).all(1)], axis=0)


@dataclass(frozen=True, eq=False)
class Facts:
    """An immutable set of triples over named entities and relations.

    Example:
        >>> facts = Facts.from_rows([("Ann", "parent", "Bob"), ("Bob", "alias", "Robert")])
        >>> facts.entities, facts.triples.tolist(), facts.aliases
        (['Ann', 'Bob'], [[0, 0, 1]], [(1, 'Robert')])
    """

    entities: list[str]
    relations: list[str]
    triples: np.ndarray
    """`(facts, 3)`: the indices of subject, relation and object, without duplicates."""
    aliases: list[tuple[int, str]]
    """An entity's index and another name for it. An entity from RDF has its IRI here."""

    @classmethod
    def from_triples(cls, triples: Iterable[Triple], aliases: Iterable[tuple[str, str]] = ()) -> "Facts":
        """Index every triple as a fact. `aliases` are `(entity, alias)` pairs.

        Relation names are case-insensitive, and entity names are normalized to Unicode NFC.
        """
        entities: dict[str, int] = {}
        relations: dict[str, int] = {}
        spellings: dict[str, str] = {}
        indices: list[int] = []
        for subject, relation, target in triples:
            if relation not in relations:
                relation = spellings.setdefault(normalize_text(relation), relation)
            indices += (
                entities.setdefault(subject, len(entities)),
                relations.setdefault(relation, len(relations)),
                entities.setdefault(target, len(entities)),
            )
        pairs = dict.fromkeys((entities.setdefault(name, len(entities)), alias) for name, alias in aliases)
        rows = _drop_duplicates(np.array(indices, dtype=np.int64).reshape(-1, 3))
        names = [unicodedata.normalize("NFC", name) for name in entities]
        facts = cls(names, list(relations), rows, list(pairs))
        return facts if names == list(entities) else cls.merge([facts, cls.from_triples(())])  # Unifies equal names.

    @classmethod
    def from_rows(cls, triples: Iterable[Triple]) -> "Facts":
        """As `from_triples`, but a relation called `alias`, `synonym` or the like gives an alias and not a fact."""
        return cls.from_triples(triples).extract_aliases()

    @classmethod
    def merge(cls, parts: Sequence["Facts"]) -> "Facts":
        """Return the union of `parts` in one pass. The entities of the first part keep their indices."""
        if len(parts) == 1:
            return parts[0]
        entities: dict[str, int] = {}
        relations: dict[str, int] = {}
        relation_names: dict[str, str] = {}
        aliases: dict[tuple[int, str], None] = {}
        iri_index = _IriIndex()
        triples = [np.zeros((0, 3), np.int64)]
        for part in parts:
            names = iri_index.resolve_names(part)
            iri_index.add_entities(part, names)
            entity_indices = [entities.setdefault(name, len(entities)) for name in names]
            spellings = (relation_names.setdefault(normalize_text(name), name) for name in part.relations)
            relation_indices = [relations.setdefault(name, len(relations)) for name in spellings]
            triples.append(_map_triples(part.triples, entity_indices, relation_indices))
            aliases.update(dict.fromkeys((entity_indices[entity], alias) for entity, alias in part.aliases))
        return cls(list(entities), list(relations), _drop_duplicates(np.concatenate(triples)), list(aliases))

    def __len__(self) -> int:
        return len(self.triples)

    def __getitem__(self, index: int) -> Triple:
        subject, relation, target = self.triples[index]
        return self.entities[subject], self.relations[relation], self.entities[target]

    def __iter__(self) -> Iterator[Triple]:
        """Yield the facts, and then each alias under the relation `alias`."""
        for subject, relation, target in self.triples.tolist():
            yield self.entities[subject], self.relations[relation], self.entities[target]
        yield from ((self.entities[entity], ALIAS, alias) for entity, alias in self.aliases)

    def _match_relations(self, pattern: re.Pattern[str]) -> np.ndarray:
        return np.array([bool(pattern.fullmatch(name)) for name in self.relations], bool)[self.triples[:, 1]]

    def find_alias_rows(self) -> np.ndarray:
        """Return a mask of the `ALIAS_RELATION` facts whose object is a mere name: it occurs in no other role."""
        is_alias = self._match_relations(ALIAS_RELATION)
        is_entity = np.zeros(len(self.entities), bool)
        is_entity[self.triples[:, 0]] = True
        is_entity[self.triples[~is_alias, 2]] = True
        return is_alias & ~is_entity[self.triples[:, 2]]

    def extract_aliases(self, row_mask: np.ndarray | None = None) -> "Facts":
        """Convert the facts in `row_mask` to aliases; by default, those of an alias or synonym relation."""
        if row_mask is None:
            row_mask = self._match_relations(_ALIAS_OR_SYNONYM_RELATION)
        if not row_mask.any():
            return self
        triples = self.triples[~row_mask]
        new_aliases = [(subject, self.entities[target]) for subject, _, target in self.triples[row_mask].tolist()]
        aliases = self.aliases + new_aliases
        entity_mask = np.ones(len(self.entities), bool)
        entity_mask[self.triples[row_mask, 2]] = False
        entity_mask[triples[:, ::2]] = True
        entity_mask[[entity for entity, _ in aliases]] = True
        relation_mask = np.bincount(triples[:, 1], minlength=len(self.relations)) > 0
        entity_indices = (entity_mask.cumsum() - 1).tolist()
        return Facts(
            [self.entities[index] for index in np.flatnonzero(entity_mask)],
            [self.relations[index] for index in np.flatnonzero(relation_mask)],
            _map_triples(triples, entity_indices, (relation_mask.cumsum() - 1).tolist()),
            list(dict.fromkeys((entity_indices[entity], alias) for entity, alias in aliases)),
        )

    def _translate(self, other: "Facts") -> list[Triple]:
        """Return the triples and aliases of `other` under the names that this table uses."""
        iri_index = _IriIndex()
        iri_index.add_entities(self, self.entities)
        spellings = {normalize_text(relation): relation for relation in self.relations}
        relations = [spellings.get(normalize_text(relation), relation) for relation in other.relations]
        return list(replace(other, entities=iri_index.resolve_names(other), relations=relations))

    def add_facts(self, other: "Facts", replace: bool = False) -> "Facts":
        """Return the union. With `replace`, facts of `other` supersede those with the same subject and relation."""
        if not replace:
            return Facts.merge([self, other])
        known_names = set(self.entities)
        spellings = {normalize_text(name): name for name in reversed(self.entities)}
        added = [
            (subject if subject in known_names else spellings.get(normalize_text(subject), subject), relation, target)
            for subject, relation, target in self._translate(other)
        ]
        stale_keys = {triple[:2] for triple in added if triple[1] != ALIAS}
        return Facts.from_rows(chain((triple for triple in self if triple[:2] not in stale_keys), added))

    def remove_facts(self, other: "Facts") -> tuple["Facts", list[Triple]]:
        """Return the remaining facts, and those of `other` that were absent. IRIs are not removed."""
        removed = dict.fromkeys(
            triple for triple in self._translate(other) if triple[1] != ALIAS or not _is_iri(triple[2])
        )
        existing = dict.fromkeys(self)
        remaining = Facts.from_rows(triple for triple in existing if triple not in removed)
        return remaining, [triple for triple in removed if triple not in existing]


def _map_triples(triples: np.ndarray, entity_indices: Sequence[int], relation_indices: Sequence[int]) -> np.ndarray:
    mapped = np.empty_like(triples)
    mapped[:, ::2] = np.array(entity_indices, np.int64)[triples[:, ::2]]
    mapped[:, 1] = np.array(relation_indices, np.int64)[triples[:, 1]]
    return mapped


class _IriIndex:
    """Keeps one IRI as one entity across files, and two IRIs as two, whatever their labels."""

    def __init__(self) -> None:
        self._names_by_iri: dict[str, str] = {}
        self._identified_names: set[str] = set()

    def add_entities(self, facts: Facts, names: Sequence[str]) -> None:
        for entity, alias in facts.aliases:
            if _is_iri(alias):
                self._names_by_iri.setdefault(alias, names[entity])
                if not alias.startswith(RELATIVE_IRI_BASE):
                    self._identified_names.add(names[entity])

    def resolve_names(self, facts: Facts) -> list[str]:
        names = list(facts.entities)
        iris = [(entity, alias) for entity, alias in facts.aliases if _is_iri(alias)]
        for entity, iri in iris:
            if names[entity] in self._identified_names and not iri.startswith(RELATIVE_IRI_BASE):
                names[entity] = iri
        for entity, iri in iris:
            names[entity] = self._names_by_iri.get(iri, names[entity])
        return names
