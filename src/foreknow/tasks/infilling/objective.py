"""The loss and the metric of infilling, and the critic of its content-matching constraint."""

import math
import zlib
from collections.abc import Sequence
from itertools import accumulate, batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from foreknow.errors import DataError, format_option
from foreknow.runtime.devices import use_mixed_precision
from foreknow.tasks.infilling.config import InfillingConfig
from foreknow.tasks.infilling.dataset import InfillingDataset
from foreknow.tasks.infilling.network import Fills, InfillGenerator, Prompt
from foreknow.tasks.infilling.templates import Template, sample_template
from foreknow.training.generator import GeneratorDefaults, GeneratorObjective, GeneratorStep, GeneratorTraining

_BATCH_SIZE = 32
_MAX_EPOCHS = 10
_DEFAULT_STEP_COUNT = 500
_MAX_TEMPLATE_ATTEMPTS = 5
_COVERAGE_SAMPLE_SIZE = 100
_LENGTH_BUCKET_WIDTH = 3
_CRITIC_WIDTH = 128
_NEUTRAL_COSINE = 0.5
_SAMPLING_STRIDE = 4
"""One in this many sentences of a batch gets draws. That halves a step's time and keeps its expected gradient."""


class InfillExample(NamedTuple):
    """A template with its prompt and its true fills."""

    template: Template
    prompt: Prompt
    fills: Fills

    @property
    def choice_count(self) -> int:
        """The number of tokens in the fills, plus one for the end of each."""
        return sum(map(len, self.fills)) + len(self.fills)


def build_example(generator: InfillGenerator, sentence: str, *seeds: int) -> InfillExample | None:
    """Sample a template from `sentence` and `seeds` alone. Return None if `generator` cannot generate its fills."""
    rng = np.random.default_rng([zlib.crc32(sentence.encode(errors="replace")), *seeds])
    for _ in range(_MAX_TEMPLATE_ATTEMPTS):
        template = sample_template(sentence, rng)
        prompts = generator.build_prompts(template)
        fills = generator.tokenize_texts(template.fills)
        if len(prompts) == 1 and all(map(generator.can_generate, fills)):
            return InfillExample(template, prompts[0], fills)
    return None


@torch.no_grad()
def compute_log_likelihoods(generator: InfillGenerator, sentences: Sequence[str], mixed_precision: bool) -> np.ndarray:
    """Return the log-probability and the choice count of each sentence's example, `(sentences, 2)`; 0 without one."""
    examples = {
        index: example for index, sentence in enumerate(sentences) if (example := build_example(generator, sentence))
    }

    def get_length_key(index: int) -> tuple[int, int]:
        return examples[index].choice_count // _LENGTH_BUCKET_WIDTH, len(examples[index].prompt.token_ids)

    results = np.zeros((len(sentences), 2))
    for indices in batched(sorted(examples, key=get_length_key), _BATCH_SIZE):
        batch = [examples[index] for index in indices]
        with use_mixed_precision(generator.device, mixed_precision):
            encoded = generator.encode_prompts([example.prompt for example in batch])
            log_probs = generator.log_prob(encoded, range(len(batch)), [example.fills for example in batch])
        results[list(indices)] = np.c_[log_probs.cpu(), [example.choice_count for example in batch]]
    return results


class ContentMatchingCritic(nn.Module):
    """Scores a draw by a learned cosine between the mean embeddings of its fill and the true fill, summed over blanks.

    Args:
        embeddings: The generator's word embeddings, `(vocabulary, width)`.
    """

    embeddings: Tensor

    def __init__(self, embeddings: Tensor) -> None:
        super().__init__()
        self.register_buffer("embeddings", (embeddings - embeddings.mean(0)) / embeddings.std(), persistent=False)
        self.projection = nn.Linear(embeddings.shape[1], _CRITIC_WIDTH, bias=False)
        self.log_scale = nn.Parameter(torch.ones(()))
        self.offset = nn.Parameter(torch.zeros(()))

    def _embed_fills(self, examples: Sequence[Fills]) -> Tensor:
        """Return a unit vector for each blank of each example, `(blanks, _CRITIC_WIDTH)`."""
        device = self.embeddings.device
        fills = [fill for example in examples for fill in example]
        token_ids = torch.tensor([token_id for fill in fills for token_id in fill], device=device)
        offsets = torch.tensor([0, *accumulate(map(len, fills[:-1]))], device=device)
        return functional.normalize(self.projection(functional.embedding_bag(token_ids, self.embeddings, offsets)))

    def forward(self, draws: Sequence[Sequence[Fills]], _: None, targets: Sequence[Fills]) -> Tensor:
        """Return the scores `(samples, examples)` of `draws[sample][example]`."""
        target_vectors = self._embed_fills(targets)
        draw_vectors = self._embed_fills([fills for draw in draws for fills in draw])
        matches = (draw_vectors.view(len(draws), *target_vectors.shape) * target_vectors).sum(-1) - _NEUTRAL_COSINE
        example_indices = torch.tensor([row for row, fills in enumerate(targets) for _ in fills], device=matches.device)
        totals = matches.new_zeros(len(draws), len(targets)).index_add(1, example_indices, matches)
        return self.log_scale.exp() * totals + self.offset


