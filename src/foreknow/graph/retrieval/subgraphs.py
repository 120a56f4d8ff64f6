"""GRAFT-Net's retrieval: entities by personalized PageRank, passages by BM25, and the facts among those entities."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from foreknow.graph.corpus import ENTITY
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.query.evidence import EvidenceFilter
from foreknow.graph.query.questions import LinkedQuestion
from foreknow.graph.ragged import expand_groups, locate_keys
from foreknow.numerics.joins import expand_ranges

_MAX_SCANNED_DEGREE = 300
"""The edges of an entity with a higher degree are found from their other ends."""


class RetrievalResult(NamedTuple):
    """What was retrieved for one question."""

    token_ids: np.ndarray
    seed_entities: np.ndarray
    entities: np.ndarray
    passages: np.ndarray
    is_truncated: bool
    """Whether a seed entity has more edges than the number of entities to retrieve."""


class TokenizedPassage(NamedTuple):
    """A passage, preceded by its title."""

    token_ids: np.ndarray
    mention_spans: np.ndarray
    """`(links, 2)`, the first token and the token count of each mention."""


class SubgraphBatch(NamedTuple):
    """The subgraphs of a batch of questions, concatenated without padding. A node is an entity in one subgraph.

    Fields with the same prefix have the same length, except the token ids, which the lengths divide into sequences.
    """

    question_token_ids: np.ndarray
    question_lengths: np.ndarray
    truncated_questions: np.ndarray
    node_questions: np.ndarray
    node_entities: np.ndarray
    seed_masses: np.ndarray
    """`(nodes,)`, uniform over each question's seed entities."""
    edge_sources: np.ndarray
    edge_targets: np.ndarray
    edge_types: np.ndarray
    edge_facts: np.ndarray
    passage_token_ids: np.ndarray
    passage_lengths: np.ndarray
    passage_items: np.ndarray
    mention_nodes: np.ndarray
    mention_passages: np.ndarray
    span_tokens: np.ndarray
    """With `span_mentions`, the pairs of a passage token and a mention that contains it."""
    span_mentions: np.ndarray


def retrieve_subgraph(
    knowledge_base: KnowledgeBase,
    question: LinkedQuestion,
    token_ids: Sequence[int],
    max_entities: int,
    max_passages: int,
) -> RetrievalResult:
    """Retrieve the entities and passages for a question. Its seed entities are always included."""
    from foreknow.graph.retrieval.pagerank import compute_pagerank  # The default method then starts without Numba.

    graph = knowledge_base.adjacency
    entities = seeds = np.array(question.seed_entities)
    passages = np.empty(0, np.int64)
    is_truncated = False
    if max_entities:
        top_entities, _ = compute_pagerank(graph.offsets, graph.targets, seeds, max(max_entities, len(seeds)))
        entities = np.union1d(top_entities, seeds)
        is_truncated = bool((graph.offsets[seeds + 1] - graph.offsets[seeds]).max() > max_entities)
    if max_passages:
        passages = knowledge_base.corpus.search_passages(question.text, question.seed_entities, max_passages)
    return RetrievalResult(np.array(token_ids), seeds, entities, passages, is_truncated)


def _concatenate_segments(segments: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return `(segment_ids, values)`."""
    return np.repeat(np.arange(len(segments)), list(map(len, segments))), np.concatenate(segments)


def _find_induced_edges(knowledge_base: KnowledgeBase, node_keys: np.ndarray) -> np.ndarray:
    """Return `(4, edges)`: the source node, target node, edge type and fact of each edge within a subgraph."""
    graph = knowledge_base.adjacency
    entity_count = len(knowledge_base.entities)
    questions, entities = np.divmod(node_keys, entity_count)
    degrees = graph.offsets[entities + 1] - graph.offsets[entities]
    is_hub = degrees > _MAX_SCANNED_DEGREE
    sources, edges = expand_ranges(graph.offsets[entities], np.where(is_hub, 0, degrees))
    matches, targets = locate_keys(node_keys, questions[sources] * entity_count + graph.targets[edges])
    edges = edges[matches]
    scanned = np.stack([sources[matches], targets, graph.edge_types[edges], graph.fact_indices[edges]])
    neighbours, hubs, edge_types, facts = scanned[:, is_hub[targets]]
    return np.concatenate([scanned, np.stack([hubs, neighbours, edge_types ^ 1, facts])], axis=1)


def collate_subgraphs(
    knowledge_base: KnowledgeBase,
    results: Sequence[RetrievalResult],
    tokenize_passage: Callable[[int], TokenizedPassage],
    evidence_filter: EvidenceFilter,
) -> SubgraphBatch:
    """Build one batch from `results`. Entities that the passages mention become nodes too."""
    corpus = knowledge_base.corpus
    entity_count = len(knowledge_base.entities)
    fact_count = len(knowledge_base.facts)

    passage_questions, passages = _concatenate_segments([result.passages for result in results])
    is_allowed = evidence_filter(fact_count + passages)
    passage_questions = passage_questions[is_allowed]
    passages = passages[is_allowed]
    texts = [tokenize_passage(passage) for passage in passages.tolist()]
    lengths = np.array([len(text.token_ids) for text in texts], np.int64)
    mention_passages, links = expand_groups(corpus.passage_offsets, passages)
    mention_keys = passage_questions[mention_passages] * entity_count + corpus.links[links, ENTITY]
    spans = np.concatenate([np.empty((0, 2), np.int64), *(text.mention_spans for text in texts)])
    span_mentions, span_tokens = expand_ranges(
        (lengths.cumsum() - lengths)[mention_passages] + spans[:, 0], spans[:, 1]
    )

    entity_questions, entities = _concatenate_segments([result.entities for result in results])
    node_keys = np.union1d(entity_questions * entity_count + entities, mention_keys)
    node_questions, node_entities = np.divmod(node_keys, entity_count)
    seed_questions, seeds = _concatenate_segments([result.seed_entities for result in results])
    seed_nodes = node_keys.searchsorted(seed_questions * entity_count + seeds)
    seed_masses = np.zeros(len(node_keys), np.float32)
    seed_masses[seed_nodes] = 1 / np.bincount(seed_questions)[seed_questions]

    edges = _find_induced_edges(knowledge_base, node_keys)
    edge_sources, edge_targets, edge_types, edge_facts = np.ascontiguousarray(edges[:, evidence_filter(edges[-1])])
    return SubgraphBatch(
        question_token_ids=np.concatenate([result.token_ids for result in results]),
        question_lengths=np.array([len(result.token_ids) for result in results]),
        truncated_questions=np.flatnonzero([result.is_truncated for result in results]),
        node_questions=node_questions,
        node_entities=node_entities,
        seed_masses=seed_masses,
        edge_sources=edge_sources,
        edge_targets=edge_targets,
        edge_types=edge_types,
        edge_facts=edge_facts,
        passage_token_ids=np.concatenate([np.empty(0, np.int64), *(text.token_ids for text in texts)]),
        passage_lengths=lengths,
        passage_items=fact_count + passages,
        mention_nodes=node_keys.searchsorted(mention_keys),
        mention_passages=mention_passages,
        span_tokens=span_tokens,
        span_mentions=span_mentions,
    )
