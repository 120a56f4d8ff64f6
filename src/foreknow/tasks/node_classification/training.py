"""Trains a graph network on labels, and then on the teacher that rules make of it."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from foreknow.data.outputs import IGNORE_INDEX
from foreknow.errors import DataError, format_option
from foreknow.evaluation.splits import split_indices
from foreknow.graph.neighbours import MessagePassingBlock
from foreknow.logic.relational.confidences import report_learned_confidences
from foreknow.numerics.joins import sort_unique
from foreknow.tasks.node_classification.config import NodeClassificationConfig
from foreknow.tasks.node_classification.dataset import NodeClassificationDataset, NodeLabels
from foreknow.tasks.node_classification.model import NodeClassificationModel
from foreknow.tasks.node_classification.network import (
    LAYER_COUNT,
    NodeArchitecture,
    NodeBatch,
    NodeNetwork,
    build_neighbour_index,
    compute_identity_keys,
)
from foreknow.tasks.node_classification.teacher import NodeBeliefs, NodeTeacher
from foreknow.training.batches import iterate_shuffled_batches
from foreknow.training.context import TrainingContext
from foreknow.training.trainer import EarlyStopping, Trainer

DEFAULT_LEARNING_RATE = 0.03
_MAX_FULL_BATCH_EDGES = 300_000
"""If the first layer has more edges than this, training uses minibatches and samples neighbours."""
_DEFAULT_STEP_COUNT = 200
_DEFAULT_BATCH_SIZE = 512
_DEFAULT_NEIGHBOUR_COUNT = 10
_MIN_MINIBATCH_EPOCHS = 10
_DEFAULT_HIDDEN_SIZE = 64
_FEATURELESS_RGCN_HIDDEN_SIZE = 16
_PRIOR_PRECISION = 0.07
"""Of a Gaussian prior on the weights. The default penalty is this divided by the number of targets."""
_MAX_IDENTITY_FEATURE_COVERAGE = 0.9
"""If at least this fraction of the nodes has features, no node gets a learned vector."""
_SMALL_TARGET_COUNT = 1000
_DROPOUT_RATE = 0.5
_SMALL_DATA_DROPOUT_RATE = 0.8
_EVALUATION_COUNT = 5
_SELECTION_TOLERANCE = 0.01
_MIN_HOLDOUT_COUNT = 5
logger = logging.getLogger("foreknow.training")


class _NodeTraining:
    """Trains any number of networks on one dataset, each as the next stage of the checkpoints."""

    def __init__(
        self, dataset: NodeClassificationDataset, config: NodeClassificationConfig, context: TrainingContext
    ) -> None:
        self.dataset = dataset
        self.config = config
        self.context = context
        self.method = config.method or ("rgcn" if len(dataset.facts.relations) > 1 else "gcn")
        self.neighbour_index = build_neighbour_index(self.method, dataset.facts)
        self.checkpoints = context.open_checkpoints(self._iterate_fingerprint())
        self.stage = 0

    def _iterate_fingerprint(self) -> Iterator[object]:
        dataset = self.dataset
        dense, sparse = dataset.features
        for array in (dataset.facts.triples, *dataset.labels, *dataset.dev_labels, dense, sparse.data, sparse.indices):
            yield array.tobytes()
        yield dataset.schema.to_manifest()
        yield dataset.rule_source

    def _to_probabilities(self, labels: NodeLabels) -> Tensor:
        """Return the targets with shape `(nodes, labels)`, and NaN for an unknown flag."""
        targets = torch.from_numpy(labels.targets)
        if self.dataset.schema.is_multilabel:
            return targets.float().masked_fill(targets == IGNORE_INDEX, math.nan)
        return (targets[:, None] == torch.arange(len(self.dataset.schema.names))).float()

    def _build_network(self, first_block: MessagePassingBlock, target_count: int) -> NodeNetwork:
        dataset = self.dataset
        is_relational = self.method == "rgcn"
        feature_row_count = len(dataset.nodes_with_features)
        hidden_size = _FEATURELESS_RGCN_HIDDEN_SIZE if is_relational and not feature_row_count else _DEFAULT_HIDDEN_SIZE
        architecture = NodeArchitecture(
            method=self.method,
            edge_type_count=2 * len(dataset.facts.relations) if is_relational else 1,
            dense_size=dataset.features.dense.shape[1],
            sparse_size=dataset.features.sparse.shape[1],
            hidden_size=self.config.width or hidden_size,
            output_size=len(dataset.schema.names),
        )
        identity_keys = sort_unique(compute_identity_keys(first_block, architecture.edge_type_count))
        if self.method == "mlp" or feature_row_count >= _MAX_IDENTITY_FEATURE_COVERAGE * len(dataset.facts.entities):
            identity_keys = identity_keys[:0]
        dropout_rate = _SMALL_DATA_DROPOUT_RATE if target_count < _SMALL_TARGET_COUNT else _DROPOUT_RATE
        self.context.reset_random_state()
        return NodeNetwork(architecture, identity_keys, dropout_rate).to(self.context.device)

    def _build_batches(
        self, network: NodeNetwork, blocks: list[MessagePassingBlock], target_count: int
    ) -> tuple[Iterator[NodeBatch | np.ndarray], int]:
        """Return the batches and the step count. A batch is the entire input, or indices into the targets."""
        config = self.config
        if config.neighbours or config.batch_size or len(blocks[0].sources) > _MAX_FULL_BATCH_EDGES:
            batch_size = config.batch_size or _DEFAULT_BATCH_SIZE
            steps_per_epoch = math.ceil(target_count / batch_size)
            default_step_count = max(_DEFAULT_STEP_COUNT, _MIN_MINIBATCH_EPOCHS * steps_per_epoch)
            batches = iterate_shuffled_batches([0] * target_count, batch_size, np.random.default_rng(self.context.seed))
            return batches, math.ceil(config.epochs * steps_per_epoch) if config.epochs else default_step_count
        default_step_count = _DEFAULT_STEP_COUNT if len(self.dataset.nodes_with_features) else _DEFAULT_STEP_COUNT // 2
        full_batch = network.prepare_batch(blocks, self.neighbour_index, self.dataset.features)
        return repeat(full_batch), math.ceil(config.epochs or default_step_count)

    def _compute_cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        if not self.dataset.schema.is_multilabel:
            return cross_entropy(logits, targets)
        total = binary_cross_entropy_with_logits(logits, targets.nan_to_num(), ~targets.isnan(), reduction="sum")
        return total / len(targets)

    def _train_network(
        self, labels: NodeLabels, nodes: np.ndarray, targets: Tensor, dev_labels: NodeLabels
    ) -> NodeClassificationModel:
        """Train a new network on the probabilities `targets` of `nodes`, and return a model that stores `labels`."""
        dataset = self.dataset
        config = self.config
        full_blocks = self.neighbour_index.sample_blocks(nodes, LAYER_COUNT)
        network = self._build_network(full_blocks[0], len(nodes))
        model = NodeClassificationModel(
            dataset.schema, dataset.facts, dataset.encoder, dataset.features, labels, network
        )
        model.neighbour_index = self.neighbour_index
        targets = targets.to(self.context.device)
        batches, step_count = self._build_batches(network, full_blocks, len(nodes))
        penalty = config.penalty or _PRIOR_PRECISION / len(nodes)

        def compute_loss(batch: NodeBatch | np.ndarray, step: int) -> Tensor:
            batch_targets = targets
            if not isinstance(batch, NodeBatch):
                batch_targets = targets[batch]
                rng = np.random.default_rng([self.context.seed, step])
                neighbour_count = config.neighbours or _DEFAULT_NEIGHBOUR_COUNT
                blocks = self.neighbour_index.sample_blocks(nodes[batch], LAYER_COUNT, neighbour_count, rng)
                batch = network.prepare_batch(blocks, self.neighbour_index, dataset.features)
            loss = self._compute_cross_entropy(network(batch), batch_targets)
            return loss + penalty / 2 * network.compute_squared_norm()

        def compute_negative_brier_score() -> float:
            network.eval()
            marginals = NodeBeliefs.from_logits(dataset.schema, model.compute_logits(dev_labels.nodes)).marginals
            network.train()
            return -(marginals - self._to_probabilities(dev_labels)).square().nansum().item() / len(dev_labels.nodes)

        stopping = None
        if len(dev_labels.nodes):
            interval = math.ceil(step_count / _EVALUATION_COUNT)
            stopping = EarlyStopping(compute_negative_brier_score, interval, _EVALUATION_COUNT, _SELECTION_TOLERANCE)
        trainer = Trainer(network.train(), self.context.seed, self.checkpoints)
        trainer.stage = self.stage
        self.stage += 1
        learning_rate = config.learning_rate or DEFAULT_LEARNING_RATE
        groups = [{"params": list(network.parameters()), "lr": learning_rate, "weight_decay": 0}]
        state = trainer.fit("Training", groups, batches, compute_loss, step_count, stopping)
        logger.info("Training (%s): %d steps on %d nodes.", self.method, state.selected_step, len(nodes))
        network.eval()
        return model

    def run_rounds(
        self,
        teacher: NodeTeacher | None,
        labels: NodeLabels,
        dev_labels: NodeLabels,
        fixed_confidences: Sequence[list[float]] = (),
    ) -> tuple[NodeClassificationModel, list[list[float]]]:
        """Train on `labels`, and then in each round on the marginals of the previous round's teacher.

        Args:
            teacher: The rules, if any. Its confidences are updated.
            labels: The training labels.
            dev_labels: The labels for early stopping and for calibrating `?:` rules.
            fixed_confidences: The confidences of each round, to use instead of calibrating them.

        Returns:
            The last model, and the confidences of each round.
        """
        model = self._train_network(labels, labels.nodes, self._to_probabilities(labels), dev_labels)
        if teacher is None:
            return model, []
        grounding = teacher.ground_rules(self.dataset.facts, labels)
        nodes = np.arange(len(self.dataset.facts.entities))
        if self.method == "mlp":  # It has no input at a node without features.
            nodes = np.union1d(self.dataset.nodes_with_features, labels.nodes)
        round_count = self.config.rounds if len(nodes) > len(labels.nodes) else 0
        confidences_by_round = []
        for round_index in range(1 + round_count):
            if round_index:
                marginals = teacher.compute_beliefs(grounding, model.compute_logits()).marginals
                model = self._train_network(labels, nodes, marginals[nodes], dev_labels)
            if fixed_confidences:
                teacher.confidences = fixed_confidences[round_index]
            elif len(dev_labels.nodes):
                dev_targets = self._to_probabilities(dev_labels)
                teacher.calibrate_confidences(grounding, model.compute_logits(), dev_labels.nodes, dev_targets)
            confidences_by_round.append(list(teacher.confidences))
        model.teacher = teacher
        model.grounding = grounding
        return model, confidences_by_round


def _split_validation(labels: NodeLabels, holdout: float, seed: int) -> tuple[NodeLabels, NodeLabels]:
    training, validation = split_indices(len(labels.nodes), holdout, seed, min_count=_MIN_HOLDOUT_COUNT)
    if not len(validation):
        raise DataError(
            f"Too few labels are held out to learn the '?:' rules on. Give {format_option('dev')}, or replace each "
            "'?' with a number."
        )
    return labels.select_rows(training), labels.select_rows(validation)


def _compute_accuracy(model: NodeClassificationModel, labels: NodeLabels) -> float:
    """Return the fraction of the nodes whose class, or whose every known flag, is predicted correctly."""
    beliefs, _ = model.compute_beliefs(labels.nodes)
    is_correct = beliefs.mode.numpy() == labels.targets
    if model.schema.is_multilabel:
        is_correct = (is_correct | (labels.targets == IGNORE_INDEX)).all(1)
    return float(is_correct.mean())


def fit_node_model(
    dataset: NodeClassificationDataset, config: NodeClassificationConfig, context: TrainingContext
) -> NodeClassificationModel:
    """Train on all labels. Without `dev`, `?:` rules are calibrated with a second model that is trained on fewer."""
    approximation = None if config.approximate == "never" else config.approximate
    teacher = NodeTeacher.from_source(dataset.rule_source, dataset.schema, dataset.facts, approximation)
    training = _NodeTraining(dataset, config, context)
    validation_labels = dataset.dev_labels
    validation_model = None
    confidences_by_round: list[list[float]] = []
    if teacher and teacher.logic.learned and not len(validation_labels.nodes):
        training_labels, validation_labels = _split_validation(dataset.labels, config.holdout, context.seed)
        validation_teacher = replace(teacher, confidences=list(teacher.confidences))
        validation_model, confidences_by_round = training.run_rounds(
            validation_teacher, training_labels, validation_labels
        )
    model, _ = training.run_rounds(teacher, dataset.labels, dataset.dev_labels, confidences_by_round)
    if teacher:
        model.report["confidences"] = report_learned_confidences(teacher.rules, teacher.confidences)
    if example_count := len(validation_labels.nodes):
        accuracy = _compute_accuracy(validation_model or model, validation_labels)
        model.report["held_out"] = {"examples": example_count, "accuracy": accuracy}
        logger.info("accuracy on %d held-out nodes: %.3f.", example_count, accuracy)
    return model
