"""Compilation of formulas to a circuit by AND/OR search along a pseudo-tree (Dechter and Mateescu 2007).

Variables are assigned from the root down. A state is the set of residual diagrams of the partly assigned formulas, and
assignments that lead to the same state share one circuit node.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence

from foreknow.inference.compiler.budget import StepBudget
from foreknow.inference.compiler.builder import IMPOSSIBLE, CircuitBuilder
from foreknow.inference.compiler.diagrams import FALSE, TRUE, DecisionDiagrams
from foreknow.inference.compiler.formulas import Formula
from foreknow.inference.compiler.ordering import PseudoTree, Scopes

SearchState = frozenset[int]
Transition = tuple[int, tuple[int, ...]]
"""The circuit node for a set of values of a variable, and the index of the resulting state in each child."""


class AndOrSearch:
    """One attempt under one variable order. `progress` is the number of levels that have been expanded."""

    def __init__(self, tree: PseudoTree, scopes: Scopes, builder: CircuitBuilder, budget: StepBudget) -> None:
        self.order, self.children = tree
        self.scopes = scopes
        self.builder = builder
        self.budget = budget
        self.diagrams = DecisionDiagrams(self.order, builder.sizes, budget)
        self.progress = 0
        self.granted_steps = 0
        """The steps that `run` has added to the budget."""

    def run(self, formulas: Sequence[Formula], steps_per_mention: int = 0) -> int:
        """Return the root of the circuit for `formulas`, or raise `BudgetExhaustedError`.

        If `steps_per_mention` is 0, all diagrams are built first. Otherwise a formula's diagram is built when the
        search reaches its first variable, and the budget then grows by that many steps for each variable in its scope.
        """
        scheduled = defaultdict(list)
        for formula, scope in zip(formulas, self.scopes):
            first_level = min(map(self.diagrams.level_of.__getitem__, scope)) if steps_per_mention else 0
            scheduled[first_level].append((formula, steps_per_mention * len(scope)))
        roots: dict[int, set[int]] = defaultdict(set)
        nodes_by_level: dict[int, set[int]] = defaultdict(set)
        indexed_count = 0
        states: dict[int, dict[SearchState, int]] = {0: {frozenset(): 0}}
        transitions = []
        for level, children in enumerate(self.children):
            for formula, steps in scheduled.pop(level, ()):
                self.granted_steps += steps
                self.budget.remaining_steps += steps
                root = self.diagrams.build(formula)
                roots[self.diagrams.level[root]].add(root)
            if FALSE in roots[len(self.order)]:
                return IMPOSSIBLE
            for node in range(indexed_count, indexed_count := len(self.diagrams.level)):
                nodes_by_level[self.diagrams.level[node]].add(node)
            states.update((child, {}) for child in children)
            child_states = [states[child] for child in children]
            transitions.append(
                self._expand(level, states.pop(level), child_states, nodes_by_level[level], roots[level])
            )
            self.progress += 1
        nodes: dict[int, list[int]] = {}
        for level in reversed(range(len(transitions))):
            parts = [nodes.pop(child) for child in self.children[level]]
            nodes[level] = [
                self.builder.add((leaf, *map(list.__getitem__, parts, successor)) for leaf, successor in options)
                for options in transitions.pop()
            ]
        return nodes[0][0]

    def _expand(
        self,
        level: int,
        states: dict[SearchState, int],
        child_states: list[dict[SearchState, int]],
        level_nodes: set[int],
        started_roots: set[int],
    ) -> list[list[Transition]]:
        """Return the transitions from each state at `level`, and index the successor states in `child_states`."""
        outcomes: dict[SearchState, list[tuple[int, SearchState, SearchState]]] = {}
        children = self.children[level]
        # The whole level is charged first, so that one that exceeds the budget allocates no states.
        for state in states:
            tested = state & level_nodes
            if tested not in outcomes:
                outcomes[tested] = self._compute_outcomes(level, tested | started_roots)
            self.budget.subtract(3 + len(outcomes[tested]) * (1 + 2 * len(children) + len(state) / 10))
        subtree_nodes = []
        if len(children) > 1:
            residuals = (residual for options in outcomes.values() for _, residual, _ in options)
            subtree_nodes = self._split_by_subtree(frozenset().union(*states, *residuals) - level_nodes, children)
        result = []
        for state in states:
            tested = state & level_nodes
            untested = state - tested
            options = []
            for leaf, residual, excluded in outcomes[tested]:
                successor = untested | residual
                if excluded.isdisjoint(successor):
                    parts = map(successor.__and__, subtree_nodes) if subtree_nodes else [successor]
                    options.append(
                        (
                            leaf,
                            tuple(
                                [indices.setdefault(part, len(indices)) for indices, part in zip(child_states, parts)]
                            ),
                        )
                    )
            result.append(options)
        return result

    def _compute_outcomes(self, level: int, nodes: SearchState) -> list[tuple[int, SearchState, SearchState]]:
        """Return each group of equivalent values as its circuit node, its residual, and the contradicting literals."""
        variable = self.order[level]
        branches = self.diagrams.branches
        groups = defaultdict(list)
        self.budget.subtract(self.builder.sizes[variable] * (2 + len(nodes) / 5))
        for value in range(self.builder.sizes[variable]):
            residual = frozenset(branches[node][value] for node in nodes) - {TRUE}
            if FALSE not in residual:
                groups[residual].append(value)
        result = []
        for residual, values in groups.items():
            literals = [node for node in residual if branches[node] in ((FALSE, TRUE), (TRUE, FALSE))]
            opposites = (
                self.diagrams.make_node(self.diagrams.level[literal], branches[literal][::-1]) for literal in literals
            )
            result.append((self.builder.add_value_set(variable, values), residual, frozenset(opposites)))
        return result

    def _split_by_subtree(self, state: SearchState, children: list[int]) -> list[SearchState]:
        """Partition the diagrams of `state` by the child subtree that they test."""
        parts: list[list[int]] = [[] for _ in children]
        for node in state:
            parts[bisect(children, self.diagrams.level[node]) - 1].append(node)
        return list(map(frozenset, parts))
