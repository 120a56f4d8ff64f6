"""The receptive field of a set of nodes, complete or sampled (Hamilton et al. 2017)."""

from typing import NamedTuple

import numpy as np

from foreknow.numerics.joins import expand_ranges, sort_unique


class MessagePassingBlock(NamedTuple):
    """One layer's edges. `sources` and `targets` index `nodes`, whose first `target_count` are the targets."""

    nodes: np.ndarray
    target_count: int
    sources: np.ndarray
    targets: np.ndarray
    edge_types: np.ndarray


class NeighbourIndex:
    """Edges `(edges, 3)` of source, edge type and target, deduplicated and sorted by target and then type."""

    def __init__(self, edges: np.ndarray, node_count: int) -> None:
        type_count = int(edges[:, 1].max(initial=0)) + 1
        keys = sort_unique((edges[:, 2] * type_count + edges[:, 1]) * node_count + edges[:, 0])
        target_keys, self.sources = np.divmod(keys, node_count)
        targets, self.edge_types = np.divmod(target_keys, type_count)
        self.degrees = np.bincount(targets, minlength=node_count)
        self._starts = np.cumsum(self.degrees) - self.degrees

    def find_incoming_edges(
        self, nodes: np.ndarray, max_neighbours: int | None = None, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each edge into `nodes`, its target's index in `nodes` and the edge's index.

        A node with more than `max_neighbours` edges gives a systematic sample, which preserves the types' proportions.
        """
        degrees = self.degrees[nodes]
        counts = degrees if max_neighbours is None else degrees.clip(max=max_neighbours)
        rows, steps = expand_ranges(np.zeros_like(counts), counts)
        if max_neighbours is not None:
            offsets = degrees // 2 if rng is None else rng.integers(degrees.clip(1))
            steps = (steps * degrees[rows] + offsets[rows]) // counts[rows]
        return rows, self._starts[nodes][rows] + steps

    def sample_blocks(
        self, nodes: np.ndarray, layers: int, max_neighbours: int | None = None, rng: np.random.Generator | None = None
    ) -> list[MessagePassingBlock]:
        """Return each layer's block, first to last. The last block's targets are `nodes`, which must be distinct."""
        blocks: list[MessagePassingBlock] = []
        for _ in range(layers):
            targets, edges = self.find_incoming_edges(nodes, max_neighbours, rng)
            distinct, first_indices, inverse = np.unique(
                np.r_[nodes, self.sources[edges]], return_index=True, return_inverse=True
            )
            order = np.argsort(first_indices)
            sources = np.argsort(order)[inverse[len(nodes) :]]
            blocks.insert(0, MessagePassingBlock(distinct[order], len(nodes), sources, targets, self.edge_types[edges]))
            nodes = distinct[order]
        return blocks
