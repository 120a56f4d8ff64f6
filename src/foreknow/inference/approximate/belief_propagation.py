"""Loopy belief propagation (Pearl 1988), and the Bethe estimate of the log partition (Yedidia et al. 2005)."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from foreknow.inference.factor_graph import FlatFactorGraph
from foreknow.kernels.jit import compile_kernel

LOG_ZERO = -1e9
"""A finite substitute for log 0, because the approximate kernels subtract log values from each other."""
MAX_SWEEPS = 300
TOLERANCE = 1e-6
_UNDAMPED_SWEEPS = 20
_DAMPING = 0.5


class BetheApproximation(NamedTuple):
    cells: np.ndarray
    entropy: float
    converged: bool


@compile_kernel
def apply_softmax(values: np.ndarray) -> None:
    """Convert log weights to probabilities, in place."""
    peak = values.max()
    total = 0.0
    for index in range(len(values)):
        values[index] = math.exp(values[index] - peak)
        total += values[index]
    for index in range(len(values)):
        values[index] /= total


@compile_kernel
def _update_messages(
    graph: FlatFactorGraph,
    potentials: np.ndarray,
    messages: np.ndarray,
    log_beliefs: np.ndarray,
    damping: float,
    use_max_product: bool,
) -> None:
    """Update the messages of each factor in turn, and the unnormalized `log_beliefs` with them."""
    sizes, first_member, members, first_cell, _ = graph
    new_message = np.empty(sizes.max())
    factor_offset = 0
    for factor in range(len(sizes), len(first_cell) - 1):
        start = first_cell[factor]
        stop = first_cell[factor + 1]
        for cell in range(start, stop):
            log_beliefs[cell] = potentials[cell]
        # The first phase adds the incoming messages to the factor's belief, and the second sends the outgoing ones.
        for is_update_phase in (False, True):
            block_count = 1
            stride = stop - start
            message_offset = factor_offset
            for member in range(first_member[factor], first_member[factor + 1]):
                size = sizes[members[member]]
                unary_offset = first_cell[members[member]]
                stride //= size
                message_peak = -math.inf
                for value in range(size):
                    incoming = log_beliefs[unary_offset + value] - messages[message_offset + value]
                    peak = -math.inf
                    total = 0.0
                    for block in range(block_count):
                        first = start + (block * size + value) * stride
                        for cell in range(first, first + stride):
                            if not is_update_phase:
                                log_beliefs[cell] += incoming
                            elif log_beliefs[cell] > peak:
                                total = 1.0 + (total * math.exp(peak - log_beliefs[cell]) if total else 0.0)
                                peak = log_beliefs[cell]
                            else:
                                total += math.exp(log_beliefs[cell] - peak)
                    if is_update_phase:
                        new_message[value] = peak - incoming + (0.0 if use_max_product else math.log(total))
                        message_peak = max(message_peak, new_message[value])
                for value in range(size if is_update_phase else 0):
                    change = (1 - damping) * (
                        max(new_message[value] - message_peak, LOG_ZERO) - messages[message_offset + value]
                    )
                    messages[message_offset + value] += change
                    log_beliefs[unary_offset + value] += change
                block_count = block_count * size
                message_offset = message_offset + size
        factor_offset = message_offset


@compile_kernel
def _compute_probabilities(first_cell: np.ndarray, log_beliefs: np.ndarray) -> np.ndarray:
    result = log_beliefs[: first_cell[-1]].copy()
    for factor in range(len(first_cell) - 1):
        apply_softmax(result[first_cell[factor] : first_cell[factor + 1]])
    return result


def propagate_beliefs(
    graph: FlatFactorGraph, potentials: np.ndarray, use_max_product: bool = False, max_sweeps: int = MAX_SWEEPS
) -> BetheApproximation:
    """Return the belief of every cell, by sum-product or, with `use_max_product`, max-product message passing."""
    variable_count = len(graph.sizes)
    coupled_variables = graph.members[variable_count:]
    unary_offsets = graph.first_cell[: variable_count + 1]
    log_beliefs = potentials.copy()
    messages = np.zeros(graph.sizes[coupled_variables].sum())
    marginals = _compute_probabilities(unary_offsets, log_beliefs)
    converged = not len(coupled_variables)
    for sweep in range(0 if converged else max_sweeps):
        _update_messages(
            graph, potentials, messages, log_beliefs, _DAMPING if sweep >= _UNDAMPED_SWEEPS else 0.0, use_max_product
        )
        previous_marginals = marginals
        marginals = _compute_probabilities(unary_offsets, log_beliefs)
        if converged := bool(sweep and np.abs(marginals - previous_marginals).max() < TOLERANCE):
            break
    cells = _compute_probabilities(graph.first_cell, log_beliefs)
    degrees = np.repeat(np.bincount(coupled_variables, minlength=variable_count), graph.sizes)
    return BetheApproximation(cells, degrees @ xlogy(marginals, marginals) - xlogy(cells, cells).sum(), converged)
