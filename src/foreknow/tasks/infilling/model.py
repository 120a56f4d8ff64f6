"""A trained `infill` model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch

from foreknow.data.examples import iterate_batches
from foreknow.data.sources import Data
from foreknow.errors import DataError
from foreknow.evaluation.metrics import Metrics
from foreknow.serialization.state import ModelState, Report
from foreknow.tasks.base import Model
from foreknow.tasks.config import EvaluationConfig, PredictionConfig
from foreknow.tasks.infilling.config import InfillingConfig
from foreknow.tasks.infilling.dataset import read_segments, read_templates
from foreknow.tasks.infilling.manifest import InfillingManifest
from foreknow.tasks.infilling.network import InfillGenerator, Prompt
from foreknow.tasks.infilling.objective import compute_log_likelihoods
from foreknow.tasks.infilling.templates import Template

_PREDICTION_CHUNK_SIZE = 512
_EVALUATION_CHUNK_SIZE = 2048
_MAX_BATCH_TOKENS = 2560


class InfillingPrediction(TypedDict):
    prediction: str | None
    """The template with its blanks filled, or None if the model abstains."""
    probability: float
    """The joint probability of the fills."""
    fills: list[str]
    incomplete: NotRequired[bool]
    """Present if the model abstains because it did not end a fill within `TokenLimits.max_fill_tokens`."""
    reason: NotRequired[str]


class _IndexedPrompt(NamedTuple):
    row_index: int
    part_index: int
    """The index among the prompts of one template."""
    prompt: Prompt


def _group_by_length(prompts: Sequence[_IndexedPrompt]) -> Iterator[list[_IndexedPrompt]]:
    """Yield batches of prompts of similar length, each with at most `_MAX_BATCH_TOKENS` tokens after padding."""
    ordered = sorted(prompts, key=lambda entry: -len(entry.prompt.token_ids))
    start = 0
    while start < len(ordered):
        batch_size = max(_MAX_BATCH_TOKENS // len(ordered[start].prompt.token_ids), 1)
        yield ordered[start : start + batch_size]
        start += batch_size


@dataclass(repr=False, eq=False)
class InfillingModel(Model[InfillingPrediction]):
    """Fills the blanks of templates such as "The ____ purrs.", and copies the rest of each unchanged.

    `predict` decodes greedily or, with `seed`, samples. `evaluate` takes plain sentences and returns the "perplexity"
    for each hidden token and each end of a blank, on templates that depend on the sentences alone. Its "examples"
    counts the rows that were scored, and "skipped" any in which no word could be hidden.
    """

    config_class = InfillingConfig

    generator: InfillGenerator
    text_column: str | None = None
    report: Report = field(default_factory=dict)

    def _build_prediction(
        self, template: Template, fills: Sequence[Sequence[int]], log_prob: float
    ) -> InfillingPrediction:
        max_tokens = self.generator.limits.max_fill_tokens
        for number, fill in enumerate(fills, 1):
            if len(fill) >= max_tokens:
                reason = f"The model did not end blank {number} within the limit of {max_tokens} tokens."
                return {"prediction": None, "probability": 0.0, "fills": [], "incomplete": True, "reason": reason}
        texts = [self.generator.decode_text(fill) for fill in fills]
        return {"prediction": template.fill_blanks(texts), "probability": math.exp(log_prob), "fills": texts}

    @torch.no_grad()
    def _fill_templates(
        self, templates: Sequence[Template], first_row_index: int, seed: int | None
    ) -> Iterator[InfillingPrediction]:
        """A sample depends only on `seed` and the index of its row, not on the batching."""
        indexed_prompts = [
            _IndexedPrompt(row_index, part_index, prompt)
            for row_index, template in enumerate(templates)
            for part_index, prompt in enumerate(self.generator.build_prompts(template))
        ]
        fills_by_part: list[dict[int, Sequence[Sequence[int]]]] = [{} for _ in templates]
        log_probs = np.zeros(len(templates))
        for batch in _group_by_length(indexed_prompts):
            prompts = [entry.prompt for entry in batch]
            rngs = []
            if seed is not None:
                rngs = [np.random.default_rng([seed, first_row_index + row, part]) for row, part, _ in batch]
            encoded = self.generator.encode_prompts(prompts)
            generated = self.generator.generate_fills(encoded, prompts, range(len(prompts)), rngs)
            for entry, fills, log_prob in zip(batch, *generated):
                fills_by_part[entry.row_index][entry.part_index] = fills
                log_probs[entry.row_index] += log_prob
        for template, parts, log_prob in zip(templates, fills_by_part, log_probs):
            yield self._build_prediction(template, [fill for part in sorted(parts) for fill in parts[part]], log_prob)

    def generate_predictions(self, data: Data, config: PredictionConfig) -> Iterator[InfillingPrediction]:
        chunks = iterate_batches(read_templates(data, self.text_column), _PREDICTION_CHUNK_SIZE)
        for chunk_index, templates in enumerate(chunks):
            yield from self._fill_templates(templates, chunk_index * _PREDICTION_CHUNK_SIZE, config.seed)

    def compute_metrics(self, data: Data, config: EvaluationConfig) -> Metrics:
        skipped_locations: list[str] = []
        totals = np.zeros(2)
        row_count = scored_count = 0
        previous_location = scored_location = None
        for chunk in iterate_batches(read_segments(data, self.text_column, skipped_locations), _EVALUATION_CHUNK_SIZE):
            results = compute_log_likelihoods(self.generator, [segment for segment, _ in chunk], mixed_precision=False)
            totals += results.sum(0)
            # The segments of one row are consecutive.
            for (_, location), choice_count in zip(chunk, results[:, 1]):
                if location != previous_location:
                    row_count += 1
                    previous_location = location
                if choice_count and location != scored_location:
                    scored_count += 1
                    scored_location = location
        if not scored_count:
            raise DataError("The model's vocabulary covers none of these sentences.")
        total_log_prob, total_choice_count = totals
        metrics: Metrics = {"perplexity": math.exp(-total_log_prob / total_choice_count), "examples": scored_count}
        if skipped_count := len(skipped_locations) + row_count - scored_count:
            metrics["skipped"] = skipped_count
        return metrics

    def to_state(self) -> ModelState[InfillingManifest]:
        manifest: InfillingManifest = {
            "text_column": self.text_column,
            "max_fill_tokens": self.generator.limits.max_fill_tokens,
            "context_tokens": self.generator.limits.context_tokens,
        }
        return ModelState(
            manifest=manifest, report=self.report, directory_writers={"generator": self.generator.save_pretrained}
        )
