"""Prolog terms as hashable values, and unification."""

import re
from collections.abc import Iterable, Iterator, Sequence

from foreknow.inference.compiler.budget import StepBudget
from foreknow.io.atoms import quote_name

type Term = str | int | Compound
"""An `int` is a variable. A `str` is a constant: a number, a string with its double quotes, or a symbol.

A symbol that would be mistaken for a number or a string keeps its single quotes.
"""
type Compound = tuple[str, tuple[Term, ...]]
Atom = Compound
"""A predicate name and its arguments."""
Signature = tuple[str, int]
Substitution = dict[int, Term]

EMPTY_LIST = "[]"
LIST_FUNCTOR = "."
NEGATION = "\\+"
INTEGER = re.compile(r"[-+]?\d{1,1300}")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
MAX_TERM_DEPTH = 200
_INFIX_FUNCTORS = frozenset(("+", "-", "*", "/", "="))


class TermError(Exception):
    """A term is invalid where it is used. The caller adds the source location."""


def get_signature(atom: Atom) -> Signature:
    return atom[0], len(atom[1])


def find_variables(terms: Iterable[Term]) -> Iterator[int]:
    for term in terms:
        if isinstance(term, int):
            yield term
        elif isinstance(term, tuple):
            yield from find_variables(term[1])


def is_ground(terms: Iterable[Term]) -> bool:
    for term in terms:  # noqa: SIM110 (a generator would triple the time of this inner loop)
        if not isinstance(term, str) and (isinstance(term, int) or not is_ground(term[1])):
            return False
    return True


def build_list(items: Iterable[Term], tail: Term = EMPTY_LIST) -> Term:
    for item in reversed(list(items)):
        tail = (LIST_FUNCTOR, (item, tail))
    return tail


def split_list(term: Term) -> tuple[list[Term], Term]:
    """Return the leading items of a list and its tail, which is `EMPTY_LIST` for a proper list."""
    items = []
    while isinstance(term, tuple) and get_signature(term) == (LIST_FUNCTOR, 2):
        item, term = term[1]
        items.append(item)
    return items, term


def format_term(term: Term, variable_names: Sequence[str] = ()) -> str:
    """Format `term` as results name it. Without `variable_names`, each variable is written `_`."""
    if isinstance(term, int):
        return variable_names[term] if variable_names else "_"
    if isinstance(term, str):
        return term if term.startswith('"') else quote_name(term)
    items, tail = split_list(term)
    functor, arguments = term
    texts = [format_term(argument, variable_names) for argument in items or arguments]
    if items:
        return f"[{', '.join(texts)}{'' if tail == EMPTY_LIST else f' | {format_term(tail, variable_names)}'}]"
    if functor == "," and len(arguments) == 2:
        return f"({', '.join(texts)})"
    if _is_infix(term):
        return functor.join(f"({text})" if _is_infix(argument) else text for argument, text in zip(arguments, texts))
    return f"{functor}({','.join(texts)})" if arguments else functor


def _is_infix(term: Term) -> bool:
    return isinstance(term, tuple) and term[0] in _INFIX_FUNCTORS and len(term[1]) == 2


class Unifier:
    """Operations on terms under a substitution. Each compound term that is visited costs one step of `budget`."""

    def __init__(self, budget: StepBudget) -> None:
        self.budget = budget

    def unify(self, left: Iterable[Term], right: Iterable[Term], bindings: Substitution) -> bool:
        """Extend `bindings` in place so that the two sequences are equal. After a failure, `bindings` is invalid."""
        pairs = list(zip(left, right))
        while pairs:
            first, second = pairs.pop()
            while isinstance(first, int) and first in bindings:
                first = bindings[first]
            while isinstance(second, int) and second in bindings:
                second = bindings[second]
            if isinstance(first, int):
                if first != second:
                    bindings[first] = second
            elif isinstance(second, int):
                bindings[second] = first
            elif isinstance(first, str) or isinstance(second, str):
                if first != second:
                    return False
            elif get_signature(first) != get_signature(second):
                return False
            elif first is not second:
                self.budget.subtract(1)
                pairs += zip(first[1], second[1])
        return True

    def resolve(
        self, terms: Iterable[Term], bindings: Substitution, renaming: dict[int, int] | None = None, depth: int = 0
    ) -> tuple[Term, ...]:
        """Apply `bindings` to `terms`.

        If `renaming` is given, unbound variables become -1, -2, ... in order of occurrence and are recorded in it, so
        that terms that differ only in the names of their variables become equal.
        """
        if depth > MAX_TERM_DEPTH:
            raise TermError(f"a list or a nested term grows past the limit of {MAX_TERM_DEPTH} levels.")
        resolved = []
        for term in terms:
            while isinstance(term, int) and term in bindings:
                term = bindings[term]
            if isinstance(term, tuple):
                self.budget.subtract(1)
                term = (term[0], self.resolve(term[1], bindings, renaming, depth + 1))
            elif renaming is not None and isinstance(term, int):
                term = renaming.setdefault(term, ~len(renaming))
            resolved.append(term)
        return tuple(resolved)


def shift_variables(terms: Iterable[Term], offset: int) -> tuple[Term, ...]:
    """Add `offset` to the number of each variable."""
    return tuple(
        term + offset
        if isinstance(term, int)
        else term
        if isinstance(term, str)
        else (term[0], shift_variables(term[1], offset))
        for term in terms
    )
