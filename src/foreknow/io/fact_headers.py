"""Which columns of a header hold the subject, the relation and the object."""

import re
from collections.abc import Sequence
from typing import NamedTuple

SUBJECT, RELATION, OBJECT = range(3)
ROLE_NAMES = (
    ("subject", "head", "source", "from", "subj", "src", "start", "entity1", "node1", "entity", "s", "h"),
    ("relation", "predicate", "property", "attribute", "relationship", "edge", "rel", "pred", "p", "r"),
    (
        "object",
        "tail",
        "target",
        "to",
        "obj",
        "dst",
        "dest",
        "destination",
        "end",
        "entity2",
        "node2",
        "value",
        "o",
        "t",
    ),
)
"""For each role, in order of precedence."""
EDGE_TYPE_NAMES = ("type", "kind", "interaction", "label")
"""Columns that hold the relation only beside a subject and an object column."""
_NODE_SUFFIXES = ("", "name", "label", "node", "entity", "id", "nodeid", "uri", "iri")
_RELATION_SUFFIXES = ("", "type", "name", "label", "id", "uri", "iri")
_RANKS = {
    name + suffix: (role, (name_rank, suffix_rank))
    for role, names in enumerate(ROLE_NAMES)
    for name_rank, name in enumerate(names)
    for suffix_rank, suffix in enumerate(_RELATION_SUFFIXES if role == RELATION else _NODE_SUFFIXES)
    if (len(name) > 1 or not suffix) and name + suffix != "edgeid"
}
NEO4J_FIELD = re.compile(r"(?P<name>[^:]*):(?P<type>\w+(?:\[\])?)(?:\((?P<id_space>[^()]*)\))?(?:\{.*\})?")
"""A header field of `neo4j-admin database import`, as in `personId:ID(Person)` or `born:int`."""
_NEO4J_ROLES = ("START_ID", "TYPE", "END_ID")
_CYPHER_TYPE = re.compile(r"type\(\s*(\w+)\s*\)|(r|rel)\.(?:type|name)", re.IGNORECASE)
_CYPHER_NODE = re.compile(r"\w{1,8}\.(?:name|id|title)|(?:id|elementId)\(\w+\)", re.IGNORECASE)


class ColumnRoles(NamedTuple):
    """Column indices; None for a role that the header does not name."""

    subject: int | None
    relation: int | None
    target: int | None

    @property
    def named_count(self) -> int:
        return 3 - self.count(None)


def normalize_column(name: str) -> str:
    """Remove letter case, separators, and the `?` of a SPARQL variable or the `#` of a commented header."""
    return re.sub(r"[\s_#?-]+", "", name.casefold())


def is_cypher_header(header: Sequence[str]) -> bool:
    return any(map(_CYPHER_TYPE.fullmatch, header)) or (len(header) == 2 and all(map(_CYPHER_NODE.fullmatch, header)))


def _find_cypher_roles(header: Sequence[str]) -> ColumnRoles:
    """The columns of `RETURN a.name, type(r), b.name` are named by their expressions, with the start node first."""
    matches = {index: match for index, name in enumerate(header) if (match := _CYPHER_TYPE.fullmatch(name))}
    prefixes = tuple(f"{match[1] or match[2]}." for match in matches.values())
    nodes = [i for i, name in enumerate(header) if name and i not in matches and not name.startswith(prefixes)]
    relation = next(iter(matches), None)
    if len(nodes) != 2 or len(matches) > 1:
        return ColumnRoles(None, relation, None)
    first_name = re.split(r"[.(]", header[nodes[0]])[0]
    if find_roles([first_name]).target is not None:
        nodes.reverse()
    return ColumnRoles(nodes[0], relation, nodes[1])


def find_roles(header: Sequence[str]) -> ColumnRoles:
    """Return the roles that `header` names. One-letter names count only if all three roles are named."""
    neo4j_types = [match["type"].upper() if (match := NEO4J_FIELD.fullmatch(name)) else "" for name in header]
    if "START_ID" in neo4j_types or "END_ID" in neo4j_types:
        return ColumnRoles(*(neo4j_types.index(name) if name in neo4j_types else None for name in _NEO4J_ROLES))
    if is_cypher_header(header):
        return _find_cypher_roles(header)
    names = list(map(normalize_column, header))
    candidates = sorted((_RANKS[name], index) for index, name in enumerate(names) if name in _RANKS)
    indices = [next((index for (role, _), index in candidates if role == r), None) for r in range(3)]
    if None in indices:
        indices = [index if index is not None and len(names[index]) > 1 else None for index in indices]
    return ColumnRoles(*indices)


def find_edge_type_columns(header: Sequence[str]) -> list[int]:
    names = list(map(normalize_column, header))
    return [names.index(name) for name in EDGE_TYPE_NAMES if name in names]


def qualify_identifier(identifier: str, namespace: str | None) -> str:
    """Prefix a numeric identifier with its table or ID space, since each of those counts from 1."""
    return f"{namespace} {identifier}" if namespace and identifier and not identifier[0].isalpha() else identifier
