"""A group of network inputs that is computed from one column."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import ndtr, ndtri

from foreknow.nn.features.parsing import TOKENIZERS, FeatureColumn, extract_date_part
from foreknow.nn.manifest import FeatureManifest

MAX_STANDARD_SCORE = 5.0
_MAX_RANGE_TO_SPREAD = 8.0
_NORMAL_SCORE_GRID = np.linspace(-3, 3, 49)
_MIN_TERM_COUNT = 2


@dataclass
class Feature:
    """Either terms (`categories` is a list), or numbers that are standardized by `mean` and `scale`."""

    name: str
    """The name of the column."""
    categories: list[str] | None = None
    """The vocabulary of the terms that `tokenizer` gives."""
    mean: float | list[float] = 0.0
    scale: float | list[float] = 1.0
    has_missing_indicator: bool = False
    """Whether a further input flags missing values."""
    tokenizer: str = "value"
    date_format: str | None = None
    part: str | None = None
    """A component of a date, or "embedded_number"."""
    value_count: int = 1
    """The numbers in each cell: the length of a vector, or of a one-hot date component."""
    quantiles: list[float] = field(default_factory=list)
    normal_scores: list[float] = field(default_factory=list)
    """For a skewed or heavy-tailed column, a further input interpolates these values between `quantiles`."""
    is_speculative: bool = False
    """Whether this feature is usually noise, such as a weekday or the words of an address."""

    @property
    def width(self) -> int:
        if self.categories is not None:
            return len(self.categories)
        return self.value_count + bool(self.quantiles) + self.has_missing_indicator

    @cached_property
    def _term_indices(self) -> dict[str, int]:
        return {term: index for index, term in enumerate(self.categories or ())}

    def to_manifest(self) -> FeatureManifest:
        return {
            "column": self.name,
            "vocabulary": self.categories,
            "tokenizer": self.tokenizer,
            "mean": self.mean,
            "scale": self.scale,
            "has_missing_indicator": self.has_missing_indicator,
            "date_format": self.date_format,
            "part": self.part,
            "value_count": self.value_count,
            "quantiles": self.quantiles,
            "normal_scores": self.normal_scores,
            "is_speculative": self.is_speculative,
        }

    @classmethod
    def from_manifest(cls, manifest: FeatureManifest) -> Self:
        return cls(
            name=manifest["column"],
            categories=manifest["vocabulary"],
            tokenizer=manifest["tokenizer"],
            mean=manifest["mean"],
            scale=manifest["scale"],
            has_missing_indicator=manifest["has_missing_indicator"],
            date_format=manifest["date_format"],
            part=manifest["part"],
            value_count=manifest["value_count"],
            quantiles=manifest["quantiles"],
            normal_scores=manifest["normal_scores"],
            is_speculative=manifest["is_speculative"],
        )

    def read_values(self, column: FeatureColumn) -> np.ndarray:
        """Return the unscaled numbers `(rows, value_count)`, with NaN for missing values."""
        if self.date_format:
            return extract_date_part(column.parse_dates(self.date_format), str(self.part))
        if self.part == "embedded_number":
            return column.parse_embedded_numbers()[:, None]
        return column.parse_vectors(self.value_count) if self.value_count > 1 else column.parse_numbers()[:, None]

    def fit_scaling(self, column: FeatureColumn) -> Self:
        """Return this feature with the scaling that suits the values in `column`."""
        values = self.read_values(column)
        feature = replace(self, has_missing_indicator=not np.isfinite(values).all())
        if values.shape[1] > 1 and self.date_format:
            return replace(feature, value_count=values.shape[1], scale=0.5)
        if values.shape[1] > 1:
            ranges = [_fit_standardization(component) for component in values.T]
            return replace(feature, mean=[mean for mean, _, _ in ranges], scale=[scale for _, scale, _ in ranges])
        mean, scale, has_long_tail = _fit_standardization(values[:, 0])
        if not has_long_tail:
            return replace(feature, mean=mean, scale=scale)
        ordered = np.sort(values[np.isfinite(values)])
        quantiles = np.unique(np.quantile(ordered, ndtr(_NORMAL_SCORE_GRID), method="nearest"))
        mid_ranks = (np.searchsorted(ordered, quantiles) + np.searchsorted(ordered, quantiles, "right")) / 2
        normal_scores = ndtri(mid_ranks / len(ordered))
        return replace(
            feature, mean=mean, scale=scale, quantiles=quantiles.tolist(), normal_scores=normal_scores.tolist()
        )

    def fit_vocabulary(self, column: FeatureColumn, min_count: int = _MIN_TERM_COUNT) -> Self:
        """Return this feature with the terms that occur in at least `min_count` cells of `column`."""
        counts = Counter(term for terms in map(TOKENIZERS[self.tokenizer], column.cells) for term in terms)
        return replace(self, categories=sorted(term for term, count in counts.items() if count >= min_count))

    def encode_terms(self, column: FeatureColumn) -> sparse.csr_array:
        """Return the weights `(rows, width)` of the terms in the vocabulary. Other terms are left out."""
        indices: list[int] = []
        weights: list[float] = []
        row_offsets = [0]
        for terms in map(TOKENIZERS[self.tokenizer], column.cells):
            for term, weight in terms.items():
                if term in self._term_indices:
                    indices.append(self._term_indices[term])
                    weights.append(weight)
            row_offsets.append(len(indices))
        return sparse.csr_array((weights, indices, row_offsets), (len(column.cells), self.width), dtype=np.float32)

    def encode_dense(self, column: FeatureColumn) -> np.ndarray:
        """Return `(rows, width)`. A missing number is 0, which is the mean."""
        if self.categories is not None:
            return self.encode_terms(column).toarray()
        values = self.read_values(column)
        with np.errstate(over="ignore"):
            inputs = [((values - self.mean) / self.scale).clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)]
        if self.quantiles:
            inputs.append(np.interp(values, self.quantiles, self.normal_scores))
        if self.has_missing_indicator:
            inputs.append(np.isnan(values).any(axis=1, keepdims=True))
        return np.nan_to_num(np.concatenate(inputs, axis=1), copy=False)


def _fit_standardization(values: np.ndarray) -> tuple[float, float, bool]:
    """Return `(mean, scale, has_long_tail)`. The mean and scale are those of the values that are not outliers.

    The spread is the shortest interval that holds half of the distinct values, so neither outliers nor one frequent
    value, such as 0 or a code for "unknown", can distort it.
    """
    values = values[np.isfinite(values)]
    distinct = np.unique(values)
    if len(distinct) < 2:
        return float(distinct.sum()), 1.0, False
    half = len(distinct) // 2
    widths = distinct[half:] - distinct[: len(distinct) - half]
    start = int(widths.argmin())
    center = distinct[start] + widths[start] / 2
    has_long_tail = bool(np.ptp(distinct) > _MAX_RANGE_TO_SPREAD * widths[start])
    if has_long_tail:
        values = values[np.abs(values - center) <= _MAX_RANGE_TO_SPREAD / 2 * widths[start]]
    value_range = np.ptp(values)
    deviation = (values / value_range).std() * value_range  # Squaring the values themselves could overflow.
    # A rare 1 in a column of 0s is not an outlier, so the scale is at least a fraction of the range.
    return float(values.mean()), float(max(deviation, value_range / MAX_STANDARD_SCORE)), has_long_tail
