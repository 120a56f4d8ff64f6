"""Reads a graph with the labels and the features of its nodes."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from foreknow.data.cells import to_text
from foreknow.data.examples import Example, Examples
from foreknow.data.facts import Facts
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option, warn
from foreknow.graph.entity_index import EntityIndex
from foreknow.io.graphs import read_graph
from foreknow.logic.rules.parser import to_rule_source
from foreknow.logic.rules.syntax import RuleSource
from foreknow.tasks.node_classification.config import NodeClassificationConfig
from foreknow.tasks.node_classification.features import NodeFeatureEncoder, NodeFeatures, expand_vectors
from foreknow.tasks.node_classification.tables import NodeRowReader, NodeTable, check_same_features, index_nodes
from foreknow.tasks.supervised.class_schema import ROW_ID_COLUMN_PATTERN, ClassSchema

logger = logging.getLogger("foreknow.training")


class NodeLabels(NamedTuple):
    nodes: np.ndarray
    """Distinct node indices, `(examples,)`."""
    targets: np.ndarray
    """Class indices `(examples,)`, or flags `(examples, labels)` with `IGNORE_INDEX` for an unknown one."""

    def select_rows(self, rows: np.ndarray | slice) -> "NodeLabels":
        return NodeLabels(self.nodes[rows], self.targets[rows])


@dataclass(frozen=True, eq=False)
class NodeClassificationDataset:
    schema: ClassSchema
    facts: Facts
    """The graph. Its entities include the nodes that only a table names."""
    encoder: NodeFeatureEncoder
    features: NodeFeatures
    nodes_with_features: np.ndarray
    labelled_table: NodeTable
    """The row of each of `labels`."""
    labels: NodeLabels
    dev_labels: NodeLabels
    rule_source: RuleSource


def _encode_labels(schema: ClassSchema, table: NodeTable, nodes: Sequence[int]) -> tuple[NodeTable, NodeLabels]:
    """Return the first labelled row of each node, and its targets."""
    first_rows: dict[int, int] = {}
    for index, (node, row) in enumerate(zip(nodes, table.rows)):
        if (label := schema.get_label(row)) is None:
            continue
        first_row = table.rows[first_rows.setdefault(node, index)]
        if schema.get_label(first_row) != label:
            raise DataError(
                f"{row.source_location}: {table.node_names[index]!r} has another label at "
                f"{first_row.source_location}. Put several in one cell, as a|b."
            )
    if not first_rows:
        raise DataError(f"{table.name} has no labelled node.")
    table = table.select_rows(list(first_rows.values()))
    targets = np.stack([schema.encode_target(row) for row in table.rows]).astype(np.int64)
    return table, NodeLabels(np.array(list(first_rows)), targets)


def _warn_about_leaked_labels(schema: ClassSchema, facts: Facts, labels: NodeLabels) -> None:
    """Warn if one relation links most training nodes to an entity with the name of their label."""
    if schema.is_multilabel:
        rows, class_indices = np.nonzero(labels.targets == 1)
    else:
        rows = np.flatnonzero(labels.targets >= 0)
        class_indices = labels.targets[rows]
    entity_index = EntityIndex(facts.entities, facts.aliases)
    label_entities = np.array([entity_index.find_index(name) for name in schema.names])[class_indices]
    key_base = len(facts.entities) + 1
    subjects, relations, objects = facts.triples.T
    is_label_fact = np.isin(subjects * key_base + objects, labels.nodes[rows] * key_base + label_entities)
    for relation, count in Counter(relations[is_label_fact].tolist()).most_common(1):
        if count > len(rows) / 2:
            warn(
                f"The relation {facts.relations[relation]!r} states {count:,} of the {len(rows):,} labels, "
                "so they leak into the graph. Remove it, unless new nodes will have it too."
            )


def _merge_feature_rows(
    tables: Sequence[NodeTable], nodes_by_table: Sequence[Sequence[int]], label_columns: Sequence[str]
) -> dict[int, Example]:
    """Return the non-blank feature cells of each node that has any, from all tables."""
    merged: dict[int, Example] = {}
    for table, nodes in zip(tables, nodes_by_table):
        columns = [
            name for name in table.columns if name not in label_columns and not ROW_ID_COLUMN_PATTERN.fullmatch(name)
        ]
        if not columns:
            continue
        for node, (values, location) in zip(nodes, table.rows):
            expanded = expand_vectors({name: values[name] for name in columns})
            if cells := {name: cell for name, cell in expanded.items() if to_text(cell)}:
                merged_row = merged.setdefault(node, Example({}, location))
                check_same_features(merged_row, Example(cells, location), cells)
                merged_row.values.update(cells)
    return merged


def _encode_features(rows_by_node: dict[int, Example], node_count: int) -> tuple[NodeFeatureEncoder, NodeFeatures]:
    """Fit an encoder, and return it with the features of all nodes. Those of a node without a row are 0."""
    blank_cells = dict.fromkeys((name for row in rows_by_node.values() for name in row.values), "")
    rows = [Example(blank_cells | values, location) for values, location in rows_by_node.values()]
    encoder = NodeFeatureEncoder.from_rows(list(blank_cells), rows)
    encoded = encoder.encode_rows(rows)
    zeros = NodeFeatures(encoded.dense[:0], encoded.sparse[:0]).resize_rows(node_count)
    return encoder, zeros.replace_rows(list(rows_by_node), encoded)


def _exclude_training_nodes(dev_labels: NodeLabels, labels: NodeLabels, dev_name: str, data_name: str) -> NodeLabels:
    is_training_node = np.isin(dev_labels.nodes, labels.nodes)
    if is_training_node.all():
        raise DataError(f"Every node of {dev_name} is in {data_name} too. {format_option('dev')} needs other nodes.")
    if is_training_node.any():
        logger.info("Validating without the %d nodes of %s that are training nodes.", is_training_node.sum(), dev_name)
    return dev_labels.select_rows(~is_training_node)


def read_node_dataset(data: Data, config: NodeClassificationConfig) -> NodeClassificationDataset:
    """Read the graph and all tables. Any table may hold features, but only `data` gives labels to train on."""
    if data is None or config.facts is None:
        raise DataError(f"nodes needs a table of nodes and their labels, and the graph as {format_option('facts')}.")
    facts = read_graph(config.facts, config.key)
    entity_index = EntityIndex(facts.entities, facts.aliases)
    table = NodeRowReader(data, entity_index, config.label).build_table()
    label_columns = list(config.label) or [table.find_label_column()]
    examples = Examples(table.name, table.columns, lambda: iter(table.rows))
    examples.require_columns(label_columns, "training")
    schema = ClassSchema.from_labels(examples, label_columns, config.classes)

    tables = [table]
    for source, second_column in ((config.dev, None), (config.features, "features"), (config.unlabelled, "features")):
        if source is not None:
            tables.append(NodeRowReader(source, entity_index, label_columns, second_column).build_table())
    new_nodes: dict[str, int] = {}
    nodes_by_table = [index_nodes(entry, entity_index, new_nodes) for entry in tables]
    facts = replace(facts, entities=[*facts.entities, *new_nodes])
    feature_rows = _merge_feature_rows(tables, nodes_by_table, label_columns)
    encoder, features = _encode_features(feature_rows, len(facts.entities))

    labelled_table, labels = _encode_labels(schema, table, nodes_by_table[0])
    dev_labels = labels.select_rows(slice(0))
    if config.dev is not None:
        _, dev_labels = _encode_labels(schema, tables[1], nodes_by_table[1])
        dev_labels = _exclude_training_nodes(dev_labels, labels, tables[1].name, table.name)
    _warn_about_leaked_labels(schema, facts, labels)
    return NodeClassificationDataset(
        schema=schema,
        facts=facts,
        encoder=encoder,
        features=features,
        nodes_with_features=np.array(list(feature_rows) if encoder.columns else [], dtype=np.int64),
        labelled_table=labelled_table,
        labels=labels,
        dev_labels=dev_labels,
        rule_source=to_rule_source(config.rules),
    )
