"""Reads tables with a row for each node."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, starmap
from typing import NamedTuple

from foreknow.data.cells import to_number, to_text
from foreknow.data.examples import Example, Examples
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_count, format_option, format_truncated, warn
from foreknow.graph.entity_index import ABSENT, EntityIndex
from foreknow.io.examples import RECORD_SUFFIXES, is_path, read_examples
from foreknow.io.fact_rows import Row, find_first_table_row, read_raw_rows
from foreknow.io.text import get_suffix

_NODE_COLUMNS = ("node", "entity", "id", "name", "node_id")
_LABEL_COLUMNS = ("label", "labels", "class", "category")
_SAMPLE_SIZE = 200
_HEADERLESS_COLUMN_COUNT = 2


class NodeTable(NamedTuple):
    name: str
    columns: list[str]
    """All columns except the one that names the node."""
    node_names: list[str]
    rows: list[Example]

    def select_rows(self, indices: Sequence[int]) -> "NodeTable":
        node_names = [self.node_names[index] for index in indices]
        return self._replace(node_names=node_names, rows=[self.rows[index] for index in indices])

    def find_label_column(self) -> str:
        """Return the column with a conventional name, or else the only one that starts with "label" or at all."""
        conventional = [name for name in _LABEL_COLUMNS if name in self.columns]
        candidates = conventional[:1] or [name for name in self.columns if name.lower().startswith("label")]
        candidates = candidates or self.columns
        if len(candidates) != 1:
            raise DataError(
                f"{self.name} has no column 'label', only {format_truncated(['the nodes', *self.columns])}. "
                f"Name it with {format_option('label')}."
            )
        return candidates[0]


def check_same_features(earlier: Example, later: Example, columns: Iterable[str]) -> None:
    """Raise `DataError` if two rows of one node have different values in one of `columns`."""
    for column in columns:
        old, new = (to_text(row.values.get(column)).strip() for row in (earlier, later))
        if old and new and old != new and (to_number(old) is None or to_number(old) != to_number(new)):
            raise DataError(
                f"{later.source_location}: {column!r} is {new!r:.40}, but {old!r:.40} for the same node at "
                f"{earlier.source_location}. A node has one value for each feature."
            )


def _is_data_row(row: Row, body: Sequence[Sequence[str]], entity_index: EntityIndex) -> bool:
    """Return whether the first row is data, even if its node has no edges and so is not in `entity_index`."""
    (node, *other_cells), location = row
    if node.casefold() in _NODE_COLUMNS or not node:
        return False
    if entity_index.find_index(node) != ABSENT:
        return True
    known_nodes = [cells[0] for cells in body if entity_index.find_index(cells[0]) != ABSENT]
    if not known_nodes or len(other_cells) > 1:
        return False
    has_known_pattern = re.sub(r"\d+", "0", node) in {re.sub(r"\d+", "0", name) for name in known_nodes}
    if has_known_pattern or (other_cells and any(cells[1:] == other_cells for cells in body)):
        return True
    if not other_cells and not set(re.split(r"[\W_]+", node.casefold())) & set(_NODE_COLUMNS):
        raise DataError(f"{location}: {node!r} may be a header or a node that the graph lacks. Use the header 'node'.")
    return False


def _open_examples(data: Data, entity_index: EntityIndex, known_columns: Sequence[str], second_column: str) -> Examples:
    """Open a table. A file of one or two columns needs no header, and may separate its cells with a space."""
    if not is_path(data) or get_suffix(data) in RECORD_SUFFIXES:
        return read_examples(data, known_columns, known_columns)
    rows, is_space_separated = read_raw_rows(data, _HEADERLESS_COLUMN_COUNT)
    sample = list(islice(rows, _SAMPLE_SIZE)) or [([""], "")]
    start = find_first_table_row([cells for cells, _ in sample], _HEADERLESS_COLUMN_COUNT)
    first_cells, first_location = sample[start]
    is_one_name_per_line = is_space_separated and entity_index.find_index(" ".join(first_cells)) != ABSENT
    if is_one_name_per_line:
        first_cells = [" ".join(first_cells)]
        is_space_separated = False
    has_known_column = {name.casefold() for name in known_columns} & set(map(str.casefold, first_cells[1:]))
    body = [cells for cells, _ in sample[start + 1 :]]
    has_header = has_known_column or not _is_data_row((first_cells, first_location), body, entity_index)
    if has_header and not is_space_separated:
        return read_examples(data, known_columns, known_columns)
    columns = list(map(str.lower, first_cells)) if has_header else ["node", second_column][: len(first_cells)]

    def build_example(cells: list[str], location: str) -> Example:
        cells = [" ".join(cells)] if is_one_name_per_line else cells
        if len(cells) != len(columns):
            raise DataError(
                f"{location}: this row has {format_count(len(cells), 'cell')}. Add a header that names the columns."
            )
        return Example(dict(zip(columns, cells)), location)

    def iterate_examples() -> Iterator[Example]:
        raw_rows, _ = read_raw_rows(data, _HEADERLESS_COLUMN_COUNT)
        return starmap(build_example, islice(raw_rows, 1 if has_header else 0, None))

    return Examples(str(data), columns, iterate_examples)


class NodeRowReader:
    """Yields `(node name, row)` for each row of a table, any number of times.

    The nodes are in the column "node", or else in the column that names the most entities of the graph.

    Args:
        data: A table, or a list of node names or of `(node, value)` pairs.
        entity_index: The graph's entities.
        label_columns: Columns that cannot be the column of nodes.
        second_column: The name of the second column if there is no header; by default that of the labels.
    """

    def __init__(
        self, data: Data, entity_index: EntityIndex, label_columns: Sequence[str] = (), second_column: str | None = None
    ) -> None:
        second_column = second_column or next(iter(label_columns), "label")
        if isinstance(data, list | tuple) and not any(isinstance(row, dict) for row in data):
            data = [dict(zip(("node", second_column), row if isinstance(row, list | tuple) else [row])) for row in data]
        reserved = [*_LABEL_COLUMNS, *label_columns]
        self.examples = _open_examples(data, entity_index, [*_NODE_COLUMNS, *reserved], second_column)
        sample = list(islice(self.examples, _SAMPLE_SIZE))
        if not sample:
            raise DataError(f"{self.examples.name} has no rows.")

        def count_entities(column: str) -> int:
            return len({entity_index.find_index(to_text(row.values[column]).strip()) for row in sample} - {ABSENT})

        candidates = [name for name in self.examples.columns if name not in reserved]
        if not candidates:
            raise DataError(f"{self.examples.name} has no column 'node'.")
        candidates.sort(key=lambda name: name not in _NODE_COLUMNS)
        self._node_column = "node" if "node" in candidates else max(candidates, key=count_entities)

    def __iter__(self) -> Iterator[tuple[str, Example]]:
        for row in self.examples:
            node_name = to_text(row.values[self._node_column]).strip()
            if not node_name:
                raise DataError(f"{row.source_location}: the node, in the column {self._node_column!r}, is blank.")
            yield node_name, row

    def build_table(self, rows: Iterable[tuple[str, Example]] | None = None) -> NodeTable:
        """Collect some of the `(node name, row)` pairs; by default all."""
        node_names, examples = map(list, zip(*(self if rows is None else rows)))
        columns = [name for name in self.examples.columns if name != self._node_column]
        return NodeTable(self.examples.name, columns, node_names, examples)


def index_nodes(
    table: NodeTable, entity_index: EntityIndex, new_nodes: dict[str, int], max_new_fraction: float = 0.999
) -> list[int]:
    """Return the index of each row's node.

    Args:
        table: The rows.
        entity_index: The graph's entities.
        new_nodes: The nodes that the graph lacks, indexed after its own. Further ones are added, with a warning.
        max_new_fraction: If a larger fraction of the rows has such further nodes, `DataError` is raised.
    """
    indices = list(map(entity_index.find_index, table.node_names))
    new_rows = [row for row, name in enumerate(table.node_names) if indices[row] == ABSENT and name not in new_nodes]
    if new_rows:
        names = entity_index.format_nearest_names(list(dict.fromkeys(table.node_names[row] for row in new_rows)))
        if len(new_rows) > max_new_fraction * len(indices):
            location = table.rows[0].source_location
            raise DataError(f"{location}: the graph lacks {len(new_rows):,} of these {len(indices):,} nodes:{names}")
        location = table.rows[new_rows[0]].source_location
        warn(f"{location}: the graph lacks {format_count(len(new_rows), 'node')}, which will have no edges:{names}")
    return [
        new_nodes.setdefault(name, len(entity_index.names) + len(new_nodes)) if index == ABSENT else index
        for name, index in zip(table.node_names, indices)
    ]
