"""Personalized PageRank by forward push (Andersen, Chung and Lang 2006), which visits only nodes near the seeds."""

import numpy as np

from foreknow.kernels.jit import compile_kernel

_INITIAL_TOLERANCE = 1e-4
_MIN_TOLERANCE = 1e-12
_TOLERANCE_DIVISOR = 8


@compile_kernel
def _push_residuals(
    offsets: np.ndarray,
    targets: np.ndarray,
    seeds: np.ndarray,
    restart_probability: float,
    relative_tolerance: float,
    top_k: int,
) -> tuple[np.ndarray, np.ndarray]:
    # Visited nodes get consecutive slots from 1, by which the other arrays are indexed. Slot 0 means unvisited.
    node_count = len(offsets) - 1
    slots = np.zeros(node_count, np.int32)
    nodes = np.empty(node_count + 1, np.int64)
    estimates = np.empty(node_count + 1)
    residuals = np.empty(node_count + 1)
    degrees = np.empty(node_count + 1, np.float32)
    visited_count = 0
    for seed in seeds:
        visited_count += 1
        slots[seed] = visited_count
        nodes[visited_count] = seed
        estimates[visited_count] = 0.0
        residuals[visited_count] = 1 / len(seeds)
        degrees[visited_count] = offsets[seed + 1] - offsets[seed]
    tolerance = _INITIAL_TOLERANCE
    while True:
        slot = 0
        has_pushed = False
        while slot < visited_count:
            slot += 1
            if residuals[slot] > tolerance * degrees[slot]:
                has_pushed = True
                edge_mass = (1 - restart_probability) * residuals[slot] / max(degrees[slot], 1)
                estimates[slot] += restart_probability * residuals[slot]
                residuals[slot] = 0.0
                for target in targets[offsets[nodes[slot]] : offsets[nodes[slot] + 1]]:
                    target_slot = int(slots[target])
                    if not target_slot:
                        visited_count += 1
                        target_slot = visited_count
                        slots[target] = target_slot
                        nodes[target_slot] = target
                        estimates[target_slot] = 0.0
                        residuals[target_slot] = 0.0
                        degrees[target_slot] = offsets[target + 1] - offsets[target]
                    residuals[target_slot] += edge_mass
        if not has_pushed:
            scores = estimates[1 : visited_count + 1] + restart_probability * residuals[1 : visited_count + 1]
            kth_index = visited_count - top_k
            kth_score = np.partition(scores, kth_index)[kth_index] if kth_index >= 0 else 0.0
            if tolerance <= max(relative_tolerance * kth_score, _MIN_TOLERANCE):
                break
            tolerance = max(relative_tolerance * kth_score, tolerance / _TOLERANCE_DIVISOR)
    best = np.flatnonzero(scores >= kth_score)
    best = best[np.argsort(-scores[best], kind="mergesort")[:top_k]]
    return nodes[best + 1], scores[best]


def compute_pagerank(
    offsets: np.ndarray,
    targets: np.ndarray,
    seeds: np.ndarray,
    top_k: int,
    restart_probability: float = 0.8,
    relative_tolerance: float = 0.008,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `top_k` nodes by personalized PageRank and their scores, best first.

    Args:
        offsets: `(nodes + 1,)`. The neighbours of node `n` are `targets[offsets[n] : offsets[n + 1]]`.
        targets: `(edges,)`.
        seeds: The nodes at which the random walk restarts, with equal probability.
        top_k: The largest number of nodes to return.
        restart_probability: The probability of a restart in each step.
        relative_tolerance: Pushing stops when no residual per edge exceeds this fraction of the `top_k`-th score.
    """
    return _push_residuals(offsets, targets, np.unique(seeds), restart_probability, relative_tolerance, top_k)
