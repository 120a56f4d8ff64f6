"""Entity linking for questions. A topic is a span of a question that names an entity to start the search from."""

import re
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple, Self

from foreknow.graph.corpus import PROPER_NAME, STOP_WORDS
from foreknow.graph.names import Mention, NameIndex, WordSpan, normalize_name, select_longest_mentions, split_words

MAX_TOPIC_COUNT = 5
"""Applies to inexact topics only. Every exact topic is kept."""
_MAX_MISTYPED_WORD_COUNT = 8
_BRACKETS = re.compile(r"\[((?:[^\[\]]|\[[^\[\]]*\])+)\]")


class Topic(NamedTuple):
    """A character range of a question, and the entities that it may denote."""

    start: int
    end: int
    entities: list[int]
    is_exact: bool
    """Whether the text equals the entity's name, including its capitals."""
    has_typo: bool = False


@dataclass
class LinkedQuestion:
    """A question with its topics."""

    text: str
    """The question without its brackets."""
    topics: list[Topic] = field(default_factory=list)
    is_marked: bool = False
    """Whether brackets marked the topics. Otherwise they are candidates, among which a network chooses."""
    unknown_names: list[str] = field(default_factory=list)
    """Spans that are bracketed or capitalized like names, but match no entity."""
    content_phrases: list[str] = field(default_factory=list)
    """Runs of words that are neither stop words nor template words."""
    is_generated: bool = False
    """Whether a template produced it from a relation's name."""
    is_unanswerable: bool = False
    """Whether it was generated as a negative example."""
    use_exhaustive_search: bool = False
    """Whether to search under the larger edge budget, because the default budget truncated its answer."""

    @property
    def seed_entities(self) -> list[int]:
        return sorted({entity for topic in self.topics for entity in topic.entities})

    def select_definite_topics(self) -> Self:
        """Return a copy with only the marked or exact topics, or with the longest topic if there are none."""
        definite = [topic for topic in self.topics if self.is_marked or topic.is_exact]
        return replace(self, topics=definite or sorted(self.topics, key=lambda topic: topic.start - topic.end)[:1])

    def get_template_words(self) -> list[str]:
        """Return the folded words outside the topics. A one-word topic that may be an ordinary word is included."""
        names = [
            topic
            for topic in self.topics
            if self.is_marked
            or topic.is_exact
            or topic.has_typo
            or len(split_words(self.text[topic.start : topic.end])) > 1
        ]
        return [word.folded for word in split_words(self.text) if not _is_covered(word, names)]


def find_bracketed_names(text: str) -> list[str]:
    """Return the names that `text` marks with square brackets."""
    return _BRACKETS.findall(text)


def _is_covered(inner: WordSpan | Topic, spans: Sequence[Mention] | Sequence[Topic]) -> bool:
    return any(span.start <= inner.start and inner.end <= span.end for span in spans)


def _drop_nested_topics(topics: Sequence[Topic]) -> list[Topic]:
    """Drop each topic that lies inside another, unless it is exact and the other is neither exact nor mistyped."""

    def is_superseded(topic: Topic) -> bool:
        others = [
            other for other in topics if other is not topic and (other.is_exact or other.has_typo or not topic.is_exact)
        ]
        return _is_covered(topic, others)

    return [topic for topic in topics if not is_superseded(topic)]


def _limit_topics(text: str, topics: Sequence[Topic]) -> list[Topic]:
    """Return the exact topics and the longest others in text order. A number has no capitals, so it counts as exact."""
    topics = [topic._replace(is_exact=True) if text[topic.start : topic.end].isdecimal() else topic for topic in topics]
    max_count = max(MAX_TOPIC_COUNT, sum(topic.is_exact for topic in topics))
    return sorted(sorted(topics, key=lambda topic: (not topic.is_exact, topic.start - topic.end))[:max_count])


