"""The inside-outside algorithm in log space (Baker 1979; Lari and Young 1990).

A state is a nonterminal, a terminal, or a prefix of a rule's right-hand side. A join combines two adjacent states and
has no weight. A rule is a weighted transition from its complete right-hand side, and the closure of the unary rules is
one transition between nonterminals.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from foreknow.kernels.jit import compile_kernel, inline


class TransitionTable(NamedTuple):
    """Transitions by source state, with offsets `first`. A label is a weight index or, for a join, the right state."""

    first: np.ndarray
    targets: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_rows(cls, rows: ArrayLike, source_count: int) -> "TransitionTable":
        """Build the table from rows `(source, target, label)`."""
        table = np.array(rows, dtype=np.int64).reshape(-1, 3)
        source, targets, labels = table[np.argsort(table[:, 0], kind="stable")].T.copy()
        return cls(np.searchsorted(source, np.arange(source_count + 1)), targets, labels)


class CompiledGrammar(NamedTuple):
    nonterminal_count: int
    """The nonterminals are the first states, and the start symbol is state 0."""
    joins: TransitionTable
    rules: TransitionTable
    chains: TransitionTable
    words: TransitionTable
    """From each terminal to the nonterminals that produce it, and to its state if it occurs in a longer rule."""


@inline
def get_span_index(start: int, stop: int) -> int:
    """Return the row of the span `[start, stop)` in a triangular chart."""
    return stop * (stop - 1) // 2 + start


@inline
def _accumulate(peak: float, total: float, value: float, use_max_product: bool) -> tuple[float, float]:
    """Add the log weight `value` to a sum that is represented as `exp(peak) * total`."""
    if use_max_product or peak == -math.inf:
        return max(peak, value), 1.0
    if value > peak:
        return value, 1.0 + total * math.exp(peak - value)
    return peak, total + (math.exp(value - peak) if value > -math.inf else 0.0)


@inline
def _finalize_sums(peaks: np.ndarray, sums: np.ndarray, low: int, high: int) -> None:
    for state in range(low, high):
        if peaks[state] > -math.inf and sums[state] > 1:
            peaks[state] += math.log(sums[state])


@inline
def _apply_transitions(
    transitions: TransitionTable,
    source: int,
    value: float,
    weights: np.ndarray,
    peaks: np.ndarray,
    sums: np.ndarray,
    use_max_product: bool,
) -> None:
    for index in range(transitions.first[source], transitions.first[source + 1] if value > -math.inf else 0):
        target = transitions.targets[index]
        peaks[target], sums[target] = _accumulate(
            peaks[target], sums[target], value + weights[transitions.labels[index]], use_max_product
        )


@compile_kernel
def compute_inside(
    grammar: CompiledGrammar, weights: np.ndarray, terminals: np.ndarray, scores: np.ndarray, use_max_product: bool
) -> tuple:
    """Return the log inside weight of each state over each span, and of each nonterminal before any unary rule.

    `terminals` and their `scores` are `(tokens, alternatives)`. `use_max_product` replaces sums with maxima.
    """
    nonterminal_count = grammar.nonterminal_count
    joins = grammar.joins
    length = len(terminals)
    state_count = len(grammar.joins.first) - 1
    chart = np.full((get_span_index(0, length + 1), state_count), -math.inf)
    first, targets, labels = joins
    direct = np.full((len(chart), nonterminal_count), -math.inf)
    sums = np.zeros(state_count)
    for start in range(length - 1, -1, -1):
        live = np.empty((length - start) * state_count, dtype=np.int32)
        ends = np.zeros(length + 1, dtype=np.int64)
        for stop in range(start + 1, length + 1):
            cell = chart[get_span_index(start, stop)]
            direct_cell = direct[get_span_index(start, stop)]
            for index in range(terminals.shape[1] if stop == start + 1 else 0):
                _apply_transitions(
                    grammar.words, terminals[start, index], scores[start, index], weights, cell, sums, use_max_product
                )
            for split in range(start + 1, stop):
                left = chart[get_span_index(start, split)]
                right = chart[get_span_index(split, stop)]
                for live_index in range(ends[split - 1], ends[split]):
                    for index in range(first[live[live_index]], first[live[live_index] + 1]):
                        value = left[live[live_index]] + right[labels[index]]
                        target = targets[index]
                        cell[target], sums[target] = _accumulate(cell[target], sums[target], value, use_max_product)
            _finalize_sums(cell, sums, nonterminal_count, state_count)
            for state in range(nonterminal_count, state_count):
                if cell[state] > -math.inf:
                    _apply_transitions(grammar.rules, state, cell[state], weights, cell, sums, use_max_product)
            _finalize_sums(cell, sums, 0, nonterminal_count)
            for state in range(nonterminal_count):
                direct_cell[state] = cell[state]
                cell[state] = -math.inf
            for state in range(nonterminal_count):
                _apply_transitions(grammar.chains, state, direct_cell[state], weights, cell, sums, use_max_product)
            _finalize_sums(cell, sums, 0, nonterminal_count)
            ends[stop] = ends[stop - 1]
            for state in range(state_count):
                if cell[state] > -math.inf and first[state] < first[state + 1]:
                    live[ends[stop]] = state
                    ends[stop] += 1
    return chart, direct


@inline
def _propagate_flow(
    transitions: TransitionTable,
    source: int,
    value: float,
    weights: np.ndarray,
    totals: np.ndarray,
    flows: np.ndarray,
    counts: np.ndarray,
) -> float:
    flow = 0.0
    for index in range(transitions.first[source], transitions.first[source + 1] if value > -math.inf else 0):
        if flows[transitions.targets[index]] > 0:
            expected_count = flows[transitions.targets[index]] * math.exp(
                value + weights[transitions.labels[index]] - totals[transitions.targets[index]]
            )
            counts[transitions.labels[index]] += expected_count
            flow += expected_count
    return flow


@compile_kernel
def compute_outside(
    grammar: CompiledGrammar,
    weights: np.ndarray,
    terminals: np.ndarray,
    scores: np.ndarray,
    chart: np.ndarray,
    direct: np.ndarray,
) -> tuple:
    """Return the expected counts of each weight, of each terminal, and of each span's topmost nonterminal."""
    nonterminal_count = grammar.nonterminal_count
    joins = grammar.joins
    length = len(terminals)
    state_count = chart.shape[1]
    flows = np.zeros(chart.shape)
    counts = np.zeros(len(weights))
    marginals = np.zeros(scores.shape)
    flows[get_span_index(0, length), 0] = chart[get_span_index(0, length), 0] > -math.inf
    for start in range(length):
        for stop in range(length, start, -1):
            cell = chart[get_span_index(start, stop)].copy()
            cell_flows = flows[get_span_index(start, stop)].copy()
            direct_flows = np.empty(nonterminal_count)
            for state in range(nonterminal_count):
                direct_flows[state] = _propagate_flow(
                    grammar.chains, state, direct[get_span_index(start, stop), state], weights, cell, cell_flows, counts
                )
            for state in range(nonterminal_count):
                cell[state] = direct[get_span_index(start, stop), state]
                cell_flows[state] = direct_flows[state]
            for state in range(nonterminal_count, state_count):
                if cell[state] > -math.inf:
                    cell_flows[state] += _propagate_flow(
                        grammar.rules, state, cell[state], weights, cell, cell_flows, counts
                    )
            for index in range(terminals.shape[1] if stop == start + 1 else 0):
                marginals[start, index] = _propagate_flow(
                    grammar.words, terminals[start, index], scores[start, index], weights, cell, cell_flows, counts
                )
            for split in range(start + 1, stop):
                left = get_span_index(start, split)
                right = get_span_index(split, stop)
                for state in range(state_count):
                    for index in range(
                        joins.first[state], joins.first[state + 1] if chart[left, state] > -math.inf else 0
                    ):
                        target = joins.targets[index]
                        if cell_flows[target] > 0:
                            expected_count = cell_flows[target] * math.exp(
                                chart[left, state] + chart[right, joins.labels[index]] - cell[target]
                            )
                            flows[left, state] += expected_count
                            flows[right, joins.labels[index]] += expected_count
    return counts, marginals, flows[:, :nonterminal_count].copy()


class LogInsideWeight(torch.autograd.Function):
    """The log total weight of all parses, with first derivatives with respect to `weights` and `scores`."""

    @staticmethod
    def forward(
        ctx: Any, grammar: CompiledGrammar, terminals: np.ndarray, requires_grad: bool, weights: Tensor, scores: Tensor
    ) -> Tensor:
        arguments = grammar, weights.numpy(force=True), terminals, np.ascontiguousarray(scores.numpy(force=True))
        chart, direct = compute_inside(*arguments, False)
        ctx.gradients = compute_outside(*arguments, chart, direct)[:2] if requires_grad else ()
        return torch.tensor(chart[-len(terminals), 0])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(output_gradient * torch.from_numpy(gradient) for gradient in ctx.gradients)
