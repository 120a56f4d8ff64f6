"""Kernels for a `Chain`: the scaled forward-backward algorithm, and the Viterbi algorithm."""

import math

import numpy as np

from foreknow.data.outputs import IGNORE_INDEX
from foreknow.kernels.jit import compile_kernel
from foreknow.kernels.numba.simd import (
    LANE_COUNT,
    allocate_rows,
    broadcast,
    exp,
    get_row,
    load_batch,
    log,
    maximum,
    propagate_nan,
    select_greater,
    set_row,
    store_batch,
)

_MIN_SAFE_WEIGHT = 1e-100
"""Three factors above this multiply without underflow. An example with a smaller nonzero factor is flagged."""
_MAX_MESSAGE = 1e300
_MIN_SAFE_LOG_WEIGHT = math.log(_MIN_SAFE_WEIGHT)


@compile_kernel
def _flatten_examples(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0], array.shape[1] * array.shape[2])


@compile_kernel
def _load_edges(edges: np.ndarray, start: int, weight: np.ndarray) -> None:
    if edges.shape[0] == edges.shape[1] == 1:
        for edge in range(edges.shape[2]):
            set_row(weight, edge, broadcast(edges[0, 0, edge]))
    else:
        load_batch(_flatten_examples(edges), start, weight)


@compile_kernel
def _exponentiate(array: np.ndarray, first: int, count: int, status: np.ndarray) -> None:
    """Convert `count` rows of log weights to weights of at most 1, in place.

    The log scale is added to `status[0]`, and `status[1]` is set to 1 in each lane that may underflow.
    """
    peak = broadcast(-math.inf)
    underflow_flag = get_row(status, 1)
    for row in range(first, first + count):
        peak = maximum(get_row(array, row), peak)
    for row in range(first, first + count):
        shifted = get_row(array, row) - peak
        underflow_flag = select_greater(
            shifted,
            _MIN_SAFE_LOG_WEIGHT,
            underflow_flag,
            select_greater(get_row(array, row), -math.inf, 1.0, underflow_flag),
        )
        set_row(array, row, exp(shifted))
    set_row(status, 0, get_row(status, 0) + peak)
    set_row(status, 1, underflow_flag)


