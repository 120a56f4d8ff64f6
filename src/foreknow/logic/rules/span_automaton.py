"""The `forall s in` rules of a batch, as one deterministic automaton for each span type.

After each token, a span that is still open occupies a *slot*. A span opens in slot 0, each further token moves it to
the slot in `next_slots`, and the slot in which it ends determines its violations. Spans share a slot whenever all their
continuations have the same violations, so the number of slots depends on the rules and not on the length of spans.
"""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from foreknow.errors import IntractableError
from foreknow.kernels.jit import compile_kernel
from foreknow.logic.rules import spans
from foreknow.logic.rules.context import RuleContext
from foreknow.logic.rules.span_trackers import OccurrenceTracker, SpanTracker, build_trackers
from foreknow.logic.rules.syntax import Rule

MAX_EXTRA_CANDIDATES = 500_000
CANDIDATES_PER_TOKEN = 64
"""One example may need this many candidate spans for each token, plus `MAX_EXTRA_CANDIDATES`."""
_EVALUATION_CHUNK_SIZE = 10_000

type SlotTransitions = tuple[tuple[tuple[int, ...], ...], ...]
"""For each type and slot, the slots that may follow."""


@compile_kernel
def _assign_slots(first_nodes: np.ndarray, successors: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Minimize the automaton from the last token backwards: nodes with equal values and successors share a slot."""
    slots = np.zeros(len(values), np.int64)
    keys = np.zeros((len(values), 2), np.int64)
    for token in range(len(first_nodes) - 2, -1, -1):
        slot_count = 0
        for node in range(first_nodes[token], first_nodes[token + 1]):
            next_slot = slots[successors[node]] if successors[node] >= 0 else 0
            slot = 0
            while slot < slot_count and (keys[slot, 0] != values[node] or keys[slot, 1] != next_slot):
                slot += 1
            keys[slot, 0] = values[node]
            keys[slot, 1] = next_slot
            slots[node] = slot
            slot_count = max(slot_count, slot + 1)
    return slots


class _TrackerGraph:
    """The tracker states of a batch. A node is a state after one token; the first of a token opens a span there."""

    def __init__(self) -> None:
        self.first_nodes = array("q", [0])
        self.successors = array("q")
        self.outcomes = array("q")
        """For each node, an index into `representatives`."""
        self.representatives: list[tuple[int, int, int]] = []
        """The example, start and stop of one span for each distinct outcome of an example."""

    def add_example(self, example: int, token_count: int, trackers: Sequence[SpanTracker]) -> bool:
        """Return False if the example exceeds the limit on candidate spans."""
        budget = len(self.outcomes) + MAX_EXTRA_CANDIDATES
        outcome_ids: dict[Hashable, int] = {}
        open_spans: list[tuple[tuple[Hashable, ...], int]] = []
        for stop in range(1, token_count + 1):
            first_node = len(self.outcomes)
            caches: list[dict[Hashable, tuple[Hashable, Hashable]]] = [{} for _ in trackers]
            nodes: dict[tuple[tuple[Hashable, ...], tuple[Hashable, ...]], int] = {}
            candidates = [(tuple([tracker.open_span(stop - 1) for tracker in trackers]), stop - 1), *open_spans]
            previous_node = first_node - len(open_spans) - 1
            open_spans = []
            for index, (states, start) in enumerate(candidates):
                results = [
                    cache.get(state) or cache.setdefault(state, tracker.extend_span(state, stop))
                    for tracker, cache, state in zip(trackers, caches, states)
                ]
                new_states, outcome = zip(*results) if results else ((), ())
                node = nodes.setdefault((new_states, outcome), len(self.outcomes))
                if node == len(self.outcomes):
                    if outcome_ids.setdefault(outcome, len(self.representatives)) == len(self.representatives):
                        self.representatives.append((example, start, stop))
                    self.outcomes.append(outcome_ids[outcome])
                    self.successors.append(-1)
                    open_spans.append((new_states, start))
                if index:
                    self.successors[previous_node + index] = node
            self.first_nodes.append(len(self.outcomes))
            if len(self.outcomes) > budget + CANDIDATES_PER_TOKEN * stop:
                return False
        return True


@dataclass
class _Occurrences:
    """The instances of a rule over `pattern` or `phrases`."""

    locations: np.ndarray
    """`(instances, 3)`: example, start and stop."""
    violations: np.ndarray
    """`(instances, types)`: with a span of each type exactly there, minus the violation without one."""


@dataclass
class SpanAutomaton:
    """Arrays have the axes `(examples, positions + 1, columns)`, indexed by a span's stop.

    The columns hold the slots of each type in turn, after column 0, which stands for no open span.
    """

    first_columns: np.ndarray
    """`(types + 1,)`: the column of each type's slot 0, and then the number of columns."""
    next_slots: np.ndarray
    """-1 for a slot that is unoccupied."""
    value_ids: np.ndarray
    values: np.ndarray
    """`(values, rules)`: distinct rows of violations. Row 0 is zero."""
    baseline: np.ndarray
    """`(examples, rules)`: the violations of soft rules if no span is predicted."""
    allowed_types: np.ndarray
    """`(examples, positions + 1, types + 1)`: the types, or last no type, that hard rules allow at each token."""
    allowed_links: np.ndarray
    """`(examples, positions + 1, 2)`: whether hard rules allow each token not to continue, and to continue, a span."""

    def __getitem__(self, rows: np.ndarray) -> "SpanAutomaton":
        """Select examples, which may repeat."""
        names = ("next_slots", "value_ids", "baseline", "allowed_types", "allowed_links")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def get_transitions(self) -> SlotTransitions:
        """Return, for each type and slot, the next slots that occur in the batch."""
        column_count = self.next_slots.shape[2]
        occurs = np.zeros((column_count, column_count + 1), bool)
        occurs[np.arange(column_count), self.next_slots] = True
        return tuple(
            tuple(tuple(np.flatnonzero(row[:-1]).tolist()) for row in occurs[first:stop])
            for first, stop in zip(self.first_columns, self.first_columns[1:])
        )


class _AutomatonBuilder:
    """Builds the `SpanAutomaton` of one batch."""

    def __init__(self, rules: Sequence[Rule], context: RuleContext) -> None:
        key = rules[0].outputs[0].key
        self.rules = rules
        self.context = context
        self.texts = spans.build_texts(key, context)
        self.types = spans.get_span_types(context.outputs[key].names)
        self.shape = (context.example_count, context.masks[key].shape[1] + 1)
        self.baseline = np.zeros((context.example_count, len(rules)))
        self.allowed_types = np.ones((*self.shape, len(self.types) + 1), bool)
        self.allowed_links = np.ones((*self.shape, 2), bool)
        self.occurrences = {
            rule: self._find_occurrences(index, rule)
            for index, rule in enumerate(rules)
            if rule.body.args[1].op != "spans"
        }

    def _evaluate_locations(self, rule: Rule, locations: np.ndarray) -> np.ndarray:
        """Return violations `(locations, types + 1)`: with a span of each type exactly there, and last with none."""
        type_indices = np.append(np.arange(len(self.types)), spans.NO_SPAN)
        violations = np.zeros((len(locations), len(type_indices)))
        for first in range(0, len(locations), _EVALUATION_CHUNK_SIZE):
            chunk = slice(first, first + _EVALUATION_CHUNK_SIZE)
            instances = spans.build_span_instances(rule, self.context, self.texts, locations[chunk], type_indices)
            violations[chunk] = instances.compute_violations()[:, 0]
        return violations

    def _find_occurrences(self, rule_index: int, rule: Rule) -> _Occurrences:
        """An occurrence at which a hard rule requires a span constrains its tokens directly, and needs no slot."""
        locations = spans.find_occurrences(rule.body.args[1], self.texts)
        violations = self._evaluate_locations(rule, locations)
        if rule.is_hard:
            is_required = violations[:, -1] > 0
            for (example, start, stop), row in zip(locations[is_required].tolist(), violations[is_required]):
                self.allowed_types[example, start:stop] &= row == 0
                self.allowed_links[example, [start, stop], 1] = False
                self.allowed_links[example, start + 1 : stop, 0] = False
            violations[is_required] = 0
        self.baseline[:, rule_index] = np.bincount(locations[:, 0], violations[:, -1], self.context.example_count)
        differences = violations[:, :-1] - violations[:, -1:]
        depends_on_tags = differences.any(1)
        return _Occurrences(locations[depends_on_tags], differences[depends_on_tags])

    def _build_graph(self) -> _TrackerGraph:
        graph = _TrackerGraph()
        tables: list[list[dict[int, tuple[int, int]]]] = [[{} for _ in self.occurrences] for _ in self.texts]
        for rule_index, occurrences in enumerate(self.occurrences.values()):
            for index, (example, start, stop) in enumerate(occurrences.locations.tolist()):
                tables[example][rule_index][start] = stop, index
        text_rules = [rule for rule in self.rules if rule not in self.occurrences]
        for example, text in enumerate(self.texts):
            trackers: list[SpanTracker] = [OccurrenceTracker(table) for table in tables[example] if table]
            for rule in text_rules:
                trackers += build_trackers(rule.body.args[0], text, self.context, example)
            if not graph.add_example(example, len(text.words), trackers):
                raise IntractableError(
                    f"{self.context.format_location(example)}: on these {len(text.words):,} tokens, the rules on "
                    f"spans need more than {MAX_EXTRA_CANDIDATES:,} candidate spans. Split the text, or bound the "
                    "length that each pattern can match, as in '^A.{0,200}$', and avoid lookarounds and "
                    "backreferences.\n  " + "\n  ".join(map(str, text_rules))
                )
        return graph

    def _evaluate_representatives(self, representatives: np.ndarray) -> np.ndarray:
        """Return the violations `(representatives, types, rules)` of predicting each span with each type."""
        violations = np.zeros((len(representatives), len(self.types), len(self.rules)))
        for rule_index, rule in enumerate(self.rules):
            if occurrences := self.occurrences.get(rule):
                rows = {
                    tuple(location): row
                    for location, row in zip(occurrences.locations.tolist(), occurrences.violations)
                }
                for index, location in enumerate(map(tuple, representatives.tolist())):
                    if location in rows:
                        violations[index, :, rule_index] = rows[location]
            else:
                is_counted = [span_type in rule.body.args[1].value for span_type in self.types]
                violations[..., rule_index] = self._evaluate_locations(rule, representatives)[:, :-1] * is_counted
        return violations

    def build_automaton(self) -> SpanAutomaton:
        graph = self._build_graph()
        first_nodes, successors, outcomes = map(np.array, (graph.first_nodes, graph.successors, graph.outcomes))
        violations = self._evaluate_representatives(np.array(graph.representatives, int).reshape(-1, 3))
        value_rows = {(0.0,) * len(self.rules): 0}
        rows = map(tuple, violations.reshape(-1, len(self.rules)).tolist())
        representative_ids = np.array([value_rows.setdefault(row, len(value_rows)) for row in rows], int)
        lengths = np.array([len(text.words) for text in self.texts])
        tokens = np.nonzero(np.arange(self.shape[1]) < lengths[:, None])
        examples, positions = (axis.repeat(np.diff(first_nodes)) for axis in tokens)
        next_slots = [np.zeros((*self.shape, 1), np.int32)]
        value_ids = [np.zeros((*self.shape, 1), np.int32)]
        for type_ids in representative_ids.reshape(-1, len(self.types)).T:
            node_ids = type_ids[outcomes]
            slots = _assign_slots(first_nodes, successors, node_ids)
            shape = (*self.shape, slots.max(initial=0) + 1)
            next_slots.append(np.full(shape, -1, np.int32))
            value_ids.append(np.zeros(shape, np.int32))
            next_slots[-1][examples, positions + 1, slots] = np.where(successors >= 0, slots[successors], -1)
            value_ids[-1][examples, positions + 1, slots] = node_ids
        return SpanAutomaton(
            np.cumsum([table.shape[2] for table in value_ids]),
            np.concatenate(next_slots, 2),
            np.concatenate(value_ids, 2),
            np.array(list(value_rows)),
            self.baseline,
            self.allowed_types,
            self.allowed_links,
        )


def build_span_automaton(rules: Sequence[Rule], context: RuleContext) -> SpanAutomaton:
    """Compile `rules`, which all have the form `forall s in ...`, for the texts of `context`."""
    return _AutomatonBuilder(rules, context).build_automaton()
