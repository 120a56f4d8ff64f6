"""Two-stage training of a generator: first on its own loss, then jointly with a learned constraint."""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.constraints.learned import Learned, LearnedTeacher
from foreknow.serialization.state import Report
from foreknow.training.batches import iterate_shuffled_batches
from foreknow.training.checkpoint import Checkpoints
from foreknow.training.context import TrainingContext
from foreknow.training.trainer import EarlyStopping, Trainer

BASE_METHOD = "base"
"""The method that trains without a constraint."""
_PRETRAINING_STAGE, _CRITIC_STAGE, _FINAL_STAGE, _DIAGNOSTICS_STAGE = range(4)
_EVALUATION_COUNT = 5
_EARLY_STOPPING_PATIENCE = 3
_DIAGNOSTICS_BATCH_COUNT = 4
_CRITIC_LOSS_SCALE = 0.01
"""Keeps the critic's gradient from dominating the norm that is clipped. Adam's update is invariant to it."""
logger = logging.getLogger("foreknow.training")


class GeneratorOptions(Protocol):
    """The fields of `tasks.config.GeneratorConfig` that training reads. None selects the objective's default."""

    @property
    def method(self) -> str: ...
    @property
    def epochs(self) -> float | None: ...
    @property
    def batch_size(self) -> int | None: ...
    @property
    def learning_rate(self) -> float | None: ...
    @property
    def samples(self) -> int: ...
    @property
    def weight(self) -> float | None: ...


class GeneratorDefaults(NamedTuple):
    """A task's default hyperparameters."""

    batch_size: int
    step_count: int
    learning_rate: float
    constraint_weight: float
    """The weight of the constraint's loss, relative to the generator's supervised loss."""
    critic_learning_rate: float
    final_fraction: float
    """The fraction of the steps that belong to the final stage, in which the constraint is applied."""


class GeneratorStep(NamedTuple):
    """The supervised loss of a batch and, if samples were requested, the inputs of the constraint."""

    loss: Tensor
    draws: object = None
    """Samples from the generator, indexed `[sample][example]`."""
    targets: object = None
    log_prob: Tensor | None = None
    """The log-probabilities of `draws`, `(samples, examples)`, if the generator has a likelihood."""
    constraint_scale: float = 1.0
    """The factor of the constraint's losses, which corrects for examples that have no draws."""


class GeneratorObjective[Generator: nn.Module, Example](ABC):
    """A task's training and validation examples, with its networks, loss and metric."""

    metric_name: str
    example_lengths: Sequence[int]
    """The length of each training example. Examples of similar length are batched together."""
    validation_examples: Sequence[Example]

    @abstractmethod
    def choose_defaults(self) -> GeneratorDefaults:
        """Return the hyperparameters that suit the number and size of the training examples."""

    @abstractmethod
    def compute_fingerprint(self, uses_constraint: bool) -> Sequence[object]:
        """Return values whose `repr` identifies the examples, for the checkpoints."""

    @abstractmethod
    def build_generator(self) -> Generator:
        """Return the initial generator. It must behave identically in training and evaluation mode."""

    @abstractmethod
    def build_critic(self, training: "GeneratorTraining[Generator, Example]") -> nn.Module:
        """Return the initial critic, which is called as `critic(draws, None, targets)`."""

    @abstractmethod
    def compute_step(self, generator: Generator, batch: np.ndarray, step: int, sample_count: int) -> GeneratorStep:
        """Run the generator on the training examples with the indices `batch`. A `sample_count` of 0 draws nothing."""

    @abstractmethod
    def score_examples(self, generator: Generator, examples: Sequence[Example]) -> np.ndarray:
        """Return each example's numerator and denominator, `(examples, 2)`, of a score where higher is better."""

    def to_metric(self, score: float) -> float:
        """Convert a score to the metric named `metric_name`."""
        return score


def _build_parameter_group(network: nn.Module, learning_rate: float) -> dict[str, Any]:
    return {"params": [weight for weight in network.parameters() if weight.requires_grad], "lr": learning_rate}