@compile_kernel
def _compute_emissions(
    length: np.ndarray, logit: np.ndarray, score: np.ndarray, symbol_count: int, emissions: np.ndarray
) -> None:
    """Fill `emissions` with the log weights of each step's symbols and padding.

    Logits after the end of a sequence are set to 0. `length[1]` becomes NaN in each lane with an invalid logit, else 0.
    """
    invalid = broadcast(0.0)
    for step in range(len(emissions) // (symbol_count + 1)):
        for symbol in range(symbol_count):
            row = step * symbol_count + symbol
            value = broadcast(-math.inf)
            if row < len(logit):
                value = select_greater(get_row(length, 0), step, get_row(logit, row), 0.0)
                set_row(logit, row, value)
                invalid = invalid + propagate_nan(value)
                if len(score):
                    value = value + get_row(score, row)
                value = select_greater(get_row(length, 0), step, value, -math.inf)
            set_row(emissions, step * (symbol_count + 1) + symbol, value)
        set_row(
            emissions,
            step * (symbol_count + 1) + symbol_count,
            select_greater(get_row(length, 0), step, -math.inf, 0.0),
        )
    set_row(length, 1, invalid)


@compile_kernel
def compute_marginals(
    source: np.ndarray,
    symbol: np.ndarray,
    first_edge: np.ndarray,
    order: int,
    lengths: np.ndarray,
    logits: np.ndarray,
    scores: np.ndarray,
    edges: np.ndarray,
    subtract_prior: bool,
    count_edges: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the log partition, the marginals of logits, scores and edges, and the examples that may have underflowed.

    `subtract_prior` subtracts the network's probabilities from the first marginals, which gives the logits' gradient.
    The edge marginals are empty unless `count_edges` is set.
    """
    example_count, position_count, symbol_count = logits.shape
    step_count = position_count + order
    state_count = len(symbol)
    edge_count = len(source)
    edge_stride = edge_count if edges.shape[1] > 1 else 0
    prior = allocate_rows(position_count * symbol_count)
    posterior = allocate_rows(position_count * symbol_count)
    score = allocate_rows(_flatten_examples(scores).shape[1])
    emissions = allocate_rows(step_count * (symbol_count + 1))
    weight = allocate_rows(edges.shape[1] * edge_count)
    edge_totals = allocate_rows(len(weight) if count_edges else 0)
    alpha = allocate_rows((step_count + 1) * state_count)
    scale = allocate_rows(step_count)
    beta = allocate_rows(state_count)
    previous_beta = allocate_rows(state_count)
    length = allocate_rows(2)
    status = allocate_rows(2)
    prior_status = allocate_rows(2)
    statuses = np.empty((example_count, 2))
    marginals = np.empty_like(logits)
    score_marginals = np.empty_like(scores)
    edge_marginals = np.empty((example_count, edges.shape[1] if count_edges else 0, edge_count), dtype=logits.dtype)
    for start in range(0, example_count, LANE_COUNT):
        load_batch(lengths, start, length)
        load_batch(_flatten_examples(logits), start, prior)
        load_batch(_flatten_examples(scores), start, score)
        _load_edges(edges, start, weight)
        _compute_emissions(length, prior, score, symbol_count, emissions)
        status[:] = 0.0
        prior_status[:] = 0.0
        edge_totals[:] = 0.0
        alpha[:state_count] = 0.0
        for step in range(edges.shape[1]):
            _exponentiate(weight, step * edge_count, edge_count, status)
        set_row(status, 0, get_row(status, 0) * (1 if edge_stride else step_count) + get_row(length, 1))
        set_row(alpha, state_count - 1, broadcast(1.0))

        # The forward pass. `alpha` is normalized at each step, and `scale` keeps the factors.
        for step in range(step_count):
            emission_offset = step * (symbol_count + 1)
            previous_offset = step * state_count
            next_offset = (step + 1) * state_count
            _exponentiate(emissions, emission_offset, symbol_count + 1, status)
            normalizer = broadcast(1.0)
            if step < position_count:
                set_row(prior_status, 0, broadcast(0.0))
                _exponentiate(prior, step * symbol_count, symbol_count, prior_status)
                normalizer = broadcast(0.0)
                for row in range(step * symbol_count, (step + 1) * symbol_count):
                    normalizer = normalizer + get_row(prior, row)
                inverse = select_greater(get_row(length, 0), step, 1.0 / normalizer, 0.0)
                for row in range(step * symbol_count, (step + 1) * symbol_count):
                    set_row(prior, row, get_row(prior, row) * inverse)
                normalizer = select_greater(get_row(length, 0), step, normalizer, 1.0)
                set_row(status, 0, get_row(status, 0) - get_row(prior_status, 0))
            total = broadcast(0.0)
            underflow_flag = get_row(status, 1)
            for state in range(state_count):
                mass = broadcast(0.0)
                for edge in range(first_edge[state], first_edge[state + 1]):
                    mass = mass + get_row(alpha, previous_offset + source[edge]) * get_row(
                        weight, step * edge_stride + edge
                    )
                mass = mass * get_row(emissions, emission_offset + symbol[state])
                set_row(alpha, next_offset + state, mass)
                total = total + mass
            inverse = select_greater(total, 0.0, 1.0 / total, 0.0)
            for state in range(next_offset, next_offset + state_count):
                mass = get_row(alpha, state) * inverse
                underflow_flag = select_greater(
                    mass, _MIN_SAFE_WEIGHT, underflow_flag, select_greater(mass, 0.0, 1.0, underflow_flag)
                )
                set_row(alpha, state, mass)
            set_row(scale, step, inverse)
            set_row(status, 0, get_row(status, 0) + log(total / normalizer))
            set_row(status, 1, underflow_flag)

        # The backward pass.
        beta[:] = 0.0
        posterior[:] = 0.0
        set_row(beta, state_count - 1, get_row(alpha, len(alpha) - 1))
        for step in range(step_count - 1, -1, -1):
            previous_beta[:] = 0.0
            for state in range(state_count):
                mass = get_row(alpha, (step + 1) * state_count + state)
                future = select_greater(mass, 0.0, get_row(beta, state), 0.0)
                if step < position_count and symbol[state] < symbol_count:
                    row = step * symbol_count + symbol[state]
                    set_row(posterior, row, get_row(posterior, row) + mass * future)
                future = future * get_row(emissions, step * (symbol_count + 1) + symbol[state]) * get_row(scale, step)
                future = select_greater(_MAX_MESSAGE, future, future, _MAX_MESSAGE)
                for edge in range(first_edge[state], first_edge[state + 1]):
                    row = step * edge_stride + edge
                    message = get_row(weight, row) * future
                    set_row(previous_beta, source[edge], get_row(previous_beta, source[edge]) + message)
                    if count_edges:
                        set_row(
                            edge_totals,
                            row,
                            get_row(edge_totals, row) + get_row(alpha, step * state_count + source[edge]) * message,
                        )
            beta, previous_beta = previous_beta, beta
        prior_weight = select_greater(get_row(status, 0), -math.inf, 1.0 if subtract_prior else 0.0, 0.0)
        for row in range(len(prior)):
            set_row(prior, row, get_row(posterior, row) - prior_weight * get_row(prior, row))
        store_batch(status, start, statuses)
        store_batch(prior, start, _flatten_examples(marginals))
        store_batch(posterior, start, _flatten_examples(score_marginals))
        store_batch(edge_totals, start, _flatten_examples(edge_marginals))
    return statuses[:, 0].copy(), marginals, score_marginals, edge_marginals, np.nonzero(statuses[:, 1])[0]


@compile_kernel
def compute_mode(
    source: np.ndarray,
    symbol: np.ndarray,
    first_edge: np.ndarray,
    order: int,
    lengths: np.ndarray,
    logits: np.ndarray,
    scores: np.ndarray,
    edges: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the unnormalized log weight of the best path, and its symbols."""
    example_count, position_count, symbol_count = logits.shape
    step_count = position_count + order
    state_count = len(symbol)
    edge_count = len(source)
    edge_stride = edge_count if edges.shape[1] > 1 else 0
    logit = allocate_rows(position_count * symbol_count)
    score = allocate_rows(_flatten_examples(scores).shape[1])
    emissions = allocate_rows(step_count * (symbol_count + 1))
    weight = allocate_rows(edges.shape[1] * edge_count)
    length = allocate_rows(2)
    best = allocate_rows(state_count)
    next_best = allocate_rows(state_count)
    backpointers = allocate_rows(step_count * state_count)
    totals = np.empty(example_count)
    path = np.full((example_count, position_count), IGNORE_INDEX)
    for start in range(0, example_count, LANE_COUNT):
        load_batch(lengths, start, length)
        load_batch(_flatten_examples(logits), start, logit)
        load_batch(_flatten_examples(scores), start, score)
        _load_edges(edges, start, weight)
        _compute_emissions(length, logit, score, symbol_count, emissions)
        best[:] = -math.inf
        set_row(best, state_count - 1, broadcast(0.0))
        for step in range(step_count):
            for state in range(state_count):
                peak = broadcast(-math.inf)
                best_source = broadcast(0.0)
                for edge in range(first_edge[state], first_edge[state + 1]):
                    candidate = get_row(best, source[edge]) + get_row(weight, step * edge_stride + edge)
                    best_source = select_greater(candidate, peak, source[edge], best_source)
                    peak = maximum(candidate, peak)
                set_row(next_best, state, peak + get_row(emissions, step * (symbol_count + 1) + symbol[state]))
                set_row(backpointers, step * state_count + state, best_source)
            best, next_best = next_best, best
        for lane in range(min(LANE_COUNT, example_count - start)):
            totals[start + lane] = best[state_count - 1, lane] + length[1, lane]
            state = state_count - 1
            for step in range(step_count - 1, -1, -1):
                if step < length[0, lane]:
                    path[start + lane, step] = symbol[state]
                state = int(backpointers[step * state_count + state, lane])
    return totals, path
