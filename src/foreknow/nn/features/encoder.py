"""Encode the rows of a table as a dense matrix, with the help of the training labels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from foreknow.data.examples import Example
from foreknow.nn.features.feature import Feature
from foreknow.nn.features.parsing import FeatureColumn, read_columns
from foreknow.nn.features.relevance import MIN_WEIGHT, Relevance, estimate_relevance
from foreknow.nn.features.schema import infer_features
from foreknow.nn.features.target_encoding import (
    MIN_Z_SCORE,
    compute_z_score,
    fit_target_encoding,
    is_code_column,
    normalize_rows,
    standardize_targets,
)

_MIN_LABELLED_ROWS = 20
_UNTESTED_WEIGHT = 0.25
_MAX_INDICATOR_COUNT = 256
_MIN_INDICATOR_ROWS = 3
_MIN_INDICATOR_FRACTION = 0.002


@dataclass
class InputGroup:
    """Adjacent inputs of the network, which share one weight."""

    feature: Feature
    coefficients: np.ndarray | None = None
    """`(vocabulary, width)` for a target encoding of the feature's terms. If None, the feature is encoded directly."""
    weight: float = 1.0

    @property
    def width(self) -> int:
        return self.feature.width if self.coefficients is None else self.coefficients.shape[1]

    def encode_column(self, column: FeatureColumn) -> np.ndarray:
        """Return the inputs `(rows, width)`, before the weight is applied."""
        if self.coefficients is None:
            return self.feature.encode_dense(column)
        return normalize_rows(self.feature.encode_terms(column)) @ self.coefficients


class ColumnEvidence(NamedTuple):
    """What the training labels show about the columns."""

    group_columns: list[str]
    relevance: Relevance | None
    """None if there are too few labels."""
    predictive_columns: set[str]
    """The columns whose target encoding predicts the labels without help from other columns."""

    def get_gain(self, names: Collection[str]) -> float:
        """Return about the fraction of the labels' variance that these columns explain."""
        return self.relevance.get_gain(np.isin(self.group_columns, list(names))) if self.relevance else 0.0

    def is_informative(self, names: Collection[str]) -> bool:
        group_mask = np.isin(self.group_columns, list(names))
        is_significant = self.relevance is not None and self.relevance.is_significant(group_mask)
        return is_significant or not self.predictive_columns.isdisjoint(names)


