"""The facts that `link` trains on, and the lookup of other facts by the names in them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from foreknow.data.facts import ALIAS_RELATION, Facts, Triple
from foreknow.data.sources import Data
from foreknow.errors import DataError, warn
from foreknow.graph.entity_index import ABSENT, EntityIndex, reindex_triples
from foreknow.graph.ranking import AnswerIndex
from foreknow.io.examples import is_path
from foreknow.io.graphs import read_edges
from foreknow.logic.rules.syntax import RuleSource

logger = logging.getLogger("foreknow.training")


def has_known_names(triples: np.ndarray) -> np.ndarray:
    """Return a mask of the `triples`, `(facts, 3)`, with no `ABSENT` index."""
    return (triples != ABSENT).all(1)


class ScoredTriples(NamedTuple):
    triples: np.ndarray
    """Shape `(facts, 3)`, with `ABSENT` for a name that the graph lacks."""
    is_leaked: np.ndarray
    """Whether each fact is also a training fact."""


@dataclass(frozen=True, eq=False)
class IndexedGraph:
    """Training facts, with the indices that map names and aliases to rows of the embeddings."""

    facts: Facts

    @cached_property
    def entity_index(self) -> EntityIndex:
        return EntityIndex(self.facts.entities, self.facts.aliases)

    @cached_property
    def relation_index(self) -> EntityIndex:
        return EntityIndex(self.facts.relations)

    @cached_property
    def _canonical_entities(self) -> np.ndarray:
        """Each entity's index, or that of the one entity of which it is only an alias. `ABSENT` maps to itself."""
        subjects, _, aliases = self.facts.triples[self.facts.find_alias_rows()].T
        is_unique = np.bincount(aliases)[aliases] == 1
        indices = np.append(np.arange(len(self.facts.entities)), ABSENT)
        indices[aliases[is_unique]] = subjects[is_unique]
        return indices

    def resolve_aliases(self, triples: np.ndarray) -> np.ndarray:
        """Replace each alias by its entity, except under an alias relation. Inverse relations are accepted."""
        is_alias = np.array([bool(ALIAS_RELATION.fullmatch(name)) for name in self.facts.relations])
        keep_names = is_alias[triples[:, 1] % len(is_alias), None]
        resolved = triples.copy()
        resolved[:, ::2] = np.where(keep_names, triples[:, ::2], self._canonical_entities[triples[:, ::2]])
        return resolved

    def index_facts(self, facts: Facts) -> np.ndarray:
        """Return the triples of `facts` in this graph's indices, with `ABSENT` for an unknown name."""
        return self.resolve_aliases(reindex_triples(facts, self.entity_index, self.relation_index))

    def build_answer_index(self, *extra_triples: np.ndarray) -> AnswerIndex:
        """Index the true answers of every query: this graph's facts and `extra_triples`."""
        triples = np.concatenate([self.facts.triples, *extra_triples])
        return AnswerIndex(triples[has_known_names(triples)], len(self.facts.entities), len(self.facts.relations))

    def format_unknown_names(self, triples: Sequence[Triple]) -> str:
        """List the names in `triples` that the graph lacks, each with the nearest known name."""
        entities = dict.fromkeys(name for subject, _, target in triples for name in (subject, target))
        relations = dict.fromkeys(relation for _, relation, _ in triples)
        return "".join(
            index.format_nearest_names([name for name in names if name and index.find_index(name) == ABSENT])
            for index, names in ((self.entity_index, entities), (self.relation_index, relations))
        )

    def read_scored_triples(self, data: Data) -> ScoredTriples:
        """Read facts to score. Unknown names give a warning, or an error if every fact has one."""
        facts = read_edges(data)
        triples = self.index_facts(facts)
        is_known = has_known_names(triples)
        if not is_known.all() or not len(facts):
            unknown_facts = [facts[index] for index in np.flatnonzero(~is_known).tolist()]
            source = data if is_path(data) else "the data"
            message = (
                f"{len(unknown_facts):,} of the {len(facts):,} facts of {source} have names that are not in training"
            )
            if not is_known.any():
                raise DataError(f"{message}:{self.format_unknown_names(unknown_facts)}")
            warn(f"{message}, and rank at chance:{self.format_unknown_names(unknown_facts)}")
        return ScoredTriples(triples, self.build_answer_index().contains_triples(triples) & is_known)


@dataclass(frozen=True, eq=False)
class LinkPredictionDataset:
    graph: IndexedGraph
    rule_source: RuleSource
    validation_triples: np.ndarray
    """True facts that are not trained on, `(facts, 3)`."""

    @classmethod
    def from_facts(cls, facts: Facts, rule_source: RuleSource, dev: Data) -> "LinkPredictionDataset":
        """Add the facts of `dev`, except training facts and those with unknown names."""
        if not len(facts):
            raise DataError("There are no facts to learn from.")
        graph = IndexedGraph(facts)
        if dev is None:
            return cls(graph, rule_source, np.zeros((0, 3), dtype=np.int64))
        triples, is_leaked = graph.read_scored_triples(dev)
        usable = triples[has_known_names(triples) & ~is_leaked]
        logger.info(
            "Validating on %d of %d dev facts; %d are training facts.", len(usable), len(triples), is_leaked.sum()
        )
        return cls(graph, rule_source, usable)
