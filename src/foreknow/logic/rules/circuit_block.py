"""Inference on outputs and rules that are compiled into one circuit. Sequences are unrolled to fixed lengths.

The circuit's variables are numbered in this order: a binary variable for each label, a categorical variable for each
class output and each token, and a categorical variable for the case of each instance of a factor. The tensor of log
weights has a column for each value of each categorical variable.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from foreknow.data.outputs import Labels, Output
from foreknow.inference.compiler.formulas import Formula
from foreknow.inference.compiler.planner import ComponentError, compile_circuit
from foreknow.inference.query import Query
from foreknow.logic.rules.batch import RuleBatch, compute_hard_log_weights
from foreknow.logic.rules.factors import Factor
from foreknow.logic.rules.lowering import InstanceLowerer, TooManyCasesError
from foreknow.logic.rules.syntax import Reference, Rule
from foreknow.logic.rules.truth import OUT_OF_RANGE, CodeTable

type Instance = tuple[int, ...]
"""The position that each variable of a `forall` takes."""


class RuleCompilationError(Exception):
    """`rules` cannot be compiled because of `cause`. The module `diagnosis` converts it to an error for the user."""

    example: int | None = None
    """The example for which the rules were unrolled."""

    def __init__(self, rules: list[Rule], cause: Exception) -> None:
        self.rules = list(dict.fromkeys(rules))
        self.cause = cause


def is_compiled_into_circuit(rule: Rule) -> bool:
    """Return whether the circuit represents `rule` completely, so that it needs no factor."""
    return rule.is_hard and rule.is_static and (rule.has_quantified_output or not rule.indices)


def get_instance_shape(rule: Rule, instance_count: int) -> tuple[int, ...]:
    """Return the shape, with an axis for each variable of the `forall`, of the instance axis of a rule's table."""
    arity = len(rule.indices)
    return (round(instance_count ** (1 / arity)),) * arity


@dataclass
class _TableEntries:
    """Parallel lists: the entry `(instance, case)` of one rule's table is added to a column of the log weights."""

    instances: list[Instance] = field(default_factory=list)
    cases: list[int] = field(default_factory=list)
    columns: list[int] = field(default_factory=list)


