"""One stage of gradient descent on labelled and pseudo-labelled examples."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import repeat
from typing import NamedTuple

import numpy as np
from torch import Tensor

from foreknow.data.examples import Example
from foreknow.data.outputs import Labels, Tags
from foreknow.tasks.supervised.config import SupervisedConfig
from foreknow.tasks.supervised.network import ConstrainedNetwork
from foreknow.tasks.supervised.objective import BatchObjective, TrainingItem
from foreknow.training.batches import iterate_shuffled_batches
from foreknow.training.checkpoint import Checkpoints
from foreknow.training.trainer import EarlyStopping, Trainer

_FULL_RATE_ROUND_STEPS = 60
"""A shorter round of self-training has too few warmup steps for a pretrained encoder, so its rate is reduced."""
_TOLERANCE_EXAMPLE_COUNT = 2
"""Early stopping ignores a difference in the score of this many validation examples."""
logger = logging.getLogger("foreknow.training")

type LossFunction = Callable[[Sequence[TrainingItem], Tensor, float], Tensor]
type _Batch = tuple[list[TrainingItem], list[TrainingItem]]


class _StageSettings(NamedTuple):
    evaluation_count: int
    patience: int
    pseudo_label_epochs: int


_PRETRAINED_SETTINGS = _StageSettings(evaluation_count=5, patience=2, pseudo_label_epochs=1)
_FROM_SCRATCH_SETTINGS = _StageSettings(evaluation_count=40, patience=8, pseudo_label_epochs=5)


class _StageSchedule(NamedTuple):
    labelled_batch_size: int
    pseudo_labelled_batch_size: int
    step_count: int


class RandomStream(IntEnum):
    """The independent uses of randomness within a stage."""

    HOLDOUT = 0
    SAMPLE = 1
    TEACHER = 2
    LABELLED_BATCHES = 3
    PSEUDO_LABELLED_BATCHES = 4


class StageRunner:
    """Runs the stages of one training run.

    Attributes:
        hard_rules: The model's hard rules, under which validation examples are scored.
        uses_soft_targets: Whether pseudo-labels are the teacher's marginals instead of its mode. The mode trains
            better, but it drops each of several labels that is less probable than not, and it removes the uncertainty
            by which a prediction stops at a parent in a taxonomy.
    """

    def __init__(self, model: ConstrainedNetwork, config: SupervisedConfig, checkpoints: Checkpoints) -> None:
        self.model = model
        self.config = config
        self.objective = BatchObjective(model, config)
        self.trainer = Trainer(model.network, config.seed, checkpoints)
        self.hard_rules = model.rules.select_rules([rule for rule in model.rules.rules if rule.is_hard])
        self.uses_soft_targets = bool(model.rules.source.parents) or isinstance(model.schema.outputs, Labels)
        self._settings = _PRETRAINED_SETTINGS if model.network.is_pretrained else _FROM_SCRATCH_SETTINGS

    def create_rng(self, stream: RandomStream) -> np.random.Generator:
        """Return a generator that depends only on the seed, the stage and `stream`, so that resuming is exact."""
        return np.random.default_rng([self.config.seed, self.trainer.stage, stream])

    def _compute_schedule(self, labelled_count: int, pseudo_labelled_count: int) -> _StageSchedule:
        total_count = labelled_count + pseudo_labelled_count
        default_batch_size, default_step_count = self.model.network.get_schedule(total_count)
        batch_size = self.config.batch_size or default_batch_size
        if not pseudo_labelled_count:
            epochs = self.config.epochs
            visit_count = epochs * labelled_count if epochs else default_batch_size * default_step_count
            return _StageSchedule(batch_size, 0, math.ceil(visit_count / batch_size))
        labelled_size = min(labelled_count, max(1, math.ceil(batch_size * labelled_count / total_count)))
        pseudo_labelled_size = max(1, batch_size - labelled_size)
        step_count = math.ceil(pseudo_labelled_count * self._settings.pseudo_label_epochs / pseudo_labelled_size)
        return _StageSchedule(labelled_size, pseudo_labelled_size, step_count)

    def _iterate_batches(
        self, items: Sequence[TrainingItem], batch_size: int, stream: RandomStream
    ) -> Iterator[list[TrainingItem]]:
        if not items:
            return repeat([])
        batches = iterate_shuffled_batches([len(item.features) for item in items], batch_size, self.create_rng(stream))
        return ([items[index] for index in batch] for batch in batches)

    def _score_validation(self, examples: Sequence[Example]) -> float:
        """Labels are scored by average precision, since the F1 of the mode still rises while the network overfits."""
        scores = self.model.score_chunks(
            self.model.iterate_logits(examples, allow_half_precision=True), self.hard_rules
        )
        if isinstance(self.model.schema.outputs, Labels):
            return scores.compute_micro_average_precision()
        return scores.compute_score()

    def run_stage(
        self,
        title: str,
        labelled: Sequence[TrainingItem],
        validation: Sequence[Example],
        *,
        pseudo_labelled: Sequence[TrainingItem] = (),
        schedule_fraction: float = 1.0,
        loss_function: LossFunction | None = None,
    ) -> float:
        """Train the network, and leave it in evaluation mode.

        Args:
            title: The label of the progress bar.
            labelled: Items with the data's targets.
            validation: Examples for early stopping, if any.
            pseudo_labelled: Items with a teacher's targets.
            schedule_fraction: The fraction of the learning rate schedule to run.
            loss_function: Replaces `objective.compute_labelled_loss`.

        Returns:
            The fraction of the schedule at which the selected weights were reached.
        """
        network = self.model.network
        labelled_size, pseudo_labelled_size, step_count = self._compute_schedule(len(labelled), len(pseudo_labelled))
        compute_hard_target_loss = loss_function or self.objective.compute_labelled_loss
        # A batch has examples of similar length, so a mean over its own tokens would overweight short examples.
        normalizer = float(labelled_size + pseudo_labelled_size)
        if isinstance(self.model.schema.outputs, Tags):
            normalizer *= max(1.0, float(np.mean([len(item.target) for item in labelled])))

        def compute_loss(batch: _Batch, step: int) -> Tensor:
            labelled_batch, pseudo_labelled_batch = batch
            items = labelled_batch + pseudo_labelled_batch
            shard_indices, shard_weight = self.trainer.process_group.get_shard(len(items))
            shard = [items[index] for index in shard_indices]
            logits = network.compute_shard_logits([item.features for item in items], shard_indices).cpu()
            hard_count = int((shard_indices < len(labelled_batch)).sum()) if self.uses_soft_targets else len(shard)
            losses = []
            if hard_count:
                losses.append(compute_hard_target_loss(shard[:hard_count], logits[:hard_count], step / step_count))
            if hard_count < len(shard):
                losses.append(self.objective.compute_imitation_loss(shard[hard_count:], logits[hard_count:]))
            auxiliary_loss = network.compute_auxiliary_loss([item.target for item in shard])
            return (sum(losses[1:], losses[0]) / normalizer + auxiliary_loss) * shard_weight

        early_stopping = None
        if validation:
            early_stopping = EarlyStopping(
                lambda: self._score_validation(validation),
                math.ceil(step_count / self._settings.evaluation_count),
                self._settings.patience,
                _TOLERANCE_EXAMPLE_COUNT / len(validation),
            )
        batches = zip(
            self._iterate_batches(labelled, labelled_size, RandomStream.LABELLED_BATCHES),
            self._iterate_batches(pseudo_labelled, pseudo_labelled_size, RandomStream.PSEUDO_LABELLED_BATCHES),
        )
        network.train()
        parameter_groups = network.get_parameter_groups(self.config.learning_rate)
        if pseudo_labelled and network.is_pretrained:
            rate_factor = min(1, step_count / _FULL_RATE_ROUND_STEPS)
            parameter_groups = [group | {"lr": group["lr"] * rate_factor} for group in parameter_groups]
        final_step = math.ceil(schedule_fraction * step_count)
        state = self.trainer.fit(
            title,
            parameter_groups,
            batches,
            compute_loss,
            step_count,
            early_stopping,
            final_step,
            loss_shards_batch=True,
        )
        network.eval()
        logger.info("%s: %d steps on %d examples.", title, state.selected_step, len(labelled) + len(pseudo_labelled))
        return state.selected_step / step_count
