"""Documents: runs of consecutive examples with the same value in the column `document`.

A rule that counts spans applies to an entire document, so under such a rule its sentences are merged into one example.
Rules with `in document`, and the input `list_place`, only need the sentences of a document to be in the same chunk.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, islice, pairwise

from foreknow.data.cells import to_text
from foreknow.data.examples import Example
from foreknow.errors import DataError
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.pairwise import DOCUMENT_INPUT
from foreknow.logic.rules.spans import has_span_count

MAX_DOCUMENT_EXAMPLES = 100_000
"""Inference holds an entire document in memory, so a longer one is refused if rules tie its examples."""
LIST_POSITION_INPUT = "list_place"
_SENTENCES_KEY = "\0sentences"
"""In a merged example, the examples that it consists of. It is not a column."""


def _iterate_runs(examples: Iterable[Example]) -> Iterator[tuple[str, Iterable[Example]]]:
    """Yield each document's name and examples. An example with a blank name is a document by itself."""
    for name, run in groupby(examples, lambda example: to_text(example.values.get(DOCUMENT_INPUT))):
        if name:
            yield name, run
        else:
            yield from (("", [example]) for example in run)


def group_documents(examples: Iterable[Example]) -> list[list[Example]]:
    """Group examples that are already in memory by document, with no limit on a document's length."""
    return [list(run) for _, run in _iterate_runs(examples)]


def iterate_documents(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Yield each document of a stream. Raise `DataError` for one that exceeds `MAX_DOCUMENT_EXAMPLES`."""
    for name, run in _iterate_runs(examples):
        document = list(islice(run, MAX_DOCUMENT_EXAMPLES + 1))
        if len(document) > MAX_DOCUMENT_EXAMPLES:
            raise DataError(
                f"{document[0].source_location}: the document {name!r} has more than {MAX_DOCUMENT_EXAMPLES:,} "
                "examples. Split it with -DOCSTART- lines or with different values in the column 'document'."
            )
        yield document


def has_document_rule(rules: Rules) -> bool:
    """Return whether a rule quantifies over pairs of tokens `in document`."""
    return any(rule.in_document for rule in rules.rules)


def iterate_tied_groups(rules: Rules, examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Yield the groups that inference cannot split: documents if `rules` tie their examples, else single examples."""
    if LIST_POSITION_INPUT in rules.inputs or has_document_rule(rules):
        return iterate_documents(examples)
    return ([example] for example in examples)


def _merge_sentences(sentences: list[Example]) -> Example:
    first = sentences[0]
    if len(sentences) == 1:
        return first
    values = {_SENTENCES_KEY: sentences, **first.values, "text": ""}
    for name in (name for name, cell in first.values.items() if isinstance(cell, list)):
        cells = (sentence.values.get(name) or ["?"] * len(sentence.values["tokens"]) for sentence in sentences)
        values[name] = [item for cell in cells for item in cell]
    return Example(values, first.source_location)


def merge_documents(rules: Rules, examples: Iterable[Example]) -> Iterator[Example]:
    """Yield one example for each document if a rule counts spans, and otherwise the examples unchanged."""
    if any(map(has_span_count, rules.rules)):
        return map(_merge_sentences, iterate_documents(examples))
    return iter(examples)


def split_merged_example(example: Example) -> list[tuple[Example, slice | None]]:
    """Return the sentences of a merged example, each with the slice of its tokens, or else `(example, None)`."""
    if _SENTENCES_KEY not in example.values:
        return [(example, None)]
    sentences = example.values[_SENTENCES_KEY]
    boundaries = accumulate((len(sentence.values["tokens"]) for sentence in sentences), initial=0)
    return [(sentence, slice(start, stop)) for sentence, (start, stop) in zip(sentences, pairwise(boundaries))]
