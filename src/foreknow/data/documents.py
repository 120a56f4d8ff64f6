"""Documents, and their division into passages."""

from collections.abc import Iterator
from typing import NamedTuple

import regex

PASSAGE_WORDS = 150
PASSAGE_CHARACTERS = 2000
"""Bounds a passage in scripts that have no spaces."""
SENTENCE_END = regex.compile(
    r"(?<=(?:[\p{Ll}\d]{2}|[)\"”’])[.!?])(?<!\b(?:Mrs|Prof|Inc|vs)\.)\s+(?=\P{Ll})|(?<=[。！？])"
)
_BLOCK_BOUNDARY = regex.compile(r"\n\s*\n|^(#{1,6}[ \t].*)$", regex.MULTILINE)
_HEADING = regex.compile(r"(#{1,6})[ \t]+(\S.{0,199})")
_WORD = regex.compile(rf"\S{{1,{PASSAGE_CHARACTERS}}}")


class Document(NamedTuple):
    """A text, or one passage of it."""

    name: str
    """The key by which updates replace or remove it. Several rows of a table may share one."""
    title: str
    """Its title, or an empty string."""
    text: str
    """Paragraphs separated by blank lines. A line that starts with one to six `#` and a space is a heading."""

    def split_passages(self) -> Iterator["Document"]:
        """Yield the paragraphs, with long ones cut between sentences.

        A level 1 heading is the title of the passages below it. Lower headings start the text of each of their
        passages, as in "Ann Lee: Career: She joined Acme." A heading with no text below it is a passage itself.
        """
        title = self.title
        subheadings: dict[int, str] = {}
        empty_section_level = 0
        blocks = [block for block in _BLOCK_BOUNDARY.split(self.text) if block and not block.isspace()]
        for block in [*blocks, "# end"]:
            if not (heading := _HEADING.fullmatch(block.rstrip())):
                prefix = "".join(f"{text.removesuffix(':')}: " for text in subheadings.values())
                yield from (Document(self.name, title, prefix + text) for text in _split_paragraph(block))
                empty_section_level = 0
                continue
            level = len(heading[1])
            if level <= empty_section_level:
                yield Document(self.name, title, ": ".join(subheadings.values()) or title)
            subheadings = {outer: text for outer, text in subheadings.items() if outer < level}
            if level == 1:
                title = heading[2]
            else:
                subheadings[level] = heading[2]
            empty_section_level = level


def _split_paragraph(paragraph: str) -> Iterator[str]:
    sentences = (
        " ".join(words) for text in SENTENCE_END.split(paragraph) for words in _pack_texts(_WORD.findall(text))
    )
    return map(" ".join, _pack_texts(list(sentences)))


def _pack_texts(texts: list[str]) -> Iterator[list[str]]:
    """Group consecutive texts into runs of at most `PASSAGE_WORDS` words and `PASSAGE_CHARACTERS` characters."""
    start = word_count = character_count = 0
    for index, text in enumerate(texts):
        text_words = text.count(" ") + 1
        if word_count + text_words > PASSAGE_WORDS or character_count + len(text) > PASSAGE_CHARACTERS:
            yield texts[start:index]
            start = index
            word_count = character_count = 0
        word_count += text_words
        character_count += len(text) + 1
    if texts:
        yield texts[start:]
