"""The Graph Search Neural Network (Marino et al. 2017): gated propagation on a growing subgraph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from foreknow.errors import DataError
from foreknow.graph.neighbours import NeighbourIndex
from foreknow.graph.propagation import Edges
from foreknow.graph.ranking import add_inverse_triples
from foreknow.numerics.joins import lookup_rows

_DECAY = 0.3
_MAX_DISTANCE = 3
_MIN_SEED_COUNT = 3
_MAX_NEIGHBOURS = 100
_UNEXPANDED, _EXPANDING, _EXPANDED = range(3)


class GraphSearchResult(NamedTuple):
    """Each example's active nodes, all in one list, in the order in which they were reached."""

    examples: np.ndarray
    nodes: np.ndarray
    outputs: Tensor
    """`(active, width)`."""
    importances: list[Tensor]
    """Logits after each step but the last, for the nodes that were active then."""
    edges: np.ndarray
    """`(edges, 3)`: source, relation and target, with source and target as indices into `nodes`."""
    gates: list[Tensor]
    """A 1 for each edge that each step added. The gradient of a result tells how much that edge added to it."""


class GSNN(nn.Module):
    """Propagates detections over a graph. The cost of a step depends on the active nodes, not on the graph's size.

    Args:
        facts: `(facts, 3)`, the indices of subject, relation and object. Messages pass in both directions.
        nodes: The number of nodes.
        relations: The number of relations.
        width: The width of the node states.
        steps: The number of propagation steps.
        expand: How many of each example's most important nodes add up to 100 neighbours between steps.
        threshold: Nodes detected above it start the search, as do each example's best 3.

    Example:
        >>> import torch, foreknow as fk
        >>> network = fk.GSNN(torch.tensor([[0, 0, 1], [1, 0, 2]]), nodes=3, relations=1)
        >>> network(torch.tensor([[0.9]]), detected=[0]).nodes.tolist()
        [0, 1, 2]
    """

    def __init__(
        self,
        facts: np.ndarray | Tensor,
        nodes: int,
        relations: int,
        width: int = 16,
        steps: int = 3,
        expand: int = 5,
        threshold: float = 0.5,
    ) -> None:
        super().__init__()
        facts = np.asarray(facts, dtype=np.int64).reshape(-1, 3)
        if ((facts < 0) | (facts >= [nodes, relations, nodes])).any():
            raise DataError(f"The facts must name {nodes} nodes and {relations} relations, numbered from 0.")
        self.nodes = nodes
        self.relations = relations
        self.steps = steps
        self.expand = expand
        self.threshold = threshold
        self._edges = add_inverse_triples(facts, relations)
        self._graph = NeighbourIndex(self._edges, nodes)
        self.biases = nn.Parameter(torch.zeros(nodes, 1))
        self.kinds = nn.Parameter(torch.randn(2 * relations, width))
        self.start = nn.Linear(3, width, bias=False)
        self.send = nn.Linear(width, width, bias=False)
        self.update = nn.GRUCell(width, width)
        self.importance = nn.Linear(width + 4, 1)
        self.output = nn.Sequential(nn.Linear(width + 4, width), nn.Tanh())

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.kinds.device)

    def _expand_nodes(
        self, keys: np.ndarray, is_expanded: np.ndarray, selected: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Append the neighbours of `keys[selected]`. Return the keys, and the new edges in both directions."""
        examples, nodes = np.divmod(keys[selected], self.nodes)
        rows, edges = self._graph.find_incoming_edges(nodes, _MAX_NEIGHBOURS)
        reached = examples[rows] * self.nodes + self._graph.sources[edges]
        keys = np.r_[keys, np.setdiff1d(reached, keys)]
        order = np.argsort(keys)
        sources = order[np.searchsorted(keys[order], reached)]
        targets = selected[rows]
        edge_types = self._graph.edge_types[edges]
        status = np.zeros(len(keys), dtype=np.int8)
        status[np.flatnonzero(is_expanded)] = _EXPANDED
        status[selected] = _EXPANDING
        inward = np.c_[sources, edge_types, targets]
        outward = np.c_[targets, (edge_types + self.relations) % (2 * self.relations), sources]
        return keys, np.r_[inward[status[sources] != _EXPANDED], outward[status[sources] == _UNEXPANDED]]

    def _propagate(self, states: Tensor, edges: np.ndarray, gates: Tensor) -> Tensor:
        """Messages are summed for each target and relation, and then scaled by that relation's vector."""
        pairs, inverse, counts = np.unique(
            edges[:, 2] * len(self.kinds) + edges[:, 1], return_inverse=True, return_counts=True
        )
        targets, edge_types = map(self._to_tensor, np.divmod(pairs, len(self.kinds)))
        weights = gates * self._to_tensor(counts[inverse] ** -0.5).to(gates)
        sums = Edges(self._to_tensor(edges[:, 0]), self._to_tensor(inverse), len(states), len(pairs)).sum_messages(
            self.send(states), weights
        )
        return self.update(
            torch.zeros_like(states).index_add(0, targets, sums * self.kinds.index_select(0, edge_types)), states
        )

    def forward(
        self, detections: Tensor, detected: Sequence[int] | np.ndarray, traced: bool = False
    ) -> GraphSearchResult:
        """`detections` are probabilities, `(examples, columns)`, and `detected` holds a different node for each column.

        With `traced`, the edges' gates take gradients.
        """
        column_nodes = np.asarray(detected, dtype=np.int64)
        if detections.shape[1:] != column_nodes.shape or len(
            np.unique(column_nodes[(column_nodes >= 0) & (column_nodes < self.nodes)])
        ) < len(column_nodes):
            raise DataError(f"Each column of the detections needs a node of its own, from 0 to {self.nodes - 1}.")
        best = detections.topk(min(_MIN_SEED_COUNT, len(column_nodes))).indices
        starts = (detections > self.threshold).scatter(1, best, True) & (detections > 0)
        rows, columns = starts.numpy(force=True).nonzero()
        keys = np.unique(rows * self.nodes + column_nodes[columns])
        edges = self._edges[:0]
        selected = np.arange(len(keys))
        is_expanded = np.zeros(len(keys), dtype=bool)
        padded = nn.functional.pad(detections, (0, 1))
        states = self.kinds[:0]
        gates = []
        importances = []
        for step in range(self.steps):
            keys, new_edges = self._expand_nodes(keys, is_expanded, selected)
            is_expanded = np.pad(is_expanded, (0, len(keys) - len(is_expanded)))
            edges = np.r_[edges, new_edges]
            is_expanded[selected] = True
            examples, nodes = np.divmod(keys, self.nodes)
            columns = lookup_rows(
                nodes[:, None], column_nodes[:, None], np.arange(len(column_nodes)), len(column_nodes)
            )
            probabilities = padded[self._to_tensor(examples), self._to_tensor(columns)]
            annotations = torch.stack(
                [probabilities, (probabilities + 1e-12).sqrt(), (probabilities > 0).to(probabilities)], 1
            )
            gates.append(probabilities.new_ones(len(new_edges), requires_grad=traced))
            states = self._propagate(
                torch.cat([states, self.start(annotations[len(states) :]).tanh()]), edges, torch.cat(gates)
            )
            features = torch.cat([states, annotations, self.biases.index_select(0, self._to_tensor(nodes))], 1)
            if step + 1 < self.steps:
                importances.append(self.importance(features)[:, 0])
                order = np.lexsort((-importances[-1].numpy(force=True), examples))
                order = order[~is_expanded[order]]
                selected = order[
                    np.arange(len(order)) - np.searchsorted(examples[order], examples[order]) < self.expand
                ]
        return GraphSearchResult(examples, nodes, self.output(features), importances, edges, gates)

    def nearness(self, nodes: Sequence[int]) -> sparse.csr_array:
        """Return `(all nodes, len(nodes))`: 0.3 to the power of the distance, up to 3 hops. Node −1 gives zeros."""
        steps = sparse.csr_array((np.ones(len(self._edges)), tuple(self._edges[:, ::2].T)), (self.nodes, self.nodes))
        known = np.flatnonzero(np.asarray(nodes) >= 0)
        near = sparse.csr_array((np.ones(len(known)), (np.asarray(nodes)[known], known)), (self.nodes, len(nodes)))
        for hops in range(1, _MAX_DISTANCE + 1):
            near = near.maximum((steps @ near).astype(bool) * _DECAY**hops)
        return near

    @staticmethod
    def importance_loss(search: GraphSearchResult, nearness: sparse.csr_array, labels: np.ndarray | Tensor) -> Tensor:
        """Fit each importance to the node's `nearness` to a true label. `labels` is `(examples, labels)`, 0 or 1."""
        count = len(search.importances[-1]) if search.importances else 0
        near = nearness[search.nodes[:count]].toarray() * np.asarray(labels)[search.examples[:count]]
        targets = torch.from_numpy(near.max(1)).to(search.outputs)
        losses = (
            binary_cross_entropy_with_logits(logits, targets[: len(logits)], reduction="sum")
            for logits in search.importances
        )
        return sum(losses, search.outputs.new_zeros(())) / max(count, 1)