class InfillingObjective(GeneratorObjective[InfillGenerator, str]):
    """Maximum likelihood on templates that are sampled anew at each step."""

    metric_name = "perplexity"

    def __init__(self, dataset: InfillingDataset, config: InfillingConfig, seed: int) -> None:
        self.sentences, self.validation_examples = dataset.split_validation(config.holdout, seed)
        self.example_lengths = [len(sentence) for sentence in self.sentences]
        self.encoder_name = config.encoder
        self.seed = seed

    def choose_defaults(self) -> GeneratorDefaults:
        steps_per_epoch = len(self.sentences) / _BATCH_SIZE
        return GeneratorDefaults(
            batch_size=_BATCH_SIZE,
            step_count=math.ceil(np.clip(_DEFAULT_STEP_COUNT, steps_per_epoch, _MAX_EPOCHS * steps_per_epoch)),
            learning_rate=7e-4,
            constraint_weight=0.1,
            critic_learning_rate=3e-3,
            final_fraction=0.2,
        )

    def compute_fingerprint(self, uses_constraint: bool) -> Sequence[object]:
        return [self.sentences, self.validation_examples]

    def build_generator(self) -> InfillGenerator:
        generator = InfillGenerator(self.encoder_name)
        sample = self.sentences[:: len(self.sentences) // _COVERAGE_SAMPLE_SIZE + 1]
        unsupported = [sentence for sentence in sample if not build_example(generator, sentence)]
        if len(unsupported) > len(sample) / 2:
            raise DataError(
                f"The vocabulary of {self.encoder_name} does not cover sentences such as {unsupported[0]!r:.60}. "
                f"Set {format_option('encoder')} to a model of the T5 family that supports their script."
            )
        return generator

    def build_critic(self, training: GeneratorTraining[InfillGenerator, str]) -> ContentMatchingCritic:
        embeddings = training.generator.model.get_input_embeddings().weight.detach()
        return ContentMatchingCritic(embeddings).to(training.context.device)

    def compute_step(
        self, generator: InfillGenerator, batch: np.ndarray, step: int, sample_count: int
    ) -> GeneratorStep:
        examples = {
            index: example
            for index in batch.tolist()
            if (example := build_example(generator, self.sentences[index], self.seed, step))
        }
        if not examples:
            return GeneratorStep(0 * next(generator.model.decoder.block.parameters()).sum())
        prompts = [example.prompt for example in examples.values()]
        targets = [example.fills for example in examples.values()]
        sampled = {row: index for row, index in enumerate(examples) if (index + step) % _SAMPLING_STRIDE == 0}
        draw_rows = list(sampled) * sample_count
        with use_mixed_precision(generator.device, True):
            encoded = generator.encode_prompts(prompts)
            if draw_rows:
                rngs = [
                    np.random.default_rng((self.seed, step, index, sample))
                    for sample in range(sample_count)
                    for index in sampled.values()
                ]
                draws, _ = generator.generate_fills(encoded, prompts, draw_rows, rngs)
        # A second block, because autocast would reuse the weights that it cached without gradients while sampling.
        with use_mixed_precision(generator.device, True):
            loss = -generator.log_prob(encoded, range(len(targets)), targets).sum() / len(batch)
            if not draw_rows:
                return GeneratorStep(loss)
            log_prob = generator.log_prob(encoded, draw_rows, draws).view(sample_count, -1)
        return GeneratorStep(
            loss,
            draws=[draws[start : start + len(sampled)] for start in range(0, len(draws), len(sampled))],
            targets=[targets[row] for row in sampled],
            log_prob=log_prob,
            constraint_scale=_SAMPLING_STRIDE * len(sampled) / len(batch),
        )

    def score_examples(self, generator: InfillGenerator, examples: Sequence[str]) -> np.ndarray:
        return compute_log_likelihoods(generator, examples, mixed_precision=True)

    def to_metric(self, score: float) -> float:
        return math.exp(-score)
