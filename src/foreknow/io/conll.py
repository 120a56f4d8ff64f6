"""CoNLL and CoNLL-U: a token on each line, and an empty line after each sentence.

The first `_DETECTION_LINES` lines select the layout, and every later line is validated against it.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import chain, groupby, islice
from typing import NamedTuple

import conllu
from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELDS, parse_dict_value

from foreknow.data import schemes
from foreknow.data.examples import Example, Examples
from foreknow.data.sources import PathLike
from foreknow.errors import DataError, format_count, format_option
from foreknow.io.text import get_suffix, read_lines

CONLLU_SUFFIXES = (".conllu", ".conllup")
_NEW_DOCUMENT = ("-DOCSTART-", "# newdoc")
_COMMENT = re.compile(r"#\s*[\w.]+ = |# newdoc|# newpar")
_RANGE_OR_EMPTY_NODE = re.compile(r"\d+[-.]\d+")
_DETECTION_LINES = 2000
_MIN_TAGGED_FRACTION = 0.8


class _Sentence(NamedTuple):
    lines: list[tuple[int, str]]
    """The number and text of each token line."""
    document: str | None


def _split_fields(line: str) -> list[str]:
    line = line.strip(" \t\n")
    return [field.strip(" ") for field in re.split("\t+" if "\t" in line else " +", line)] if line.strip() else []


def _read_head(path: PathLike) -> list[list[str]]:
    lines = islice(read_lines(path), _DETECTION_LINES)
    return [_split_fields(line) for line in lines if not line.startswith(_NEW_DOCUMENT) and not _COMMENT.match(line)]


def _get_numbered_rows(head: list[list[str]]) -> list[list[str]]:
    """Return the word lines if the first field counts the words of each sentence, and otherwise an empty list."""
    rows = [row for row in head if not (row and (row[0][:1] == "#" or _RANGE_OR_EMPTY_NODE.fullmatch(row[0])))]
    sentences = [list(group) for is_sentence, group in groupby(rows, bool) if is_sentence]
    numbered_count = 0
    for sentence in sentences:
        first_id = int(sentence[0][0] != "0")
        if all(len(row) > 2 and row[0] == str(word_id) for word_id, row in enumerate(sentence, first_id)):
            numbered_count += 1
    return [row for row in rows if row] if 2 * numbered_count > len(sentences) else []


def is_tagged_file(path: PathLike, is_tag: Callable[[str], bool]) -> bool:
    """Return whether nearly every line has a tag where CoNLL has one, as no file of sentences does."""
    head = _read_head(path)
    if numbered := _get_numbered_rows(head):
        if all(len(row) == len(DEFAULT_FIELDS) and re.fullmatch(r"\d+|_", row[6]) for row in numbered):
            return True
        return sum(any(map(is_tag, row[2:])) for row in numbered) > _MIN_TAGGED_FRACTION * len(numbered)
    rows = [row for row in head if row]
    return sum(len(row) > 1 and is_tag(row[-1]) for row in rows) > _MIN_TAGGED_FRACTION * len(rows)


def is_tokenized_file(path: PathLike) -> bool:
    """Return whether each line holds one token, with empty lines between sentences."""
    return set(map(len, _read_head(path))) == {0, 1}


def _iterate_sentences(path: PathLike, is_numbered: bool) -> Iterator[_Sentence]:
    lines: list[tuple[int, str]] = []
    document = None
    for line_number, line in enumerate(chain(read_lines(path), [""]), 1):
        opens_document = line.startswith(_NEW_DOCUMENT)
        if lines and (opens_document or not line.strip()):
            yield _Sentence(lines, document)
            lines = []
        if opens_document:
            document = f"{path}:{line_number}"
        elif line.strip() and not (line[0] == "#" if is_numbered else not lines and _COMMENT.match(line)):
            lines.append((line_number, line))


def _check_width(path: PathLike, line_number: int, field_count: int, width: int) -> None:
    if field_count != width:
        raise DataError(
            f"{path}, line {line_number}: {format_count(field_count, 'field')} where most lines have {width}. "
            "CoNLL has a token and its tag on each line, and an empty line after each sentence."
        )


def _find_tag_index(rows: list[list[str]]) -> int | None:
    """Return the index of the first field after the word that holds span tags, preferring one with a span."""
    columns = {index: set(values) - set(schemes.UNKNOWN_TAGS) for index, values in enumerate(zip(*rows)) if index > 1}
    indices = [index for index, values in columns.items() if values and all(map(schemes.is_span_tag, values))]
    return min(indices, key=lambda index: columns[index] == {"O"}, default=None)


def _read_conllu(path: PathLike, fields: list[str], label_columns: Collection[str]) -> Examples:
    """Read syntactic words, without multiword ranges and empty nodes. A label column may be a key of MISC or FEATS."""
    if "form" not in fields:
        raise DataError(f"{path}: global.columns must include FORM, got {' '.join(fields).upper()}.")
    keys = [name for name in label_columns if name.lower() not in fields]
    tag_field = next((name.lower() for name in label_columns if name.lower() in fields), "upos")
    verbatim = {name: lambda line, index: line[index] for name in fields if name != "id"}
    columns = [name for name in fields if name not in ("id", "form", tag_field)]

    def parse_word(line_number: int, line: str) -> conllu.Token:
        line = line if "\t" in line else "\t".join(line.split())
        _check_width(path, line_number, line.strip().count("\t") + 1, len(fields))
        try:
            return conllu.parse_token_and_metadata(line, fields, verbatim)[0]
        except (ParseException, ValueError, IndexError) as error:
            raise DataError(f"{path}, line {line_number}: this is not a CoNLL-U word line ({error}).") from None

    def get_tag(word: conllu.Token) -> str:
        if not keys:
            return str(word.get(tag_field, "_"))
        attributes = {
            k: v for name in ("feats", "misc") for k, v in (parse_dict_value(word.get(name, "_")) or {}).items()
        }
        return attributes.get(keys[0]) or "O"

    def iterate_rows() -> Iterator[Example]:
        for lines, document in _iterate_sentences(path, True):
            words = [word for line in lines if not isinstance((word := parse_word(*line)).get("id"), tuple)]
            values = {name: [word[name] for word in words] for name in columns}
            values |= {"tokens": [word["form"] for word in words], "tags": list(map(get_tag, words))}
            yield Example({**values, "document": document}, f"{path}, line {lines[0][0]}")

    if keys and not any(f"{keys[0]}=" in line for line in read_lines(path)):
        raise DataError(
            f"{path} has no field or attribute {keys[0]!r} for {format_option('label')}. "
            f"Its fields: {', '.join(fields)}."
        )
    return Examples(str(path), ["tokens", *columns, "tags", "document"], iterate_rows)


def read_conll(path: PathLike, label_columns: Collection[str] = ()) -> Examples:
    """Read the columns `tokens`, `tags` and `document`, and the other fields as `field2`, `field3`, ...

    The first field is the token and the last its tag. If the first field numbers the tokens, the second is the token
    and the first field of span tags is the tag. In CoNLL-U, fields have their own names and the tag is UPOS.
    `label_columns` may name another field as the tag.
    """
    head = _read_head(path)
    numbered = _get_numbered_rows(head)
    widths = Counter(len(row) for row in numbered or head if row)
    width = widths.most_common(1)[0][0] if widths else 2
    tag_index = _find_tag_index([row for row in numbered if len(row) == width]) if numbered else width - 1
    first_line = next(iter(read_lines(path)), "")
    if first_line.startswith("# global.columns"):
        return _read_conllu(path, first_line.partition("=")[2].lower().split(), label_columns)
    if width == len(DEFAULT_FIELDS) and (get_suffix(path) in CONLLU_SUFFIXES or tag_index is None):
        return _read_conllu(path, list(DEFAULT_FIELDS), label_columns)
    token_index = int(bool(numbered))
    names = {index: f"field{index + 1}" for index in range(token_index + 1, width)}
    tag_index = next((index for index, name in names.items() if name in label_columns), tag_index)
    if tag_index is None and len(names) > 1:
        raise DataError(
            f"{path} numbers its tokens, and none of its fields holds BIO tags. "
            f"Name the field of tags with {format_option('label')}: {', '.join(names.values())}."
        )
    names = {token_index: "tokens"} | names | ({tag_index or width - 1: "tags"} if names else {})

    def iterate_rows() -> Iterator[Example]:
        for lines, document in _iterate_sentences(path, bool(numbered)):
            rows = []
            for line_number, line in lines:
                row = _split_fields(line)
                if numbered and _RANGE_OR_EMPTY_NODE.fullmatch(row[0]):
                    continue
                _check_width(path, line_number, len(row), width)
                if numbered and not row[0].isdecimal():
                    raise DataError(f"{path}, line {line_number}: expected a token number, got {row[0]!r:.40}.")
                rows.append(row)
            values = {name: [row[index] for row in rows] for index, name in names.items()}
            yield Example({**values, "document": document}, f"{path}, line {lines[0][0]}")

    return Examples(str(path), [*names.values(), "document"], iterate_rows)
