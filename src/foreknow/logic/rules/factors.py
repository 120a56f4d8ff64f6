"""Represent a rule that is soft or reads inputs as a table of violations for each example.

The rule depends on the outputs only through a few *features*: its maximal subexpressions that read nothing else. In
`a + b = total` the only feature is `a + b`. A *case* is a joint value of the features. The features are compiled once,
and each batch only computes the violation of each case.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from foreknow.inference.compiler.formulas import Formula, Sum, TableFormula
from foreknow.logic.rules.context import RuleContext
from foreknow.logic.rules.instances import Features, RuleInstances
from foreknow.logic.rules.lowering import (
    FIXED_POINT_SCALE,
    InstanceLowerer,
    TooManyCasesError,
    get_difference_terms,
    is_numeric_comparison,
)
from foreknow.logic.rules.syntax import Node, Reference, Rule
from foreknow.logic.rules.truth import OUT_OF_RANGE, CodedColumn, CodeTable, evaluate_number, evaluate_truth

MAX_CASES = 20_000
_MAX_CANDIDATE_SUMS = 50 * MAX_CASES
_STATIC_VIOLATIONS = (1.0, 0.0)
"""The table of a rule whose only feature is its own truth."""

type _FeatureKind = Literal["count", "sum", "code"]


def _reads_only_outputs(node: Node) -> bool:
    return node.has_operator("output") and not node.has_operator("input", "index")


@dataclass
class _OutputFeature:
    kind: _FeatureKind
    """The number of true formulas, the fixed-point sum of terms, or the code of one output."""
    nodes: tuple[Node, ...]
    values: list[int]
    """Its possible values, in increasing order."""


class Factor:
    """A rule in which each feature is replaced by a "feature" leaf. Cases are numbered in row-major order."""

    def __init__(self, rule: Rule, code_tables: Mapping[str, CodeTable]) -> None:
        self.rule = rule
        self._code_tables = code_tables
        self._features: list[_OutputFeature] = []
        self._code_leaves: dict[Reference, Node] = {}
        self._body = self._rewrite_formula(rule.body)
        shape = tuple(len(feature.values) for feature in self._features)
        self.case_count = math.prod(shape)
        if self.case_count > MAX_CASES:
            raise TooManyCasesError
        self._value_indices = np.indices(shape).reshape(len(shape), self.case_count)
        """`(features, cases)`: indices into the `values` of each feature."""
        self._leaf_values: Features = {index: self._get_leaf_values(index) for index in range(len(shape))}

    def _add_feature(self, kind: _FeatureKind, nodes: list[Node], values: list[int]) -> Node:
        self._features.append(_OutputFeature(kind, tuple(nodes), values))
        return Node("feature", value=len(self._features) - 1)

    def _rewrite_formula(self, node: Node) -> Node:
        if not node.has_operator("output"):
            return node
        if _reads_only_outputs(node):
            return self._add_feature("count", [node], [0, 1])
        if node.op in ("and", "or", "count"):
            output_args = [arg for arg in node.args if _reads_only_outputs(arg)]
            args = [self._rewrite_formula(arg) for arg in node.args if not _reads_only_outputs(arg)]
            if output_args and node.op == "count":
                args.append(self._add_feature("count", output_args, list(range(len(output_args) + 1))))
            elif output_args:
                args.append(self._rewrite_formula(Node(node.op, tuple(output_args))))
            return node._replace(args=tuple(args))
        if node.op in ("not", "implies", "iff"):
            return node._replace(args=tuple(map(self._rewrite_formula, node.args)))
        if is_numeric_comparison(node) and all(reference.variable is None for reference in self.rule.outputs):
            terms = get_difference_terms(node)
            output_terms = [term for term in terms if _reads_only_outputs(term)]
            if len(output_terms) > 1:
                other_terms = [self._rewrite_term(term) for term in terms if not _reads_only_outputs(term)]
                output_sum = self._add_feature("sum", output_terms, self._enumerate_sums(output_terms))
                return node._replace(args=(Node("add", (output_sum, *other_terms)), Node("number", value="0")))
        return self._rewrite_term(node)

    def _enumerate_sums(self, terms: list[Node]) -> list[int]:
        """Return the fixed-point values that the sum of `terms` takes if the terms vary independently."""
        variables: dict[Reference, int] = {}
        lowerer = InstanceLowerer(self._code_tables, lambda reference: variables.setdefault(reference, len(variables)))
        sums = {0}
        for table in map(lowerer.lower_term, terms):
            if table is None or len(sums) * len(set(table.values)) > _MAX_CANDIDATE_SUMS:
                raise TooManyCasesError
            sums = {partial_sum + value for value in set(table.values) for partial_sum in sums}
        return sorted(sums)

    def _rewrite_term(self, node: Node) -> Node:
        if node.op != "output":
            return node._replace(args=tuple(map(self._rewrite_term, node.args)))
        reference = node.value
        if reference not in self._code_leaves:
            first_code = 0 if reference.variable is None else OUT_OF_RANGE
            codes = range(first_code, len(self._code_tables[reference.key].texts))
            self._code_leaves[reference] = self._add_feature("code", [node], list(codes))
        return self._code_leaves[reference]

    def _get_leaf_values(self, feature_index: int) -> CodedColumn | np.ndarray:
        """Return the value of a "feature" leaf in each case."""
        feature = self._features[feature_index]
        indices = self._value_indices[feature_index]
        if feature.kind == "code":
            return CodedColumn(np.array(feature.values)[indices], self._code_tables[feature.nodes[0].value.key])
        scale = FIXED_POINT_SCALE if feature.kind == "sum" else 1
        return np.array([value / scale for value in feature.values])[indices]

    def tabulate_instances(self, instances: RuleInstances) -> np.ndarray:
        """Return the violation of each instance in each case, as `(examples, instances, cases)`."""
        violations = replace(instances, features=self._leaf_values).compute_violations(self._body)
        return np.broadcast_to(violations, (*instances.is_valid.shape[:2], self.case_count))

    def build_table(self, context: RuleContext) -> np.ndarray:
        """Tabulate all instances of a batch. If they all read the same outputs, they are summed into one."""
        if self.rule.is_static and self.rule.outputs and not self.rule.indices:
            return np.tile(_STATIC_VIOLATIONS, (context.example_count, 1, 1))
        table = self.tabulate_instances(RuleInstances.from_rule(self.rule, context))
        return table if self.rule.has_quantified_output else table.sum(1, keepdims=True)

    def find_cases(self, codes: Mapping[Reference, np.ndarray]) -> np.ndarray:
        """Return the case of each assignment in `codes`, whose arrays broadcast against each other."""

        def read_leaf(leaf: Node) -> CodedColumn:
            return CodedColumn(codes[leaf.value], self._code_tables[leaf.value.key])

        cases = np.zeros(np.broadcast_shapes(*(array.shape for array in codes.values())), dtype=int)
        for feature in self._features:
            if feature.kind == "code":
                value = codes[feature.nodes[0].value]
            elif feature.kind == "count":
                value = sum((evaluate_truth(node, read_leaf) for node in feature.nodes), np.zeros(()))
            else:
                value = evaluate_number(Node("add", feature.nodes), read_leaf) * FIXED_POINT_SCALE
            possible_values = np.array(feature.values, dtype=float)
            midpoints = (possible_values[1:] + possible_values[:-1]) / 2
            cases = cases * len(possible_values) + np.searchsorted(midpoints, value)
        return cases

    def define_case_variable(self, case_variable: int, lowerer: InstanceLowerer) -> list[Formula]:
        """Return formulas that hold exactly when `case_variable` equals the case that the outputs imply."""
        formulas: list[Formula] = []
        for feature, indices in zip(self._features, self._value_indices):
            negated_values = TableFormula((case_variable,), tuple(-feature.values[index] for index in indices))
            formulas.append(Sum((*_lower_feature(feature, lowerer), negated_values), 0, 0))
        return formulas


def _lower_feature(feature: _OutputFeature, lowerer: InstanceLowerer) -> list[Formula]:
    """Return formulas whose sum is the value of `feature`."""
    if feature.kind == "count":
        return [lowerer.lower_formula(node) for node in feature.nodes]
    if feature.kind == "sum":
        # The terms of a sum have no positions, so none of them is out of range.
        return [table for table in map(lowerer.lower_term, feature.nodes) if table is not None]
    if (variable := lowerer.get_variable(feature.nodes[0].value)) is None:
        return [TableFormula((), (OUT_OF_RANGE,))]
    return [TableFormula((variable,), tuple(code for code in feature.values if code != OUT_OF_RANGE))]
