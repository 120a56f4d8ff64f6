"""Inference on one sequence of tags whose rules each read a short window of positions.

A trellis has an edge for each window of tags that the static hard rules allow. A *window rule* weighs the edges, and
every other rule weighs the tags at single positions.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foreknow.inference.chain import MAX_WINDOWS, Chain, Trellis, enumerate_windows
from foreknow.inference.query import Query
from foreknow.logic.rules.batch import RuleBatch, compute_hard_log_weights
from foreknow.logic.rules.factors import Factor
from foreknow.logic.rules.syntax import Reference, Rule
from foreknow.logic.rules.truth import OUT_OF_RANGE, CodedColumn, CodeTable, evaluate_truth


def _is_window_rule(rule: Rule) -> bool:
    return len(rule.outputs) > 1 or (rule.is_static and rule.has_quantified_output)


def is_compiled_into_trellis(rule: Rule) -> bool:
    """Return whether the trellis represents `rule` completely, so that it needs no factor."""
    return rule.is_static and _is_window_rule(rule)


def _get_offset_range(rule: Rule) -> tuple[int, int]:
    offsets = [0, *(reference.offset for reference in rule.outputs)]
    return min(offsets), max(offsets)


def _get_markov_order(rules: Sequence[Rule]) -> int:
    offset_ranges = map(_get_offset_range, filter(_is_window_rule, rules))
    return max([1, *(max_offset - min_offset for min_offset, max_offset in offset_ranges)])


def can_use_chain(rules: Sequence[Rule], tag_count: int) -> bool:
    """Return whether each rule reads one window or one position, and the windows number at most `MAX_WINDOWS`."""
    for rule in rules:
        has_fixed_position = not all(reference.variable for reference in rule.outputs)
        if (rule.has_quantified_output and len(rule.indices) > 1) or (has_fixed_position and len(rule.outputs) > 1):
            return False
    return (_get_markov_order(rules) + 1) * math.log(tag_count + 1) <= math.log(MAX_WINDOWS)


class ChainWeights(NamedTuple):
    """The log weights of a chain. The example and step axes have size 1 where the weights do not vary."""

    logits: Tensor
    tags: Tensor
    """`(examples, positions, tags)`, with no positions if no rule weighs single tags."""
    edges: Tensor
    """`(examples, steps, edges)`."""
    constant: Tensor | None
    """`(examples,)`: the log weight that does not depend on the tags."""


class ChainBlock:
    """The block for one `Tags` output whose rules satisfy `can_use_chain`.

    Args:
        key: The key of the output.
        code_table: Its tags.
        rule_indices: The rules of the block, each with its column in `RuleBatch.confidences`.
        factors: The factors of the rules that are not compiled into the trellis.
    """

    def __init__(
        self, key: str, code_table: CodeTable, rule_indices: Mapping[Rule, int], factors: Mapping[Rule, Factor]
    ) -> None:
        self.key = key
        self.rule_indices = rule_indices
        self.methods = Counter({"chain": 1})
        self._code_table = code_table
        tag_count = len(code_table.texts)

        trellis_rules = [rule for rule in rule_indices if is_compiled_into_trellis(rule)]
        windows = enumerate_windows(tag_count, _get_markov_order(list(rule_indices)))
        for rule in trellis_rules:
            if rule.is_hard:
                windows = windows[self._evaluate_windows(rule, windows) == 0]
        self.trellis, windows = Trellis.from_windows(windows, tag_count)

        soft_rules = [rule for rule in trellis_rules if not rule.is_hard]
        self._soft_indices = [rule_indices[rule] for rule in soft_rules]
        soft_violations = [self._evaluate_windows(rule, windows) for rule in soft_rules]
        self._soft_violations = np.array(soft_violations).reshape(len(soft_rules), len(windows))

        factor_rules = [rule for rule in rule_indices if not is_compiled_into_trellis(rule)]
        self._window_rules = [rule for rule in factor_rules if _is_window_rule(rule)]
        self._unary_rules = [rule for rule in factor_rules if not _is_window_rule(rule)]
        self.cells_per_token = len(self._window_rules) * len(windows) + len(self._unary_rules) * tag_count
        self._cases: dict[Rule, np.ndarray] = {}
        """The case of each edge for a window rule; otherwise of each tag, and last of a position out of range."""
        for rule in self._window_rules:
            self._cases[rule] = factors[rule].find_cases(self._get_window_codes(rule, windows))
        tag_codes = np.append(np.arange(tag_count), OUT_OF_RANGE)
        for rule in self._unary_rules:
            self._cases[rule] = factors[rule].find_cases(dict.fromkeys(rule.outputs, tag_codes))

    def _get_window_codes(self, rule: Rule, windows: np.ndarray) -> dict[Reference, np.ndarray]:
        """Return the tag at each offset of `rule` in each window. A window ends at the rule's maximum offset."""
        padding_symbol = len(self._code_table.texts)
        codes = np.where(windows == padding_symbol, OUT_OF_RANGE, windows)
        min_offset, max_offset = _get_offset_range(rule)
        return {
            Reference(self.key, None, rule.indices[0], offset): codes[:, offset - max_offset - 1]
            for offset in range(min_offset, max_offset + 1)
        }

    def _evaluate_windows(self, rule: Rule, windows: np.ndarray) -> np.ndarray:
        """Return the violation of a static rule in each window."""
        codes = self._get_window_codes(rule, windows)
        is_instance = codes[Reference(self.key, None, rule.indices[0], 0)] != OUT_OF_RANGE
        truth = evaluate_truth(rule.body, lambda leaf: CodedColumn(codes[leaf.value], self._code_table))
        return np.where(is_instance, 1 - truth, 0)

    def compute_weights(self, batch: RuleBatch) -> ChainWeights:
        logits = batch.logits[self.key]
        if self._soft_indices:
            penalties = batch.confidences[:, self._soft_indices] @ batch.to_tensor(self._soft_violations)
            edge_weights = -penalties[:, None]
        else:
            edge_weights = batch.confidences.new_zeros(1, 1, len(self.trellis.source))
        if self._window_rules:
            violations = [self._get_edge_violations(batch, rule) for rule in self._window_rules]
            edge_weights = edge_weights + self._sum_log_weights(batch, self._window_rules, violations)
        tag_weights = batch.log_potentials.get(self.key)
        constant = None
        if self._unary_rules:
            violations = [self._get_tag_violations(batch, rule) for rule in self._unary_rules]
            weights = self._sum_log_weights(batch, self._unary_rules, violations)
            tag_weights = weights[:, :-1] if tag_weights is None else tag_weights + weights[:, :-1]
            constant = weights[:, -1, 0]
        if tag_weights is None:
            tag_weights = batch.confidences.new_zeros(len(logits), 0, logits.shape[2])
        return ChainWeights(logits, tag_weights, edge_weights, constant)

    def build_posterior(self, batch: RuleBatch) -> "ChainPosterior":
        logits, tag_weights, edge_weights, constant = self.compute_weights(batch)
        query = Query(Chain(self.trellis, batch.lengths[self.key]), logits, tag_weights, edge_weights)
        return ChainPosterior(self.key, query, constant)

    def _sum_log_weights(self, batch: RuleBatch, rules: list[Rule], violations: list[np.ndarray]) -> Tensor:
        """Return the total log weight of `rules`, with the shape that each array of `violations` has."""
        hard_violations = [array for rule, array in zip(rules, violations) if rule.is_hard]
        weights = batch.to_tensor(compute_hard_log_weights(sum(hard_violations, np.zeros_like(violations[0]))))
        if soft_violations := {rule: array for rule, array in zip(rules, violations) if not rule.is_hard}:
            confidences = batch.confidences[:, None, [self.rule_indices[rule] for rule in soft_violations]]
            stacked = batch.to_tensor(np.stack(list(soft_violations.values()), axis=1))
            weights = weights - (confidences @ stacked.flatten(2)).view_as(weights)
        return weights

    def _get_edge_violations(self, batch: RuleBatch, rule: Rule) -> np.ndarray:
        """Return violations `(examples, steps, edges)`. Instance i belongs to the step at which its window ends."""
        table = batch.tables[rule]
        _, first_step = _get_offset_range(rule)
        step_count = batch.logits[self.key].shape[1] + self.trellis.order
        step_padding = (first_step, step_count - first_step - table.shape[1])
        return np.pad(table, ((0, 0), step_padding, (0, 0)))[..., self._cases[rule]]

    def _get_tag_violations(self, batch: RuleBatch, rule: Rule) -> np.ndarray:
        """Return violations `(examples, positions + 1, tags)`. The last position sums those that no tag affects."""
        example_count, position_count, tag_count = batch.logits[self.key].shape
        table = batch.tables[rule]
        violations = np.zeros((example_count, position_count + 1, tag_count))
        if not rule.outputs:
            violations[:, -1] = table.sum(1)
            return violations
        lengths = batch.lengths[self.key][:, None]
        _, _, variable, offset = rule.outputs[0]
        if variable:
            positions = offset + np.arange(table.shape[1])
        else:
            positions = offset + (lengths if offset < 0 else np.zeros_like(lengths))
        is_in_range = (positions >= 0) & (positions < lengths)
        examples, instances = np.nonzero(is_in_range)
        positions = np.broadcast_to(positions, is_in_range.shape)[is_in_range]
        cases = self._cases[rule]
        violations[examples, positions] = table[examples, instances][:, cases[:-1]]
        violations[:, -1] = np.where(is_in_range, 0, table[..., cases[-1]]).sum(1, keepdims=True)
        return violations


class ChainPosterior:
    """The `BlockPosterior` of a chain. `constant` is as in `ChainWeights`."""

    def __init__(self, key: str, query: Query, constant: Tensor | None) -> None:
        self.key = key
        self._query = query
        self._constant = constant

    def compute_log_partition(self, use_float32: bool = False) -> Tensor:
        log_partition = self._query.log_partition(use_float32)
        return log_partition if self._constant is None else log_partition + self._constant

    def compute_marginals(self) -> dict[str, Tensor]:
        return {self.key: self._query.compute_marginals()}

    def decode_assignment(self, sample: bool) -> tuple[Tensor, dict[str, Tensor]]:
        is_feasible, tags = self._query.decode_assignment(sample)
        if self._constant is not None:
            is_feasible = is_feasible & torch.isfinite(self._constant)
        return is_feasible, {self.key: tags}

    def compute_segment_probabilities(self, paths: np.ndarray, segments: Sequence[np.ndarray]) -> list[np.ndarray]:
        """As `Query.compute_segment_probabilities`."""
        return self._query.compute_segment_probabilities(paths, segments)
