"""The outputs of a classifier: one class for each example, or any number of labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypedDict, cast

import numpy as np

from foreknow.data.cells import get_spelling_key, is_list, split_values, to_number, to_text
from foreknow.data.examples import Example, Examples
from foreknow.data.outputs import IGNORE_INDEX, Classes, Labels
from foreknow.data.taxonomy import get_lineage
from foreknow.errors import DataError, format_option, format_truncated, warn
from foreknow.logic.rules import dimacs
from foreknow.logic.rules.mentions import RuleIdentifiers
from foreknow.logic.rules.syntax import RuleSource
from foreknow.tasks.supervised.predictions import PROBABILITY_DIGITS, Label, SupervisedPrediction, round_probabilities
from foreknow.tasks.supervised.schema import MatchCounts, OutputSchema

ROW_ID_COLUMN_PATTERN = re.compile(r"id|index|document|unnamed: \d+", re.IGNORECASE)
"""Matches the names of columns that identify a row, and are therefore not features."""
UNKNOWN_LABEL = "?"
MIN_CLASS_COUNT = 2


def _parse_labels(cell: object) -> list[str] | None:
    """Return the labels in a cell, or None if the cell marks them as unknown."""
    if cell is None or (not is_list(cell) and to_text(cell).strip() == UNKNOWN_LABEL):
        return None
    return split_values(cell)


def merge_spellings(label_counts: Counter[str], declared_labels: Sequence[str] = ()) -> list[str]:
    """Return the sorted labels, each in its declared spelling or else in its most frequent one."""
    by_precedence = [*sorted(label_counts, key=label_counts.__getitem__), *declared_labels]
    spelling_by_key = {get_spelling_key(label): label for label in by_precedence}
    spellings = {
        label: label if label in declared_labels else spelling_by_key[get_spelling_key(label)] for label in label_counts
    }
    if merged := [f"{label!r} as {spelling!r}" for label, spelling in spellings.items() if label != spelling]:
        warn(
            f"Reading {format_truncated(merged)}. To keep such labels apart, name both with {format_option('classes')}."
        )
    return sorted(set(spellings.values()))


class ClassSchemaManifest(TypedDict):
    """The stored form of a `ClassSchema`."""

    names: list[str]
    label_columns: list[str]
    is_multilabel: bool
    ancestors: dict[str, list[str]]
    parents: dict[str, str]


@dataclass(kw_only=True)
class ClassSchema(OutputSchema):
    """Classes or labels, from one column of names or from a column of 0 and 1 for each label.

    Attributes:
        is_multilabel: Whether an example has any number of labels, instead of exactly one class.
        ancestors: For each label, the labels that it implies.
        parents: The parent of every label of a taxonomy, including those that are not outputs. A root has "".
    """

    is_multilabel: bool
    ancestors: dict[str, list[str]] = field(default_factory=dict)
    parents: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def from_labels(
        data: Examples, label_columns: Sequence[str], classes: Sequence[str] = (), source: RuleSource | None = None
    ) -> "ClassSchema":
        """Infer the outputs from training examples.

        Args:
            data: The examples.
            label_columns: One column of names, or several indicator columns.
            classes: Names that come first, whether or not `data` has them.
            source: Rules. If they use a label as a proposition, the schema is multilabel.
        """
        columns = list(label_columns)
        if not classes:
            data.require_columns(columns, "training", f" Name the column of labels with {format_option('label')}.")
        if len(columns) > 1:
            return ClassSchema(names=columns, label_columns=columns, is_multilabel=True)
        cells = [example.values.get(columns[0]) for example in data]
        declared = [*classes, *data.declared_values.get(columns[0], ())]
        observed = merge_spellings(Counter(label for cell in cells for label in _parse_labels(cell) or ()), declared)
        names = list(dict.fromkeys([*declared, *observed]))
        is_multilabel = columns == ["labels"] or any(is_list(cell) or "|" in to_text(cell) for cell in cells)
        if source is not None and dimacs.is_dimacs(source.text):
            is_multilabel = True
            variables = dimacs.get_variable_names(source)
            if not declared and not set(observed) <= set(variables):
                raise DataError(
                    f"{source.name} does not say which variable is which label. Add lines such as 'c 1 {observed[0]}'."
                )
            names = names if declared else variables
        elif source is not None:
            mentions = RuleIdentifiers.from_source(source)
            is_multilabel |= not mentions.flags.isdisjoint(names) and "label" not in mentions.values
        if len(names) < MIN_CLASS_COUNT:
            raise DataError(
                f"{data.name} has fewer than two different labels. Label more examples, or name the labels with "
                f"{format_option('classes')}."
            )
        return ClassSchema(names=names, label_columns=columns, is_multilabel=is_multilabel)

    @staticmethod
    def from_manifest(manifest: ClassSchemaManifest) -> "ClassSchema":
        return ClassSchema(
            names=manifest["names"],
            label_columns=manifest["label_columns"],
            is_multilabel=manifest["is_multilabel"],
            ancestors=manifest["ancestors"],
            parents=manifest["parents"],
        )

    def to_manifest(self) -> ClassSchemaManifest:
        return {
            "names": self.names,
            "label_columns": self.label_columns,
            "is_multilabel": self.is_multilabel,
            "ancestors": self.ancestors,
            "parents": self.parents,
        }

    @cached_property
    def outputs(self) -> Labels | Classes:
        return Labels(self.names) if self.is_multilabel else Classes(self.names)

    @property
    def metric_name(self) -> str:
        return "f1" if self.is_multilabel else "accuracy"

    @cached_property
    def _output_indices(self) -> dict[str, int]:
        """The index of each name and of each name's spelling key. An exact name takes precedence."""
        by_spelling_key = {get_spelling_key(name): index for index, name in enumerate(self.names)}
        return by_spelling_key | {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _descendant_indices(self) -> dict[str, list[int]]:
        """For each label of the taxonomy, the outputs that are equal to it or below it."""
        indices = defaultdict(list)
        for index, name in enumerate(self.names):
            for label in get_lineage(self.parents, name):
                indices[label].append(index)
        return indices

    def _normalize_spelling(self, label: str) -> str:
        index = self._output_indices.get(label, self._output_indices.get(get_spelling_key(label)))
        return label if index is None else self.names[index]

    def _parse_indicators(self, example: Example) -> np.ndarray:
        """Return 1, 0 or `IGNORE_INDEX` for each indicator column."""
        indicators = [to_number(to_text(example.values.get(name))) for name in self.names]
        for name, indicator in zip(self.names, indicators):
            if indicator is None or (indicator not in (0, 1) and not np.isnan(indicator)):
                cell = example.values[name]
                raise DataError(f"{example.source_location}: {name!r} is {cell!r}, not 1, 0 or a blank.")
        return np.nan_to_num(np.array(indicators, dtype=float), nan=IGNORE_INDEX).astype(int)

    def get_label(self, example: Example) -> Label:
        if len(self.label_columns) > 1:
            indicators = self._parse_indicators(example)
            return None if (indicators == IGNORE_INDEX).all() else self.decode_mode(indicators == 1)
        labels = _parse_labels(example.values.get(self.label_columns[0]))
        if not labels:
            return labels if self.is_multilabel else None
        if not self.is_multilabel:
            if len(labels) > 1:
                raise DataError(f"{example.source_location}: this row has several labels, but the model predicts one.")
            return self._normalize_spelling(labels[0])
        labels = list(map(self._normalize_spelling, labels))
        implied = (ancestor for label in labels for ancestor in self.ancestors.get(label, ()))
        return list(dict.fromkeys([*labels, *implied]))

    def encode_target(self, example: Example) -> np.ndarray:
        if len(self.label_columns) > 1:
            return self._parse_indicators(example)
        label = self.get_label(example)
        if not self.is_multilabel:
            return np.array(self._output_indices.get(label, IGNORE_INDEX))
        target = np.full(len(self.names), IGNORE_INDEX if label is None else 0, dtype=np.int8)
        target[[self._output_indices[name] for name in label or () if name in self._output_indices]] = 1
        return target

    def decode_mode(self, mode: np.ndarray) -> Label:
        return [self.names[index] for index in np.flatnonzero(mode)] if self.is_multilabel else self.names[mode]

    def build_prediction(self, example: Example, mode: np.ndarray, marginals: np.ndarray) -> SupervisedPrediction:
        prediction: SupervisedPrediction = {"prediction": self.decode_mode(mode)}
        if self.is_multilabel:
            prediction["probabilities"] = round_probabilities(marginals[mode])
        return prediction

    def apply_min_probability(
        self, prediction: SupervisedPrediction, marginals: np.ndarray, min_probability: float
    ) -> None:
        """Drop improbable labels. A single class is replaced by its nearest probable ancestor, or else by None."""
        if self.is_multilabel:
            pairs = zip(prediction["prediction"], cast(list[float], prediction["probabilities"]))
            probable = {label: probability for label, probability in pairs if probability >= min_probability}
            prediction["prediction"] = list(probable)
            prediction["probabilities"] = list(probable.values())
            return
        for label in get_lineage(self.parents, prediction["prediction"]):
            if (probability := float(marginals[self._descendant_indices[label]].sum())) >= min_probability:
                prediction["prediction"] = label
                prediction["probability"] = round(min(probability, 1), PROBABILITY_DIGITS)
                return
        prediction["prediction"] = None

    def count_matches(self, example: Example, predicted: Label) -> MatchCounts:
        label = self.get_label(example)
        if not self.is_multilabel:
            return MatchCounts(int(predicted == label), 1, 1)
        target = self.encode_target(example)
        scored = {name for name in predicted if target[self._output_indices[name]] != IGNORE_INDEX}
        return MatchCounts(len(scored.intersection(label)), len(scored), len(label))

    def compute_extra_metrics(self, examples: Sequence[Example], predicted: Sequence[Label]) -> dict[str, float]:
        from sklearn.metrics import f1_score

        if not self.is_multilabel:
            return {"f1": float(f1_score(list(map(self.get_label, examples)), predicted, average="macro"))}
        is_exact = [
            counts.true_positive_count == counts.predicted_count == counts.target_count
            for counts in map(self.count_matches, examples, predicted)
        ]
        exact_match = float(np.mean(is_exact))
        return {"accuracy": exact_match, "exact_match": exact_match}
