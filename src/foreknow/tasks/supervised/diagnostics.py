"""Counts how often rules apply to examples and hold for their labels, and warns about suspicious rules."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from foreknow.data.examples import Example
from foreknow.data.outputs import get_outputs_by_name
from foreknow.errors import format_count, format_truncated, warn
from foreknow.logic.rules.coverage import compute_coverage
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.syntax import Rule
from foreknow.tasks.supervised.rule_inputs import (
    build_input_context,
    build_rule_arguments,
    create_uniform_logits,
    encode_targets,
    iterate_chunks,
)
from foreknow.tasks.supervised.schema import ExampleSchema

_MAX_RECORDED_LOCATIONS = 5
_MAX_LISTED_LOCATIONS = 3
_MAX_LISTED_RULES = 5


@dataclass
class RuleStatistics:
    """Counts over the instances of one rule in a data set."""

    triggered_count: int = 0
    """The instances whose condition is met, whether or not their labels are known."""
    applicable_count: int = 0
    """The triggered instances whose labels are known."""
    satisfied_count: int = 0
    violating_example_count: int = 0
    violation_locations: list[str] = field(default_factory=list)
    """The source locations of the first few violating examples."""


def format_rule_list(rules: Sequence[object]) -> str:
    """Return the first few rules, each on a new indented line."""
    return "\n  " + format_truncated(rules, _MAX_LISTED_RULES, "\n  ")


def compute_rule_statistics(
    schema: ExampleSchema, rules: Rules, examples: Iterable[Example]
) -> dict[Rule, RuleStatistics]:
    """Evaluate each rule on the examples' labels.

    Raises:
        ContradictionError: If an example's inputs leave no output that satisfies the hard rules.
    """
    statistics = {rule: RuleStatistics() for rule in rules.rules}
    hard_rules = None
    if any(rule.is_hard and not rule.is_static for rule in rules.rules):
        hard_rules = rules.select_rules([rule for rule in rules.rules if rule.is_hard])
    for chunk in iterate_chunks(rules, examples):
        context = build_input_context(schema, rules, chunk)
        targets = dict.fromkeys(get_outputs_by_name(schema.outputs), encode_targets(schema, chunk))
        if hard_rules is not None:
            arguments = build_rule_arguments(schema, hard_rules, chunk)
            _ = hard_rules(create_uniform_logits(schema, chunk), **arguments).log_partition  # Raises if unsatisfiable.
        for rule, totals in statistics.items():
            coverage = compute_coverage(rule, context, targets)
            (violating_indices,) = coverage.violations.nonzero()
            totals.triggered_count += coverage.triggered_count
            totals.applicable_count += int(coverage.applies.sum())
            totals.satisfied_count += int(coverage.applies.sum() - coverage.violations.sum())
            totals.violating_example_count += len(violating_indices)
            free_count = _MAX_RECORDED_LOCATIONS - len(totals.violation_locations)
            totals.violation_locations += [chunk[index].source_location for index in violating_indices[:free_count]]
    return statistics


def report_violated_rules(statistics: dict[Rule, RuleStatistics]) -> list[dict[str, object]]:
    """Warn about the hard rules that training labels violate, and return them as the report's "broken" entries."""
    violated = {rule: totals for rule, totals in statistics.items() if rule.is_hard and totals.violating_example_count}
    descriptions = [
        f"{rule}\n    {format_count(totals.violating_example_count, 'row')}: "
        + format_truncated(totals.violation_locations, _MAX_LISTED_LOCATIONS, "; ")
        for rule, totals in violated.items()
    ]
    if descriptions:
        warn(
            "Some training labels break hard rules. Those rows are trained on without the rules."
            + format_rule_list(descriptions)
        )
    return [
        {"line": rule.line, "text": rule.text, "rows": totals.violating_example_count}
        for rule, totals in violated.items()
    ]


def report_untriggered_rules(
    schema: ExampleSchema,
    rules: Rules,
    statistics: dict[Rule, RuleStatistics],
    unlabelled: Sequence[Example],
    has_labels: bool,
) -> None:
    """Warn about the user's rules that neither the labelled examples in `statistics` nor `unlabelled` trigger."""
    untriggered = [rule for rule, totals in statistics.items() if rule.line and not totals.triggered_count]
    if untriggered and unlabelled:
        unlabelled_statistics = compute_rule_statistics(schema, rules.select_rules(untriggered), unlabelled)
        untriggered = [
            rule
            for rule in untriggered
            if not unlabelled_statistics[rule].triggered_count and (has_labels or not rule.is_static)
        ]
    if untriggered:
        warn("These rules never apply to the examples:" + format_rule_list(untriggered))
