"""Examples from a file of any known format, a DataFrame, or a list."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial

from foreknow.data.examples import Example, Examples
from foreknow.data.sources import Data, PathLike
from foreknow.errors import DataError
from foreknow.io.arff import read_arff
from foreknow.io.delimited import open_delimited
from foreknow.io.records import RecordReader, batch_records, open_json, read_parquet_records, read_records
from foreknow.io.sheets import SHEET_SUFFIXES, open_workbook
from foreknow.io.tables import TableReader
from foreknow.io.text import TextFile, get_suffix, split_lines

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
RECORD_SUFFIXES = (".arff", *_JSON_SUFFIXES, ".parquet")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *SHEET_SUFFIXES, *RECORD_SUFFIXES)


def is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def list_sources(data: Data) -> Sequence[Data]:
    """Return a list of paths as several sources, and anything else as one."""
    return data if isinstance(data, list | tuple) and data and all(map(is_path, data)) else [data]


def read_sentences(path: PathLike) -> Examples:
    """Return each line that is not blank as an example with the column `text`."""
    file = TextFile(path)

    def read_rows() -> Iterator[Example]:
        lines = enumerate(map(str.strip, split_lines(file.read_blocks())), 1)
        return (Example({"text": line}, f"{path}, line {number}") for number, line in lines if line)

    return Examples(str(path), ["text"], read_rows)


def _open_in_memory(data: Data) -> RecordReader:
    if hasattr(data, "columns") and hasattr(data, "to_dict"):
        if repeated := [name for name, count in Counter(data.columns).items() if count > 1]:
            raise DataError(f"Two columns of the DataFrame are called {repeated[0]!r}.")
        data = data.to_dict("records")
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise DataError(f"Data is a path, a DataFrame, or a list of dicts or texts, not a {type(data).__name__}.")
    return partial(batch_records, list(data), "row")


def read_examples(data: Data, expected_columns: Collection[str], verbatim: Collection[str] = ()) -> Examples:
    """Open `data` as a stream of examples, under the current read options.

    Args:
        data: A path, a DataFrame, or a list of dicts or texts.
        expected_columns: Column names that match in any letter case, and then take this spelling.
        verbatim: Columns that are never read as numbers, such as labels.
    """
    if isinstance(data, Examples):
        return data
    if not is_path(data):
        return read_records("The data", _open_in_memory(data), expected_columns, verbatim)
    if get_suffix(data) == ".arff":
        return read_arff(data, expected_columns)
    if get_suffix(data) == ".parquet":
        return read_records(str(data), partial(read_parquet_records, data), expected_columns, verbatim)
    if get_suffix(data) in _JSON_SUFFIXES:
        return read_records(str(data), open_json(data), expected_columns, verbatim)
    open_source = open_workbook if get_suffix(data) in SHEET_SUFFIXES else open_delimited
    return TableReader(open_source(data, expected_columns), expected_columns, verbatim).to_examples()
