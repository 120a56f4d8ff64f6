"""The rules and the edges behind a node's predicted label."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from foreknow.data.cells import to_name_list
from foreknow.data.facts import Facts
from foreknow.data.outputs import IGNORE_INDEX
from foreknow.graph.ragged import compute_offsets
from foreknow.logic.rules.syntax import Rule
from foreknow.report.text import RuleEntry
from foreknow.tasks.node_classification.dataset import NodeLabels
from foreknow.tasks.supervised.class_schema import ClassSchema

_MAX_LISTED_EDGES = 5

type NodeLabel = str | list[str]
"""A class, or the labels of a multilabel task."""


class NodeLabelChange(TypedDict):
    """The network's label and the label under the rules, with the rules that apply to the node."""

    name: str
    before: NodeLabel
    after: NodeLabel
    rules: list[RuleEntry]


class SupportingEdges(TypedDict):
    """Facts that link the node to training nodes with the label `name`."""

    name: str
    edges: list[list[str]]


class NodeExplainer:
    """Indexes the graph once, so that explaining a node takes time proportional to its degree."""

    def __init__(
        self, schema: ClassSchema, facts: Facts, labels: NodeLabels, affected_nodes: Sequence[tuple[Rule, np.ndarray]]
    ) -> None:
        self._schema = schema
        self._facts = facts
        self._affected_nodes = affected_nodes
        self._targets = np.full((len(facts.entities), *labels.targets.shape[1:]), IGNORE_INDEX, np.int32)
        self._targets[labels.nodes] = labels.targets
        # Fact n has its subject at index 2n and its object at 2n + 1, so `index ^ 1` is the opposite endpoint.
        self._endpoints = facts.triples[:, ::2].ravel()
        self._endpoint_order = self._endpoints.argsort(kind="stable")
        self._offsets = compute_offsets(self._endpoints, len(facts.entities))

    def explain_node(self, node: int, before: NodeLabel, after: NodeLabel) -> list[NodeLabelChange | SupportingEdges]:
        """Explain the prediction `after`, given that the network alone predicts `before`."""
        entries: list[NodeLabelChange | SupportingEdges] = []
        if before != after:
            rules: list[RuleEntry] = [rule.citation for rule, is_affected in self._affected_nodes if is_affected[node]]
            entries.append({"name": "label", "before": before, "after": after, "rules": rules})
        endpoint_indices = self._endpoint_order[self._offsets[node] : self._offsets[node + 1]]
        neighbour_targets = self._targets[self._endpoints[endpoint_indices ^ 1]]
        for label in to_name_list(after):
            index = self._schema.names.index(label)
            has_label = neighbour_targets[:, index] == 1 if self._schema.is_multilabel else neighbour_targets == index
            fact_indices = np.unique(endpoint_indices[has_label] // 2)[:_MAX_LISTED_EDGES]
            if len(fact_indices):
                entries.append({"name": label, "edges": [list(self._facts[row]) for row in fact_indices]})
        return entries
