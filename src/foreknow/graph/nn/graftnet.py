"""GRAFT-Net (Sun, Dhingra et al. 2018): propagation over a subgraph of entities, facts and passages."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, layer_norm

from foreknow.graph.nn.recurrent import BiLSTM, PaddingPlan
from foreknow.graph.propagation import Edges
from foreknow.graph.query.evidence import NO_ITEM, CandidateScores, HopTrace
from foreknow.graph.ragged import compute_offsets, expand_groups
from foreknow.graph.retrieval.subgraphs import SubgraphBatch
from foreknow.graph.tensors import build_edges, select_rows, sum_segments, to_numpy

_PROPAGATION_RATE = 0.8
"""The fraction of a node's mass that leaves it in each layer."""
_DROPOUT = 0.1
_MESSAGE_SCALE = 3
_MIN_MENTION_MASS = 1e-6
_INITIAL_ENTITY_SCALE = 0.05
_INITIAL_RELATION_SCALE = 0.5
_INITIAL_ANSWER_BIAS = -3.0


def _compute_segment_softmax(scores: Tensor, segment_ids: np.ndarray, segment_count: int) -> Tensor:
    index = torch.as_tensor(segment_ids, device=scores.device)
    maxima = scores.new_zeros(segment_count).scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    weights = (scores - select_rows(maxima, segment_ids)).exp()
    return weights / select_rows(sum_segments(weights, segment_ids, segment_count), segment_ids)


class _FactFlow(NamedTuple):
    """The edges whose sources have mass, and the mass that each carries."""

    edges: np.ndarray
    masses: Tensor


class _PassageFlow(NamedTuple):
    """For each mention, the mass that enters its passage there, and the fraction of that passage's mass that exits."""

    entry_masses: Tensor
    exit_fractions: Tensor


class _LayerFlow(NamedTuple):
    node_masses: Tensor
    facts: _FactFlow
    passages: _PassageFlow


class _GraftNetLayer(nn.Module):
    """The last layer does not update the passages, since nothing would read the result."""

    def __init__(self, width: int, updates_passages: bool) -> None:
        super().__init__()
        self.relation_projection = nn.Linear(width, width)
        self.source_projection = nn.Linear(width, width)
        self.mention_query = nn.Linear(width, width)
        self.entity_update = nn.Linear(4 * width, width)
        self.question_update = nn.Linear(2 * width, width)
        self.entity_to_text = nn.Linear(width, width) if updates_passages else None
        self.passage_lstm = BiLSTM(width, width) if updates_passages else None

    def propagate_facts(
        self, graphs: SubgraphBatch, states: Tensor, masses: Tensor, relations: Tensor, edge_weights: Tensor
    ) -> tuple[Tensor, Tensor, _FactFlow]:
        """Return each node's summed messages `(nodes, width)` and incoming mass `(nodes,)`, and the flow."""
        active = np.flatnonzero(to_numpy(masses)[graphs.edge_sources] > 0)
        sources = graphs.edge_sources[active]
        targets = graphs.edge_targets[active]
        edge_masses = select_rows(masses, sources) * select_rows(edge_weights, active)
        senders, inverse = np.unique(sources, return_inverse=True)
        messages = select_rows(self.relation_projection(relations), graphs.edge_types[active])
        messages = messages + select_rows(self.source_projection(select_rows(states, senders)), inverse)
        inflow = sum_segments(edge_masses, targets, len(states))
        edges = build_edges(np.arange(len(active)), targets, len(active), len(states), states.device)
        return edges.sum_messages(messages.relu(), edge_masses.sqrt()), inflow, _FactFlow(active, edge_masses)

    def propagate_passages(
        self, graphs: SubgraphBatch, mention_states: Tensor, masses: Tensor, questions: Tensor
    ) -> tuple[Tensor, Tensor, _PassageFlow]:
        """As `propagate_facts`. Mass enters a passage at a mention, and exits at those that match the question."""
        nodes = graphs.mention_nodes
        passages = graphs.mention_passages
        passage_count = len(graphs.passage_lengths)
        scores = (mention_states * select_rows(self.mention_query(questions), graphs.node_questions[nodes])).sum(1)
        entry_masses = select_rows(masses, nodes) * _compute_segment_softmax(scores, nodes, len(masses))
        exit_fractions = _compute_segment_softmax(scores, passages, passage_count)
        exit_masses = select_rows(sum_segments(entry_masses, passages, passage_count), passages) * exit_fractions
        edges = build_edges(np.arange(len(nodes)), nodes, len(nodes), len(masses), masses.device)
        messages = edges.sum_messages(mention_states, (exit_masses + _MIN_MENTION_MASS).sqrt())
        return messages, sum_segments(exit_masses, nodes, len(masses)), _PassageFlow(entry_masses, exit_fractions)


