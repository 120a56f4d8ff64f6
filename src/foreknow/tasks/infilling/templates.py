"""Sentences with blanks: parsing them, sampling them from plain sentences, and filling them in."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from foreknow.errors import RowError

BLANK = "____"
_SINGLE_BLANK = r"(?:_{3,}+|(?<!\w)_++(?!\w))"
BLANK_PATTERN = re.compile(rf"{_SINGLE_BLANK}(?:\s++{_SINGLE_BLANK})*+")
"""Blanks with only whitespace between them match as one."""
_WORD_PATTERN = re.compile(r"\w+(?:['’-]\w+)*|\S")
_MAX_SAMPLED_BLANKS = 3
_MAX_BLANK_WORDS = 3
_MAX_SEGMENT_WORDS = 48


class Template(NamedTuple):
    """A sentence with blanks.

    Example:
        >>> Template.parse("The ____ purrs.", "row 1").fill_blanks(["cat"])
        'The cat purrs.'
    """

    contexts: Sequence[str]
    """The texts before, between and after the blanks."""
    fills: Sequence[str] = ()
    """The text that each blank hides, if it is known."""

    @classmethod
    def parse(cls, text: str, source_location: str) -> "Template":
        contexts = BLANK_PATTERN.split(text)
        if len(contexts) == 1:
            raise RowError(f"{source_location}: the template {text!r:.60} has no blank. Write one as {BLANK}.")
        return cls(contexts)

    def fill_blanks(self, fills: Sequence[str]) -> str:
        return self.contexts[0] + "".join(fill + text for fill, text in zip(fills, self.contexts[1:], strict=True))

    def __str__(self) -> str:
        return BLANK.join(self.contexts)


def sample_template(sentence: str, rng: np.random.Generator) -> Template:
    """Hide one to three non-adjacent runs of one to three words, and at most half of the words."""
    words = [match.span() for match in _WORD_PATTERN.finditer(sentence)]
    is_hidden = np.zeros(len(words) + 2, bool)  # Padded by one at each end, for the test of adjacency.
    blank_count = rng.integers(1, _MAX_SAMPLED_BLANKS + 1)
    spans: list[tuple[int, int]] = []
    for index in rng.permutation(len(words)):
        max_length = min(len(words) // 2 - is_hidden.sum(), len(words) - index)
        length = min(rng.integers(1, _MAX_BLANK_WORDS + 1), max_length)
        start = words[index][0]
        # Users do not write "word____", so no blank starts at punctuation that is attached to the preceding word.
        is_attached = index and words[index - 1][1] == start and not sentence[start].isalnum()
        if length and len(spans) < blank_count and not is_attached and not is_hidden[index : index + length + 2].any():
            is_hidden[index + 1 : index + length + 1] = True
            spans.append((start, words[index + length - 1][1]))
    boundaries = [words[0][0], *sorted(offset for span in spans for offset in span), words[-1][1]]
    parts = [sentence[start:stop] for start, stop in pairwise(boundaries)]
    return Template(parts[::2], parts[1::2])


def split_segments(text: str) -> Iterator[str]:
    """Split `text` at its blanks, and into equal parts of at most `_MAX_SEGMENT_WORDS` words. Omit single words."""
    for part in BLANK_PATTERN.split(text):
        starts = [match.start() for match in _WORD_PATTERN.finditer(part)]
        if len(starts) > 1:
            segment_count = math.ceil(len(starts) / _MAX_SEGMENT_WORDS)
            boundaries = [starts[index * len(starts) // segment_count] for index in range(segment_count)]
            yield from (part[start:stop].strip() for start, stop in pairwise([*boundaries, len(part)]))
