"""The trained model, which holds the knowledge that it answers from."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count
from typing import Self

import numpy as np
import torch

from foreknow.data.examples import Example, iterate_batches
from foreknow.data.options import Names
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_count, format_option, format_truncated, warn
from foreknow.evaluation.metrics import Metrics
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.query.questions import EntityLinker, LinkedQuestion
from foreknow.graph.query.walk import EXHAUSTIVE_BUDGET
from foreknow.io.options import accept_read_options
from foreknow.io.questions import read_questions
from foreknow.serialization.facts import store_facts
from foreknow.serialization.state import ModelState, Report
from foreknow.tasks.base import Model
from foreknow.tasks.config import EvaluationConfig, PredictionConfig
from foreknow.tasks.question_answering.config import QuestionAnsweringConfig
from foreknow.tasks.question_answering.dataset import hash_questions, list_knowledge_sources
from foreknow.tasks.question_answering.manifest import QuestionAnsweringManifest
from foreknow.tasks.question_answering.path_reasoner import PathReasoner
from foreknow.tasks.question_answering.predictions import AnswerPrediction, build_abstention, build_answer
from foreknow.tasks.question_answering.ranking import (
    IDENTITY_CALIBRATION,
    PREDICTION_BATCH_SIZE,
    CandidateRanking,
    rank_candidates,
)
from foreknow.tasks.question_answering.reasoner import Reasoner
from foreknow.tasks.question_answering.scoring import AnswerScore, report_missing_answers, score_answers
from foreknow.tasks.question_answering.unsupported_questions import find_cues
from foreknow.tasks.question_answering.updates import add_knowledge, remove_knowledge

_MAX_LISTED_NAMES = 3


@dataclasses.dataclass(repr=False, eq=False)
class QuestionAnsweringModel(Model[AnswerPrediction]):
    """Answers questions from facts and documents, which can be updated without training again.

    Example:
        >>> import foreknow as fk
        >>> model = fk.train("answer", facts=[("France", "capital", "Paris")])  # doctest: +SKIP
        >>> model.add([("Peru", "capital", "Lima")]).ask("What is the capital of Peru?")["prediction"]  # doctest: +SKIP
        ['Lima']
    """

    config_class = QuestionAnsweringConfig

    reasoners: list[Reasoner]
    """One, or with late fusion one for the facts and one for the documents."""
    template_words: list[str]
    """The words of the training questions outside their topics. They are never reported as unknown names."""
    extra_names: list[str]
    """See `QuestionDataset.extra_names`."""
    supported_cues: list[str]
    """Cues such as "first" that do not cause abstention, because the model answered such training questions."""
    question_hashes: np.ndarray | None
    """The `hash_questions` of the training questions, or None if the model's format did not record them."""
    calibration_weights: Sequence[float] = IDENTITY_CALIBRATION
    report: Report = dataclasses.field(default_factory=dict)
    is_updated: bool = False
    """Whether facts or documents were added, replaced or removed after training."""

    def __post_init__(self) -> None:
        self.knowledge_base = self.reasoners[0].knowledge_base
        self.encoder = self.reasoners[0].encoder
        template_words = {*self.template_words, *self.knowledge_base.relation_words}
        self.linker = EntityLinker(self.knowledge_base.names, self.encoder.dictionary, template_words)

    def __repr__(self) -> str:
        return f"<Model answer: {format_count(self.fact_count, 'fact')}, {format_count(self.passage_count, 'passage')}>"

    @property
    def fact_count(self) -> int:
        return len(self.knowledge_base.facts)

    @property
    def passage_count(self) -> int:
        return len(self.knowledge_base.corpus.passages)

    def ask(self, question: str) -> AnswerPrediction:
        """Answer one question.

        Args:
            question: The text. Square brackets around its entities are optional.

        Returns:
            The "answers", each with its probability and evidence, or the "reason" why there is none.
        """
        return self.predict([question], explain=True)[0]

    @accept_read_options
    def add(self, facts: Data = None, documents: Data = None, key: Names = ()) -> Self:
        """Add knowledge in place. New entities need no training, and a new relation is matched by its name alone.

        Args:
            facts: Triples, a wide table, RDF or SQLite.
            documents: A directory, a table or a list of dicts with "text" and optionally "title" and "id".
            key: The column that names each entity of a wide table.

        Returns:
            This model. If the update fails, the model is unchanged.
        """
        return self.set_knowledge_base(
            add_knowledge(self.knowledge_base, self.extra_names, facts, documents, key, replace=False)
        )

    @accept_read_options
    def replace(self, facts: Data = None, documents: Data = None, key: Names = ()) -> Self:
        """As `add`, but first drop the facts with the same subject and relation, and documents with the same name."""
        return self.set_knowledge_base(
            add_knowledge(self.knowledge_base, self.extra_names, facts, documents, key, replace=True)
        )

    @accept_read_options
    def remove(self, facts: Data = None, documents: Data = None, key: Names = ()) -> Self:
        """Remove knowledge in place. The arguments are those of `add`, and `documents` may also be names.

        Raises:
            DataError: If a fact or document is not in the model. Nothing is then removed.
        """
        return self.set_knowledge_base(remove_knowledge(self.knowledge_base, self.extra_names, facts, documents, key))

    def set_knowledge_base(self, knowledge_base: KnowledgeBase) -> Self:
        """Answer from `knowledge_base` from now on. It is bound to copies first, so a failure changes nothing."""
        for source in list_knowledge_sources(knowledge_base):
            if not any(source in reasoner.sources for reasoner in self.reasoners):
                raise DataError(
                    f"This model was trained without {source}, so it cannot use them. "
                    f"Train one with {format_option(source)}; a few are enough."
                )
        reasoners = list(map(copy.copy, self.reasoners))
        for reasoner in reasoners:
            reasoner.bind_knowledge_base(knowledge_base)
        vars(self).update(vars(dataclasses.replace(self, reasoners=reasoners, is_updated=True)))
        return self

    def generate_predictions(self, data: Data, config: PredictionConfig) -> Iterator[AnswerPrediction]:
        return self.answer_examples(read_questions(data), config.explain)

    def answer_examples(self, examples: Iterable[Example], explain: bool = False) -> Iterator[AnswerPrediction]:
        """Yield a prediction for each example of `read_questions`."""
        for batch in iterate_batches(examples, PREDICTION_BATCH_SIZE):
            texts = [example.values["question"] for example in batch]
            questions = list(map(self.linker.link_question, texts))
            reasons = list(map(self._get_abstention_reason, questions))
            accepted = [question for question, reason in zip(questions, reasons) if reason is None]
            if accepted:
                ranking = rank_candidates(self.reasoners, accepted, self.calibration_weights)
            ranking_indices = count()
            for text, question, reason in zip(texts, questions, reasons):
                if reason is None:
                    yield self._build_prediction(text, question, ranking, next(ranking_indices), explain)
                else:
                    yield build_abstention(self.knowledge_base, text, question, reason, explain)

    def _get_abstention_reason(self, question: LinkedQuestion) -> str | None:
        if question.unknown_names:
            names = format_truncated(list(map(repr, question.unknown_names)), _MAX_LISTED_NAMES, " or ")
            return f"Nothing is known by the name {names}."
        if not question.topics:
            return "The question names nothing that is known."
        for cue, answer_type in find_cues(question).items():
            if cue not in self.supported_cues:
                return f"The question asks for {answer_type} ({cue!r}), which this model cannot give."
        return None

    def _build_prediction(
        self, text: str, question: LinkedQuestion, ranking: CandidateRanking, index: int, explain: bool
    ) -> AnswerPrediction:
        """If path following was truncated, repeat the search for this question under the larger edge budget."""
        if ranking.is_truncated(index) and isinstance(self.reasoners[0], PathReasoner):
            exhaustive_question = dataclasses.replace(question, use_exhaustive_search=True)
            ranking = rank_candidates(self.reasoners, [exhaustive_question], self.calibration_weights)
            index = 0
            if ranking.is_truncated(index):
                max_edges = EXHAUSTIVE_BUDGET.max_edges
                reason = f"The answer needs more than {max_edges:,} links in one hop. Ask a narrower question."
                return build_abstention(self.knowledge_base, text, question, reason, explain) | {"incomplete": True}
        if ranking.get_answer_range(index):
            return build_answer(self.knowledge_base, text, question, ranking, index, explain)
        reason = "No entity is supported by the facts and the documents."
        return build_abstention(self.knowledge_base, text, question, reason, explain)

    def score_examples(self, examples: Sequence[Example]) -> list[AnswerScore]:
        return [
            score_answers(self.knowledge_base, prediction["prediction"], example.values["answers"])
            for example, prediction in zip(examples, self.answer_examples(examples))
        ]

    def compute_metrics(self, data: Data, config: EvaluationConfig) -> Metrics:
        """Return "hits_at_1", the mean "f1" of the answer sets and the fraction "answered". Abstention is a miss.

        Training questions are counted in "leaked" and not scored, unless `data` holds nothing else. Rows without a true
        answer are counted in "unlabelled", if there are any.
        """
        table = read_questions(data)
        rows = list(table)
        if not (examples := [example for example in rows if example.values["answers"]]):
            raise DataError(f"{table.name} has no question with an answer to score.")
        counts = {"unlabelled": len(rows) - len(examples)} if len(rows) > len(examples) else {}
        if self.question_hashes is not None:
            is_leaked = np.isin(hash_questions(examples), self.question_hashes)
            counts["leaked"] = int(is_leaked.sum())
            if is_leaked.all():
                warn(f"Every question of {table.name} leaks: it was trained on, so these are training scores.")
            else:
                examples = list(compress(examples, ~is_leaked))
        hit_rate, f1, answered_fraction = np.mean(self.score_examples(examples), 0).tolist()
        return {
            "hits_at_1": hit_rate,
            "f1": f1,
            "answered": answered_fraction,
            "missing_answers": report_missing_answers(self.knowledge_base, examples),
            "examples": len(examples),
            **counts,
        }

    def to_state(self) -> ModelState[QuestionAnsweringManifest]:
        manifest: QuestionAnsweringManifest = {
            "encoder": self.encoder.text_encoder.to_manifest(),
            "reasoners": [reasoner.to_manifest() for reasoner in self.reasoners],
            "template_words": self.template_words,
            "extra_names": self.extra_names,
            "supported_cues": self.supported_cues,
            "calibration_weights": list(self.calibration_weights),
            "has_question_hashes": self.question_hashes is not None,
        }
        state = ModelState(manifest=manifest, report=self.report, is_updated=self.is_updated)
        self.encoder.text_encoder.store_weights(state)
        facts = self.knowledge_base.facts
        corpus = self.knowledge_base.corpus
        store_facts(state, facts)
        state.documents["corpus"] = {
            "entities": self.knowledge_base.entities[len(facts.entities) :],
            "passages": [[passage.name, passage.title, passage.text] for passage in corpus.passages],
        }
        state.tensors["corpus"] = {"links": torch.from_numpy(corpus.links.astype(np.int32))}
        for index, reasoner in enumerate(self.reasoners):
            state.tensors[f"network-{index}"] = reasoner.to_tensors()
        if self.question_hashes is not None:
            state.tensors["training_questions"] = {"hashes": torch.from_numpy(self.question_hashes)}
        return state
