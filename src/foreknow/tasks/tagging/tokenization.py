"""Tokenizes raw text for tagging, and locates the tokens in it."""

import re
from collections.abc import Iterable, Sequence

import regex

from foreknow.tasks.supervised.words import SPACED_PUNCTUATION

_ATTACHED_PUNCTUATION = re.compile(r"\w[.,;:!?](\s|$)")
_ATTACHED_PUNCTUATION_WEIGHT = 2
_FINE_TOKEN = regex.compile(
    r"\d+(?:[.,]\d+)+|[\p{Han}\p{Hiragana}\p{Katakana}]|[^\W\d_\p{Han}\p{Hiragana}\p{Katakana}]+|\d+|(?!\s)\X"
)

type Offsets = list[tuple[int, int]]
"""The start and the end of each token, in characters."""


def split_fine_tokens(text: str) -> list[str]:
    """Split into runs of letters, numbers and single other graphemes: wherever an annotated span is likely to end."""
    return _FINE_TOKEN.findall(text)


def is_pretokenized(texts: Iterable[str]) -> bool:
    """Return whether the texts consist of tokens joined by spaces, judging by their punctuation."""
    spaced_count = 0
    attached_count = 0
    for text in texts:
        spaced_count += len(SPACED_PUNCTUATION.findall(text))
        attached_count += len(_ATTACHED_PUNCTUATION.findall(text))
    return spaced_count > _ATTACHED_PUNCTUATION_WEIGHT * attached_count


def find_token_offsets(tokens: Sequence[str], text: str) -> Offsets:
    """Locate tokens that occur in `text` in this order."""
    offsets = []
    end = 0
    for token in tokens:
        start = text.index(token, end)
        end = start + len(token)
        offsets.append((start, end))
    return offsets
