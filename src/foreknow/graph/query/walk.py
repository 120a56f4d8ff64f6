"""A differentiable graph traversal that expands only the edges to which its instructions give weight.

Each entity has a mass: the probability that it is reached. An edge carries its source's mass times its weight, and the
edges into an entity combine as (1 − Π(1 − mass^k))^(1/k). With k = 1 this is a noisy-or, in which many weak paths
outweigh a strong one. With a larger k, the strongest path dominates and the others add a little.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from foreknow.graph.corpus import ENTITY, PASSAGE, SENTENCE
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.query.evidence import EvidenceFilter
from foreknow.graph.ragged import compute_offsets, expand_groups, locate_keys
from foreknow.graph.tensors import select_rows, sum_segments, to_numpy
from foreknow.numerics.joins import expand_ranges

type MentionEmbedder = Callable[[np.ndarray], Tensor]
"""Maps rows of `Corpus.links` to vectors `(links, width)`."""

COMBINATION_EXPONENT = 3
"""The k of the module's formula."""
_MAX_MASS = 1 - 1e-6
_HIGH_SCORE = 0.3
_BUNDLE_SIZE_SMOOTHING = 3
_ENTRY_BUDGET_DIVISOR = 5
"""A passage has several exits, so entries get only this part of the edge budget."""
_UNIFORM_ENTRY_PROBABILITY = 0.5
_UNIFORM_EXIT_PROBABILITY = 0.1
_SATURATED_GRADIENT_SCALE = 0.1
_SATURATION_EXPONENT = 4


class EdgeBudget(NamedTuple):
    """The limits for one walker in one hop. They apply to facts and to passages separately."""

    max_edges: int
    max_low_score_edges: int
    min_score: float
    min_relative_score: float
    """The lowest score to follow, as a fraction of the walker's best score."""


TRAINING_BUDGET = EdgeBudget(max_edges=300, max_low_score_edges=300, min_score=1e-8, min_relative_score=2e-3)
PREDICTION_BUDGET = EdgeBudget(max_edges=20_000, max_low_score_edges=600, min_score=5e-3, min_relative_score=0.0)
EXHAUSTIVE_BUDGET = PREDICTION_BUDGET._replace(max_edges=1_000_000)
"""Used for one question at a time, which bounds the memory."""


class PassageQueries(NamedTuple):
    """How each walker crosses a passage: it enters at a mention of its entity, and exits at another mention."""

    entry: Tensor
    """`(walkers, width)`. The dot product with a mention's vector is the logit of entering there."""
    exit: Tensor
    """`(walkers, width)`, likewise for exiting."""
    same_sentence_bias: Tensor
    """`(walkers,)`, added to the logit of an exit in the sentence of the entry."""


class HopInstruction(NamedTuple):
    """The edge weights of each walker in one hop."""

    edge_type_weights: Tensor
    """`(walkers, edge_types)`."""
    passage_queries: PassageQueries
    return_weights: Tensor
    """`(walkers,)`, a factor for edges that lead back to the walker's seed entities."""
    max_contributions: np.ndarray
    """`(walkers,)`, an upper bound on the mass that this hop and later ones can add to an answer."""


class Transitions(NamedTuple):
    """The edges that one hop follows. Each field is `(edges,)`."""

    source_states: np.ndarray
    target_entities: np.ndarray
    items: np.ndarray
    masses: Tensor


def apply_exploration(logits: Tensor, log_probs: Tensor, exploration_rate: float, uniform_probability: float) -> Tensor:
    """Return `(1 - exploration_rate) * exp(log_probs) + exploration_rate * uniform_probability`, in training.

    `log_probs` is the log-sigmoid or log-softmax of `logits`. The surrogate gradient keeps them from saturating. A
    gradient that raises a probability is scaled by the mixture, so it also reaches improbable options. One that
    lowers it is scaled by the option's own probability, and reaches `logits` directly if that is near 1.

    If `logits` do not require a gradient, the result is `exp(log_probs)`.
    """
    if not logits.requires_grad:
        return log_probs.exp()
    probabilities = log_probs.detach().exp()
    mixture = (1 - exploration_rate) * probabilities + exploration_rate * uniform_probability
    surrogate_one = (log_probs - log_probs.detach()).exp()
    surrogate_zero = logits - logits.detach()

    def scale_positive_gradients(gradient: Tensor) -> Tensor:
        return torch.where(gradient > 0, gradient * (probabilities / (mixture + 1e-30)).clamp_max(1), gradient)

    surrogate_one.register_hook(scale_positive_gradients)
    surrogate_zero.register_hook(lambda gradient: gradient.clamp_min(0))
    return mixture * surrogate_one + _SATURATED_GRADIENT_SCALE * probabilities**_SATURATION_EXPONENT * surrogate_zero


