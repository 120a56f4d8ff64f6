"""Encodes the columns that describe nodes as a dense matrix and a sparse matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array, hstack, vstack

from foreknow.data.examples import Example
from foreknow.nn.features.feature import Feature
from foreknow.nn.features.parsing import TOKENIZERS, FeatureColumn, join_cell, parse_vector, read_columns
from foreknow.nn.features.schema import infer_features, is_date_column
from foreknow.tasks.node_classification.manifest import NodeEncoderManifest

_TEXT_COLUMNS = ("text", "words", "features")
_TEXT_TOKENIZER = "weighted_words"
_TEXT_SAMPLE_SIZE = 200
_MIN_WORDS_PER_CELL = 3
_MIN_COUNT_COLUMNS = 20
_MAX_DENSE_CATEGORIES = 256
_MIN_NORM = 1e-12


class NodeFeatures(NamedTuple):
    """Two matrices with a row for each node."""

    dense: np.ndarray
    sparse: csr_array

    def resize_rows(self, row_count: int) -> "NodeFeatures":
        """Append rows of zeros up to `row_count`."""
        extra_count = row_count - len(self.dense)
        padding = csr_array((extra_count, self.sparse.shape[1]), dtype=np.float32)
        return NodeFeatures(
            np.pad(self.dense, ((0, extra_count), (0, 0))), vstack([self.sparse, padding], format="csr")
        )

    def replace_rows(self, nodes: Sequence[int] | np.ndarray, new: "NodeFeatures") -> "NodeFeatures":
        """Return a copy in which the row of `nodes[i]` is row `i` of `new`."""
        rows = np.arange(len(self.dense))
        rows[nodes] = len(rows) + np.arange(len(nodes))
        return NodeFeatures(
            np.concatenate([self.dense, new.dense])[rows], vstack([self.sparse, new.sparse], format="csr")[rows]
        )


def _is_count_column(column: FeatureColumn) -> bool:
    numbers, _ = column.number_candidates
    return bool(numbers.min() >= 0 and np.count_nonzero(numbers) < len(numbers) / 2)


def _is_text_column(column: FeatureColumn) -> bool:
    if column.name in _TEXT_COLUMNS:
        return True
    cells = column.cells[:_TEXT_SAMPLE_SIZE]
    word_count = sum(len(TOKENIZERS[_TEXT_TOKENIZER](cell)) for cell in cells)
    return (
        len(set(map(join_cell, cells))) > len(cells) / 2
        and word_count > _MIN_WORDS_PER_CELL * len(cells)
        and not is_date_column(column)
    )


def _is_sparse(feature: Feature) -> bool:
    return feature.categories is not None and (feature.tokenizer != "value" or feature.width > _MAX_DENSE_CATEGORIES)


def _normalize_rows(blocks: Sequence[csr_array]) -> csr_array:
    """Concatenate `blocks` horizontally, and scale each row to an L1 norm of 1."""
    matrix = hstack(blocks, format="csr")
    return diags_array(1 / abs(matrix).sum(1).clip(_MIN_NORM)) @ matrix


def expand_vectors(values: Mapping[str, object]) -> dict[str, object]:
    """Replace each cell that holds a vector by the columns `name[0]`, `name[1]` and so on."""
    expanded: dict[str, object] = {}
    for name, cell in values.items():
        if not isinstance(cell, str) and (vector := parse_vector(cell)) is not None and len(vector):
            expanded |= {f"{name}[{index}]": value for index, value in enumerate(vector.tolist())}
        else:
            expanded[name] = cell
    return expanded


@dataclass
class NodeFeatureEncoder:
    """Maps rows to `NodeFeatures`. The count columns and the texts form one bag of words whose weights sum to 1."""

    features: list[Feature]
    count_columns: list[str]
    """Non-negative columns that are mostly 0, if there are at least `_MIN_COUNT_COLUMNS` of them."""
    vocabularies: dict[str, list[str]]
    """The words of each text column."""

    @classmethod
    def from_rows(cls, column_names: Sequence[str], rows: Sequence[Example]) -> "NodeFeatureEncoder":
        count_columns = [name for name in column_names if _is_count_column(FeatureColumn(name, rows))]
        encoder = cls([], count_columns if len(count_columns) >= _MIN_COUNT_COLUMNS else [], {})
        excluded = set(encoder.count_columns)
        for column in (FeatureColumn(name, rows) for name in column_names if name not in excluded):
            if _is_text_column(column):
                feature = Feature(column.name, tokenizer=_TEXT_TOKENIZER).fit_vocabulary(column)
                encoder.vocabularies[column.name] = feature.categories or []
                continue
            for feature in infer_features(column):
                is_categorical = feature.categories is not None and feature.tokenizer == "value"
                encoder.features.append(replace(feature, is_speculative=False) if is_categorical else feature)
        return encoder

    @classmethod
    def from_manifest(cls, manifest: NodeEncoderManifest) -> "NodeFeatureEncoder":
        features = list(map(Feature.from_manifest, manifest["features"]))
        return cls(features, manifest["count_columns"], manifest["vocabularies"])

    def to_manifest(self) -> NodeEncoderManifest:
        return {
            "features": [feature.to_manifest() for feature in self.features],
            "count_columns": self.count_columns,
            "vocabularies": self.vocabularies,
        }

    @cached_property
    def _text_features(self) -> list[Feature]:
        return [Feature(name, words, tokenizer=_TEXT_TOKENIZER) for name, words in self.vocabularies.items()]

    @cached_property
    def columns(self) -> list[str]:
        """The columns that describe a node. Identifiers alone do not, so such nodes still learn their own vectors."""
        if not (self.count_columns or self.vocabularies) and all(feature.is_speculative for feature in self.features):
            return []
        names = [*(feature.name for feature in self.features), *self.count_columns, *self.vocabularies]
        return list(dict.fromkeys(names))

    def encode_rows(self, rows: Sequence[Example]) -> NodeFeatures:
        columns = read_columns([*(feature.name for feature in self.features), *self.vocabularies], rows)
        dense = [feature.encode_dense(columns[feature.name]) for feature in self.features if not _is_sparse(feature)]
        counts = np.array([FeatureColumn(name, rows).parse_numbers() for name in self.count_columns], dtype=np.float32)
        bag_of_words = [csr_array(np.nan_to_num(counts.reshape(len(self.count_columns), len(rows)).T))]
        bag_of_words += [feature.encode_terms(columns[feature.name]) for feature in self._text_features]
        other_bags = [[feature.encode_terms(columns[feature.name])] for feature in filter(_is_sparse, self.features)]
        return NodeFeatures(
            np.concatenate([np.zeros((len(rows), 0)), *dense], axis=1, dtype=np.float32),
            csr_array(hstack(list(map(_normalize_rows, [bag_of_words, *other_bags])), format="csr"), dtype=np.float32),
        )
