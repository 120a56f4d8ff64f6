"""Components whose circuit has a closed form and needs no search."""

from collections import defaultdict

from foreknow.inference.compiler.budget import StepBudget
from foreknow.inference.compiler.builder import CircuitBuilder
from foreknow.inference.compiler.formulas import Formula, Sum, TableFormula


def is_cardinality_constraint(formula: Formula) -> bool:
    """Return whether `formula` bounds the number of true variables among distinct Boolean ones."""
    if not isinstance(formula, Sum):
        return False
    indicator_scopes = {
        part.variables for part in formula.parts if isinstance(part, TableFormula) and part.values == (0, 1)
    }
    return len(indicator_scopes) == len(formula.parts) > 0 and all(
        len(variables) == 1 for variables in indicator_scopes
    )


def compile_cardinality_constraint(
    variables: list[int], formula: Sum, builder: CircuitBuilder, budget: StepBudget
) -> int:
    """Build elementary symmetric polynomials by divide and conquer: depth O(log n) and size O(nk) for a bound k."""
    variable_count = len(variables)
    saturation_count = formula.low if formula.high >= variable_count else variable_count

    def compile_subset(subset: list[int]) -> dict[float, int]:
        """Return a node for each feasible number of true variables in `subset`."""
        products = defaultdict(list)
        cases: list[tuple[int, tuple[int, ...]]]
        if len(subset) == 1:
            cases = [(value, (builder.first_leaf[subset[0]] + value,)) for value in (0, 1)]
        else:
            left = compile_subset(subset[: len(subset) // 2])
            right = compile_subset(subset[len(subset) // 2 :])
            budget.subtract(len(left) * len(right))
            cases = [
                (int(left_count + right_count), (left_node, right_node))
                for left_count, left_node in left.items()
                for right_count, right_node in right.items()
            ]
        for true_count, product in cases:
            if formula.low - (variable_count - len(subset)) <= true_count <= formula.high:
                products[min(true_count, saturation_count)].append(product)
        return {true_count: builder.add(terms, budget) for true_count, terms in products.items()}

    return builder.add((node,) for node in compile_subset(variables).values())
