"""Approximate soft rules on pairs of tokens in a document, by loopy belief propagation between exact teachers.

Messages reach each example as log potentials on single tags, so the example's hard rules still hold exactly.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from foreknow.logic.rules.batch import RuleBatch
from foreknow.logic.rules.context import RuleContext
from foreknow.logic.rules.factors import Factor
from foreknow.logic.rules.instances import RuleInstances
from foreknow.logic.rules.program import CompiledRules
from foreknow.logic.rules.syntax import Node, Rule
from foreknow.logic.rules.truth import evaluate_text

MAX_NEIGHBORS = 4
"""A token is paired with this many matching tokens before it, and as many after it."""
ITERATION_COUNT = 4
DOCUMENT_INPUT = "document"
"""The input that identifies the document of each example. Without it, each example is a document."""
_MAX_ENERGY = 80
"""Keeps exp(−energy) above zero in float32."""


def _iterate_conjuncts(node: Node) -> Iterator[Node]:
    if node.op == "and":
        for arg in node.args:
            yield from _iterate_conjuncts(arg)
    else:
        yield node


def _get_term_signature(term: Node) -> tuple[object, ...]:
    """Return a key that is equal for terms that differ only in their position variable."""
    return tuple(node.value._replace(variable=None) if node.op == "input" else node.op for node in term.walk())


def find_join_term(rule: Rule) -> Node | None:
    """Return the `word[i]` of a premise `word[i] = word[j]`, or None if `rule` is not a valid document rule."""
    output_keys = {reference.key for reference in rule.outputs}
    if rule.is_hard or rule.body.op != "implies" or len(rule.indices) != 2 or len(output_keys) != 1:
        return None
    output_positions = {(reference.variable, reference.offset) for reference in rule.outputs}
    if output_positions != {(variable, 0) for variable in rule.indices}:
        return None
    for node in _iterate_conjuncts(rule.body.args[0]):
        if node.op == "compare" and node.value == "same text" and not node.has_operator("output"):
            left, right = node.args
            variables = {leaf.value.variable for leaf in node.walk() if leaf.op == "input"}
            if variables == set(rule.indices) and _get_term_signature(left) == _get_term_signature(right):
                return left
    return None


def _get_document_ids(context: RuleContext) -> np.ndarray:
    """Return an id for each example's document. An example with a missing value is a document of its own."""
    examples = np.arange(context.example_count)
    if DOCUMENT_INPUT not in context.inputs:
        return examples
    column = context.get_example_column(DOCUMENT_INPUT)
    is_missing = column.table.get_missing_mask(is_numeric=False)[column.codes]
    return np.where(is_missing, -1 - examples, column.codes)


def build_pair_instances(rule: Rule, context: RuleContext) -> RuleInstances:
    """Return the instances of a document rule along the first axis: ordered pairs of distinct tokens that match."""
    join_term = find_join_term(rule)
    assert join_term is not None
    lengths = context.lengths[rule.outputs[0].key]
    examples, positions = np.nonzero(np.arange(lengths.max(initial=0)) < lengths[:, None])
    token_bindings = dict.fromkeys(rule.indices, (examples, positions))
    tokens = RuleInstances(rule, context, examples, token_bindings, np.ones(len(examples), dtype=bool))
    join_column = evaluate_text(join_term, tokens.read_leaf)
    join_ids = join_column.table.assign_ids({}, missing_id=-1)[join_column.codes]
    document_ids = _get_document_ids(context)[examples]

    # After sorting, the matching tokens of a document are adjacent and in their original order.
    order = np.lexsort((join_ids, document_ids))
    order = order[join_ids[order] >= 0]
    pairs_by_distance = []
    for distance in range(1, MAX_NEIGHBORS + 1):
        left = order[:-distance]
        right = order[distance:]
        is_match = (join_ids[left] == join_ids[right]) & (document_ids[left] == document_ids[right])
        pairs_by_distance.append(np.stack([left, right])[:, is_match])
    pairs = np.concatenate(pairs_by_distance, axis=1)
    pairs = np.concatenate([pairs, pairs[::-1]], axis=1)[..., None, None]
    bindings = {variable: (examples[indices], positions[indices]) for variable, indices in zip(rule.indices, pairs)}
    return RuleInstances(rule, context, examples[pairs[0]], bindings, np.ones(pairs[0].shape, dtype=bool))


