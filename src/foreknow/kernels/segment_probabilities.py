"""The probabilities of whole segments of a chain. They have no gradient, and are computed on the CPU for any device."""

from collections.abc import Sequence

import numpy as np

from foreknow.kernels.numba import counted_chain
from foreknow.kernels.numba.backends import build_adjacency, build_example_weights
from foreknow.kernels.plans import Chain, CountedChain


def compute_segment_probabilities(
    plan: Chain, arrays: Sequence[np.ndarray], paths: np.ndarray, segments: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return, for each example, the probability that each of its segments occurs and ends where it does.

    Args:
        plan: A chain, with or without a counter.
        arrays: The plan's inputs, as contiguous float64 arrays.
        paths: `(examples, positions)`, the symbols inside the segments.
        segments: For each example, sorted and disjoint rows `(start, stop, symbol)`. The event is that the sequence
            equals the path from `start` to `stop`, and does not continue with `symbol`.
    """
    if not isinstance(plan, CountedChain):
        plan = CountedChain(plan.trellis, plan.lengths, np.zeros((len(plan.trellis.symbol), 1), int))
        arrays = [*arrays, np.zeros((1, 1))]
    adjacency = build_adjacency(plan)
    probabilities = [np.zeros(len(rows)) for rows in segments]
    for example, rows in enumerate(segments):
        if len(rows):
            _, weights = build_example_weights(plan, example, arrays)
            probabilities[example] = counted_chain.compute_segment_probabilities(
                adjacency, plan.next_counts, *weights, plan.trellis.symbol, paths[example], rows
            )
    return probabilities
