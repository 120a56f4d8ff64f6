"""Evaluate checked formulas and terms on arrays, which broadcast against each other.

Connectives follow Łukasiewicz logic, which equals Boolean logic wherever the operands are 0 or 1.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import regex

from foreknow.data.cells import MISSING_VALUE_SPELLINGS, to_number
from foreknow.errors import RuleError
from foreknow.logic.rules.syntax import CONNECTIVES, Node

OUT_OF_RANGE = -1
"""The code of a position beyond either end of a sequence."""
DECIMAL_DIGITS = 9
"""Arithmetic is rounded to this many decimals, so that 0.1 + 0.2 = 0.3."""
_MAX_ROUNDED_MAGNITUDE = 1e6
_PATTERN_TIMEOUT_SECONDS = 2
_PATTERN_TIMEOUT_SECONDS_PER_CHARACTER = 2e-6
"""The timeout grows with the text, so that it stops backtracking and not a linear scan of a long document."""
_MAX_QUOTED_CHARACTERS = 60
_RELATIONS = {"==": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class CodeTable:
    """The text of each code of a categorical variable or an input column.

    Every array that it returns is indexed by code, and has one extra entry at the end for `OUT_OF_RANGE`.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self._mapped_tables: dict[Hashable, CodeTable] = {}

    def evaluate_predicate(self, predicate: Callable[[str], object]) -> np.ndarray:
        """Return whether each text satisfies `predicate`. An empty text never does."""
        return np.array([*(bool(text and predicate(text)) for text in self.texts), False])

    def map_texts(self, cache_key: Hashable, function: Callable[[str], str]) -> "CodeTable":
        """Return a table with the same codes, and `function` applied to each text that is not empty."""
        if cache_key not in self._mapped_tables:
            self._mapped_tables[cache_key] = CodeTable([text and function(text) for text in self.texts])
        return self._mapped_tables[cache_key]

    def assign_ids(self, ids: dict[str, int], missing_id: int) -> np.ndarray:
        """Return the id of each text, adding new texts to `ids`. Empty texts and `OUT_OF_RANGE` get `missing_id`."""
        return np.array([*(ids.setdefault(text, len(ids)) if text else missing_id for text in self.texts), missing_id])

    @cached_property
    def _parsed_numbers(self) -> list[float | None]:
        return [*map(to_number, self.texts), math.nan]

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each text as a number, or NaN."""
        return np.array(self._parsed_numbers, dtype=float)

    @cached_property
    def is_non_numeric(self) -> np.ndarray:
        return np.array([number is None for number in self._parsed_numbers])

    def get_missing_mask(self, is_numeric: bool) -> np.ndarray:
        """Return whether each text is a missing value. `NA` is missing as a number, and an ordinary word as text."""
        spellings = MISSING_VALUE_SPELLINGS if is_numeric else ("",)
        return np.array([*(text.strip().lower() in spellings for text in self.texts), False])


@dataclass
class CodedColumn:
    """A dictionary-encoded array of texts."""

    codes: np.ndarray
    table: CodeTable


@dataclass
class BeliefColumn:
    """The network's probability for each code of `table`, in the last axis."""

    probabilities: np.ndarray
    table: CodeTable


class CellError(Exception):
    """The cells of `column` where `is_invalid` is True do not meet the `requirement` of the rule that reads them."""

    def __init__(self, term: Node, column: CodedColumn, is_invalid: np.ndarray, requirement: str) -> None:
        self.term = term
        self.is_invalid = is_invalid
        self.requirement = requirement
        self.text = column.table.texts[column.codes[is_invalid][0]]


type LeafReader = Callable[[Node], Any]
"""Returns the value of a leaf: a `CodedColumn`, a `BeliefColumn` or an array of numbers, depending on its operator."""


def _get_pattern_timeout(text: str) -> float:
    return _PATTERN_TIMEOUT_SECONDS + len(text) * _PATTERN_TIMEOUT_SECONDS_PER_CHARACTER


def _build_timeout_error(pattern: regex.Pattern[str], text: str) -> RuleError:
    excerpt = text[:_MAX_QUOTED_CHARACTERS]
    return RuleError(f"The pattern {pattern.pattern!r} takes too long on {excerpt!r}. Simplify it.")


def search_pattern(pattern: regex.Pattern[str], text: str, start: int = 0) -> regex.Match[str] | None:
    """Return the first match from the index `start`, or raise a `RuleError` on a timeout."""
    try:
        return pattern.search(text, start, timeout=_get_pattern_timeout(text))
    except TimeoutError:
        raise _build_timeout_error(pattern, text) from None


def find_all_matches(pattern: regex.Pattern[str], text: str) -> list[regex.Match[str]]:
    """Return every match, or raise a `RuleError` on a timeout."""
    try:
        return list(pattern.finditer(text, timeout=_get_pattern_timeout(text)))
    except TimeoutError:
        raise _build_timeout_error(pattern, text) from None


