"""The default network for questions. It predicts the `PathPlan` that `query.paths.follow_paths` executes.

A question is encoded once for each of its topics, with that topic masked. No parameter belongs to an entity, so
entities can be added and removed after training.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, layer_norm, logsigmoid, normalize, pad

from foreknow.graph.corpus import ENTITY, FLAG_COUNT, FLAGS
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.nn.recurrent import BiLSTM, PaddingPlan
from foreknow.graph.query.distant_supervision import DistantSupervisionBatch
from foreknow.graph.query.paths import HOP_PARAMETER_COUNT, MENTION_WIDTH, PathPlan, split_hop_parameters
from foreknow.graph.query.questions import LinkedQuestion, Topic
from foreknow.graph.query.walk import apply_exploration
from foreknow.graph.ragged import expand_groups
from foreknow.graph.tensors import build_edges, select_rows

WIDTH = 128
MENTION_FEATURE_WIDTH = MENTION_WIDTH - 1
"""The last coordinate of a mention's vector is the constant 1, so that a query's last coordinate is a bias."""
_MENTION_HIDDEN_WIDTH = 96
_DROPOUT = 0.1
_CAPITALIZATION_DROPOUT = 0.5
_TYPICAL_NAME_LENGTH = 8
_INITIAL_SURFACE_WEIGHTS = (5.0, 1.0, 1.0, 1.0)
_INITIAL_ENTRY_BIAS = -1.0
_INITIAL_EXIT_BIAS = -3.0
_INITIAL_FLAG_SCALE = 0.3
_INITIAL_HOP_HEAD_SCALE = 0.1
_ATTENTION_SCALE = 0.3
_QUERY_RESIDUAL_SCALE = 0.5
_RELATION_PARAMETER_SCALE = 2.0
# At the first hop, a relation's logit gains `_SIMILARITY_SCALE * (cosine - _SIMILARITY_THRESHOLD)` from its name.
_SIMILARITY_SCALE = 12.0
_SIMILARITY_THRESHOLD = 0.25
_COMPATIBILITY_SMOOTHING = 0.02
_UNSEEN_RELATION_PENALTY = 8.0
"""Subtracted from the logit of a relation that training did not see, at every hop but the first."""
_PREDICTION_GATE_SCALE = 2.5
_MAX_NEGATIVE_PROBABILITY = 0.99


def _extract_surface_features(question: LinkedQuestion, topic: Topic) -> list[float]:
    """The first two features depend on capitalization."""
    text = question.text[topic.start : topic.end]
    return [topic.is_exact, text != text.lower(), topic.has_typo, np.log(len(text) / _TYPICAL_NAME_LENGTH)]


class PathReasoningNetwork(nn.Module):
    """Predicts paths from the token states of a frozen encoder.

    The relation of the first hop is also scored by the similarity of its name to the question's words. That score is
    the only one for a relation that training did not see, and for a generated question, whose template the network
    would otherwise memorize.

    Args:
        input_width: The width of the encoder's states.
        relation_count: The number of relations in training. Each table by edge type has two further rows, for both
            directions of unseen relations, which stay zero.
        hop_count: The length of the longest path.

    Attributes:
        exploration_rate: See `apply_exploration`.
    """

    def __init__(self, input_width: int, relation_count: int, hop_count: int) -> None:
        super().__init__()
        row_count = 2 * relation_count + 2
        self.exploration_rate = 0.0
        self.token_projection = nn.Linear(input_width + 1, WIDTH)
        self.question_lstm = BiLSTM(WIDTH, 2 * WIDTH)
        self.gate_and_length_head = nn.Linear(2 * WIDTH, 1 + hop_count)
        self.attention_queries = nn.ModuleList(nn.Linear(3 * WIDTH, WIDTH) for _ in range(hop_count))
        self.name_projection = nn.Linear(input_width, 2 * WIDTH)
        self.relation_embeddings = nn.Parameter(torch.zeros(row_count, WIDTH))
        self.direction_head = nn.Linear(WIDTH, 1, bias=False)
        self.hop_head = nn.Linear(2 * WIDTH, HOP_PARAMETER_COUNT)
        self.return_head = nn.Linear(2 * WIDTH, hop_count)
        self.surface_weights = nn.Parameter(torch.tensor(_INITIAL_SURFACE_WEIGHTS))
        self.mention_projection = nn.Sequential(
            nn.Linear(2 * input_width, _MENTION_HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(_MENTION_HIDDEN_WIDTH, MENTION_FEATURE_WIDTH),
        )
        self.flag_embeddings = nn.Parameter(_INITIAL_FLAG_SCALE * torch.randn(FLAG_COUNT, MENTION_FEATURE_WIDTH))
        self.role_embeddings = nn.Parameter(torch.zeros(row_count, MENTION_FEATURE_WIDTH))
        self.relation_hop_parameters = nn.Parameter(torch.zeros(row_count, HOP_PARAMETER_COUNT))
        """How passages state each relation. `hop_head` adds the part that depends on the question."""
        with torch.no_grad():
            self.hop_head.weight *= _INITIAL_HOP_HEAD_SCALE
            self.hop_head.bias[MENTION_WIDTH - 1] = _INITIAL_ENTRY_BIAS
            self.hop_head.bias[2 * MENTION_WIDTH - 1] = _INITIAL_EXIT_BIAS
            self.direction_head.weight.zero_()

    def _compute_softmax(self, logits: Tensor) -> Tensor:
        return apply_exploration(logits, logits.log_softmax(1), self.exploration_rate, 1 / logits.shape[1])

    def _encode_questions(self, questions: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return `(states, tokens, is_padding)`, each `(walkers, max_length, ...)`. Padding repeats the last token."""
        lengths = np.array([len(question) for question in questions])
        tokens = torch.cat(list(questions)).float()
        projected = self.token_projection(dropout(tokens, _DROPOUT, self.training))
        lstm_states = self.question_lstm(projected, PaddingPlan(lengths, tokens.device))
        states = projected + 2 * lstm_states.view(-1, 2, WIDTH).sum(1)
        positions = np.arange(lengths.max())
        rows = np.minimum(positions, lengths[:, None] - 1) + (lengths.cumsum() - lengths)[:, None]
        return (
            select_rows(states, rows.ravel()).unflatten(0, rows.shape),
            select_rows(tokens, rows.ravel()).unflatten(0, rows.shape),
            torch.as_tensor(positions >= lengths[:, None], device=tokens.device),
        )

    def forward(
        self,
        questions: Sequence[Tensor],
        relation_names: Tensor,
        edge_type_rows: np.ndarray,
        type_compatibility: Tensor,
        is_generated: Tensor,
    ) -> PathPlan:
        """Predict a plan for each walker.

        Args:
            questions: For each walker, token states `(tokens, input_width + 1)` whose last column marks the topic.
            relation_names: `(relations, input_width)`, the encoded names of the knowledge base's relations.
            edge_type_rows: `(edge_types,)`, the row of each of the knowledge base's edge types in the tables.
            type_compatibility: `(walkers, edge_types)`, from `Adjacency.compute_type_compatibility`.
            is_generated: `(walkers, 1)`.
        """
        states, tokens, is_padding = self._encode_questions(questions)
        topic_markers = tokens[..., -1:]
        summary = torch.cat([states.amax(1), (states * topic_markers).sum(1) / topic_markers.sum(1)], 1)
        embeddings = select_rows(self.relation_embeddings, edge_type_rows)
        is_unseen = torch.as_tensor(edge_type_rows >= len(self.relation_embeddings) - 2, device=states.device)
        names = normalize(relation_names, dim=1)
        relation_vectors = self.name_projection(names).view(-1, WIDTH) + embeddings
        relation_parameters = _RELATION_PARAMETER_SCALE * select_rows(self.relation_hop_parameters, edge_type_rows)
        direction_signs = states.new_tensor(1 - 2 * (edge_type_rows % 2))
        # Subtracting the marker keeps the topic's placeholder from matching a name.
        similarities = (normalize(tokens[..., :-1], dim=2) @ names.T - topic_markers).amax(1)
        name_logits = _SIMILARITY_SCALE * (similarities - _SIMILARITY_THRESHOLD).repeat_interleave(2, 1)
        name_logits = name_logits + (_COMPATIBILITY_SMOOTHING + type_compatibility).log()

        context = states.new_zeros(len(questions), WIDTH)
        weights_by_hop = []
        parameters_by_hop = []
        for hop, attention_query in enumerate(self.attention_queries):
            query = attention_query(torch.cat([summary, context], 1)).tanh()
            scores = (_ATTENTION_SCALE * states @ query[..., None]).masked_fill(is_padding[..., None], -torch.inf)
            context = (scores.softmax(1) * states).sum(1) + _QUERY_RESIDUAL_SCALE * query
            logits = torch.where(is_generated, 0, context @ embeddings.T)
            if hop == 0:
                direction = 2 * self.direction_head(context).tanh()
                direction = torch.where(is_generated, direction, direction.detach())
                logits = logits + name_logits + direction * direction_signs
                if is_unseen.any():
                    logits = _rescore_unseen_relations(logits, name_logits, is_unseen)
                no_relation_log_probs = -pad(logits, (0, 1)).logsumexp(1)
            else:
                logits = logits - _UNSEEN_RELATION_PENALTY * is_unseen
            # The padded logit of 0 is the option of following no relation.
            weights = self._compute_softmax(pad(logits, (0, 1)))[:, :-1]
            features = layer_norm(torch.cat([context, weights @ relation_vectors], 1), (2 * WIDTH,)) / 2
            weights_by_hop.append(weights)
            parameters_by_hop.append(self.hop_head(features) + weights @ relation_parameters)

        gate_and_length_logits = self.gate_and_length_head(summary)
        parameters = torch.stack(parameters_by_hop, 1)
        return_logits = parameters[..., -1:] + self.return_head(summary)[..., None]
        return PathPlan(
            gate_logits=gate_and_length_logits[:, 0],
            length_probabilities=self._compute_softmax(gate_and_length_logits[:, 1:]),
            edge_type_weights=torch.stack(weights_by_hop, 1),
            hop_parameters=torch.cat([parameters[..., :-1], return_logits], 2),
            no_relation_log_probs=no_relation_log_probs,
        )

    def compute_gate_logits(self, plan: PathPlan, topics: Sequence[tuple[LinkedQuestion, Topic]]) -> Tensor:
        """Add how each topic is written to the plan's logits. Training drops capitalization at random, as users do."""
        rows = [_extract_surface_features(question, topic) for question, topic in topics]
        features = self.surface_weights.new_tensor(np.array(rows, np.float32))
        if self.training:
            features[:, :2] *= torch.rand_like(features[:, :1]) < 1 - _CAPITALIZATION_DROPOUT
        return plan.gate_logits + features @ self.surface_weights

    def compute_gates(self, plan: PathPlan, topics: Sequence[tuple[LinkedQuestion, Topic]]) -> Tensor:
        """Return `(walkers,)`, the probability that each topic is a condition. It is 1 for a marked topic."""
        is_marked = torch.tensor([question.is_marked for question, _ in topics], device=plan.gate_logits.device)
        scale = 1 if self.training else _PREDICTION_GATE_SCALE
        return (self.compute_gate_logits(plan, topics) * scale).sigmoid().masked_fill(is_marked, 1.0)

    def add_flag_embeddings(self, knowledge_base: KnowledgeBase, links: np.ndarray, features: Tensor) -> Tensor:
        """Extend the output of `mention_projection` for `links` to vectors `(links, MENTION_WIDTH)`."""
        flags = (knowledge_base.corpus.links[links, FLAGS, None] >> np.arange(FLAG_COUNT)) & 1
        return pad(features + features.new_tensor(flags) @ self.flag_embeddings, (0, 1), value=1.0)

    def embed_mentions(
        self, knowledge_base: KnowledgeBase, edge_type_rows: np.ndarray, links: np.ndarray, features: Tensor
    ) -> Tensor:
        """As `add_flag_embeddings`, and add an embedding for each edge type that the mention's entity has."""
        graph = knowledge_base.adjacency
        segment_ids, bundles = expand_groups(graph.bundle_offsets, knowledge_base.corpus.links[links, ENTITY])
        rows = edge_type_rows[graph.bundle_edge_types[bundles]]
        edges = build_edges(rows, segment_ids, len(self.role_embeddings), len(links), features.device)
        return self.add_flag_embeddings(knowledge_base, links, features + edges.sum_messages(self.role_embeddings))

    def compute_distant_supervision_loss(
        self, batch: DistantSupervisionBatch, edge_type_rows: np.ndarray, vectors: Tensor
    ) -> Tensor:
        """Return the binary cross-entropy of each group's best exit, summed and divided by the number of queries.

        `vectors` are those of `add_flag_embeddings` for the batch's entry links, followed by its exit links.
        """
        relation_parameters = select_rows(self.relation_hop_parameters, edge_type_rows[batch.edge_types])
        queries, _ = split_hop_parameters(self.hop_head.bias + _RELATION_PARAMETER_SCALE * relation_parameters)
        entries, exits = vectors.split([len(batch.entry_links), len(batch.exit_links)])
        exit_logits = (select_rows(queries.exit, batch.exit_queries) * exits).sum(1)
        biases = select_rows(queries.same_sentence_bias, batch.exit_queries)
        exit_logits = exit_logits + biases * exits.new_tensor(batch.is_same_sentence)
        entry_log_probs = logsigmoid((queries.entry * entries).sum(1))
        log_probs = select_rows(entry_log_probs, batch.exit_queries) + logsigmoid(exit_logits)
        groups = torch.as_tensor(batch.exit_groups, device=log_probs.device)
        best = log_probs.new_zeros(len(batch.labels)).scatter_reduce(0, groups, log_probs, "amax", include_self=False)
        negative_log_probs = torch.log1p(-_MAX_NEGATIVE_PROBABILITY * best.exp())
        log_likelihoods = torch.where(best.new_tensor(batch.labels) > 0, best, negative_log_probs)
        return -log_likelihoods.sum() / max(len(batch.entry_links), 1)


def _rescore_unseen_relations(logits: Tensor, name_logits: Tensor, is_unseen: Tensor) -> Tensor:
    """Score unseen relations so that one outweighs all trained relations if its name matches better than theirs."""
    trained_total = pad(logits[:, ~is_unseen], (0, 1)).logsumexp(1, True)
    best_trained_name = pad(name_logits[:, ~is_unseen], (0, 1)).amax(1, True)
    return torch.where(is_unseen, trained_total + 2 * (name_logits - best_trained_name), logits)
