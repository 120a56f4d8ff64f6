"""The confidences of first-order rules, as one number for each rule."""

from collections.abc import Sequence

from foreknow.logic.rules.confidences import ConfidenceEntry, build_confidence_entry, require_learned
from foreknow.logic.rules.syntax import Rule


def get_stated_confidences(rules: Sequence[Rule]) -> list[float]:
    """Return the confidence written before each rule, or 0 for a hard rule or a `?:` rule."""
    return [0.0 if rule.is_hard else rule.confidence or 0.0 for rule in rules]


def transfer_confidences(
    new_rules: Sequence[Rule], old_rules: Sequence[Rule], old_confidences: Sequence[float]
) -> list[float]:
    """Return the confidences of `new_rules`. A `?:` rule gets that of the equivalent rule in `old_rules`."""
    learned = {
        rule.canonical_key: confidence for rule, confidence in zip(old_rules, old_confidences) if not rule.is_hard
    }
    require_learned(new_rules, learned)
    return [
        learned[rule.canonical_key] if rule.confidence is None else confidence
        for rule, confidence in zip(new_rules, get_stated_confidences(new_rules))
    ]


def report_learned_confidences(rules: Sequence[Rule], confidences: Sequence[float]) -> list[ConfidenceEntry]:
    """Return the entry of each `?:` rule for a training report."""
    return [build_confidence_entry(rule, value) for rule, value in zip(rules, confidences) if rule.confidence is None]
