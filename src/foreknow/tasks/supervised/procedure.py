"""The sequence of stages that trains a model from labels, rules and unlabelled examples."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from foreknow.data.examples import Example
from foreknow.errors import format_option, warn
from foreknow.evaluation.splits import split_examples
from foreknow.logic.rules.confidences import Confidence
from foreknow.tasks.config import MAX_SEED
from foreknow.tasks.supervised.calibration import (
    calibrate_model,
    compute_initial_bias,
    find_required_rules,
    fit_prior_confidences,
)
from foreknow.tasks.supervised.config import SupervisedConfig
from foreknow.tasks.supervised.documents import iterate_tied_groups
from foreknow.tasks.supervised.model import SupervisedModel
from foreknow.tasks.supervised.objective import BatchObjective, TrainingItem
from foreknow.tasks.supervised.stages import RandomStream, StageRunner
from foreknow.training.batches import sample_reservoir
from foreknow.training.checkpoint import Checkpoints
from foreknow.training.trainer import copy_trainable_weights

UNLABELLED_SAMPLE_SIZE = 2000
"""The unlabelled examples in memory in one round of self-training, unless there are more labelled ones."""
_RULES_ONLY_SAMPLE_SIZE = 50_000
_SMALL_DATASET_SIZE = 2000
"""With fewer labelled examples than this, the network is trained again on all of them after validation."""
_MIN_VALIDATION_COUNT = 5
_MAX_VALIDATION_COUNT = 1000
_PRIOR_SAMPLE_SIZE = 500
_REQUIRED_RULES_SAMPLE_SIZE = 2000
logger = logging.getLogger("foreknow.training")

type ExampleStream = Callable[[], Iterator[Example]]
"""Starts a new pass over examples that need not fit in memory."""


class TrainingProcedure:
    """Trains `model` in place.

    Attributes:
        confidences: The fit of the `?:` rules, or None if the model was not calibrated.
    """

    def __init__(self, model: SupervisedModel[Any], config: SupervisedConfig, checkpoints: Checkpoints) -> None:
        self.model = model
        self.config = config
        self.confidences: list[Confidence] | None = None
        self._runner = StageRunner(model, config, checkpoints)
        self._objective = self._runner.objective
        self._is_trained_through_rules = self._objective.rule_objective.method == "through"
        self._prior_confidences: list[Confidence] = []

    def train_with_labels(
        self, labelled: list[Example], validation: list[Example], unlabelled: ExampleStream | None
    ) -> None:
        """Train and calibrate, then self-train on `unlabelled`. Without `validation`, some labels are held out."""
        network = self.model.network
        items = self._build_items(labelled)
        training_items = items
        if not validation:
            training_items, validation = self._split_validation(items, has_unlabelled=unlabelled is not None)
        rules = self._objective.rule_objective.rules
        bias_rules = rules if self._is_trained_through_rules else rules.select_rules([])
        network.head.bias.data.copy_(compute_initial_bias(self.model.schema, bias_rules, labelled))
        initial_weights = copy_trainable_weights(network)
        if self.model.rules.learned_indices:
            self._initialize_confidences(labelled, has_validation=bool(validation))
        selected_fraction = self._runner.run_stage("Training", training_items, validation)
        self._calibrate_model(validation)

        if len(training_items) < len(items) < _SMALL_DATASET_SIZE:
            network.load_state_dict(initial_weights, strict=False)
            training_items = items
            validation = []
            objective = BatchObjective(self.model, self.config, is_teacher=True) if unlabelled else self._objective
            self._runner.run_stage(
                "Training on all labels",
                items,
                validation,
                schedule_fraction=1.0 if network.is_pretrained else selected_fraction,
                loss_function=objective.compute_labelled_loss,
            )
        if unlabelled:
            for round_number in range(1, self.config.rounds + 1):
                sample = self._sample_examples(unlabelled(), max(UNLABELLED_SAMPLE_SIZE, len(items)))
                title = f"Round {round_number} with unlabelled examples"
                self._runner.run_stage(
                    title, training_items, validation, pseudo_labelled=self._assign_pseudo_labels(sample)
                )
                self._calibrate_model(validation)

        network.finish_training()
        if self._is_trained_through_rules:
            self._record_required_rules(self._sample_examples(labelled, _REQUIRED_RULES_SAMPLE_SIZE))

    def train_without_labels(self, unlabelled: ExampleStream, validation: list[Example]) -> None:
        """Minimize the semantic loss of the rules."""
        examples = self._sample_examples(unlabelled(), _RULES_ONLY_SAMPLE_SIZE)
        self._runner.run_stage(
            "Training on the rules alone",
            self._build_items(examples),
            validation,
            loss_function=self._objective.compute_semantic_loss,
        )
        self.model.network.finish_training()
        self._record_required_rules(examples)

    def _build_items(
        self, examples: Sequence[Example], targets: Sequence[np.ndarray] | None = None
    ) -> list[TrainingItem]:
        features = self.model.network.extract_features(examples)
        return list(map(TrainingItem, examples, features, targets or map(self.model.schema.encode_target, examples)))

    def _sample_examples(self, examples: Iterable[Example], size: int) -> list[Example]:
        groups = iterate_tied_groups(self.model.rules, examples)
        return sample_reservoir(groups, size, self._runner.create_rng(RandomStream.SAMPLE))

    def _split_validation(
        self, items: list[TrainingItem], has_unlabelled: bool
    ) -> tuple[list[TrainingItem], list[Example]]:
        """A pretrained network hardly overfits few labels, so it keeps them all unless calibration is needed."""
        needs_calibration = bool(self.model.rules.learned_indices) or has_unlabelled
        if self.model.network.is_pretrained and len(items) < _SMALL_DATASET_SIZE and not needs_calibration:
            return items, []
        training_items, validation_items = split_examples(
            items,
            self.config.holdout,
            self._runner.create_rng(RandomStream.HOLDOUT),
            min_count=_MIN_VALIDATION_COUNT,
            max_count=_MAX_VALIDATION_COUNT,
        )
        return training_items, [item.example for item in validation_items]

    def _initialize_confidences(self, labelled: list[Example], has_validation: bool) -> None:
        """Fit the priors of the `?:` rules. With too few labels to hold any out, the priors are the final values."""
        rules = self.model.rules
        if not has_validation and not self.config.holdout:
            rules.set_confidences([0.0] * len(rules.learned_indices))
            warn(
                f"With {format_option('holdout', 0)} there are no examples to learn confidences on, so the '?:' rules "
                f"are off. Give {format_option('dev')}, or write numbers instead of '?'."
            )
            return
        sample = self._sample_examples(labelled, _PRIOR_SAMPLE_SIZE)
        self._prior_confidences = fit_prior_confidences(self.model, sample)
        if not has_validation:
            self.confidences = self._prior_confidences
            rules.set_confidences([confidence.value for confidence in self.confidences])

    @torch.no_grad()
    def _assign_pseudo_labels(self, examples: list[Example]) -> list[TrainingItem]:
        """Return items whose targets are the current teacher's mode or marginals."""
        model = self.model
        constraint = self._objective.rule_objective.build_constraint(model.rules)
        # With a taxonomy the targets are marginals before temperature scaling, which calibration would apply again.
        logit_scale = model.temperature if model.rules.source.parents else 1
        torch.manual_seed(int(self._runner.create_rng(RandomStream.TEACHER).integers(MAX_SEED + 1)))
        targets: list[np.ndarray] = []
        for chunk in model.iterate_logits(examples, allow_half_precision=True):
            arguments = self._objective.build_arguments(model.rules, chunk.examples)
            teacher = constraint(chunk.logits * logit_scale, **arguments)
            rows = (teacher.marginals if self._runner.uses_soft_targets else teacher.mode).numpy()
            if arguments["mask"] is None:
                targets += map(np.asarray, rows)
            else:
                targets += (row[mask] for row, mask in zip(rows, arguments["mask"].numpy()))
        return self._build_items(examples, targets)

    def _calibrate_model(self, validation: list[Example]) -> None:
        if not validation:
            return
        model = self.model
        sample = self._sample_examples(validation, _MAX_VALIDATION_COUNT)
        self.confidences = calibrate_model(model, self._runner.hard_rules, sample, self._prior_confidences)
        score = model.score_chunks(model.iterate_logits(validation, allow_half_precision=True)).compute_score()
        model.report["held_out"] = {"examples": len(validation), model.schema.metric_name: score}
        logger.info("%s on %d held-out examples: %.3f.", model.schema.metric_name, len(validation), score)

    def _record_required_rules(self, examples: list[Example]) -> None:
        sample = examples[:_REQUIRED_RULES_SAMPLE_SIZE]
        self.model.required_rule_indices = find_required_rules(self.model, self._runner.hard_rules, sample)
