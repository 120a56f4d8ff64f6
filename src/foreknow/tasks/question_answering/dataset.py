"""Reads and indexes the questions and the knowledge."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from foreknow.data.documents import Document
from foreknow.data.examples import Example
from foreknow.data.facts import Facts
from foreknow.data.options import Names
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_count, format_option, format_truncated, warn
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.names import normalize_name
from foreknow.graph.query.questions import find_bracketed_names
from foreknow.io.documents import read_documents
from foreknow.io.facts import check_keys, read_facts
from foreknow.io.questions import read_questions
from foreknow.tasks.question_answering.config import QuestionAnsweringConfig
from foreknow.tasks.question_answering.reasoner import FeatureCache, KnowledgeSource

MAX_LISTED_LOCATIONS = 3
_HASH_TYPE = np.dtype("<i8")
log = logging.getLogger("foreknow.training")


@dataclass
class QuestionDataset:
    """Questions with the knowledge base that answers them. Each example has a "question" and a list of "answers"."""

    examples: list[Example]
    validation_examples: list[Example] | None
    """None if a part of `examples` is to be held out instead."""
    knowledge_base: KnowledgeBase
    extra_names: list[str]
    """Answers and marked topics that no fact contains. They are entities if a passage mentions them."""
    feature_cache: FeatureCache = field(default_factory=dict)

    @classmethod
    def from_sources(
        cls,
        examples: list[Example],
        facts: Facts,
        passages: Sequence[Document],
        validation_examples: list[Example] | None = None,
    ) -> Self:
        extra_names = []
        if passages:
            names = (
                name
                for values, _ in examples
                for name in (*values["answers"], *find_bracketed_names(values["question"]))
            )
            fact_entities = set(facts.entities)
            extra_names = [name for name in dict.fromkeys(names) if name not in fact_entities]
        return cls(examples, validation_examples, KnowledgeBase.from_sources(facts, passages, extra_names), extra_names)

    @property
    def sources(self) -> list[KnowledgeSource]:
        return list_knowledge_sources(self.knowledge_base)


def list_knowledge_sources(knowledge_base: KnowledgeBase) -> list[KnowledgeSource]:
    sources: list[KnowledgeSource] = []
    if len(knowledge_base.facts):
        sources.append("facts")
    if knowledge_base.corpus.passages:
        sources.append("documents")
    return sources


def read_labelled_questions(data: Data) -> list[Example]:
    """Return the rows that have both a question and an answer, and warn of the others."""
    table = read_questions(data)
    examples = []
    skipped_locations = []
    for example in table:
        if example.values["question"] and example.values["answers"]:
            examples.append(example)
        else:
            skipped_locations.append(example.source_location)
    if not examples:
        raise DataError(f"{table.name} has no question with an answer. Its columns should be question and answers.")
    if skipped_locations:
        warn(
            f"Left out {format_count(len(skipped_locations), 'row')} with no question or no answer: "
            f"{format_truncated(skipped_locations, MAX_LISTED_LOCATIONS, '; ')}."
        )
    return examples


def read_passages(documents: Data) -> list[Document]:
    """Return the distinct passages of `documents`, which may be None."""
    if documents is None:
        return []
    passages = (passage for document in read_documents(documents) for passage in document.split_passages())
    return list(dict.fromkeys(passages))


def check_knowledge_options(facts: Data, documents: Data, key: Names) -> None:
    if facts is None and documents is None:
        raise DataError(f"No knowledge was given. Give {format_option('facts')}, {format_option('documents')} or both.")
    if facts is None:
        check_keys(key, ())


def build_dataset(examples: list[Example], config: QuestionAnsweringConfig) -> QuestionDataset:
    """Read the validation examples and the knowledge that `config` names."""
    validation_examples = None if config.dev is None else read_labelled_questions(config.dev)
    check_knowledge_options(config.facts, config.documents, config.key)
    facts = Facts.from_rows(()) if config.facts is None else read_facts(config.facts, config.key)
    dataset = QuestionDataset.from_sources(examples, facts, read_passages(config.documents), validation_examples)
    if not examples and not len(facts):
        raise DataError(
            f"Without training questions, they are generated from facts. Give questions or {format_option('facts')}."
        )
    if config.fusion == "late" and len(dataset.sources) < 2:
        raise DataError(
            f"{format_option('fusion', 'late')} requires {format_option('facts')} and {format_option('documents')}."
        )
    return dataset


def _normalize_question(example: Example) -> str:
    return normalize_name(example.values["question"])


def hash_questions(examples: Iterable[Example]) -> np.ndarray:
    """Return a 64-bit hash of each question that ignores letter case, accents, punctuation and brackets."""
    texts = (_normalize_question(example).encode(errors="surrogatepass") for example in examples)
    digests = (hashlib.blake2b(text, digest_size=_HASH_TYPE.itemsize).digest() for text in texts)
    return np.frombuffer(b"".join(digests), _HASH_TYPE).astype(np.int64)


def group_questions(examples: Sequence[Example]) -> list[list[Example]]:
    """Group the repeats of each question, so that a split does not separate them."""
    groups: dict[str, list[Example]] = {}
    for example in examples:
        groups.setdefault(_normalize_question(example), []).append(example)
    return list(groups.values())


def exclude_questions(examples: Sequence[Example], scored_examples: Sequence[Example]) -> list[Example]:
    """Return the training `examples` whose question is not among `scored_examples`."""
    scored_questions = set(map(_normalize_question, scored_examples))
    remaining = [example for example in examples if _normalize_question(example) not in scored_questions]
    if examples and not remaining:
        raise DataError(
            f"Every training question is also in {format_option('dev')} or {format_option('test')}. "
            "Give other questions there."
        )
    if len(remaining) < len(examples):
        log.info("Training without the %d questions that are scored.", len(examples) - len(remaining))
    return remaining
