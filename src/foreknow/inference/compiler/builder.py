"""Incremental construction of a smooth, decomposable, deterministic circuit."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from foreknow.inference.compiler.budget import StepBudget

IMPOSSIBLE = -1
"""The node that no assignment satisfies."""
_MAX_INLINED_FACTORS = 32


def _inline_products(
    product: Sequence[int], live_nodes: dict[int, list[list[int]]], use_counts: Sequence[int]
) -> list[int]:
    """Return the factors of `product`, inlining each short product that has no other use and removing its node."""
    links = []
    for child in product:
        is_private = (
            use_counts[child] == 1
            and len(live_nodes.get(child, ())) == 1
            and len(live_nodes[child][0]) < _MAX_INLINED_FACTORS
        )
        links += live_nodes.pop(child)[0] if is_private else [child]
    return links


class CircuitBuilder:
    """Nodes are integers: one leaf for each value of each variable, followed by hash-consed sums of products."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self.first_leaf = list(accumulate(sizes, initial=0))
        self.leaf_count = self.first_leaf[-1]
        self.link_count = 0
        self._nodes: dict[tuple[tuple[int, ...], ...], int] = {}

    def add(self, products: Iterable[tuple[int, ...]], budget: StepBudget | None = None) -> int:
        """Return the node for a sum of products of nodes."""
        terms = tuple(product for product in products if IMPOSSIBLE not in product)
        link_count = sum(map(len, terms))
        if budget:
            budget.subtract(2 + len(terms) / 2)
        self.link_count += link_count
        if not terms:
            return IMPOSSIBLE
        if link_count == len(terms) == 1:
            return terms[0][0]
        return self._nodes.setdefault(terms, self.leaf_count + len(self._nodes))

    def add_value_set(self, variable: int, values: Iterable[int]) -> int:
        """Return the node that is true if `variable` has one of `values`."""
        return self.add((self.first_leaf[variable] + value,) for value in values)

    def to_arrays(self, parts: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `first_product`, `first_link` and `links` of the `Circuit` whose root is the product of `parts`."""
        nodes = dict(enumerate([*self._nodes, (tuple(parts),)], self.leaf_count))
        use_counts = [0] * (self.leaf_count + len(nodes) - 1) + [1]
        for node, terms in reversed(nodes.items()):
            for product in terms if use_counts[node] else ():
                for child in product:
                    use_counts[child] += 1
        depth = [0] * len(use_counts)
        live_nodes: dict[int, list[list[int]]] = {}
        for node, terms in nodes.items():
            if use_counts[node]:
                live_nodes[node] = [_inline_products(product, live_nodes, use_counts) for product in terms]
                depth[node] = 1 + max((depth[child] for product in live_nodes[node] for child in product), default=0)
        # Nodes of equal depth are independent, so the processor can pipeline them if they are adjacent.
        order = sorted(live_nodes, key=depth.__getitem__)
        new_indices = np.arange(len(use_counts))
        new_indices[order] = self.leaf_count + np.arange(len(order))
        products = [product for node in order for product in live_nodes[node]]
        links = new_indices[np.array([child for product in products for child in product], dtype=np.int64)]
        first_product = np.cumsum([0, *(len(live_nodes[node]) for node in order)])
        first_link = np.cumsum([0, *map(len, products)])
        return first_product.astype(np.int32), first_link.astype(np.int32), links.astype(np.uint32)
