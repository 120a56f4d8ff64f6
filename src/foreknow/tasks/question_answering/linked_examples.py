"""Training examples whose topics and answers are linked to the entities of a knowledge base."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from foreknow.data.examples import Example
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.query.questions import EntityLinker, LinkedQuestion
from foreknow.tasks.question_answering.question_generation import (
    generate_conjunctions,
    generate_from_relations,
    generate_unanswerable,
)

_MIN_EXAMPLE_COUNT = 1000
_EXAMPLES_PER_RELATION = 40
_CONJUNCTION_FRACTION = 0.14
_UNANSWERABLE_FRACTION = 0.05


class LinkedExample(NamedTuple):
    question: LinkedQuestion
    answers: np.ndarray
    """Sorted entity indices."""
    is_usable: bool
    """False if a topic is unknown, or if the example has answers and all of them are unknown."""


def link_examples(
    examples: Iterable[Example], linker: EntityLinker, knowledge_base: KnowledgeBase
) -> list[LinkedExample]:
    linked_examples = []
    for values, _ in examples:
        question = linker.link_question(values["question"])
        answers = [entity for name in values["answers"] for entity in knowledge_base.resolve_name(name)]
        has_topics = bool(question.topics) and not (question.is_marked and question.unknown_names)
        is_usable = has_topics and bool(answers or not values["answers"])
        linked_examples.append(LinkedExample(question, np.unique(answers).astype(np.int64), is_usable))
    return linked_examples


def select_usable(examples: Iterable[LinkedExample]) -> list[LinkedExample]:
    return [example for example in examples if example.is_usable]


def generate_template_examples(
    provided_count: int, linker: EntityLinker, knowledge_base: KnowledgeBase, rng: np.random.Generator
) -> list[LinkedExample]:
    """Generate questions from the relations' names if `provided_count` is below `_MIN_EXAMPLE_COUNT`."""
    if provided_count >= _MIN_EXAMPLE_COUNT:
        return []
    count = max(_MIN_EXAMPLE_COUNT, _EXAMPLES_PER_RELATION * len(knowledge_base.facts.relations)) - provided_count
    examples = select_usable(link_examples(generate_from_relations(knowledge_base, count, rng), linker, knowledge_base))
    for example in examples:
        example.question.is_generated = True
    return examples


def augment_examples(
    examples: Sequence[Example],
    training_count: int,
    linker: EntityLinker,
    knowledge_base: KnowledgeBase,
    rng: np.random.Generator,
) -> list[LinkedExample]:
    """Return conjunctions and unanswerable variants of `examples`, in numbers proportional to `training_count`."""
    words = sorted(
        word for word in linker.dictionary if word.isascii() and word.isalpha() and word not in linker.template_words
    )
    variants = [
        *generate_conjunctions(examples, round(_CONJUNCTION_FRACTION * training_count), rng),
        *generate_unanswerable(examples, words, round(_UNANSWERABLE_FRACTION * training_count), rng),
    ]
    linked_variants = select_usable(link_examples(variants, linker, knowledge_base))
    for example in linked_variants:
        example.question.is_unanswerable = not len(example.answers)
    return linked_variants


def label_candidates(
    examples: Sequence[LinkedExample], questions: np.ndarray, entities: np.ndarray, entity_count: int
) -> np.ndarray:
    """Return whether `entities[i]` is an answer of `examples[questions[i]]`, for each `i`."""
    answer_keys = np.concatenate([index * entity_count + example.answers for index, example in enumerate(examples)])
    return np.isin(questions * entity_count + entities, answer_keys)