class GraftNet(nn.Module):
    """Scores the entities of each question's subgraph.

    Args:
        input_width: The width of the frozen token embeddings.
        entity_count: The number of entities in training. One further row stands for every unseen entity.
        relation_count: The number of relations in training. Two further rows stand for unseen ones.
        layer_count: The length of the longest path.
        width: The width of all states.
    """

    def __init__(
        self, input_width: int, entity_count: int, relation_count: int, layer_count: int = 3, width: int = 80
    ) -> None:
        super().__init__()
        self.token_projection = nn.Linear(input_width, width)
        self.entity_embeddings = nn.Embedding(entity_count + 1, width, padding_idx=entity_count)
        self.relation_embeddings = nn.Embedding(2 * relation_count + 2, width)
        self.question_lstm = BiLSTM(width, width)
        self.passage_lstm = BiLSTM(width, width)
        self.layers = nn.ModuleList(_GraftNetLayer(width, index < layer_count - 1) for index in range(layer_count))
        self.answer_head = nn.Linear(width, width + 1)
        with torch.no_grad():
            self.entity_embeddings.weight *= _INITIAL_ENTITY_SCALE
            self.relation_embeddings.weight *= _INITIAL_RELATION_SCALE
            self.answer_head.bias[-1] = _INITIAL_ANSWER_BIAS

    def _embed_tokens(self, token_embeddings: Tensor, token_ids: np.ndarray) -> Tensor:
        distinct_ids, inverse = np.unique(token_ids, return_inverse=True)
        vectors = layer_norm(select_rows(token_embeddings, distinct_ids), token_embeddings.shape[1:])
        return select_rows(dropout(self.token_projection(vectors), _DROPOUT, self.training), inverse)

    def _encode_questions(
        self, graphs: SubgraphBatch, token_embeddings: Tensor, relations: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the questions' states `(questions, width)`, and edge weights `(edges,)` that sum to 1 per source."""
        lengths = graphs.question_lengths
        tokens = self._embed_tokens(token_embeddings, graphs.question_token_ids)
        tokens = self.question_lstm(tokens, PaddingPlan(lengths, tokens.device))
        segment_ids = np.repeat(np.arange(len(lengths)), lengths)
        questions = sum_segments(tokens, segment_ids, len(lengths)) / tokens.new_tensor(lengths)[:, None]
        # Each relation attends over the question's tokens, and its score is the weighted mean similarity.
        similarities = tokens @ relations.T
        weights = (similarities - similarities.detach().amax()).exp() + 1e-30 if len(relations) else similarities
        weighted_sums = sum_segments(weights * similarities, segment_ids, len(lengths))
        relation_scores = weighted_sums / sum_segments(weights, segment_ids, len(lengths))
        cells = graphs.node_questions[graphs.edge_sources] * len(relations) + graphs.edge_types
        edge_scores = select_rows(relation_scores.flatten(), cells)
        return questions, _compute_segment_softmax(edge_scores, graphs.edge_sources, len(graphs.node_entities))

    def forward(
        self,
        graphs: SubgraphBatch,
        token_embeddings: Tensor,
        entity_rows: np.ndarray,
        edge_type_rows: np.ndarray,
        use_precision: Callable[[], torch.autocast],
    ) -> CandidateScores:
        """Score every node that the mass of the seed entities reaches.

        Args:
            graphs: The subgraphs.
            token_embeddings: `(vocabulary, input_width)`.
            entity_rows: The row of each of the knowledge base's entities in `entity_embeddings`.
            edge_type_rows: The row of each of its edge types in `relation_embeddings`.
            use_precision: Returns the context in which the passage LSTMs run, which take most of the time.
        """
        device = token_embeddings.device
        relations = select_rows(self.relation_embeddings.weight, edge_type_rows)
        questions, edge_weights = self._encode_questions(graphs, token_embeddings, relations)
        has_passages = len(graphs.passage_lengths) > 0
        if has_passages:
            tokens_to_mentions = _build_mention_edges(graphs, device)
            mention_lengths = tokens_to_mentions.degrees.clamp_min(1).to(questions)[:, None]
            plan = PaddingPlan(graphs.passage_lengths, device)
            with use_precision():
                text = self.passage_lstm(self._embed_tokens(token_embeddings, graphs.passage_token_ids), plan)
        states = self.entity_embeddings(torch.as_tensor(entity_rows[graphs.node_entities], device=device))
        masses = questions.new_tensor(graphs.seed_masses)
        flows = []
        for layer in self.layers:
            assert isinstance(layer, _GraftNetLayer)
            fact_messages, inflow, fact_flow = layer.propagate_facts(graphs, states, masses, relations, edge_weights)
            text_messages = torch.zeros_like(fact_messages)
            passage_flow = _PassageFlow(masses[:0], masses[:0])
            if has_passages:
                mentions = tokens_to_mentions.sum_messages(text).float() / mention_lengths
                text_messages, text_inflow, passage_flow = layer.propagate_passages(graphs, mentions, masses, questions)
                inflow = inflow + text_inflow
                if layer.passage_lstm and layer.entity_to_text:
                    entity_messages = layer.entity_to_text(select_rows(states, graphs.mention_nodes))
                    with use_precision():
                        inputs = text + tokens_to_mentions.reversed.sum_messages(entity_messages.to(text))
                        text = text + layer.passage_lstm(inputs, plan)
            flows.append(_LayerFlow(masses, fact_flow, passage_flow))
            node_questions = select_rows(questions, graphs.node_questions)
            features = [states, node_questions, _MESSAGE_SCALE * fact_messages, _MESSAGE_SCALE * text_messages]
            states = layer.entity_update(torch.cat(features, 1)).relu()
            masses = _PROPAGATION_RATE * inflow + (1 - _PROPAGATION_RATE) * masses
            pooled_states = sum_segments(states * masses[:, None], graphs.node_questions, len(questions))
            questions = questions + layer.question_update(torch.cat([questions, pooled_states], 1)).tanh()
        classifiers = select_rows(self.answer_head(questions), graphs.node_questions)
        logits = (classifiers[:, :-1] * states).sum(1) + classifiers[:, -1]
        reached = np.flatnonzero(to_numpy(masses) > 0)
        return CandidateScores(
            questions=graphs.node_questions[reached],
            entities=graphs.node_entities[reached],
            logits=select_rows(logits, reached),
            build_trace=lambda: (graphs.node_entities, _build_hop_traces(graphs, flows, reached)),
            truncated_questions=graphs.truncated_questions,
        )


def _build_mention_edges(graphs: SubgraphBatch, device: torch.device) -> Edges:
    token_count = len(graphs.passage_token_ids)
    return build_edges(graphs.span_tokens, graphs.span_mentions, token_count, len(graphs.mention_nodes), device)


def _build_hop_traces(graphs: SubgraphBatch, flows: Sequence[_LayerFlow], reached: np.ndarray) -> list[HopTrace]:
    """Return a hop for each layer, with a state for every node and edges for retained mass, facts and passages."""
    nodes = np.arange(len(graphs.node_entities))
    passage_offsets = compute_offsets(graphs.mention_passages, len(graphs.passage_lengths))
    entries, exits = expand_groups(passage_offsets, graphs.mention_passages)
    passage_items = graphs.passage_items[graphs.mention_passages[entries]]
    hops = []
    for flow in flows:
        candidates = np.full(len(nodes), -1)
        if flow is flows[-1]:
            candidates[reached] = np.arange(len(reached))
        edges = flow.facts.edges
        passage_masses = to_numpy(flow.passages.entry_masses)[entries] * to_numpy(flow.passages.exit_fractions)[exits]
        masses = [
            (1 - _PROPAGATION_RATE) * to_numpy(flow.node_masses),
            _PROPAGATION_RATE * to_numpy(flow.facts.masses),
            _PROPAGATION_RATE * passage_masses,
        ]
        hops.append(
            HopTrace(
                sources=np.concatenate([nodes, graphs.edge_sources[edges], graphs.mention_nodes[entries]]),
                targets=np.concatenate([nodes, graphs.edge_targets[edges], graphs.mention_nodes[exits]]),
                masses=np.concatenate(masses),
                items=np.concatenate([np.full(len(nodes), NO_ITEM), graphs.edge_facts[edges], passage_items]),
                entities=graphs.node_entities,
                candidates=candidates,
                contributions=np.ones(len(nodes)),
            )
        )
    return hops
