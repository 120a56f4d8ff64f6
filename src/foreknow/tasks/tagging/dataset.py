"""Reads any supported format of tagged or plain text as examples with the columns `tokens` and `tags`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from foreknow.data import schemes
from foreknow.data.examples import Example, Examples
from foreknow.data.sources import Data
from foreknow.errors import RowError, format_count
from foreknow.io.annotations import read_annotations
from foreknow.io.brat import read_brat
from foreknow.io.class_label_names import read_declared_names
from foreknow.io.conll import CONLLU_SUFFIXES, is_tagged_file, is_tokenized_file, read_conll
from foreknow.io.examples import TABLE_SUFFIXES, is_path, read_examples, read_sentences
from foreknow.io.list_cells import parse_structured_cell, split_token_cell
from foreknow.io.text import get_suffix
from foreknow.tasks.supervised.words import split_words
from foreknow.tasks.tagging.span_tags import TEXT_COLUMN_KEY, build_token_values, convert_corpus
from foreknow.tasks.tagging.tokenization import find_token_offsets, split_fine_tokens

TOKEN_COLUMNS = ("tokens", "words", "text")
TAG_COLUMNS = ("tags", "ner_tags", "labels", "label", "tag")
TAG_ID_NAMES_KEY = "\0tag id names"
"""In `Examples.declared_values`: the tags may be integer ids. The value lists their names, if the file has them."""


@dataclass(frozen=True)
class TextConventions:
    """How a trained model read its training data."""

    tags: Collection[str]
    use_fine_tokens: bool
    text_column: str


def decode_tag_ids(tags: list[str], names: Sequence[str], source_location: str) -> list[str]:
    """If `tags` are integer ids and `names` is not empty, return their names. A negative id is an unknown tag."""
    if not (names and all(tag.removeprefix("-").isdecimal() for tag in tags)):
        return tags
    if invalid_ids := [tag for tag in tags if int(tag) >= len(names)]:
        raise RowError(
            f"{source_location}: there is no tag number {invalid_ids[0]}. The last is {len(names) - 1}, {names[-1]!r}."
        )
    return [names[int(tag)] if int(tag) >= 0 else "?" for tag in tags]


@dataclass(frozen=True)
class _RowConverter:
    """Converts a row of a table or a CoNLL sentence to an example with `tokens` and `tags`."""

    token_column: str
    tag_column: str
    may_be_raw_text: bool
    use_fine_tokens: bool
    tag_id_names: Sequence[str]
    feature_columns: Sequence[str]
    """The columns that rules read, each of which may hold a value for each token."""

    def _parse_tags(self, row: Example) -> list[str]:
        tags = split_token_cell(row.values.get(self.tag_column), row.source_location)
        if tags and tags[0].startswith("[") and not tags[0].endswith("]") and tags[-1].endswith("]"):
            raise RowError(
                f"{row.source_location}: {self.tag_column!r} is {row.values[self.tag_column]!r:.60}, which is not a "
                "valid list. Quote each item, or separate the items by spaces without brackets."
            )
        return tags

    def _parse_tokens(self, row: Example, has_tags: bool) -> dict[str, object]:
        cell = row.values[self.token_column]
        if self.may_be_raw_text and isinstance(cell, str):
            is_list = cell.startswith(("['", '["')) and parse_structured_cell(cell, row.source_location) is not cell
            if not is_list:
                tokenize = split_fine_tokens if self.use_fine_tokens else split_words
                tokens = cell.split() if has_tags else tokenize(cell)
                return build_token_values(cell, find_token_offsets(tokens, cell))
        return {"tokens": split_token_cell(cell, row.source_location)}

    def convert_row(self, row: Example) -> Example:
        tags = self._parse_tags(row)
        values = {name: cell for name, cell in row.values.items() if name != self.tag_column}
        values |= self._parse_tokens(row, bool(tags))
        token_count = len(values["tokens"])
        if tags and len(tags) != token_count:
            raise RowError(
                f"{row.source_location}: there are {token_count} tokens, but {format_count(len(tags), 'tag')}."
            )
        for name in self.feature_columns:
            items = parse_structured_cell(values.get(name), row.source_location)
            if isinstance(items, list) and len(items) == token_count:
                values[name] = items
        values["tags"] = decode_tag_ids(tags, self.tag_id_names, row.source_location)
        return Example(values, row.source_location)


def read_tagged_examples(
    data: Data,
    input_names: Collection[str] = (),
    label_columns: Collection[str] = (),
    is_labelled: bool = True,
    conventions: TextConventions | None = None,
) -> Examples:
    """Open CoNLL, CoNLL-U, brat, an annotation tool's export, a table or plain sentences.

    Args:
        data: A path, a DataFrame or a list.
        input_names: The columns that rules or options name.
        label_columns: The column of tags, if it has none of the usual names.
        is_labelled: Whether the data must have tags.
        conventions: Those of a trained model. Without them, as in training, the data determines them.
    """
    if isinstance(data, Examples) and TEXT_COLUMN_KEY in data.declared_values:
        return data
    suffix = get_suffix(data) if is_path(data) else ".json"
    known_tags = conventions.tags if conventions else ()
    use_fine_tokens = conventions.use_fine_tokens if conventions else None
    split_at_spans = is_labelled or conventions is None

    def is_tag(tag: str) -> bool:
        return tag in known_tags or (tag not in schemes.UNKNOWN_TAGS and schemes.is_span_tag(tag))

    if suffix == ".txt" and is_labelled and Path(data).with_suffix(".ann").is_file():
        return convert_corpus(read_brat(Path(data).with_suffix(".ann")), known_tags, use_fine_tokens, split_at_spans)
    if suffix == ".ann" or (is_path(data) and Path(data).is_dir()):
        return convert_corpus(read_brat(data), known_tags, use_fine_tokens, split_at_spans)
    if suffix in TABLE_SUFFIXES and not (suffix == ".tsv" and is_tagged_file(data, is_tag)):
        key_columns = [*label_columns, *TOKEN_COLUMNS, *TAG_COLUMNS]
        rows = read_examples(data, [*input_names, *key_columns], key_columns)
        text_columns = [conventions.text_column] if conventions else input_names
        if corpus := read_annotations(rows, label_columns if split_at_spans else (), text_columns):
            return convert_corpus(corpus, known_tags, use_fine_tokens, split_at_spans)
    elif suffix in (".tsv", *CONLLU_SUFFIXES) or is_labelled or is_tagged_file(data, is_tag):
        rows = read_conll(data, label_columns)
    else:
        rows = read_conll(data) if suffix != ".txt" and is_tokenized_file(data) else read_sentences(data)

    text_column = conventions.text_column if conventions else "text"
    token_column = next((name for name in (*TOKEN_COLUMNS, text_column) if name in rows.columns), "tokens")
    tag_column = next((name for name in (*label_columns, *TAG_COLUMNS) if name in rows.columns), "tags")
    if rows.columns:
        rows.require_columns([token_column, tag_column] if is_labelled else [token_column], "tagging")
    tag_id_names = read_declared_names(data, tag_column) if is_path(data) and suffix in TABLE_SUFFIXES else []
    other_columns = [name for name in rows.columns if name != tag_column]
    converter = _RowConverter(
        token_column,
        tag_column,
        may_be_raw_text=token_column in ("text", text_column),
        use_fine_tokens=bool(use_fine_tokens),
        tag_id_names=tag_id_names,
        feature_columns=[name for name in other_columns if name in input_names and name not in TOKEN_COLUMNS],
    )
    columns = list(dict.fromkeys([*other_columns, "tokens", "tags"]))
    declared_values = {TAG_ID_NAMES_KEY: tag_id_names} if tag_id_names or tag_column == "ner_tags" else {}
    return Examples(rows.name, columns, lambda: map(converter.convert_row, rows), declared_values)
