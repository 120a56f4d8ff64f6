"""Metrics as ratios of sums over examples, which lets one bootstrap serve every task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

type Metrics = dict[str, Any]
"""Numbers by metric name. The key "without_rules" holds another such dict."""


@dataclass(frozen=True)
class Metric:
    """A score `sum(numerators) / sum(denominators)`, where higher is better.

    For accuracy an example contributes 0 or 1 over 1, for mean reciprocal rank `1 / rank` over 1, and for F1
    `2 * true_positive_count` over `predicted_count + target_count`.
    """

    name: str
    has_exact_match: bool = True
    """Whether an example with `numerator == denominator` is one with no error."""
    is_error_reduction: bool = False
    """Whether the numerators are errors, and the score is the fraction of the baseline's error that is removed."""


@dataclass(frozen=True)
class ExampleScores:
    """One model's results on the test examples."""

    predictions: Sequence[object]
    """Each example's prediction as a JSON value, to show to a reader."""
    numerators: np.ndarray
    """Shape `(examples,)`."""
    denominators: np.ndarray
    """Shape `(examples,)`."""
    details: Metrics | float | None = None
    """The model's score in the terms of `evaluate`, if that differs from the metric."""

    @classmethod
    def from_values(
        cls, predictions: Sequence[object], values: Sequence[float] | np.ndarray, details: Metrics | float | None = None
    ) -> "ExampleScores":
        """Build the scores of a metric that is the mean of one value for each example."""
        return cls(predictions, np.asarray(values, dtype=float), np.ones(len(values)), details)

    @property
    def score(self) -> float:
        return float(compute_ratio(self.numerators.sum(), self.denominators.sum()))


def compute_ratio(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Divide elementwise. The result is 1 where the denominator is 0: there was nothing to find, and nothing was."""
    return np.divide(numerators, denominators, out=np.ones(np.shape(numerators)), where=denominators > 0)
