"""Compile a grammar for the chart parser, and decode parses from a chart."""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph
from torch import Tensor

from foreknow.errors import IntractableError, RuleError, format_truncated
from foreknow.inference import chart
from foreknow.inference.chart import CompiledGrammar, TransitionTable
from foreknow.logic.grammar.notation import Production, Terminal
from foreknow.logic.grammar.trees import Tree

MAX_TOKENS = 1000
MAX_CELLS = 60_000_000
MAX_UNARY_SYMBOLS = 2000
_SMALLEST_WEIGHT = 1e-300
_NEGATIVE_TOLERANCE = 1e-9
_span = chart.get_span_index.py_func


class ChartParser:
    """A chart parser. Its weight vector is 0, the log weight of each rule, then that of each unary closure."""

    def __init__(self, start: str, rules: Sequence[Production]) -> None:
        self.rules = rules
        self.names = list(dict.fromkeys([start, *(rule.left for rule in rules)]))
        terminal_names = dict.fromkeys(str(s) for rule in rules for s in rule.right if isinstance(s, Terminal))
        self.terminals = {word: index for index, word in enumerate(terminal_names)}
        states: dict[object, int] = {name: index for index, name in enumerate(self.names)}
        self.lefts = np.array([states[rule.left] for rule in rules])
        words = []
        long_rules = []
        unary = []
        for index, (left, (_, right)) in enumerate(zip(self.lefts.tolist(), rules), 1):
            if right[1:]:
                first, *remaining_states = (states.setdefault(symbol, len(states)) for symbol in right)
                for other in remaining_states:
                    first = states.setdefault((first, other), len(states))
                long_rules.append((first, left, index))
            elif isinstance(right[0], Terminal):
                words.append((self.terminals[str(right[0])], left, index))
            else:
                unary.append((states[right[0]], left, index))
        words += [(self.terminals[str(key)], state, 0) for key, state in states.items() if isinstance(key, Terminal)]
        self._parts = list(states)
        count = len(self.names)
        self._unary = np.array(unary, dtype=np.int64).reshape(-1, 3)
        self._chained, endpoint_indices = np.unique(self._unary[:, :2].ravel(), return_inverse=True)
        if len(self._chained) > MAX_UNARY_SYMBOLS:
            raise IntractableError(
                f"{len(self._chained):,} nonterminals stand in unary rules, and the limit is {MAX_UNARY_SYMBOLS:,}."
            )
        self._edges = tuple(endpoint_indices.reshape(-1, 2).T)
        self._pairs = np.isfinite(self._compute_distances(np.ones(len(unary)))).nonzero()
        chains = np.c_[self._chained[np.stack(self._pairs, 1)], 1 + len(rules) + np.arange(len(self._pairs[0]))]
        chains = np.r_[chains, np.setdiff1d(np.arange(count), self._chained)[:, None] * [1, 1, 0]]
        joins = [(key[0], state, key[1]) for key, state in states.items() if isinstance(key, tuple)]
        sizes = (len(states), len(states), count, len(self.terminals))
        self.compiled = CompiledGrammar(
            count, *map(TransitionTable.from_rows, (joins, long_rules, chains, words), sizes)
        )
        self._incoming_steps = [
            TransitionTable.from_rows([(b, a, c) for a, b, c in rows], len(states))
            for rows in (long_rules, unary, words)
        ]

    def _compute_distances(self, costs: np.ndarray) -> np.ndarray:
        size = len(self._chained)
        return (
            csgraph.dijkstra(sparse.csr_array((costs, self._edges), shape=(size, size))) if size else np.zeros((0, 0))
        )

    def extend_weights(self, log_weights: Tensor, use_max_product: bool) -> Tensor:
        """Extend the rules' `log_weights` with those of unary chains: their sum (I − U)⁻¹, or their maximum."""
        unary = log_weights[self._unary[:, 2] - 1]
        size = len(self._chained)
        chains = -torch.from_numpy(
            self._compute_distances(-unary.numpy(force=True).clip(max=-_SMALLEST_WEIGHT))[self._pairs]
        )
        if not use_max_product:
            steps = log_weights.new_zeros(size, size).index_put(tuple(map(torch.from_numpy, self._edges)), unary.exp())
            totals, failed = torch.linalg.inv_ex(torch.eye(size) - steps)
            if failed or (totals < -_NEGATIVE_TOLERANCE).any():
                names = format_truncated([self.names[index] for index in self._chained])
                raise RuleError(f"Unary rules among {names} form a cycle that never ends.")
            chains = totals[self._pairs].clamp_min(_SMALLEST_WEIGHT).log().where(chains.isfinite(), -math.inf)
        return torch.cat([log_weights.new_zeros(1), log_weights, chains])

    def check_length(self, length: int, location: str) -> None:
        max_length = min(MAX_TOKENS, math.isqrt(2 * MAX_CELLS // len(self._parts)))
        if length > max_length:
            raise IntractableError(
                f"{location} has {length:,} tokens, and the limit for this grammar is {max_length:,}. Split it."
            )

    def count_spans(
        self, weights: np.ndarray, terminals: np.ndarray, scores: np.ndarray
    ) -> dict[tuple[str, int, int], float]:
        """Return the expected number of nodes for each `(label, start, stop)`."""
        table, direct = chart.compute_inside(self.compiled, weights, terminals, scores, False)
        tops = chart.compute_outside(self.compiled, weights, terminals, scores, table, direct)[2]
        span_counts: dict[tuple[str, int, int], float] = {}
        first, above, chains = self.compiled.chains
        below = np.repeat(np.arange(len(self.names)), np.diff(first))
        for start, stop in zip(*np.triu_indices(len(terminals) + 1, 1)):
            cell = table[_span(start, stop)]
            used = np.flatnonzero(tops[_span(start, stop), above])
            probabilities = tops[_span(start, stop), above[used]] * np.exp(
                weights[chains[used]] + cell[below[used]] - cell[above[used]]
            )
            counts = np.bincount(below[used], probabilities)
            span_counts |= {
                (self.names[index], int(start), int(stop)): float(counts[index]) for index in np.flatnonzero(counts)
            }
        return span_counts

    def find_viable_prefix_length(self, weights: np.ndarray, terminals: np.ndarray, scores: np.ndarray) -> int:
        """Return the length of the longest prefix of the tokens that is a prefix of a sentence of the grammar."""
        complete = np.isfinite(chart.compute_inside(self.compiled, weights, terminals, scores, True)[0])
        size = len(self._parts)
        first, joined, rights = self.compiled.joins
        lefts = np.repeat(np.arange(size), np.diff(first))
        pairs = [(np.repeat(np.arange(size), np.diff(into.first)), into.targets) for into in self._incoming_steps[:2]]
        starts = sparse.csr_array(
            (
                np.ones(sum(len(p[0]) for p in pairs) + len(lefts)),
                tuple(map(np.concatenate, zip(*pairs, (joined, lefts)))),
            ),
            (size, size),
        )

        def is_dead(stop: int) -> bool:
            # For each start, the states whose yield can begin with the tokens from there to `stop`.
            prefix_states: dict[int, np.ndarray] = {}
            for start in reversed(range(stop)):
                is_prefix = complete[_span(start, stop)].copy()
                count = -1
                for middle in range(start + 1, stop):
                    is_prefix[joined[complete[_span(start, middle), lefts] & prefix_states[middle][rights]]] = True
                while count < is_prefix.sum():
                    count = is_prefix.sum()
                    is_prefix = is_prefix | (starts @ is_prefix > 0)
                prefix_states[start] = is_prefix
            return not prefix_states[0][0]

        return bisect_left(range(1, len(terminals) + 1), True, key=is_dead)

    def parse(
        self, weights: np.ndarray, terminals: np.ndarray, scores: np.ndarray, rng: np.random.Generator | None = None
    ) -> tuple[Tree | None, float]:
        """Return the Viterbi parse and its log weight or, with `rng`, a sampled parse and the log total weight."""
        table, direct = chart.compute_inside(self.compiled, weights, terminals, scores, rng is None)
        if (total := float(table[-len(terminals), 0])) == -math.inf:
            return None, total
        root = Tree("", [])
        words = list(self.terminals)
        stack = [(0, 0, len(terminals), root.children)]

        def select_index(values: np.ndarray) -> int:
            return int((values if rng is None else values + rng.gumbel(size=len(values))).argmax())

        def get_incoming(kind: int, state: int) -> tuple[np.ndarray, np.ndarray]:
            first, sources, numbers = self._incoming_steps[kind]
            return sources[first[state] : first[state + 1]], weights[numbers[first[state] : first[state + 1]]]

        while stack:
            state, start, stop, siblings = stack.pop()
            part = self._parts[state]
            cell = table[_span(start, stop)]
            if isinstance(part, Terminal):
                siblings.append(str(part))
            elif isinstance(part, tuple):
                middles = np.arange(start + 1, stop)
                middle = middles[
                    select_index(table[_span(start, middles), part[0]] + table[_span(middles, stop), part[1]])
                ]
                stack += [(part[1], middle, stop, siblings), (part[0], start, middle, siblings)]
            else:
                siblings.append(node := Tree(self.names[state], []))
                sources, rule_weights = get_incoming(1, state)
                if choice := select_index(np.r_[direct[_span(start, stop), state], rule_weights + cell[sources]]):
                    stack.append((sources[choice - 1], start, stop, node.children))
                elif stop > start + 1:
                    sources, rule_weights = get_incoming(0, state)
                    stack.append((sources[select_index(rule_weights + cell[sources])], start, stop, node.children))
                else:
                    sources, rule_weights = get_incoming(2, state)
                    rules, terminal_indices = (sources[:, None] == terminals[start]).nonzero()
                    node.children.append(
                        words[sources[rules[select_index(rule_weights[rules] + scores[start, terminal_indices])]]]
                    )
        return root.children[0], total  # type: ignore[return-value]
