"""A trained `nodes` model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, NotRequired, Self, TypedDict

import numpy as np
import torch
from torch import Tensor

from foreknow.data.cells import to_text
from foreknow.data.examples import Example
from foreknow.data.facts import Facts
from foreknow.data.sources import Data, Knowledge
from foreknow.errors import DataError, format_option, format_truncated, warn
from foreknow.evaluation.metrics import Metrics
from foreknow.graph.entity_index import EntityIndex
from foreknow.graph.neighbours import NeighbourIndex
from foreknow.logic.relational.confidences import transfer_confidences
from foreknow.logic.relational.markov import Grounding
from foreknow.logic.rules.parser import to_rule_source
from foreknow.serialization.facts import store_facts
from foreknow.serialization.state import ModelState, Report
from foreknow.tasks.base import Model
from foreknow.tasks.config import EvaluationConfig, PredictionConfig
from foreknow.tasks.node_classification.config import NodeClassificationConfig
from foreknow.tasks.node_classification.dataset import NodeLabels
from foreknow.tasks.node_classification.explanation import NodeExplainer, NodeLabel, NodeLabelChange, SupportingEdges
from foreknow.tasks.node_classification.features import NodeFeatureEncoder, NodeFeatures, expand_vectors
from foreknow.tasks.node_classification.manifest import NodeClassificationManifest
from foreknow.tasks.node_classification.network import LAYER_COUNT, NodeNetwork, build_neighbour_index
from foreknow.tasks.node_classification.tables import NodeRowReader, NodeTable, check_same_features, index_nodes
from foreknow.tasks.node_classification.teacher import NodeBeliefs, NodeTeacher
from foreknow.tasks.supervised.class_schema import ClassSchema
from foreknow.tasks.supervised.predictor import to_json_value
from foreknow.tasks.supervised.scoring import ScoreAccumulator

_INFERENCE_BATCH_SIZE = 50_000
_PROBABILITY_DIGITS = 6
_MAX_UNKNOWN_FRACTION = 0.5
"""A table without features, in which a larger fraction of the nodes is not in the graph, is refused."""


class NodePrediction(TypedDict):
    node: str
    prediction: NodeLabel
    probability: float
    """The marginal of the class or, in a multilabel task, the product of the marginals of all flags."""
    probabilities: NotRequired[list[float]]
    """The marginal of each predicted label, in a multilabel task."""
    approximate: NotRequired[bool]
    """Present, like "converged", if the model has rules."""
    converged: NotRequired[bool]
    explanation: NotRequired[list[NodeLabelChange | SupportingEdges]]
    kept: NotRequired[dict[str, object]]
    """The input cells that `keep` names."""


class NodeScores(NamedTuple):
    with_rules: ScoreAccumulator
    without_rules: ScoreAccumulator
    leaked_count: int
    """The number of labelled rows whose node is a training node."""


def _expand_row(row: Example) -> Example:
    return Example(expand_vectors(row.values), row.source_location)


def _find_copied_columns(reader: NodeRowReader, names: Sequence[str]) -> dict[str, str]:
    """Return the table's column for each of `names`. The reader changes the case of headers that it recognizes."""
    columns = reader.examples.columns
    by_lower_case = {column.casefold(): column for column in columns}
    copied_columns = {name: name if name in columns else by_lower_case.get(name.casefold(), name) for name in names}
    reader.examples.require_columns(list(copied_columns.values()), format_option("keep"))
    return copied_columns


