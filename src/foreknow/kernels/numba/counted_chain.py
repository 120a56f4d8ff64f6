"""Kernels for one sequence of a `CountedChain`, in log space. Dynamic programming tables are `(states, counts)`.

The forward pass stores a table only every `_CHECKPOINT_INTERVAL` steps, and the backward pass recomputes the others.
"""

import math

import numpy as np

from foreknow.kernels.jit import compile_kernel

_CHECKPOINT_INTERVAL = 64
_MIN_SAFE_SUM = 1e-200
_MIN_LOG_PROBABILITY = -45.0
Adjacency = tuple[np.ndarray, ...]
"""The edges by target state, then by source state: each time the offsets, the edge indices and the other endpoints."""


@compile_kernel
def _add_logs(a: float, b: float, use_max_product: bool) -> float:
    high, low = (a, b) if a > b else (b, a)
    return high if use_max_product or low == -math.inf else high + math.log1p(math.exp(low - high))


@compile_kernel
def _reduce_edges(
    values: np.ndarray, adjacency: Adjacency, weights: np.ndarray, state_weights: np.ndarray, use_max_product: bool
) -> np.ndarray:
    """Reduce `values` over the edges of each state whose weight is finite.

    Shifting by the maximum of each count takes one `exp` for each cell instead of each edge. A cell that underflows
    that way is summed again in log space.
    """
    (edge_offsets, edges, neighbors) = adjacency
    (state_count, count_range) = values.shape
    result = np.full((state_count, count_range), -math.inf)
    peak = np.full(count_range, -math.inf)
    scaled = np.zeros((state_count, count_range))
    if not use_max_product:
        for neighbor in range(state_count):
            for count in range(count_range):
                peak[count] = max(peak[count], values[neighbor, count])
        for neighbor in range(state_count):
            for count in range(count_range):
                if values[neighbor, count] > -math.inf:
                    scaled[neighbor, count] = math.exp(values[neighbor, count] - peak[count])
    sums = np.empty(count_range)
    for state in np.flatnonzero(state_weights > -math.inf):
        edge_range = range(edge_offsets[state], edge_offsets[state + 1])
        row = result[state]
        shift = -math.inf
        for index in edge_range:
            shift = max(shift, weights[edges[index]])
        sums[:] = 0
        for index in edge_range:
            weight = weights[edges[index]]
            if use_max_product:
                source = values[neighbors[index]]
                for count in range(count_range):
                    row[count] = max(row[count], source[count] + weight)
            elif weight > -math.inf:
                source = scaled[neighbors[index]]
                factor = math.exp(weight - shift)
                for count in range(count_range):
                    sums[count] += source[count] * factor
        for count in range(0 if use_max_product else count_range):
            if sums[count] > _MIN_SAFE_SUM:
                row[count] = math.log(sums[count]) + peak[count] + shift
            elif peak[count] > -math.inf:
                for index in edge_range:
                    row[count] = _add_logs(row[count], values[neighbors[index], count] + weights[edges[index]], False)
    return result


@compile_kernel
def _compute_block(
    alpha: np.ndarray,
    start: int,
    adjacency: Adjacency,
    next_counts: np.ndarray,
    unary: np.ndarray,
    edges: np.ndarray,
    use_max_product: bool,
) -> list[np.ndarray]:
    """Return `alpha`, the forward table before step `start`, and the table after each step of that block."""
    tables = [alpha]
    for step in range(start, min(start + _CHECKPOINT_INTERVAL, len(unary))):
        summed = _reduce_edges(tables[-1], adjacency[:3], edges[step % len(edges)], unary[step], use_max_product)
        table = np.full(alpha.shape, -math.inf)
        for state in np.flatnonzero(unary[step] > -math.inf):
            for count, next_count in enumerate(next_counts[state]):
                if next_count >= 0:
                    table[state, next_count] = _add_logs(
                        table[state, next_count], summed[state, count] + unary[step, state], use_max_product
                    )
        tables.append(table)
    return tables


@compile_kernel
def _compute_checkpoints(
    adjacency: Adjacency, next_counts: np.ndarray, unary: np.ndarray, edges: np.ndarray, use_max_product: bool
) -> list[np.ndarray]:
    checkpoints = [np.full(next_counts.shape, -math.inf)]
    checkpoints[0][-1, 0] = 0
    for start in range(0, len(unary), _CHECKPOINT_INTERVAL):
        checkpoints.append(
            _compute_block(checkpoints[-1], start, adjacency, next_counts, unary, edges, use_max_product)[-1]
        )
    return checkpoints


