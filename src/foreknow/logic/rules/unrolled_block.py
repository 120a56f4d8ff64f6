"""Inference on sequences that no chain can represent: rules connect them to other outputs or to distant positions.

Each example is unrolled into a circuit. Examples with the same structure share one, and recent circuits are cached.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from foreknow.data.outputs import IGNORE_INDEX, Output, Tags
from foreknow.logic.rules.batch import BlockPosterior, RuleBatch
from foreknow.logic.rules.circuit_block import CircuitBlock, Instance, RuleCompilationError, get_instance_shape
from foreknow.logic.rules.factors import Factor
from foreknow.logic.rules.syntax import Rule
from foreknow.logic.rules.truth import CodeTable

_CIRCUIT_CACHE_SIZE = 256


class _CircuitKey(NamedTuple):
    """The properties of an example that determine its circuit."""

    lengths: tuple[int, ...]
    active_instances: tuple[tuple[Instance, ...], ...]
    """For each rule with several variables that reads inputs, the instances that the example can violate."""


class UnrolledBlock:
    """The block for outputs that include `Tags` of any length. The arguments are as for `CircuitBlock`."""

    def __init__(
        self,
        outputs: Mapping[str, Output],
        code_tables: Mapping[str, CodeTable],
        rule_indices: Mapping[Rule, int],
        factors: Mapping[Rule, Factor],
    ) -> None:
        self.outputs = outputs
        self.methods = Counter({"circuit for each length": 1})
        self._compile_circuit = partial(CircuitBlock, outputs, code_tables, rule_indices, factors)
        self._sequence_keys = [key for key, output in outputs.items() if isinstance(output, Tags)]
        self._sparse_rules = [
            rule for rule in rule_indices if len(rule.indices) > 1 and not rule.is_static and rule.has_quantified_output
        ]
        self._circuits: dict[_CircuitKey, CircuitBlock] = {}

    def _get_circuit_key(self, batch: RuleBatch, example: int) -> _CircuitKey:
        active_instances = []
        for rule in self._sparse_rules:
            table = batch.tables[rule][example]
            is_active = table.any(-1).reshape(get_instance_shape(rule, len(table)))
            active_instances.append(tuple(map(tuple, np.argwhere(is_active).tolist())))
        lengths = tuple(int(batch.lengths[key][example]) for key in self._sequence_keys)
        return _CircuitKey(lengths, tuple(active_instances))

    def _get_circuit(self, key: _CircuitKey, example: int) -> CircuitBlock:
        if (circuit := self._circuits.get(key)) is None:
            lengths = dict(zip(self._sequence_keys, key.lengths))
            try:
                circuit = self._compile_circuit(lengths, dict(zip(self._sparse_rules, key.active_instances)))
            except RuleCompilationError as error:
                error.example = example
                raise
            # The dict is replaced and never mutated, so that concurrent threads need no lock.
            recent_items = list(self._circuits.items())[-_CIRCUIT_CACHE_SIZE:]
            self._circuits = dict([*recent_items, (key, circuit)])
        return circuit

    def build_posterior(self, batch: RuleBatch) -> "_UnrolledPosterior":
        groups = defaultdict(list)
        for example in range(len(batch)):
            groups[self._get_circuit_key(batch, example)].append(example)
        posteriors = [
            self._get_circuit(key, examples[0]).build_posterior(batch.select_examples(np.array(examples)))
            for key, examples in groups.items()
        ]
        inverse_order = np.argsort([example for examples in groups.values() for example in examples]).astype(int)
        return _UnrolledPosterior(self.outputs, batch, posteriors, batch.to_tensor(inverse_order))


class _UnrolledPosterior:
    """The `BlockPosterior` that concatenates one posterior per group. `inverse_order` restores the example order."""

    def __init__(
        self, outputs: Mapping[str, Output], batch: RuleBatch, groups: Sequence[BlockPosterior], inverse_order: Tensor
    ) -> None:
        self._outputs = outputs
        self._logits = {key: batch.logits[key] for key in outputs}
        self._groups = groups
        self._inverse_order = inverse_order

    def _merge_results(
        self, results: list[dict[str, Tensor]], templates: Mapping[str, Tensor], padding_value: int
    ) -> dict[str, Tensor]:
        """Pad the groups' `results` to the length of `templates`, which are also the result for an empty batch."""
        merged = {}
        for key, template in templates.items():
            tensors = [result[key] for result in results]
            if isinstance(self._outputs[key], Tags):
                trailing_padding = (0, 0) * (template.ndim - 2)
                tensors = [
                    pad(tensor, (*trailing_padding, 0, template.shape[1] - tensor.shape[1]), value=padding_value)
                    for tensor in tensors
                ]
            merged[key] = torch.cat(tensors)[self._inverse_order] if tensors else template
        return merged

    def compute_log_partition(self, use_float32: bool = False) -> Tensor:
        if not self._groups:  # The empty result must stay in the autograd graph.
            return next(iter(self._logits.values())).flatten(1).sum(1)
        return torch.cat([group.compute_log_partition(use_float32) for group in self._groups])[self._inverse_order]

    def compute_marginals(self) -> dict[str, Tensor]:
        return self._merge_results([group.compute_marginals() for group in self._groups], self._logits, 0)

    def decode_assignment(self, sample: bool) -> tuple[Tensor, dict[str, Tensor]]:
        results = [group.decode_assignment(sample) for group in self._groups]
        empty_mask = self._inverse_order[:0].bool()
        is_feasible = torch.cat([empty_mask, *(mask for mask, _ in results)])[self._inverse_order]
        templates = {key: self._outputs[key].decode_logits(logits[:0]) for key, logits in self._logits.items()}
        return is_feasible, self._merge_results([values for _, values in results], templates, IGNORE_INDEX)
