"""Attribute each difference between the network's prediction and the teacher's mode to rules."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from foreknow.data.outputs import Labels, Tags
from foreknow.logic.rules.context import RuleContext
from foreknow.logic.rules.instances import OutputReader, RuleInstances, build_output_reader
from foreknow.logic.rules.pairwise import PairwiseFactors
from foreknow.logic.rules.spans import SpanRuleEvaluator, is_span_rule
from foreknow.logic.rules.syntax import Reference, Rule

_MAX_CHUNK_CELLS = 1_000_000
_VIOLATION_TOLERANCE = 1e-9
_CHANGE_DTYPE = np.dtype([("id", int), ("example", int), ("index", int), ("old_value", int)])
"""One change to an output. Its "index" is that of the label or the unmasked token, or 0 for a class."""


@dataclass
class Change:
    """One variable whose value in the teacher's mode differs from the network's own prediction."""

    name: str
    """The name of the variable in rules, such as `dog`, `label` or `tag`."""
    position: int | None
    """The index of the token, counting masked tokens too. It is None unless the variable is a tag."""
    before: str | bool
    after: str | bool
    rules: list[Rule] = field(default_factory=list)
    """The rules whose violation would increase if this change alone were reverted."""

    def __str__(self) -> str:
        variable = self.name if self.position is None else f"{self.name}[{self.position}]"
        reasons = "; ".join(map(str, self.rules)) or "a tie between equally probable outputs"
        return f"{variable}: {self.before} -> {self.after}, because of {reasons}"


def _find_required_span_changes(evaluator: SpanRuleEvaluator, mode: np.ndarray, records: np.ndarray) -> Iterator[int]:
    """Adjacent changes are reverted together, since they create or remove one span."""
    is_gap = (np.diff(records["example"]) != 0) | (np.diff(records["index"]) != 1)
    for run in np.split(records, np.flatnonzero(is_gap) + 1):
        examples = np.repeat(run["example"][0], 2)
        tags = mode[examples]
        tags[1, run["index"]] = run["old_value"]
        current_violation, reverted_violation = evaluator.compute_violations(tags, examples)
        if reverted_violation > current_violation + _VIOLATION_TOLERANCE:
            yield from run["id"]


def _build_reverting_reader(read_mode: OutputReader, key: str, records: np.ndarray) -> OutputReader:
    """Return a reader with one row per record, in which that record's change is reverted."""
    changed_indices = records["index"][:, None, None]
    old_values = records["old_value"][:, None, None]

    def read_output(reference: Reference, examples: np.ndarray, positions: np.ndarray) -> np.ndarray:
        indices = positions if reference.label is None else reference.label
        is_reverted = (reference.key == key) & (indices == changed_indices)
        return np.where(is_reverted, old_values, read_mode(reference, examples, positions))

    return read_output


def _find_required_changes(
    rule: Rule, context: RuleContext, mode: Mapping[str, np.ndarray], key: str, records: np.ndarray
) -> Iterator[int]:
    """Yield the id of each change to the output `key` whose reversal increases the violation of `rule`."""
    if is_span_rule(rule):
        yield from _find_required_span_changes(SpanRuleEvaluator(rule, context), mode[key], records)
        return
    read_mode = build_output_reader(mode)
    instances_per_example = RuleInstances.from_rule(rule, context, records["example"][:1]).is_valid.size
    for chunk in np.array_split(records, 1 + len(records) * instances_per_example // _MAX_CHUNK_CELLS):
        instances = RuleInstances.from_rule(rule, context, chunk["example"])
        reverted = replace(instances, read_output=_build_reverting_reader(read_mode, key, chunk)).compute_violations()
        current = replace(instances, read_output=read_mode).compute_violations()
        yield from chunk["id"][(reverted - current).sum((1, 2)) > _VIOLATION_TOLERANCE]


def _compute_pairwise_increases(
    factors: PairwiseFactors, rule: Rule, before: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """Return `(examples, tokens)`: the increase in a document rule's violation if one tag of `after` is reverted."""
    pair_indices, violations = factors.violations[rule]
    tokens = factors.tokens[:, pair_indices]
    instances = np.arange(len(pair_indices))
    left_tags, right_tags = after.ravel()[tokens]
    old_left_tags, old_right_tags = before.ravel()[tokens]
    current = violations[instances, left_tags, right_tags]
    increases = np.zeros(after.size)
    np.add.at(increases, tokens[0], violations[instances, old_left_tags, right_tags] - current)
    np.add.at(increases, tokens[1], violations[instances, left_tags, old_right_tags] - current)
    return increases.reshape(after.shape)


def _build_change(context: RuleContext, key: str, example: int, index: int, old_value: int, new_value: int) -> Change:
    output = context.outputs[key]
    if isinstance(output, Labels):
        name = f"{key}.{output.names[index]}" if key else output.names[index]
        return Change(name, None, bool(old_value), bool(new_value))
    position = int(np.flatnonzero(context.masks[key][example])[index]) if isinstance(output, Tags) else None
    return Change(key, position, output.names[old_value], output.names[new_value])


def explain_changes(
    rules: Sequence[Rule],
    context: RuleContext,
    pairwise_factors: Sequence[PairwiseFactors],
    prediction: Mapping[str, np.ndarray],
    mode: Mapping[str, np.ndarray],
) -> list[list[Change]]:
    """Return each example's changes from the network's `prediction` to `mode`, attributed to members of `rules`."""
    changes_by_example: list[list[Change]] = [[] for _ in range(context.example_count)]
    for key, output in context.outputs.items():
        before, after = (values[:, None] if values.ndim == 1 else values for values in (prediction[key], mode[key]))
        examples, indices = np.nonzero((before != after) & (after >= 0))
        columns = [np.arange(len(examples)), examples, indices, before[examples, indices]]
        records = np.asarray(np.rec.fromarrays(columns, dtype=_CHANGE_DTYPE))
        changes = []
        ids_by_label = defaultdict(list)
        for change_id, example, index, old_value in records.tolist():
            change = _build_change(context, key, example, index, old_value, after[example, index])
            changes.append(change)
            changes_by_example[example].append(change)
            ids_by_label[index if isinstance(output, Labels) else None].append(change_id)
        for rule in rules:
            labels = (reference.label for reference in rule.outputs if reference.key == key)
            candidate_ids = {change_id for label in labels for change_id in ids_by_label.get(label, ())}
            if candidate_ids and not rule.in_document:
                for change_id in _find_required_changes(rule, context, mode, key, records[sorted(candidate_ids)]):
                    changes[change_id].rules.append(rule)
        for factors in pairwise_factors:
            for rule in factors.violations:
                if factors.key == key and rule in rules:
                    increases = _compute_pairwise_increases(factors, rule, before, after)
                    for change_id in np.flatnonzero(increases[examples, indices] > 0):
                        changes[change_id].rules.append(rule)
    return changes_by_example
