"""Applies `RuleObjective` to batches of examples."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from foreknow.data.examples import Example
from foreknow.logic.rules.module import Rules
from foreknow.tasks.supervised.config import SupervisedConfig
from foreknow.tasks.supervised.network import ConstrainedNetwork
from foreknow.tasks.supervised.rule_inputs import RuleArguments, pad_targets
from foreknow.training.objective import RuleObjective


@dataclass
class TrainingItem:
    """An example with its network features and its target."""

    example: Example
    features: Sized
    target: np.ndarray
    """Labels as integers, or a frozen teacher's marginals as floats."""


def _stack_targets(items: Sequence[TrainingItem]) -> Tensor:
    return torch.from_numpy(pad_targets([item.target for item in items]))


class BatchObjective:
    """Computes the losses of a model, each summed over a batch. Rules on entire documents are left out.

    A network depends on the rules that it is trained through, so by default those are only the hard rules.

    Args:
        model: The model to train.
        config: Supplies `method` and `function`.
        is_teacher: Whether the network only serves to label unlabelled examples. It is then trained through the soft
            rules too, which makes its labels more accurate.
    """

    def __init__(self, model: ConstrainedNetwork, config: SupervisedConfig, is_teacher: bool = False) -> None:
        method = config.method or ("through" if config.function is None else "distil")
        self.model = model
        self.rule_objective = RuleObjective(
            model.rules,
            method,
            candidate_rules=[rule for rule in model.rules.rules if not rule.in_document],
            include_soft_rules=is_teacher or method != "through",
            function=config.function,
        )

    def build_arguments(self, rules: Rules, examples: Sequence[Example]) -> RuleArguments:
        """Return the keyword arguments of `rule_objective.build_constraint(rules)`. A function gets every input."""
        input_names = None if self.rule_objective.function is None else self.model.schema.input_names
        return self.model.build_rule_arguments(rules, examples, input_names)

    def compute_labelled_loss(self, items: Sequence[TrainingItem], logits: Tensor, progress: float) -> Tensor:
        """Return the loss of examples with integer targets. `progress` is the completed fraction of the stage."""
        arguments = self.build_arguments(self.rule_objective.rules, [item.example for item in items])
        return self.rule_objective.compute_loss(logits, _stack_targets(items), arguments, progress)

    def compute_imitation_loss(self, items: Sequence[TrainingItem], logits: Tensor) -> Tensor:
        """Return the cross-entropy against a frozen teacher's marginals."""
        return self.rule_objective.compute_imitation_loss(logits, _stack_targets(items))

    def compute_semantic_loss(self, items: Sequence[TrainingItem], logits: Tensor, progress: float) -> Tensor:
        """Return the loss when rules are the only supervision. It has the signature of `compute_labelled_loss`."""
        arguments = self.build_arguments(self.rule_objective.all_rules, [item.example for item in items])
        return self.rule_objective.compute_semantic_loss(logits, arguments)
