"""`compare` for questions: against a closed-book classifier on the same encoder, and without each source."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.data.examples import Example
from foreknow.data.facts import Facts
from foreknow.evaluation.comparison import BASELINE, WITH_KNOWLEDGE, ExampleDescription, Experiment, Variant
from foreknow.evaluation.metrics import ExampleScores, Metric
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.tasks.question_answering.config import QuestionAnsweringConfig
from foreknow.tasks.question_answering.dataset import QuestionDataset
from foreknow.tasks.question_answering.frozen_encoder import FrozenEncoder
from foreknow.tasks.question_answering.scoring import score_answers
from foreknow.tasks.question_answering.training import compute_step_count, train_model
from foreknow.training.batches import iterate_shuffled_batches
from foreknow.training.context import TrainingContext
from foreknow.training.trainer import Trainer

_BASELINE_WIDTH = 256
_BASELINE_DROPOUT = 0.2
_BASELINE_LEARNING_RATE = 5e-3
_BASELINE_PREDICTION_BATCH_SIZE = 256


class PredictedAnswers(NamedTuple):
    """One variant's answers to the test questions, and the knowledge base that resolves aliases among the targets."""

    answers: list[list[str]]
    knowledge_base: KnowledgeBase


class QuestionAnsweringExperiment(Experiment[PredictedAnswers]):
    """If there are both facts and documents, the variants "facts" and "documents" are each trained without that one."""

    metric = Metric("Hits@1")

    def __init__(
        self,
        dataset: QuestionDataset,
        test_questions: Sequence[Example],
        encoder: FrozenEncoder,
        config: QuestionAnsweringConfig,
    ) -> None:
        self.dataset = dataset
        self.test_questions = test_questions
        self.encoder = encoder
        self.config = config
        self.test_examples = [
            ExampleDescription(location, values["question"], values["answers"]) for values, location in test_questions
        ]
        self.ablated_datasets = {}
        if len(dataset.sources) > 1:
            knowledge_base = dataset.knowledge_base
            self.ablated_datasets = {
                "facts": QuestionDataset.from_sources(
                    dataset.examples, Facts.from_rows(()), knowledge_base.corpus.passages, dataset.validation_examples
                ),
                "documents": QuestionDataset.from_sources(
                    dataset.examples, knowledge_base.facts, [], dataset.validation_examples
                ),
            }

    def fit_variants(self, context: TrainingContext) -> Iterator[tuple[Variant, PredictedAnswers]]:
        yield BASELINE, self._predict_closed_book(context)
        yield WITH_KNOWLEDGE, self._predict_with_knowledge(self.dataset, context)
        for source, dataset in self.ablated_datasets.items():
            yield source, self._predict_with_knowledge(dataset, replace(context, report_diagnostics=False))

    def score_examples(self, fitted: PredictedAnswers) -> ExampleScores:
        hits = [
            score_answers(fitted.knowledge_base, answers, example.values["answers"]).is_hit
            for answers, example in zip(fitted.answers, self.test_questions)
        ]
        return ExampleScores.from_values(fitted.answers, hits)

    def _predict_with_knowledge(self, dataset: QuestionDataset, context: TrainingContext) -> PredictedAnswers:
        model = train_model(dataset, self.encoder, self.config, context)
        answers = [prediction["prediction"] for prediction in model.answer_examples(self.test_questions)]
        return PredictedAnswers(answers, dataset.knowledge_base)

    @cached_property
    def _question_vectors(self) -> Tensor:
        """`(training examples + test examples, width)`, with the entities' names unmasked."""
        examples = (*self.dataset.examples, *self.test_questions)
        texts = [example.values["question"].replace("[", "").replace("]", "") for example in examples]
        return self.encoder.encode_texts(texts, low_precision=True)

    def _predict_closed_book(self, context: TrainingContext) -> PredictedAnswers:
        """Train a perceptron whose classes are the training answers, by their marginal likelihood."""
        examples = self.dataset.examples
        training_vectors, test_vectors = self._question_vectors.split([len(examples), len(self.test_questions)])
        classes = list(dict.fromkeys(answer for example in examples for answer in example.values["answers"]))
        class_indices = {answer: index for index, answer in enumerate(classes)}
        targets = [[class_indices[answer] for answer in example.values["answers"]] for example in examples]
        context.reset_random_state()
        network = nn.Sequential(
            nn.Linear(self.encoder.width, _BASELINE_WIDTH),
            nn.GELU(),
            nn.Dropout(_BASELINE_DROPOUT),
            nn.Linear(_BASELINE_WIDTH, len(classes)),
        ).to(self.encoder.device)

        def compute_loss(batch: np.ndarray, step: int) -> Tensor:
            log_probs = network(training_vectors[batch]).log_softmax(1)
            return -torch.stack([row[targets[index]].logsumexp(0) for row, index in zip(log_probs, batch)]).mean()

        rng = np.random.default_rng(context.seed)
        Trainer(network, context.seed, context.open_checkpoints(())).fit(
            "Learning without knowledge",
            [{"params": list(network.parameters()), "lr": _BASELINE_LEARNING_RATE}],
            iterate_shuffled_batches([0] * len(examples), self.config.batch_size, rng),
            compute_loss,
            compute_step_count(len(examples), self.config),
        )
        network.eval()
        with torch.no_grad():
            batches = test_vectors.split(_BASELINE_PREDICTION_BATCH_SIZE)
            answers = [[classes[index]] for batch in batches for index in network(batch).argmax(1).tolist()]
        return PredictedAnswers(answers, self.dataset.knowledge_base)
