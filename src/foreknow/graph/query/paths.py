"""Scores answers by following paths from every topic of a question.

Each topic is one walker. A gate g is the probability that the topic is a condition of the question, and s is the mass
with which its walker reaches an entity. An answer must meet every condition, of which there is at least one:
p = Π(1 − g + g·s) − Π(1 − g).
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.query.evidence import CandidateScores, EvidenceFilter, HopTrace
from foreknow.graph.query.questions import LinkedQuestion
from foreknow.graph.query.walk import (
    EdgeBudget,
    GraphWalk,
    HopInstruction,
    MentionEmbedder,
    PassageQueries,
    Transitions,
)
from foreknow.graph.tensors import select_rows, sum_segments, to_numpy
from foreknow.numerics.joins import expand_ranges

MENTION_WIDTH = 48
HOP_PARAMETER_COUNT = 2 * MENTION_WIDTH + 2
_MIN_CONTRIBUTION = 2e-3
_PROBABILITY_SCALE = 1 - 1e-5
_MIN_PROBABILITY = 1e-8


def split_hop_parameters(parameters: Tensor) -> tuple[PassageQueries, Tensor]:
    """Split `(rows, HOP_PARAMETER_COUNT)` into the passage queries and the logits of `return_weights`."""
    entry_queries, exit_queries, biases, return_logits = parameters.split([MENTION_WIDTH, MENTION_WIDTH, 1, 1], 1)
    return PassageQueries(entry_queries, exit_queries, biases[:, 0]), return_logits[:, 0]


class PathPlan(NamedTuple):
    """What a network predicts for each walker from the question's words."""

    gate_logits: Tensor
    """`(walkers,)`."""
    length_probabilities: Tensor
    """`(walkers, hops)`, the probability of each path length."""
    edge_type_weights: Tensor
    """`(walkers, hops, edge_types)`."""
    hop_parameters: Tensor
    """`(walkers, hops, HOP_PARAMETER_COUNT)`, for `split_hop_parameters`."""
    no_relation_log_probs: Tensor
    """`(walkers,)`, the log-probability that the question asks for none of the relations."""

    def exclude_facts(self) -> Self:
        return self._replace(edge_type_weights=torch.zeros_like(self.edge_type_weights))


class _HopResult(NamedTuple):
    transitions: Transitions
    target_states: np.ndarray
    walkers: np.ndarray
    entities: np.ndarray
    final_masses: Tensor
    """`(states,)`, each state's mass times the probability that the path ends with this hop."""


def _run_walk(walk: GraphWalk, plan: PathPlan, gates: Tensor) -> list[_HopResult]:
    max_contributions = to_numpy(plan.length_probabilities.flip(1).cumsum(1).flip(1) * gates[:, None])
    max_contributions = np.where(max_contributions > _MIN_CONTRIBUTION, max_contributions, 0)
    hops = []
    for hop in range(max_contributions.shape[1]):
        queries, return_logits = split_hop_parameters(plan.hop_parameters[:, hop])
        transitions, target_states = walk.take_hop(
            HopInstruction(plan.edge_type_weights[:, hop], queries, return_logits.sigmoid(), max_contributions[:, hop])
        )
        final_masses = walk.masses * select_rows(plan.length_probabilities[:, hop], walk.walkers)
        hops.append(_HopResult(transitions, target_states, walk.walkers, walk.entities, final_masses))
        if not len(walk.masses) or not max_contributions[:, hop + 1 :].any():
            break
    return hops


def _build_hop_traces(hops: Sequence[_HopResult], state_candidates: np.ndarray, gates: Tensor) -> list[HopTrace]:
    candidates_by_hop = np.split(state_candidates, np.cumsum([len(hop.walkers) for hop in hops]))
    return [
        HopTrace(
            sources=hop.transitions.source_states,
            targets=hop.target_states,
            masses=to_numpy(hop.transitions.masses),
            items=hop.transitions.items,
            entities=hop.entities,
            candidates=candidates,
            contributions=to_numpy(hop.final_masses) * to_numpy(gates)[hop.walkers],
        )
        for hop, candidates in zip(hops, candidates_by_hop)
    ]


def follow_paths(
    knowledge_base: KnowledgeBase,
    questions: Sequence[LinkedQuestion],
    plan: PathPlan,
    gates: Tensor,
    budget: EdgeBudget,
    embed_mentions: MentionEmbedder | None,
    evidence_filter: EvidenceFilter | None,
    exploration_rate: float,
) -> CandidateScores:
    """Run the walkers and score every entity that they reach.

    `plan` and `gates` have a row for each topic of each question, in order. The other arguments are `GraphWalk`'s.
    """
    entity_count = len(knowledge_base.entities)
    topics = [topic for question in questions for topic in question.topics]
    topic_counts = np.array([len(question.topics) for question in questions])
    max_topic_count = topic_counts.max()
    walker_questions, walker_columns = expand_ranges(np.zeros_like(topic_counts), topic_counts)
    seed_walkers, seeds = np.array(
        [(walker, entity) for walker, topic in enumerate(topics) for entity in sorted(topic.entities)]
    ).T
    masses = gates.new_ones(len(seeds))
    walk = GraphWalk(
        knowledge_base, seed_walkers, seeds, masses, budget, embed_mentions, evidence_filter, exploration_rate
    )
    hops = _run_walk(walk, plan, gates)

    walkers = np.concatenate([hop.walkers for hop in hops])
    entities = np.concatenate([hop.entities for hop in hops])
    keys, state_candidates = np.unique(walker_questions[walkers] * entity_count + entities, return_inverse=True)
    candidate_questions, candidate_entities = np.divmod(keys, entity_count)
    cells = state_candidates * max_topic_count + walker_columns[walkers]
    reached = sum_segments(torch.cat([hop.final_masses for hop in hops]), cells, len(keys) * max_topic_count)
    question_gates = gates.new_zeros(len(questions), max_topic_count).index_put(
        (torch.as_tensor(walker_questions), torch.as_tensor(walker_columns)), gates
    )
    candidate_gates = select_rows(question_gates, candidate_questions).double()
    reached = reached.view(len(keys), max_topic_count).double()
    probabilities = (1 - candidate_gates + candidate_gates * reached).prod(1) - (1 - candidate_gates).prod(1)
    return CandidateScores(
        questions=candidate_questions,
        entities=candidate_entities,
        logits=(probabilities.clamp(0, 1) * _PROBABILITY_SCALE + _MIN_PROBABILITY).logit().float(),
        build_trace=lambda: (seeds, _build_hop_traces(hops, state_candidates, gates)),
        truncated_questions=np.unique(walker_questions[list(walk.truncated_walkers)]),
    )
