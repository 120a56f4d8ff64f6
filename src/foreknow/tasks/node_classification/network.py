"""Two layers of graph convolution, computed only on the neighborhoods of the requested nodes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.data.facts import Facts
from foreknow.graph.neighbours import MessagePassingBlock, NeighbourIndex
from foreknow.graph.nn.layers import RGCN
from foreknow.graph.propagation import Edges
from foreknow.graph.ranking import add_inverse_triples
from foreknow.nn.base import Dropout
from foreknow.numerics.joins import find_distinct_rows
from foreknow.tasks.node_classification.features import NodeFeatures
from foreknow.tasks.node_classification.manifest import NodeNetworkManifest

LAYER_COUNT = 2
_MAX_FULL_RANK_EDGE_TYPES = 128
_BASIS_COUNT = 32
_INITIAL_BIAS = 0.01


class NodeArchitecture(NamedTuple):
    method: str
    """"gcn", "rgcn" or "mlp"."""
    edge_type_count: int
    dense_size: int
    sparse_size: int
    hidden_size: int
    output_size: int

    @classmethod
    def from_manifest(cls, manifest: NodeNetworkManifest) -> "NodeArchitecture":
        return cls(
            method=manifest["method"],
            edge_type_count=manifest["edge_type_count"],
            dense_size=manifest["dense_size"],
            sparse_size=manifest["sparse_size"],
            hidden_size=manifest["hidden_size"],
            output_size=manifest["output_size"],
        )

    def to_manifest(self) -> NodeNetworkManifest:
        return {
            "method": self.method,
            "edge_type_count": self.edge_type_count,
            "dense_size": self.dense_size,
            "sparse_size": self.sparse_size,
            "hidden_size": self.hidden_size,
            "output_size": self.output_size,
        }


class _WeightedEdges(NamedTuple):
    """A sparse matrix, with a row for each target and a column for each source."""

    edges: Edges
    weights: Tensor


class _TypedEdges(NamedTuple):
    edge_index: Tensor
    edge_types: Tensor
    target_count: int


class NodeBatch(NamedTuple):
    """The input of `NodeNetwork`, on its device."""

    dense_features: Tensor
    sparse_features: _WeightedEdges
    identity_features: _WeightedEdges
    """From the rows of `NodeNetwork.identity_weights` to the targets of the first layer."""
    layers: list[_WeightedEdges | _TypedEdges]


def build_neighbour_index(method: str, facts: Facts) -> NeighbourIndex:
    """Add each fact in both directions. "gcn" drops the relations and adds self-loops; "mlp" has only self-loops."""
    node_count = len(facts.entities)
    edges = add_inverse_triples(facts.triples, len(facts.relations))
    if method == "rgcn":
        return NeighbourIndex(edges, node_count)
    nodes = np.arange(node_count)
    self_loops = np.c_[nodes, np.zeros_like(nodes), nodes]
    edges[:, 1] = 0
    return NeighbourIndex(np.r_[edges, self_loops] if method == "gcn" else self_loops, node_count)


def compute_identity_keys(block: MessagePassingBlock, edge_type_count: int) -> np.ndarray:
    """Return an integer for the source node and the type of each edge in `block`."""
    return block.nodes[block.sources] * edge_type_count + block.edge_types


def _propagate_states(layer: nn.Module | None, states: Tensor, edges: _WeightedEdges | _TypedEdges) -> Tensor:
    """Apply an R-GCN `layer` along typed edges. Along weighted edges, only sum the neighbors' `states`."""
    if isinstance(edges, _WeightedEdges):
        return edges.edges.sum_messages(states, edges.weights)
    assert layer is not None
    return layer(states, edges.edge_index, edges.edge_types)[: edges.target_count]


