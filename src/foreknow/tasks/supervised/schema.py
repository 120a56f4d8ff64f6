"""The mapping between examples and a network's outputs. Training, prediction and scoring depend only on this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foreknow.data.examples import Example, Examples
from foreknow.data.outputs import Output
from foreknow.data.sources import Data
from foreknow.errors import DataError
from foreknow.logic.rules.syntax import RuleSource
from foreknow.tasks.supervised.predictions import PROBABILITY_DIGITS, Label, RankedLabel, Ranking, SupervisedPrediction


class MatchCounts(NamedTuple):
    """The counts of labels, tokens or spans in one example from which precision and recall are computed."""

    true_positive_count: int
    predicted_count: int
    target_count: int


@dataclass(kw_only=True)
class OutputSchema(ABC):
    """Encodes an example's label as a target, and decodes and scores a teacher's mode.

    Attributes:
        names: The labels, classes or tags, in the order of the network's outputs.
        label_columns: The columns that hold the label.
    """

    names: list[str]
    label_columns: list[str]

    @property
    @abstractmethod
    def outputs(self) -> Output:
        """The output space that rules refer to."""

    @property
    @abstractmethod
    def metric_name(self) -> str:
        """The name of `2 * true_positive_count / (predicted_count + target_count)`: "f1" or "accuracy"."""

    @abstractmethod
    def get_label(self, example: Example) -> Label:
        """Return the example's label, or None if it is unlabelled."""

    @abstractmethod
    def encode_target(self, example: Example) -> np.ndarray:
        """Return the label as `Teacher.log_prob` takes it, with `IGNORE_INDEX` for unknown entries."""

    @abstractmethod
    def decode_mode(self, mode: np.ndarray) -> Label:
        """Convert one example's row of a teacher's mode to a label."""

    @abstractmethod
    def build_prediction(self, example: Example, mode: np.ndarray, marginals: np.ndarray) -> SupervisedPrediction:
        """Return the keys of a prediction that depend on the kind of output, from one example's rows."""

    @abstractmethod
    def apply_min_probability(
        self, prediction: SupervisedPrediction, marginals: np.ndarray, min_probability: float
    ) -> None:
        """Remove from `prediction`, in place, what is less probable than `min_probability`."""

    @abstractmethod
    def count_matches(self, example: Example, predicted: Label) -> MatchCounts:
        """Compare a predicted label with that of a labelled example."""

    @abstractmethod
    def compute_extra_metrics(self, examples: Sequence[Example], predicted: Sequence[Label]) -> dict[str, float]:
        """Return the metrics that cannot be computed from the sums of `count_matches`."""

    def rank_labels(self, marginals: np.ndarray, count: int) -> Ranking:
        """Return the `count` most probable labels, from one example's marginals."""
        return rank_names(self.names, marginals, count)

    def select_labelled(self, examples: Examples) -> list[Example]:
        """Return the examples that have a label, or raise `DataError` if there is none."""
        if not (labelled := [example for example in examples if self.get_label(example) is not None]):
            raise DataError(f"{examples.name} has no labelled example.")
        return labelled


@dataclass(kw_only=True)
class ExampleSchema(OutputSchema):
    """An `OutputSchema` that also reads the examples and supplies their inputs to rules.

    Attributes:
        input_names: The columns and derived inputs that rules may read.
    """

    input_names: list[str]

    @abstractmethod
    def read_examples(self, data: Data, is_labelled: bool) -> Examples:
        """Open `data` with the conventions of the training data. If `is_labelled`, it must have the label columns."""

    @abstractmethod
    def derive_input(self, name: str, examples: Sequence[Example]) -> list[object] | None:
        """Compute the input `name` for each example, or return None if it is an ordinary column."""

    @abstractmethod
    def extend_rule_source(self, source: RuleSource) -> RuleSource:
        """Return `source` with the implicit rules and the vocabulary of these outputs, such as a tag scheme."""

    @abstractmethod
    def format_example(self, example: Example) -> str:
        """Return the example's input as text for a report."""

    def add_spans(
        self,
        prediction: SupervisedPrediction,
        example: Example,
        mode: np.ndarray,
        compute_span_probabilities: Callable[[], np.ndarray],
    ) -> None:
        """Add the character spans of `mode` to `prediction`, if the outputs form spans.

        `compute_span_probabilities` returns, for each token of the example, the probability of the span it is in.
        """


def rank_names(names: Sequence[str], probabilities: np.ndarray, count: int) -> list[RankedLabel]:
    """Return the `count` names with the highest probabilities, in descending order."""
    return [
        {"label": names[index], "probability": round(float(probabilities[index]), PROBABILITY_DIGITS)}
        for index in np.argsort(-probabilities, kind="stable")[:count]
    ]
