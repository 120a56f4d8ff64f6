"""Facts from RDF, under names that people would use."""

import gzip
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from foreknow.data.facts import RELATIVE_IRI_BASE, Facts
from foreknow.data.sources import PathLike
from foreknow.errors import DataError
from foreknow.io.extras import import_extra
from foreknow.io.text import get_suffix

RDF_SUFFIXES = (".nt", ".ttl", ".rdf", ".owl", ".nq", ".trig", ".n3", ".jsonld")
_LABELS = ("http://www.w3.org/2000/01/rdf-schema#label", "http://www.w3.org/2004/02/skos/core#prefLabel")
_ALTERNATIVE_LABEL = "http://www.w3.org/2004/02/skos/core#altLabel"
_BLANK_PREFIX = "_:"
_GENERATED_BLANK_ID = re.compile(r"_:[0-9a-f]{24,32}")
"""pyoxigraph gives an anonymous blank node a random 128-bit identifier."""


class _Statement(NamedTuple):
    subject: str
    predicate: str
    target: str
    language: str | None
    """None if `target` is a node, and "" if it is a literal without a language tag."""


def _parse_statements(path: PathLike) -> list[_Statement]:
    rdf = import_extra("pyoxigraph", "formats", f"Reading {path}")
    rdf_format = rdf.RdfFormat.from_extension(get_suffix(path)[1:].replace("owl", "rdf"))
    base_iri = f"{RELATIVE_IRI_BASE}{Path(path).stem.encode().hex()}/"
    statements = []
    try:
        with (gzip.open if str(path).lower().endswith(".gz") else open)(path, "rb") as file:
            content = file.read().removeprefix(b"\xef\xbb\xbf")
        for subject, predicate, target, _ in rdf.parse(content, rdf_format, base_iri=base_iri, lenient=True):
            if isinstance(target, rdf.Triple):
                raise DataError(f"{path}: RDF 1.2 triple terms are not supported: {target}. Remove the annotations.")
            subject_id, target_id = (_BLANK_PREFIX * isinstance(t, rdf.BlankNode) + t.value for t in (subject, target))
            language = (target.language or "") if isinstance(target, rdf.Literal) else None
            statements.append(_Statement(subject_id, predicate.value, target_id, language))
    except SyntaxError as error:
        raise DataError(f"{path}, line {error.lineno or 1}: this is not valid RDF. {error.msg}") from None
    except (OSError, EOFError) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    return list(dict.fromkeys(statements))


def _hash_strings(strings: Iterable[str]) -> str:
    return hashlib.sha256(ascii(sorted(strings)).encode()).hexdigest()[:16]


def _assign_blank_node_names(statements: Sequence[_Statement]) -> dict[str, str]:
    """Name each blank node by a hash of its statements and of its connected component of blank nodes.

    The names are equal on each read, and differ between files unless the content is equal. Ties are numbered in
    file order. RDFC-1.0 is not used: it takes exponential time on symmetric graphs, and numbers each file from 0.
    """
    descriptions: dict[str, list[str]] = defaultdict(list)
    neighbors: dict[str, list[str]] = defaultdict(list)
    for subject, predicate, target, language in statements:
        is_subject_blank = subject.startswith(_BLANK_PREFIX)
        is_target_blank = language is None and target.startswith(_BLANK_PREFIX)
        if is_subject_blank:
            descriptions[subject].append(f"out {predicate} {language} {'' if is_target_blank else target}")
        if is_target_blank:
            descriptions[target].append(f"in {predicate} {'' if is_subject_blank else subject}")
        if is_subject_blank and is_target_blank:
            neighbors[subject].append(target)
            neighbors[target].append(subject)
    node_hashes = {node: _hash_strings(description) for node, description in descriptions.items()}
    component_hashes: dict[str, str] = {}
    names = {}
    counts: Counter[str] = Counter()
    for node, node_hash in node_hashes.items():
        if node not in component_hashes:
            component = {node}
            pending = [node]
            while pending:
                unvisited = set(neighbors[pending.pop()]) - component
                component |= unvisited
                pending += unvisited
            component_hashes |= dict.fromkeys(component, _hash_strings(map(node_hashes.__getitem__, component)))
        name = _BLANK_PREFIX + _hash_strings([node_hash + component_hashes[node]])
        counts[name] += 1
        names[node] = name if counts[name] == 1 else f"{name}-{counts[name]}"
    return names


def _choose_names(nodes: Iterable[str], labels: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return each node's unique name, and its label or local name. Nodes that share the latter keep their IRIs."""
    short_names = {iri: labels.get(iri) or unquote(re.split(r"[/#]", iri.rstrip("/#"))[-1]) for iri in nodes}
    counts = Counter(short_names.values())
    return {iri: name if counts[name] == 1 else iri for iri, name in short_names.items()}, short_names


def read_rdf(path: PathLike) -> Facts:
    """Labels become names and aliases, English ones first. Every IRI is an alias of its entity."""
    statements = _parse_statements(path)
    blank_names = _assign_blank_node_names(statements)
    facts: list[_Statement] = []
    labels: list[_Statement] = []
    for subject, predicate, target, language in statements:
        target = blank_names.get(target, target) if language is None else target.strip()
        is_label = language is not None and predicate in (*_LABELS, _ALTERNATIVE_LABEL)
        if target:
            (labels if is_label else facts).append(
                _Statement(blank_names.get(subject, subject), predicate, target, language)
            )
    preferred_labels: dict[str, str] = {}
    for label in sorted(labels, key=lambda label: not (label.language or "en").startswith("en")):
        if label.predicate in _LABELS:
            preferred_labels.setdefault(label.subject, label.target)
    nodes = (node for fact in facts for node in (fact.subject, fact.target)[: 1 + (fact.language is None)])
    names, short_names = _choose_names(dict.fromkeys(nodes), preferred_labels)
    relations, _ = _choose_names(dict.fromkeys(fact.predicate for fact in facts), preferred_labels)
    aliases = [
        *short_names.items(),
        *((label.subject, label.target) for label in labels),
        *(
            (name, node.removeprefix(_BLANK_PREFIX))
            for node, name in blank_names.items()
            if not _GENERATED_BLANK_ID.fullmatch(node)
        ),
    ]
    return Facts.from_triples(
        ((names[s], relations[p], names[o] if language is None else o) for s, p, o, language in facts),
        [
            *((name, iri) for iri, name in names.items() if not iri.startswith(_BLANK_PREFIX)),
            *((names[node], alias) for node, alias in aliases if names.get(node, alias) != alias),
        ],
    )
