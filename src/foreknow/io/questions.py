"""Questions and their answers."""

from collections.abc import Iterator
from itertools import islice

from foreknow.data.cells import split_values, to_text
from foreknow.data.examples import Example, Examples
from foreknow.data.sources import Data, PathLike
from foreknow.errors import DataError, format_count, format_truncated
from foreknow.io.delimited import read_rows
from foreknow.io.examples import RECORD_SUFFIXES, is_path, read_examples, read_sentences
from foreknow.io.fact_rows import SAMPLE_SIZE, find_first_table_row
from foreknow.io.text import get_suffix, read_lines

_QUESTION_COLUMNS = ("question", "questions", "query", "text")
_ANSWER_COLUMNS = ("answers", "answer")
MAX_QUESTION_LENGTH = 2000
_MAX_COLUMN_NAME_WORDS = 2


def _has_header(path: PathLike) -> bool:
    """Return whether the first table row names the question column. An unknown header is an error."""
    rows = [cells for _, cells in islice(read_rows(path, 1), SAMPLE_SIZE)]
    start = find_first_table_row(rows, max(map(len, rows)))
    if start == 0 and len(rows) > 1 and "?" not in rows[0][0] and rows[1] == [rows[1][0]]:
        start = int(rows[1][0].casefold() in _QUESTION_COLUMNS[:2])  # A title is as wide as a table of one column.
    header = [cell.casefold() for cell in rows[start]]
    if any(cell.endswith("?") or len(cell.split()) > _MAX_COLUMN_NAME_WORDS for cell in header[:1]):
        return False
    if set(header) & {*_QUESTION_COLUMNS, *_ANSWER_COLUMNS}:
        return True
    if len(header) > 1 and header[0].isalpha() and header[0].isascii() and any(" " in row[0] for row in rows[start:]):
        raise DataError(
            f"{path}: the first row, {format_truncated(rows[start])}, may be a header. Name the columns "
            "question and answers."
        )
    return False


def _read_headerless(path: PathLike) -> Examples:
    """Read a question from each line, with its answers in a second cell if it has any."""

    def read_cells() -> Iterator[tuple[int, list[str]]]:
        if get_suffix(path) not in (".txt", ".tsv"):
            return read_rows(path, 2, ",;\t")
        # If few lines have answers, `read_rows` takes each line for one cell.
        rows = read_rows(path, 2, "\t")
        return ((line, cells if cells[1:] else cells[0].split("\t")) for line, cells in rows)

    def iterate_rows() -> Iterator[Example]:
        for line, cells in read_cells():
            if any(cells[2:]):
                raise DataError(
                    f"{path}, line {line}: this row has {format_count(len(cells), 'cell')}, not a question and "
                    "its answers. Put | between answers, or add a header row with the columns question and answers."
                )
            yield Example(dict(zip(("question", "answers"), cells)), f"{path}, line {line}")

    return Examples(str(path), ["question", "answers"], iterate_rows)


def read_questions(data: Data) -> Examples:
    """Return examples with a `question` and a possibly empty list of `answers`."""
    known_columns = (*_QUESTION_COLUMNS, *_ANSWER_COLUMNS)
    if is_path(data) and get_suffix(data) not in RECORD_SUFFIXES:
        if _has_header(data):
            table = read_examples(data, known_columns, known_columns)
        elif get_suffix(data) == ".txt" and not any("\t" in line.strip() for line in read_lines(data)):
            table = read_sentences(data)
        else:
            table = _read_headerless(data)
    else:
        table = read_examples(data, known_columns, known_columns)
    question_column = next((name for name in _QUESTION_COLUMNS if name in table.columns), "question")
    answer_column = next((name for name in _ANSWER_COLUMNS if name in table.columns), "answers")
    if table.columns:
        table.require_columns([question_column], "the model")

    def iterate_rows() -> Iterator[Example]:
        for values, location in table:
            if len(text := to_text(values.get(question_column)).strip()) > MAX_QUESTION_LENGTH:
                raise DataError(f"{location}: a question may hold {MAX_QUESTION_LENGTH:,} characters at most.")
            yield Example({"question": text, "answers": split_values(values.get(answer_column))}, location)

    return Examples(table.name, ["question", "answers"], iterate_rows)