def _tabulate_pairs(factor: Factor, context: RuleContext) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens `(2, instances)` and violations `(instances, tags, tags)` of the instances that can be
    violated. In both arrays the earlier token comes first."""
    rule = factor.rule
    key = rule.outputs[0].key
    position_count = context.masks[key].shape[1]
    instances = build_pair_instances(rule, context)
    table = factor.tabulate_instances(instances)[:, 0]
    is_active = table.any(-1)
    flat_indices = [examples * position_count + positions for examples, positions in instances.bindings.values()]
    tokens = np.stack([indices.ravel()[is_active] for indices in flat_indices])
    tags = np.arange(len(context.outputs[key]))
    codes = {reference: tags[:, None] if reference.variable == rule.indices[0] else tags for reference in rule.outputs}
    violations = table[is_active][:, factor.find_cases(codes)]
    is_reversed = (tokens[0] > tokens[1])[:, None, None]
    return np.sort(tokens, axis=0), np.where(is_reversed, violations.swapaxes(1, 2), violations)


@dataclass
class PairwiseFactors:
    """The factors of the document rules on one `Tags` output. A token's index is `example * positions + position`."""

    key: str
    tokens: np.ndarray
    """`(2, pairs)`: the distinct pairs, with the earlier token first."""
    violations: dict[Rule, tuple[np.ndarray, np.ndarray]]
    """For each rule, the pair index of each instance and its violations `(instances, tags, tags)`."""

    def propagate_messages(
        self, program: CompiledRules, batch: RuleBatch, compute_marginals: Callable[[RuleBatch], dict[str, Tensor]]
    ) -> tuple[RuleBatch, Tensor]:
        """Return `batch` with the messages as log potentials, and the Bethe correction to its log partition.

        Gradients reach the confidences through the last iteration.
        """
        example_count, position_count, tag_count = batch.logits[self.key].shape
        energies = batch.confidences.new_zeros(self.tokens.shape[1], tag_count, tag_count)
        for rule, (pair_indices, violations) in self.violations.items():
            examples = batch.to_tensor(self.tokens[0, pair_indices] // position_count)
            confidences = batch.confidences[:, program.rule_indices[rule]].expand(example_count)[examples]
            penalties = confidences[:, None, None] * batch.to_tensor(violations)
            energies = energies.index_add(0, batch.to_tensor(pair_indices), penalties)
        potentials = (-energies.clamp_max(_MAX_ENERGY)).exp()
        potentials = torch.stack([potentials, potentials.transpose(1, 2)])
        tokens = batch.to_tensor(self.tokens)

        def add_messages(log_messages: Tensor) -> RuleBatch:
            sums = energies.new_zeros(example_count * position_count, tag_count)
            sums = sums.index_add(0, tokens.flatten(), log_messages.flatten(0, 1))
            log_potentials = {**batch.log_potentials, self.key: sums.view(example_count, position_count, tag_count)}
            return replace(batch, log_potentials=log_potentials)

        log_messages = energies.new_zeros(*tokens.shape, tag_count)
        for _ in range(ITERATION_COUNT):
            with torch.no_grad():
                marginals = compute_marginals(add_messages(log_messages))[self.key]
                beliefs = marginals.flatten(0, 1)[tokens].to(energies.dtype)
                cavities = (beliefs.log() - log_messages).softmax(-1).nan_to_num(1 / tag_count)
            messages = (potentials @ cavities.flip(0)[..., None])[..., 0]
            log_messages = messages.log()
        # Both examples of a pair count its log normalizer, so half of it is subtracted from each.
        corrections = -(cavities * messages).sum(-1).log() / 2
        token_examples = (tokens // position_count).flatten()
        return add_messages(log_messages), energies.new_zeros(example_count).index_add(
            0, token_examples, corrections.flatten()
        )


def build_pairwise_factors(program: CompiledRules, context: RuleContext) -> list[PairwiseFactors]:
    """Return the factors of each output in which the document rules connect at least one pair of tokens."""
    factors = []
    for key in dict.fromkeys(rule.outputs[0].key for rule in program.document_rules):
        rules = [rule for rule in program.document_rules if rule.outputs[0].key == key]
        tokens, tables = zip(*(_tabulate_pairs(program.factors[rule], context) for rule in rules))
        distinct_pairs, pair_indices = np.unique(np.concatenate(tokens, axis=1), axis=1, return_inverse=True)
        indices_by_rule = np.split(pair_indices.ravel(), np.cumsum([len(table) for table in tables]))
        if distinct_pairs.size:
            factors.append(PairwiseFactors(key, distinct_pairs, dict(zip(rules, zip(indices_by_rule, tables)))))
    return factors
