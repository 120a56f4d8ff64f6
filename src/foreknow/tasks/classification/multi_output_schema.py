"""Classification with several outputs, one for each column of classes.

Each (column, value) pair is a label, and an implicit rule makes exactly one label of each column true. That is
equivalent to a softmax for each column.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self, cast

import numpy as np

from foreknow.data.cells import get_spelling_key, to_number, to_text
from foreknow.data.examples import Example
from foreknow.data.outputs import IGNORE_INDEX
from foreknow.errors import DataError
from foreknow.logic.rules.choices import format_choice_label
from foreknow.logic.rules.syntax import RuleSource
from foreknow.tasks.classification.schema import ClassificationSchema
from foreknow.tasks.supervised.class_schema import MIN_CLASS_COUNT, UNKNOWN_LABEL, merge_spellings
from foreknow.tasks.supervised.predictions import Label, Ranking, SupervisedPrediction, round_probabilities
from foreknow.tasks.supervised.schema import MatchCounts, rank_names

_MAX_INVALID_INDICATOR_FRACTION = 0.01


def _get_class_name(example: Example, column: str) -> str:
    """Return the class in a label column, or "" if it is unknown."""
    text = to_text(example.values.get(column)).strip()
    return "" if text == UNKNOWN_LABEL else text


def is_indicator_column(column: str, examples: Sequence[Example]) -> bool:
    """Return whether a column holds 0 and 1. Rare other values are typing errors, which are reported later."""
    valid_count = 0
    invalid_count = 0
    for text, count in Counter(_get_class_name(example, column) for example in examples).items():
        number = to_number(text)
        if number in (0, 1):
            valid_count += count
        elif number is None or not math.isnan(number):
            invalid_count += count
    return invalid_count <= max(1, _MAX_INVALID_INDICATOR_FRACTION * (valid_count + invalid_count))


def infer_choices(columns: Sequence[str], examples: Sequence[Example]) -> dict[str, list[str]]:
    """Return the sorted classes of each label column."""
    choices = {}
    for column in columns:
        class_names = (_get_class_name(example, column) for example in examples)
        choices[column] = merge_spellings(Counter(filter(None, class_names)))
        if len(choices[column]) < MIN_CLASS_COUNT:
            raise DataError(f"The column {column!r} has fewer than two different values.")
    return choices


@dataclass(kw_only=True)
class MultiOutputSchema(ClassificationSchema):
    """A class for each of several label columns. A label is a dict from column to class.

    Attributes:
        choices: The classes of each label column.
    """

    choices: dict[str, list[str]]

    @classmethod
    def from_choices(cls, schema: ClassificationSchema, choices: dict[str, list[str]]) -> Self:
        """Return a schema with the inputs of `schema`, and an output for each class in `choices`."""
        names = [format_choice_label(column, value) for column, values in choices.items() for value in values]
        attributes = {field.name: getattr(schema, field.name) for field in fields(schema)}
        attributes["names"] = names
        return cls(**attributes, choices=choices)

    @property
    def metric_name(self) -> str:
        return "accuracy"

    @cached_property
    def _output_pairs(self) -> list[tuple[str, str]]:
        """The column and the class of each output."""
        return [(column, value) for column, values in self.choices.items() for value in values]

    @cached_property
    def _spellings(self) -> dict[tuple[str, str], str]:
        return {(column, get_spelling_key(value)): value for column, value in self._output_pairs}

    def extend_rule_source(self, source: RuleSource) -> RuleSource:
        constraints = []
        for column, values in self.choices.items():
            labels = ", ".join(f"`{format_choice_label(column, value)}`" for value in values)
            constraints.append(f"exactly 1 of ({labels})")
        return replace(source, scheme="\n".join(constraints), choices=self.choices)

    def get_label(self, example: Example) -> Label:
        label = {
            column: self._spellings.get((column, get_spelling_key(value)), value)
            for column in self.choices
            if (value := _get_class_name(example, column))
        }
        return label or None

    def encode_target(self, example: Example) -> np.ndarray:
        label = self.get_label(example) or {}
        known = {column: value for column, value in label.items() if value in self.choices[column]}
        target = [known[column] == value if column in known else IGNORE_INDEX for column, value in self._output_pairs]
        return np.array(target, np.int8)

    def decode_mode(self, mode: np.ndarray) -> dict[str, str]:
        return dict(self._output_pairs[index] for index in np.flatnonzero(mode))

    def build_prediction(self, example: Example, mode: np.ndarray, marginals: np.ndarray) -> SupervisedPrediction:
        label = self.decode_mode(mode)
        return {"prediction": label, "probabilities": dict(zip(label, round_probabilities(marginals[mode])))}

    def apply_min_probability(
        self, prediction: SupervisedPrediction, marginals: np.ndarray, min_probability: float
    ) -> None:
        """Replace each improbable class with None."""
        for column, probability in cast(dict[str, float], prediction["probabilities"]).items():
            if probability < min_probability:
                prediction["prediction"][column] = None

    def rank_labels(self, marginals: np.ndarray, count: int) -> Ranking:
        column_marginals = np.split(marginals, np.cumsum(list(map(len, self.choices.values()))))
        return {
            column: rank_names(values, probabilities, count)
            for (column, values), probabilities in zip(self.choices.items(), column_marginals)
        }

    def count_matches(self, example: Example, predicted: Label) -> MatchCounts:
        label = self.get_label(example)
        return MatchCounts(len(label.items() & predicted.items()), len(label), len(label))

    def compute_extra_metrics(self, examples: Sequence[Example], predicted: Sequence[Label]) -> dict[str, float]:
        pairs = list(zip(map(self.get_label, examples), predicted))
        metrics = {"exact_match": float(np.mean([label.items() <= output.items() for label, output in pairs]))}
        for column in self.choices:
            if is_correct := [label[column] == output.get(column) for label, output in pairs if column in label]:
                metrics[f"accuracy of {column}"] = float(np.mean(is_correct))
        return metrics