class GeneratorTraining[Generator: nn.Module, Example]:
    """One training run. Call `run_pretraining`, and then `run_final_stage` on the run or on several clones of it.

    Clones see the same batches and learning rates, so their results differ only by the method.
    """

    def __init__(
        self,
        objective: GeneratorObjective[Generator, Example],
        options: GeneratorOptions,
        context: TrainingContext,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self.objective = objective
        self.context = context
        self._checkpoints = checkpoints or Checkpoints(None, "")
        self._defaults = defaults = objective.choose_defaults()
        self._sample_count = options.samples
        self._learning_rate = options.learning_rate or defaults.learning_rate
        example_count = len(objective.example_lengths)
        self._batch_size = min(options.batch_size or defaults.batch_size, example_count)
        visit_count = options.epochs * example_count if options.epochs else defaults.step_count * defaults.batch_size
        self.step_count = max(math.ceil(visit_count / self._batch_size), 2)
        self._pretraining_step_count = self.step_count - math.ceil(defaults.final_fraction * self.step_count)
        context.reset_random_state()
        self.generator = objective.build_generator().to(context.device)

    def _build_trainer(self, network: nn.Module, stage: int) -> Trainer:
        trainer = Trainer(network.train(), self.context.seed, self._checkpoints)
        trainer.stage = stage
        return trainer

    def _iterate_batches(self, stage: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng([self.context.seed, stage])
        return iterate_shuffled_batches(self.objective.example_lengths, self._batch_size, rng)

    def compute_score(self, examples: Sequence[Example]) -> float:
        """Return the generator's score on `examples`; higher is better."""
        numerator, denominator = self.objective.score_examples(self.generator, examples).sum(0)
        return float(numerator / denominator)

    def clone(self) -> Self:
        """Return a run in the same state, with a copy of the generator."""
        cloned = copy.copy(self)
        cloned.generator = copy.deepcopy(self.generator)
        return cloned

    def run_pretraining(self) -> None:
        """Train the generator on its supervised loss. If that stops early, the final stage shrinks in proportion."""
        validation_examples = self.objective.validation_examples
        interval = math.ceil(self._pretraining_step_count / _EVALUATION_COUNT)
        stopping = EarlyStopping(lambda: self.compute_score(validation_examples), interval, _EARLY_STOPPING_PATIENCE, 0)
        state = self._build_trainer(self.generator, _PRETRAINING_STAGE).fit(
            "Training",
            [_build_parameter_group(self.generator, self._learning_rate)],
            self._iterate_batches(_PRETRAINING_STAGE),
            lambda batch, step: self.objective.compute_step(self.generator, batch, step, 0).loss,
            self.step_count,
            stopping if validation_examples else None,
            self._pretraining_step_count,
        )
        if state.step < self._pretraining_step_count:
            self._pretraining_step_count = state.selected_step
            self.step_count = math.ceil((1 + self._defaults.final_fraction) * state.selected_step)

    def fit_critic_network(
        self,
        title: str,
        network: nn.Module,
        compute_loss: Callable[[np.ndarray, int], Tensor],
        learning_rate: float,
        step_count: int,
    ) -> None:
        """Train a network for `GeneratorObjective.build_critic`, as a stage with its own checkpoint."""
        groups = [_build_parameter_group(network, learning_rate)]
        trainer = self._build_trainer(network, _CRITIC_STAGE)
        trainer.fit(title, groups, self._iterate_batches(_CRITIC_STAGE), compute_loss, step_count)

    def _compute_teacher(
        self, constraint: Learned | None, batch: np.ndarray, step: int
    ) -> tuple[GeneratorStep, LearnedTeacher | None]:
        sample_count = self._sample_count if constraint else 0
        result = self.objective.compute_step(self.generator, batch, self._pretraining_step_count + step, sample_count)
        if constraint is None or result.draws is None:
            return result, None
        return result, constraint(result.draws, truth=result.targets, log_prob=result.log_prob)

    @torch.no_grad()
    def _compute_diagnostics(self, constraint: Learned) -> Report:
        """Measure on further batches, not during training, so that a resumed run reports the same values."""
        sample_sizes = []
        for step, batch in zip(range(_DIAGNOSTICS_BATCH_COUNT), self._iterate_batches(_DIAGNOSTICS_STAGE)):
            if teacher := self._compute_teacher(constraint, batch, step)[1]:
                sample_sizes += teacher.effective_samples.tolist()
        mean_size = float(np.mean(sample_sizes or self._sample_count))
        logger.info("Effective sample size: %.2f of %d.", mean_size, self._sample_count)
        return {"effective_samples": mean_size, "runaway": constraint.runaway}

    def run_final_stage(self, method: str, weight: float | None = None) -> Report:
        """Run the remaining steps and return the training report.

        Args:
            method: `BASE_METHOD`, or the critic's objective: one of `constraints.learned.CRITIC_OBJECTIVES`.
            weight: The weight of the constraint's loss; by default the objective's.
        """
        constraint_weight = weight or self._defaults.constraint_weight
        groups = [_build_parameter_group(self.generator, self._learning_rate * self._defaults.final_fraction)]
        networks = nn.ModuleList([self.generator])
        constraint = None
        if method != BASE_METHOD:
            self.context.reset_random_state()
            is_critic_trained = method != "fixed"
            critic = self.objective.build_critic(self).requires_grad_(is_critic_trained)
            constraint = Learned(critic, sees_truth=True, fit=method)
            networks.append(constraint)
            if is_critic_trained:
                groups.append(_build_parameter_group(constraint, self._defaults.critic_learning_rate))

        def compute_loss(batch: np.ndarray, step: int) -> Tensor:
            result, teacher = self._compute_teacher(constraint, batch, step)
            if teacher is None:
                return result.loss
            constraint_loss = constraint_weight * teacher.generator_loss() + _CRITIC_LOSS_SCALE * teacher.critic_loss()
            return result.loss + result.constraint_scale * constraint_loss

        self._build_trainer(networks, _FINAL_STAGE).fit(
            "With the constraint" if constraint else "Finishing",
            groups,
            self._iterate_batches(_FINAL_STAGE),
            compute_loss,
            self.step_count - self._pretraining_step_count,
        )
        networks.eval()
        report: Report = {"method": method, "steps": self.step_count}
        if constraint:
            report |= self._compute_diagnostics(constraint)
        if examples := self.objective.validation_examples:
            value = self.objective.to_metric(self.compute_score(examples))
            report["held_out"] = {"examples": len(examples), self.objective.metric_name: value}
            logger.info("%s on %d held-out examples: %.3f.", self.objective.metric_name, len(examples), value)
        return report


def fit_generator[Generator: nn.Module, Example](
    objective: GeneratorObjective[Generator, Example], options: GeneratorOptions, context: TrainingContext
) -> tuple[Generator, Report]:
    """Run both stages with checkpoints, and return the generator and the training report."""
    checkpoints = context.open_checkpoints(objective.compute_fingerprint(options.method != BASE_METHOD))
    training = GeneratorTraining(objective, options, context, checkpoints)
    training.run_pretraining()
    report = training.run_final_stage(options.method, options.weight)
    return training.generator, report
