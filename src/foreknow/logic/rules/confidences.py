"""Fit the confidences of `?:` rules to labelled examples, with the network held fixed."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict

import numpy as np
import scipy.optimize
import torch

from foreknow.errors import DataError, format_truncated
from foreknow.logic.rules.layout import ArrayOrDict
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.syntax import Rule
from foreknow.logic.rules.teacher import RuleTeacher

DEFAULT_PRIOR_STD = 3.0
"""The standard deviation of the normal prior around 0. It keeps the confidence of a never violated rule finite."""
INFORMED_PRIOR_STD = 1.5
"""The standard deviation of the normal prior around a positive expected value."""
MIN_EVIDENCE = 1.0
"""The evidence in nats that a rule without an expected value needs to stay active, as in Akaike's criterion."""
MIN_ACTIVE_CONFIDENCE = 0.01
"""A learned confidence up to this value counts as zero in a verdict."""
_MIN_INITIAL_CONFIDENCE = 0.5
_CONTRADICTION_TEST_STEP = 0.5
"""A rule is contradicted if a confidence of minus this value raises the log posterior by more than `MIN_EVIDENCE`."""
_OPTIMIZER_OPTIONS = {"maxfun": 40, "ftol": 1e-5}
_MAX_LISTED_RULES = 5

type Verdict = Literal["supported", "mostly broken", "contradicted", "no evidence"]


class ConfidenceEntry(TypedDict):
    """One item of the "confidences" of a training report. `get_verdict` describes the values."""

    line: int
    text: str
    confidence: float
    evidence: NotRequired[float]
    verdict: Verdict
    applies: NotRequired[int]
    holds: NotRequired[int]


def get_verdict(
    confidence: float,
    evidence: float | None = None,
    *,
    is_contradicted: bool = False,
    applies: int | None = None,
    holds: int | None = None,
) -> Verdict:
    """Classify a learned confidence. Every task and integration reports this one definition.

    A rule is active if `confidence` exceeds `MIN_ACTIVE_CONFIDENCE` and `evidence`, where known, is positive.

    Args:
        confidence: The learned value.
        evidence: The decrease of the log posterior when this confidence alone is set to 0.
        is_contradicted: Whether the labels favor a negative confidence.
        applies: The number of instances of the rule whose premise holds on the labels.
        holds: The number of those instances whose conclusion holds too.

    Returns:
        For an active rule, "mostly broken" if it holds in under half of the instances to which it applies, and
        otherwise "supported". Such a rule can be active because it raises the odds of a rare label. For an inactive
        rule, "contradicted" or "no evidence".

    Example:
        >>> get_verdict(2.0, applies=10, holds=9), get_verdict(2.0, applies=10, holds=4), get_verdict(0.0)
        ('supported', 'mostly broken', 'no evidence')
    """
    if confidence > MIN_ACTIVE_CONFIDENCE and (evidence is None or evidence > 0):
        is_mostly_violated = applies is not None and holds is not None and 2 * holds < applies
        return "mostly broken" if is_mostly_violated else "supported"
    return "contradicted" if is_contradicted or confidence < -MIN_ACTIVE_CONFIDENCE else "no evidence"


def build_confidence_entry(
    rule: Rule,
    confidence: float,
    evidence: float | None = None,
    *,
    is_contradicted: bool = False,
    applies: int | None = None,
    holds: int | None = None,
) -> ConfidenceEntry:
    """Return the report entry of a `?:` rule. The arguments are those of `get_verdict`; unknown ones get no key."""
    verdict = get_verdict(confidence, evidence, is_contradicted=is_contradicted, applies=applies, holds=holds)
    entry: ConfidenceEntry = {"line": rule.line, "text": rule.text, "confidence": confidence, "verdict": verdict}
    if evidence is not None:
        entry["evidence"] = evidence
    if applies is not None and holds is not None:
        entry["applies"] = applies
        entry["holds"] = holds
    return entry


@dataclass(frozen=True)
class Confidence:
    """The result of `fit_confidences` for one `?:` rule."""

    rule: Rule
    value: float
    evidence: float
    """The decrease of the log posterior, in nats, when this confidence alone is set to 0."""
    verdict: Verdict
    """"supported"; "contradicted" by the labels; or "no evidence" that the rule improves on the network."""


