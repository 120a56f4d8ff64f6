"""Derives the hierarchy of a classifier's labels, and its hard rules, from a taxonomy or a concept graph."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from foreknow.data.cells import to_name_list
from foreknow.data.examples import Example
from foreknow.data.facts import Facts
from foreknow.data.taxonomy import Taxonomy, get_lineage
from foreknow.errors import DataError, format_count, format_option, format_suggestion, format_truncated, warn
from foreknow.graph.entity_index import ABSENT, EntityIndex
from foreknow.tasks.classification.schema import ClassificationSchema

_MAX_LISTED_LABELS = 8


def apply_taxonomy(
    schema: ClassificationSchema, taxonomy: Taxonomy, examples: Iterable[Example]
) -> ClassificationSchema:
    """Add a taxonomy to a schema that has all its labels as outputs.

    In a multilabel schema each label implies its ancestors. Otherwise the classes are the leaves, and the inner
    labels that an example has.
    """
    parents = taxonomy.parents
    used_labels = set()
    for example in examples:
        for label in to_name_list(schema.get_label(example)):
            if label not in parents:
                suggestion = format_suggestion(label, parents)
                raise DataError(f"{example.source_location}: {label!r} is not in {taxonomy.name}.{suggestion}")
            used_labels.add(label)
    if schema.is_multilabel:
        ancestors = {label: get_lineage(parents, label)[1:] for label, parent in parents.items() if parent}
        return replace(schema, ancestors=ancestors, parents=parents)
    unused_inner_labels = set(parents.values()) - used_labels
    return replace(schema, names=[name for name in schema.names if name not in unused_inner_labels], parents=parents)


def check_labels_in_graph(facts: Facts, labels: Sequence[str]) -> None:
    """Warn about labels that are not entities of the graph, and raise `DataError` if none is."""
    entity_index = EntityIndex(facts.entities, facts.aliases)
    absent = [label for label in labels if entity_index.find_index(label) == ABSENT]
    if len(absent) == len(labels):
        raise DataError(f"The graph has none of the labels:{entity_index.format_nearest_names(absent)}")
    if absent:
        suggestions = entity_index.format_nearest_names(absent, _MAX_LISTED_LABELS)
        warn(f"The graph lacks {format_count(len(absent), 'label')}:{suggestions}")


def find_label_ancestors(facts: Facts, relations: Sequence[str], labels: Sequence[str]) -> dict[str, list[str]]:
    """Return, for each label that has any, the labels that it reaches along `relations` through any concepts."""
    relation_index = EntityIndex(facts.relations)
    if absent := [name for name in relations if relation_index.find_index(name) == ABSENT]:
        raise DataError(f"The graph has no such relation:{relation_index.format_nearest_names(absent)}")
    is_selected = np.isin(facts.triples[:, 1], list(map(relation_index.find_index, relations)))
    children, _, parents = facts.triples[is_selected].T
    entity_count = len(facts.entities)
    adjacency = sparse.csr_array((np.ones(len(children)), (children, parents)), shape=(entity_count, entity_count))
    entity_index = EntityIndex(facts.entities, facts.aliases)
    label_by_node = {node: label for label in labels if (node := entity_index.find_index(label)) != ABSENT}
    reachable = {
        label: breadth_first_order(adjacency, node, return_predecessors=False)[1:].tolist()
        for node, label in label_by_node.items()
    }
    ancestors = {
        label: reached_labels
        for label, nodes in reachable.items()
        if (reached_labels := [label_by_node[node] for node in nodes if node in label_by_node])
    }
    if not ancestors:
        message = f"No path of {' or '.join(relations)} leads from one label to another."
        if parent_concepts := list(dict.fromkeys(facts.entities[nodes[0]] for nodes in reachable.values() if nodes)):
            message += (
                f" To predict a concept above them too, name it with {format_option('classes')}: "
                f"{format_truncated(parent_concepts)}."
            )
        raise DataError(message)
    return ancestors


def format_hierarchy_rules(ancestors: dict[str, list[str]]) -> str:
    """Return the rules `label -> ancestor` that do not follow by transitivity. Labels on a cycle imply each other."""
    lines = []
    for label, label_ancestors in ancestors.items():
        indirect = {
            higher
            for lower in label_ancestors
            if label not in ancestors.get(lower, ())
            for higher in ancestors.get(lower, ())
            if lower not in ancestors.get(higher, ())
        }
        lines += [f"`{label}` -> `{ancestor}`" for ancestor in label_ancestors if ancestor not in indirect]
    return "\n".join(lines)
