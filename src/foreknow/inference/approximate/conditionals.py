"""Aggregates of neighboring values, and Gibbs sampling from conditionals that need not share a joint distribution."""

from typing import NamedTuple

import numpy as np

from foreknow.inference.approximate.belief_propagation import apply_softmax
from foreknow.kernels.jit import compile_kernel

AGGREGATES = ("", "mode", "min", "max", "mean", "count")
"""The empty name means no aggregation: each value contributes in proportion to its frequency."""
_MEAN = AGGREGATES.index("mean")
_COUNT = AGGREGATES.index("count")
MAX_COUNT = 3


@compile_kernel
def compute_aggregate(aggregate_index: int, counts: np.ndarray, numbers: np.ndarray) -> int:
    """Return the aggregate of a multiset, given the `counts` of its values and their numeric meaning `numbers`.

    The result is a count, or else a value index: the lowest in a tie, and `len(counts)` for an empty multiset.
    """
    total = 0.0
    weighted_sum = 0.0
    best_value = len(counts)
    best_score = -np.inf
    for value in range(len(counts)):
        total = total + counts[value]
        weighted_sum = weighted_sum + counts[value] * numbers[value]
    if aggregate_index == _COUNT:
        return int(min(weighted_sum, MAX_COUNT))
    for value in range(len(counts) if total else 0):
        score = (0.0, counts[value], -numbers[value], numbers[value], -abs(numbers[value] * total - weighted_sum))[
            aggregate_index
        ]
        if (counts[value] or aggregate_index == _MEAN) and score > best_score:
            best_value = value
            best_score = score
    return best_value


class Conditionals(NamedTuple):
    """A variable's logits are its entries of `logits`, plus a row of `weights` for the aggregate of each group."""

    first_value: np.ndarray
    logits: np.ndarray
    first_group: np.ndarray
    groups: np.ndarray
    """Rows of `(member start, member stop, aggregate index, offset in numbers, value count, offset in weights)`."""
    members: np.ndarray
    numbers: np.ndarray
    weights: np.ndarray


@compile_kernel
def sample_conditionals(
    model: Conditionals, free_variables: np.ndarray, state: np.ndarray, sweep_count: int, seed: int
) -> np.ndarray:
    """Resample each of `free_variables` in `state` `sweep_count` times, and return the mean of the conditionals."""
    np.random.seed(seed)
    marginals = np.zeros(len(model.logits))
    scratch = np.empty((2, 1 + np.diff(model.first_value).max()))
    for _ in range(sweep_count):
        for variable in free_variables:
            first = model.first_value[variable]
            size = model.first_value[variable + 1] - model.first_value[variable]
            scores = scratch[0, :size]
            for value in range(size):
                scores[value] = model.logits[first + value]
            for group in range(model.first_group[variable], model.first_group[variable + 1]):
                start, stop, aggregate_index, first_number, count, first_weight = model.groups[group]
                counts = scratch[1, :count]
                counts[:] = 0
                for index in range(start, stop):
                    counts[state[model.members[index]]] += 1
                    for value in range(0 if aggregate_index else size):
                        scores[value] += model.weights[first_weight + state[model.members[index]] * size + value] / (
                            stop - start
                        )
                row = (
                    compute_aggregate(aggregate_index, counts, model.numbers[first_number : first_number + count])
                    if aggregate_index
                    else 0
                )
                for value in range(size if aggregate_index else 0):
                    scores[value] += model.weights[first_weight + row * size + value]
            apply_softmax(scores)
            state[variable] = 0
            remaining_mass = np.random.random()
            for value in range(size):
                marginals[first + value] += scores[value] / sweep_count
                if remaining_mass >= 0:
                    state[variable] = value
                remaining_mass -= scores[value]
    return marginals