@compile_kernel
def compute_marginals(
    adjacency: Adjacency,
    next_counts: np.ndarray,
    unary: np.ndarray,
    edges: np.ndarray,
    final_weights: np.ndarray,
    run_backward: bool,
    state_marginals: np.ndarray,
    edge_marginals: np.ndarray,
    count_marginals: np.ndarray,
) -> float:
    """Return the log partition. With `run_backward`, also fill the marginals; `edge_marginals` may be empty."""
    if np.isnan(unary).any():
        return math.nan
    checkpoints = _compute_checkpoints(adjacency, next_counts, unary, edges, False)
    total = -math.inf
    for value in checkpoints[-1][-1] + final_weights:
        total = _add_logs(total, value, False)
    if not (run_backward and math.isfinite(total)):
        return total
    count_marginals[:] = np.exp(checkpoints[-1][-1] + final_weights - total)
    beta = np.full(next_counts.shape, -math.inf)
    (edge_offsets, _, sources) = adjacency[:3]
    beta[-1] = final_weights - total
    for block in range(len(checkpoints) - 2, -1, -1):
        tables = _compute_block(
            checkpoints[block], block * _CHECKPOINT_INTERVAL, adjacency, next_counts, unary, edges, False
        )
        for index in range(len(tables) - 2, -1, -1):
            step = block * _CHECKPOINT_INTERVAL + index
            entering = np.full(next_counts.shape, -math.inf)
            weights = edges[step % len(edges)]
            previous_alpha = tables[index]
            alpha = tables[index + 1]
            for state in np.flatnonzero(unary[step] > -math.inf):
                for count, next_count in enumerate(next_counts[state]):
                    if next_count >= 0:
                        entering[state, count] = beta[state, next_count] + unary[step, state]
                    if alpha[state, count] + beta[state, count] > _MIN_LOG_PROBABILITY:
                        state_marginals[step, state] += math.exp(alpha[state, count] + beta[state, count])
                for edge in range(
                    edge_offsets[state],
                    edge_offsets[state + 1] if len(edge_marginals) and state_marginals[step, state] else 0,
                ):
                    for count in range(len(final_weights)):
                        log_probability = previous_alpha[sources[edge], count] + weights[edge] + entering[state, count]
                        if log_probability > _MIN_LOG_PROBABILITY:
                            edge_marginals[step % len(edge_marginals), edge] += math.exp(log_probability)
            beta = _reduce_edges(entering, adjacency[3:], weights, unary[step - 1] if step else unary[0], False)
    return total


@compile_kernel
def compute_mode(
    adjacency: Adjacency, next_counts: np.ndarray, unary: np.ndarray, edges: np.ndarray, final_weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the log weight of the best path, and its states."""
    checkpoints = _compute_checkpoints(adjacency, next_counts, unary, edges, True)
    path = np.zeros(len(unary), np.int64)
    (edge_offsets, _, sources) = adjacency[:3]
    state = len(next_counts) - 1
    count = int(np.argmax(checkpoints[-1][-1] + final_weights))
    score = math.nan if np.isnan(unary).any() else checkpoints[-1][-1, count] + final_weights[count]
    for block in range(len(checkpoints) - 2 if math.isfinite(score) else -1, -1, -1):
        tables = _compute_block(
            checkpoints[block], block * _CHECKPOINT_INTERVAL, adjacency, next_counts, unary, edges, True
        )
        for index in range(len(tables) - 2, -1, -1):
            step = block * _CHECKPOINT_INTERVAL + index
            peak = -math.inf
            target_state = state
            table = tables[index]
            path[step] = state
            target_count = count
            for previous_count in np.flatnonzero(next_counts[target_state] == target_count):
                for edge in range(edge_offsets[target_state], edge_offsets[target_state + 1]):
                    value = table[sources[edge], previous_count] + edges[step % len(edges), edge]
                    if value > peak:
                        peak = value
                        state = sources[edge]
                        count = int(previous_count)
    return score, path


@compile_kernel
def _compute_previous_beta(
    beta: np.ndarray, step: int, adjacency: Adjacency, next_counts: np.ndarray, unary: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    """Return the backward table of `step - 1`, given that of `step`."""
    entering = np.full(next_counts.shape, -math.inf)
    for state in range(len(next_counts)):
        for count, next_count in enumerate(next_counts[state]):
            if next_count >= 0:
                entering[state, count] = beta[state, next_count] + unary[step, state]
    return _reduce_edges(entering, adjacency[3:], edges[step % len(edges)], unary[max(step - 1, 0)], False)


@compile_kernel
def compute_segment_probabilities(
    adjacency: Adjacency,
    next_counts: np.ndarray,
    unary: np.ndarray,
    edges: np.ndarray,
    final_weights: np.ndarray,
    state_symbols: np.ndarray,
    path: np.ndarray,
    segments: np.ndarray,
) -> np.ndarray:
    """Return, for each row `(start, stop, symbol)` of `segments`, the probability that the sequence equals `path` from
    `start` to `stop` and does not continue with `symbol`. Segments are sorted and disjoint, so one pass serves all."""
    checkpoints = _compute_checkpoints(adjacency, next_counts, unary, edges, False)
    total = -math.inf
    for count in range(len(final_weights)):
        total = _add_logs(total, checkpoints[-1][-1, count] + final_weights[count], False)
    beta = np.full(next_counts.shape, -math.inf)
    for count in range(len(final_weights)):
        beta[-1, count] = final_weights[count] - total
    restricted = beta.copy()
    probabilities = np.zeros(len(segments))
    index = len(segments) - 1
    for block in range(len(checkpoints) - 2, -1, -1):
        tables = _compute_block(
            checkpoints[block], block * _CHECKPOINT_INTERVAL, adjacency, next_counts, unary, edges, False
        )
        for step in range(block * _CHECKPOINT_INTERVAL + len(tables) - 2, block * _CHECKPOINT_INTERVAL - 1, -1):
            alpha = tables[step - block * _CHECKPOINT_INTERVAL + 1]
            if index >= 0 and step < segments[index, 1]:
                for state in range(len(next_counts)):
                    for count in range(len(final_weights)):
                        if state_symbols[state] != path[step]:
                            restricted[state, count] = -math.inf
                        elif step == segments[index, 0]:
                            probabilities[index] += math.exp(alpha[state, count] + restricted[state, count])
                index -= step == segments[index, 0]
            if index >= 0 and step == segments[index, 1]:
                restricted = beta.copy()
                for state in range(len(next_counts)):
                    if state_symbols[state] == segments[index, 2]:
                        restricted[state] = -math.inf
            if index >= 0 and step <= segments[index, 1]:
                restricted = _compute_previous_beta(restricted, step, adjacency, next_counts, unary, edges)
            beta = _compute_previous_beta(beta, step, adjacency, next_counts, unary, edges)
    return probabilities