def evaluate_text(term: Node, read_leaf: LeafReader) -> CodedColumn:
    """Return the value of a term as text."""
    if term.op in ("number", "string"):
        return CodedColumn(np.zeros((), dtype=int), CodeTable([term.value]))
    if term.op not in ("lower", "type", "part"):
        return read_leaf(term)
    argument = evaluate_text(term.args[0], read_leaf)
    if term.op != "part":
        return CodedColumn(argument.codes, argument.table.map_texts(term.op, term.value))
    pattern, group = term.value

    def extract_part(text: str) -> str:
        match = search_pattern(pattern, text)
        return match[group].strip() if match else ""

    return CodedColumn(argument.codes, argument.table.map_texts(term.value, extract_part))


def evaluate_number(term: Node, read_leaf: LeafReader) -> np.ndarray:
    """Return the value of a term as a number. It is NaN where the term reads a missing value or is out of range."""
    if term.op == "number":
        return np.array(float(term.value))
    if term.op == "negative":
        return -evaluate_number(term.args[0], read_leaf)
    if term.op in ("add", "multiply"):
        operation = np.add if term.op == "add" else np.multiply
        with np.errstate(all="ignore"):
            result = reduce(operation, (evaluate_number(arg, read_leaf) for arg in term.args))
            return np.where(np.abs(result) < _MAX_ROUNDED_MAGNITUDE, np.round(result, DECIMAL_DIGITS), result)
    value: CodedColumn | np.ndarray = evaluate_text(term, read_leaf)
    if isinstance(value, np.ndarray):
        return value
    if (is_invalid := value.table.is_non_numeric[value.codes]).any():
        raise CellError(term, value, is_invalid, "a number")
    return value.table.numbers[value.codes]


def evaluate_truth(node: Node, read_leaf: LeafReader) -> np.ndarray:
    """Return the truth of a formula, from 0 to 1."""
    if node.op not in CONNECTIVES:
        return _evaluate_atom(node, read_leaf)
    values = [evaluate_truth(arg, read_leaf) for arg in node.args]
    match node.op:
        case "not":
            return 1 - values[0]
        case "and":
            return np.maximum(reduce(np.add, values) - (len(values) - 1), 0)
        case "or":
            return np.minimum(reduce(np.add, values), 1)
        case "implies":
            return np.minimum(1 - values[0] + values[1], 1)
        case "iff":
            return 1 - np.abs(values[0] - values[1])
    min_count, max_count = node.value
    count = reduce(np.add, values)
    return np.asarray((min_count <= count) & (count <= max_count), dtype=float)


def _override_leaf(read_leaf: LeafReader, overridden_leaf: Node, value: CodedColumn) -> LeafReader:
    return lambda leaf: value if leaf is overridden_leaf else read_leaf(leaf)


def _evaluate_atom(node: Node, read_leaf: LeafReader) -> np.ndarray:
    """The truth of an atom that contains a belief is its expectation under the network's probabilities."""
    for term in node.walk():
        if term.op == "belief" and isinstance(belief := read_leaf(term), BeliefColumn):
            expectation = np.zeros(())
            for code in range(belief.probabilities.shape[-1]):
                value = CodedColumn(np.array(code), belief.table)
                truth = _evaluate_atom(node, _override_leaf(read_leaf, term, value))
                expectation = expectation + belief.probabilities[..., code] * truth
            return expectation
    return np.asarray(_evaluate_deterministic_atom(node, read_leaf), dtype=float)


def _evaluate_deterministic_atom(node: Node, read_leaf: LeafReader) -> np.ndarray | bool:
    if node.op == "constant":
        return node.value
    if node.op in ("feature", "spans", "is"):
        return read_leaf(node)
    if node.op == "compare" and node.value in _RELATIONS:
        return _RELATIONS[node.value](*(evaluate_number(arg, read_leaf) for arg in node.args))
    column = evaluate_text(node.args[0], read_leaf)
    table = column.table
    codes = column.codes
    match node.op:
        case "flag":
            is_invalid = (table.is_non_numeric | (table.numbers < 0) | (table.numbers > 1))[codes]
            if is_invalid.any():
                raise CellError(node.args[0], column, is_invalid, "true, false or a probability")
            return np.nan_to_num(table.numbers)[codes]
        case "member":
            return table.evaluate_predicate(node.value.__contains__)[codes]
        case "matches":
            return table.evaluate_predicate(lambda text: search_pattern(node.value, text))[codes]
        case "missing":
            return table.get_missing_mask(is_numeric=node.value)[codes] | (codes == OUT_OF_RANGE)
    return _compare_columns(column, evaluate_text(node.args[1], read_leaf), node.value)


def _compare_columns(left: CodedColumn, right: CodedColumn, relation: str) -> np.ndarray:
    """Evaluate "same text" or "same value". Missing values get different ids, so they equal nothing."""
    ids: dict[str, int] = {}
    left_ids = left.table.assign_ids(ids, missing_id=-1)
    right_ids = right.table.assign_ids(ids, missing_id=-2)
    is_equal = left_ids[left.codes] == right_ids[right.codes]
    if relation == "same value":
        return is_equal | (left.table.numbers[left.codes] == right.table.numbers[right.codes])
    return is_equal
