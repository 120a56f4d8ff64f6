"""Plans: immutable NumPy index arrays that define a sum over assignments, independently of any back end.

Each plan documents the input tensors that it takes. The first is always a network's logits, and the others are log
weights. The weight of an assignment is its probability under the logits times the exponentials of its log weights.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Trellis:
    """The transition graph of a chain. A state is the last `order` symbols, and an edge is a window of `order + 1`.

    The symbol after the last real one is padding. The last state is all padding, and every path starts and ends there.

    Attributes:
        source: `(edges,)`, the state that each edge leaves.
        target: `(edges,)`, the state that each edge enters, in ascending order.
        symbol: `(states,)`, the newest symbol of each state.
        first_edge: `(states + 1,)`, the offsets of the edges into each state.
        order: The Markov order.
    """

    source: np.ndarray
    target: np.ndarray
    symbol: np.ndarray
    first_edge: np.ndarray
    order: int

    @classmethod
    def from_windows(cls, windows: np.ndarray, symbol_count: int) -> tuple[Self, np.ndarray]:
        """Return the trellis of the allowed `(windows, order + 1)`, and those windows in the order of its edges."""
        order = windows.shape[1] - 1
        radix_weights = (symbol_count + 1) ** np.arange(order)[::-1]
        windows = windows[np.argsort(windows[:, 1:] @ radix_weights, kind="stable")]
        endpoint_codes = np.stack([windows[:, :-1], windows[:, 1:]]) @ radix_weights
        state_codes, endpoints = np.unique(endpoint_codes, return_inverse=True)
        source, target = endpoints.reshape(2, -1)
        first_edge = np.searchsorted(target, np.arange(len(state_codes) + 1))
        return cls(source, target, state_codes % (symbol_count + 1), first_edge, order), windows


@dataclass(frozen=True, eq=False)
class Chain:
    """A linear-chain model over a batch of sequences. The window of step t ends at position t.

    Its inputs are:

    1. logits, `(examples, positions, symbols)`;
    2. unary log weights of the same shape, or `(examples, 0, symbols)` for none;
    3. edge log weights, `(examples, positions + order, edges)`, or with size 1 on the second or first two axes.
       The last edge, from padding to padding, must have log weight 0, and its gradient is unspecified.

    An assignment is `(examples, positions)` symbols, with `IGNORE_INDEX` after the end of a sequence.

    Attributes:
        trellis: The allowed transitions.
        lengths: `(examples,)`, the length of each sequence.
    """

    trellis: Trellis
    lengths: np.ndarray

    def select_examples(self, indices: np.ndarray) -> Self:
        return replace(self, lengths=self.lengths[indices])


@dataclass(frozen=True, eq=False)
class CountedChain(Chain):
    """A chain with a counter, which starts at 0 and is updated whenever a state is entered.

    Its inputs are those of a `Chain`, followed by the log weight of each final count, `(examples, counts)`.

    Attributes:
        next_counts: `(states, counts)`, the count after entering a state, or -1 if that is forbidden.
    """

    next_counts: np.ndarray


@dataclass(frozen=True, eq=False)
class Circuit:
    """A smooth, decomposable, deterministic circuit in which each inner node is a sum of products.

    Its variables are Booleans under sigmoids, categoricals under softmaxes, and hidden ones without logits. The first
    nodes are the leaves: false and true for each Boolean, then one for each value of the other variables. Children
    precede their parents, and the last node is the root.

    Its inputs are:

    1. logits, `(examples, boolean_count + class_offsets[-1])`;
    2. log weights, `(examples, value_count)`, or `(examples, 0)` for none.

    An assignment is a tensor of 0 and 1 with the shape of the logits.

    Attributes:
        boolean_count: The number of Boolean variables.
        class_offsets: `(categoricals + 1,)`, the offsets of each categorical variable's values.
        value_count: The number of values of all categorical and hidden variables.
        first_product: `(inner nodes + 1,)`, the offsets of each inner node's products.
        first_link: `(products + 1,)`, the offsets of each product's factors in `links`.
        links: The node indices of those factors.
        methods: How many components each compilation method produced. Back ends ignore it.
    """

    boolean_count: int
    class_offsets: np.ndarray
    value_count: int
    first_product: np.ndarray
    first_link: np.ndarray
    links: np.ndarray
    methods: Counter[str]


type Plan = Chain | CountedChain | Circuit