class NodeNetwork(nn.Module):
    """A GCN (Kipf and Welling 2017) or an R-GCN (Schlichtkrull et al. 2018).

    Args:
        architecture: The method and the sizes.
        identity_keys: Sorted results of `compute_identity_keys`. Each gets a learned vector, which is the first layer's
            weight for a one-hot feature of the node. The vectors start at 0, so an untrained one has no effect.
        dropout_rate: The dropout of the sparse inputs and the hidden states.
    """

    identity_keys: Tensor

    def __init__(self, architecture: NodeArchitecture, identity_keys: np.ndarray, dropout_rate: float = 0.0) -> None:
        super().__init__()
        self.architecture = architecture
        self.dropout = Dropout(dropout_rate)
        self._input_size = architecture.dense_size + architecture.sparse_size
        self._is_relational = architecture.method == "rgcn"
        hidden_size = architecture.hidden_size
        self.register_buffer("identity_keys", torch.from_numpy(identity_keys))
        self.identity_weights = nn.Parameter(torch.zeros(len(identity_keys), hidden_size))
        self.bias = nn.Parameter(torch.full((hidden_size,), _INITIAL_BIAS))
        self.input_weights = nn.Parameter(nn.init.xavier_uniform_(torch.empty(max(self._input_size, 1), hidden_size)))
        self.hidden_layer: nn.Module | None = None
        self.output_layer: nn.Module
        if self._is_relational:
            edge_type_count = architecture.edge_type_count
            basis_count = _BASIS_COUNT if edge_type_count > _MAX_FULL_RANK_EDGE_TYPES else None
            if self._input_size:
                self.hidden_layer = RGCN(hidden_size, hidden_size, edge_type_count, basis_count, bias=False)
            self.output_layer = RGCN(hidden_size, architecture.output_size, edge_type_count, basis_count)
        else:
            self.output_layer = nn.Linear(hidden_size, architecture.output_size)

    def _compute_edge_weights(self, block: MessagePassingBlock, graph: NeighbourIndex) -> np.ndarray:
        """Return the normalization of each edge. Sampled edges are scaled up to represent the omitted ones."""
        if self._is_relational:
            _, groups = find_distinct_rows(np.c_[block.targets, block.edge_types])
            return 1 / np.bincount(groups)[groups]
        degrees = graph.degrees[block.nodes]
        return np.sqrt(degrees[block.targets] / degrees[block.sources]) / np.bincount(block.targets)[block.targets]

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        dtype = torch.float32 if array.dtype.kind == "f" else torch.long
        return torch.as_tensor(array, dtype=dtype, device=self.bias.device)

    def _build_weighted_edges(
        self, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, source_count: int, target_count: int
    ) -> _WeightedEdges:
        edges = Edges(self._to_tensor(sources), self._to_tensor(targets), source_count, target_count)
        return _WeightedEdges(edges, self._to_tensor(weights))

    def _build_layer_edges(self, block: MessagePassingBlock, graph: NeighbourIndex) -> _WeightedEdges | _TypedEdges:
        if self._is_relational:
            edge_index = self._to_tensor(np.stack([block.sources, block.targets]))
            return _TypedEdges(edge_index, self._to_tensor(block.edge_types), block.target_count)
        weights = self._compute_edge_weights(block, graph)
        return self._build_weighted_edges(block.sources, block.targets, weights, len(block.nodes), block.target_count)

    def prepare_batch(
        self, blocks: list[MessagePassingBlock], graph: NeighbourIndex, features: NodeFeatures
    ) -> NodeBatch:
        """Gather the inputs for the result of `graph.sample_blocks`."""
        block = blocks[0]
        known_keys = self.identity_keys.cpu().numpy()
        edge_keys = compute_identity_keys(block, self.architecture.edge_type_count)
        key_indices = np.searchsorted(known_keys, edge_keys)
        has_key = np.append(known_keys, -1)[key_indices] == edge_keys
        identity_weights = self._compute_edge_weights(block, graph)[has_key]
        entries = features.sparse[block.nodes].tocoo()
        input_indices = self.architecture.dense_size + entries.col
        return NodeBatch(
            dense_features=self._to_tensor(features.dense[block.nodes]),
            sparse_features=self._build_weighted_edges(
                input_indices, entries.row, entries.data, len(self.input_weights), len(block.nodes)
            ),
            identity_features=self._build_weighted_edges(
                key_indices[has_key], block.targets[has_key], identity_weights, len(known_keys), block.target_count
            ),
            layers=[self._build_layer_edges(layer_block, graph) for layer_block in blocks],
        )

    def _embed_sparse(self, features: _WeightedEdges, weights: Tensor) -> Tensor:
        return features.edges.sum_messages(weights, self.dropout(features.weights))

    def forward(self, batch: NodeBatch) -> Tensor:
        """Return the logits of the last block's targets, `(nodes, output_size)`."""
        hidden: Tensor = self.bias
        if len(self.identity_keys):
            hidden = hidden + self._embed_sparse(batch.identity_features, self.identity_weights)
        if self._input_size:
            states = self._embed_sparse(batch.sparse_features, self.input_weights)
            if dense_size := self.architecture.dense_size:
                states = torch.addmm(states, batch.dense_features, self.input_weights[:dense_size])
            hidden = hidden + _propagate_states(self.hidden_layer, states, batch.layers[0])
        hidden = self.dropout(hidden.relu().expand(batch.identity_features.edges.target_count, -1))
        outputs = _propagate_states(self.output_layer, hidden, batch.layers[1])
        return outputs if self._is_relational else self.output_layer(outputs)

    def compute_squared_norm(self) -> Tensor:
        """Return the sum of the squares of the weights, without the biases."""
        weights = [parameter.flatten() for parameter in self.parameters() if parameter.ndim > 1]
        return torch.stack([weight @ weight for weight in weights]).sum()
