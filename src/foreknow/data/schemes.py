"""Span tagging schemes. Rules and networks use BIO; tags are converted on reading, and back on writing."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

UNKNOWN_TAGS = ("", "?", "_")
"""The spellings of a tag that is not annotated."""
_PREFIXED_TAG = re.compile(r"([BIESLU])[-_](.+)", re.IGNORECASE)
_END_AND_SINGLE_PREFIXES = {"BIOES": ("E", "S"), "BILOU": ("L", "U")}
Span = tuple[int, int, str]
"""The index of the first token, the index after the last token, and the type."""


def _split_tag(tag: str) -> tuple[str, str]:
    """Return the prefix and the span type. A tag outside any span gives `("O", "")`."""
    match = _PREFIXED_TAG.fullmatch(tag)
    return (match[1].upper(), match[2]) if match else ("O", "")


def _normalize_outside_tag(tag: str) -> str:
    return "O" if tag == "o" else tag


def is_span_tag(tag: str) -> bool:
    """Return whether `tag` can occur in a span scheme: it has a prefix, or is "O", or is unknown."""
    return tag in ("O", "o", *UNKNOWN_TAGS) or bool(_split_tag(tag)[1])


def detect_scheme(sequences: Iterable[Sequence[str]]) -> str:
    """Return the scheme that most spans follow: "IOB1", "BIO", "BIOES" or "BILOU", or "plain" for tags without spans.

    Example:
        >>> detect_scheme([["B-PER", "E-PER", "O", "S-LOC"]]), detect_scheme([["NOUN", "VERB"]])
        ('BIOES', 'plain')
    """
    prefix_counts = Counter[str]()
    first_prefix_counts = Counter[str]()
    unprefixed_count = 0
    for tags in sequences:
        previous_type = ""
        for tag in tags:
            prefix, span_type = _split_tag(tag)
            if span_type:
                prefix_counts[prefix] += 1
                if span_type != previous_type:
                    first_prefix_counts[prefix] += 1
            elif not is_span_tag(tag):
                unprefixed_count += 1
            previous_type = span_type
    if unprefixed_count >= prefix_counts.total():
        return "plain"
    for scheme, (end_prefix, single_prefix) in _END_AND_SINGLE_PREFIXES.items():
        if 2 * (prefix_counts[end_prefix] + prefix_counts[single_prefix]) > first_prefix_counts.total():
            return scheme
    return "IOB1" if first_prefix_counts["I"] > first_prefix_counts["B"] else "BIO"


def extract_spans(tags: Sequence[str]) -> list[Span]:
    """Return the spans in tags of any scheme. As in conlleval, an `I-` tag that continues no span starts one.

    Example:
        >>> extract_spans(["B-PER", "I-PER", "O", "I-LOC"])
        [(0, 2, 'PER'), (3, 4, 'LOC')]
    """
    spans: list[Span] = []
    open_type = ""
    for index, (prefix, span_type) in enumerate(map(_split_tag, tags)):
        if span_type and span_type == open_type and prefix in "IEL":
            spans[-1] = (spans[-1][0], index + 1, span_type)
        elif span_type:
            spans.append((index, index + 1, span_type))
        open_type = span_type if prefix in "BI" else ""
    return spans


def convert_tags(tags: Sequence[str], scheme: str) -> list[str]:
    """Convert tags of any scheme to `scheme`. Unknown tags stay unknown.

    Example:
        >>> convert_tags(["B-PER", "I-PER", "B-LOC"], "BILOU")
        ['B-PER', 'L-PER', 'U-LOC']
    """
    if scheme == "plain":
        return list(tags)
    converted = list(map(_normalize_outside_tag, tags))
    previous_end = None
    for start, stop, span_type in extract_spans(tags):
        prefixes = ["I"] * (stop - start)
        if scheme != "IOB1" or previous_end == (start, span_type):  # IOB1 uses B only to separate adjacent spans.
            prefixes[0] = "B"
        if scheme in _END_AND_SINGLE_PREFIXES:
            end_prefix, single_prefix = _END_AND_SINGLE_PREFIXES[scheme]
            prefixes[-1] = single_prefix if len(prefixes) == 1 else end_prefix
        converted[start:stop] = [f"{prefix}-{span_type}" for prefix in prefixes]
        previous_end = (stop, span_type)
    return converted


def to_bio(tags: Sequence[str], scheme: str) -> list[str]:
    """Convert the tags of a file in `scheme` to BIO. "plain" tags are unchanged.

    In a BIO file, an `I-` tag that continues no span is preserved, so that it is reported as violating a rule.
    """
    if scheme == "plain":
        return list(tags)
    parts = list(map(_split_tag, tags))
    if scheme != "BIO" or any(prefix in "ESLU" for prefix, _ in parts):
        return convert_tags(tags, "BIO")
    return [
        f"{prefix}-{span_type}" if span_type else _normalize_outside_tag(tag)
        for tag, (prefix, span_type) in zip(tags, parts)
    ]
