"""The instances of rules on spans.

A span starts at a B- tag, or at an I- tag that continues no span, and includes the following I- tags of its type.
A *location* is a row of three integers: an example, and the start and stop of a range of its tokens.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from foreknow.data import schemes
from foreknow.logic.rules.context import RuleContext
from foreknow.logic.rules.instances import Features, RuleInstances
from foreknow.logic.rules.syntax import Node, Rule
from foreknow.logic.rules.truth import OUT_OF_RANGE, CodedColumn, CodeTable, find_all_matches

WORD_INPUT = "word"
"""The input with the text of each token."""
SPACE_INPUT = "space"
"""The optional input with the whitespace that follows each token."""
NO_SPAN = -1
"""The type index of a token or location that belongs to no span."""


def is_span_rule(rule: Rule) -> bool:
    return rule.body.has_operator("over", "spans")


def has_span_count(rule: Rule) -> bool:
    """Return whether `rule` counts spans, as in `at most 1 of spans("TOTAL")`."""
    return rule.body.op != "over" and rule.body.has_operator("spans")


def get_min_span_count(rule: Rule) -> float:
    """Return the sum of the lower bounds of the counts of spans in `rule`."""
    return sum(node.value[0] for node in rule.body.walk() if node.op == "count" and node.has_operator("spans"))


def get_span_types(tags: Sequence[str]) -> list[str]:
    """Return the distinct span types that `tags` mark, in order of appearance."""
    return list(dict.fromkeys(span_type for tag in tags for _, _, span_type in schemes.extract_spans([tag])))


def get_referenced_types(rule: Rule) -> frozenset[str]:
    """Return the span types that `rule` names."""
    return frozenset(span_type for node in rule.body.walk() if node.op in ("spans", "is") for span_type in node.value)


@dataclass
class SpanText:
    """The words of one example joined into `string`, with the character offsets of each word."""

    words: list[str]
    string: str
    starts: list[int]
    ends: list[int]

    @classmethod
    def from_words(cls, words: list[str], has_spaces: Sequence[bool]) -> "SpanText":
        """`has_spaces` says whether a space follows each word."""
        spaced_words = [f"{word} " if has_space else word for word, has_space in zip(words, has_spaces)]
        starts = [0, *accumulate(map(len, spaced_words))]
        return cls(words, "".join(spaced_words), starts, [start + len(word) for start, word in zip(starts, words)])

    def get_substring(self, start: int, stop: int) -> str:
        """Return the text of the words from index `start` up to `stop`."""
        return self.string[self.starts[start] : self.ends[stop - 1]]

    @cached_property
    def lowercase(self) -> "SpanText":
        has_spaces = [end < start for end, start in zip(self.ends, self.starts[1:])]
        return SpanText.from_words([word.lower() for word in self.words], has_spaces)


def build_texts(key: str, context: RuleContext) -> list[SpanText]:
    """Return the text of each example, aligned with the unmasked tokens of the output `key`."""

    def iterate_rows(name: str) -> Iterator[list[str]]:
        column = context.get_token_column(name, key)
        for codes in column.codes.tolist():
            yield [column.table.texts[code] for code in codes if code != OUT_OF_RANGE]

    if SPACE_INPUT not in context.inputs:
        return [SpanText.from_words(words, [True] * len(words)) for words in iterate_rows(WORD_INPUT)]
    rows = zip(iterate_rows(WORD_INPUT), iterate_rows(SPACE_INPUT))
    return [SpanText.from_words(words, list(map(bool, spaces))) for words, spaces in rows]


def _iterate_occurrences(domain: Node, text: SpanText) -> Iterator[tuple[int, int]]:
    """Yield the token range of each match. A match of a pattern must start and end at token boundaries."""
    if domain.op == "phrases":
        yield from domain.value.find_matches(text.words)
        return
    tokens_by_start = {offset: index for index, offset in enumerate(text.starts)}
    tokens_by_end = {offset: index for index, offset in enumerate(text.ends)}
    for match in find_all_matches(domain.value, text.string):
        start, end = match.span()
        if start < end and start in tokens_by_start and end in tokens_by_end:
            yield tokens_by_start[start], tokens_by_end[end] + 1


def find_occurrences(domain: Node, texts: Sequence[SpanText]) -> np.ndarray:
    """Return the locations of the matches of a `pattern` or `phrases` domain."""
    rows = ((example, *span) for example, text in enumerate(texts) for span in _iterate_occurrences(domain, text))
    return np.fromiter(rows, np.dtype((int, 3))).reshape(-1, 3)


def _build_instances(rule: Rule, context: RuleContext, examples: np.ndarray, features: Features) -> RuleInstances:
    examples = examples[:, None, None]
    return RuleInstances(rule, context, examples, {}, np.ones(examples.shape, bool), features=features)


def build_span_instances(
    rule: Rule, context: RuleContext, texts: list[SpanText], locations: np.ndarray, type_indices: np.ndarray
) -> RuleInstances:
    """Return an instance of a `forall s in` rule for each of `locations`, along the first axis.

    `type_indices` holds the type of the span that covers exactly that location, or `NO_SPAN`, per instance or per case.
    """
    body = rule.body.args[0]
    span_types = get_span_types(context.outputs[rule.outputs[0].key].names)
    features: dict[object, CodedColumn | np.ndarray] = {
        ("is", frozenset([span_type])): type_indices == index for index, span_type in enumerate(span_types)
    }
    if body.has_operator("span"):
        codes_by_text: dict[str, int] = {}
        substrings = (texts[example].get_substring(start, stop) for example, start, stop in locations.tolist())
        codes = [codes_by_text.setdefault(substring, len(codes_by_text)) for substring in substrings]
        features["span", None] = CodedColumn(np.array(codes, int)[:, None, None], CodeTable(list(codes_by_text)))
    return _build_instances(replace(rule, body=body), context, locations[:, 0], features)


def build_count_instances(
    rule: Rule, context: RuleContext, counts: Mapping[frozenset[str], np.ndarray], examples: np.ndarray
) -> RuleInstances:
    """Return an instance of a counting rule for each of `examples`.

    `counts` holds the number of spans for each set of types, per example or per case.
    """
    return _build_instances(rule, context, examples, {("spans", types): count for types, count in counts.items()})


class SpanRuleEvaluator:
    """Evaluates a rule on spans for fixed tags. Row i of `tags` belongs to the example `examples[i]` of the context."""

    def __init__(self, rule: Rule, context: RuleContext) -> None:
        self.key = rule.outputs[0].key
        self._rule = rule
        self._context = context
        self._tag_names = context.outputs[self.key].names
        self._texts = build_texts(self.key, context) if rule.body.op == "over" else []

    def build_instances(self, tags: np.ndarray, examples: np.ndarray) -> tuple[RuleInstances, np.ndarray]:
        """Return the rule's instances, and the row of `tags` to which each belongs."""
        body = self._rule.body
        spans_by_row = [
            schemes.extract_spans([self._tag_names[max(tag, 0)] for tag in row[:length]])
            for row, length in zip(tags.tolist(), self._context.lengths[self.key][examples])
        ]
        if body.op != "over":
            counts = {}
            for types in {node.value for node in body.walk() if node.op == "spans"}:
                row_counts = [sum(span_type in types for _, _, span_type in spans) for spans in spans_by_row]
                counts[types] = np.array(row_counts).reshape(-1, 1, 1)
            return build_count_instances(self._rule, self._context, counts, examples), np.arange(len(examples))

        domain = body.args[1]
        span_types = get_span_types(self._tag_names)
        types_by_location = {
            (row, start, stop): span_types.index(span_type)
            for row, spans in enumerate(spans_by_row)
            for start, stop, span_type in spans
        }
        if domain.op == "spans":
            selected = [location for location, index in types_by_location.items() if span_types[index] in domain.value]
            locations = np.array(selected, int).reshape(-1, 3)
        else:
            locations = find_occurrences(domain, [self._texts[example] for example in examples])
        type_indices = np.array(
            [types_by_location.get(tuple(location), NO_SPAN) for location in locations.tolist()], int
        )
        rows = locations[:, 0]
        context_locations = np.column_stack([examples[rows], locations[:, 1:]])
        instances = build_span_instances(
            self._rule, self._context, self._texts, context_locations, type_indices[:, None, None]
        )
        return instances, rows

    def compute_violations(self, tags: np.ndarray, examples: np.ndarray) -> np.ndarray:
        """Return the total violation of each row of `tags`."""
        instances, rows = self.build_instances(tags, examples)
        return np.bincount(rows, instances.compute_violations().ravel(), len(examples))
