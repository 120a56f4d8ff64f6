"""Inference on a chain with rules on spans.

Each state also holds the open span's slot in a `SpanAutomaton`, so a rule on a span weighs the edge that closes it.
A `CountedChain` tracks the counts of spans along with the states, and counting rules weigh the final counts.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foreknow.errors import IntractableError, format_option
from foreknow.inference.chain import Chain, Trellis
from foreknow.inference.query import Query
from foreknow.kernels.plans import CountedChain
from foreknow.logic.rules import spans
from foreknow.logic.rules.batch import RuleBatch, compute_hard_log_weights
from foreknow.logic.rules.chain_block import ChainBlock, ChainPosterior
from foreknow.logic.rules.circuit_block import RuleCompilationError
from foreknow.logic.rules.context import RuleContext
from foreknow.logic.rules.factors import Factor
from foreknow.logic.rules.lowering import TooManyCasesError
from foreknow.logic.rules.span_automaton import SlotTransitions, SpanAutomaton, build_span_automaton
from foreknow.logic.rules.syntax import Rule
from foreknow.logic.rules.truth import CodeTable

MAX_COUNT_STATES = 20_000
"""The limit on the joint values of all counters."""
MAX_EDGE_WEIGHTS = 100_000_000
"""The limit on examples × steps × edges in one batch."""
_ESTIMATED_SLOT_COUNT = 16
"""For choosing batch sizes, before the texts are known."""
_TRELLIS_CACHE_SIZE = 64
_OPENED = -1
"""The slot of a span that has just opened. It behaves as slot 0, and increments the counts."""
_SINGLE_SLOT = ((0,),)
"""The transitions of a span type that no `forall s in` rule distinguishes."""


class _SlotTrellis(NamedTuple):
    """A trellis whose states are pairs of a tag history and a slot. Arrays have an entry for each edge."""

    trellis: Trellis
    base_edges: np.ndarray
    """The edge of the trellis without slots that each edge refines."""
    source_slots: np.ndarray
    target_slots: np.ndarray
    """`_OPENED` unless the edge continues a span."""
    next_counts: np.ndarray
    """`(states, count states)`: the count state after entering each state, or -1 if a hard rule forbids it."""


class _SpanCounter(NamedTuple):
    """Counts the spans of a set of types."""

    max_count: int
    is_hard_limit: bool
    """Whether a hard rule forbids more than `max_count` spans. Otherwise the counter saturates at `max_count`."""


def _build_counters(rules: list[Rule]) -> dict[frozenset[str], _SpanCounter]:
    """Return a counter for each set of types that `rules` count, with the fewest values that decide the rules."""
    max_counts: dict[frozenset[str], int] = {}
    hard_limits: dict[frozenset[str], float] = {}
    for rule in rules:
        for node in rule.body.walk():
            if node.op == "count" and node.args[0].op == "spans":
                types = node.args[0].value
                lower_bound, upper_bound = node.value
                saturation_count = lower_bound if upper_bound == math.inf else upper_bound + 1
                max_counts[types] = max(max_counts.get(types, 0), int(min(saturation_count, MAX_COUNT_STATES)))
                if rule.is_hard and node is rule.body:
                    hard_limits[types] = min(hard_limits.get(types, math.inf), upper_bound)
    counters = {}
    for types, max_count in max_counts.items():
        hard_limit = hard_limits.get(types, math.inf)
        counters[types] = _SpanCounter(int(min(max_count, hard_limit)), hard_limit <= max_count)
    return counters


class SpanBlock(ChainBlock):
    """A `ChainBlock` whose rules include rules on spans."""

    def __init__(
        self, key: str, code_table: CodeTable, rule_indices: Mapping[Rule, int], factors: Mapping[Rule, Factor]
    ) -> None:
        chain_rule_indices = {rule: index for rule, index in rule_indices.items() if not spans.is_span_rule(rule)}
        super().__init__(key, code_table, chain_rule_indices, factors)
        self.rule_indices = rule_indices
        self._counting_rules = [rule for rule in rule_indices if spans.has_span_count(rule)]
        self._quantified_rules = [rule for rule in rule_indices if rule.body.op == "over"]
        self._types = spans.get_span_types(code_table.texts)
        types_by_tag = [spans.get_span_types([tag]) for tag in code_table.texts]
        type_indices = [self._types.index(types[0]) if types else spans.NO_SPAN for types in types_by_tag]
        # Both arrays have an entry for each tag, and one for the padding symbol.
        self._type_indices = np.array([*type_indices, spans.NO_SPAN])
        has_inside_prefix = np.array([*(tag[0] in "Ii" for tag in code_table.texts), False])
        self._is_inside_tag = has_inside_prefix & (self._type_indices != spans.NO_SPAN)

        self._counters = _build_counters(self._counting_rules)
        shape = tuple(counter.max_count + 1 for counter in self._counters.values())
        self._count_state_count = math.prod(shape)
        if self._count_state_count > MAX_COUNT_STATES:
            raise RuleCompilationError(self._counting_rules, TooManyCasesError())
        self._counts = np.indices(shape).reshape(len(shape), self._count_state_count)
        """`(counters, count states)`: the value of each counter."""

        self._get_trellis = lru_cache(_TRELLIS_CACHE_SIZE)(self._build_trellis)
        if self._quantified_rules:
            referenced_types = frozenset().union(*map(spans.get_referenced_types, self._quantified_rules))
            cycle = tuple(((slot + 1) % _ESTIMATED_SLOT_COUNT,) for slot in range(_ESTIMATED_SLOT_COUNT))
            transitions = tuple(cycle if span_type in referenced_types else _SINGLE_SLOT for span_type in self._types)
            self.cells_per_token += len(self._get_trellis(transitions).base_edges)

    def build_tables(self, context: RuleContext) -> dict[Rule, np.ndarray | SpanAutomaton]:
        """Return each counting rule's violations, and the automaton of all other span rules under the first one."""
        tables: dict[Rule, np.ndarray | SpanAutomaton] = {}
        example_count = context.example_count
        counts = dict(zip(self._counters, self._counts))
        for rule in self._counting_rules:
            violations = spans.build_count_instances(
                rule, context, counts, np.arange(example_count)
            ).compute_violations()
            tables[rule] = np.broadcast_to(violations, (example_count, 1, self._count_state_count))[:, 0]
        if self._quantified_rules:
            tables[self._quantified_rules[0]] = build_span_automaton(self._quantified_rules, context)
        return tables

    def _build_trellis(self, transitions: SlotTransitions) -> _SlotTrellis:
        """Return the reachable part of the product of `self.trellis` and the slots."""
        base = self.trellis
        edge_tags = base.symbol[base.target]
        edge_types = self._type_indices[edge_tags]
        previous_types = self._type_indices[base.symbol[base.source]]
        continues_span = (self._is_inside_tag[edge_tags] & (edge_types == previous_types)).tolist()
        initial_state = (len(base.symbol) - 1, _OPENED)
        pending_states = [initial_state]
        states = {initial_state}
        edges = []
        while pending_states:
            source = pending_states.pop()
            base_state, slot = source
            for edge in np.flatnonzero(base.source == base_state).tolist():
                next_slots = transitions[edge_types[edge]][max(slot, 0)] if continues_span[edge] else (_OPENED,)
                for next_slot in next_slots:
                    target = (int(base.target[edge]), next_slot)
                    edges.append((target, source, edge))
                    if target not in states:
                        states.add(target)
                        pending_states.append(target)
        state_indices = {state: index for index, state in enumerate(sorted(states))}
        rows = sorted((state_indices[target], state_indices[source], edge) for target, source, edge in edges)
        targets, sources, base_edges = np.array(rows).T.copy()
        base_states, slots = np.array(list(state_indices)).T
        first_edges = targets.searchsorted(np.arange(len(slots) + 1))
        trellis = Trellis(sources, targets, base.symbol[base_states], first_edges, base.order)
        # The last row is the identity, which `NO_SPAN` selects.
        increments = np.array([*map(self._increment_counts, self._types), np.arange(self._count_state_count)])
        next_counts = increments[np.where(slots == _OPENED, self._type_indices[trellis.symbol], spans.NO_SPAN)]
        return _SlotTrellis(trellis, base_edges, slots[sources].clip(0), slots[targets], next_counts)

    def _increment_counts(self, span_type: str) -> np.ndarray:
        """Return each count state after one more span of `span_type`, or -1 where a hard rule forbids that span."""
        next_states = np.zeros(self._count_state_count, int)
        is_forbidden = np.zeros(self._count_state_count, bool)
        for (types, counter), counts in zip(self._counters.items(), self._counts):
            next_counts = counts + 1 if span_type in types else counts
            next_states = next_states * (counter.max_count + 1) + np.minimum(next_counts, counter.max_count)
            if counter.is_hard_limit:
                is_forbidden |= next_counts > counter.max_count
        return np.where(is_forbidden, -1, next_states)

    def _compute_log_weights(self, batch: RuleBatch, rule: Rule, violations: np.ndarray) -> Tensor:
        """Return the log weights for `violations`, which are `(1 or examples, columns)`."""
        if rule.is_hard:
            return batch.to_tensor(compute_hard_log_weights(violations))
        return -batch.confidences[:, self.rule_indices[rule], None] * batch.to_tensor(violations)

    def _compute_span_weights(self, batch: RuleBatch, automaton: SpanAutomaton, expanded: _SlotTrellis) -> Tensor:
        """Return the log weights `(examples, steps, edges)` of the rules with `forall s in`."""
        trellis = expanded.trellis
        example_count, step_count, _ = automaton.value_ids.shape
        if (size := example_count * step_count * len(trellis.source)) > MAX_EDGE_WEIGHTS:
            raise IntractableError(
                f"These rules need {size:,} edge weights for {example_count} texts of up to {step_count - 1:,} tokens, "
                f"and the limit is {MAX_EDGE_WEIGHTS:,}. Lower {format_option('batch_size')} or split the texts.\n  "
                + "\n  ".join(map(str, self._quantified_rules))
            )
        state_types = self._type_indices[trellis.symbol]
        columns = np.append(automaton.first_columns[:-1], 0)[state_types[trellis.source]] + expanded.source_slots
        continues_span = expanded.target_slots != _OPENED
        is_allowed = automaton.allowed_types[..., state_types[trellis.target]]
        is_allowed &= automaton.allowed_links[..., continues_span.astype(int)]
        next_slots = automaton.next_slots[..., columns[continues_span]]
        is_allowed[..., continues_span] &= next_slots == expanded.target_slots[continues_span]

        value_weights = batch.confidences.new_zeros(example_count, len(automaton.values))
        for rule, violations in zip(self._quantified_rules, automaton.values.T):
            value_weights = value_weights + self._compute_log_weights(batch, rule, violations[None])
        value_ids = batch.to_tensor(automaton.value_ids.reshape(example_count, -1).astype(np.int64))
        closing_weights = value_weights.gather(1, value_ids).view(automaton.value_ids.shape)
        weights = closing_weights[..., batch.to_tensor(np.where(continues_span, 0, columns))]
        weights = weights.masked_fill(batch.to_tensor(~is_allowed), -math.inf)
        return torch.nn.functional.pad(weights, (0, 0, 0, trellis.order - 1)) if trellis.order > 1 else weights

    def build_posterior(self, batch: RuleBatch) -> ChainPosterior:
        logits, tag_weights, edge_weights, constant = self.compute_weights(batch)
        automaton: SpanAutomaton | None = batch.tables[self._quantified_rules[0]] if self._quantified_rules else None
        expanded = self._get_trellis(automaton.get_transitions() if automaton else (_SINGLE_SLOT,) * len(self._types))
        edge_weights = edge_weights[..., batch.to_tensor(expanded.base_edges)]
        if constant is None:
            constant = edge_weights.new_zeros(len(logits))
        if automaton:
            edge_weights = edge_weights + self._compute_span_weights(batch, automaton, expanded)
            for rule, violations in zip(self._quantified_rules, automaton.baseline.T):
                constant = constant + self._compute_log_weights(batch, rule, violations[:, None])[:, 0]
        final_weights = edge_weights.new_zeros(len(logits), self._count_state_count)
        for rule in self._counting_rules:
            final_weights = final_weights + self._compute_log_weights(batch, rule, batch.tables[rule])
        lengths = batch.lengths[self.key]
        if self._count_state_count == 1 and (expanded.next_counts == 0).all():
            query = Query(Chain(expanded.trellis, lengths), logits, tag_weights, edge_weights)
            return ChainPosterior(self.key, query, constant + final_weights[:, 0])
        plan = CountedChain(expanded.trellis, lengths, expanded.next_counts)
        return ChainPosterior(self.key, Query(plan, logits, tag_weights, edge_weights, final_weights), constant)
