"""Lower checked formulas that read only outputs to the formulas of the circuit compiler."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from foreknow.inference.compiler.formulas import All, Formula, Iff, Sum, TableFormula, build_disjunction, negate
from foreknow.logic.rules.syntax import CONNECTIVES, Node, Reference
from foreknow.logic.rules.truth import (
    DECIMAL_DIGITS,
    OUT_OF_RANGE,
    CodedColumn,
    CodeTable,
    LeafReader,
    evaluate_number,
    evaluate_truth,
)

MAX_TABLE_SIZE = 200_000
FIXED_POINT_SCALE = 10**DECIMAL_DIGITS
"""The compiler adds integers, so numbers are multiplied by this factor."""
_DIFFERENCE_BOUNDS = {
    "==": (0, 0),
    "<": (-math.inf, -1),
    "<=": (-math.inf, 0),
    ">": (1, math.inf),
    ">=": (0, math.inf),
}
"""For each relation, the inclusive bounds on the fixed-point value of the left operand minus the right."""
_FALSE = TableFormula((), (0,))


class TooManyCasesError(Exception):
    """The table of one comparison, or of one rule that mixes inputs and outputs, exceeds its limit."""


def _iterate_summands(node: Node, sign: int = 1) -> Iterator[Node]:
    """Yield terms whose sum is `sign * node`. A constant factor is distributed over a sum."""
    variable_args = [arg for arg in node.args if arg.has_operator("output", "input")] if node.op == "multiply" else []
    if node.op == "add":
        for arg in node.args:
            yield from _iterate_summands(arg, sign)
    elif node.op == "negative":
        yield from _iterate_summands(node.args[0], -sign)
    elif len(variable_args) == 1:
        constants = tuple(arg for arg in node.args if arg is not variable_args[0])
        for summand in _iterate_summands(variable_args[0], sign):
            yield Node("multiply", (*constants, summand))
    else:
        yield node if sign > 0 else Node("negative", (node,))


def is_numeric_comparison(node: Node) -> bool:
    return node.op == "compare" and node.value in _DIFFERENCE_BOUNDS


def get_difference_terms(comparison: Node) -> list[Node]:
    """Return the summands of the left operand of `comparison` minus its right operand."""
    left, right = comparison.args
    return [*_iterate_summands(left), *_iterate_summands(right, sign=-1)]


def _to_fixed_point(value: float) -> int:
    """The integer part is scaled separately, so that large values stay exact."""
    return int(value) * FIXED_POINT_SCALE + round((value - int(value)) * FIXED_POINT_SCALE)


@dataclass
class InstanceLowerer:
    """Lowers the formulas of one instance of a rule."""

    code_tables: Mapping[str, CodeTable]
    get_variable: Callable[[Reference], int | None]
    """Returns the circuit variable of a reference, or None if its position is out of range."""

    def lower_formula(self, node: Node) -> Formula:
        if node.op == "flag":
            variable = self.get_variable(node.args[0].value)
            assert variable is not None
            return TableFormula((variable,), (0, 1))
        if is_numeric_comparison(node):
            terms = [self.lower_term(term) for term in get_difference_terms(node)]
            valid_terms = tuple(term for term in terms if term is not None)
            return Sum(valid_terms, *_DIFFERENCE_BOUNDS[node.value]) if len(valid_terms) == len(terms) else _FALSE
        if node.op not in CONNECTIVES:
            variables, values = self._tabulate_node(node, evaluate_truth)
            return TableFormula(variables, tuple(values.astype(int).tolist()))
        operands = tuple(map(self.lower_formula, node.args))
        match node.op:
            case "not":
                return negate(operands[0])
            case "and":
                return All(operands)
            case "or":
                return build_disjunction(*operands)
            case "implies":
                return build_disjunction(negate(operands[0]), operands[1])
            case "iff":
                return Iff((operands[0], operands[1]))
        return Sum(operands, *node.value)

    def lower_term(self, term: Node) -> TableFormula | None:
        """Return the fixed-point table of a numeric term, or None if it reads a position that is out of range."""
        variables, values = self._tabulate_node(term, evaluate_number)
        if not np.isfinite(values).all():
            return None
        return TableFormula(variables, tuple(map(_to_fixed_point, values.tolist())))

    def _tabulate_node(
        self, node: Node, evaluate: Callable[[Node, LeafReader], np.ndarray]
    ) -> tuple[tuple[int, ...], np.ndarray]:
        """Return the variables that `node` reads, and its value for each of their assignments in row-major order."""
        sizes = {
            variable: len(self.code_tables[leaf.value.key].texts)
            for leaf in node.walk()
            if leaf.op == "output" and (variable := self.get_variable(leaf.value)) is not None
        }
        shape = tuple(sizes.values())
        if math.prod(shape) > MAX_TABLE_SIZE:
            raise TooManyCasesError
        grids: dict[int | None, np.ndarray] = dict(zip(sizes, np.indices(shape, sparse=True)))

        def read_leaf(leaf: Node) -> CodedColumn:
            codes = grids.get(self.get_variable(leaf.value), np.array(OUT_OF_RANGE))
            return CodedColumn(codes, self.code_tables[leaf.value.key])

        return tuple(sizes), np.broadcast_to(evaluate(node, read_leaf), shape).ravel()
