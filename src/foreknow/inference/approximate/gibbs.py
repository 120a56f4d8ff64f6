"""Blocked Gibbs sampling on a factor graph, and greedy local search with the same moves."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from foreknow.inference.approximate.belief_propagation import LOG_ZERO, apply_softmax
from foreknow.inference.factor_graph import FlatFactorGraph
from foreknow.kernels.jit import compile_kernel, inline
from foreknow.numerics.joins import concatenate_ranges

CHAIN_COUNT = 16
MAX_STANDARD_ERROR = 0.005
BURN_IN_SWEEPS = 50
GREEDY_SEED = -1
_MIN_BURN_IN_SWEEPS = 5
_MAX_BLOCK_CELLS = 64


class GibbsMoves(NamedTuple):
    """CSR arrays of each move's variables, the variables that are functions of them, and the affected factors.

    A move resamples one variable, or the whole scope of a hard factor, whose variables often cannot change singly.
    """

    first_variable: np.ndarray
    variables: np.ndarray
    first_dependent: np.ndarray
    dependents: np.ndarray
    first_factor: np.ndarray
    factors: np.ndarray

    @classmethod
    def from_graph(cls, graph: FlatFactorGraph, forbidden: np.ndarray) -> "GibbsMoves":
        variable_count = len(graph.sizes)
        free = graph.definition < 0
        shape = (len(graph.first_cell) - 1, variable_count)
        scopes = sparse.csr_array((np.ones(len(graph.members), bool), graph.members, graph.first_member), shape=shape)
        hard = np.unique(np.searchsorted(graph.first_cell, forbidden, side="right") - 1)
        hard = hard[
            (hard >= variable_count)
            & (np.diff(graph.first_cell)[hard] <= _MAX_BLOCK_CELLS)
            & (scopes[hard] @ ~free == 0)
        ]
        variables = scopes[np.concatenate([np.flatnonzero(free), hard])]
        defined = np.flatnonzero(~free)
        dependencies = scopes[graph.definition[defined]].T @ scopes[defined]
        reached = variables
        previous_size = -1
        while reached.nnz > previous_size:
            previous_size = reached.nnz
            reached = reached + reached @ dependencies
        parts = [matrix.tocsr().sorted_indices() for matrix in (variables, reached != variables, reached @ scopes.T)]
        return cls(*(array.astype(np.int64) for part in parts for array in (part.indptr, part.indices)))


@inline
def _get_cell_index(graph: FlatFactorGraph, state: np.ndarray, factor: int) -> int:
    cell = 0
    for member in range(graph.first_member[factor], graph.first_member[factor + 1]):
        cell = cell * graph.sizes[graph.members[member]] + state[graph.members[member]]
    return graph.first_cell[factor] + cell


@inline
def _update_dependent(graph: FlatFactorGraph, potentials: np.ndarray, state: np.ndarray, variable: int) -> None:
    state[variable] = 0
    first = _get_cell_index(graph, state, graph.definition[variable])
    state[variable] = potentials[first : first + graph.sizes[variable]].argmax()


@inline
def _apply_move(
    graph: FlatFactorGraph, moves: GibbsMoves, potentials: np.ndarray, state: np.ndarray, move: int, choice: int
) -> None:
    for index in range(moves.first_variable[move + 1] - 1, moves.first_variable[move], -1):
        choice, state[moves.variables[index]] = divmod(choice, graph.sizes[moves.variables[index]])
    state[moves.variables[moves.first_variable[move]]] = choice
    for index in range(moves.first_dependent[move], moves.first_dependent[move + 1]):
        _update_dependent(graph, potentials, state, moves.dependents[index])


@compile_kernel
def evaluate_state(graph: FlatFactorGraph, potentials: np.ndarray, state: np.ndarray) -> float:
    """Set each defined variable of `state` to its value, and return the log weight of the state."""
    for variable in np.flatnonzero(graph.definition >= 0):
        _update_dependent(graph, potentials, state, variable)
    total = 0.0
    for factor in range(len(graph.first_cell) - 1):
        total += potentials[_get_cell_index(graph, state, factor)]
    return total


def is_feasible_state(graph: FlatFactorGraph, potentials: np.ndarray, state: np.ndarray) -> bool:
    return evaluate_state(graph, potentials, state) > LOG_ZERO / 2


@inline
def _find_root(parents: np.ndarray, index: int) -> int:
    while parents[index] != index:
        parents[index] = parents[parents[index]]
        index = parents[index]
    return index


@compile_kernel
def _swap_clusters(graph: FlatFactorGraph, potentials: np.ndarray, state: np.ndarray) -> None:
    """Swap two values within clusters of strongly coupled variables (Swendsen and Wang 1987).

    A factor's weight is its minimum under all swaps plus an excess. With a probability of the excess divided by the
    weight, the factor bonds its variables into one cluster, and only the excess enters that cluster's acceptance odds.
    """
    sizes, first_member, members, first_cell, _ = graph
    variable_count = len(state)
    first_value = np.random.randint(sizes.max())
    second_value = (first_value + 1 + np.random.randint(max(sizes.max() - 1, 1))) % sizes.max()
    parents = np.arange(variable_count)
    gains = np.zeros(variable_count)
    changes = np.zeros(variable_count, dtype=np.int64)
    for index in range(variable_count):
        if max(first_value, second_value) < sizes[index] and (
            state[index] == first_value or state[index] == second_value
        ):
            changes[index] = first_value + second_value - 2 * state[index]
            gains[index] = (
                potentials[first_cell[index] + state[index] + changes[index]]
                - potentials[first_cell[index] + state[index]]
            )
    orbit = np.empty(np.diff(first_cell).max(), dtype=np.int64)
    for factor in range(variable_count, len(first_cell) - 1):
        orbit[0] = _get_cell_index(graph, state, factor)
        orbit_size = 1
        stride = 1
        swapped_variable = -1
        current = minimum = potentials[orbit[0]]
        for member in range(first_member[factor + 1] - 1, first_member[factor] - 1, -1):
            if changes[members[member]]:
                for index in range(orbit_size):
                    orbit[orbit_size + index] = orbit[index] + stride * changes[members[member]]
                    minimum = min(minimum, potentials[orbit[orbit_size + index]])
                orbit_size = 2 * orbit_size
                swapped_variable = members[member]
            stride *= sizes[members[member]]
        if current > minimum and np.random.random() >= math.exp(minimum - current):
            swapped = potentials[orbit[orbit_size - 1]]
            gains[swapped_variable] += (
                swapped - current + np.log(math.expm1(minimum - swapped) / math.expm1(minimum - current))
            )
            for member in range(first_member[factor], first_member[factor + 1]):
                if changes[members[member]]:
                    parents[_find_root(parents, members[member])] = _find_root(parents, swapped_variable)
    log_odds = np.empty(variable_count)
    for index in range(variable_count):
        log_odds[index] = np.random.logistic(0.0, 1.0) if parents[index] == index else 0.0
    for index in range(variable_count):
        log_odds[_find_root(parents, index)] += gains[index]
    for index in range(variable_count):
        if log_odds[_find_root(parents, index)] > 0:
            state[index] += changes[index]


@compile_kernel
def run_sweeps(
    graph: FlatFactorGraph, moves: GibbsMoves, potentials: np.ndarray, state: np.ndarray, sweep_count: int, seed: int
) -> np.ndarray:
    """Apply every move to `state` `sweep_count` times, and return the mean of the conditionals.

    If `seed` is `GREEDY_SEED`, each move takes its most probable choice.
    """
    np.random.seed(max(seed, 0))
    marginals = np.zeros(graph.first_cell[len(state)])
    scores = np.empty(max(_MAX_BLOCK_CELLS, graph.sizes.max()))
    for _ in range(sweep_count):
        if seed >= 0:
            _swap_clusters(graph, potentials, state)
        for move in range(len(moves.first_variable) - 1):
            choice_count = 1
            for index in range(moves.first_variable[move], moves.first_variable[move + 1]):
                choice_count *= graph.sizes[moves.variables[index]]
            for choice in range(choice_count):
                _apply_move(graph, moves, potentials, state, move, choice)
                score = 0.0
                for index in range(moves.first_factor[move], moves.first_factor[move + 1]):
                    score += potentials[_get_cell_index(graph, state, moves.factors[index])]
                scores[choice] = score
            apply_softmax(scores[:choice_count])
            chosen = 0
            remaining_mass = np.random.random() - scores[0]
            while remaining_mass >= 0 and chosen + 1 < choice_count:
                chosen += 1
                remaining_mass -= scores[chosen]
            _apply_move(graph, moves, potentials, state, move, scores[:choice_count].argmax() if seed < 0 else chosen)
            if moves.first_variable[move + 1] - moves.first_variable[move] == 1:
                for choice in range(choice_count):
                    marginals[graph.first_cell[moves.variables[moves.first_variable[move]]] + choice] += (
                        scores[choice] / sweep_count
                    )
    return marginals


@compile_kernel
def _collect_affected_cells(
    graph: FlatFactorGraph, moves: GibbsMoves, potentials: np.ndarray, state: np.ndarray, cells: np.ndarray
) -> None:
    cell_count = 0
    for move in range((graph.definition < 0).sum()):
        current_value = state[moves.variables[move]]
        for choice in range(graph.sizes[moves.variables[move]]):
            _apply_move(graph, moves, potentials, state, move, choice)
            for index in range(moves.first_factor[move], moves.first_factor[move + 1]):
                cells[cell_count] = _get_cell_index(graph, state, moves.factors[index])
                cell_count += 1
        _apply_move(graph, moves, potentials, state, move, current_value)


def build_alternative_cells(
    graph: FlatFactorGraph, moves: GibbsMoves, potentials: np.ndarray, state: np.ndarray
) -> sparse.csr_array:
    """Return `(values, cells)`: the cells of a free variable's factors if it alone is changed to each value."""
    free = np.flatnonzero(graph.definition < 0)
    counts = np.zeros(graph.first_cell[len(state)], dtype=np.int64)
    sizes = graph.sizes[free]
    counts[concatenate_ranges(graph.first_cell[free], sizes)] = np.repeat(
        np.diff(moves.first_factor)[: len(free)], sizes
    )
    cells = np.empty(counts.sum(), dtype=np.int64)
    _collect_affected_cells(graph, moves, potentials, state, cells)
    return sparse.csr_array((np.ones(len(cells)), cells, np.r_[0, counts.cumsum()]), (len(counts), len(potentials)))


def get_burn_in_sweeps(max_sweeps: float) -> int:
    return int(np.clip(max_sweeps / 4, _MIN_BURN_IN_SWEEPS, BURN_IN_SWEEPS))


def average_chains(advance: Callable[[int], np.ndarray], max_sweeps: float) -> tuple[np.ndarray, bool]:
    """Run chains until they agree, or for at most `max_sweeps` sweeps.

    `advance(n)` runs n more sweeps and returns each chain's mean marginals over them. The result is the marginals, and
    whether the largest standard error between chains is below `MAX_STANDARD_ERROR`.
    """
    burn_in_sweeps = get_burn_in_sweeps(max_sweeps)
    advance(burn_in_sweeps)
    completed_sweeps = 2 * burn_in_sweeps
    means = advance(completed_sweeps)
    while True:
        converged = bool(means.std(0, ddof=1).max(initial=0) < MAX_STANDARD_ERROR * math.sqrt(len(means)))
        if converged or 2 * completed_sweeps > max_sweeps:
            return means.mean(0), converged
        means = (means + advance(completed_sweeps)) / 2
        completed_sweeps = 2 * completed_sweeps
