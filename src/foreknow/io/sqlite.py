"""Facts from every table of a SQLite database, with foreign keys followed."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from foreknow.data.cells import split_values, to_text
from foreknow.data.facts import Facts, Triple
from foreknow.data.sources import PathLike
from foreknow.errors import DataError
from foreknow.io.fact_headers import find_edge_type_columns, find_roles, normalize_column, qualify_identifier

SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_NAME_COLUMNS = ("name", "title")
Record = Mapping[str, object]
Key = tuple[object, ...]


class _ForeignKey(NamedTuple):
    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]
    """Empty if the declaration omits them, which refers to the parent's primary key."""


def _quote(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def _format_cell(value: object) -> str:
    return "" if isinstance(value, bytes) else to_text(value).strip()


def _format_key(values: Iterable[object]) -> str:
    return " ".join(value.hex() if isinstance(value, bytes) else _format_cell(value) for value in values).strip()


def _get_key(record: Record, columns: Iterable[str]) -> Key:
    return tuple(record[column] for column in columns)


class _Table:
    def __init__(self, database: sqlite3.Connection, name: str, keys: Sequence[str]) -> None:
        self.name = name
        # Unlike table_info, table_xinfo lists generated columns. `hidden` is 1 for those of a virtual table.
        schema = database.execute("SELECT name, pk FROM pragma_table_xinfo(?) WHERE hidden != 1", (name,)).fetchall()
        self.columns: list[str] = [column for column, _ in schema]
        self.spellings = {column.casefold(): column for column in self.columns}
        self.primary_key = [column for column, position in sorted(schema, key=lambda entry: entry[1]) if position]
        query = 'SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY id, seq'
        self.foreign_keys = []
        for (_, parent), group in groupby(database.execute(query, (name,)), key=lambda entry: entry[:2]):
            _, _, columns, parent_columns = zip(*group)
            self.foreign_keys.append(_ForeignKey(columns, parent, tuple(filter(None, parent_columns))))
        self.foreign_keys.sort(key=lambda foreign_key: max(map(self.columns.index, foreign_key.columns)))
        self.foreign_columns = {column for foreign_key in self.foreign_keys for column in foreign_key.columns}
        rows = database.execute(f"SELECT {', '.join(map(_quote, self.columns))} FROM {_quote(name)}")
        self.records: list[Record] = [dict(zip(self.columns, row)) for row in rows]
        candidates = (self.spellings.get(key.casefold()) for key in (*keys, *_NAME_COLUMNS))
        self.name_column = next((name for name in candidates if name and name not in self.foreign_columns), None)
        self.identity_columns = [column for column in self.columns if column in self.primary_key]
        self.row_names: list[str] = []

    def get_referenced_columns(self, foreign_key: _ForeignKey) -> list[str]:
        """Return the columns of this table that `foreign_key` refers to; none if the declaration is invalid."""
        columns = [self.spellings.get(name.casefold(), "") for name in foreign_key.parent_columns] or self.primary_key
        return columns if all(columns) and len(columns) == len(foreign_key.columns) else []

    def assign_names(self) -> None:
        """Name each row by `name_column`. Where that is blank or shared, use the table and the row's key too."""
        labels = [_format_cell(record[self.name_column]) if self.name_column else "" for record in self.records]
        counts = Counter(labels)
        for number, (label, record) in enumerate(zip(labels, self.records), 1):
            identity = _format_key(_get_key(record, self.identity_columns)) or str(number)
            if not label:
                self.row_names.append(qualify_identifier(identity, self.name))
            elif counts[label] > 1 and self.identity_columns:
                self.row_names.append(f"{label} ({self.name} {identity})")
            else:
                self.row_names.append(label)

    def get_relation_name(self, foreign_key: _ForeignKey) -> str:
        if len(foreign_key.columns) == 1:
            return foreign_key.columns[0].removesuffix("_id") or foreign_key.columns[0]
        is_unique = sum(other.parent.casefold() == foreign_key.parent.casefold() for other in self.foreign_keys) == 1
        return foreign_key.parent if is_unique else " ".join(foreign_key.columns)

    def find_triple_columns(self, attributes: Sequence[str]) -> list[str]:
        """Return the subject, relation and object columns, if this is a table of triples."""
        subject, relation, target = find_roles(self.columns)
        if relation is None and len(attributes) + len(self.foreign_columns) == 3:
            relation = next(iter(find_edge_type_columns(self.columns)), None)
        if relation == 1 and len(self.columns) == 3 and None in (subject, target):
            return [] if self.name_column or normalize_column(self.columns[1]).endswith("id") else self.columns
        if self.name_column or subject is None or relation is None or target is None:
            return []
        return [self.columns[index] for index in (subject, relation, target)]


def _resolve_references(
    database: sqlite3.Connection, table: _Table, foreign_key: _ForeignKey, parent: _Table | None
) -> list[str]:
    """Return the name of each row's parent, or "" if its key has a NULL.

    A key that matches no parent row, or several, is named by its own value.
    """
    names: dict[Key, str] = {}
    if parent and (parent_columns := parent.get_referenced_columns(foreign_key)):
        parent_names: dict[Key, str] = {}
        for record, name in zip(parent.records, parent.row_names):
            key = _get_key(record, parent_columns)
            parent_names[key] = name if parent_names.get(key, name) == name else ""
        left = [f"parent.{_quote(column)}" for column in parent_columns]
        right = [f"child.{_quote(column)}" for column in foreign_key.columns]
        # SQLite compares foreign keys under the parent's collation (the left operand) and affinity (unary plus
        # removes the child's).
        matches = database.execute(
            f"SELECT {', '.join(left + right)} FROM {_quote(table.name)} AS child CROSS JOIN "
            f"(SELECT DISTINCT {', '.join(map(_quote, parent_columns))} FROM {_quote(parent.name)}) AS parent ON "
            + " AND ".join(f"{parent_column} = +{child_column}" for parent_column, child_column in zip(left, right))
        )
        names = {row[len(left) :]: parent_names[row[: len(left)]] for row in matches}
    keys = (_get_key(record, foreign_key.columns) for record in table.records)
    return [
        "" if None in key else names.get(key) or qualify_identifier(_format_key(key), foreign_key.parent)
        for key in keys
    ]


def _extract_triples(
    table: _Table, references: Mapping[_ForeignKey, Sequence[str]], path: PathLike, aliases: list[tuple[str, str]]
) -> Iterator[Triple]:
    """Yield the facts of `table`, and append the shared names of its rows to `aliases`."""
    single_key = table.primary_key[0] if len(table.primary_key) == 1 else None
    attributes = [name for name in table.columns if name not in (*table.foreign_columns, table.name_column, single_key)]
    is_junction = table.name_column is None and len(references) == 2 and not attributes
    triple_columns = table.find_triple_columns(attributes)
    relations = {foreign_key: table.get_relation_name(foreign_key) for foreign_key in references}
    for index, (name, record) in enumerate(zip(table.row_names, table.records)):
        parents = {foreign_key: names[index] for foreign_key, names in references.items()}
        cells = {column: _format_cell(value) for column, value in record.items()}
        if triple_columns:
            cells |= {key.columns[0]: parent for key, parent in parents.items() if len(key.columns) == 1}
            if blank := [column for column in triple_columns if not cells[column]]:
                raise DataError(f"{path}, table {table.name!r}, row {index + 1}: {blank[0]!r} is blank.")
            yield cells[triple_columns[0]], cells[triple_columns[1]], cells[triple_columns[2]]
        elif is_junction:
            subject, target = parents.values()
            if subject and target:
                yield subject, table.name, target
        else:
            if table.name_column and cells[table.name_column] not in ("", name):
                aliases.append((name, cells[table.name_column]))
            for column, cell in cells.items():
                yield from (
                    (name, relations[k], parent) for k, parent in parents.items() if parent and k.columns[-1] == column
                )
                if column in attributes or (
                    column == single_key
                    and column not in table.foreign_columns
                    and not cell.isdigit()
                    and column != table.name_column
                ):
                    yield from ((name, column, value) for value in split_values(cell) if value != name)


def read_sqlite(path: PathLike, keys: Sequence[str]) -> tuple[Facts, list[str]]:
    """Return the facts, and the names of all columns. A column is a relation, and so is a junction table."""
    triples: list[Triple] = []
    aliases: list[tuple[str, str]] = []
    try:
        with closing(sqlite3.connect(f"{Path(path).absolute().as_uri()}?mode=ro", uri=True)) as database:
            names = database.execute(
                "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*' "
                "AND name NOT IN (SELECT name FROM pragma_table_list WHERE type = 'shadow')"
            )
            tables = {name.casefold(): _Table(database, name, keys) for (name,) in names.fetchall()}
            for foreign_key in (foreign_key for table in tables.values() for foreign_key in table.foreign_keys):
                if (parent := tables.get(foreign_key.parent.casefold())) and not parent.identity_columns:
                    referenced = parent.get_referenced_columns(foreign_key)
                    is_unique = len({_get_key(record, referenced) for record in parent.records}) == len(parent.records)
                    parent.identity_columns = referenced if is_unique else []
            for table in tables.values():
                table.assign_names()
            for table in tables.values():
                references = {
                    key: _resolve_references(database, table, key, tables.get(key.parent.casefold()))
                    for key in table.foreign_keys
                }
                triples += _extract_triples(table, references, path, aliases)
    except sqlite3.Error as error:
        raise DataError(f"Cannot read {path} as a SQLite database: {error}.") from None
    return Facts.from_triples(triples, aliases), [column for table in tables.values() for column in table.columns]
