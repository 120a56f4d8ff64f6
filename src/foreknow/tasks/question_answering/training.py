"""Trains reasoners from questions and their answers. Paths and hop counts are not labelled."""

import logging
import math
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from foreknow.data.examples import Example
from foreknow.errors import DataError, format_count, format_option, format_truncated, warn
from foreknow.evaluation.splits import split_groups
from foreknow.graph.query.evidence import EvidenceFilter
from foreknow.graph.query.questions import EntityLinker
from foreknow.tasks.base import load_model
from foreknow.tasks.question_answering.calibration import find_supported_cues, fit_calibration_weights
from foreknow.tasks.question_answering.config import QuestionAnsweringConfig
from foreknow.tasks.question_answering.dataset import (
    MAX_LISTED_LOCATIONS,
    QuestionDataset,
    exclude_questions,
    group_questions,
    hash_questions,
)
from foreknow.tasks.question_answering.frozen_encoder import FrozenEncoder
from foreknow.tasks.question_answering.graftnet_reasoner import GraftNetReasoner
from foreknow.tasks.question_answering.linked_examples import (
    LinkedExample,
    augment_examples,
    generate_template_examples,
    label_candidates,
    link_examples,
    select_usable,
)
from foreknow.tasks.question_answering.model import QuestionAnsweringModel
from foreknow.tasks.question_answering.path_reasoner import PathReasoner
from foreknow.tasks.question_answering.reasoner import KnowledgeSource, Reasoner
from foreknow.tasks.question_answering.scoring import report_missing_answers
from foreknow.training.batches import iterate_shuffled_batches
from foreknow.training.context import TrainingContext
from foreknow.training.trainer import Trainer

_DEFAULT_EPOCHS = 2
_MIN_STEP_COUNT = 300
_MAX_STEP_COUNT = 3000
_MIN_VALIDATION_COUNT = 20
_MAX_VALIDATION_COUNT = 1000
_FACT_DROPOUT = 0.2
_FACT_DROPOUT_WITHOUT_QUESTIONS = 0.5
log = logging.getLogger("foreknow.training")


@runtime_checkable
class SupportsEntityVectors(Protocol):
    """What the option `embeddings` needs of a model. A `link` model provides it."""

    @property
    def entities(self) -> Sequence[str]: ...

    @property
    def entity_vectors(self) -> Tensor:
        """`(entities, width)`."""


def compute_step_count(example_count: int, config: QuestionAnsweringConfig) -> int:
    """Without `config.epochs`, the count is clipped to a range, but it always covers every example once."""
    step_count = math.ceil((config.epochs or _DEFAULT_EPOCHS) * example_count / config.batch_size)
    if config.epochs:
        return step_count
    return min(max(step_count, _MIN_STEP_COUNT), max(_MAX_STEP_COUNT, math.ceil(example_count / config.batch_size)))


def compute_answer_loss(
    reasoner: Reasoner, examples: Sequence[LinkedExample], evidence_filter: EvidenceFilter | None = None
) -> Tensor:
    """Return the mean over questions of their candidates' binary cross-entropy, divided by their answer count."""
    scores = reasoner.score_candidates([example.question for example in examples], evidence_filter)
    labels = label_candidates(examples, scores.questions, scores.entities, len(reasoner.knowledge_base.entities))
    weights = np.array([1 / max(len(example.answers), 1) for example in examples])[scores.questions]
    logits = scores.logits
    loss = binary_cross_entropy_with_logits(
        logits, logits.new_tensor(labels), logits.new_tensor(weights), reduction="sum"
    )
    return (loss + scores.penalty) / len(examples)


def build_reasoner(
    dataset: QuestionDataset, encoder: FrozenEncoder, sources: list[KnowledgeSource], config: QuestionAnsweringConfig
) -> Reasoner:
    relations = dataset.knowledge_base.facts.relations
    hop_count = config.hops if dataset.examples else 1  # Generated questions have one hop.
    if config.method == "follow":
        return PathReasoner(encoder, sources, relations, hop_count).to(encoder.device)
    entities = dataset.knowledge_base.entities
    reasoner = GraftNetReasoner(encoder, sources, relations, hop_count, entities, config.entities, config.passages)
    reasoner.to(encoder.device)
    if config.embeddings:
        link_model = load_model(config.embeddings, "cpu")
        if not isinstance(link_model, SupportsEntityVectors):
            raise DataError(
                f"{format_option('embeddings')} must be a model of the task 'link', but {config.embeddings} holds "
                f"one of the task {link_model.task_name!r}."
            )
        reasoner.initialize_embeddings(link_model.entities, link_model.entity_vectors)
    return reasoner


def _choose_fact_dropout(reasoner: Reasoner, dataset: QuestionDataset, config: QuestionAnsweringConfig) -> float:
    """A network learns to use passages only if facts are sometimes missing."""
    if config.fact_dropout is not None:
        return config.fact_dropout
    if "documents" not in reasoner.sources:
        return 0.0
    return _FACT_DROPOUT if dataset.examples else _FACT_DROPOUT_WITHOUT_QUESTIONS


