"""Arithmetic as in ProbLog 2.3: Python's operators, with integers and floats as distinct constants."""

import math
import operator
from collections.abc import Callable

from foreknow.logic.horn.terms import INTEGER, NUMBER, Signature, Term, TermError, format_term, get_signature

_MAX_INTEGER_BITS = 4096
_FLOAT_DECIMALS = 15
"""ProbLog rounds each float constant to this many decimals, so 0.1 + 0.2 is 0.3."""
_MATH_FUNCTIONS = "exp log log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh lgamma gamma erf erfc"
_CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan, "epsilon": math.ulp(1)}


class UnboundError(TermError):
    """A builtin needs the value of a variable that is not bound."""


def _compute_power(base: float, exponent: float) -> float:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > _MAX_INTEGER_BITS:
        raise OverflowError
    return base**exponent if isinstance(exponent, int) else math.pow(base, exponent)


_FUNCTIONS: dict[Signature, Callable[..., float]] = {
    ("+", 2): operator.add,
    ("-", 2): operator.sub,
    ("-", 1): operator.neg,
    ("*", 2): operator.mul,
    ("/", 2): operator.truediv,
    **dict.fromkeys([("//", 2), ("div", 2)], operator.floordiv),
    **dict.fromkeys([("mod", 2), ("rem", 2)], operator.mod),
    **dict.fromkeys([("**", 2), ("^", 2)], _compute_power),
    **dict.fromkeys([("atan", 2), ("atan2", 2)], math.atan2),
    **dict.fromkeys([("integer", 1), ("truncate", 1)], int),
    ("min", 2): min,
    ("max", 2): max,
    ("abs", 1): abs,
    ("float", 1): float,
    ("round", 1): round,
    ("floor", 1): math.floor,
    ("ceiling", 1): math.ceil,
    ("sign", 1): lambda value: (value > 0) - (value < 0),
    **{(name, 1): getattr(math, name) for name in _MATH_FUNCTIONS.split()},
}


def format_number(value: float) -> str:
    return str(round(value, _FLOAT_DECIMALS))


def evaluate(term: Term) -> float:
    """Return the value of an arithmetic expression as an `int` or a `float`."""
    if isinstance(term, int):
        raise UnboundError("a variable is not bound here. Put it in a predicate of the body that is not negated.")
    if isinstance(term, str):
        if INTEGER.fullmatch(term):
            return int(term)
        if term in _CONSTANTS:
            return _CONSTANTS[term]
        if NUMBER.fullmatch(term) or term == "-inf":
            return float(term)
        raise TermError(f"a number is needed here, but this is {term!r}.")
    if (function := _FUNCTIONS.get(get_signature(term))) is None:
        raise TermError(f"the arithmetic function {term[0]}/{len(term[1])} is not supported.")
    try:
        value = function(*map(evaluate, term[1]))
    except (ValueError, ArithmeticError):
        raise TermError(f"{format_term(term)[:80]} is undefined or too large.") from None
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise TermError(f"an integer grows past the limit of {_MAX_INTEGER_BITS:,} bits.")
    return value