@dataclass(repr=False, eq=False)
class NodeClassificationModel(Model[NodePrediction]):
    """A graph network with its graph, node features, training labels and rules.

    `predict` takes a list of node names, or a table whose rows may also give new nodes or new features. Its memory
    grows with the number of distinct nodes, not with the number of rows. `evaluate` counts training nodes under
    "leaked", and scores them only if the data has no other labelled node.

    Example:
        >>> import foreknow as fk
        >>> edges = [("a", "b"), ("b", "c"), ("c", "d")]
        >>> rules = "forall x, y: linked(x, y) -> label(x) != label(y)"
        >>> model = fk.train("nodes", [("a", "even"), ("b", "odd")], facts=edges, rules=rules, epochs=1)
        >>> [result["prediction"] for result in model.predict(["c", "d"])]
        ['even', 'odd']
    """

    config_class = NodeClassificationConfig

    schema: ClassSchema
    facts: Facts
    encoder: NodeFeatureEncoder
    features: NodeFeatures
    labels: NodeLabels
    network: NodeNetwork
    teacher: NodeTeacher | None = None
    report: Report = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Model nodes: {self.network.architecture.method} on {len(self.facts.entities):,} nodes>"

    @cached_property
    def neighbour_index(self) -> NeighbourIndex:
        return build_neighbour_index(self.network.architecture.method, self.facts)

    @cached_property
    def entity_index(self) -> EntityIndex:
        return EntityIndex(self.facts.entities, self.facts.aliases)

    @cached_property
    def grounding(self) -> Grounding:
        assert self.teacher
        return self.teacher.ground_rules(self.facts, self.labels)

    @torch.no_grad()
    def compute_logits(self, nodes: np.ndarray | None = None) -> Tensor:
        """Return the network's logits `(nodes, labels)` from complete neighborhoods; by default for all nodes."""
        nodes = np.arange(len(self.facts.entities)) if nodes is None else nodes
        distinct_nodes, inverse = np.unique(nodes, return_inverse=True)
        logits = []
        for start in range(0, len(distinct_nodes), _INFERENCE_BATCH_SIZE):
            batch_nodes = distinct_nodes[start : start + _INFERENCE_BATCH_SIZE]
            blocks = self.neighbour_index.sample_blocks(batch_nodes, LAYER_COUNT)
            logits.append(self.network(self.network.prepare_batch(blocks, self.neighbour_index, self.features)).cpu())
        return torch.cat(logits)[inverse]

    def compute_beliefs(self, nodes: np.ndarray) -> tuple[NodeBeliefs, NodeBeliefs]:
        """Return the beliefs about `nodes` with the rules and without them."""
        if not self.teacher:
            beliefs = NodeBeliefs.from_logits(self.schema, self.compute_logits(nodes))
            return beliefs, beliefs
        logits = self.compute_logits()
        beliefs = self.teacher.compute_beliefs(self.grounding, logits).select_nodes(nodes)
        return beliefs, NodeBeliefs.from_logits(self.schema, logits[nodes])

    def _has_features(self, row: Example) -> bool:
        return any(to_text(row.values.get(name)) for name in self.encoder.columns)

    def _add_table(self, table: NodeTable) -> tuple[Self, np.ndarray]:
        """Return a model that has the new nodes and features of `table`, and the index of each row's node in it."""
        rows = list(map(_expand_row, table.rows))
        feature_indices = [index for index, row in enumerate(rows) if self._has_features(row)]
        feature_rows = [rows[index] for index in feature_indices]
        if feature_rows and (missing := [name for name in self.encoder.columns if name not in feature_rows[0].values]):
            raise DataError(
                f"{table.name} has some feature columns but lacks {format_truncated(missing)}. Add those, or remove "
                "all feature columns to use the features from training."
            )
        new_nodes: dict[str, int] = {}
        nodes = np.array(index_nodes(table, self.entity_index, new_nodes, 1 if feature_rows else _MAX_UNKNOWN_FRACTION))
        if not new_nodes and not feature_rows:
            return self, nodes
        facts = replace(self.facts, entities=[*self.facts.entities, *new_nodes])
        features = self.features.resize_rows(len(facts.entities))
        if feature_rows:
            features = features.replace_rows(nodes[feature_indices], self.encoder.encode_rows(feature_rows))
        return replace(self, facts=facts, features=features), nodes

    def _read_distinct_nodes(self, reader: NodeRowReader) -> NodeTable:
        """Return one row for each node name: the last that has features, or else the first."""
        rows: dict[str, Example] = {}
        for name, row in reader:
            if name not in rows:
                rows[name] = row
            elif self._has_features(expanded := _expand_row(row)):
                check_same_features(_expand_row(rows[name]), expanded, self.encoder.columns)
                rows[name] = row
        return reader.build_table(rows.items())

    def _build_prediction(self, name: str, mode: np.ndarray, marginals: np.ndarray) -> NodePrediction:
        is_multilabel = self.schema.is_multilabel
        probability = np.where(mode, marginals, 1 - marginals).prod() if is_multilabel else marginals[mode]
        prediction: NodePrediction = {
            "node": name,
            "prediction": self.schema.decode_mode(mode),
            "probability": float(f"{probability:.{_PROBABILITY_DIGITS}g}"),
        }
        if is_multilabel:
            prediction["probabilities"] = marginals[mode].astype(float).round(_PROBABILITY_DIGITS).tolist()
        return prediction

    def _build_explainer(self) -> NodeExplainer:
        affected_nodes = self.teacher.find_affected_nodes(self.grounding) if self.teacher else []
        return NodeExplainer(self.schema, self.facts, self.labels, affected_nodes)

    def generate_predictions(self, data: Data, config: PredictionConfig) -> Iterator[NodePrediction]:
        reader = NodeRowReader(data, self.entity_index, self.schema.label_columns)
        copied_columns = _find_copied_columns(reader, config.keep)
        table = self._read_distinct_nodes(reader)
        model, nodes = self._add_table(table)
        beliefs, network_beliefs = model.compute_beliefs(nodes)
        modes = beliefs.mode.numpy()
        marginals = beliefs.marginals.numpy()
        explainer = model._build_explainer() if config.explain else None
        row_indices = {name: index for index, name in enumerate(table.node_names)}
        for name, row in reader:
            index = row_indices[name]
            prediction = self._build_prediction(name, modes[index], marginals[index])
            if self.teacher:
                prediction["approximate"] = self.teacher.approximation is not None
                prediction["converged"] = beliefs.has_converged
            if explainer:
                network_label = self.schema.decode_mode(network_beliefs.mode[index].numpy())
                prediction["explanation"] = explainer.explain_node(
                    nodes[index], network_label, prediction["prediction"]
                )
            if copied_columns:
                prediction["kept"] = {
                    key: to_json_value(row.values.get(column)) for key, column in copied_columns.items()
                }
            yield prediction

    def score_table(self, table: NodeTable) -> NodeScores:
        """Score the labelled rows, except those of training nodes unless there are no others."""
        model, nodes = self._add_table(table)
        if missing := [name for name in self.schema.label_columns if name not in table.columns]:
            raise DataError(f"{table.name} lacks the column {missing[0]!r}, which scoring reads.")
        is_labelled = np.array([self.schema.get_label(row) is not None for row in table.rows])
        if not is_labelled.any():
            raise DataError(f"{table.name} has no labelled node to score.")
        is_leaked = is_labelled & np.isin(nodes, self.labels.nodes)
        if (is_leaked == is_labelled).all():
            warn(f"All {is_leaked.sum():,} nodes leak: their labels were trained on, so these are training scores.")
        else:
            table = table.select_rows(np.flatnonzero(~is_leaked).tolist())
            nodes = nodes[~is_leaked]
        scores = NodeScores(ScoreAccumulator(self.schema), ScoreAccumulator(self.schema), int(is_leaked.sum()))
        for accumulator, beliefs in zip((scores.with_rules, scores.without_rules), model.compute_beliefs(nodes)):
            accumulator.add_batch(table.rows, beliefs)
        return scores

    def compute_metrics(self, data: Data, config: EvaluationConfig) -> Metrics:
        scores = self.score_table(NodeRowReader(data, self.entity_index, self.schema.label_columns).build_table())
        metrics: Metrics = {
            **scores.with_rules.compute_metrics(),
            "leaked": scores.leaked_count,
            "examples": len(scores.with_rules.examples),
        }
        if self.teacher:
            metrics["without_rules"] = {**scores.without_rules.compute_metrics(), "leaked": scores.leaked_count}
        return metrics

    def with_rules(self, rules: Knowledge) -> Self:
        old = self.teacher
        approximation = old.approximation if old else "propagation"
        new = NodeTeacher.from_source(to_rule_source(rules), self.schema, self.facts, approximation)
        if new:
            new.confidences = transfer_confidences(new.rules, old.rules if old else [], old.confidences if old else [])
        return replace(self, teacher=new)

    def to_state(self) -> ModelState[NodeClassificationManifest]:
        manifest: NodeClassificationManifest = {
            "schema": self.schema.to_manifest(),
            "network": self.network.architecture.to_manifest(),
            "encoder": self.encoder.to_manifest(),
            "teacher": self.teacher.to_manifest() if self.teacher else None,
        }
        state = ModelState(manifest=manifest, report=self.report)
        state.tensors["network"] = self.network.state_dict()
        state.tensors["features"] = {
            "dense": torch.from_numpy(self.features.dense),
            "sparse_values": torch.from_numpy(self.features.sparse.data),
            "sparse_columns": torch.from_numpy(self.features.sparse.indices),
            "sparse_row_offsets": torch.from_numpy(self.features.sparse.indptr),
        }
        state.tensors["labels"] = {
            "nodes": torch.from_numpy(self.labels.nodes),
            "targets": torch.from_numpy(self.labels.targets),
        }
        store_facts(state, self.facts)
        return state
