"""Facts and documents as one knowledge base."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Self

import numpy as np

from foreknow.data.documents import Document
from foreknow.data.facts import Facts
from foreknow.graph.adjacency import Adjacency
from foreknow.graph.corpus import Corpus, find_new_names, link_passages
from foreknow.graph.names import NameIndex, normalize_name, split_words


class KnowledgeBase:
    """Facts and passages over one list of entities: those of the facts, followed by `passage_entities`.

    Facts and passages are both evidence items. Fact `i` is item `i`, and passage `j` is item `len(facts) + j`.

    Args:
        facts: The triples.
        passages: The passages of the documents.
        passage_entities: The names of the entities that occur only in passages.
        links: The table `Corpus.links`.
        names: The index of all names, if it has already been built.
    """

    def __init__(
        self,
        facts: Facts,
        passages: Sequence[Document],
        passage_entities: Sequence[str],
        links: np.ndarray,
        names: NameIndex | None = None,
    ) -> None:
        self.facts = facts
        self.entities = [*facts.entities, *passage_entities]
        self.names = names or NameIndex(chain(enumerate(self.entities), facts.aliases))
        self.adjacency = Adjacency(facts.triples, len(self.entities), len(facts.relations))
        self.corpus = Corpus(passages, links, len(self.entities))

    @classmethod
    def from_sources(cls, facts: Facts, passages: Sequence[Document], extra_names: Iterable[str] = ()) -> Self:
        """Find the entities of `passages` and link their mentions.

        Titles, years and runs of capitalized words become entities, as does each of `extra_names` that is mentioned.
        """
        names = NameIndex(chain(enumerate(facts.entities), facts.aliases))
        passage_entities: list[str] = []

        def add_entities(candidates: Iterable[str]) -> None:
            for name in candidates:
                if normalize_name(name) not in names.spellings:
                    names.add_name(len(facts.entities) + len(passage_entities), name)
                    passage_entities.append(name)

        if passages:
            unknown_names = [name for name in extra_names if normalize_name(name) not in names.spellings]
            add_entities(_select_mentioned_names(unknown_names, passages))
        add_entities(passage.title for passage in passages if passage.title)
        add_entities([name for passage in passages for name in find_new_names(passage, names)])
        return cls(facts, passages, passage_entities, link_passages(passages, names), names)

    def resolve_name(self, name: str) -> list[int]:
        """Return the entities that a name or alias may denote."""
        return self.names.get_entities(normalize_name(name), name)

    @cached_property
    def relation_words(self) -> set[str]:
        return {word for relation in self.facts.relations for word in format_relation_name(relation).split()}


def _select_mentioned_names(names: Sequence[str], passages: Sequence[Document]) -> Iterator[str]:
    """Yield each of `names` whenever a passage mentions it."""
    index = NameIndex(enumerate(names))
    for passage in passages if names else ():
        for mention in index.find_mentions(split_words(passage.text)):
            yield index.spellings[mention.key][0][1]


def format_relation_name(relation: str) -> str:
    """Return a relation's name as lower-case words, so that `birthPlace` and `birth_place` give "birth place"."""
    spaced = "".join(
        f" {character}" if previous.islower() and character.isupper() else character
        for previous, character in pairwise(f" {relation}")
    )
    return " ".join(dict.fromkeys(normalize_name(spaced).split()))
