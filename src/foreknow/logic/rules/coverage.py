"""Count how often rules apply and are violated on labelled data, and find the values that they exclude."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from foreknow.data.outputs import IGNORE_INDEX, Labels, Output, Tags, get_outputs_by_name
from foreknow.errors import ContradictionError
from foreknow.logic.rules.context import RuleContext
from foreknow.logic.rules.diagnosis import get_max_probe_length, is_probeable
from foreknow.logic.rules.instances import RuleInstances, build_output_reader
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.pairwise import build_pair_instances
from foreknow.logic.rules.spans import SpanRuleEvaluator, get_min_span_count, is_span_rule
from foreknow.logic.rules.syntax import Reference, Rule

_TRUTH_THRESHOLD = 0.5
"""A formula with a fractional truth, such as one on beliefs, counts as true from this value on."""


@dataclass
class Coverage:
    """Counts of the instances of one rule. Its *premise* is the left operand of the outermost `->`, or else true."""

    triggered_count: int
    """Over all examples, the instances whose premise is true or depends on an unknown label."""
    applies: np.ndarray
    """`(examples,)`: the instances whose inputs and labels are known and whose premise is true."""
    violations: np.ndarray
    """`(examples,)`: those among `applies` that are false."""


def _build_labelled_instances(
    rule: Rule, context: RuleContext, values: Mapping[str, np.ndarray]
) -> tuple[RuleInstances, np.ndarray]:
    """Return the instances of `rule` on the labels `values`, and whether all the labels of each are known."""
    if is_span_rule(rule):
        evaluator = SpanRuleEvaluator(rule, context)
        tags = values[evaluator.key]
        instances, _ = evaluator.build_instances(tags, np.arange(context.example_count))
        is_fully_tagged = (tags != IGNORE_INDEX).sum(1) >= context.lengths[evaluator.key]
        return instances, is_fully_tagged[instances.examples]
    instances = build_pair_instances(rule, context) if rule.in_document else RuleInstances.from_rule(rule, context)
    read_label = build_output_reader(values)
    is_known = np.ones((), dtype=bool)
    for node in rule.body.walk():
        if node.op == "output":
            is_known = is_known & (read_label(node.value, *instances.locate_leaf(node)) != IGNORE_INDEX)

    def read_label_or_zero(reference: Reference, examples: np.ndarray, positions: np.ndarray) -> np.ndarray:
        codes = read_label(reference, examples, positions)
        return np.where(codes == IGNORE_INDEX, 0, codes)

    return replace(instances, read_output=read_label_or_zero), is_known


def compute_coverage(rule: Rule, context: RuleContext, values: Mapping[str, np.ndarray]) -> Coverage:
    """Evaluate `rule` on `values`, which holds the labels of each output, with `IGNORE_INDEX` where unknown."""
    instances, is_known = _build_labelled_instances(rule, context, values)
    is_triggered = instances.get_applicable_mask()
    body = instances.rule.body
    if body.op == "implies":
        premise = body.args[0]
        is_undecided = ~is_known & premise.has_operator("output")
        is_triggered = is_triggered & ((instances.evaluate_formula(premise) >= _TRUTH_THRESHOLD) | is_undecided)
    is_applied = is_triggered & is_known
    is_violated = is_applied & (instances.evaluate_formula(body) < _TRUTH_THRESHOLD)

    def count_per_example(mask: np.ndarray) -> np.ndarray:
        return np.bincount(instances.examples.ravel(), mask.sum((1, 2)), context.example_count).astype(int)

    return Coverage(int(is_triggered.sum()), count_per_example(is_applied), count_per_example(is_violated))


def _mark_feasible_values(rules: Rules, length: int, is_unseen: Mapping[str, Tensor]) -> None:
    """Clear `is_unseen` for each value that occurs in an assignment of `length` tokens that satisfies `rules`.

    The logits favor unseen values, so if the mode contains none of them, no feasible assignment does.
    """
    outputs = get_outputs_by_name(rules.outputs)
    previous_count = None
    while (unseen_count := sum(int(mask.sum()) for mask in is_unseen.values())) != previous_count:
        previous_count = unseen_count
        logits = {
            key: mask.float().expand(length, -1) if isinstance(outputs[key], Tags) else mask.float()
            for key, mask in is_unseen.items()
        }
        with suppress(ContradictionError):
            mode = rules(next(iter(logits.values())) if isinstance(rules.outputs, Output) else logits).mode
            for key, mask in is_unseen.items():
                mask[mode[key] if isinstance(mode, dict) else mode] = False


def _format_value(key: str, output: Output, name: str) -> str:
    if isinstance(output, Labels):
        return f"{key}.{name}" if key else name
    return f'{key} = "{name}"'


def find_impossible_values(rules: Rules) -> list[str]:
    """Return the labels, classes and tags that the static hard rules exclude from every assignment."""
    # A rule that requires spans could need more tokens than a probe has.
    hard_rules = rules.select_rules(
        [
            rule
            for rule in rules.rules
            if rule.is_hard and rule.is_static and is_probeable(rule) and not get_min_span_count(rule)
        ]
    )
    outputs = get_outputs_by_name(rules.outputs)
    has_tags = any(isinstance(output, Tags) for output in outputs.values())
    is_unseen = {key: torch.ones(len(output), dtype=torch.bool) for key, output in outputs.items()}
    for length in range(1, get_max_probe_length(outputs) + 1) if has_tags else (0,):
        if not any(mask.any() for mask in is_unseen.values()):
            break
        _mark_feasible_values(hard_rules, length, is_unseen)
    return [
        _format_value(key, output, name)
        for key, output in outputs.items()
        for name, is_impossible in zip(output.names, is_unseen[key].tolist())
        if is_impossible
    ]
