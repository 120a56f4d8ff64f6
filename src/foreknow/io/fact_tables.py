"""Facts from a table of triples, an edge list, or a wide table with a row for each entity."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from foreknow.data.cells import split_values, to_number, to_text
from foreknow.data.facts import Facts, Triple
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_count, format_option, format_suggestion, format_truncated
from foreknow.io.examples import is_path, read_examples
from foreknow.io.fact_headers import (
    NEO4J_FIELD,
    ColumnRoles,
    find_edge_type_columns,
    find_roles,
    is_cypher_header,
    normalize_column,
    qualify_identifier,
)
from foreknow.io.fact_rows import (
    SAMPLE_SIZE,
    Row,
    find_first_table_row,
    is_delimited_file,
    is_tuple_list,
    read_raw_rows,
)

LINKED = "linked"
"""The relation of an edge that names none."""
_GEPHI_EDGE_TYPES = {"directed", "undirected", "mixed", ""}
_IGNORED_EDGE_COLUMNS = ("", "id", "edgeid", "key", "index", "unnamed:0", "timeset", "timeinterval")
_MIN_ROWS_FOR_HEADER_CHECK = 4
_MAX_ISOLATED_FRACTION = 0.01
_MAX_AMBIGUOUS_RELATIONS = 10
_HEADER_HINT = (
    "Start the table with a header that names its columns, in their order, as subject, relation and object "
    "(source, target and weight for an edge list), in place of any other header."
)
_VALUE = re.compile(r"\d|[A-Z][a-z]*\.?(?![A-Za-z\d_])( [A-Z].*)?$")
Cells = Sequence[str]


@dataclass(frozen=True)
class _Layout:
    """Column indices. `header` is None for a table without one."""

    subject: int
    relation: int | None
    target: int
    width: int
    header: Cells | None = None
    weight: int | None = None
    direction: int | None = None
    default_relation: str = ""


def _get_cell(cells: Cells, index: int | None) -> str:
    return cells[index] if index is not None and index < len(cells) else ""


def _get_column(rows: Iterable[Cells], index: int) -> set[str]:
    return {_get_cell(cells, index) for cells in rows} - {""}


def _are_numbers(values: Iterable[str]) -> bool:
    return all(to_number(value) is not None for value in values)


def _create_key_error(location: str, columns: Cells, keys: Sequence[str]) -> DataError:
    suggestion = format_suggestion(keys[0], columns) if keys else ""
    return DataError(
        f"{location} has the columns {format_truncated(columns)}. If each row describes one entity, name its column "
        f"with {format_option('key')}.{suggestion} If each row is a fact, head them subject, relation, object."
    )


def _read_wide_table(data: Data, key: str) -> Iterator[Triple]:
    table = read_examples(data, [key], [key])
    table.require_columns([key], format_option("key"))
    key_field = NEO4J_FIELD.fullmatch(key)
    fields = {column: NEO4J_FIELD.fullmatch(column) if key_field else None for column in table.columns if column != key}
    for values, location in table:
        if not (subject := to_text(values[key]).strip()):
            raise DataError(f"{location}: the key {key!r} is blank.")
        subject = qualify_identifier(subject, key_field["id_space"] if key_field else None)
        for column, field in fields.items():
            if field is None:
                yield from ((subject, column, value) for value in split_values(values[column]))
            elif (field_type := field["type"].lower()) != "ignore":
                is_array = field_type == "label" or field_type.endswith("[]")
                cell = to_text(values[column]).split(";") if is_array else [values[column]]
                yield from ((subject, field["name"] or field_type, value) for value in split_values(cell))


def _find_key(first_row: Cells, body: Sequence[Cells], keys: Sequence[str], is_header: bool) -> str | None:
    """Return the key that `first_row` names, or the ID field of a Neo4j node file."""
    names = [cell.casefold() for cell in first_row]
    for key in keys:
        if key.casefold() in names:
            index = names.index(key.casefold())
            is_relation = len(names) == 3 and index == 1 and first_row[1] in _get_column(body, 1)
            if is_header or not is_relation:
                return key
    return next((cell for cell in first_row if (field := NEO4J_FIELD.fullmatch(cell)) and field["type"] == "ID"), None)


def _get_edge_layout(header: Cells, source: int, target: int, body: Sequence[Cells], location: str) -> _Layout:
    """Find the relation, weight and direction among the other columns of a table with a source and a target."""
    names = list(map(normalize_column, header))
    columns = {
        index: _get_column(body, index)
        for index, name in enumerate(names)
        if index not in (source, target) and name not in _IGNORED_EDGE_COLUMNS
    }
    layout = _Layout(source, None, target, len(header), header, default_relation=LINKED)
    if "weight" in names:
        layout = replace(layout, weight=names.index("weight"))
        del columns[names.index("weight")]
    elif len(columns) == 1 and not {"type", "kind"} & set(names) and all(map(_are_numbers, columns.values())):
        return replace(layout, weight=next(iter(columns)))
    type_index = names.index("type") if "type" in names else -1
    if columns.get(type_index) and {value.casefold() for value in columns[type_index]} <= _GEPHI_EDGE_TYPES:
        layout = replace(layout, direction=type_index)
        del columns[type_index]
    if type_columns := [index for index in find_edge_type_columns(header) if index in columns]:
        return replace(layout, relation=max(type_columns, key=lambda index: bool(columns[index])))
    word_columns = [i for i, values in columns.items() if any(v[0].isalpha() and to_number(v) is None for v in values)]
    if any(NEO4J_FIELD.fullmatch(name) for name in header):
        return layout
    if len(word_columns) > 1:
        candidates = format_truncated([repr(header[index]) for index in word_columns])
        raise DataError(f"{location}: any of {candidates} may hold the relation. Rename that column to 'relation'.")
    return replace(layout, relation=next(iter(word_columns), None))


def _get_header_layout(header: Cells, body: Sequence[Cells], location: str, is_header: bool) -> _Layout | None:
    """Return the layout that a row names, or None if it names too few roles to be a header."""
    subject, relation, target = roles = find_roles(header)
    if subject is not None and relation is not None and target is not None:
        return _Layout(subject, relation, target, len(header), header)
    if not is_header and len(header) <= 3 and any(name in _get_column(body, i) for i, name in enumerate(header)):
        is_standard = subject is not None and target is not None and header[subject].casefold() == "source"
        if not is_standard or (len(header) == 3 and header[1] in _get_column(body, 1) and target == 2):
            return None  # A name that occurs again in its column is data.
    if subject is not None and target is not None:
        return _get_edge_layout(header, subject, target, body, location)
    if len(header) != 3 or relation is None:
        return None
    if not is_header and {header[0], header[2]} & (_get_column(body, 0) | _get_column(body, 2)):
        return None
    if roles.named_count == 2:
        remaining = ({0, 1, 2} - set(roles)).pop()
        subject, relation, target = (remaining if index is None else index for index in roles)
        return _Layout(subject, relation, target, 3, header)
    is_named = is_header or header[0] == header[2] or normalize_column(header[1]) in ("relation", "predicate")
    return _Layout(0, 1, 2, 3, header) if relation == 1 and is_named else None


def _is_weighted(rows: Sequence[Cells], location: str | None) -> bool:
    """Return whether three columns are two nodes and a weight. `location` enables errors for ambiguous columns."""
    sources, middles, lasts = (_get_column(rows, index) for index in range(3))
    has_nodes_in_middle = bool(sources & middles)
    if not lasts or not _are_numbers(lasts):
        is_ambiguous = has_nodes_in_middle and not sources & lasts and len(lasts) <= len(middles)
    elif not has_nodes_in_middle:
        is_ambiguous = len(middles) > max(len(lasts), _MAX_AMBIGUOUS_RELATIONS)
    elif not all(map(str.isdecimal, sources | middles | lasts)) or (
        len(lasts) < len(middles) / 4 and len(lasts & sources) < len(sources) / 2
    ):
        return True
    else:
        is_ambiguous = len(middles) >= len(lasts)
    if is_ambiguous and location:
        raise DataError(
            f"{location}: column 2 may hold objects and not relations: {format_truncated(sorted(middles), 3)}. "
            f"{_HEADER_HINT}"
        )
    return False


def _is_wide(first_row: Cells, body: Sequence[Cells]) -> bool:
    """Return whether three columns are a header over one row for each entity, with values in the middle column."""
    middles = [cells[1] for cells in body]
    if len(body) < 2 or first_row[1] in middles or len(_get_column(body, 0)) < len(body):
        return False
    is_numeric = to_number(first_row[2]) is None and _are_numbers(cells[2] for cells in body)
    return is_numeric or sum(bool(_VALUE.match(middle)) for middle in middles) > len(middles) / 2


def _get_positional_layout(data: Data, sample: Sequence[Row], allow_edges: bool) -> _Layout | None:
    """Return the layout of a table whose first row names no roles, or None if it is not two or three columns wide."""
    first_row, location = sample[0]
    is_file = is_delimited_file(data)
    has_header = not is_file and not is_tuple_list(data)
    widths = [max((n for n, cell in enumerate(cells, 1) if cell), default=0) for cells, _ in sample]
    width = max(dict.fromkeys(widths), key=widths.count)
    body = [cells for cells, _ in sample[1:] if len(cells) >= width]
    if allow_edges and width == 2:
        is_numbered = bool(body) and _are_numbers(_get_column(body, 0)) and not _are_numbers(first_row[:1])
        has_header |= (
            is_file and is_numbered and not _are_numbers(first_row[1:2]) and _are_numbers(_get_column(body, 1))
        )
        return _Layout(0, None, 1, 2, first_row if has_header else None, default_relation=LINKED)
    if width != 3 or len(first_row) < 3:
        return None if width != 3 and not is_tuple_list(data) else _Layout(0, 1, 2, 3)
    has_weight_header = bool(body) and _are_numbers(_get_column(body, 2)) and not _are_numbers(first_row[2:3])
    rows = body if has_header or has_weight_header else [first_row, *body]
    if _is_weighted(rows, location if is_file else None) and allow_edges:
        header = first_row if has_header or (is_file and has_weight_header) else None
        return _Layout(0, None, 1, 3, header, weight=2, default_relation=LINKED)
    return None if has_header or (is_file and _is_wide(first_row, body)) else _Layout(0, 1, 2, 3)


def _parse_rows(rows: Iterable[Row], layout: _Layout) -> Iterator[Triple]:
    header = layout.header or [""] * layout.width
    fields = [NEO4J_FIELD.fullmatch(header[index]) for index in (layout.subject, layout.target)]
    subject_space, target_space = (field["id_space"] if field else None for field in fields)
    is_quoted = is_cypher_header(header)
    is_plain = replace(layout, header=None) == _Layout(0, 1, 2, 3) and not (is_quoted or any(fields))
    for cells, location in rows:
        if cells == layout.header:  # The header itself, or its repetition in concatenated files.
            continue
        if is_plain and len(cells) == 3 and all(cells):
            yield cells[0], cells[1], cells[2]
            continue
        if is_quoted:  # Neo4j Browser exports strings as Cypher literals.
            cells = [cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell for cell in cells]
        if len(cells) <= max(layout.subject, layout.target) or any(cells[layout.width :]):
            expected = "two nodes" if layout.default_relation else "a subject, a relation and an object"
            raise DataError(
                f"{location}: expected {expected}, but this row has {format_count(len(cells), 'cell')}: "
                f"{format_truncated(list(map(repr, cells)), 5)}. A name that holds the separator must be in quotes."
            )
        triple = (
            qualify_identifier(cells[layout.subject], subject_space),
            _get_cell(cells, layout.relation) or layout.default_relation,
            qualify_identifier(cells[layout.target], target_space),
        )
        if not all(triple):
            raise DataError(f"{location}: the {('subject', 'relation', 'object')[triple.index('')]} is blank.")
        if (weight := to_number(_get_cell(cells, layout.weight))) is None:
            raise DataError(f"{location}: the weight {_get_cell(cells, layout.weight)!r} is not a number.")
        if weight != 0:
            yield triple
            if _get_cell(cells, layout.direction).casefold() == "undirected":
                yield triple[::-1]


def _check_first_row(facts: Facts, sample: Sequence[Row], layout: _Layout) -> None:
    """Refuse a table without a known header if its first row may be one, or if a header follows data rows.

    A header shares no name with the other rows. That is evidence only if the row has a role name, or if nearly
    every other row does share one.
    """
    for cells, location in sample[1:]:
        roles = find_roles(cells)
        if roles.named_count == sum(map(bool, cells)) == 3 and min(map(len, filter(None, cells)), default=0) > 1:
            raise DataError(
                f"{location}: this header, {format_truncated(cells)}, follows data rows. Make it the first row."
            )
    cells, location = sample[0]
    if len(facts) < 2 or facts[0][0] != unicodedata.normalize("NFC", cells[0]):
        return
    is_isolated = (np.bincount(facts.triples[:, ::2].ravel())[facts.triples[:, ::2]] == 1).all(1)
    if layout.relation is not None:
        is_isolated &= np.bincount(facts.triples[:, 1])[facts.triples[:, 1]] == 1
    has_role_name = find_roles(cells) != ColumnRoles(None, None, None) or is_cypher_header(cells)
    is_outlier = len(facts) >= _MIN_ROWS_FOR_HEADER_CHECK and is_isolated[1:].mean() <= _MAX_ISOLATED_FRACTION
    if is_isolated[0] and (has_role_name or is_outlier):
        raise DataError(
            f"{location}: the first row, {format_truncated(list(map(repr, cells)))}, may be a header or a fact: "
            f"none of its names occurs again. {_HEADER_HINT}"
        )


def read_fact_table(data: Data, keys: Sequence[str], allow_edges: bool) -> tuple[Facts, list[str]]:
    """Return the facts of one table, and its column names if it has a header.

    Args:
        keys: Candidates for the column that identifies the entity of each row in a wide table.
        allow_edges: Whether rows may lack a relation, which is then `LINKED`.
    """
    rows, _ = read_raw_rows(data, 3)
    if not (sample := list(islice(rows, SAMPLE_SIZE))):
        return Facts.from_triples(()), []
    is_file = is_delimited_file(data)
    is_header = not is_file and not is_tuple_list(data)
    start = find_first_table_row([cells for cells, _ in sample], 3) if is_file else 0
    first_row, location = sample[start]
    body = [cells for cells, _ in sample[start + 1 :] if cells != first_row]
    key = None if is_tuple_list(data) else _find_key(first_row, body, keys, is_header)
    if key is not None and (is_header or find_roles(first_row).named_count < 3):
        return Facts.from_triples(_read_wide_table(data, key)), first_row
    layout = None
    if not is_tuple_list(data) or find_roles(first_row).named_count == len(first_row):
        layout = _get_header_layout(first_row, body, location, is_header)
    if layout is not None:
        sample = sample[start:]
    else:
        layout = _get_positional_layout(data, sample, allow_edges)
    if layout is None or (layout.relation is None and not allow_edges):
        raise _create_key_error(str(data) if is_path(data) else "The data", first_row, keys)
    facts = Facts.from_triples(_parse_rows(chain(sample, rows), layout))
    if is_file and layout.header is None:
        _check_first_row(facts, sample, layout)
    return facts, list(layout.header or ())
