"""Facts as adjacency lists in compressed sparse row form."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import scipy.sparse

from foreknow.graph.ragged import compute_offsets, expand_groups


class Adjacency:
    """Each fact as two directed edges: relation `r` has the edge type `2r` forwards and `2r + 1` backwards.

    Edges are sorted by source and then by type. A bundle is a run of edges with the same source and type, so a
    traversal can score a bundle without reading its edges.

    Attributes:
        offsets: `(entities + 1,)`, the range of each entity's edges.
        edge_types, targets, fact_indices: `(edges,)`.
        bundle_offsets: `(entities + 1,)`, the range of each entity's bundles.
        bundle_starts, bundle_sizes, bundle_edge_types: `(bundles,)`.
    """

    def __init__(self, triples: np.ndarray, entity_count: int, relation_count: int) -> None:
        self.edge_type_count = 2 * relation_count
        subjects, relations, objects = triples.T
        forward_keys = subjects * self.edge_type_count + 2 * relations
        backward_keys = objects * self.edge_type_count + 2 * relations + 1
        keys = np.concatenate([forward_keys, backward_keys])
        order = keys.argsort(kind="stable")
        sources, self.edge_types = np.divmod(keys[order], max(self.edge_type_count, 1))
        self.targets = np.concatenate([objects, subjects])[order]
        self.fact_indices = order % max(len(triples), 1)
        self.offsets = compute_offsets(sources, entity_count)
        self.bundle_starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        self.bundle_sizes = np.diff(self.bundle_starts, append=len(keys))
        self.bundle_edge_types = self.edge_types[self.bundle_starts]
        self.bundle_offsets = compute_offsets(sources[self.bundle_starts], entity_count)

    def get_bundle_targets(self, bundle: int) -> np.ndarray:
        start = self.bundle_starts[bundle]
        return self.targets[start : start + self.bundle_sizes[bundle]]

    @cached_property
    def _overlap_coefficients(self) -> scipy.sparse.csr_array:
        """For two edge types, the fraction of the rarer type's sources that also have the other type."""
        source_counts = np.bincount(self.bundle_edge_types)
        incidence = scipy.sparse.csr_array(
            (np.ones(len(self.bundle_edge_types), np.float32), self.bundle_edge_types, self.bundle_offsets),
            (len(self.offsets) - 1, self.edge_type_count),
        )
        overlaps = (incidence.T @ incidence).tocoo()
        overlaps.data /= np.minimum(source_counts[overlaps.row], source_counts[overlaps.col])
        return overlaps.tocsr()

    def compute_type_compatibility(self, entity_groups: Sequence[Sequence[int]]) -> np.ndarray:
        """Return how typical each edge type is of each group of entities: `(groups, edge_types)`, in [0, 1].

        The value is the largest overlap with an edge type that the group has. A film whose director is missing is
        therefore still compatible with "director", and a year is not. A group without facts gets 1 for every type.
        """
        overlaps = self._overlap_coefficients
        entities = np.array([entity for group in entity_groups for entity in group], np.int64)
        group_of_entity = np.repeat(np.arange(len(entity_groups)), list(map(len, entity_groups)))
        entity_of_bundle, bundles = expand_groups(self.bundle_offsets, entities)
        bundle_of_entry, entries = expand_groups(overlaps.indptr, self.bundle_edge_types[bundles])
        groups = group_of_entity[entity_of_bundle[bundle_of_entry]]
        compatibility = np.zeros((len(entity_groups), self.edge_type_count), np.float32)
        np.maximum.at(compatibility, (groups, overlaps.indices[entries]), overlaps.data[entries])
        compatibility[~compatibility.any(1)] = 1
        return compatibility
