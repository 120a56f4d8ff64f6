"""Compiles rules for a schema, and converts examples to the arguments that compiled rules take."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foreknow.data.examples import Example
from foreknow.data.outputs import IGNORE_INDEX, Tags, get_outputs_by_name
from foreknow.errors import format_truncated, warn
from foreknow.logic.rules.context import RuleContext
from foreknow.logic.rules.coverage import compute_coverage
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.names import SymbolTable
from foreknow.logic.rules.pairwise import DOCUMENT_INPUT
from foreknow.logic.rules.spans import SPACE_INPUT
from foreknow.logic.rules.syntax import RuleSource
from foreknow.tasks.supervised.documents import group_documents, has_document_rule, iterate_tied_groups
from foreknow.tasks.supervised.schema import ExampleSchema, OutputSchema

_MAX_CHUNK_EXAMPLES = 1024
_MAX_CHUNK_CELLS = 8_000_000
"""A limit on the example count of a chunk times `Rules.estimate_cell_count` of its longest example."""

type RuleArguments = dict[str, Any]
"""The keyword arguments of `Rules.forward` other than the logits."""


def compile_rules(schema: ExampleSchema, source: RuleSource) -> Rules:
    """Compile `source` for the schema's outputs and inputs.

    In a rule, a name that is both an output and a column means the output, since a bag of words may contain a label.
    """
    output_references = SymbolTable(get_outputs_by_name(schema.outputs), None).references
    input_names = [name for name in schema.input_names if name not in output_references]
    rules = Rules(schema.extend_rule_source(source), schema.outputs, input_names)
    used = {reference._replace(variable=None, offset=0) for rule in rules.rules for reference in rule.outputs}
    if ambiguous := [name for name in schema.input_names if output_references.get(name) in used]:
        warn(
            "These name both an output and a column, and in the rules they mean the output: "
            f"{format_truncated(ambiguous)}."
        )
    return rules


def iterate_chunks(rules: Rules, examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Yield consecutive examples in chunks that bound the memory of inference. Tied examples share a chunk."""
    estimate_cell_count = cache(rules.estimate_cell_count)
    is_sequence = isinstance(rules.outputs, Tags)
    chunk: list[Example] = []
    max_length = 1
    for group in iterate_tied_groups(rules, examples):
        group_length = max(len(example.values["tokens"]) for example in group) if is_sequence else 1
        if chunk:
            cell_count = (len(chunk) + len(group)) * estimate_cell_count(max(max_length, group_length))
            if len(chunk) >= _MAX_CHUNK_EXAMPLES or cell_count > _MAX_CHUNK_CELLS:
                yield chunk
                chunk = []
                max_length = 1
        chunk += group
        max_length = max(max_length, group_length)
    if chunk:
        yield chunk


def _build_token_mask(examples: Sequence[Example]) -> Tensor:
    lengths = np.array([len(example.values["tokens"]) for example in examples])
    return torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])


def build_rule_arguments(
    schema: ExampleSchema, rules: Rules, examples: Sequence[Example], input_names: Collection[str] | None = None
) -> RuleArguments:
    """Return the "mask", the "inputs" and the "source_locations" of a batch.

    `input_names` selects the inputs; by default they are those that `rules` read.
    """
    names = list(rules.inputs if input_names is None else input_names)
    is_sequence = isinstance(schema.outputs, Tags)
    if is_sequence and "word" in names:
        names.append(SPACE_INPUT)
    inputs: dict[str, Sequence[object]] = {}
    for name in names:
        derived = schema.derive_input(name, examples)
        inputs[name] = [example.values.get(name) for example in examples] if derived is None else derived
    if is_sequence and DOCUMENT_INPUT not in inputs and has_document_rule(rules):
        inputs[DOCUMENT_INPUT] = [index for index, document in enumerate(group_documents(examples)) for _ in document]
    return {
        "mask": _build_token_mask(examples) if is_sequence else None,
        "inputs": inputs,
        "source_locations": [example.source_location for example in examples],
    }


def pad_targets(targets: Sequence[np.ndarray]) -> np.ndarray:
    """Stack targets, padding their first axis with `IGNORE_INDEX` to the longest length."""
    first = targets[0]
    if not first.ndim:
        return np.stack(targets)
    padded = np.full((len(targets), max(map(len, targets)), *first.shape[1:]), IGNORE_INDEX, dtype=first.dtype)
    for index, target in enumerate(targets):
        padded[index, : len(target)] = target
    return padded


def encode_targets(schema: OutputSchema, examples: Sequence[Example]) -> np.ndarray:
    """Return the padded targets of a batch."""
    return pad_targets([schema.encode_target(example) for example in examples])


def create_uniform_logits(schema: OutputSchema, examples: Sequence[Example]) -> Tensor:
    """Return zeros of shape `(examples, outputs)`, or `(examples, tokens, outputs)` for tags."""
    shape = _build_token_mask(examples).shape if isinstance(schema.outputs, Tags) else (len(examples),)
    return torch.zeros(*shape, len(schema.names))


def build_input_context(schema: ExampleSchema, rules: Rules, examples: Sequence[Example]) -> RuleContext:
    """Return the context in which `rules` are evaluated on a batch, with uniform beliefs instead of a network's."""
    _, context = rules.build_context(
        create_uniform_logits(schema, examples),
        **build_rule_arguments(schema, rules, examples),
        model=lambda texts: torch.zeros(len(texts), len(schema.names)),
    )
    return context


def find_violations(schema: ExampleSchema, rules: Rules, examples: Sequence[Example], modes: np.ndarray) -> np.ndarray:
    """Return whether each example's output in `modes` violates a hard rule.

    Each rule is evaluated directly, so the result is an independent check of inference.
    """
    context = build_input_context(schema, rules, examples)
    values = dict.fromkeys(get_outputs_by_name(schema.outputs), modes)
    is_violated = np.zeros(len(examples), dtype=bool)
    for rule in rules.rules:
        if rule.is_hard:
            is_violated |= compute_coverage(rule, context, values).violations > 0
    return is_violated
