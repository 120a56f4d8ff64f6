"""Passages whose mentions are linked to entities."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import regex

from foreknow.data.documents import SENTENCE_END, Document
from foreknow.graph.names import NameIndex, normalize_name, select_longest_mentions, split_words
from foreknow.graph.ragged import compute_offsets

if TYPE_CHECKING:
    from bm25s import BM25

_STOP_WORD_TEXT = """
a about after all also an and any are as at be been before being both but by can could did do does during each for
from had has have he her him his how i if in into is it its me my no not of on one or our over please she so some
such than that the their them then there these they this those to under up was we were what when where which while
who whom whose why will with would you your
"""
STOP_WORDS = frozenset(_STOP_WORD_TEXT.split())
_CAPITALIZED_WORD = r"(?:\p{Lu}\.|[JS][rt]\.|\p{Lu}(?:[\p{L}\p{M}]|-(?=\p{L})|['’](?!s\b)(?=\p{L}))*)"
_PARTICLE = r"(?:van|von|der|den|del|de|da|di|du|la|le|bin|al) "
PROPER_NAME = regex.compile(rf"(?<![\w'’-]){_CAPITALIZED_WORD}(?: (?:{_PARTICLE})*{_CAPITALIZED_WORD})*(?!\w)")
"""A run of capitalized words."""
_YEAR = regex.compile(r"(?<![\w.,$])(?:1[5-9]|20)\d\d(?!\w|[.,]\d)")
_BM25_K1 = 1.2

# The columns of `Corpus.links` and the bits of its FLAGS column. Their order is part of the stored format.
_COLUMN_COUNT = 6
PASSAGE, START, END, SENTENCE, ENTITY, FLAGS = range(_COLUMN_COUNT)
FLAG_COUNT = 5
IS_TITLE, IS_EXACT, IS_CAPITALIZED, IS_NESTED, IS_MULTIWORD = (1 << bit for bit in range(FLAG_COUNT))
TITLE_SENTENCE = -1
"""The value in the SENTENCE column of a link from a passage's title."""


def find_new_names(passage: Document, names: NameIndex) -> Iterator[str]:
    """Yield the years in `passage`, and the runs of capitalized words that contain no known multiword name."""
    yield from _YEAR.findall(passage.text)
    for name in PROPER_NAME.findall(passage.text):
        first_word, _, other_words = name.partition(" ")
        if first_word.lower() in STOP_WORDS and normalize_name(name) not in names.spellings:
            name = other_words
        if " " in name and not any(" " in mention.key for mention in names.find_mentions(split_words(name))):
            yield name


def _link_passage(passage_index: int, passage: Document, names: NameIndex) -> Iterator[tuple[int, ...]]:
    title_entities = names.get_entities(normalize_name(passage.title), passage.title) if passage.title else []
    for entity in title_entities:
        yield passage_index, 0, 0, TITLE_SENTENCE, entity, IS_TITLE
    mentions = [mention for mention in names.find_mentions(split_words(passage.text)) if mention.key not in STOP_WORDS]
    longest = select_longest_mentions(mentions)
    # One word of a longer name may be a name too: "Western" in "American Western".
    nested = [mention for mention in mentions if " " not in mention.key and mention not in longest]
    sentence_ends = [match.end() for match in SENTENCE_END.finditer(passage.text)]
    for mention in sorted(longest + nested):
        surface_form = passage.text[mention.start : mention.end]
        sentence = bisect_right(sentence_ends, mention.start)
        flags = 0 if surface_form.islower() else IS_CAPITALIZED
        if mention in nested:
            flags |= IS_NESTED
        if " " in mention.key:
            flags |= IS_MULTIWORD
        exact_entities = {entity for entity, name in names.spellings[mention.key] if name == surface_form}
        for entity in names.get_entities(mention.key):
            if entity not in title_entities:
                entity_flags = flags | IS_EXACT if entity in exact_entities else flags
                yield passage_index, mention.start, mention.end, sentence, entity, entity_flags


def link_passages(passages: Sequence[Document], names: NameIndex) -> np.ndarray:
    """Return the table `Corpus.links`."""
    rows = (row for index, passage in enumerate(passages) for row in _link_passage(index, passage, names))
    return np.fromiter(rows, np.dtype((np.int64, _COLUMN_COUNT))).reshape(-1, _COLUMN_COUNT)


def _extract_terms(text: str) -> list[str]:
    return [term for term in normalize_name(text).split() if term not in STOP_WORDS]


class Corpus:
    """Passages, indexed by the entities that they mention and by BM25.

    Attributes:
        links: `(links, 6)`, a row for each pair of a mention and an entity that it may denote, sorted by passage.
        passage_offsets: `(passages + 1,)`, the range of each passage's rows in `links`.
        links_by_entity: `(links,)`, the row indices sorted by entity, with each entity's most prominent first.
        entity_offsets: `(entities + 1,)`, the range of each entity in `links_by_entity`.
    """

    def __init__(self, passages: Sequence[Document], links: np.ndarray, entity_count: int) -> None:
        self.passages = passages
        self.links = links
        self.passage_offsets = compute_offsets(links[:, PASSAGE], len(passages))
        prominence = links[:, FLAGS] & (IS_TITLE | IS_EXACT)
        self.links_by_entity = np.lexsort((-prominence, links[:, SENTENCE], links[:, ENTITY]))
        self.entity_offsets = compute_offsets(links[:, ENTITY], entity_count)

    @cached_property
    def _bm25_index(self) -> "BM25":
        from bm25s import BM25

        index = BM25(k1=_BM25_K1)
        terms = [_extract_terms(f"{passage.title} {passage.text}") or [""] for passage in self.passages]
        index.index(terms, show_progress=False)
        return index

    def _score_passages(self, question: str) -> np.ndarray:
        terms = _extract_terms(question) if self.passages else []
        return self._bm25_index.get_scores(terms) if terms else np.zeros(len(self.passages), np.float32)

    def search_passages(self, question: str, entities: Sequence[int], max_count: int) -> np.ndarray:
        """Return the indices of the best passages by BM25, best first.

        Passages whose title is one of `entities` rank above all others, followed by those that mention one.
        """
        scores = self._score_passages(question)
        bonus = scores.max(initial=0) + 1
        for entity in entities:
            links = self.links[self.links_by_entity[self.entity_offsets[entity] : self.entity_offsets[entity + 1]]]
            scores[links[:, PASSAGE]] += bonus
            scores[links[links[:, SENTENCE] == TITLE_SENTENCE, PASSAGE]] += bonus
        best = np.flatnonzero(scores)
        if len(best) > max_count:
            best = best[np.argpartition(-scores[best], max_count)[:max_count]]
        return best[np.lexsort((best, -scores[best]))]
