"""What is fitted after the networks: the calibration of their probabilities, and the cues that they support."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import scipy.optimize

from foreknow.data.examples import iterate_batches
from foreknow.numerics.joins import expand_ranges
from foreknow.tasks.question_answering.linked_examples import LinkedExample, label_candidates
from foreknow.tasks.question_answering.ranking import (
    IDENTITY_CALIBRATION,
    PREDICTION_BATCH_SIZE,
    compute_calibration_features,
    rank_candidates,
)
from foreknow.tasks.question_answering.reasoner import Reasoner
from foreknow.tasks.question_answering.unsupported_questions import find_cues

_MIN_CANDIDATE_PROBABILITY = 0.02
_WEIGHT_PENALTIES = (5, 5, 2)
_WEIGHT_BOUNDS = ((0.2, 3), (0, 3), (-3, 3))
_MIN_PRECISION = 0.5
_MIN_ACCURACY_WHEN_ANSWERED = 0.5
_MIN_OVERALL_ACCURACY = 0.25


def fit_calibration_weights(reasoners: Sequence[Reasoner], examples: Sequence[LinkedExample]) -> list[float]:
    """Fit a logistic regression to the probable candidates, weighted by 1 / rank and shrunk towards the identity."""
    entity_count = len(reasoners[0].knowledge_base.entities)
    batches = []
    for batch in iterate_batches(examples, PREDICTION_BATCH_SIZE):
        ranking = rank_candidates(reasoners, [example.question for example in batch])
        questions, ranks = expand_ranges(np.ones(len(batch), int), np.diff(ranking.offsets))
        features = compute_calibration_features(ranking.probabilities, ranking.offsets)
        labels = label_candidates(batch, questions, ranking.entities, entity_count)
        is_probable = ranking.probabilities > _MIN_CANDIDATE_PROBABILITY
        batches.append((features[is_probable], labels[is_probable], ranks[is_probable]))
    features, labels, ranks = map(np.concatenate, zip(*batches))
    signs = np.where(labels, 1, -1)

    def compute_loss(weights: np.ndarray) -> float:
        losses = np.logaddexp(0, -signs * (features @ weights))
        return (1 / ranks) @ losses + (weights - IDENTITY_CALIBRATION) ** 2 @ _WEIGHT_PENALTIES

    return scipy.optimize.minimize(compute_loss, IDENTITY_CALIBRATION, bounds=_WEIGHT_BOUNDS).x.tolist()


def _is_answered_reliably(reasoners: Sequence[Reasoner], examples: Sequence[LinkedExample]) -> bool:
    """An answer counts as correct if its precision exceeds `_MIN_PRECISION`."""
    usable = [example for example in examples if example.is_usable]
    if not usable:
        return False
    ranking = rank_candidates(reasoners, [example.question for example in usable])
    precisions = [
        np.isin(ranking.entities[answer_range], example.answers).mean()
        for index, example in enumerate(usable)
        if (answer_range := ranking.get_answer_range(index))
    ]
    correct_count = sum(float(precision) > _MIN_PRECISION for precision in precisions)
    return correct_count > _MIN_ACCURACY_WHEN_ANSWERED * len(
        precisions
    ) and correct_count >= _MIN_OVERALL_ACCURACY * len(examples)


def find_supported_cues(reasoners: Sequence[Reasoner], examples: Sequence[LinkedExample]) -> list[str]:
    """Return the cues, such as "first", whose training questions the reasoners mostly answer correctly."""
    examples_by_cue = defaultdict(list)
    for example in examples:
        for cue in find_cues(example.question):
            examples_by_cue[cue].append(example)
    return [
        cue
        for cue, cue_examples in examples_by_cue.items()
        if _is_answered_reliably(reasoners, cue_examples[:PREDICTION_BATCH_SIZE])
    ]
