"""`Rules`, the `nn.Module` that compiles rules and maps logits to a teacher."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from foreknow.constraints.prior import TensorOrDict
from foreknow.data.outputs import Output, Outputs, get_outputs_by_name
from foreknow.data.sources import PathLike
from foreknow.errors import DataError, format_count, format_suggestion, format_truncated
from foreknow.inference.query import get_accumulation_dtype
from foreknow.logic.rules.batch import RuleBatch
from foreknow.logic.rules.checker import check_rules
from foreknow.logic.rules.context import BeliefModel, InputColumns, RuleContext
from foreknow.logic.rules.diagnosis import compile_rules
from foreknow.logic.rules.layout import ArrayOrDict, TensorLayout
from foreknow.logic.rules.names import SymbolTable
from foreknow.logic.rules.pairwise import build_pairwise_factors, find_join_term
from foreknow.logic.rules.parser import load_word_lists, read_source
from foreknow.logic.rules.program import CompiledRules
from foreknow.logic.rules.syntax import Rule, RuleSource
from foreknow.logic.rules.teacher import RuleTeacher, run_eagerly

_INITIAL_CONFIDENCE = 1.0
_MAX_CONFIDENCE = 1e30
_MIN_RAW_CONFIDENCE = -1000
"""Stands for the inverse softplus of 0, which is −inf. Its softplus underflows to exactly 0."""


def _build_teacher(
    program: CompiledRules, layout: TensorLayout, context: RuleContext, confidences: Tensor
) -> RuleTeacher:
    batch = RuleBatch(layout.logits, context.lengths, program.build_tables(context), confidences)
    return RuleTeacher(program, layout, context, batch, build_pairwise_factors(program, context))


class Rules(nn.Module):
    """Logical rules on a network's outputs. A call maps the network's logits to a `RuleTeacher` that obeys them.

    The rules are compiled once, in the constructor. A rule without a prefix is hard, and holds in every output of the
    teacher. A rule with a prefix such as `2.5:` is soft, and each violation multiplies the probability by exp(−2.5).
    A rule with the prefix `?:` has a learned confidence, which is a parameter of the module and starts at 1.

    Args:
        text: Rules with one per line, DIMACS CNF, or the `Path` of a file with either.
        outputs: `Labels`, `Classes`, `Tags`, or a dict of these.
        inputs: The names of the input columns that rules may read. If None, they are checked at the first call.

    Attributes:
        rules: The checked rules, in the order of the text.
        source: The text with its word lists.
        learned: The indices in `rules` of the `?:` rules.

    Raises:
        RuleError: If a rule has a syntax error or an unknown name.
        ContradictionError: If no output satisfies the hard rules.
        IntractableError: If exact inference exceeds the compilation budget.

    Example:
        >>> import torch, foreknow as fk
        >>> rules = fk.Rules('age < 18 -> label != "approved"', fk.Classes(["approved", "refused"]))
        >>> logits = torch.tensor([[2.0, 0.0], [2.0, 0.0]], requires_grad=True)
        >>> q = rules(logits, inputs={"age": [16, 40]})
        >>> q.mode
        tensor([1, 0])
        >>> fk.teacher_loss(q, torch.tensor([1, 0])).backward()
    """

    def __init__(
        self, text: str | os.PathLike[str] | RuleSource, outputs: Outputs, inputs: Collection[str] | None = None
    ) -> None:
        super().__init__()
        if isinstance(text, str):
            text = load_word_lists(RuleSource.from_text(text), ".")
        self.source = text if isinstance(text, RuleSource) else read_source(text)
        self.outputs = outputs
        self._outputs_by_key = get_outputs_by_name(outputs)
        self._compile_rules(check_rules(self.source, self._outputs_by_key, inputs))

    @classmethod
    def from_file(cls, path: PathLike, outputs: Outputs, inputs: Collection[str] | None = None) -> "Rules":
        """Read rules from the file `path`. The paths of its word lists are relative to its directory."""
        return cls(read_source(path), outputs, inputs)

    def _compile_rules(self, rules: Sequence[Rule]) -> None:
        self.rules = tuple(rules)
        for rule in self.rules:
            if rule.in_document and find_join_term(rule) is None:
                raise self.source.build_error(
                    (rule.line, 1),
                    "a rule over a document is soft, matches its two tokens by an input, and reads the tags at "
                    "both. Write it like '?: forall i, j in document: word[i] = word[j] -> tag[i] = tag[j]'.",
                )
        self._program = compile_rules(self.rules, self._outputs_by_key, self.source.name)
        # The reverse order makes each input keep its location in the first rule that reads it.
        self._input_locations = {
            node.value.key: rule.locate_node(node)
            for rule in reversed(self.rules)
            if not rule.is_static
            for node in rule.body.walk()
            if node.op == "input"
        }
        self.learned_indices = [index for index, rule in enumerate(self.rules) if rule.confidence is None]
        fixed_confidences = [0 if rule.is_hard or rule.confidence is None else rule.confidence for rule in self.rules]
        self._fixed_confidences = torch.tensor([fixed_confidences], dtype=torch.float64)
        if self.learned_indices:
            self.raw_confidences = nn.Parameter(torch.empty(len(self.learned_indices)))
            self.set_confidences([_INITIAL_CONFIDENCE] * len(self.learned_indices))

    def select_rules(self, rules: Sequence[Rule]) -> "Rules":
        """Return a module with a subset of `self.rules` and their current confidences, or `self` for all of them."""
        if tuple(rules) == self.rules:
            return self
        confidences = dict(zip(self.rules, self.confidences))
        subset = Rules("", self.outputs)
        subset.source = self.source
        subset._compile_rules(rules)
        subset.set_confidences([confidences[rule] for rule in rules if rule.confidence is None])
        return subset

    @property
    def inputs(self) -> list[str]:
        """The names of the input columns that the rules read, sorted."""
        return sorted(self._input_locations)

    @property
    def confidences(self) -> list[float]:
        """The current confidence of each rule. That of a hard rule is infinite."""
        values = self.get_confidence_tensor(torch.device("cpu"))[0].tolist()
        return [value if rule.confidence is None else rule.confidence for rule, value in zip(self.rules, values)]

    def set_confidences(self, values: Sequence[float]) -> None:
        """Set the confidences of the `?:` rules to `values`, which follow the order of those rules."""
        if len(values) != len(self.learned_indices) or not all(0 <= value < _MAX_CONFIDENCE for value in values):
            raise DataError(
                f"values must hold {len(self.learned_indices)} finite confidences of at least 0, "
                f"one for each '?:' rule, got [{format_truncated(values)}]."
            )
        if self.learned_indices:
            confidences = torch.tensor(values, dtype=torch.float64)
            inverse_softplus = confidences + (-confidences).expm1().neg().log()
            with torch.no_grad():
                self.raw_confidences.copy_(inverse_softplus.clamp_min(_MIN_RAW_CONFIDENCE))

    def get_confidence_tensor(self, device: torch.device) -> Tensor:
        """Return the confidences as a differentiable tensor `(1, rules)` on `device`, with 0 for hard rules."""
        confidences = self._fixed_confidences
        if device.type != "cpu":
            confidences = confidences.to(device, get_accumulation_dtype(device))
        if not self.learned_indices:
            return confidences
        learned_values = nn.functional.softplus(self.raw_confidences.to(confidences))
        return confidences.index_copy(1, torch.tensor(self.learned_indices, device=device), learned_values[None])

    def estimate_cell_count(self, length: int) -> int:
        """Estimate how many numbers inference stores for one example of `length` tokens."""
        return self._program.estimate_cell_count(length)

    def extra_repr(self) -> str:
        methods = ", ".join(f"{count} {method}" for method, count in self._program.methods.items())
        return f"{format_count(len(self.rules), 'rule')}; parts: {methods}"

    def build_context(
        self,
        logits: TensorOrDict,
        mask: ArrayOrDict | None = None,
        inputs: InputColumns = None,
        model: BeliefModel | None = None,
        source_locations: Sequence[str] | None = None,
    ) -> tuple[TensorLayout, RuleContext]:
        """Validate the arguments of `forward`, and return them in the form that inference takes."""
        outputs = self._outputs_by_key
        layout = TensorLayout(outputs, not isinstance(self.outputs, Output), logits, mask)
        for name, location in self._input_locations.items():
            if inputs is None or name not in inputs:
                candidates = [*map(str, () if inputs is None else inputs), *SymbolTable(outputs, None).references]
                suggestion = format_suggestion(name, candidates)
                message = f"unknown name {name!r}: it is no output, and not in inputs=.{suggestion}"
                raise self.source.build_error(location, message)
        return layout, RuleContext(outputs, layout.shape, layout.masks, inputs, model, source_locations)

    @run_eagerly
    def forward(
        self,
        logits: TensorOrDict,
        mask: ArrayOrDict | None = None,
        inputs: InputColumns = None,
        model: BeliefModel | None = None,
        source_locations: Sequence[str] | None = None,
    ) -> RuleTeacher:
        """Return the teacher for a batch. `...` stands for any number of batch dimensions.

        Args:
            logits: `(..., labels)`, `(..., classes)`, `(..., tokens, tags)`, or a dict of these.
            mask: `(..., tokens)`, False for tokens to ignore, or a dict of masks. It applies only to `Tags`.
            inputs: For each column that the rules read, a list, array or tensor of shape `(...)`. A column that is read
                as `word[i]` has a list for each example, with a value for every token or for every unmasked token.
            model: Maps a list of texts to logits, for rules that read a belief such as `label(b)`.
            source_locations: The name of each example in error messages, such as its file and line.

        Raises:
            DataError: If a shape is wrong, or an input has a value that its rule cannot read.
        """
        layout, context = self.build_context(logits, mask, inputs, model, source_locations)
        return _build_teacher(self._program, layout, context, self.get_confidence_tensor(layout.device))

    @cached_property
    def _relaxed_program(self) -> CompiledRules:
        """The program in which every rule is soft."""
        soft_rules = [replace(rule, confidence=1.0) for rule in self.rules]
        return compile_rules(soft_rules, self._outputs_by_key, self.source.name)

    @run_eagerly
    def penalty(self, logits: TensorOrDict, **arguments: Any) -> Tensor:
        """Return E_p[Σ λ(1 − truth)], the expected violation under the network's distribution p, of shape `(...)`.

        A hard rule has λ = 1. The result is differentiable with respect to `logits`, and not to the confidences.

        Args:
            logits: As in `forward`.
            arguments: The other arguments of `forward`.

        Example:
            >>> import torch, foreknow as fk
            >>> fk.Rules("2: dog -> animal", fk.Labels(["dog", "animal"])).penalty(torch.zeros(2)).detach()
            tensor(0.5000)
        """
        layout, context = self.build_context(logits, **arguments)
        is_grad_enabled = torch.is_grad_enabled()
        confidences = self.get_confidence_tensor(layout.device).detach()
        confidences = confidences + confidences.new_tensor([1 if rule.is_hard else 0 for rule in self.rules])
        # The expectation is −d log Z / d scale at scale = 0, where the confidences are scale · λ.
        with torch.enable_grad():
            scale = confidences.new_zeros(context.example_count, 1, requires_grad=True)
            teacher = _build_teacher(self._relaxed_program, layout, context, scale * confidences)
            total = teacher.log_partition.sum() + 0 * scale.sum()  # Keeps `scale` in the graph if there are no rules.
            (gradient,) = torch.autograd.grad(total, scale, create_graph=is_grad_enabled)
        return -gradient.view(layout.shape).to(layout.dtype)