class EntityLinker:
    """Finds the topics of questions.

    Args:
        names: The names of the entities.
        dictionary: Ordinary words, which are not treated as mistyped names unless they are capitalized.
        template_words: Words that questions use outside their topics, which are never reported as unknown names.
    """

    def __init__(self, names: NameIndex, dictionary: Collection[str], template_words: Container[str]) -> None:
        self.names = names
        self.dictionary = dictionary
        self.template_words = template_words

    def link_question(self, text: str) -> LinkedQuestion:
        """Link the bracketed names in `text`, or search all of it if there are no brackets."""
        parts = _BRACKETS.split(text)
        if len(parts) == 1:
            return self.link_unmarked_question(text)
        question = LinkedQuestion("".join(parts), is_marked=True)
        end = 0
        for prefix, name in zip(parts[::2], parts[1::2]):
            start = end + len(prefix)
            end = start + len(name)
            key = normalize_name(name)
            if known_key := key if key in self.names.spellings else self.names.correct_typo(key):
                question.topics.append(self._build_topic(question.text, Mention(start, end, known_key)))
            else:
                question.unknown_names.append(name)
        return question

    def link_unmarked_question(self, text: str) -> LinkedQuestion:
        """Find candidate topics anywhere in `text`, allowing for typos."""
        words = split_words(text)
        mentions = [
            mention
            for mention in self.names.find_mentions(words)
            if mention.key not in STOP_WORDS or (mention.start and text[mention.start].isupper())
        ]
        multiword_mentions = [mention for mention in mentions if " " in mention.key]
        # A capital suggests a name only if some word starts in lower case, and never in the first word.
        has_lower_case = any(text[word.start].islower() for word in words)
        capitalized_words = {word for word in words[1:] if has_lower_case and text[word.start].isupper()}

        def is_possible_typo(word: WordSpan) -> bool:
            if self._is_common_word(word):
                return False
            if word in capitalized_words:
                return not _is_covered(word, multiword_mentions)
            return not _is_covered(word, mentions) and word.folded not in self.dictionary

        topics = [self._build_topic(text, mention) for mention in mentions]
        corrections = select_longest_mentions(self._find_mistyped_mentions(words, list(map(is_possible_typo, words))))
        corrected_topics = [self._build_topic(text, mention) for mention in corrections]
        topics = _drop_nested_topics(topics + [topic for topic in corrected_topics if not _is_covered(topic, topics)])
        unknown_words = [
            word for word in capitalized_words if not self._is_common_word(word) and not _is_covered(word, topics)
        ]
        unknown_names = [
            text[max(match.start(), words[1].start) : match.end()]
            for match in PROPER_NAME.finditer(text)
            if any(match.start() <= word.start < match.end() for word in unknown_words)
        ]
        if any(topic.is_exact for topic in topics):  # Next to a known name, "TV" or "French" is an ordinary word.
            unknown_names = [name for name in unknown_names if normalize_name(name) not in self.dictionary]
        content_runs = [list(run) for is_common, run in groupby(words, self._is_common_word) if not is_common]
        return LinkedQuestion(
            text,
            _limit_topics(text, topics),
            unknown_names=unknown_names,
            content_phrases=[text[run[0].start : run[-1].end] for run in content_runs],
        )

    def _is_common_word(self, word: WordSpan) -> bool:
        return word.folded in self.template_words or word.folded in STOP_WORDS

    def _build_topic(self, text: str, mention: Mention) -> Topic:
        surface_form = text[mention.start : mention.end]
        has_capitals = surface_form != surface_form.lower()  # Users type names in lower case, so that is no evidence.
        entities = self.names.get_entities(mention.key, surface_form if has_capitals else None)
        is_exact = has_capitals and any(
            surface_form in (name, name.strip("!?.'\"()")) for _, name in self.names.spellings[mention.key]
        )
        return Topic(mention.start, mention.end, entities, is_exact, normalize_name(surface_form) != mention.key)

    def _find_mistyped_mentions(self, words: Sequence[WordSpan], is_possible_typo: Sequence[bool]) -> Iterator[Mention]:
        for start in range(len(words)):
            for stop in range(start + 1, min(start + _MAX_MISTYPED_WORD_COUNT, len(words)) + 1):
                if not any(is_possible_typo[start:stop]):
                    continue
                key = " ".join(word.folded for word in words[start:stop])
                corrected_key = self.names.correct_typo(key)
                # Dropping a short first or last word is not a correction.
                if corrected_key and corrected_key not in (key.partition(" ")[2], key.rpartition(" ")[0]):
                    yield Mention(words[start].start, words[stop - 1].end, corrected_key)
