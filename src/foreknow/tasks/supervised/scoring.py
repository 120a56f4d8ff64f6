"""Scores predictions against the examples' labels."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from foreknow.data.examples import Example
from foreknow.data.outputs import IGNORE_INDEX, Labels
from foreknow.evaluation.metrics import ExampleScores
from foreknow.tasks.supervised.predictions import Label
from foreknow.tasks.supervised.schema import MatchCounts, OutputSchema


class SupportsDecoding(Protocol):
    """The part of a teacher that scoring reads."""

    @property
    def mode(self) -> Tensor: ...

    @property
    def marginals(self) -> Tensor: ...


class ScoreAccumulator:
    """Collects the predictions for labelled examples over batches. Unlabelled examples are skipped.

    Attributes:
        examples: The labelled examples so far.
    """

    def __init__(self, schema: OutputSchema) -> None:
        self.schema = schema
        self.examples: list[Example] = []
        self._predicted: list[Label] = []
        self._match_counts: list[MatchCounts] = []
        self._marginals: list[np.ndarray] = []

    @torch.no_grad()
    def add_batch(self, examples: Sequence[Example], teacher: SupportsDecoding) -> None:
        """Record the mode of `teacher`, which has one row for each example."""
        indices = [index for index, example in enumerate(examples) if self.schema.get_label(example) is not None]
        labelled = [examples[index] for index in indices]
        predicted = [self.schema.decode_mode(mode) for mode in teacher.mode.numpy()[indices]]
        self.examples += labelled
        self._predicted += predicted
        self._match_counts += map(self.schema.count_matches, labelled, predicted)
        if isinstance(self.schema.outputs, Labels):
            self._marginals += list(teacher.marginals.numpy()[indices])

    def _stack_match_counts(self) -> np.ndarray:
        """Return `(3, examples)`, with a row for each field of `MatchCounts`."""
        return np.array(self._match_counts, dtype=int).reshape(-1, len(MatchCounts._fields)).T

    def _stack_targets(self) -> np.ndarray:
        return np.stack([self.schema.encode_target(example) for example in self.examples])

    def to_example_scores(self) -> ExampleScores:
        """Return each example's contribution to the schema's metric."""
        true_positive_counts, predicted_counts, target_counts = self._stack_match_counts()
        return ExampleScores(self._predicted, 2 * true_positive_counts, predicted_counts + target_counts)

    def compute_score(self) -> float:
        """Return the value of the schema's metric."""
        return self.to_example_scores().score

    def compute_micro_average_precision(self) -> float:
        """Return the area under the precision-recall curve of all labels together. Multilabel schemas only."""
        targets = self._stack_targets()
        return _compute_average_precision(targets, np.stack(self._marginals)) if (targets == 1).any() else 0.0

    def compute_macro_average_precision(self) -> float:
        """Return the mean average precision of the labels that occur. Multilabel schemas only."""
        precisions = [
            _compute_average_precision(targets, probabilities)
            for targets, probabilities in zip(self._stack_targets().T, np.stack(self._marginals).T)
            if (targets == 1).any()
        ]
        return float(np.mean(precisions)) if precisions else 0.0

    def compute_metrics(self) -> dict[str, float]:
        """Return all metrics by name, with the schema's metric first."""
        metrics = {self.schema.metric_name: self.compute_score()}
        if self.schema.metric_name == "f1":
            true_positive_count, predicted_count, target_count = self._stack_match_counts().sum(1).tolist()
            metrics["precision"] = true_positive_count / max(predicted_count, 1)
            metrics["recall"] = true_positive_count / max(target_count, 1)
        metrics |= self.schema.compute_extra_metrics(self.examples, self._predicted)
        if self._marginals:
            metrics["auprc"] = self.compute_micro_average_precision()
            metrics["map"] = self.compute_macro_average_precision()
        return metrics


def _compute_average_precision(targets: np.ndarray, probabilities: np.ndarray) -> float:
    from sklearn.metrics import average_precision_score

    is_known = targets != IGNORE_INDEX
    return float(average_precision_score(targets[is_known], probabilities[is_known]))
