"""Generated training questions: from relation names, by conjunction of two examples, and without an answer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from foreknow.data.examples import Example
from foreknow.graph.corpus import STOP_WORDS
from foreknow.graph.knowledge_base import KnowledgeBase, format_relation_name
from foreknow.graph.query.questions import find_bracketed_names
from foreknow.graph.ragged import compute_offsets

_FUNCTION_WORDS = ("has", "have", "is", "was", "in", "of", "by", "the")
# In a template, `x` is the topic, `name` is the relation's name, and `noun` is that name without function words.
_FORWARD_TEMPLATES = (
    "what is the {noun} of {x}",
    "who is the {noun} of {x}",
    "what is {x}'s {noun}",
    "what {noun} does {x} have",
    "which {noun} is {x}",
    "{x} {name} what",
    "{x} {name} who",
    "tell me the {noun} for {x}",
)
_BACKWARD_TEMPLATES = (
    "what {name} {x}",
    "who {name} {x}",
    "which things have the {noun} {x}",
    "whose {noun} is {x}",
    "what is {x} the {noun} of",
    "{x} is the {noun} of which ones",
    "list everything with {noun} {x}",
)
# For a name that ends in "by", such as "written by".
_PASSIVE_FORWARD_TEMPLATES = (
    "who {noun} {x}",
    "who was {x} {name}",
    "what was {x} {name}",
    "{x} was {name} who",
    "which person {noun} {x}",
)
_PASSIVE_BACKWARD_TEMPLATES = (
    "what was {name} {x}",
    "what has {x} {noun}",
    "{x} {noun} what",
    "what did {x} {noun}",
    "which ones are {name} {x}",
)
_CONJUNCTION_TEMPLATES = (
    "what {first} and {second}",
    "which one {first} and also {second}",
    "what is both {first} and {second}",
)
_BRACKETED_NAME_OR_WORD = re.compile(r"\[.*?\]|(?<![\w'])([a-z]{3,})\b")
_CONJUNCTION_PROBABILITY = 0.1
_PUNCTUATION_PROBABILITY = 0.5
_MAX_ANSWER_COUNT = 200
_MAX_INDEXED_ANSWER_COUNT = 5
_MAX_DROPPED_WORD_COUNT = 2


class _GeneratedQuestion(NamedTuple):
    text: str
    topics: Sequence[int]
    answers: np.ndarray


def _build_example(question: str, answers: list[str]) -> Example:
    return Example({"question": question, "answers": answers}, "generated")


def _augment_punctuation(text: str, rng: np.random.Generator) -> str:
    return f"{text[0].upper()}{text[1:]}?" if rng.random() < _PUNCTUATION_PROBABILITY else text


class _TemplateGenerator:
    """Fills templates with the names of a knowledge base."""

    def __init__(self, knowledge_base: KnowledgeBase, rng: np.random.Generator) -> None:
        self.graph = knowledge_base.adjacency
        self.entities = knowledge_base.entities
        self.relation_names = [format_relation_name(relation) for relation in knowledge_base.facts.relations]
        self.rng = rng
        self.bundle_sources = np.repeat(np.arange(len(self.entities)), np.diff(self.graph.bundle_offsets))
        self.bundles_by_type = self.graph.bundle_edge_types.argsort(kind="stable")
        self.type_offsets = compute_offsets(self.graph.bundle_edge_types, self.graph.edge_type_count)

    def sample_question(self, edge_type: int) -> _GeneratedQuestion:
        """Sample an entity with `edge_type`, and ask for its targets or, at times, for the entity by two conditions."""
        position = self.rng.integers(self.type_offsets[edge_type], self.type_offsets[edge_type + 1])
        bundle = self.bundles_by_type[position]
        entity = self.bundle_sources[bundle]
        edges = np.arange(self.graph.offsets[entity], self.graph.offsets[entity + 1])
        if self.rng.random() < _CONJUNCTION_PROBABILITY and len(edges) > 1:
            first, second = map(self._describe_condition, self.rng.choice(edges, 2, replace=False))
            text = self.rng.choice(_CONJUNCTION_TEMPLATES).format(first=first.text, second=second.text)
            answers = np.intersect1d(first.answers, second.answers)
            return _GeneratedQuestion(text, [*first.topics, *second.topics], answers)
        relation, is_backward = divmod(edge_type, 2)
        name = self.relation_names[relation]
        templates: Sequence[str] = _BACKWARD_TEMPLATES if is_backward else _FORWARD_TEMPLATES
        if name.endswith(" by"):
            templates = _PASSIVE_BACKWARD_TEMPLATES if is_backward else _PASSIVE_FORWARD_TEMPLATES
        noun = " ".join(word for word in name.split() if word not in _FUNCTION_WORDS) or name
        text = self.rng.choice(templates).format(x=f"[{self.entities[entity]}]", name=name, noun=noun)
        return _GeneratedQuestion(text, [entity], self.graph.get_bundle_targets(bundle))

    def _describe_condition(self, edge: int) -> _GeneratedQuestion:
        """Return a phrase that holds of the source of `edge`, and all entities of which it holds."""
        graph = self.graph
        edge_type = graph.edge_types[edge]
        topic = graph.targets[edge]
        bundles = np.arange(graph.bundle_offsets[topic], graph.bundle_offsets[topic + 1])
        inverse_bundle = bundles[graph.bundle_edge_types[bundles] == edge_type ^ 1][0]
        relation, is_backward = divmod(edge_type, 2)
        name = self.relation_names[relation]
        text = f"[{self.entities[topic]}] {name}" if is_backward else f"{name} [{self.entities[topic]}]"
        return _GeneratedQuestion(text, [topic], graph.get_bundle_targets(inverse_bundle))


def generate_from_relations(knowledge_base: KnowledgeBase, count: int, rng: np.random.Generator) -> Iterator[Example]:
    """Yield up to `count` one-hop questions, using each relation and direction equally often."""
    edge_type_count = knowledge_base.adjacency.edge_type_count
    if not edge_type_count:
        return
    generator = _TemplateGenerator(knowledge_base, rng)
    names = knowledge_base.entities
    for index in range(count):
        text, topics, answers = generator.sample_question(index % edge_type_count)
        has_bracket_in_name = any("[" in names[topic] or "]" in names[topic] for topic in topics)
        if len(answers) <= _MAX_ANSWER_COUNT and not has_bracket_in_name:
            yield _build_example(_augment_punctuation(text, rng), [names[entity] for entity in answers])


def _extract_template(question: str) -> str:
    """Replace the topic by "[]" if the question marks exactly one."""
    names = find_bracketed_names(question)
    return question.replace(f"[{names[0]}]", "[]") if len(names) == 1 else question


def _join_questions(first: str, second: str, rng: np.random.Generator) -> str:
    template = _extract_template(first)
    if template != first and template == _extract_template(second):
        first_name, second_name = find_bracketed_names(first) + find_bracketed_names(second)
        return template.replace("[]", f"{rng.choice(['', 'both '])}[{first_name}] and [{second_name}]")
    *dropped_words, remainder = second.split(" ", int(rng.integers(_MAX_DROPPED_WORD_COUNT + 1)))
    keeps_topics = "[" in remainder and "[" not in "".join(dropped_words)
    return f"{first.rstrip('?. ')} and {remainder if keeps_topics else second}"


def generate_conjunctions(examples: Sequence[Example], count: int, rng: np.random.Generator) -> Iterator[Example]:
    """Join pairs of questions that share an answer. A conjunction's answers are the intersection of the pair's.

    Half of the `count` attempts pair questions that are both marked or both unmarked, and half pair questions with the
    same template. Pairs with equal answers are skipped.
    """
    by_marking: dict[tuple[bool, str], list[Example]] = defaultdict(list)
    by_template: dict[tuple[str, str], list[Example]] = defaultdict(list)
    for example in examples:
        question = example.values["question"]
        for answer in example.values["answers"][:_MAX_INDEXED_ANSWER_COUNT]:
            by_marking["[" in question, answer].append(example)
            by_template[_extract_template(question), answer].append(example)
    for all_groups in (by_marking.values(), by_template.values()):
        groups = [group for group in all_groups if len(group) > 1]
        for _ in range(count // 2 if groups else 0):
            group = groups[rng.integers(len(groups))]
            first, second = (group[index].values for index in rng.choice(len(group), 2, replace=False))
            answers = [answer for answer in first["answers"] if answer in second["answers"]]
            if len(answers) < max(len(first["answers"]), len(second["answers"])):
                yield _build_example(_join_questions(first["question"], second["question"], rng), answers)


def generate_unanswerable(
    examples: Sequence[Example], words: Sequence[str], count: int, rng: np.random.Generator
) -> Iterator[Example]:
    """Yield up to `count` questions whose content words are replaced by random `words`.

    They have no answers, which trains the model to abstain if the knowledge does not cover a question.
    """

    def replace_word(match: re.Match[str]) -> str:
        is_content_word = match[1] and match[1] not in STOP_WORDS
        return words[int(rng.integers(len(words)))] if is_content_word else match[0]

    if not (examples and words):
        return
    for index in rng.integers(len(examples), size=count):
        question = examples[index].values["question"]
        if (corrupted := _BRACKETED_NAME_OR_WORD.sub(replace_word, question)) != question:
            yield _build_example(corrupted, [])