class _ConfidenceObjective:
    """The negative log posterior of the learned confidences, under independent normal priors."""

    def __init__(self, rules: Rules, batches: list[tuple[RuleTeacher, ArrayOrDict]], prior_means: np.ndarray) -> None:
        self._batches = batches
        self._confidences = rules.get_confidence_tensor(torch.device("cpu")).detach()
        self._learned_indices = torch.tensor(rules.learned_indices, dtype=torch.long)
        self._prior_means = prior_means
        self._prior_precisions = np.where(prior_means > 0, INFORMED_PRIOR_STD, DEFAULT_PRIOR_STD) ** -2

    def compute_loss_and_gradient(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        deviations = values - self._prior_means
        loss = self._prior_precisions @ deviations**2 / 2
        gradient = self._prior_precisions * deviations
        parameters = torch.tensor(values, requires_grad=True)
        for teacher, targets in self._batches:
            with torch.enable_grad():
                confidences = self._confidences.index_copy(1, self._learned_indices, parameters[None])
                log_probs = teacher.with_confidences(confidences).log_prob(targets).double()
                # Targets that violate a hard rule are skipped. The last term keeps `parameters` in the graph.
                log_likelihood = log_probs.where(log_probs > -math.inf, 0).sum() + 0 * parameters.sum()
            loss = loss - log_likelihood.item()
            gradient = gradient - torch.autograd.grad(log_likelihood, parameters)[0].numpy()
        return loss, gradient

    def compute_loss_with(self, values: np.ndarray, index: int, value: float) -> float:
        """Return the loss at `values`, with `values[index]` replaced by `value`."""
        modified_values = values.copy()
        modified_values[index] = value
        loss, _ = self.compute_loss_and_gradient(modified_values)
        return loss

    def minimize_loss(self, initial_values: np.ndarray, is_active: np.ndarray) -> np.ndarray:
        """Return the best values that are nonnegative, and 0 where `is_active` is False."""
        return scipy.optimize.minimize(
            self.compute_loss_and_gradient,
            np.where(is_active, initial_values, 0),
            jac=True,
            bounds=[(0, None if is_free else 0) for is_free in is_active],
            options=_OPTIMIZER_OPTIONS,
        ).x


def fit_confidences(
    rules: Rules, batches: Iterable[tuple[RuleTeacher, ArrayOrDict]], expected: Sequence[float] | None = None
) -> list[Confidence]:
    """Set the confidences of the `?:` rules to maximize Σ log q(y) under a normal prior, with the network fixed.

    A rule whose evidence is below one nat gets the confidence 0, unless it has a positive `expected` value.

    Args:
        rules: The module, whose learned confidences are modified in place.
        batches: Pairs of a teacher that `rules` returned for detached logits, and the targets y. Use examples on which
            the network did not train, because on its training set it already predicts what the rules imply.
        expected: The mean of the prior for each `?:` rule, by default 0.

    Returns:
        The confidence, evidence and verdict of each `?:` rule, in the order of the rules.

    Example:
        >>> import torch, foreknow as fk
        >>> rules = fk.Rules("?: dog -> animal\\n?: not animal", fk.Labels(["dog", "animal"]))
        >>> y = torch.tensor([[1, 1], [0, 1], [0, 1], [0, 0]]).repeat(25, 1)
        >>> for confidence in fk.fit_confidences(rules, [(rules(torch.zeros(100, 2)), y)]):
        ...     print(confidence.rule, "is", confidence.verdict)
        line 1: ?: dog -> animal is supported
        line 2: ?: not animal is contradicted
    """
    batch_list = list(batches)
    if not rules.learned_indices:
        return []
    prior_means = np.zeros(len(rules.learned_indices)) if expected is None else np.array(expected, dtype=float)
    objective = _ConfidenceObjective(rules, batch_list, prior_means)
    values = np.maximum(prior_means, _MIN_INITIAL_CONFIDENCE)
    is_active = np.ones(len(values), dtype=bool)
    while True:
        values = objective.minimize_loss(values, is_active)
        min_loss, _ = objective.compute_loss_and_gradient(values)
        evidence = np.zeros(len(values))
        for index in np.flatnonzero(values).tolist():
            evidence[index] = objective.compute_loss_with(values, index, 0) - min_loss
        is_weak = (values > 0) & (prior_means == 0) & (evidence < MIN_EVIDENCE)
        if not is_weak.any():
            break
        # Two equivalent rules each have little evidence, so only the weaker half is removed before fitting again.
        is_active &= ~is_weak | (evidence > np.median(evidence[is_weak]))
    rules.set_confidences(values.tolist())

    results = []
    for index, (rule_index, value, rule_evidence) in enumerate(
        zip(rules.learned_indices, values.tolist(), evidence.tolist())
    ):
        is_contradicted = value == 0 and (
            min_loss - objective.compute_loss_with(values, index, -_CONTRADICTION_TEST_STEP) > MIN_EVIDENCE
        )
        verdict = get_verdict(value, rule_evidence, is_contradicted=is_contradicted)
        results.append(Confidence(rules.rules[rule_index], value, rule_evidence, verdict))
    return results


def require_learned(rules: Iterable[Rule], learned: Container[str]) -> None:
    """Raise a `DataError` for the `?:` rules whose `meaning` is not in `learned`, which training has fitted."""
    if untrained_rules := [rule for rule in rules if rule.confidence is None and rule.canonical_key not in learned]:
        raise DataError(
            "Only training can learn a confidence. Write a number in place of '?' in:\n  "
            + format_truncated(untrained_rules, _MAX_LISTED_RULES, "\n  ")
        )
