"""Combines the logits of the reasoners into ranked candidates with calibrated probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import expit, logit

from foreknow.graph.query.evidence import (
    MIN_EVIDENCE_FRACTION,
    CandidateScores,
    EvidenceFilter,
    EvidenceStep,
    EvidenceTracer,
)
from foreknow.graph.query.questions import LinkedQuestion
from foreknow.graph.ragged import compute_offsets
from foreknow.graph.tensors import to_numpy
from foreknow.tasks.question_answering.reasoner import Reasoner

PREDICTION_BATCH_SIZE = 64
ANSWER_PROBABILITY = 0.5
MIN_ANSWER_PROBABILITY = 0.05
IDENTITY_CALIBRATION = (1.0, 0.0, 0.0)
_TIE_RATIO = 0.9
_MAX_CALIBRATION_RATIO = 4.0
"""Calibration is fitted to probable candidates, so it may not raise an improbable one by more than this factor."""
_PROBABILITY_BOUNDS = (1e-12, 1 - 1e-9)


def compute_calibration_features(probabilities: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return `(candidates, 3)` for ranked candidates: the logit, the logit minus the question's best, and 1."""
    logits = logit(probabilities)
    best_logits = logits[np.repeat(offsets[:-1], np.diff(offsets))]
    return np.c_[logits, logits - best_logits, np.ones(len(logits))]


@dataclass
class CandidateRanking:
    """The candidates of a batch of questions, sorted by question and then by decreasing probability."""

    offsets: np.ndarray
    """`(questions + 1,)`, the range of each question's candidates."""
    entities: np.ndarray
    probabilities: np.ndarray
    origins: np.ndarray
    """`(candidates, 2)`: the reasoner that gives the highest probability, and the candidate's index in its scores."""
    reasoner_scores: list[CandidateScores]

    def get_answer_range(self, question: int) -> range:
        """Return the candidates that form the answer.

        These are all that reach `ANSWER_PROBABILITY`, and those that nearly tie for the best probability, provided
        that they reach `MIN_ANSWER_PROBABILITY`.
        """
        start = self.offsets[question]
        probabilities = self.probabilities[start : self.offsets[question + 1]]
        threshold = np.clip(_TIE_RATIO * probabilities.max(initial=0), MIN_ANSWER_PROBABILITY, ANSWER_PROBABILITY)
        return range(start, start + (probabilities >= threshold).sum())

    def is_truncated(self, question: int) -> bool:
        return any(question in scores.truncated_questions for scores in self.reasoner_scores)

    @cached_property
    def _tracers(self) -> list[EvidenceTracer]:
        return [EvidenceTracer(scores) for scores in self.reasoner_scores]

    def trace_evidence(
        self, candidate: int, max_items: int, min_fraction: float = MIN_EVIDENCE_FRACTION
    ) -> list[EvidenceStep]:
        reasoner_index, index = self.origins[candidate]
        return self._tracers[reasoner_index].trace_candidate(index, max_items, min_fraction)


@torch.no_grad()
def rank_candidates(
    reasoners: Sequence[Reasoner],
    questions: Sequence[LinkedQuestion],
    calibration_weights: Sequence[float] = IDENTITY_CALIBRATION,
    evidence_filter: EvidenceFilter | None = None,
) -> CandidateRanking:
    """Average the reasoners' probabilities, and calibrate them by weighting `compute_calibration_features`."""
    entity_count = len(reasoners[0].knowledge_base.entities)
    reasoner_scores = [reasoner.score_candidates(questions, evidence_filter) for reasoner in reasoners]
    values = expit(np.concatenate([to_numpy(scores.logits) for scores in reasoner_scores]).astype(float))
    keys = np.concatenate([scores.questions * entity_count + scores.entities for scores in reasoner_scores])
    origins = np.concatenate(
        [
            np.c_[np.full(len(scores.entities), index), np.arange(len(scores.entities))]
            for index, scores in enumerate(reasoner_scores)
        ]
    )
    by_value = np.argsort(-values, kind="stable")
    keys, first_indices, inverse = np.unique(keys[by_value], return_index=True, return_inverse=True)
    means = np.clip(np.bincount(inverse, values[by_value]) / len(reasoners), *_PROBABILITY_BOUNDS)
    question_indices, entities = np.divmod(keys, entity_count)
    order = np.lexsort((-means, question_indices))
    offsets = compute_offsets(question_indices, len(questions))
    calibrated = expit(compute_calibration_features(means[order], offsets) @ calibration_weights)
    probabilities = np.minimum(calibrated, _MAX_CALIBRATION_RATIO * means[order])
    return CandidateRanking(
        offsets, entities[order], probabilities, origins[by_value[first_indices[order]]], reasoner_scores
    )
