"""Split formulas into independent components, and choose a method and a variable order for each."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import tee

import numpy as np

from foreknow.inference.compiler import closed_form
from foreknow.inference.compiler.budget import BudgetExhaustedError, StepBudget, pause_garbage_collection
from foreknow.inference.compiler.builder import IMPOSSIBLE, CircuitBuilder
from foreknow.inference.compiler.formulas import Formula, Sum, get_scope, split_conjuncts
from foreknow.inference.compiler.ordering import (
    PseudoTree,
    Scopes,
    build_pseudo_tree,
    find_components,
    generate_candidate_orders,
)
from foreknow.inference.compiler.search import AndOrSearch
from foreknow.kernels.plans import Circuit

MAX_STEPS = 4_500_000
"""The step budget of one plan, in addition to `_STEPS_PER_MENTION` for each variable of each formula."""
_STEPS_PER_MENTION = 100
_TRIAL_STEPS = (20_000, 300_000)
"""The budget for each candidate order in successive rounds. The best order then gets all remaining steps."""
_COMPACT_LINKS_PER_VALUE = 8
"""A circuit this small is accepted without trying the remaining variable orders."""


class ComponentError(Exception):
    """One component cannot be compiled. `formulas` holds the indices of its formulas in the compiler's input."""

    def __init__(self, formulas: Sequence[int]) -> None:
        self.formulas = sorted(set(formulas))


class UnsatisfiableError(ComponentError):
    """No assignment satisfies the formulas of the component."""


class CompilationBudgetError(ComponentError):
    """Compiling the component exceeded the step budget."""


@pause_garbage_collection()
def compile_circuit(
    boolean_count: int,
    class_sizes: Sequence[int],
    hidden_sizes: Sequence[int],
    formulas: Sequence[Formula],
    fail_fast: bool = False,
) -> Circuit:
    """Compile the conjunction of `formulas` to a circuit.

    Args:
        boolean_count: The number of Boolean variables, which have the first indices.
        class_sizes: The size of each categorical variable. These follow the Booleans.
        hidden_sizes: The size of each variable without logits. These come last.
        formulas: The constraints on those variables.
        fail_fast: Grant the steps for a formula only when the search reaches it, so that the time to refuse a large
            ground program hardly depends on its size. Stored rules rely on the step counts without it.

    Raises:
        UnsatisfiableError: If a component has no model.
        CompilationBudgetError: If a component exceeds the step budget.
    """
    builder = CircuitBuilder([*[2] * boolean_count, *class_sizes, *hidden_sizes])
    conjuncts = [
        (index, conjunct, get_scope(conjunct))
        for index, formula in enumerate(formulas)
        for conjunct in split_conjuncts(formula)
    ]
    components = find_components(range(len(builder.sizes)), (variables for _, _, variables in conjuncts))
    component_indices = {
        variable: component_index for component_index, component in enumerate(components) for variable in component
    }
    members = defaultdict(list)
    for conjunct in conjuncts:
        members[component_indices[conjunct[2][0]] if conjunct[2] else 0].append(conjunct)
    budget = StepBudget(MAX_STEPS)
    roots = []
    methods = Counter[str]()
    for component_index, variables in enumerate(components):
        component_formulas = [formula for _, formula, _ in members[component_index]]
        scopes = [scope or (variables[0],) for _, _, scope in members[component_index]]
        try:
            method, root = _compile_component(variables, component_formulas, scopes, builder, budget, fail_fast)
        except BudgetExhaustedError:
            raise CompilationBudgetError([index for index, _, _ in members[component_index]]) from None
        if root == IMPOSSIBLE:
            raise UnsatisfiableError([index for index, _, _ in members[component_index]])
        roots.append(root)
        methods[method] += 1
    return Circuit(
        boolean_count,
        np.cumsum([0, *class_sizes]),
        builder.leaf_count - 2 * boolean_count,
        *builder.to_arrays(roots),
        methods=methods,
    )


def _compile_component(
    variables: list[int],
    formulas: list[Formula],
    scopes: Scopes,
    builder: CircuitBuilder,
    budget: StepBudget,
    fail_fast: bool,
) -> tuple[str, int]:
    if not formulas:
        return "closed form", builder.add_value_set(variables[0], range(builder.sizes[variables[0]]))
    mention_count = sum(map(len, scopes))
    size_allowance = _STEPS_PER_MENTION * mention_count
    budget.remaining_steps += size_allowance
    if len(formulas) == 1 and isinstance(formulas[0], Sum) and closed_form.is_cardinality_constraint(formulas[0]):
        return "closed form", closed_form.compile_cardinality_constraint(variables, formulas[0], builder, budget)

    withheld_steps = size_allowance if fail_fast else 0

    def run_attempt(tree: PseudoTree, steps: float) -> tuple[int, int, int | None]:
        """Return `(-progress, link_count, root)`, which sorts the best attempt first. `root` is None on failure."""
        steps = min(steps, budget.remaining_steps) - withheld_steps
        link_count = builder.link_count
        root = None
        search = AndOrSearch(tree, scopes, builder, StepBudget(max(steps, 0)))
        with suppress(BudgetExhaustedError):
            root = search.run(formulas, _STEPS_PER_MENTION if fail_fast else 0)
        budget.remaining_steps -= max(steps, 0) + search.granted_steps - max(search.budget.remaining_steps, 0)
        return -search.progress - (root is not None) * len(variables), builder.link_count - link_count, root

    candidates = (build_pseudo_tree(order, scopes) for order in generate_candidate_orders(scopes))
    for steps, trees in zip(_TRIAL_STEPS, tee(candidates, len(_TRIAL_STEPS))):
        results = []
        for tree in trees:
            results.append((run_attempt(tree, steps + size_allowance), tree))
            _, link_count, root = results[-1][0]
            if root is not None and link_count <= _COMPACT_LINKS_PER_VALUE * sum(
                builder.sizes[variable] for variable in variables
            ):
                return "circuit", root
        (_, _, root), tree = min(results, key=lambda result: result[0][:2])
        if root is not None:
            return "circuit", root
    root = run_attempt(tree, budget.remaining_steps)[2]
    if root is None:
        raise BudgetExhaustedError
    return "circuit", root
