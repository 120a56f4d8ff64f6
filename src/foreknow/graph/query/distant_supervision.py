"""Distant supervision: a passage that mentions both entities of a fact probably states that fact."""

from typing import NamedTuple

import numpy as np

from foreknow.graph.corpus import ENTITY, PASSAGE, SENTENCE
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.ragged import expand_groups, locate_keys
from foreknow.numerics.joins import expand_ranges

_OVERSAMPLING_FACTOR = 8
_UNFILTERED_FRACTION = 0.25


class DistantSupervisionBatch(NamedTuple):
    """Queries of the form: enter a passage at this mention, and find the mentions that this edge type leads to."""

    entry_links: np.ndarray
    """`(queries,)`, rows of `Corpus.links`."""
    edge_types: np.ndarray
    """`(queries,)`."""
    exit_queries: np.ndarray
    """`(exits,)`, the query of each other mention in the passage."""
    exit_links: np.ndarray
    """`(exits,)`."""
    is_same_sentence: np.ndarray
    """`(exits,)`, whether the exit is in the sentence of the entry."""
    exit_groups: np.ndarray
    """`(exits,)`. The exits of one query that denote the same entity form a group."""
    labels: np.ndarray
    """`(groups,)`, whether the knowledge base has the fact."""


class DistantSupervisionSampler:
    """Draws `DistantSupervisionBatch`es from a knowledge base that has both facts and linked passages."""

    def __init__(self, knowledge_base: KnowledgeBase) -> None:
        self.graph = knowledge_base.adjacency
        self.corpus = knowledge_base.corpus
        self.entity_count = len(knowledge_base.entities)
        bundles, edges = expand_ranges(self.graph.bundle_starts, self.graph.bundle_sizes)
        self.fact_keys = np.sort(bundles * self.entity_count + self.graph.targets[edges])

    def _find_exits(self, entry_links: np.ndarray, bundles: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `(queries, exit_links, is_fact)` for the mentions of other entities in each entry's passage."""
        links = self.corpus.links
        queries, exit_links = expand_groups(self.corpus.passage_offsets, links[entry_links, PASSAGE])
        is_other_entity = links[exit_links, ENTITY] != links[entry_links[queries], ENTITY]
        queries = queries[is_other_entity]
        exit_links = exit_links[is_other_entity]
        matches, _ = locate_keys(self.fact_keys, bundles[queries] * self.entity_count + links[exit_links, ENTITY])
        is_fact = np.zeros(len(queries), bool)
        is_fact[matches] = True
        return queries, exit_links, is_fact

    def sample_batch(self, count: int, rng: np.random.Generator) -> DistantSupervisionBatch:
        """Sample up to `count` queries with a positive exit, which is rare, and a quarter as many without that test."""
        links = self.corpus.links
        entry_links = rng.integers(len(links), size=_OVERSAMPLING_FACTOR * count)
        segment_ids, bundles = expand_groups(self.graph.bundle_offsets, links[entry_links, ENTITY])
        sampled = rng.permutation(len(segment_ids))[: _OVERSAMPLING_FACTOR * count]
        entry_links = entry_links[segment_ids[sampled]]
        bundles = bundles[sampled]

        queries, _, is_fact = self._find_exits(entry_links, bundles)
        unfiltered = np.arange(min(int(_UNFILTERED_FRACTION * count), len(entry_links)))
        selected = np.union1d(np.unique(queries[is_fact])[:count], unfiltered)
        entry_links = entry_links[selected]
        bundles = bundles[selected]

        queries, exit_links, is_fact = self._find_exits(entry_links, bundles)
        group_keys = queries * self.entity_count + links[exit_links, ENTITY]
        _, first_exits, groups = np.unique(group_keys, return_index=True, return_inverse=True)
        return DistantSupervisionBatch(
            entry_links=entry_links,
            edge_types=self.graph.bundle_edge_types[bundles],
            exit_queries=queries,
            exit_links=exit_links,
            is_same_sentence=links[exit_links, SENTENCE] == links[entry_links[queries], SENTENCE],
            exit_groups=groups,
            labels=is_fact[first_exits],
        )
