"""The task `answer`."""

import numpy as np
import torch

from foreknow.data.documents import Document
from foreknow.data.sources import Data
from foreknow.evaluation.splits import TEST_FRACTION, check_test_count, split_groups
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.nn.encoder import DEFAULT_ENCODER, TextEncoder
from foreknow.report.text import format_row
from foreknow.runtime.devices import choose_device
from foreknow.serialization.facts import restore_facts
from foreknow.serialization.state import ModelState
from foreknow.tasks.base import Task
from foreknow.tasks.question_answering.config import QuestionAnsweringConfig
from foreknow.tasks.question_answering.dataset import (
    QuestionDataset,
    build_dataset,
    exclude_questions,
    group_questions,
    read_labelled_questions,
)
from foreknow.tasks.question_answering.experiment import QuestionAnsweringExperiment
from foreknow.tasks.question_answering.frozen_encoder import FrozenEncoder
from foreknow.tasks.question_answering.graftnet_reasoner import GraftNetReasoner
from foreknow.tasks.question_answering.manifest import (
    GraftNetReasonerManifest,
    PathReasonerManifest,
    QuestionAnsweringManifest,
)
from foreknow.tasks.question_answering.model import QuestionAnsweringModel
from foreknow.tasks.question_answering.path_reasoner import PathReasoner
from foreknow.tasks.question_answering.predictions import AnswerPrediction, format_answers, has_explanation
from foreknow.tasks.question_answering.reasoner import Reasoner
from foreknow.tasks.question_answering.training import train_model
from foreknow.training.context import TrainingContext


def _restore_knowledge_base(state: ModelState[QuestionAnsweringManifest]) -> KnowledgeBase:
    corpus = state.documents["corpus"]
    passages = [Document(name, title, text) for name, title, text in corpus["passages"]]
    links = state.tensors["corpus"]["links"].numpy().astype(np.int64)
    return KnowledgeBase(restore_facts(state), passages, corpus["entities"], links)


def _create_reasoner(manifest: PathReasonerManifest | GraftNetReasonerManifest, encoder: FrozenEncoder) -> Reasoner:
    if manifest["method"] == "follow":
        return PathReasoner(encoder, manifest["sources"], manifest["relations"], manifest["hop_count"])
    return GraftNetReasoner(
        encoder,
        manifest["sources"],
        manifest["relations"],
        manifest["hop_count"],
        manifest["entities"],
        manifest["max_retrieved_entities"],
        manifest["max_retrieved_passages"],
    )


class QuestionAnsweringTask(Task[QuestionAnsweringConfig, QuestionDataset, QuestionAnsweringModel]):
    manifest_type = QuestionAnsweringManifest

    def load_dataset(self, data: Data, config: QuestionAnsweringConfig) -> QuestionDataset:
        return build_dataset([] if data is None else read_labelled_questions(data), config)

    def fit_model(
        self, dataset: QuestionDataset, config: QuestionAnsweringConfig, context: TrainingContext
    ) -> QuestionAnsweringModel:
        return train_model(
            dataset, FrozenEncoder(TextEncoder(config.encoder or DEFAULT_ENCODER), context.device), config, context
        )

    def restore_model(
        self, state: ModelState[QuestionAnsweringManifest], device: torch.device
    ) -> QuestionAnsweringModel:
        manifest = state.manifest
        encoder = FrozenEncoder(TextEncoder.from_state(state, state.manifest["encoder"]), device)
        knowledge_base = _restore_knowledge_base(state)
        reasoners = [_create_reasoner(entry, encoder).to(device).eval() for entry in manifest["reasoners"]]
        for index, reasoner in enumerate(reasoners):
            reasoner.restore_tensors(knowledge_base, state.tensors[f"network-{index}"])
        hashes = (
            state.tensors["training_questions"]["hashes"].numpy().copy() if manifest["has_question_hashes"] else None
        )
        return QuestionAnsweringModel(
            reasoners,
            template_words=manifest["template_words"],
            extra_names=manifest["extra_names"],
            supported_cues=manifest["supported_cues"],
            question_hashes=hashes,
            calibration_weights=manifest["calibration_weights"],
            report=state.report,
            is_updated=state.is_updated,
        )

    def format_prediction(self, prediction: AnswerPrediction) -> str:
        if has_explanation(prediction):
            return f"\n{prediction['question']}\n{format_answers(prediction)}"
        return format_row(["|".join(prediction["prediction"]), f"{prediction['probability']:.3f}"])

    def build_experiment(self, data: Data, test: Data, config: QuestionAnsweringConfig) -> QuestionAnsweringExperiment:
        examples = read_labelled_questions(data)
        if test is None:
            examples, test_questions = split_groups(group_questions(examples), TEST_FRACTION, config.seed)
        else:
            test_questions = read_labelled_questions(test)
            examples = exclude_questions(examples, test_questions)
        check_test_count(len(test_questions), len(examples))
        dataset = build_dataset(examples, config)
        encoder = FrozenEncoder(TextEncoder(config.encoder or DEFAULT_ENCODER), choose_device(config.device))
        return QuestionAnsweringExperiment(dataset, test_questions, encoder, config)
