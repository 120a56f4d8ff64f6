"""The supported builtin predicates of ProbLog, and its `lists` library."""

import math
import operator
import re
from collections.abc import Callable, Iterator
from functools import partial

from foreknow.logic.horn.arithmetic import UnboundError, evaluate, format_number
from foreknow.logic.horn.terms import (
    EMPTY_LIST,
    INTEGER,
    NUMBER,
    Signature,
    Term,
    TermError,
    build_list,
    is_ground,
    split_list,
)

Solutions = Iterator[tuple[Term, ...]]
"""Tuples of terms. A builtin succeeds once for each tuple that unifies with its arguments."""

LISTS_LIBRARY = """
member(X, [X|_]).
member(X, [_|Tail]) :- member(X, Tail).
memberchk(X, [X|_]).
memberchk(X, [Head|Tail]) :- X \\= Head, memberchk(X, Tail).
append([], List, List).
append([Head|Tail], List, [Head|Joined]) :- append(Tail, List, Joined).
select(X, [X|Tail], Tail).
select(X, [Head|Tail], [Head|Others]) :- select(X, Tail, Others).
last([X], X).
last([_|Tail], X) :- last(Tail, X).
nth0(0, [X|_], X).
nth0(Index, [_|Tail], X) :- nth0(Previous, Tail, X), Index is Previous + 1.
nth1(1, [X|_], X).
nth1(Index, [_|Tail], X) :- nth1(Previous, Tail, X), Index is Previous + 1.
reverse(List, Reversed) :- 'reverse onto'(List, [], Reversed).
'reverse onto'([], Reversed, Reversed).
'reverse onto'([Head|Tail], Done, Reversed) :- 'reverse onto'(Tail, [Head|Done], Reversed).
sum_list([], 0).
sum_list([Head|Tail], Sum) :- sum_list(Tail, Partial), Sum is Head + Partial.
max_list([X], X).
max_list([Head|Tail], Maximum) :- max_list(Tail, Partial), Maximum is max(Head, Partial).
min_list([X], X).
min_list([Head|Tail], Minimum) :- min_list(Tail, Partial), Minimum is min(Head, Partial).
"""
UNSUPPORTED_NAME = re.compile(
    r"findall|all|all_or_none|forall|call|once|subquery|consult|functor|arg|=\.\.|compare|atom_number|clause|possible"
    r"|write|writeln|writenl|nl|debugprint|error|assert|assertz|retract|setof|bagof"
    r"|selectchk|select_uniform|select_weighted|permutation|flatten|numlist|delete|subtract|union|intersection"
)
"""Predicates of ProbLog and its libraries for which an error says "not supported" and not "undefined"."""


def _is_number(term: Term) -> bool:
    return isinstance(term, str) and bool(NUMBER.fullmatch(term))


def _is_integer(term: Term) -> bool:
    return isinstance(term, str) and bool(INTEGER.fullmatch(term))


def _get_order_key(term: Term) -> tuple[object, ...]:
    """The standard order: variables, numbers by value, strings, symbols, then compound terms by arity and name."""
    if isinstance(term, int):
        return 0, term
    if isinstance(term, tuple):
        return 4, len(term[1]), term[0], *map(_get_order_key, term[1])
    if _is_number(term):
        return 1, evaluate(term), _is_integer(term)
    return (2, term) if term.startswith('"') else (3, term.strip("'"))


def _compare[Key](
    key: Callable[[Term], Key], relation: Callable[[Key, Key], bool], left: Term, right: Term
) -> Solutions:
    if relation(key(left), key(right)):
        yield left, right


def _test_type(has_type: Callable[[Term], bool], term: Term) -> Solutions:
    if has_type(term):
        yield (term,)


def _solve_between(low: Term, high: Term, value: Term) -> Solutions:
    minimum = evaluate(low)
    maximum = evaluate(high)
    if not isinstance(value, int):
        if minimum <= evaluate(value) <= maximum:
            yield low, high, value
    elif minimum <= maximum:
        if math.inf in (abs(minimum), abs(maximum)):
            raise TermError("between/3 needs finite bounds to enumerate values.")
        yield from ((low, high, str(number)) for number in range(math.ceil(minimum), math.floor(maximum) + 1))


def _solve_plus(left: Term, right: Term, total: Term) -> Solutions:
    if isinstance(left, int):
        yield format_number(evaluate(("-", (total, right)))), right, total
    elif isinstance(right, int):
        yield left, format_number(evaluate(("-", (total, left)))), total
    else:
        yield left, right, format_number(evaluate(("+", (left, right))))


def _get_items(term: Term) -> list[Term]:
    items, tail = split_list(term)
    if tail != EMPTY_LIST:
        raise (UnboundError if isinstance(tail, int) else TermError)("only a list of known length is supported here.")
    return items


_RELATIONS: dict[str, Callable[..., bool]] = {"<": operator.lt, ">": operator.gt, "=<": operator.le, ">=": operator.ge}
_TYPE_TESTS: dict[str, Callable[[Term], bool]] = {
    "var": lambda term: isinstance(term, int),
    "nonvar": lambda term: not isinstance(term, int),
    "ground": lambda term: is_ground([term]),
    "atomic": lambda term: isinstance(term, str) and not term.startswith('"'),
    "atom": lambda term: isinstance(term, str) and not term.startswith('"') and not _is_number(term),
    "number": _is_number,
    "integer": _is_integer,
    "float": lambda term: _is_number(term) and not _is_integer(term),
    "compound": lambda term: isinstance(term, tuple),
    "is_list": lambda term: split_list(term)[1] == EMPTY_LIST,
}
INSTANTIATION_TESTS: dict[Signature, Callable[..., Solutions]] = {
    **{(name, 1): partial(_test_type, test) for name, test in _TYPE_TESTS.items()},
    **{(f"@{name}", 2): partial(_compare, _get_order_key, relation) for name, relation in _RELATIONS.items()},
    ("==", 2): partial(_compare, lambda term: term, operator.eq),
    ("\\==", 2): partial(_compare, lambda term: term, operator.ne),
    ("sort", 2): lambda items, _: iter([(items, build_list(sorted(set(_get_items(items)), key=_get_order_key)))]),
}
"""Builtins whose outcome for an unbound variable can differ from their outcome for the value that it gets later."""
BUILTINS: dict[Signature, Callable[..., Solutions]] = {
    **INSTANTIATION_TESTS,
    **{(name, 2): partial(_compare, evaluate, relation) for name, relation in _RELATIONS.items()},
    ("=:=", 2): partial(_compare, evaluate, operator.eq),
    ("=\\=", 2): partial(_compare, evaluate, operator.ne),
    ("=", 2): lambda _, right: iter([(right, right)]),
    ("is", 2): lambda _, expression: iter([(format_number(evaluate(expression)), expression)]),
    ("between", 3): _solve_between,
    ("plus", 3): _solve_plus,
    ("succ", 2): lambda number, successor: (solution[::2] for solution in _solve_plus(number, "1", successor)),
    ("length", 2): lambda items, _: iter([(items, str(len(_get_items(items))))]),
}
