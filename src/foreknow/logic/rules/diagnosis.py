"""Identify the rules that cause a contradiction or exceed a limit, and build the error that names them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from foreknow.data.outputs import Labels, Output, Tags
from foreknow.errors import ContradictionError, ForeknowError, IntractableError, format_truncated
from foreknow.inference.compiler.planner import UnsatisfiableError
from foreknow.logic.rules.batch import RuleBatch
from foreknow.logic.rules.circuit_block import RuleCompilationError
from foreknow.logic.rules.context import RuleContext
from foreknow.logic.rules.lowering import TooManyCasesError
from foreknow.logic.rules.program import CompiledRules
from foreknow.logic.rules.spans import get_min_span_count
from foreknow.logic.rules.syntax import Node, Reference, Rule

_DEFAULT_PROBE_LENGTH = 12
"""A *probe* is an example without inputs, on which the satisfiability of rules on tags is tested."""
_MAX_EXTRA_PROBE_LENGTH = 1000
_MAX_LISTED_RULES = 5


def _find_minimal_conflict(rules: list[Rule], is_conflict: Callable[[list[Rule]], bool]) -> list[Rule]:
    """Return a conflict in `rules` of which no proper subset is a conflict (QuickXplain, Junker 2004)."""

    def reduce_candidates(background: list[Rule], candidates: list[Rule], has_new_background: bool) -> list[Rule]:
        if has_new_background and is_conflict(background):
            return []
        if len(candidates) == 1:
            return candidates
        middle = len(candidates) // 2
        right_conflict = reduce_candidates(background + candidates[:middle], candidates[middle:], True)
        left_conflict = reduce_candidates(background + right_conflict, candidates[:middle], bool(right_conflict))
        return left_conflict + right_conflict

    return reduce_candidates([], rules, False)


def _find_sufficient_literals(node: Node, truth: bool) -> set[tuple[Reference, bool]]:
    """Return assignments to single labels, each of which alone gives `node` the value `truth`."""
    if node.op == "flag" and node.args[0].op == "output":
        return {(node.args[0].value, truth)}
    if node.op == "not":
        return _find_sufficient_literals(node.args[0], not truth)
    if node.op == "implies" and truth:
        return _find_sufficient_literals(node.args[0], False) | _find_sufficient_literals(node.args[1], True)
    if node.op == ("or" if truth else "and"):
        return {literal for arg in node.args for literal in _find_sufficient_literals(arg, truth)}
    return set()


def _eliminate_pure_literals(rules: list[Rule]) -> list[Rule]:
    """Repeatedly drop the rules on a label if one value satisfies them all. A hierarchy shrinks to its conflict."""
    literals_by_rule = {rule: _find_sufficient_literals(rule.body, True) for rule in rules}
    rules_by_label = defaultdict(set)
    for rule in rules:
        for reference in rule.outputs:
            rules_by_label[reference].add(rule)
    pending_labels = set(rules_by_label)
    while pending_labels:
        label = pending_labels.pop()
        label_rules = rules_by_label[label]
        if any(all((label, value) in literals_by_rule[rule] for rule in label_rules) for value in (False, True)):
            for rule in list(label_rules):
                del literals_by_rule[rule]
                for reference in rule.outputs:
                    rules_by_label[reference].discard(rule)
                    pending_labels.add(reference)
    return list(literals_by_rule)


def _is_satisfiable(rules: Sequence[Rule], context: RuleContext, examples: np.ndarray) -> bool:
    """Return whether any of `examples` has an assignment that satisfies `rules`. Intractable rules count as True."""
    logits = {}
    for key, output in context.outputs.items():
        shape = context.masks[key].shape if key in context.masks else (context.example_count,)
        logits[key] = torch.zeros(*shape, len(output))
    try:
        program = CompiledRules(rules, context.outputs)
        confidences = torch.zeros(1, len(rules), dtype=torch.float64)
        batch = RuleBatch(logits, context.lengths, program.build_tables(context), confidences)
    except RuleCompilationError as error:
        return not isinstance(error.cause, UnsatisfiableError)
    for example in examples:
        try:
            posteriors = program.build_posteriors(batch.select_examples(np.array([example])))
            if all(posterior.compute_log_partition() > -math.inf for posterior in posteriors):
                return True
        except RuleCompilationError as error:
            if not isinstance(error.cause, UnsatisfiableError):
                return True
    return False


def _build_contradiction_error(
    rules: list[Rule], context: RuleContext, examples: np.ndarray, location: str
) -> ContradictionError:
    conflict = _find_minimal_conflict(
        _eliminate_pure_literals(rules), lambda subset: not _is_satisfiable(subset, context, examples)
    )
    subject = (
        "this hard rule" if len(conflict) == 1 else f"these {len(conflict)} hard rules, which contradict each other"
    )
    lines = "".join(f"\n  {rule}" for rule in sorted(conflict, key=lambda rule: rule.line))
    return ContradictionError(
        f"{location}: no output satisfies {subject}. Correct one, or give it a confidence.{lines}"
    )


def _build_probes(outputs: Mapping[str, Output], max_length: int = _DEFAULT_PROBE_LENGTH) -> RuleContext:
    """Return a probe of each length from 1 to `max_length`, or a single one if there are no `Tags`."""
    mask = np.tri(max_length, dtype=bool)
    masks = {key: mask for key, output in outputs.items() if isinstance(output, Tags)}
    return RuleContext(outputs, (max_length if masks else 1,), masks)


def is_probeable(rule: Rule) -> bool:
    """Return whether short sequences can test a rule: it names no distant offset and does not compare positions."""
    has_short_offsets = all(abs(reference.offset) < _DEFAULT_PROBE_LENGTH // 2 for reference in rule.outputs)
    return has_short_offsets and not rule.body.has_operator("index")


def get_max_probe_length(outputs: Mapping[str, Output]) -> int:
    """Return a length at which transition rules can lead from any first tag through any tag to any last one."""
    max_tag_count = max((len(output) for output in outputs.values() if isinstance(output, Tags)), default=0)
    return _DEFAULT_PROBE_LENGTH + 2 * max_tag_count


def _check_sequence_rules(rules: list[Rule], outputs: Mapping[str, Output], source_name: str) -> None:
    """Raise if no probe satisfies `rules`, which are hard, static and probeable."""
    min_span_count = sum(map(get_min_span_count, rules))
    probes = _build_probes(outputs, _DEFAULT_PROBE_LENGTH + int(min(2 * min_span_count, _MAX_EXTRA_PROBE_LENGTH)))
    examples = np.arange(probes.example_count)
    # If the rules require spans, the longest probe is the most likely to satisfy them.
    if _is_satisfiable(rules, probes, examples[::-1] if min_span_count else examples):
        return
    probes = _build_probes(outputs, max(probes.example_count, get_max_probe_length(outputs)))
    examples = np.arange(probes.example_count)
    if not _is_satisfiable(rules, probes, examples):
        raise _build_contradiction_error(rules, probes, examples, source_name)


def compile_rules(rules: Sequence[Rule], outputs: Mapping[str, Output], source_name: str) -> CompiledRules:
    """Compile checked rules, or raise an error that names those which are contradictory or intractable."""
    try:
        program = CompiledRules(rules, outputs)
    except RuleCompilationError as error:
        raise explain_failure(error, _build_probes(outputs), source_name) from None
    has_tags = any(isinstance(output, Tags) for output in outputs.values())
    if has_tags and (
        probeable_rules := [rule for rule in rules if rule.is_hard and rule.is_static and is_probeable(rule)]
    ):
        _check_sequence_rules(probeable_rules, outputs, source_name)
    return program


def explain_failure(error: RuleCompilationError, context: RuleContext, source_name: str) -> ForeknowError:
    """Return the error for the user that corresponds to `error`."""
    location = source_name if error.example is None else context.format_location(error.example)
    if isinstance(error.cause, UnsatisfiableError):
        candidates = [rule for rule in error.rules if rule.is_hard and rule.is_static]
        return _build_contradiction_error(candidates, context, np.array([error.example or 0]), location)
    if isinstance(error.cause, TooManyCasesError) or len(error.rules) == 1:
        return IntractableError(
            f"{location}: this rule has too many cases for exact inference. Split it.\n  {error.rules[0]}"
        )
    names = []
    for key, label, *_ in (reference for rule in error.rules for reference in rule.outputs):
        output = context.outputs[key]
        names.append(output.names[label] if isinstance(output, Labels) and label is not None else key)
    return IntractableError(
        f"{location}: {len(error.rules):,} connected rules exceed the compilation budget of exact inference. They "
        f"connect {format_truncated(list(dict.fromkeys(names)))}. Remove rules so that these outputs form smaller "
        "independent groups.\n  " + format_truncated(error.rules, _MAX_LISTED_RULES, "\n  ")
    )


def check_examples(program: CompiledRules, context: RuleContext, examples: np.ndarray) -> None:
    """Raise a `ContradictionError` if the inputs or length of one of `examples` make the hard rules unsatisfiable."""
    if not program.can_be_unsatisfiable:
        return
    hard_rules = [rule for rule in program.rules if rule.is_hard]
    for example in examples:
        selection = np.array([example])
        if not _is_satisfiable(hard_rules, context, selection):
            raise _build_contradiction_error(hard_rules, context, selection, context.format_location(example))