def _fit_reasoner(
    reasoner: Reasoner,
    dataset: QuestionDataset,
    examples: Sequence[LinkedExample],
    config: QuestionAnsweringConfig,
    trainer: Trainer,
    seed: int,
) -> None:
    fact_count = len(dataset.knowledge_base.facts)
    fact_dropout = _choose_fact_dropout(reasoner, dataset, config)
    step_count = compute_step_count(len(examples), config)

    def compute_loss(batch: np.ndarray, step: int) -> Tensor:
        rng = np.random.default_rng([seed, step])  # Seeding by step makes a resumed run identical.

        def drop_facts(items: np.ndarray) -> np.ndarray:
            return (items >= fact_count) | (rng.random(len(items)) >= fact_dropout)

        auxiliary_loss = reasoner.start_step(step / step_count, rng)
        batch_examples = [examples[index] for index in batch]
        return auxiliary_loss + compute_answer_loss(reasoner, batch_examples, drop_facts if fact_dropout else None)

    reasoner.start_training(dataset.knowledge_base, [example.question for example in examples], dataset.feature_cache)
    batches = iterate_shuffled_batches([0] * len(examples), config.batch_size, np.random.default_rng(seed))
    groups = reasoner.get_parameter_groups(config.learning_rate or reasoner.default_learning_rate)
    trainer.fit(f"Learning from {' and '.join(reasoner.sources)}", groups, batches, compute_loss, step_count)
    reasoner.eval().finish_training()


def _split_validation(dataset: QuestionDataset, holdout: float, seed: int) -> tuple[list[Example], list[Example]]:
    examples = dataset.examples
    if dataset.validation_examples is not None:
        return exclude_questions(examples, dataset.validation_examples), dataset.validation_examples
    validation_count = min(holdout * len(examples), _MAX_VALIDATION_COUNT)
    if validation_count < _MIN_VALIDATION_COUNT:
        return examples, []
    return split_groups(group_questions(examples), validation_count / len(examples), seed)


def _check_linking(examples: Sequence[Example], linked: Sequence[LinkedExample], report_diagnostics: bool) -> None:
    locations = [example.source_location for example, result in zip(examples, linked) if not result.is_usable]
    if locations and len(locations) == len(examples):
        raise DataError(f"No question names a known entity and has a known answer. The first is at {locations[0]}.")
    if locations and report_diagnostics:
        warn(
            f"Left out {format_count(len(locations), 'question')} with no known topic or answer: "
            f"{format_truncated(locations, MAX_LISTED_LOCATIONS, '; ')}."
        )


def train_model(
    dataset: QuestionDataset, encoder: FrozenEncoder, config: QuestionAnsweringConfig, context: TrainingContext
) -> QuestionAnsweringModel:
    """Train the reasoners, and calibrate them on the validation examples. The seed is that of `context`."""
    knowledge_base = dataset.knowledge_base
    facts = knowledge_base.facts
    passages = knowledge_base.corpus.passages
    rng = np.random.default_rng(context.seed)
    examples, validation_examples = _split_validation(dataset, config.holdout, context.seed)
    linker = EntityLinker(knowledge_base.names, encoder.dictionary, knowledge_base.relation_words)
    linked = link_examples(examples, linker, knowledge_base)
    if context.report_diagnostics:
        report_missing_answers(knowledge_base, examples)
    _check_linking(examples, linked, context.report_diagnostics)
    usable = select_usable(linked)
    generated = generate_template_examples(len(usable), linker, knowledge_base, rng)
    template_words = {word for example in usable + generated for word in example.question.get_template_words()}
    # The provided examples are repeated until there are about as many as generated ones.
    training_examples = usable * max(1, len(generated) // max(len(usable), 1))
    if config.method == "follow":
        variant_linker = EntityLinker(knowledge_base.names, encoder.dictionary, template_words)
        training_examples += augment_examples(examples, len(training_examples), variant_linker, knowledge_base, rng)
    training_examples += generated
    log.info("%d questions, %d facts and %d passages.", len(usable), len(facts), len(passages))

    knowledge = (facts.triples.tobytes(), facts.relations, knowledge_base.entities, passages)
    checkpoints = context.open_checkpoints((*knowledge, *(example.values for example in examples)))
    reasoners = []
    source_groups = [[source] for source in dataset.sources] if config.fusion == "late" else [dataset.sources]
    for stage, sources in enumerate(source_groups):
        context.reset_random_state()
        reasoner = build_reasoner(dataset, encoder, sources, config)
        trainer = Trainer(reasoner, context.seed, checkpoints)
        trainer.stage = stage
        _fit_reasoner(reasoner, dataset, training_examples, config, trainer, context.seed)
        reasoners.append(reasoner)
    encoder.training_cache.clear()

    trained_examples = (example for example, result in zip(examples, linked) if result.is_usable)
    model = QuestionAnsweringModel(
        reasoners,
        template_words=sorted(template_words),
        extra_names=dataset.extra_names,
        supported_cues=find_supported_cues(reasoners, linked + generated),
        question_hashes=np.unique(hash_questions(trained_examples)),
    )
    if calibration_examples := select_usable(link_examples(validation_examples, linker, knowledge_base)):
        model.calibration_weights = fit_calibration_weights(reasoners, calibration_examples)
    model.report = {"questions": len(usable), "generated": len(generated), "calibrated": bool(calibration_examples)}
    if validation_examples and context.report_diagnostics:
        hit_rate, f1, _ = np.mean(model.score_examples(validation_examples), 0).tolist()
        model.report["held_out"] = {"hits_at_1": hit_rate, "f1": f1, "examples": len(validation_examples)}
        log.info("On %d held-out questions: Hits@1 %.3f, F1 %.3f.", len(validation_examples), hit_rate, f1)
    return model
