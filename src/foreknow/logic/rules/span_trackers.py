"""Finite summaries of an open span's text, so that rules on spans hold at any length.

A tracker follows one condition while a span grows by one token at a time. Spans with equal states have the same
outcome however they continue, so inference keeps one state for all of them instead of one for each length.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Protocol

import regex

from foreknow.data.cells import to_text
from foreknow.logic.rules.context import RuleContext
from foreknow.logic.rules.spans import SpanText
from foreknow.logic.rules.syntax import CONNECTIVES, Node
from foreknow.logic.rules.truth import search_pattern

_PATTERN_TOKEN = regex.compile(
    r"\\[pPN]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?P?<\w+>|\([?*]<?.|[*+?}]\+|.", regex.S
)
_PREFIX_TIMEOUT_SECONDS = 0.05
_WORD_BOUNDARIES = (r"\b", r"\B", r"\m", r"\M")
_NONLOCAL_TOKEN = regex.compile(r"\(\*.*|\(\?(?![:aimsuL-]|P?<\w+>).*|[*+?}]\+|\\[GKXRg0-9]", regex.S)
"""Lookarounds, backreferences and constructs that prevent backtracking, for which partial matching is unsound."""
_FUZZY_QUANTIFIER = regex.compile(r"(?<!\\[pPN])\{[^}]*[deis][^}]*\}")
_NONLOCAL_FLAGS = regex.VERBOSE | regex.REVERSE | regex.VERSION1 | regex.FULLCASE | regex.WORD | regex.POSIX


class SpanTracker(Protocol):
    def open_span(self, start: int) -> Hashable:
        """Return the state of an empty span at the token index `start`."""

    def extend_span(self, state: Hashable, stop: int) -> tuple[Hashable, Hashable]:
        """Add the token `stop - 1`. Return the new state, and the outcome if the span ends there."""


class OccurrenceTracker:
    """The outcome is the index of the occurrence that the span covers exactly, or None."""

    def __init__(self, occurrences: Mapping[int, tuple[int, int]]) -> None:
        self.occurrences = occurrences
        """For each start, the stop and index of the occurrence there."""

    def open_span(self, start: int) -> Hashable:
        return self.occurrences.get(start)

    def extend_span(self, state: Hashable, stop: int) -> tuple[Hashable, Hashable]:
        if isinstance(state, tuple) and state[0] == stop:
            return None, state[1]
        return state, None


class _StartTracker:
    """Distinguishes all spans, which is valid for any condition and quadratic in the number of tokens."""

    def open_span(self, start: int) -> Hashable:
        return start

    def extend_span(self, state: Hashable, stop: int) -> tuple[Hashable, Hashable]:
        return state, (state, stop)


class _MemberTracker:
    """Keeps a span's first character index for as long as its text is a prefix of one of the sorted `members`."""

    def __init__(self, members: Sequence[str], text: SpanText) -> None:
        self.members = members
        self.text = text

    def open_span(self, start: int) -> Hashable:
        return self.text.starts[start]

    def extend_span(self, state: Hashable, stop: int) -> tuple[Hashable, Hashable]:
        if not isinstance(state, int):
            return None, False
        prefix = self.text.string[state : self.text.ends[stop - 1]]
        index = bisect_left(self.members, prefix)
        if index == len(self.members) or not self.members[index].startswith(prefix):
            return None, False
        return state, bool(prefix) and self.members[index] == prefix


@lru_cache(256)
def _compile_prefix_pattern(pattern: regex.Pattern[str]) -> regex.Pattern[str] | None:
    """Return a pattern whose partial match starts at the leftmost attempt of `pattern` that reaches the text's end.

    Word boundaries are dropped, which can only keep more attempts. None means that `pattern` is not supported.
    """
    tokens = _PATTERN_TOKEN.findall(pattern.pattern)
    is_nonlocal = any(map(_NONLOCAL_TOKEN.fullmatch, tokens)) or _FUZZY_QUANTIFIER.search(pattern.pattern)
    if is_nonlocal or pattern.flags & _NONLOCAL_FLAGS:
        return None
    relaxed = "".join("(?:)" if token in _WORD_BOUNDARIES else token for token in tokens)
    return regex.compile(f"(?:{relaxed})(?s:.)(?!)", pattern.flags)


class _PatternTracker:
    """The state is True once a match is final. Before that, it is the character index of the leftmost match attempt
    that may still succeed, and 1 if the span starts before that index or else 0."""

    def __init__(self, pattern: regex.Pattern[str], text: SpanText) -> None:
        self.pattern = pattern
        self.prefix_pattern = _compile_prefix_pattern(pattern)
        self.text = text

    def open_span(self, start: int) -> Hashable:
        return self.text.starts[start], 0

    def extend_span(self, state: Hashable, stop: int) -> tuple[Hashable, Hashable]:
        if not isinstance(state, tuple):
            return True, True
        index, context_size = state
        suffix = self.text.string[index - context_size : self.text.ends[stop - 1]]
        match = search_pattern(self.pattern, suffix, start=context_size) if suffix else None
        if self.prefix_pattern is None or not suffix:
            return state, bool(match)
        if match and match.end() < len(suffix) - (suffix[-1] == "\n"):
            return True, True
        # `$` also matches before a final newline, without reaching the end of the text.
        if suffix[-1] == "\n" or (match and match.start() == context_size):
            return state, bool(match)
        try:
            attempt = self.prefix_pattern.search(suffix, context_size, partial=True, timeout=_PREFIX_TIMEOUT_SECONDS)
        except TimeoutError:  # Merging states is only an optimization, and its search backtracks exhaustively.
            self.prefix_pattern = None
            return state, bool(match)
        advance = (attempt.start() if attempt else len(suffix)) - context_size
        return (index + advance, 1) if advance else state, bool(match)


@lru_cache(64)
def _sort_members(members: frozenset[str]) -> list[str]:
    return sorted(members)


def _iterate_span_atoms(node: Node) -> Iterator[Node]:
    if node.op in CONNECTIVES:
        for argument in node.args:
            yield from _iterate_span_atoms(argument)
    elif node.has_operator("span"):
        yield node


def _get_tracked_text(term: Node, text: SpanText) -> SpanText | None:
    """Return the text whose slices are the values of `term`, if there is one."""
    if term.op == "lower" and term.args[0].op == "span" and "Σ" not in text.string:  # A final sigma depends on context.
        return text.lowercase
    return text if term.op == "span" else None


def _build_tracker(atom: Node, text: SpanText, context: RuleContext, example: int) -> SpanTracker:
    term, *other_operands = sorted(atom.args, key=lambda argument: not argument.has_operator("span"))
    if (tracked := _get_tracked_text(term, text)) is None:
        return _StartTracker()
    if atom.op == "matches":
        return _PatternTracker(atom.value, tracked)
    if atom.op == "member":
        return _MemberTracker(_sort_members(atom.value), tracked)
    if atom.op == "compare" and atom.value == "same text":
        other = other_operands[0].args[0] if other_operands[0].op == "lower" else other_operands[0]
        if other.op in ("string", "number", "input"):
            column = context.get_example_column(other.value.key) if other.op == "input" else None
            value = column.table.texts[column.codes[example]] if column else to_text(other.value)
            return _MemberTracker([value if other is other_operands[0] else value.lower()], tracked)
    return _StartTracker()


def build_trackers(formula: Node, text: SpanText, context: RuleContext, example: int) -> list[SpanTracker]:
    """Return trackers whose outcomes together determine the truth of `formula` for any span of one example."""
    return [_build_tracker(atom, text, context, example) for atom in _iterate_span_atoms(formula)]
