"""Converts texts with character spans to examples with tokens and BIO tags."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, pairwise

from foreknow.data.cells import get_spelling_key
from foreknow.data.examples import Example, Examples, iterate_readable_rows
from foreknow.errors import format_truncated, warn
from foreknow.io.annotations import AnnotatedCorpus, AnnotatedText, Span
from foreknow.logic.rules.spans import SPACE_INPUT, get_span_types
from foreknow.tasks.supervised.words import split_words
from foreknow.tasks.tagging.tokenization import Offsets, find_token_offsets, is_pretokenized, split_fine_tokens

OFFSETS_KEY = "\0offsets"
"""In an example from raw text, the start and end of each token. It is not a column."""
FINE_TOKENS_KEY = "\0fine"
"""In `Examples.declared_values`: the text was tokenized by `split_fine_tokens`."""
TEXT_COLUMN_KEY = "\0text column"
"""In `Examples.declared_values`: the export's field that holds the text."""
_UNKNOWN_TAG = "?"
_MAX_LISTED_SPANS = 20
_EMPTY_SPAN_MESSAGE = "These spans contain no token, and are left out"
_NESTED_SPAN_MESSAGE = "BIO tags cannot nest, so these spans inside longer ones are left out"
_CONFLICTING_SPAN_MESSAGE = "These spans conflict with others, so the tags of their tokens are unknown"
_SUBWORD_SPAN_MESSAGE = (
    "These spans end inside a word. The word is split for training, but predictions cover whole words"
)
_SPELLING_MESSAGE = "These labels are read as another spelling"

type Tokenizer = Callable[[str], list[str]]


def build_token_values(text: str, offsets: Offsets) -> dict[str, object]:
    """Return the values of an example from raw text whose tokens lie at `offsets`."""
    spaces = [" " if text[end : end + 1].isspace() else "" for _, end in offsets]
    return {
        "text": text,
        "tokens": [text[start:end] for start, end in offsets],
        OFFSETS_KEY: offsets,
        SPACE_INPUT: spaces,
    }


def _split_tokens(offsets: Offsets, boundaries: Sequence[int]) -> Offsets:
    """Split each token at the sorted `boundaries` that lie inside it."""
    return [
        fragment
        for start, end in offsets
        for fragment in pairwise(
            [start, *boundaries[bisect_right(boundaries, start) : bisect_left(boundaries, end)], end]
        )
    ]