class CircuitBlock:
    """The block for any outputs whose sequences have fixed lengths.

    Args:
        outputs: The outputs of the block.
        code_tables: The values of each output.
        rule_indices: The rules of the block, each with its column in `RuleBatch.confidences`.
        factors: The factors of the rules that are not compiled into the circuit.
        lengths: The length of each `Tags` output.
        active_instances: For some rules, the only instances that can be violated.
    """

    def __init__(
        self,
        outputs: Mapping[str, Output],
        code_tables: Mapping[str, CodeTable],
        rule_indices: Mapping[Rule, int],
        factors: Mapping[Rule, Factor],
        lengths: Mapping[str, int],
        active_instances: Mapping[Rule, Collection[Instance]],
    ) -> None:
        self.outputs = outputs
        self._lengths = lengths
        self._label_keys = [key for key, output in outputs.items() if isinstance(output, Labels)]
        self._categorical_keys = [key for key in outputs if key not in self._label_keys]
        self._first_variables: dict[str, int] = {}
        self._label_count = 0
        self._domain_sizes: list[int] = []
        self._column_offsets = [0]
        self._entries: dict[Rule, _TableEntries] = {}
        self._add_output_variables()
        output_sizes = self._domain_sizes.copy()

        formulas: list[Formula] = []
        formula_rules: list[Rule] = []
        for rule in rule_indices:
            for instance in active_instances[rule] if rule in active_instances else self._enumerate_instances(rule):
                lowerer = InstanceLowerer(code_tables, partial(self._get_variable, dict(zip(rule.indices, instance))))
                try:
                    if is_compiled_into_circuit(rule):
                        new_formulas = [lowerer.lower_formula(rule.body)]
                    else:
                        new_formulas = self._add_factor_instance(factors[rule], instance, lowerer)
                except TooManyCasesError as error:
                    raise RuleCompilationError([rule], error) from None
                formulas += new_formulas
                formula_rules += [rule] * len(new_formulas)
        case_sizes = self._domain_sizes[len(output_sizes) :]
        try:
            self.circuit = compile_circuit(self._label_count, output_sizes, case_sizes, formulas)
        except ComponentError as error:
            raise RuleCompilationError([formula_rules[index] for index in error.formulas], error) from None
        self.methods = self.circuit.methods

        entry_counts = [len(entries.columns) for entries in self._entries.values()]
        self._entry_columns = np.array(
            [column for entries in self._entries.values() for column in entries.columns], int
        )
        self._entry_rule_indices = np.repeat([rule_indices[rule] for rule in self._entries], entry_counts).astype(int)
        self._is_entry_hard = np.repeat([rule.is_hard for rule in self._entries], entry_counts).astype(bool)

    def _add_output_variables(self) -> None:
        for key in self._label_keys:
            self._first_variables[key] = self._label_count
            self._label_count += len(self.outputs[key])
        for key in self._categorical_keys:
            self._first_variables[key] = self._label_count + len(self._domain_sizes)
            for _ in range(self._lengths.get(key, 1)):
                self._add_categorical_variable(len(self.outputs[key]))

    def _add_categorical_variable(self, domain_size: int) -> int:
        self._domain_sizes.append(domain_size)
        self._column_offsets.append(self._column_offsets[-1] + domain_size)
        return self._label_count + len(self._domain_sizes) - 1

    def _enumerate_instances(self, rule: Rule) -> Iterable[Instance]:
        if not rule.has_quantified_output:
            return [()]
        key = next(reference.key for reference in rule.outputs if reference.variable is not None)
        return product(range(self._lengths[key]), repeat=len(rule.indices))

    def _get_variable(self, positions: Mapping[str, int], reference: Reference) -> int | None:
        key, label, position_variable, position = reference
        if position_variable is None:
            return self._first_variables[key] + (label or 0)
        if position_variable:
            position += positions[position_variable]
        elif position < 0:
            position += self._lengths[key]
        return self._first_variables[key] + position if 0 <= position < self._lengths[key] else None

    def _add_factor_instance(self, factor: Factor, instance: Instance, lowerer: InstanceLowerer) -> list[Formula]:
        """Weigh the only categorical variable that `instance` reads, or else a new variable for its case.

        Returns:
            The formulas that define the new variable, if there is one.
        """
        variables = {reference: lowerer.get_variable(reference) for reference in factor.rule.outputs}
        scope = [variable for variable in set(variables.values()) if variable is not None]
        if len(scope) == 1 and scope[0] >= self._label_count:
            weighted_variable = scope[0]
            values = np.arange(self._domain_sizes[weighted_variable - self._label_count])
            codes = {
                reference: np.array(OUT_OF_RANGE) if variable is None else values
                for reference, variable in variables.items()
            }
            cases = factor.find_cases(codes).tolist()
            formulas = []
        else:
            weighted_variable = self._add_categorical_variable(factor.case_count)
            cases = list(range(factor.case_count))
            formulas = factor.define_case_variable(weighted_variable, lowerer)
        first_column = self._column_offsets[weighted_variable - self._label_count]
        entries = self._entries.setdefault(factor.rule, _TableEntries())
        entries.instances += [instance] * len(cases)
        entries.cases += cases
        entries.columns += range(first_column, first_column + len(cases))
        return formulas

    def _gather_violations(self, batch: RuleBatch, rule: Rule) -> np.ndarray:
        """Return the violations `(examples, entries)` of one rule."""
        table = batch.tables[rule]
        entries = self._entries[rule]
        if table.shape[1] == 1:
            return table[:, 0, entries.cases]
        instances = np.ravel_multi_index(tuple(zip(*entries.instances)), get_instance_shape(rule, table.shape[1]))
        return table[:, instances, entries.cases]

    def _flatten_tokens(self, key: str, tensor: Tensor) -> Tensor:
        return tensor[:, : self._lengths[key]].flatten(1) if key in self._lengths else tensor

    def _get_column_slice(self, key: str) -> slice:
        """Return the columns of a categorical output in the log weights."""
        start = self._column_offsets[self._first_variables[key] - self._label_count]
        return slice(start, start + self._lengths.get(key, 1) * len(self.outputs[key]))

    def build_posterior(self, batch: RuleBatch) -> "_CircuitPosterior":
        output_logits = [self._flatten_tokens(key, batch.logits[key]) for key in self._first_variables]
        logits = torch.cat(output_logits, dim=1) if len(output_logits) > 1 else output_logits[0]
        column_count = self._column_offsets[-1] if self._entries or batch.log_potentials else 0
        weights = batch.confidences.new_zeros((logits.shape[0], column_count))
        for key in self._categorical_keys:
            if key in batch.log_potentials:
                weights[:, self._get_column_slice(key)] = self._flatten_tokens(key, batch.log_potentials[key])
        if self._entries:
            violations = np.concatenate([self._gather_violations(batch, rule) for rule in self._entries], axis=1)
            penalties = batch.confidences[:, batch.to_tensor(self._entry_rule_indices)] * batch.to_tensor(violations)
            hard_weights = batch.to_tensor(compute_hard_log_weights(violations * self._is_entry_hard))
            weights = weights.index_add(1, batch.to_tensor(self._entry_columns), hard_weights - penalties)
        return _CircuitPosterior(self, Query(self.circuit, logits, weights))

    def split_outputs(self, columns: Tensor) -> dict[str, Tensor]:
        """Split a tensor with the shape of the circuit's logits into a tensor for each output."""
        values = {}
        for key in self._label_keys:
            start = self._first_variables[key]
            values[key] = columns[:, start : start + len(self.outputs[key])]
        for key in self._categorical_keys:
            values[key] = columns[:, self._label_count :][:, self._get_column_slice(key)]
            if key in self._lengths:
                values[key] = values[key].unflatten(1, (self._lengths[key], len(self.outputs[key])))
        return values


class _CircuitPosterior:
    """The `BlockPosterior` of a circuit."""

    def __init__(self, block: CircuitBlock, query: Query) -> None:
        self._block = block
        self._query = query

    def compute_log_partition(self, use_float32: bool = False) -> Tensor:
        return self._query.log_partition(use_float32)

    def compute_marginals(self) -> dict[str, Tensor]:
        return self._block.split_outputs(self._query.compute_marginals())

    def decode_assignment(self, sample: bool) -> tuple[Tensor, dict[str, Tensor]]:
        is_feasible, indicators = self._query.decode_assignment(sample)
        values = self._block.split_outputs(indicators)
        return is_feasible, {key: self._block.outputs[key].decode_logits(value) for key, value in values.items()}
