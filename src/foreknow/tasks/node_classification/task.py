"""The task `nodes`."""

import torch
from scipy.sparse import csr_array

from foreknow.data.sources import Data
from foreknow.report.text import format_confidences
from foreknow.serialization.facts import restore_facts
from foreknow.serialization.state import ModelState, Report
from foreknow.tasks.base import Task
from foreknow.tasks.node_classification.config import NodeClassificationConfig
from foreknow.tasks.node_classification.dataset import NodeClassificationDataset, NodeLabels, read_node_dataset
from foreknow.tasks.node_classification.experiment import NodeClassificationExperiment
from foreknow.tasks.node_classification.features import NodeFeatureEncoder, NodeFeatures
from foreknow.tasks.node_classification.manifest import NodeClassificationManifest
from foreknow.tasks.node_classification.model import NodeClassificationModel, NodePrediction
from foreknow.tasks.node_classification.network import NodeArchitecture, NodeNetwork
from foreknow.tasks.node_classification.teacher import NodeTeacher
from foreknow.tasks.node_classification.training import fit_node_model
from foreknow.tasks.supervised.class_schema import ClassSchema
from foreknow.tasks.supervised.formatting import format_class_prediction
from foreknow.training.context import TrainingContext


class NodeClassificationTask(Task[NodeClassificationConfig, NodeClassificationDataset, NodeClassificationModel]):
    """Trains a graph network to label nodes, optionally with first-order rules as its teacher."""

    manifest_type = NodeClassificationManifest

    def load_dataset(self, data: Data, config: NodeClassificationConfig) -> NodeClassificationDataset:
        return read_node_dataset(data, config)

    def fit_model(
        self, dataset: NodeClassificationDataset, config: NodeClassificationConfig, context: TrainingContext
    ) -> NodeClassificationModel:
        return fit_node_model(dataset, config, context)

    def restore_model(
        self, state: ModelState[NodeClassificationManifest], device: torch.device
    ) -> NodeClassificationModel:
        manifest = state.manifest
        schema = ClassSchema.from_manifest(manifest["schema"])
        facts = restore_facts(state)
        architecture = NodeArchitecture.from_manifest(manifest["network"])
        # The arrays are copied, because loaded tensors may be backed by a file that a later save deletes.
        network = NodeNetwork(architecture, state.tensors["network"]["identity_keys"].numpy().copy())
        network.load_state_dict(state.tensors["network"])
        features, labels = (
            {name: tensor.numpy().copy() for name, tensor in state.tensors[stem].items()}
            for stem in ("features", "labels")
        )
        sparse_features = csr_array(
            (features["sparse_values"], features["sparse_columns"], features["sparse_row_offsets"]),
            (len(facts.entities), architecture.sparse_size),
        )
        sparse_features.check_format()
        return NodeClassificationModel(
            schema=schema,
            facts=facts,
            encoder=NodeFeatureEncoder.from_manifest(manifest["encoder"]),
            features=NodeFeatures(features["dense"], sparse_features),
            labels=NodeLabels(labels["nodes"], labels["targets"]),
            network=network.to(device).eval(),
            teacher=NodeTeacher.from_manifest(manifest["teacher"], schema, facts) if manifest["teacher"] else None,
            report=state.report,
        )

    def format_prediction(self, prediction: NodePrediction) -> str:
        return format_class_prediction(prediction)

    def format_report(self, report: Report) -> str:
        return format_confidences(report.get("confidences", []))

    def build_experiment(
        self, data: Data, test: Data, config: NodeClassificationConfig
    ) -> NodeClassificationExperiment:
        return NodeClassificationExperiment(data, test, config)
