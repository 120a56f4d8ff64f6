"""Graphs as facts or as edge lists, and queries about them."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

from foreknow.data.facts import Facts, Triple
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_count
from foreknow.io.examples import is_path
from foreknow.io.fact_headers import find_edge_type_columns, find_roles, normalize_column
from foreknow.io.fact_rows import SAMPLE_SIZE, find_first_table_row, read_raw_rows
from foreknow.io.facts import read_fact_sources, read_facts
from foreknow.io.rdf import RDF_SUFFIXES
from foreknow.io.sqlite import SQLITE_SUFFIXES
from foreknow.io.text import get_suffix


def read_edges(data: Data, key: str | Sequence[str] = ()) -> Facts:
    """Read facts, or rows of two nodes and an optional weight. Every row is a fact, unless its weight is 0."""
    return read_fact_sources([data], key, allow_edges=True)[0]


def read_graph(data: Data, key: str | Sequence[str] = ()) -> Facts:
    """As `read_edges`, but an `alias` row whose object is no other entity gives an alias and not a fact."""
    facts = read_edges(data, key)
    return facts.extract_aliases(facts.find_alias_rows())


def _find_query_columns(header: Sequence[str]) -> list[int | None] | None:
    """Return the columns of subject, relation and object, or None if the row is a query."""
    subject, relation, target = find_roles(header)
    if relation is None and subject is not None and target is not None:
        relation = next(iter(find_edge_type_columns(header)), None)
    if relation is None or "?" in header:
        return None
    if subject is None and target is None:
        is_named = len(header) == 3 and all(header) and normalize_column(header[1]) in ("relation", "predicate")
        return [0, 1, 2] if is_named else None
    unnamed = next(
        (
            index
            for index in range(3)
            if len(header) == 3 and header[index] and index not in (subject, relation, target)
        ),
        None,
    )
    return [unnamed if subject is None else subject, relation, unnamed if target is None else target]


def read_queries(data: Data) -> Iterator[tuple[Triple, str]]:
    """Yield each query with its location. A missing end is "", which a file writes as `?`, a blank or no column."""
    if isinstance(data, Facts) or (is_path(data) and get_suffix(data) in (*RDF_SUFFIXES, *SQLITE_SUFFIXES)):
        facts = read_facts(data)
        yield from ((facts[index], f"fact {index + 1}") for index in range(len(facts)))
        return
    rows, _ = read_raw_rows(data, 3)
    if not (sample := list(islice(rows, SAMPLE_SIZE))):
        return
    start = find_first_table_row([cells for cells, _ in sample], 3)
    columns = _find_query_columns(sample[start][0])
    if columns is None:
        start = 0
        columns = _find_query_columns(sample[0][0])
    for cells, location in chain(sample[start + 1 :] if columns else sample, rows):
        values = (
            cells[index].strip() if index is not None and index < len(cells) else "" for index in columns or range(3)
        )
        subject, relation, target = ("" if value == "?" else value for value in values)
        if not (relation and (subject or target)) or (not columns and any(cells[3:])):
            raise DataError(
                f"{location}: a query is a relation with a subject or an object, as in 'Ann, parent, ?', "
                f"but this row has {format_count(len(cells), 'cell')}: {cells!r:.80}."
            )
        yield (subject, relation, target), location
