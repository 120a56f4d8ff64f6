"""Find the phrases of a long list in a sequence of words, independently of how the words were tokenized."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property

_TOKEN = re.compile(r"\w+|\S")


class PhraseMatcher:
    def __init__(self, phrases: Sequence[str], ignore_case: bool) -> None:
        self.phrases = phrases
        self.ignore_case = ignore_case

    def __repr__(self) -> str:
        """Return a digest of the contents, on which `Rule.meaning` relies."""
        return hashlib.sha256(ascii((self.ignore_case, sorted(self.phrases))).encode()).hexdigest()

    def _normalize_text(self, text: str) -> str:
        """Return `text` with one space between its alphanumeric runs and punctuation marks."""
        if not text.isascii():
            text = unicodedata.normalize("NFKC", text).replace("’", "'")
        if self.ignore_case:
            text = text.casefold()
        return text if text.isalnum() else " ".join(_TOKEN.findall(text))

    @cached_property
    def _prefixes(self) -> dict[str, bool]:
        """Each prefix of a phrase that ends at a token boundary, and whether it is a complete phrase."""
        prefixes = dict.fromkeys(map(self._normalize_text, self.phrases), True)
        for prefix in list(prefixes):
            while (prefix := prefix.rpartition(" ")[0]) and prefix not in prefixes:
                prefixes[prefix] = False
        return prefixes

    def find_matches(self, words: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Yield the start and stop in `words` of the leftmost-longest matches, which do not overlap."""
        normalized_words = list(map(self._normalize_text, words))
        prefixes = self._prefixes
        match_stop = 0
        for start, candidate in enumerate(normalized_words):
            if start < match_stop:
                continue
            stop = start + 1
            while candidate in prefixes:
                if prefixes[candidate]:
                    match_stop = stop
                if stop == len(words):
                    break
                candidate = f"{candidate} {normalized_words[stop]}"
                stop += 1
            if match_stop > start:
                yield start, match_stop
