"""Reads sentences and templates, and splits the sentences for validation."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap

from foreknow.data.cells import to_text
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option
from foreknow.evaluation.splits import split_examples
from foreknow.io.examples import TABLE_SUFFIXES, is_path, read_examples, read_sentences
from foreknow.io.text import get_suffix
from foreknow.tasks.infilling.config import InfillingConfig
from foreknow.tasks.infilling.templates import BLANK_PATTERN, Template, split_segments

MAX_SCORED_COUNT = 2000
"""Bounds the sentences of `dev` that early stopping scores, and the test split of `compare`."""
_MAX_HOLDOUT_COUNT = 250
_TEXT_COLUMNS = ("text", "sentence")
logger = logging.getLogger("foreknow.training")


def _read_texts(data: Data, columns: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield `(text, source_location)` from a file of lines, a table's only column, or its first of `columns`."""
    is_text_file = is_path(data) and get_suffix(data) not in TABLE_SUFFIXES
    examples = read_sentences(data) if is_text_file else read_examples(data, columns, columns)
    candidates = [name for name in columns if name in examples.columns] or examples.columns
    if len(candidates) > 1 and candidates[0] not in columns:
        examples.require_columns(columns[:1], "infill", f" In training, {format_option('text')} names another.")
    return ((to_text(values[candidates[0]]).strip(), location) for values, location in examples)


def read_templates(data: Data, column: str | None) -> Iterator[Template]:
    """Yield the template in each row of `data`."""
    return starmap(Template.parse, _read_texts(data, ["template", *([column] if column else _TEXT_COLUMNS)]))


def read_segments(
    data: Data, column: str | None, skipped_locations: list[str] | None = None
) -> Iterator[tuple[str, str]]:
    """Yield the segments of each row with its location. Rows that have none are added to `skipped_locations`."""
    template_location = None
    has_sentence = False
    for text, location in _read_texts(data, [column] if column else _TEXT_COLUMNS):
        segments = list(split_segments(text))
        if BLANK_PATTERN.search(text):
            template_location = template_location or location
        elif segments:
            has_sentence = True
        if not segments and skipped_locations is not None:
            skipped_locations.append(location)
        yield from ((segment, location) for segment in segments)
    if template_location and not has_sentence:
        raise DataError(
            f"{template_location}: this is a template. Give whole sentences, from which foreknow makes its own."
        )
    if not has_sentence:
        raise DataError("There is no sentence of two words or more.")


def read_distinct_sentences(data: Data, column: str | None) -> dict[str, str]:
    """Return the source location of the first occurrence of each sentence."""
    if data is None:
        raise DataError("infill needs a file with one sentence on each line, or a table of sentences.")
    locations: dict[str, str] = {}
    for sentence, location in read_segments(data, column):
        locations.setdefault(sentence, location)
    return locations


def exclude_sentences(sentences: Collection[str], scored_sentences: Collection[str], option: str) -> list[str]:
    """Return the training `sentences` that are not among `scored_sentences`, which the option `option` gave."""
    excluded = set(scored_sentences)
    remaining = [sentence for sentence in sentences if sentence not in excluded]
    if not remaining:
        raise DataError(f"Every training sentence is also in {format_option(option)}. Give other sentences there.")
    if len(remaining) < len(sentences):
        logger.info("Training without the %d sentences that are scored.", len(sentences) - len(remaining))
    return remaining


@dataclass(frozen=True)
class InfillingDataset:
    """Distinct sentences. No sentence is in both lists."""

    sentences: Sequence[str]
    dev_sentences: Sequence[str] = ()

    @classmethod
    def from_sentences(cls, sentences: Collection[str], config: InfillingConfig) -> "InfillingDataset":
        """Add the sentences of `config.dev`, thinned evenly to at most `MAX_SCORED_COUNT`."""
        if config.dev is None:
            return cls(list(sentences))
        dev_sentences = list(read_distinct_sentences(config.dev, config.text_column))
        stride = math.ceil(len(dev_sentences) / MAX_SCORED_COUNT)
        return cls(exclude_sentences(sentences, dev_sentences, "dev"), dev_sentences[::stride])

    def split_validation(self, holdout: float, seed: int) -> tuple[Sequence[str], Sequence[str]]:
        """Return the training sentences and the validation sentences."""
        if self.dev_sentences:
            return self.sentences, self.dev_sentences
        return split_examples(self.sentences, holdout, seed, max_count=_MAX_HOLDOUT_COUNT)
