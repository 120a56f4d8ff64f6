"""The rows of a table of facts or edges, from a file, a list or a DataFrame."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile, islice

from foreknow.data.cells import to_text
from foreknow.data.sources import Data, PathLike
from foreknow.errors import DataError
from foreknow.io.delimited import read_rows
from foreknow.io.examples import RECORD_SUFFIXES, is_path, read_examples
from foreknow.io.fact_headers import EDGE_TYPE_NAMES, RELATION, ROLE_NAMES
from foreknow.io.sheets import SHEET_SUFFIXES
from foreknow.io.text import get_suffix, read_lines

SAMPLE_SIZE = 1000
Row = tuple[list[str], str]
"""The cells, and the source location for messages."""
_COMMENT_PREFIXES = ("# ", "% ")
_NETWORKX_EDGE = re.compile(r"([^\s,;]+)[ \t,;]([^\s,;]+)[ \t,;](\{(?:'.*)?\})")
_NUMPY_SCALAR = re.compile(r"\bnp\.\w+\(")


def is_delimited_file(data: Data) -> bool:
    return is_path(data) and get_suffix(data) not in RECORD_SUFFIXES


def is_tuple_list(data: Data) -> bool:
    return isinstance(data, list | tuple) and all(isinstance(row, list | tuple) for row in data)


def find_first_table_row(rows: Sequence[Sequence[str]], max_width: int) -> int:
    """Return the index of the first row with as many filled cells as most rows have, or with `max_width`.

    Only this row can be a header. If it is one, the rows above it are titles.
    """
    counts = [sum(map(bool, cells)) for cells in rows]
    frequencies = Counter(counts)
    width = min(max(frequencies, key=lambda count: (frequencies[count], count)), max_width)
    return next(index for index, count in enumerate(counts) if count >= width)


def _read_content_lines(path: PathLike) -> Iterator[tuple[int, str]]:
    lines = enumerate(map(str.strip, read_lines(path)), 1)
    return ((number, line) for number, line in lines if line and not line.startswith(_COMMENT_PREFIXES))


def _is_networkx_file(path: PathLike) -> bool:
    lines = () if get_suffix(path) in SHEET_SUFFIXES else islice(_read_content_lines(path), 1)
    return any(_NETWORKX_EDGE.fullmatch(line) for _, line in lines)


def _read_networkx_rows(path: PathLike) -> Iterator[Row]:
    """`networkx.write_edgelist` writes two nodes and the `repr` of the edge's attribute dict."""
    yield ["source", "target", "type", "weight"], str(path)
    for number, line in _read_content_lines(path):
        location = f"{path}, line {number}"
        match = _NETWORKX_EDGE.fullmatch(line)
        try:
            attributes = dict(ast.literal_eval(_NUMPY_SCALAR.sub("(", match[3]) if match else ""))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise DataError(f"{location}: expected two nodes and a dict of attributes, got {line!r:.80}.") from None
        assert match
        relations = (attributes[name] for name in (*ROLE_NAMES[RELATION], *EDGE_TYPE_NAMES) if name in attributes)
        yield [match[1], match[2], to_text(next(relations, "")), to_text(attributes.get("weight"))], location


def read_raw_rows(data: Data, width: int) -> tuple[Iterator[Row], bool]:
    """Return the rows, including any header, and whether their cells are separated by spaces.

    A comment starts with `# ` or `% `. Below the first data row, only a line of one cell can be a comment.
    """
    if is_tuple_list(data):
        return ((list(map(to_text, row)), f"row {number}") for number, row in enumerate(data, 1)), False
    if not is_delimited_file(data):
        table = read_examples(data, ())
        records = (([to_text(values[name]).strip() for name in table.columns], location) for values, location in table)
        return chain([(table.columns, table.name)], records), False
    if _is_networkx_file(data):
        return _read_networkx_rows(data), False
    body = dropwhile(lambda row: row[1][0].startswith(_COMMENT_PREFIXES), read_rows(data, width))
    rows = (
        (cells, f"{data}, line {line}")
        for line, cells in body
        if not cells[0].startswith(_COMMENT_PREFIXES) or any(cells[1:])
    )
    sample = list(islice(rows, SAMPLE_SIZE))
    if all(len(cells) == 1 for cells, _ in sample) and {len(cells[0].split()) for cells, _ in sample} in ({2}, {3}):
        return (([*cells[0].split(), *cells[1:]], location) for cells, location in chain(sample, rows)), True
    return chain(sample, rows), False
