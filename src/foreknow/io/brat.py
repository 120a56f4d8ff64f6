"""brat standoff files: the text-bound annotations of `NAME.ann`, on the text of `NAME.txt`."""

import re
from pathlib import Path
from typing import NamedTuple

from foreknow.data.sources import PathLike
from foreknow.errors import DataError, RowError
from foreknow.io.annotations import AnnotatedCorpus, AnnotatedText, Span
from foreknow.io.text import read_lines, read_text

_TEXT_BOUND = re.compile(r"T\S*\s+(\S+) (\d{1,18} \d{1,18}(?:;\d{1,18} \d{1,18})*)\s(.*)", re.DOTALL)
_OTHER_ANNOTATION = re.compile(r"[REAMN#*]\S*\s")


class _Entity(NamedTuple):
    label: str
    fragments: list[tuple[int, int]]
    quote: str
    line_number: int

    def is_found_in(self, text: str) -> bool:
        words = [word for start, end in self.fragments for word in text[start:end].split()]
        return words == self.quote.split() and all(start < end <= len(text) for start, end in self.fragments)

    def to_spans(self, text: str) -> list[Span]:
        """Fragments with only whitespace between them form one span. BIO tags cannot join others: they are unknown."""
        start = min(self.fragments)[0]
        end = max(self.fragments)[1]
        if text[start:end].split() == self.quote.split():
            return [Span(start, end, self.label)]
        return [Span(*fragment, None) for fragment in self.fragments]


def _read_entities(path: Path) -> list[_Entity]:
    entities = []
    for line_number, line in enumerate(read_lines(path), 1):
        if match := _TEXT_BOUND.fullmatch(line):
            offsets = list(map(int, re.split("[ ;]", match[2])))
            entities.append(_Entity(match[1], list(zip(offsets[::2], offsets[1::2])), match[3], line_number))
        elif line.strip() and not _OTHER_ANNOTATION.match(line):
            raise RowError(
                f"{path}, line {line_number}: expected a brat annotation such as 'T1<tab>CITY 3 7<tab>Oslo', "
                f"got {line.strip()!r:.60}."
            )
    return entities


def _read_document(path: Path) -> AnnotatedText:
    text_path = path.with_suffix(".txt")
    if not text_path.is_file():
        raise DataError(f"{path} holds brat annotations, but their text file {text_path} does not exist.")
    entities = _read_entities(path)
    text = read_text(text_path)
    # Offsets count the carriage returns and the byte order mark that reading removes.
    variants = [mark + text.replace("\n", newline) for mark in ("", "\ufeff") for newline in ("\n", "\r\n")]
    text = max(variants, key=lambda variant: sum(entity.is_found_in(variant) for entity in entities))
    for entity in entities:
        if not entity.is_found_in(text):
            raise RowError(
                f"{path}, line {entity.line_number}: the span {entity.quote.strip()!r:.60} is not at "
                f"{entity.fragments[0][0]} to {entity.fragments[-1][1]} of {text_path}."
            )
    spans = [span for entity in entities for span in entity.to_spans(text)]
    return AnnotatedText(text.replace("\ufeff", " "), spans, True, {"id": path.stem}, str(path))


def read_brat(path: PathLike) -> AnnotatedCorpus:
    """Return one example for an `.ann` file, or one for each `.ann` file below a directory."""
    paths = sorted(Path(path).rglob("[!.]*.ann")) if Path(path).is_dir() else [Path(path)]
    if not paths:
        raise DataError(f"{path} is a directory without brat .ann files. Give a file of examples instead.")
    return AnnotatedCorpus(str(path), ["id"], "text", lambda: map(_read_document, paths))
