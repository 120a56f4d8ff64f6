"""Symbolic differentiation with bounded cost.

A SymPy expression is a graph with shared nodes, but `Expr.diff` walks it as a tree, which can take exponential time.
The functions here visit each distinct node once, and refuse results that later tree walks could not afford.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import sympy as sp

from foreknow.errors import ForeknowError

MAX_NODES = 20_000
"""The limit on the tree size of an expression in a problem."""
MAX_DERIVED_NODES = 300_000
"""The limit on the tree size of an expression that is derived from a problem."""
MAX_TREE_DEPTH = 120
_MAX_CREATED_OPERANDS = 50_000


class EquationError(ForeknowError, ValueError):
    """An equation cannot be parsed, or its problem is not well posed."""


class ExpressionSizeError(EquationError):
    """An expression exceeds a size limit."""

    def __init__(self, limit: int) -> None:
        super().__init__(
            f"An expression or its derivative expands to over {limit:,} nodes, which is too many. Simplify it, or "
            "make a part of it a field with its own equation."
        )


class TreeStatistics(NamedTuple):
    """Properties of an expression with every shared node written out."""

    node_count: int
    depth: int
    is_finite_real: bool
    """False if the expression contains NaN, complex infinity or the imaginary unit."""


@lru_cache(maxsize=65_536)
def measure_tree(expression: sp.Basic) -> TreeStatistics:
    """Return the statistics of `expression`, in time proportional to its number of distinct nodes."""
    if not expression.args:
        return TreeStatistics(1, 1, not any(expression is value for value in (sp.zoo, sp.nan, sp.I)))
    node_counts, depths, validities = zip(*map(measure_tree, expression.args))
    return TreeStatistics(1 + sum(node_counts), 1 + max(depths), all(validities))


def check_size(*expressions: sp.Expr, limit: int = MAX_DERIVED_NODES) -> None:
    """Raise `ExpressionSizeError` if the expressions have more than `limit` tree nodes in total."""
    if sum(measure_tree(expression).node_count for expression in expressions) > limit:
        raise ExpressionSizeError(limit)


@lru_cache(maxsize=65_536)
def estimate_expansion(expression: sp.Basic, expand_powers: bool = True) -> float:
    """Return an upper estimate of the number of terms or coefficients that multiplying out `expression` creates."""
    counts = [estimate_expansion(argument, expand_powers) for argument in expression.args]
    if expression.is_Add:
        return sum(counts)
    if expression.is_Mul:
        return math.prod(counts)
    if expand_powers and expression.is_Pow and expression.exp.is_number and abs(expression.exp) >= 2:
        exponent = abs(float(expression.exp))
        if max(exponent, counts[0]) > MAX_NODES:
            return math.inf
        log_term_count = math.lgamma(counts[0] + exponent) - math.lgamma(counts[0]) - math.lgamma(exponent + 1)
        return max(math.exp(min(log_term_count, math.log(MAX_DERIVED_NODES))), exponent)
    return max(counts, default=1.0)


def differentiate(expression: sp.Expr, symbol: sp.Symbol) -> sp.Expr:
    """Return the partial derivative of `expression` with respect to `symbol`."""
    operand_count = 0

    @cache
    def visit(node: sp.Expr) -> sp.Expr:
        nonlocal operand_count
        if not node.args:
            return sp.S.One if node == symbol else sp.S.Zero
        inner = {index: value for index, value in enumerate(map(visit, node.args)) if value is not sp.S.Zero}
        if not inner or node.is_Add:
            return sp.Add(*inner.values())
        operand_count += len(inner) * len(node.args)
        if operand_count > _MAX_CREATED_OPERANDS:
            raise ExpressionSizeError(MAX_NODES)
        if node.is_Mul:
            return sp.Add(*(sp.Mul(*node.args[:i], value, *node.args[i + 1 :]) for i, value in inner.items()))
        if node.is_Pow:
            base_term = inner[0] * node.exp / node.base if 0 in inner else sp.S.Zero
            return node * (base_term + inner[1] * sp.log(node.base) if 1 in inner else base_term)
        return sp.Add(*(node.fdiff(index + 1) * value for index, value in inner.items()))

    return visit(expression)
