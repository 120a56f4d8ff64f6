"""Weka's ARFF format, dense or sparse, with the `hierarchical` attributes of Clus."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate

from foreknow.data.examples import Example, Examples, match_column_names
from foreknow.data.sources import PathLike
from foreknow.errors import DataError
from foreknow.io.text import TextFile, split_lines

_ATTRIBUTE = re.compile(r"""@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)\s*(\S.*)""", re.IGNORECASE)
_SPARSE_ENTRY = re.compile(r"""(\d+)\s+('[^']*'|"[^"]*"|[^,}]+)""")
_OPENING_QUOTE = re.compile(r"""(?:^|,)\s*(['"])""")
_HIERARCHICAL = "hierarchical"


def _split_cells(text: str) -> list[str]:
    quote = _OPENING_QUOTE.search(text)
    reader = csv.reader([text], quotechar=quote[1] if quote else "'", escapechar="\\", skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _iterate_content_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is neither blank nor a comment."""
    lines = enumerate(map(str.strip, split_lines(file.read_blocks())), 1)
    return ((line_number, line) for line_number, line in lines if line and not line.startswith("%"))


def _read_header(file: TextFile, path: PathLike) -> tuple[dict[str, str], int]:
    """Return the type declaration of each attribute by name, and the number of the `@data` line."""
    attribute_types: dict[str, str] = {}
    for line_number, line in _iterate_content_lines(file):
        if line.lower().startswith("@data"):
            return attribute_types, line_number
        if match := _ATTRIBUTE.match(line):
            name = match[1].strip("'\"")
            if name in attribute_types:
                raise DataError(f"{path}, line {line_number}: two attributes are called {name!r}.")
            attribute_types[name] = match[2]
        elif not line.lower().startswith("@relation"):
            raise DataError(f"{path}, line {line_number}: expected '@attribute NAME TYPE' or '@data'.")
    raise DataError(f"{path} has no '@data' line.")


def _parse_row(line: str, sparse_defaults: Sequence[str], location: str) -> list[str]:
    """Return the cells of a dense row, or of a sparse row such as `{0 2, 3 yes}`."""
    if not line.startswith("{"):
        cells = _split_cells(line)
        if len(cells) != len(sparse_defaults):
            raise DataError(f"{location}: {len(cells)} values for {len(sparse_defaults)} attributes.")
        return cells
    cells = list(sparse_defaults)
    for index, value in _SPARSE_ENTRY.findall(line):
        if int(index) >= len(cells):
            raise DataError(f"{location}: there is no attribute number {index}.")
        cells[int(index)] = value.strip().strip("'\"")
    return cells


def _expand_label_paths(cell: str) -> list[str]:
    """Return the labels in a hierarchical cell with their ancestors: `a/b@c` gives `a`, `a/b` and `c`."""
    paths = (accumulate(path.split("/"), "{}/{}".format) for path in cell.split("@") if path)
    return list(dict.fromkeys(label for path in paths for label in path))


def read_arff(path: PathLike, expected_columns: Collection[str]) -> Examples:
    """Open an ARFF file. If its last attribute is hierarchical or is called `class`, that column is named `label`.

    Args:
        path: The file.
        expected_columns: Column names that match in any letter case, and then take this spelling.
    """
    file = TextFile(path)
    attribute_types, data_line_number = _read_header(file, path)
    columns = match_column_names(list(attribute_types), expected_columns)
    declarations = list(attribute_types.values())
    is_hierarchical = [declaration.lower().startswith(_HIERARCHICAL) for declaration in declarations]
    has_class_attribute = bool(columns) and (columns[-1].lower() == "class" or is_hierarchical[-1])
    if has_class_attribute and "label" not in columns and columns[-1] not in expected_columns:
        columns[-1] = "label"
    hierarchical_columns = [name for index, name in enumerate(columns) if is_hierarchical[index]]
    declared_values = {}
    for name, declaration in zip(columns, declarations):
        if name in hierarchical_columns:
            declared_values[name] = _split_cells(declaration[len(_HIERARCHICAL) :])
        elif declaration.startswith("{"):
            declared_values[name] = _split_cells(declaration.strip("{}"))
    sparse_defaults = [declared_values[name][0] if declared_values.get(name) else "0" for name in columns]

    def iterate_rows() -> Iterator[Example]:
        for line_number, line in _iterate_content_lines(file):
            if line_number <= data_line_number:
                continue
            location = f"{path}, line {line_number}"
            cells = _parse_row(line, sparse_defaults, location)
            values: dict[str, object] = {name: None if cell == "?" else cell for name, cell in zip(columns, cells)}
            for name in hierarchical_columns:
                if values[name]:
                    values[name] = _expand_label_paths(str(values[name]))
            yield Example(values, location)

    return Examples(str(path), columns, iterate_rows, declared_values)
