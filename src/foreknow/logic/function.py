"""A constraint whose score is an arbitrary Python function."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from foreknow.constraints.prior import TensorOrDict
from foreknow.constraints.sampled import SampledTeacher
from foreknow.data.outputs import Outputs
from foreknow.errors import DataError
from foreknow.logic.rules.module import Rules


class Function(nn.Module):
    """A constraint with the teacher q(y) ∝ p(y) · exp(confidence · score(y, inputs)), by importance sampling.

    Args:
        score: Called as `score(y, inputs)`, where `y` is an assignment with a leading `samples` dimension and `inputs`
            is the argument of the call. It returns `(samples, ...)`, one score per sample and example. Higher scores
            are more probable, and -inf excludes a sample.
        outputs: The output variables, or `Rules` on them. Inference on the rules is exact; only `score` is estimated.
        confidence: The factor of the score, finite and positive.
        samples: The number of samples per example, at least 2.

    Example:
        >>> import torch, foreknow as fk
        >>> def score_even_count(y, inputs):
        ...     return (y.sum(-1) % 2 == 0).float()
        >>> constraint = fk.Function(score_even_count, fk.Labels(["a", "b", "c"]), confidence=5.0, samples=256)
        >>> constraint(torch.tensor([2.0, -0.5, -2.0])).mode
        tensor([ True,  True, False])
    """

    def __init__(
        self, score: Callable[[Any, Any], Tensor], outputs: Outputs | Rules, confidence: float = 1.0, samples: int = 64
    ) -> None:
        super().__init__()
        if samples < 2:
            raise DataError(f"samples must be at least 2, got {samples}.")
        if not 0 < confidence < math.inf:
            raise DataError(f"confidence must be finite and positive, got {confidence}.")
        self.score = score
        self.confidence = confidence
        self.samples = samples
        self.rules = outputs if isinstance(outputs, Rules) else Rules("", outputs)
        self._no_rules = Rules("", self.rules.outputs)

    def _build_teacher(self, rules: Rules, logits: TensorOrDict, context: dict[str, Any]) -> SampledTeacher:
        inputs = context.get("inputs")
        return SampledTeacher(rules(logits, **context), lambda y: self.confidence * self.score(y, inputs), self.samples)

    def forward(self, logits: TensorOrDict, mask: TensorOrDict | None = None, **context: Any) -> SampledTeacher:
        """Return the teacher for a batch. The arguments are those of `Rules.forward`."""
        return self._build_teacher(self.rules, logits, {"mask": mask, **context})

    def penalty(self, logits: TensorOrDict, **context: Any) -> Tensor:
        """Return −confidence · E_p[score] plus the penalty of the rules, of shape `(...)`.

        The gradient is the score-function estimator with a leave-one-out baseline, which is unbiased.
        """
        q = self._build_teacher(self._no_rules, logits, context)
        if not q.scores.isfinite().all():
            raise DataError("penalty is an expectation of the score, so score must be finite, but it returned -inf.")
        advantages = (q.scores - q.scores.mean(0)).detach() / (self.samples - 1)
        surrogate = (advantages * (q.proposal_log_probs - q.proposal_log_probs.detach())).sum(0)
        expected_score = q.scores.mean(0) + surrogate
        return self.rules.penalty(logits, **context) - expected_score
