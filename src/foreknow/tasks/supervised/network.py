"""A network together with its rules, from examples to the teacher's distribution."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from foreknow.data.examples import Example, Examples
from foreknow.data.outputs import Tags
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option, format_truncated, warn
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.teacher import RuleTeacher
from foreknow.nn.base import Network
from foreknow.tasks.supervised.documents import merge_documents
from foreknow.tasks.supervised.rule_inputs import RuleArguments, build_rule_arguments, iterate_chunks
from foreknow.tasks.supervised.schema import ExampleSchema
from foreknow.tasks.supervised.scoring import ScoreAccumulator

_SUBWORD_TOKENS_PER_PASS = 20_000


@dataclass
class LogitChunk:
    """Examples with the network's logits, so that several sets of rules can be applied after one forward pass."""

    examples: Sequence[Example]
    logits: Tensor


@dataclass(repr=False, eq=False)
class ConstrainedNetwork:
    """A network whose outputs are decoded under rules.

    Attributes:
        schema: The inputs and outputs.
        network: Maps examples to logits.
        rules: The compiled rules, with their confidences.
        temperature: The divisor of the logits, fitted on validation examples.
    """

    schema: ExampleSchema
    network: Network
    rules: Rules
    temperature: float = 1.0

    def read_rows(self, data: Data, is_labelled: bool = False) -> Examples:
        """Open `data`, and check that it has the columns that the network and the rules read."""
        rows = self.schema.read_examples(data, is_labelled)
        if not rows.columns:
            return rows
        rows.require_columns(self.network.columns, "the network")
        if absent := [name for name in self.network.optional_columns if name not in rows.columns]:
            warn(
                f"{rows.name} lacks {format_truncated(absent)}, so the network predicts from "
                f"{format_truncated(self.network.columns)} alone. Add the columns for better predictions, or train "
                f"with {format_option('ignore')} or {format_option('rules_only')}."
            )
        rule_columns = [name for name in self.rules.inputs if self.schema.derive_input(name, []) is None]
        rows.require_columns(rule_columns, "a rule")
        return rows

    def read_examples(self, data: Data, is_labelled: bool = False) -> Examples:
        """As `read_rows`, with the sentences of each document merged if a rule counts spans."""
        rows = self.read_rows(data, is_labelled)
        return replace(rows, rows=lambda: merge_documents(self.rules, rows))

    @torch.no_grad()
    def compute_logits(self, examples: Sequence[Example], allow_half_precision: bool = False) -> Tensor:
        """Run the network in evaluation mode, on batches of examples of similar length.

        Returns:
            The logits divided by the temperature, `(examples, outputs)` or padded `(examples, tokens, outputs)`. They
            are on the CPU, where the rules' kernels run.
        """
        features = self.network.extract_features(examples)
        lengths = np.array(list(map(len, features)))
        order = np.argsort(lengths, kind="stable")
        pass_indices = np.cumsum(lengths[order]) // _SUBWORD_TOKENS_PER_PASS
        batches = np.split(order, np.flatnonzero(np.diff(pass_indices)) + 1)
        if was_training := self.network.training:
            self.network.eval()
        logits = [self.network([features[index] for index in batch], allow_half_precision).cpu() for batch in batches]
        if was_training:
            self.network.train()
        if isinstance(self.schema.outputs, Tags):
            max_length = max(batch.shape[1] for batch in logits)
            logits = [torch.nn.functional.pad(batch, (0, 0, 0, max_length - batch.shape[1])) for batch in logits]
        return torch.cat(logits)[np.argsort(order)] / self.temperature

    def iterate_logits(self, examples: Iterable[Example], allow_half_precision: bool = False) -> Iterator[LogitChunk]:
        """Yield the examples in chunks that are small enough for inference, each with its logits."""
        for chunk in iterate_chunks(self.rules, examples):
            yield LogitChunk(chunk, self.compute_logits(chunk, allow_half_precision))

    def _predict_text_logits(self, texts: list[str]) -> Tensor:
        if isinstance(self.schema.outputs, Tags) or not self.network.is_pretrained:
            raise DataError("A rule asks for the network's belief about a text, which only a text classifier has.")
        return self.compute_logits([Example({self.network.columns[0]: text}, "") for text in texts])

    def build_rule_arguments(
        self, rules: Rules, examples: Sequence[Example], input_names: Collection[str] | None = None
    ) -> RuleArguments:
        """Return the keyword arguments of a constraint, including the "model" that rules on beliefs call."""
        return build_rule_arguments(self.schema, rules, examples, input_names) | {"model": self._predict_text_logits}

    @torch.no_grad()
    def build_teacher(self, chunk: LogitChunk, rules: Rules | None = None) -> RuleTeacher:
        """Return the distribution over the chunk's outputs under `rules`, by default the model's own."""
        rules = self.rules if rules is None else rules
        return rules(chunk.logits, **self.build_rule_arguments(rules, chunk.examples))

    def score_chunks(self, chunks: Iterable[LogitChunk], rules: Rules | None = None) -> ScoreAccumulator:
        """Decode each chunk under `rules`, by default the model's own, and compare the result with the labels."""
        scores = ScoreAccumulator(self.schema)
        for chunk in chunks:
            scores.add_batch(chunk.examples, self.build_teacher(chunk, rules))
        return scores
