"""A replacement for a cross-entropy loss that trains with rules."""

import heapq
import math
import random
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from foreknow.data.outputs import IGNORE_INDEX, Labels, Output, Tags
from foreknow.data.sources import Knowledge
from foreknow.errors import DataError, format_suggestion
from foreknow.logic.rules.confidences import Confidence, fit_confidences
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.parser import to_rule_source
from foreknow.logic.rules.teacher import RuleTeacher
from foreknow.training.objective import Method, RuleObjective

METHODS = ("distil", "through", "decode")
MAX_VALIDATION_EXAMPLES = 1000
"""The number of examples on which confidences are fitted."""
_DECISION_MARGIN = 1e-4
_MIN_LABEL_PROBABILITY = 1e-7
_MIN_CLASS_PROBABILITY = 1e-30


def _move_mask_to_cpu(context: dict[str, Any]) -> dict[str, Any]:
    mask = context.get("mask")
    return context if mask is None else context | {"mask": torch.as_tensor(mask).cpu()}


class ValidationSample:
    """A uniform random sample of a validation run's batches, with about `MAX_VALIDATION_EXAMPLES` examples in total."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._heap: list[tuple[float, RuleTeacher, Tensor]] = []
        self._example_count = 0

    @property
    def batches(self) -> list[tuple[RuleTeacher, Tensor]]:
        return [(teacher, targets) for _, teacher, targets in self._heap]

    def add_batch(self, build_teacher: Callable[[], RuleTeacher], targets: Tensor) -> None:
        """Offer a batch to the sample. `build_teacher` is called only if the batch is accepted."""
        priority = self._random.random()
        if self._example_count < MAX_VALIDATION_EXAMPLES or priority > self._heap[0][0]:
            heapq.heappush(self._heap, (priority, build_teacher(), targets.cpu()))
            self._example_count += len(targets)
            while self._example_count - len(self._heap[0][2]) >= MAX_VALIDATION_EXAMPLES:
                self._example_count -= len(heapq.heappop(self._heap)[2])


class RulesLoss(nn.Module):
    """A loss on logits and targets that trains with the hard rules, and decodes under all rules.

    Soft rules apply only at prediction time. The confidences of `?:` rules are fitted on validation examples and not by
    the optimizer, because a network fits its training set so well that the rules would appear to add nothing.
    Inference runs on the CPU, and results are returned on the device of the logits.

    Args:
        rules: The path of a rules file, or the rules' text.
        outputs: `Classes`, `Labels` or `Tags`.
        method: How the hard rules enter the loss. "distil" trains a network that is accurate without them, "through"
            one that depends on them, and "decode" applies them only at prediction time.
        inputs: As for `Rules`.

    Example:
        >>> import torch, foreknow as fk
        >>> from foreknow.integrations.lightning import RulesLoss
        >>> loss = RulesLoss("dog -> animal", fk.Labels(["dog", "animal"]), method="through")
        >>> loss(torch.zeros(1, 2), torch.tensor([[1, 1]]))  # log(3) / 2 labels
        tensor(0.5493)
        >>> loss.decode(torch.tensor([[3.0, -1.0]]))
        tensor([[True, True]])
    """

    def __init__(
        self, rules: Knowledge, outputs: Output, method: str = "distil", inputs: Collection[str] | None = None
    ) -> None:
        super().__init__()
        if method not in METHODS:
            suggestion = format_suggestion(str(method), METHODS)
            raise DataError(f"method must be one of {', '.join(METHODS)}, got {method!r}.{suggestion}")
        if not isinstance(outputs, Output):
            raise DataError(f"outputs must be Classes(names), Labels(names) or Tags(names), got {outputs!r:.60}.")
        self.outputs = outputs
        self.method = method
        self.rules = Rules(to_rule_source(rules), outputs, inputs).requires_grad_(False)
        self._objective = RuleObjective(self.rules, cast(Method, method))
        self._initial_confidences = self.rules.confidences
        self.validation_sample: ValidationSample | None = None
        """While this is set, each call offers its batch to it."""
        self.is_fitting = False
        """Whether a training run that will fit the `?:` rules is in progress. Until then each confidence is 1."""

    def compute_total_loss(self, logits: Tensor, y: Tensor, **context: Any) -> Tensor:
        """Return the sum of the loss over all targets that are not −100. The arguments are those of `forward`."""
        context = _move_mask_to_cpu(context)
        cpu_logits = logits.cpu()
        with torch.autocast("cpu", enabled=False):
            if not self._objective.has_constraint:  # The objective then skips the rules, which validate the arguments.
                self._objective.rules.build_context(cpu_logits, **context)
            return self._objective.compute_loss(cpu_logits, y.cpu(), context).to(logits.device)

    def forward(self, logits: Tensor, y: Tensor, **context: Any) -> Tensor:
        """Return the mean loss of a batch.

        For `Classes` and `Labels` the mean is over the targets that are not −100, as in `CrossEntropyLoss`. For `Tags`
        it is over sequences, so that accumulating batches of equal size gives the gradient of their union.

        Args:
            logits: `(..., classes)`, `(..., labels)` or `(..., tokens, tags)`.
            y: `(...)` of class indices, `(..., labels)` of 0 or 1, or `(..., tokens)` of tag indices.
            **context: The other arguments of `Rules`. The default `mask` excludes the tokens whose target is −100.
        """
        if isinstance(self.outputs, Tags) and context.get("mask") is None:
            context["mask"] = y != IGNORE_INDEX
        if self.validation_sample is not None:
            self.validation_sample.add_batch(lambda: self.build_teacher(logits, **context), y)
        count = math.prod(y.shape[:-1]) if isinstance(self.outputs, Tags) else int((y != IGNORE_INDEX).sum())
        return self.compute_total_loss(logits, y, **context) / max(count, 1)

    def build_teacher(self, logits: Tensor, **context: Any) -> RuleTeacher:
        """Return the teacher under all the rules, on the CPU and without gradients."""
        with torch.autocast("cpu", enabled=False):
            return self.rules(logits.detach().cpu(), **_move_mask_to_cpu(context))

    def decode(self, logits: Tensor, **context: Any) -> Tensor:
        """Return the most probable output under the rules. It replaces `logits.argmax(-1)` or `logits > 0`."""
        self.require_confidences("Add the LearnConfidences callback to the Trainer, or call learn()")
        with torch.autocast("cpu", enabled=False):
            return self.build_teacher(logits, **context).mode.to(logits.device)

    def compute_decision_logits(self, logits: Tensor, **context: Any) -> Tensor:
        """Return the logits of the teacher's marginals, shifted so that their argmax or sign is the teacher's mode."""
        with torch.autocast("cpu", enabled=False):
            teacher = self.build_teacher(logits, **context)
            marginals = teacher.marginals.to(logits.device)
            mode = teacher.mode.to(logits.device)
        if isinstance(self.outputs, Labels):
            log_odds = marginals.logit(_MIN_LABEL_PROBABILITY)
            return torch.where(mode, log_odds.clamp_min(_DECISION_MARGIN), log_odds.clamp_max(-_DECISION_MARGIN))
        log_probs = marginals.clamp_min(_MIN_CLASS_PROBABILITY).log()
        mode_indices = mode.clamp_min(0)[..., None]
        max_log_probs, max_indices = log_probs.max(-1, keepdim=True)
        mode_log_probs = torch.where(max_indices == mode_indices, max_log_probs, max_log_probs + _DECISION_MARGIN)
        return torch.where(mode[..., None] == IGNORE_INDEX, logits, log_probs.scatter(-1, mode_indices, mode_log_probs))

    def learn(self, batches: Sequence[tuple[RuleTeacher, Tensor]]) -> list[Confidence]:
        """Fit the `?:` rules to `(teacher, targets)` batches of examples that the network did not train on."""
        with torch.autocast("cpu", enabled=False):
            return fit_confidences(self.rules, batches)

    def require_confidences(self, hint: str) -> None:
        """Raise a `DataError` that includes `hint` if the `?:` rules are neither fitted nor being fitted."""
        if self.rules.learned_indices and not self.is_fitting and self.rules.confidences == self._initial_confidences:
            raise DataError(
                f"The '?:' rules have not been fitted on held-out examples, so their confidences are unknown. {hint}, "
                "or write a number instead of '?'."
            )
