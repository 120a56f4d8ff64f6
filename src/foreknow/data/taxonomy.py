"""A hierarchy of labels."""

from collections.abc import Mapping
from typing import NamedTuple


class Taxonomy(NamedTuple):
    """A forest of labels, with optional descriptions."""

    name: str
    """The name of the source, for messages."""
    parents: dict[str, str]
    """The parent of every label. That of a root is empty."""
    descriptions: dict[str, str]


def get_lineage(parents: Mapping[str, str], label: str) -> list[str]:
    """Return `label` followed by its ancestors, nearest first.

    Example:
        >>> get_lineage({"animal": "", "dog": "animal", "pug": "dog"}, "pug")
        ['pug', 'dog', 'animal']
    """
    lineage = [label]
    while parents.get(lineage[-1]) and len(lineage) <= len(parents):
        lineage.append(parents[lineage[-1]])
    return lineage
