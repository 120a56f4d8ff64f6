"""The input of the compiler: formulas over indexed variables whose values are 0, 1, 2, ..."""

from dataclasses import dataclass
from typing import Union

Formula = Union["TableFormula", "Not", "All", "Iff", "Sum"]


@dataclass(frozen=True, slots=True)
class TableFormula:
    """An integer for each joint value of `variables`, in row-major order. A nonzero integer means true."""

    variables: tuple[int, ...]
    values: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Not:
    """The negation of `part`."""

    part: Formula


@dataclass(frozen=True, slots=True)
class All:
    """The conjunction of `parts`."""

    parts: tuple[Formula, ...]


@dataclass(frozen=True, slots=True)
class Iff:
    """The equivalence of two formulas."""

    parts: tuple[Formula, Formula]


@dataclass(frozen=True, slots=True)
class Sum:
    """low ≤ Σ parts ≤ high, where a table adds its integer and any other formula adds 1 if it is true."""

    parts: tuple[Formula, ...]
    low: float
    high: float


def negate(formula: Formula) -> Formula:
    return formula.part if isinstance(formula, Not) else Not(formula)


def build_disjunction(*parts: Formula) -> Formula:
    return Not(All(tuple(map(negate, parts))))


def split_conjuncts(formula: Formula) -> list[Formula]:
    """Flatten the conjunctions at the top of `formula`."""
    if isinstance(formula, All):
        return [conjunct for part in formula.parts for conjunct in split_conjuncts(part)]
    return [formula]


def get_scope(formula: Formula) -> tuple[int, ...]:
    """Return the variables of `formula`, in order of first occurrence."""
    if isinstance(formula, TableFormula):
        return formula.variables
    if isinstance(formula, Not):
        return get_scope(formula.part)
    return tuple(dict.fromkeys(variable for part in formula.parts for variable in get_scope(part)))
