"""Examples from records with named, typed fields: JSON, JSON Lines, Parquet, DataFrames and lists."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, count, groupby
from operator import methodcaller
from typing import Any

from foreknow.data.examples import Example, Examples, iterate_batches, iterate_skipping_errors, match_column_names
from foreknow.data.sources import PathLike
from foreknow.errors import DataError, RowError
from foreknow.io.extras import import_extra
from foreknow.io.numbers import NumberFormat, NumberScanner
from foreknow.io.options import get_read_options
from foreknow.io.text import TextFile, get_suffix, split_lines

RecordBatch = tuple[Sequence[Any], Iterable[str]]
"""Records and their source locations. A record that could not be parsed is a `RowError`."""
RecordReader = Callable[[], Iterable[RecordBatch]]
"""Each call reads the records again from the first."""
_BATCH_SIZE = 256


class _JsonFloat(str):
    """A JSON number as written, so that the label 1.0 is not the label 1. No number format applies to it."""

    __slots__ = ()


_JSON_DECODER = json.JSONDecoder(parse_float=_JsonFloat)


def batch_records(records: Iterable[Any], location_prefix: str) -> Iterator[RecordBatch]:
    """Batch `records`, whose locations are `location_prefix` and a number from 1."""
    for index, batch in enumerate(iterate_batches(records, _BATCH_SIZE)):
        yield batch, (f"{location_prefix} {number}" for number in count(index * _BATCH_SIZE + 1))


def _to_mapping(record: Any, location: str) -> tuple[Mapping[Any, Any], str]:
    if isinstance(record, RowError):
        raise record
    if isinstance(record, Example):
        return record
    if isinstance(record, str | list | tuple):
        return {"text" if isinstance(record, str) else "tokens": record}, location
    if not isinstance(record, Mapping):
        raise RowError(f"{location}: expected an object with named fields, not {record!r:.40}.")
    return record, location


def _scan_fields(
    read: RecordReader, get_field_names: Callable[[tuple[Any, ...]], list[str]], verbatim_columns: Collection[str]
) -> dict[str, NumberScanner]:
    """Return a scanner for each field of any record, in order of appearance."""

    def save_first_error(_: int, error: RowError) -> None:
        errors[:] = errors or [error]

    errors: list[RowError] = []
    scanners: dict[str, NumberScanner] = defaultdict(NumberScanner)
    for records, locations in read():
        if set(map(type, records)) != {dict}:
            records = [
                record for record, _ in iterate_skipping_errors(map(_to_mapping, records, locations), save_first_error)
            ]
        for keys, run in groupby(records, tuple):
            for name, cells in zip(get_field_names(keys), zip(*map(methodcaller("values"), run))):
                scanners[name].add_typed_cells(() if name in verbatim_columns else cells)
    if not scanners and errors:
        raise errors[0]
    if not scanners and (batch := next(iter(read()), None)):
        raise DataError(f"{next(iter(batch[1]))}: the object has no fields.")
    return scanners


def read_records(
    name: str, read: RecordReader, expected_columns: Collection[str], verbatim_columns: Collection[str]
) -> Examples:
    """Return records as examples. A first pass collects the fields of all records, and a field that one omits is None.

    A string stands for the field `text`, and a list for `tokens`. No value changes, except that a string such as
    `$1,250.00` in a numeric field carries its value.
    """

    @lru_cache(256)
    def get_field_names(keys: tuple[Any, ...]) -> list[str]:
        return match_column_names([str(key).strip() for key in keys], expected_columns)

    def create_example(record: Any, location: str) -> Example:
        if type(record) is not dict:
            record, location = _to_mapping(record, location)
        values = blank_values.copy()
        values.update(zip(get_field_names(tuple(record)), record.values()))
        for column, number_format in number_formats.items():
            if type(cell := values[column]) is str:
                description = f"{location}: {cell!r} in {column!r}"
                values[column] = number_format.convert_cells([cell], [description].__getitem__)[0]
        return Example(values, location)

    scanners = _scan_fields(read, get_field_names, set(verbatim_columns))
    blank_values: dict[str, Any] = dict.fromkeys(scanners)
    number_formats: dict[str, NumberFormat] = {}
    for column, scanner in scanners.items():
        number_format = scanner.infer_format(get_read_options().decimal, conventional=".")
        if number_format and not number_format.is_plain:
            number_formats[column] = replace(number_format, is_unaffixed=False)
    # Unlike a generator, `chain` and `map` can be resumed after a `RowError`.
    return Examples(name, list(scanners), lambda: chain.from_iterable(map(create_example, *batch) for batch in read()))


def _parse_json(text: str, path: PathLike, line: int) -> Any:
    """Return the value of `text`, or a `RowError` if it is not valid."""
    try:
        return _JSON_DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        return RowError(f"{path}, line {line}: this is not valid JSON ({getattr(error, 'msg', error)}).")


def _read_json_lines(file: TextFile) -> Iterator[RecordBatch]:
    first_line = 1
    prefix = f"{file.path}, line "
    for block in file.read_blocks():
        lines = block.removesuffix("\n").split("\n")
        line_numbers: Sequence[int] = range(first_line, first_line + len(lines))
        # One call for the block is several times faster than one for each line.
        records = _parse_json(f"[{','.join(lines)}]", file.path, first_line)
        if not isinstance(records, list) or len(records) != len(lines):
            line_numbers = [number for number, line in zip(line_numbers, lines) if line.strip()]
            records = [_parse_json(lines[number - first_line], file.path, number) for number in line_numbers]
        if records:
            yield records, (f"{prefix}{number}" for number in line_numbers)
        first_line += len(lines)


def open_json(path: PathLike) -> RecordReader:
    """Open a JSON array, which is parsed once and kept in memory, or JSON Lines, which are streamed."""
    file = TextFile(path)
    first_line = next(filter(None, map(str.strip, split_lines(file.read_blocks()))), "")
    if not re.match(r"\[" if get_suffix(path) == ".json" else r"\[\s*($|\{)", first_line):
        return partial(_read_json_lines, file)
    if isinstance(records := _parse_json("".join(file.read_blocks()), path, 1), RowError):
        raise records
    return partial(batch_records, records, f"{path}, item")


def read_parquet_records(path: PathLike) -> Iterator[RecordBatch]:
    parquet = import_extra("pyarrow.parquet", "formats", f"Reading {path}")
    try:
        rows = (row for batch in parquet.ParquetFile(path).iter_batches(_BATCH_SIZE) for row in batch.to_pylist())
        yield from batch_records(rows, f"{path}, row")
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path} as Parquet: {error}") from None
