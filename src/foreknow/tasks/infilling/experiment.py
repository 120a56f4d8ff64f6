"""`compare` for `infill`."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from foreknow.data.sources import Data
from foreknow.evaluation.comparison import ExampleDescription
from foreknow.evaluation.generators import GeneratorExperiment
from foreknow.evaluation.metrics import ExampleScores, Metric
from foreknow.evaluation.splits import TEST_FRACTION, check_test_count, split_examples
from foreknow.tasks.infilling.config import InfillingConfig
from foreknow.tasks.infilling.dataset import (
    MAX_SCORED_COUNT,
    InfillingDataset,
    exclude_sentences,
    read_distinct_sentences,
)
from foreknow.tasks.infilling.network import InfillGenerator
from foreknow.tasks.infilling.objective import InfillingObjective, build_example


class InfillingExperiment(GeneratorExperiment[InfillGenerator, str]):
    """Compares the mean log-likelihood of a token. A gain of one point lowers the perplexity by about 1%."""

    metric = Metric("log-likelihood", has_exact_match=False)

    def __init__(self, data: Data, test: Data, config: InfillingConfig) -> None:
        super().__init__(config)
        locations = read_distinct_sentences(data, config.text_column)
        sentences = list(locations)
        if test is None:
            sentences, test_sentences = split_examples(
                sentences, TEST_FRACTION, config.seed, max_count=MAX_SCORED_COUNT
            )
        else:
            locations = read_distinct_sentences(test, config.text_column)
            test_sentences = list(locations)
            sentences = exclude_sentences(sentences, test_sentences, "test")
        check_test_count(len(test_sentences), len(sentences))
        generator = InfillGenerator(config.encoder)
        templates = {
            sentence: example.template for sentence in test_sentences if (example := build_example(generator, sentence))
        }
        check_test_count(len(templates), len(sentences))
        self.config = config
        self.dataset = InfillingDataset.from_sentences(sentences, config)
        self.scored_examples = list(templates)
        self.test_examples = [
            ExampleDescription(locations[sentence], str(template), " | ".join(template.fills))
            for sentence, template in templates.items()
        ]

    def build_objective(self, seed: int) -> InfillingObjective:
        return InfillingObjective(self.dataset, self.config, seed)

    def format_score(self, score: float) -> str:
        return f"perplexity {math.exp(-score):.1f}"

    def describe_scores(self, baseline: Sequence[ExampleScores], with_knowledge: Sequence[ExampleScores]) -> str:
        baseline_perplexity, knowledge_perplexity = (
            np.mean([cast(float, run.details) for run in runs]) for runs in (baseline, with_knowledge)
        )
        return f"perplexity {baseline_perplexity:.2f} without it and {knowledge_perplexity:.2f} with it"
