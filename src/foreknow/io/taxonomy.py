"""A taxonomy from a table of labels and their parents, or from a table with a column for each level."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from foreknow.data.cells import normalize_text, to_text
from foreknow.data.examples import Example, Examples
from foreknow.data.sources import Data
from foreknow.data.taxonomy import Taxonomy
from foreknow.errors import DataError, format_suggestion, format_truncated
from foreknow.io.examples import is_path, read_examples, read_sentences
from foreknow.io.text import get_suffix

MAX_DEPTH = 100
_LABEL_COLUMNS = ("label", "name", "child", "category")
_DESCRIPTION_COLUMNS = ("description", "definition", "descriptions")
_PARENT_COLUMN = re.compile(r"parent(s|[ _](label|name|category|id))?", re.IGNORECASE)
_METADATA_COLUMN = re.compile(r"id|code|#|no\.?|owner|notes?|comments?|remarks?|examples?", re.IGNORECASE)
_NUMBERED_LEVEL_COLUMN = re.compile(r"(?:level|lvl|tier|l|category)[ _]?(\d+)", re.IGNORECASE)
_MIN_LABEL_TYPO_SIMILARITY = 0.85
_MIN_COLUMN_TYPO_SIMILARITY = 0.65


class _TaxonomyEntry(NamedTuple):
    label: str
    parent: str
    """Empty for a root."""
    description: str
    location: str


def _get_cell(row: Example, column: str | None) -> str:
    return to_text(row.values[column]).strip() if column else ""


def _read_parent_table(table: Examples, parent_column: str, description_column: str | None) -> Iterator[_TaxonomyEntry]:
    """Read rows that refer to their parents by name, or by the value of an `id` column.

    If no row is a root, the parents that have no row of their own are the roots.
    """
    label_column = next((name for name in _LABEL_COLUMNS if name in table.columns), "label")
    table.require_columns([label_column], "a taxonomy")
    rows = list(table)
    id_column = "id" if "id" in table.columns else None
    labels_by_id = {_get_cell(row, id_column): _get_cell(row, label_column) for row in rows}
    labels_by_id.pop("", None)
    labels_by_key = {normalize_text(_get_cell(row, label_column)): _get_cell(row, label_column) for row in rows}
    has_root = any(not _get_cell(row, parent_column) for row in rows)
    locations_by_key: dict[str, str] = {}
    for row in rows:
        location = row.source_location
        label = _get_cell(row, label_column)
        if not label:
            raise DataError(f"{location}: the {label_column} is blank.")
        first_location = locations_by_key.setdefault(normalize_text(label), location)
        if first_location != location:
            raise DataError(
                f"{location}: {label!r} is listed already, at {first_location}. Each label needs a unique name."
            )
        parent_cell = _get_cell(row, parent_column)
        parent = labels_by_id.get(parent_cell, parent_cell)
        if parent and normalize_text(parent) not in labels_by_key:
            if has_root or format_suggestion(parent, labels_by_key.values(), _MIN_LABEL_TYPO_SIMILARITY):
                suggestion = format_suggestion(parent, labels_by_key.values())
                raise DataError(f"{location}: the parent {parent!r} is not a label.{suggestion}")
            yield _TaxonomyEntry(parent, "", "", location)
        yield _TaxonomyEntry(label, parent, _get_cell(row, description_column), location)


def _find_level_columns(table: Examples, description_column: str | None) -> list[str]:
    """Return the numbered columns in order if there are several, and otherwise all columns except metadata."""
    candidates = [name for name in table.columns if name != description_column and not _METADATA_COLUMN.fullmatch(name)]
    for name in candidates:
        if suggestion := format_suggestion(name, ["parent", "description"], _MIN_COLUMN_TYPO_SIMILARITY):
            raise DataError(f"{table.name} has the column {name!r}.{suggestion}")
    matches = filter(None, map(_NUMBERED_LEVEL_COLUMN.fullmatch, table.columns))
    numbered = sorted((int(match[1]), match[0]) for match in matches)
    return [name for _, name in numbered] if len(numbered) > 1 else candidates


def _read_level_table(
    table: Examples, level_columns: Sequence[str], description_column: str | None
) -> Iterator[_TaxonomyEntry]:
    """Read rows that are paths from a root. Leading blank cells repeat the row above, as merged cells do."""
    path: list[str] = []
    for row in table:
        cells = [_get_cell(row, column) for column in level_columns]
        depths = [depth for depth, cell in enumerate(cells) if cell]
        if not depths or depths[0] > len(path) or not all(cells[depths[0] : depths[-1]]):
            raise DataError(
                f"{row.source_location}: a level is blank where a label is needed. The levels are "
                f"{format_truncated(level_columns)}."
            )
        path = path[: depths[0]] + cells[depths[0] : depths[-1] + 1]
        for depth in depths:
            description = _get_cell(row, description_column) if depth == depths[-1] else ""
            yield _TaxonomyEntry(path[depth], path[depth - 1] if depth else "", description, row.source_location)


def _check_tree(parents: Mapping[str, str], locations: Mapping[str, str]) -> None:
    """Raise `DataError` for a cycle, or for more than `MAX_DEPTH` levels."""
    for label in parents:
        path = [label]
        while parent := parents[path[-1]]:
            if parent in path:
                cycle = " -> ".join(map(repr, [*path[path.index(parent) :], parent]))
                raise DataError(f"{locations[path[-1]]}: the parents form a cycle: {cycle}. Leave one parent blank.")
            if len(path) == MAX_DEPTH:
                raise DataError(f"{locations[label]}: a taxonomy is at most {MAX_DEPTH} levels deep.")
            path.append(parent)


def _build_taxonomy(name: str, entries: Sequence[_TaxonomyEntry]) -> Taxonomy:
    """Merge the entries. A label takes the spelling of its first entry."""
    spellings = {normalize_text(entry.label): entry.label for entry in reversed(entries)} | {"": ""}
    parents: dict[str, str] = {}
    descriptions: dict[str, str] = {}
    locations: dict[str, str] = {}
    for entry in entries:
        label = spellings[normalize_text(entry.label)]
        parent = spellings[normalize_text(entry.parent)]
        if parents.setdefault(label, parent) != parent:
            position = f"under {parents[label]!r}" if parents[label] else "at the top"
            unique_name = f"{label} ({parent or entry.location})"
            raise DataError(
                f"{entry.location}: {label!r} stands {position} already, at {locations[label]}. Each label needs a "
                f"unique name, such as {unique_name!r}."
            )
        locations.setdefault(label, entry.location)
        if entry.description:
            descriptions[label] = entry.description
    if len(parents) < 2:
        raise DataError(f"{name} has fewer than two labels.")
    _check_tree(parents, locations)
    return Taxonomy(name, parents, descriptions)


def read_taxonomy(data: Data) -> Taxonomy:
    """Read a table with a `parent` column, a table with a column for each level, or a `.txt` list of labels.

    Example:
        >>> read_taxonomy([{"label": "animal", "parent": ""}, {"label": "dog", "parent": "animal"}]).parents
        {'animal': '', 'dog': 'animal'}
    """
    expected_columns = (*_LABEL_COLUMNS, *_DESCRIPTION_COLUMNS, "parent", "id", "level 1")
    if is_path(data) and get_suffix(data) == ".txt":
        table = read_sentences(data)
    else:
        all_columns = read_examples(data, expected_columns).columns
        table = read_examples(data, expected_columns, verbatim=all_columns)
    description_column = next((name for name in _DESCRIPTION_COLUMNS if name in table.columns), None)
    if parent_column := next(filter(_PARENT_COLUMN.fullmatch, table.columns), None):
        entries = _read_parent_table(table, parent_column, description_column)
    else:
        entries = _read_level_table(table, _find_level_columns(table, description_column), description_column)
    return _build_taxonomy(table.name, list(entries))