@dataclass
class TableEncoder:
    groups: list[InputGroup]
    uninformative_columns: list[str] = field(default_factory=list)
    """The columns that data may lack, because they told nothing about the training labels."""
    training_inputs: dict[int, tuple[Example, np.ndarray]] = field(default_factory=dict, repr=False)
    """The cross-fitted inputs of each labelled training example, by the `id` of its values. Not stored."""

    @property
    def width(self) -> int:
        return sum(group.width for group in self.groups)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(group.feature.name for group in self.groups))

    def apply_weights(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Concatenate the inputs of all groups, each scaled by its weight."""
        weighted = [group.weight * group_inputs for group, group_inputs in zip(self.groups, inputs)]
        return np.concatenate(weighted, axis=1, dtype=np.float32)

    def encode_rows(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """Return a vector `(width,)` for each example."""
        cached = [self.training_inputs.get(id(example.values)) for example in examples]
        columns = read_columns(self.columns, [example for example, entry in zip(examples, cached) if entry is None])
        if all(cached):
            return [entry[1] for entry in cached if entry]
        rows = iter(self.apply_weights([group.encode_column(columns[group.feature.name]) for group in self.groups]))
        return [entry[1] if entry else next(rows) for entry in cached]


def _select_frequent_terms(feature: Feature, column: FeatureColumn) -> Feature:
    """Return `feature` with only the terms that are frequent enough for their interactions to be learned."""
    counts = np.bincount(feature.encode_terms(column).indices, minlength=feature.width)
    min_count = max(_MIN_INDICATOR_ROWS, _MIN_INDICATOR_FRACTION * len(column.cells))
    indices = np.argsort(-counts, kind="stable")[: min(_MAX_INDICATOR_COUNT, int((counts >= min_count).sum()))]
    terms = [(feature.categories or [])[index] for index in indices]
    return Feature(feature.name, terms, tokenizer=feature.tokenizer, is_speculative=True)


def _create_unsupervised_group(feature: Feature, column: FeatureColumn, is_auxiliary: bool) -> InputGroup:
    """Return the group of a feature when there are too few labels for a target encoding or for relevance."""
    is_category = feature.categories is not None and feature.tokenizer == "value"
    if feature.categories:
        feature = feature.fit_vocabulary(column) if is_category else _select_frequent_terms(feature, column)
    weight = _UNTESTED_WEIGHT if feature.is_speculative and not is_category else 1.0
    return InputGroup(feature, weight=MIN_WEIGHT if is_auxiliary else weight)


def _fit_groups(
    feature: Feature, column: FeatureColumn, targets: np.ndarray, rng: np.random.Generator
) -> list[tuple[InputGroup, np.ndarray]]:
    """Return the groups of one feature, each with its inputs for the labelled rows in `column`."""
    if feature.categories and feature.is_speculative:
        coefficients, scores = fit_target_encoding(feature.encode_terms(column), targets, rng)
        indicators = _select_frequent_terms(feature, column)
        # Scores that predict nothing would still let a model infer the labels of rows that share a term.
        is_predictive = compute_z_score((scores * targets).sum(axis=1)) > MIN_Z_SCORE
        groups = [(InputGroup(feature, coefficients), scores)] if is_predictive else []
        return [*groups, (InputGroup(indicators), indicators.encode_dense(column))]
    groups = [(InputGroup(feature), feature.encode_dense(column))]
    is_number = feature.categories is None and feature.part is None and feature.value_count == 1
    if is_number and is_code_column(column.parse_numbers(), targets, rng):
        codes = Feature(feature.name, tokenizer="number", is_speculative=True).fit_vocabulary(column, min_count=1)
        groups += _fit_groups(codes, column, targets, rng)
    return groups


def fit_table_encoder(
    names: Sequence[str],
    examples: Sequence[Example],
    targets: np.ndarray,
    seed: int,
    protected_columns: Collection[str] = (),
    is_auxiliary: bool = False,
) -> tuple[TableEncoder, ColumnEvidence]:
    """Fit the features of some columns, and weight them by their relevance to the labels.

    Args:
        names: The columns to encode.
        examples: The training rows, labelled or not.
        targets: `(rows, outputs)`, with 0, 1, or NaN for unknown.
        seed: The seed of the cross-validation folds and the trees.
        protected_columns: Columns that keep their full weight, because rules may teach what the labels do not show.
        is_auxiliary: Whether the columns accompany a text or an image. They then need evidence to get any weight,
            and an invalid cell makes a column one of strings instead of being an error.
    """
    columns = read_columns(names, examples)
    features = [feature for column in columns.values() for feature in infer_features(column, not is_auxiliary)]
    required = {feature.name for feature in features if not feature.is_speculative and not feature.date_format}
    unproven_columns = [name for name in names if name not in required]
    row_indices = np.flatnonzero(~np.isnan(targets).all(axis=1))
    if len(row_indices) < _MIN_LABELLED_ROWS or not any(feature.width for feature in features):
        groups = [_create_unsupervised_group(feature, columns[feature.name], is_auxiliary) for feature in features]
        typed = {f.name for f in features if f.date_format or (f.categories and f.tokenizer == "value")}
        identifiers = [name for name in unproven_columns if name not in typed]
        return TableEncoder(groups, identifiers), ColumnEvidence([], None, set())

    rng = np.random.default_rng(seed)
    labelled = [examples[index] for index in row_indices.tolist()]
    targets = standardize_targets(targets[row_indices], rng)
    columns = columns if len(labelled) == len(examples) else read_columns(names, labelled)
    fitted = [pair for feature in features for pair in _fit_groups(feature, columns[feature.name], targets, rng)]
    groups = [group for group, _ in fitted if group.width]
    inputs = [group_inputs for group, group_inputs in fitted if group.width]
    if not groups:
        return TableEncoder([]), ColumnEvidence([], None, set())
    relevance = estimate_relevance(inputs, targets, rng)
    predictive_columns = {group.feature.name for group in groups if group.coefficients is not None}
    evidence = ColumnEvidence([group.feature.name for group in groups], relevance, predictive_columns)

    is_speculative = np.array([group.feature.is_speculative or is_auxiliary for group in groups])
    for group, weight in zip(groups, relevance.compute_weights(is_speculative).tolist()):
        is_protected = group.feature.name in protected_columns and not group.feature.is_speculative
        group.weight = 1.0 if is_protected else weight
    encoder = TableEncoder(groups, [name for name in unproven_columns if not evidence.is_informative([name])])
    if any(group.coefficients is not None for group in groups):
        rows = encoder.apply_weights(inputs)
        encoder.training_inputs = {id(example.values): (example, row) for example, row in zip(labelled, rows)}
    return encoder, evidence