@dataclass
class GraphWalk:
    """A batch of walkers. A state is a walker at an entity, and states are sorted by walker and entity.

    Attributes:
        walkers, entities, masses: `(states,)`. `take_hop` replaces them.
        embed_mentions: If None, the walk does not use passages.
        truncated_walkers: The walkers for which `budget` left out an edge with a high score.
    """

    knowledge_base: KnowledgeBase
    walkers: np.ndarray
    entities: np.ndarray
    masses: Tensor
    budget: EdgeBudget
    embed_mentions: MentionEmbedder | None = None
    evidence_filter: EvidenceFilter | None = None
    exploration_rate: float = 0.0

    def __post_init__(self) -> None:
        self._seed_keys = self.walkers * len(self.knowledge_base.entities) + self.entities
        self.truncated_walkers: set[int] = set()

    def _allocate_edges(
        self, walkers: np.ndarray, scores: np.ndarray, sizes: np.ndarray, budget_divisor: int = 1
    ) -> np.ndarray:
        """Return how many edges of each bundle to follow. Small bundles have priority, so hubs cannot displace them."""
        budget = self.budget
        best_scores = np.zeros(walkers.max(initial=0) + 1, scores.dtype)
        np.maximum.at(best_scores, walkers, scores)
        bundles = np.flatnonzero(
            scores > np.maximum(budget.min_score, budget.min_relative_score * best_scores[walkers])
        )
        priorities = scores[bundles] / np.sqrt(sizes[bundles] + _BUNDLE_SIZE_SMOOTHING)
        bundles = bundles[np.lexsort((-priorities, walkers[bundles]))]
        limits = np.where(scores[bundles] > _HIGH_SCORE, budget.max_edges, budget.max_low_score_edges) // budget_divisor
        capped_sizes = np.minimum(sizes[bundles], limits)
        preceding_counts = capped_sizes.cumsum() - capped_sizes
        first_bundles = compute_offsets(walkers[bundles], len(best_scores))[walkers[bundles]]
        used_counts = preceding_counts - preceding_counts[first_bundles]
        counts = np.zeros_like(sizes)
        counts[bundles] = np.clip(limits - used_counts, 0, sizes[bundles])
        self.truncated_walkers.update(walkers[(counts < sizes) & (scores > _HIGH_SCORE)].tolist())
        return counts

    def _follow_facts(self, edge_type_weights: Tensor, state_scores: np.ndarray) -> Transitions:
        graph = self.knowledge_base.adjacency
        states, bundles = expand_groups(graph.bundle_offsets, self.entities)
        weight_indices = self.walkers[states] * edge_type_weights.shape[1] + graph.bundle_edge_types[bundles]
        scores = state_scores[states] * to_numpy(edge_type_weights).ravel()[weight_indices]
        counts = self._allocate_edges(self.walkers[states], scores, graph.bundle_sizes[bundles])
        segment_ids, edges = expand_ranges(graph.bundle_starts[bundles], counts)
        sources = states[segment_ids]
        masses = select_rows(self.masses, sources) * select_rows(
            edge_type_weights.flatten(), weight_indices[segment_ids]
        )
        return Transitions(sources, graph.targets[edges], graph.fact_indices[edges], masses)

    def _score_mentions(self, queries: Tensor, walkers: np.ndarray, links: np.ndarray) -> Tensor:
        assert self.embed_mentions is not None
        distinct_links, inverse = np.unique(links, return_inverse=True)
        return (select_rows(self.embed_mentions(distinct_links), inverse) * select_rows(queries, walkers)).sum(1)

    def _follow_passages(self, queries: PassageQueries, state_scores: np.ndarray) -> Transitions:
        corpus = self.knowledge_base.corpus
        starts = corpus.entity_offsets[self.entities]
        sizes = corpus.entity_offsets[self.entities + 1] - starts
        counts = self._allocate_edges(self.walkers, state_scores, sizes, _ENTRY_BUDGET_DIVISOR)
        states, positions = expand_ranges(starts, counts)
        walkers = self.walkers[states]
        entry_links = corpus.links_by_entity[positions]
        logits = self._score_mentions(queries.entry, walkers, entry_links)
        entry_weights = apply_exploration(logits, logsigmoid(logits), self.exploration_rate, _UNIFORM_ENTRY_PROBABILITY)

        passages = corpus.links[entry_links, PASSAGE]
        starts = corpus.passage_offsets[passages]
        sizes = corpus.passage_offsets[passages + 1] - starts
        counts = self._allocate_edges(walkers, state_scores[states] * to_numpy(entry_weights), sizes)
        entries, exit_links = expand_ranges(starts, counts)
        is_other_entity = corpus.links[exit_links, ENTITY] != self.entities[states[entries]]
        entries = entries[is_other_entity]
        exit_links = exit_links[is_other_entity]
        is_same_sentence = corpus.links[exit_links, SENTENCE] == corpus.links[entry_links[entries], SENTENCE]
        logits = self._score_mentions(queries.exit, walkers[entries], exit_links)
        biases = select_rows(queries.same_sentence_bias, walkers[entries])
        logits = logits + torch.as_tensor(is_same_sentence).to(logits) * biases
        entry_masses = select_rows(select_rows(self.masses, states) * entry_weights, entries)
        exit_weights = apply_exploration(logits, logsigmoid(logits), self.exploration_rate, _UNIFORM_EXIT_PROBABILITY)
        items = len(self.knowledge_base.facts) + passages[entries]
        return Transitions(states[entries], corpus.links[exit_links, ENTITY], items, entry_masses * exit_weights)

    def take_hop(self, instruction: HopInstruction) -> tuple[Transitions, np.ndarray]:
        """Advance every walker by one edge. Return the followed edges, and the new state at the end of each."""
        entity_count = len(self.knowledge_base.entities)
        state_scores = to_numpy(self.masses) * instruction.max_contributions[self.walkers]
        parts = [self._follow_facts(instruction.edge_type_weights, state_scores)]
        if self.embed_mentions:
            parts.append(self._follow_passages(instruction.passage_queries, state_scores))
        sources = np.concatenate([part.source_states for part in parts])
        entities = np.concatenate([part.target_entities for part in parts])
        items = np.concatenate([part.items for part in parts])
        masses = torch.cat([part.masses for part in parts])
        walkers = self.walkers[sources]
        keys = walkers * entity_count + entities

        # Row 0 of the factors is 1, for the edges that do not return to a seed.
        factors = torch.cat([instruction.return_weights.new_ones(1), instruction.return_weights])
        factor_rows = np.zeros(len(walkers), np.int64)
        returning_edges, _ = locate_keys(self._seed_keys, keys)
        factor_rows[returning_edges] = walkers[returning_edges] + 1
        masses = masses * select_rows(factors, factor_rows)

        is_followed = to_numpy(masses) > self.budget.min_score
        if self.evidence_filter:
            is_followed &= self.evidence_filter(items)
        followed = np.flatnonzero(is_followed)
        transitions = Transitions(sources[followed], entities[followed], items[followed], select_rows(masses, followed))
        state_keys, target_states = np.unique(keys[followed], return_inverse=True)
        log_miss_probabilities = torch.log1p(-_MAX_MASS * transitions.masses**COMBINATION_EXPONENT)
        totals = sum_segments(log_miss_probabilities, target_states, len(state_keys))
        self.walkers, self.entities = np.divmod(state_keys, entity_count)
        self.masses = (-totals.expm1()) ** (1 / COMBINATION_EXPONENT)
        return transitions, target_states
