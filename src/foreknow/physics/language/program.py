"""SymPy expressions compiled to a list of operations that NumPy or torch evaluates, without generating code."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
import sympy as sp

type Operand = Any
"""A float, a NumPy array or a tensor. One program evaluates all three, and they share no static type."""
type ProgramStep = list[Any]

_COMMON_FUNCTIONS = "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh atan2 exp log sign absolute".split()  # noqa: SIM905
_MAX_UNROLLED_EXPONENT = 8
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "Pow": operator.pow}


def _compute_integer_power(base: Operand, exponent: int) -> Operand:
    """Compute by repeated multiplication, which is many times faster than NumPy's `pow`."""
    return 1 / _compute_integer_power(base, -exponent) if exponent < 0 else reduce(operator.mul, [base] * exponent)


@cache
def _get_functions(tensors: bool) -> dict[str, Callable[..., Operand]]:
    if not tensors:
        from scipy.special import erf

        return (
            {name: getattr(np, name) for name in _COMMON_FUNCTIONS}
            | _ARITHMETIC
            | {"erf": erf, "power": _compute_integer_power}
        )
    import torch

    def wrap_tensor_function(function: Callable[..., Operand]) -> Callable[..., Operand]:
        return lambda *values: function(*map(torch.as_tensor, values))

    return (
        {name: wrap_tensor_function(getattr(torch, name)) for name in [*_COMMON_FUNCTIONS, "erf"]}
        | _ARITHMETIC
        | {"power": _compute_integer_power}
    )


@dataclass(frozen=True)
class ExpressionProgram:
    """A JSON-serializable straight-line program. Common subexpressions are computed once."""

    steps: list[ProgramStep]
    """Each is `["number", value]`, `["symbol", name]`, or an operation followed by its operands' step indices."""
    results: list[int]

    @classmethod
    def from_expressions(cls, expressions: Iterable[sp.Expr]) -> "ExpressionProgram":
        steps: list[ProgramStep] = []

        @cache
        def add_step(*step: str | float) -> int:
            steps.append(list(step))
            return len(steps) - 1

        @cache
        def visit(node: sp.Expr) -> int:
            if node.is_Symbol:
                return add_step("symbol", node.name)
            if node.is_number:
                return add_step("number", float(node) if node.is_real else math.nan)
            if node.is_Pow and node.exp.is_Integer and abs(node.exp) <= _MAX_UNROLLED_EXPONENT:
                return add_step("power", visit(node.base), add_step("integer", int(node.exp)))
            name = type(node).__name__
            operands = list(map(visit, node.args))
            return (
                reduce(lambda a, b: add_step(name, a, b), operands)
                if name in _ARITHMETIC
                else add_step(name, *operands)
            )

        return cls(steps, [visit(sp.S.Zero + expression) for expression in expressions])

    def __call__(self, values: Mapping[str, Operand], tensors: bool = False) -> list[Operand]:
        """Evaluate the results at `values`, with torch if `tensors` is set. A constant result is a float, and an
        undefined one NaN.
        """
        functions = _get_functions(tensors)
        registers = []
        with np.errstate(all="ignore"):
            for name, *operands in self.steps:
                if name == "symbol":
                    value = values[operands[0]]
                    registers.append(np.float64(value) if type(value) is float and not tensors else value)
                elif name in ("number", "integer"):
                    registers.append(operands[0])
                else:
                    registers.append(functions[name](*[registers[operand] for operand in operands]))
        return [registers[index] for index in self.results]

    def evaluate_stacked(self, values: Mapping[str, Operand], shape: int | tuple[int, ...]) -> np.ndarray:
        """Return the results broadcast to one array of shape `(results, *shape)`."""
        output = np.empty((len(self.results), *np.atleast_1d(shape)))
        for index, result in enumerate(self(values)):
            output[index] = result
        return output


def evaluate(expression: sp.Expr, values: Mapping[str, Operand], shape: int | tuple[int, ...]) -> np.ndarray:
    """Evaluate one expression with NumPy, broadcast to `shape`."""
    return ExpressionProgram.from_expressions([expression]).evaluate_stacked(values, shape)[0]
