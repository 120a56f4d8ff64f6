"""A concept graph's correction to each label's logit, and the edges that explain it (Marino et al. 2017)."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from foreknow.data.facts import Facts
from foreknow.graph.entity_index import ABSENT, EntityIndex
from foreknow.graph.nn.gsnn import GSNN, GraphSearchResult
from foreknow.serialization.state import JsonObject

type NamedDetections = Sequence[Mapping[str, float]]
"""For each example, the probabilities of concepts by name."""

_HIDDEN_WIDTH = 16
_MAX_EXPLANATION_EDGES = 5
_DECIMALS = 4


class ConceptGraphHead(nn.Module):
    """Searches a graph from the detected concepts, and maps the states of the visited nodes to logit corrections.

    A label's correction is the sum of two terms: `node_head` applied to the state of the label's node, and
    `pooled_head` applied to the sum of all states, each weighted by its node's row of `node_keys`.

    Args:
        facts: The concept graph.
        label_names: The name of each output. A label need not be a node.
    """

    def __init__(self, facts: Facts, label_names: Sequence[str]) -> None:
        super().__init__()
        self.facts = facts
        self._entity_index = EntityIndex(facts.entities, facts.aliases)
        self._label_nodes = np.array(list(map(self._entity_index.find_index, label_names)))
        self._node_labels = np.full(len(facts.entities) + 1, ABSENT)  # The last entry is that of the index `ABSENT`.
        self._node_labels[self._label_nodes] = np.arange(len(label_names))
        self.search = GSNN(facts.triples, len(facts.entities), len(facts.relations), _HIDDEN_WIDTH)
        self.node_keys = nn.Parameter(torch.zeros(len(facts.entities), _HIDDEN_WIDTH))
        self.node_head = nn.Linear(_HIDDEN_WIDTH, 1)
        self.pooled_head = nn.Linear(_HIDDEN_WIDTH, len(label_names), bias=False)
        nn.init.zeros_(self.node_head.weight)
        nn.init.zeros_(self.node_head.bias)

    @cached_property
    def importance_targets(self) -> sparse.csr_array:
        """The targets of the importance loss: how near each node is to each label's node."""
        return self.search.nearness(self._label_nodes.tolist())

    def _merge_detections(
        self, label_probabilities: Tensor, named_detections: NamedDetections
    ) -> tuple[Tensor, np.ndarray]:
        """Return the maximum of both kinds of detection `(examples, detected_nodes)`, and the indices of the nodes."""
        example_count = len(label_probabilities)
        names = list(dict.fromkeys(name for detections in named_detections for name in detections))
        rows = [[detections.get(name, 0) for name in names] for detections in named_detections]
        named_probabilities = label_probabilities.new_tensor(rows).view(example_count, len(names))
        # `ABSENT` is always included, so column 0 collects the names that are not nodes.
        source_nodes = [ABSENT, *self._label_nodes, *map(self._entity_index.find_index, names)]
        nodes, columns = np.unique(source_nodes, return_inverse=True)
        index = torch.as_tensor(columns[1:], device=label_probabilities.device).expand(example_count, -1)
        probabilities = torch.cat([label_probabilities, named_probabilities], 1)
        merged = probabilities.new_zeros(example_count, len(nodes)).scatter_reduce(1, index, probabilities, "amax")
        return merged[:, 1:], nodes[1:]

    def forward(
        self, label_probabilities: Tensor, named_detections: NamedDetections, is_traced: bool = False
    ) -> tuple[Tensor, GraphSearchResult]:
        """Return the corrections `(examples, labels)`, and the search that produced them.

        Args:
            label_probabilities: The detectors' probabilities, `(examples, labels)`.
            named_detections: The detections that came with each example.
            is_traced: Whether the search records a differentiable gate for each message.
        """
        search = self.search(*self._merge_detections(label_probabilities, named_detections), is_traced)
        device = label_probabilities.device
        example_indices = torch.as_tensor(search.examples, device=device)
        node_indices = torch.as_tensor(search.nodes, device=device)
        label_indices = torch.as_tensor(self._node_labels[search.nodes], device=device)
        weighted_states = search.outputs * self.node_keys.index_select(0, node_indices)
        pooled_states = label_probabilities.new_zeros(len(label_probabilities), _HIDDEN_WIDTH)
        pooled_states = pooled_states.index_add(0, example_indices, weighted_states)
        node_terms = self.node_head(search.outputs)[:, 0].masked_fill(label_indices == ABSENT, 0)
        pooled_terms = self.pooled_head(pooled_states) / _HIDDEN_WIDTH
        return pooled_terms.index_put((example_indices, label_indices), node_terms, accumulate=True), search

    def _to_triples(self, search: GraphSearchResult, edge_indices: np.ndarray) -> list[tuple[int, int, int]]:
        """Return the distinct facts along which the messages `edge_indices` passed, in either direction."""
        relation_count = len(self.facts.relations)
        triples = []
        for source, edge_type, target in search.edges[edge_indices]:
            if edge_type < relation_count:
                triples.append((search.nodes[source], edge_type, search.nodes[target]))
            else:
                triples.append((search.nodes[target], edge_type - relation_count, search.nodes[source]))
        return list(dict.fromkeys(triples))

    def _build_explanation(
        self, label: int, triples: Sequence[tuple[int, int, int]], detections: Mapping[int, float], correction: float
    ) -> JsonObject:
        entities = self.facts.entities
        nodes = {node for subject, _, target in triples for node in (subject, target)} | {self._label_nodes[label]}
        concepts = sorted(((detections[node], entities[node]) for node in nodes if detections.get(node)), reverse=True)
        return {
            "concepts": [{"name": name, "detection": round(probability, _DECIMALS)} for probability, name in concepts],
            "edges": [
                [entities[subject], self.facts.relations[relation], entities[target]]
                for subject, relation, target in triples
            ],
            "added": round(correction, _DECIMALS),
        }

    def explain(
        self, label_probabilities: Tensor, named_detections: NamedDetections, label_indices: Sequence[Sequence[int]]
    ) -> list[list[JsonObject]]:
        """Explain each of each example's `label_indices`.

        Returns:
            For each label: the `"edges"` whose messages raise its logit most, the detected `"concepts"` on those edges,
            and the correction, as `"added"`.
        """
        with torch.enable_grad():
            corrections, search = self(label_probabilities, named_detections, is_traced=True)
        detections, detected_nodes = self._merge_detections(label_probabilities, named_detections)
        node_detections = [dict(zip(detected_nodes.tolist(), row)) for row in detections.tolist()]
        edge_examples = search.examples[search.edges[:, 0]]
        explanations: list[list[JsonObject]] = [[] for _ in label_indices]
        # Examples are independent, so one backward pass serves one label of every example.
        for position in range(max(map(len, label_indices))):
            rows = [row for row, labels in enumerate(label_indices) if position < len(labels)]
            labels = [label_indices[row][position] for row in rows]
            with torch.enable_grad():
                gradients = torch.autograd.grad(corrections[rows, labels].sum(), search.gates, retain_graph=True)
            attributions = torch.cat(gradients).numpy(force=True)
            for row, label in zip(rows, labels):
                candidates = np.flatnonzero((edge_examples == row) & (attributions > 0))
                strongest = candidates[np.argsort(-attributions[candidates])[:_MAX_EXPLANATION_EDGES]]
                triples = self._to_triples(search, strongest)
                correction = corrections[row, label].item()
                explanations[row].append(self._build_explanation(label, triples, node_detections[row], correction))
        return explanations
