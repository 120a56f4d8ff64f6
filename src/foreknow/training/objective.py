"""The loss that trains a network with rules. The built-in tasks and the integrations share it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from foreknow.constraints.distillation import distillation_loss, teacher_loss
from foreknow.constraints.prior import Prior
from foreknow.logic.function import Function
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.syntax import Rule

type Method = Literal["through", "distil", "penalty", "decode"]

MAX_IMITATION_WEIGHT = 0.5
PENALTY_WEIGHT = 0.1


def get_imitation_weight(progress: float | None) -> float:
    """Return the weight of the imitation term, which rises linearly to `MAX_IMITATION_WEIGHT`.

    Args:
        progress: The completed fraction of training. If it is None, the result is the mean of the schedule.
    """
    return MAX_IMITATION_WEIGHT * (0.5 if progress is None else progress)


def _is_training_rule(rule: Rule, method: Method, include_soft_rules: bool) -> bool:
    if method == "decode":
        return False
    if rule.is_hard or not include_soft_rules:
        return rule.is_hard
    if method == "through":
        return not rule.body.has_operator("belief")
    return rule.confidence is not None


class RuleObjective:
    """Computes losses, each summed over a batch, for a network p and the teacher q that the rules derive from it.

    | `method` | Loss |
    |---|---|
    | "through" | −log q(y). The network comes to depend on the rules. |
    | "distil" | (1 − π) · CE(y, p) + π · CE(q, p), where π is `get_imitation_weight(progress)`. |
    | "penalty" | CE(y, p) + `PENALTY_WEIGHT` · the fuzzy-logic violation of the rules. |
    | "decode" | CE(y, p). The rules apply only at prediction time. |

    Args:
        rules: The compiled rules.
        method: How the rules enter the loss.
        candidate_rules: The members of `rules.rules` that can be evaluated on one batch. The default is all.
        include_soft_rules: Whether soft rules enter the loss. "through" then adds those that do not query the network,
            and "distil" and "penalty" add those whose confidence is fixed.
        function: A score of outputs that is combined with the rules, as for `Function`.

    Attributes:
        rules: The rules that enter `compute_loss`, with frozen confidences.

    Example:
        >>> import torch, foreknow as fk
        >>> objective = RuleObjective(fk.Rules("dog -> animal", fk.Labels(["dog", "animal"])), "through")
        >>> objective.compute_loss(torch.zeros(1, 2), torch.tensor([[1, 1]]), {})  # log 3
        tensor(1.0986)
    """

    def __init__(
        self,
        rules: Rules,
        method: Method,
        *,
        candidate_rules: Sequence[Rule] | None = None,
        include_soft_rules: bool = False,
        function: Callable[..., Any] | None = None,
    ) -> None:
        self.method = method
        self.function = function
        self._source_rules = rules
        self._candidate_rules = rules.rules if candidate_rules is None else candidate_rules
        selected = [rule for rule in self._candidate_rules if _is_training_rule(rule, method, include_soft_rules)]
        self.rules = rules.select_rules(selected).requires_grad_(False)

    @cached_property
    def all_rules(self) -> Rules:
        """All the candidate rules, with the confidences that they have on first access."""
        return self._source_rules.select_rules(self._candidate_rules).requires_grad_(False)

    @property
    def has_constraint(self) -> bool:
        """Whether any rule or function enters `compute_loss`."""
        return bool(self.rules.rules) or self.function is not None

    def build_constraint(self, rules: Rules) -> Rules | Function:
        """Return `rules`, combined with `function` if there is one."""
        return rules if self.function is None else Function(self.function, rules)

    def compute_loss(
        self, logits: Tensor, targets: Tensor, context: Mapping[str, Any], progress: float | None = None
    ) -> Tensor:
        """Return the loss of labelled examples.

        Args:
            logits: `(batch, outputs)` or `(batch, tokens, tags)`.
            targets: As for `teacher_loss`.
            context: The keyword arguments of `Rules`, such as `mask` and `inputs`.
            progress: As for `get_imitation_weight`.
        """
        constraint = self.build_constraint(self.rules)
        if self.method == "penalty" or not self.has_constraint:
            log_probs, _ = Prior(self.rules.outputs, logits, context.get("mask")).log_prob(targets)
            penalty = constraint.penalty(logits, **context).sum() if self.method == "penalty" else 0
            return -log_probs.sum() + PENALTY_WEIGHT * penalty
        teacher = constraint(logits, **context)
        if self.method == "distil":
            return distillation_loss(teacher, targets, get_imitation_weight(progress), "sum")
        return teacher_loss(teacher, targets, "sum")

    def compute_imitation_loss(self, logits: Tensor, marginals: Tensor) -> Tensor:
        """Return the cross-entropy against a frozen teacher's `marginals`, which have the shape of `logits`."""
        expected_log_probs, _ = Prior(self.rules.outputs, logits).compute_expected_log_prob(marginals)
        return -expected_log_probs.sum()

    def compute_semantic_loss(self, logits: Tensor, context: Mapping[str, Any]) -> Tensor:
        """Return −log Z under `all_rules` and `function`, for examples that have no labels."""
        return -self.build_constraint(self.all_rules)(logits, **context).log_partition.sum()
