"""Linked tables as arrays, under a schema."""

from collections.abc import Mapping

import numpy as np

from foreknow.data.cells import normalize_text, to_number, to_text
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_suggestion
from foreknow.inference.approximate.conditionals import AGGREGATES, MAX_COUNT
from foreknow.io.examples import read_examples
from foreknow.logic.relational.evidence import UNKNOWN
from foreknow.logic.relational.schema import Link, Parent, Schema, get_table_name
from foreknow.numerics.joins import match_rows

type Tables = Mapping[str, Data]
"""For each table's name, a path, a DataFrame or a list of dicts."""

MAX_VALUES = 100
_MIN_SUGGESTION_SIMILARITY = 0.5


def _sort_values(values: set[str]) -> list[str]:
    numeric = all(to_number(value) is not None for value in values)
    return sorted(values, key=(lambda value: to_number(value) or 0) if numeric else None)


class RelationalDatabase:
    """A table's key is its column `id` or else its first, unless the schema uses that; then rows count from 1.

    A blank or `?` is unknown. An attribute that `values` lacks takes those that its column holds.
    """

    def __init__(self, schema: Schema, tables: Tables, values: Mapping[str, list[str]]) -> None:
        self.schema = schema
        self.values = dict(values)
        self.keys: dict[str, list[str]] = {}
        self.row_locations: dict[str, list[str]] = {}
        self._cells: dict[str, list[str]] = {}
        used = [*schema.parents, *(f"{link.table}.{link.column}" for link in schema.links)]
        for table in dict.fromkeys([*map(get_table_name, used), *(link.target for link in schema.links)]):
            if not isinstance(tables, Mapping) or table not in tables:
                hint = format_suggestion(table, map(str, tables), _MIN_SUGGESTION_SIMILARITY)
                raise DataError(f"{schema.source.name} needs a table called {table!r}.{hint}")
            self._read_table(
                table, tables[table], [name.partition(".")[2] for name in used if get_table_name(name) == table]
            )
        self.codes = {name: self._encode_attribute(name) for name in schema.parents}
        self._links = {link: self._encode_link(link) for link in schema.links}

    def _read_table(self, table: str, data: Data, columns: list[str]) -> None:
        opened = read_examples(data, ["id", *columns], ["id", *columns])
        opened.require_columns(
            [column for column in columns if f"{table}.{column}" not in self.values and opened.columns],
            self.schema.source.name,
        )
        rows = list(opened)
        key = "id" if "id" in opened.columns else next(iter(opened.columns), "id")
        self.row_locations[table] = [
            location if opened.name in location else f"{table}, {location}" for _, location in rows
        ]
        self.keys[table] = [
            str(index) if key in columns else to_text(row.values[key]).strip() for index, row in enumerate(rows, 1)
        ]
        self._cells |= {
            f"{table}.{column}": [to_text(row.values.get(column)).strip() for row in rows] for column in columns
        }

    def _encode_column(self, name: str, known: list[str], description: str, allow_blank: bool) -> np.ndarray:
        value_indices = {normalize_text(value): index for index, value in enumerate(known)} | {
            value: index for index, value in enumerate(known)
        }
        if allow_blank:
            value_indices |= dict.fromkeys(("", "?"), UNKNOWN)
        codes = [
            value_indices[cell] if cell in value_indices else value_indices.get(normalize_text(cell))
            for cell in self._cells[name]
        ]
        if None in codes:
            cell = self._cells[name][index := codes.index(None)]
            location = self.row_locations[get_table_name(name)][index]
            hint = (
                format_suggestion(cell, known)
                if cell
                else " If it may be blank, end its line in the schema with 'or none'."
            )
            raise DataError(f"{location}: {name} is {cell!r}, which is no {description}.{hint}")
        return np.array(codes, dtype=np.int64)

    def _encode_attribute(self, name: str) -> np.ndarray:
        if name not in self.values:
            self.values[name] = _sort_values(
                set({normalize_text(cell): cell for cell in reversed(self._cells[name])}.values()) - {"", "?"}
            )
        if not 0 < len(self.values[name]) <= MAX_VALUES:
            raise DataError(
                f"{name} has {len(self.values[name])} values, and an attribute has 1 to {MAX_VALUES}. "
                f"Group them, or list them in the schema, as in '{name}: low, high'."
            )
        return self._encode_column(name, self.values[name], "value of it", True)

    def _encode_link(self, link: Link) -> np.ndarray:
        seen: dict[str, str] = {}
        for key, location in zip(self.keys[link.target], self.row_locations[link.target]):
            if seen.setdefault(key, location) != location:
                raise DataError(f"{location}: the key {key!r} also stands at {seen[key]}.")
        return self._encode_column(
            f"{link.table}.{link.column}", self.keys[link.target], f"key of {link.target}", link.optional
        )

    def follow_path(self, attribute: str, parent: Parent) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted row indices of the attribute's table, paired with those that the parent's path reaches."""
        rows = ends = np.arange(len(self.codes[attribute]))
        for link, forwards in parent.steps:
            pairs = np.stack([np.arange(len(self._links[link])), self._links[link]], 1)[self._links[link] >= 0]
            left_indices, right_indices = match_rows(ends[:, None], pairs[:, :1] if forwards else pairs[:, 1:])
            rows = rows[left_indices]
            ends = pairs[right_indices, int(forwards)]
        return rows, ends

    def get_aggregate(self, parent: Parent) -> tuple[int, np.ndarray]:
        """Return the aggregate's index in `AGGREGATES`, and the numeric value that it assigns to each value."""
        values = self.values[parent.attribute]
        if parent.value is not None and parent.value not in values:
            raise self.schema.source.build_error(
                parent.position,
                f"{parent.attribute} is never {parent.value!r}.{format_suggestion(parent.value, values)}",
            )
        numbers = [to_number(value) if parent.value is None else value == parent.value for value in values]
        return AGGREGATES.index(parent.aggregate), np.array(
            range(len(values)) if None in numbers else numbers, dtype=float
        )

    def count_values(self, parent: Parent) -> int:
        """Return the number of values of `parent`. If it is optional, the last value means that it reaches no row."""
        return MAX_COUNT + 1 if parent.aggregate == "count" else len(self.values[parent.attribute]) + parent.optional
