"""Finds entity names in text, ignoring letter case, accents and punctuation."""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import NamedTuple

import regex
from rapidfuzz import fuzz, process
from rapidfuzz.distance import OSA

_IDEOGRAPH = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = regex.compile(rf"[{_IDEOGRAPH}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{_IDEOGRAPH}]]+[+#]*", regex.VERSION1)
_NUMERAL_OR_INITIAL = regex.compile(r"\d+|\b(?:[ivx]{1,4}|\w)\b")
_LAST_CHARACTER = "\U0010ffff"
_MIN_LENGTH_FOR_ONE_EDIT = 5
_MIN_LENGTH_FOR_TWO_EDITS = 12
_MIN_SUGGESTION_SCORE = 50


class WordSpan(NamedTuple):
    """A word's character range, and its text in lower case without accents."""

    start: int
    end: int
    folded: str


class Mention(NamedTuple):
    """The character range of a name in a text, and the name's key in `NameIndex.spellings`."""

    start: int
    end: int
    key: str


@lru_cache(1 << 16)
def _fold_word(word: str) -> str:
    if word.isascii():
        return word.lower()
    return regex.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", word).casefold())


def split_words(text: str) -> list[WordSpan]:
    return [WordSpan(match.start(), match.end(), _fold_word(match[0])) for match in _WORD.finditer(text)]


def normalize_name(name: str) -> str:
    """Return the key that all spellings of a name share.

    Example:
        >>> normalize_name("Jean-Pierre JEUNET")
        'jean pierre jeunet'
    """
    return " ".join(map(_fold_word, _WORD.findall(name))) or name.strip()


def select_longest_mentions(mentions: Iterable[Mention]) -> list[Mention]:
    """Return non-overlapping mentions in text order, preferring the longer of two that overlap."""
    selected = []
    covered_positions: set[int] = set()
    for mention in sorted(mentions, key=lambda mention: mention.start - mention.end):
        if covered_positions.isdisjoint(span := range(mention.start, mention.end)):
            selected.append(mention)
            covered_positions.update(span)
    return sorted(selected)


def _has_one_edit_per_word(key: str, other_key: str) -> bool:
    """Two edits in one word are not a typo, since they usually give another name, as in Rupert and Robert."""
    return all(OSA.distance(*pair) <= 1 for pair in zip_longest(key.split(), other_key.split(), fillvalue=""))


class NameIndex:
    """Entities by the `normalize_name` key of their names and aliases.

    Args:
        names: Pairs of an entity's index and a name or alias.

    Attributes:
        spellings: The pairs of `names` by key.
    """

    def __init__(self, names: Iterable[tuple[int, str]]) -> None:
        self.spellings: dict[str, list[tuple[int, str]]] = {}
        self._max_word_counts: dict[str, int] = {}
        """For a prefix of two words, the word count of the longest key that starts with it."""
        for entity, name in names:
            self.add_name(entity, name)

    def add_name(self, entity: int, name: str) -> None:
        key = normalize_name(name)
        self.spellings.setdefault(key, []).append((entity, name))
        if len(words := key.split(" ")) > 1:
            prefix = f"{words[0]} {words[1]}"
            self._max_word_counts[prefix] = max(len(words), self._max_word_counts.get(prefix, 0))

    def get_entities(self, key: str, surface_form: str | None = None) -> list[int]:
        """Return the entities with this key, or only those whose name equals `surface_form` if there are any."""
        spellings = self.spellings.get(key, [])
        exact_matches = [entity for entity, name in spellings if name == surface_form]
        return list(dict.fromkeys(exact_matches or [entity for entity, _ in spellings]))

    def find_mentions(self, words: Sequence[WordSpan]) -> Iterator[Mention]:
        """Yield every run of words that is a name, including overlapping runs."""
        folded = [word.folded for word in words]
        for first, (start, end, key) in enumerate(words):
            if key in self.spellings:
                yield Mention(start, end, key)
            max_word_count = self._max_word_counts.get(" ".join(folded[first : first + 2]), 0)
            for last in range(first + 1, min(first + max_word_count, len(words))):
                if (key := f"{key} {folded[last]}") in self.spellings:
                    yield Mention(start, words[last].end, key)

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self.spellings)

    @cached_property
    def _sorted_reversed_keys(self) -> list[str]:
        return sorted(key[::-1] for key in self.spellings)

    def correct_typo(self, key: str) -> str | None:
        """Return the unique known key within one edit of `key`, or two if it is long. Numbers and initials must match.

        One edit leaves half of a key unchanged, so only keys with the same first or second half are compared.
        """
        if len(key) < _MIN_LENGTH_FOR_ONE_EDIT:
            return None
        max_edit_distance = 2 if len(key) >= _MIN_LENGTH_FOR_TWO_EDITS else 1
        distances: dict[str, float] = {}
        for sorted_keys, direction in ((self._sorted_keys, 1), (self._sorted_reversed_keys, -1)):
            query = key[::direction]
            prefix = query[: (len(key) - 1) // 2]
            start = bisect_left(sorted_keys, prefix)
            candidates = sorted_keys[start : bisect_left(sorted_keys, prefix + _LAST_CHARACTER)]
            matches = process.extract(
                query, candidates, scorer=OSA.distance, score_cutoff=max_edit_distance, limit=None
            )
            for candidate, distance, _ in matches:
                if distance <= 1 or _has_one_edit_per_word(key, candidate[::direction]):
                    distances[candidate[::direction]] = distance
        nearest = [candidate for candidate, distance in distances.items() if distance == min(distances.values())]
        if len(nearest) == 1 and _NUMERAL_OR_INITIAL.findall(nearest[0]) == _NUMERAL_OR_INITIAL.findall(key):
            return nearest[0]
        return None

    def suggest_names(self, name: str, max_count: int = 3) -> list[str]:
        """Return known names for an unknown one: first those that extend it by more words, then similar ones."""
        key = normalize_name(name)
        keys = self._sorted_keys
        extensions = keys[bisect_left(keys, f"{key} ") : bisect_left(keys, f"{key}!")][:max_count]
        matches = process.extract(key, keys, scorer=fuzz.ratio, limit=max_count, score_cutoff=_MIN_SUGGESTION_SCORE)
        suggested_keys = dict.fromkeys(extensions + [match for match, _, _ in matches])
        return [self.spellings[suggested_key][0][1] for suggested_key in suggested_keys][:max_count]
