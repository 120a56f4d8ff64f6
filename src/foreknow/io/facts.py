"""Facts from tables, RDF and SQLite."""

from collections.abc import Iterable, Sequence

from foreknow.data.cells import to_name_list
from foreknow.data.facts import Facts
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option, format_suggestion, format_truncated
from foreknow.io.examples import is_path, list_sources
from foreknow.io.fact_tables import read_fact_table
from foreknow.io.rdf import RDF_SUFFIXES, read_rdf
from foreknow.io.sqlite import SQLITE_SUFFIXES, read_sqlite
from foreknow.io.text import get_suffix


def _read_source(source: Data, keys: Sequence[str], allow_edges: bool) -> tuple[Facts, Sequence[str]]:
    """Return the facts, and the columns that `keys` can refer to."""
    if isinstance(source, Facts):
        return source, keys
    if is_path(source) and get_suffix(source) in RDF_SUFFIXES:
        return read_rdf(source), ()
    if is_path(source) and get_suffix(source) in SQLITE_SUFFIXES:
        return read_sqlite(source, keys)
    return read_fact_table(source, keys, allow_edges)


def check_keys(key: str | Sequence[str], columns: Sequence[str]) -> None:
    """Raise `DataError` unless each key is one of `columns`, in any letter case."""
    known_columns = {column.casefold() for column in columns}
    for name in to_name_list(key):
        if name.casefold() not in known_columns:
            if columns:
                hint = f"The columns are: {format_truncated(columns)}.{format_suggestion(name, columns, 0.5)}"
            else:
                hint = f"Remove {format_option('key')}."
            raise DataError(f"{format_option('key')} {name!r} is not a column of any table of facts. {hint}")


def read_fact_sources(inputs: Iterable[Data], key: str | Sequence[str], allow_edges: bool) -> list[Facts]:
    """Read each of `inputs`, which may itself be a list of paths. Every row is a fact, even under `alias`."""
    results = []
    columns: dict[str, None] = {}
    for data in inputs:
        parts = []
        for source in list_sources(data):
            facts, source_columns = _read_source(source, to_name_list(key), allow_edges)
            if not facts.entities and not isinstance(source, Facts):
                raise DataError(f"{source if is_path(source) else 'The data'} holds no facts.")
            parts.append(facts)
            columns.update(dict.fromkeys(source_columns))
        results.append(Facts.merge(parts))
    check_keys(key, list(columns))
    return results


def read_facts(data: Data, key: str | Sequence[str] = ()) -> Facts:
    """Read a path, a DataFrame, a list of triples or of dicts, or a list of paths.

    `key` names the column that identifies the entity of each row in a wide table; several serve several tables.
    A relation called `alias`, `synonym` or the like gives an alias and not a fact.
    """
    return data if isinstance(data, Facts) else read_fact_sources([data], key, allow_edges=False)[0].extract_aliases()
