"""Compares predicted answers with the true ones."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from foreknow.data.examples import Example
from foreknow.errors import format_count, format_truncated, warn
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.names import normalize_name

_MAX_LISTED_ANSWERS = 5


class AnswerScore(NamedTuple):
    is_hit: bool
    """Whether the first predicted answer is true."""
    f1: float
    is_answered: bool


def score_answers(knowledge_base: KnowledgeBase, predicted: Sequence[str], targets: Sequence[str]) -> AnswerScore:
    """Score the answers to one question. `targets` must not be empty, and may name entities by their aliases."""
    keys_by_target = [
        {normalize_name(target)}
        | {normalize_name(knowledge_base.entities[entity]) for entity in knowledge_base.resolve_name(target)}
        for target in targets
    ]
    target_keys = set().union(*keys_by_target)
    predicted_keys = list(map(normalize_name, predicted))
    correct_keys = target_keys.intersection(predicted_keys)
    if not correct_keys:
        return AnswerScore(is_hit=False, f1=0.0, is_answered=bool(predicted))
    precision = sum(key in correct_keys for key in predicted_keys) / len(predicted_keys)
    recall = sum(not keys.isdisjoint(correct_keys) for keys in keys_by_target) / len(targets)
    return AnswerScore(predicted_keys[0] in correct_keys, 2 * precision * recall / (precision + recall), True)


def report_missing_answers(knowledge_base: KnowledgeBase, examples: Iterable[Example]) -> int:
    """Warn of the answers of `examples` that are not entities of `knowledge_base`, and return their count."""
    missing = [
        f"{answer!r} ({example.source_location})"
        for example in examples
        for answer in example.values["answers"]
        if not knowledge_base.resolve_name(answer)
    ]
    if missing:
        listing = format_truncated(missing, _MAX_LISTED_ANSWERS, "\n  ")
        warn(f"{format_count(len(missing), 'answer')} cannot be found in the facts or the documents:\n  {listing}")
    return len(missing)
