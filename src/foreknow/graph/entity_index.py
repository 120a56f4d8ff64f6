"""Resolves a name to the index of an entity or relation."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from foreknow.data.cells import normalize_text
from foreknow.data.facts import Facts
from foreknow.errors import format_suggestion

ABSENT = -1


def _normalize_key(name: str) -> str:
    return re.sub(r"(?<=\d)\.0$", "", normalize_text(name.replace("_", " ")).removeprefix("<").removesuffix(">"))


def _index_unique_names(pairs: Iterable[tuple[int, str]]) -> dict[str, int]:
    """Map each name to its index, or to `ABSENT` if it has several."""
    indices: dict[str, int] = {}
    for index, name in pairs:
        indices[name] = index if indices.get(name, index) == index else ABSENT
    return indices


class EntityIndex:
    """Matches a name exactly, then as an alias, then ignoring letter case and spacing if that is unambiguous."""

    def __init__(self, names: Sequence[str], aliases: Sequence[tuple[int, str]] = ()) -> None:
        self.names = names
        self._aliases = aliases
        self._by_name = _index_unique_names(aliases) | {name: index for index, name in enumerate(names)}

    @cached_property
    def _by_normalized_name(self) -> dict[str, int]:
        return _index_unique_names(
            (index, _normalize_key(name)) for index, name in (*enumerate(self.names), *self._aliases)
        )

    def find_index(self, name: str) -> int:
        """Return the index of `name`, or `ABSENT`."""
        return (
            self._by_name[name] if name in self._by_name else self._by_normalized_name.get(_normalize_key(name), ABSENT)
        )

    def format_nearest_names(self, names: Sequence[str], max_count: int = 3) -> str:
        """Return a line for each of the first `max_count` names, with the most similar known name."""
        remainder = f"\n  and {len(names) - max_count:,} more" if len(names) > max_count else ""
        return (
            "".join(f"\n  {name!r}.{format_suggestion(name, self._by_name)}" for name in names[:max_count]) + remainder
        )


def reindex_triples(facts: Facts, entities: EntityIndex, relations: EntityIndex) -> np.ndarray:
    """Return `facts.triples` in another graph's indices, or `ABSENT`. A matching IRI overrides a matching name."""
    entity_indices = np.array([entities.find_index(name) for name in facts.entities], dtype=np.int64)
    for index, alias in facts.aliases:
        if "://" in alias and (match := entities.find_index(alias)) != ABSENT:
            entity_indices[index] = match
    relation_indices = np.array([relations.find_index(name) for name in facts.relations], dtype=np.int64)
    return np.stack(
        [table[column] for table, column in zip((entity_indices, relation_indices, entity_indices), facts.triples.T)],
        axis=1,
    )