class _SpanTagger:
    """Converts the texts of one pass over a corpus, and collects what BIO tags cannot represent."""

    def __init__(self, tokenize: Tokenizer, spellings: dict[str, str], split_at_spans: bool) -> None:
        self.tokenize = tokenize
        self.spellings = spellings
        self.split_at_spans = split_at_spans
        self.warnings: dict[str, list[str]] = defaultdict(list)

    def _add_warning(self, message: str, row: AnnotatedText, span: Span) -> None:
        quote = row.text[span.start : span.end]
        self.warnings[message].append(f"{row.location}: {quote!r:.60} ({span.label}, {span.start} to {span.end})")

    def _normalize_spelling(self, row: AnnotatedText, span: Span) -> Span:
        label = self.spellings.get(get_spelling_key(span.label or ""), span.label)
        if label != span.label:
            self.warnings[_SPELLING_MESSAGE].append(f"{row.location}: {span.label!r} as {label!r}")
        return span._replace(label=label)

    def _assign_tags(self, row: AnnotatedText, spans: list[Span], offsets: Offsets) -> list[str]:
        """Longer spans are assigned first, and spans without a label last."""
        starts = [start for start, _ in offsets]
        ends = [end for _, end in offsets]
        tags = ["O" if row.is_complete else _UNKNOWN_TAG] * len(offsets)
        covering_spans: list[tuple[int, int, str] | None] = [None] * len(offsets)
        for span in sorted(spans, key=lambda span: (span.label is None, span.start - span.end)):
            first = bisect_right(ends, span.start)
            stop = bisect_left(starts, span.end)
            overlapping = set(filter(None, covering_spans[first:stop]))
            if span.label is None:
                tags[first:stop] = [
                    tags[index] if covering_spans[index] else _UNKNOWN_TAG for index in range(first, stop)
                ]
            elif first >= stop:
                self._add_warning(_EMPTY_SPAN_MESSAGE, row, span)
            elif not overlapping:
                tags[first:stop] = [f"B-{span.label}", *[f"I-{span.label}"] * (stop - first - 1)]
                covering_spans[first:stop] = [(first, stop, span.label)] * (stop - first)
            elif any(start <= first and stop <= end and end - start > stop - first for start, end, _ in overlapping):
                self._add_warning(_NESTED_SPAN_MESSAGE, row, span)
            elif overlapping != {(first, stop, span.label)}:
                self._add_warning(_CONFLICTING_SPAN_MESSAGE, row, span)
                for start, end, _ in (*overlapping, (first, stop, "")):
                    tags[start:end] = [_UNKNOWN_TAG] * (end - start)
                covering_spans[first:stop] = [
                    covering_span or (first, stop, span.label) for covering_span in covering_spans[first:stop]
                ]
        return tags

    def convert_text(self, row: AnnotatedText) -> Example:
        offsets = find_token_offsets(self.tokenize(row.text), row.text)
        spans = list(dict.fromkeys(self._normalize_spelling(row, span) for span in row.spans or ()))
        if self.split_at_spans:
            labeled = [span for span in spans if span.label]
            edges = {edge for token in offsets for edge in token}
            offsets = _split_tokens(offsets, sorted({edge for span in labeled for edge in span[:2]}))
            new_edges = {start for start, _ in offsets} - edges
            for span in labeled:
                if not new_edges.isdisjoint(span[:2]):
                    self._add_warning(_SUBWORD_SPAN_MESSAGE, row, span)
        tags = [] if row.spans is None else self._assign_tags(row, spans, offsets)
        return Example(row.fields | build_token_values(row.text, offsets) | {"tags": tags}, row.location)

    def emit_warnings(self) -> Iterator[Example]:
        """Emit the warnings when iterated, so that it can be chained after the rows. Yields nothing."""
        for message, details in self.warnings.items():
            warn(f"{message} ({len(details):,}):\n  " + format_truncated(details, _MAX_LISTED_SPANS, "\n  "))
        yield from ()


def convert_corpus(
    corpus: AnnotatedCorpus, known_tags: Collection[str], use_fine_tokens: bool | None, split_at_spans: bool
) -> Examples:
    """Tokenize a corpus and tag it.

    Args:
        corpus: The annotated texts.
        known_tags: A model's tags, whose spelling takes precedence.
        use_fine_tokens: Whether to use `split_fine_tokens`. If None, it is used unless the texts are tokenized already.
        split_at_spans: Whether tokens also end where spans do. Predictions must not depend on the annotations.
    """
    label_counts = Counter[str]()

    def iterate_texts() -> Iterator[str]:
        for row in iterate_readable_rows(corpus.iterate_texts()):
            label_counts.update(span.label for span in row.spans or () if span.label)
            yield row.text

    is_spaced = is_pretokenized(iterate_texts())
    labels = [*sorted(label_counts, key=label_counts.__getitem__), *get_span_types(list(known_tags))]
    spellings = {get_spelling_key(label): label for label in labels}
    if use_fine_tokens is None:
        use_fine_tokens = not is_spaced
    tokenize_words: Tokenizer = str.split if is_spaced else split_words
    tokenize = split_fine_tokens if use_fine_tokens else tokenize_words

    def iterate_rows() -> Iterator[Example]:
        tagger = _SpanTagger(tokenize, spellings, split_at_spans)
        return chain(map(tagger.convert_text, corpus.iterate_texts()), tagger.emit_warnings())

    columns = list(dict.fromkeys([*corpus.columns, "text", "tokens", "tags"]))
    declared_values = {TEXT_COLUMN_KEY: [corpus.text_column]}
    if use_fine_tokens:
        declared_values[FINE_TOKENS_KEY] = []
    return Examples(corpus.name, columns, iterate_rows, declared_values)
