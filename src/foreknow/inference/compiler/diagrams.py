"""Reduced, ordered, multi-valued decision diagrams (Bryant 1986).

A node is an integer. Equal functions are the same node, so the residuals of two formulas under a partial assignment
can be compared by identity.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from foreknow.inference.compiler.budget import StepBudget
from foreknow.inference.compiler.formulas import All, Formula, Iff, Not, Sum, TableFormula, get_scope

FALSE = 0
TRUE = 1


class DecisionDiagrams:
    """A table of diagrams that share a variable order. The level of a variable is its index in that order."""

    def __init__(self, order: Sequence[int], sizes: Sequence[int], budget: StepBudget) -> None:
        self.level_of = {variable: level for level, variable in enumerate(order)}
        self.sizes = sizes
        self.budget = budget
        self.level = [len(order)] * 2
        self.branches: list[tuple[int, ...]] = [(), ()]
        self._nodes: dict[tuple[int, tuple[int, ...]], int] = {}
        self._choices: dict[tuple[int, int, int], int] = {}

    def make_node(self, level: int, branches: tuple[int, ...]) -> int:
        """Return the unique node that tests `level`. Every one of `branches` must test only deeper levels."""
        self.budget.subtract(2 + len(branches) / 4)
        if branches.count(branches[0]) == len(branches):
            return branches[0]
        node = self._nodes.setdefault((level, branches), len(self.level))
        if node == len(self.level):
            self.level.append(level)
            self.branches.append(branches)
        return node

    def build(self, formula: Formula) -> int:
        """Return the root of the diagram of `formula`."""
        match formula:
            case TableFormula():
                return self._build_table(formula, {value: int(value != 0) for value in formula.values})
            case Not(part):
                return self._build_if_then_else(self.build(part), FALSE, TRUE)
            case Iff((left, right)):
                other = self.build(right)
                return self._build_if_then_else(self.build(left), other, self._build_if_then_else(other, FALSE, TRUE))
            case All(parts):
                result = TRUE
                for node in sorted(map(self.build, parts), key=self.level.__getitem__, reverse=True):
                    result = self._build_if_then_else(node, result, FALSE)
                return result
        return self._build_sum(formula)

    def _build_sum(self, formula: Sum) -> int:
        """Build a `Sum` by dynamic programming over the partial sums that do not yet determine its truth."""
        parts = sorted(formula.parts, key=lambda p: min(map(self.level_of.__getitem__, get_scope(p)), default=0))
        part_values = [set(part.values) if isinstance(part, TableFormula) else {0, 1} for part in parts]
        min_remainders = list(accumulate(map(min, reversed(part_values)), initial=0))[::-1]
        max_remainders = list(accumulate(map(max, reversed(part_values)), initial=0))[::-1]

        def get_outcome(part_index: int, total: int) -> int | None:
            """Return the terminal if `total`, the sum of the parts before `part_index`, determines the truth."""
            low = total + min_remainders[part_index]
            high = total + max_remainders[part_index]
            if high < formula.low or low > formula.high:
                return FALSE
            return TRUE if formula.low <= low and high <= formula.high else None

        if (outcome := get_outcome(0, 0)) is not None:
            return outcome
        totals = [{0}]
        for part_index, increments in enumerate(part_values, 1):
            self.budget.subtract(len(totals[-1]) * len(increments))
            partial_sums = {total + increment for total in totals[-1] for increment in increments}
            totals.append({total for total in partial_sums if get_outcome(part_index, total) is None})
        nodes: dict[int, int] = {}
        for part_index in reversed(range(len(parts))):
            part = parts[part_index]
            next_nodes = nodes
            nodes = {}
            test = FALSE if isinstance(part, TableFormula) else self.build(part)
            for total in totals[part_index]:
                successors = {
                    value: next_nodes.get(total + value) or get_outcome(part_index + 1, total + value) or FALSE
                    for value in part_values[part_index]
                }
                if isinstance(part, TableFormula):
                    nodes[total] = self._build_table(part, successors)
                else:
                    nodes[total] = self._build_if_then_else(test, successors[1], successors[0])
        return nodes[0]

    def _build_table(self, table: TableFormula, successors: Mapping[int, int]) -> int:
        """Return the diagram that continues with `successors[value]` wherever `table` has that value."""
        nodes = [successors[value] for value in table.values]
        for variable in reversed(table.variables):
            size = self.sizes[variable]
            level = self.level_of[variable]
            nodes = [
                self._build_switch(level, tuple(nodes[offset : offset + size])) for offset in range(0, len(nodes), size)
            ]
        return nodes[0]

    def _build_switch(self, level: int, branches: tuple[int, ...]) -> int:
        """As `make_node`, for `branches` that may test this level or shallower ones."""
        if all(self.level[branch] > level for branch in branches):
            return self.make_node(level, branches)
        result = FALSE
        for branch in set(branches) - {FALSE}:
            condition = self.make_node(level, tuple(int(other == branch) for other in branches))
            result = self._build_if_then_else(condition, branch, result)
        return result

    def _lookup_choice(self, choice: tuple[int, int, int]) -> int | None:
        """Return the result of an if-then-else if it is trivial or cached."""
        test, if_true, if_false = choice
        if test <= TRUE or if_true == if_false:
            return if_true if test else if_false
        return test if (if_true, if_false) == (TRUE, FALSE) else self._choices.get(choice)

    def _build_if_then_else(self, test: int, if_true: int, if_false: int) -> int:
        """Apply if-then-else. The stack is explicit because diagrams can be thousands of levels deep."""
        stack = [(test, if_true, if_false)]
        while stack:
            choice = stack[-1]
            result = self._lookup_choice(choice)
            if result is None:
                level = min(self.level[node] for node in choice)
                size = next(len(self.branches[node]) for node in choice if self.level[node] == level)
                self.budget.subtract(2 + size)
                cases = list(zip(*(self.branches[n] if self.level[n] == level else (n,) * size for n in choice)))
                branches = tuple(map(self._lookup_choice, cases))
                if None in branches:
                    stack += [case for case, node in zip(cases, branches) if node is None]
                    continue
                result = self._choices[choice] = self.make_node(level, branches)  # type: ignore[arg-type]
            stack.pop()
        assert result is not None
        return result
