"""The inputs and outputs of a tagger."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, cast

import numpy as np

from foreknow.data import schemes
from foreknow.data.examples import Example, Examples
from foreknow.data.outputs import IGNORE_INDEX, Tags
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option
from foreknow.logic.rules.spans import SPACE_INPUT
from foreknow.logic.rules.syntax import RuleSource
from foreknow.tasks.supervised.class_schema import MIN_CLASS_COUNT
from foreknow.tasks.supervised.documents import LIST_POSITION_INPUT, group_documents
from foreknow.tasks.supervised.predictions import (
    PROBABILITY_DIGITS,
    Label,
    Ranking,
    SupervisedPrediction,
    round_probabilities,
)
from foreknow.tasks.supervised.schema import ExampleSchema, MatchCounts, rank_names
from foreknow.tasks.tagging.config import TaggingConfig
from foreknow.tasks.tagging.dataset import TAG_ID_NAMES_KEY, TextConventions, decode_tag_ids, read_tagged_examples
from foreknow.tasks.tagging.lists import find_list_positions
from foreknow.tasks.tagging.manifest import TagSchemaManifest
from foreknow.tasks.tagging.predictions import PredictedSpan, TagPrediction
from foreknow.tasks.tagging.span_tags import FINE_TOKENS_KEY, OFFSETS_KEY, TEXT_COLUMN_KEY

_PLAIN_SCHEME = "plain"
"""The scheme of tags that form no spans, such as parts of speech."""


def _quote_string(text: str) -> str:
    return '"' + text.replace('"', '\\"') + '"'


def _get_tag_id_names(data: Examples, classes: Sequence[str]) -> list[str]:
    """Return the names of tags that the data gives as integer ids. `classes` takes precedence over the file's."""
    if TAG_ID_NAMES_KEY not in data.declared_values:
        return []
    if not any(tag.isdecimal() for example in data for tag in example.values["tags"][:1]):
        return list(data.declared_values[TAG_ID_NAMES_KEY])
    if not classes:
        raise DataError(
            f"{data.name} has numbers for tags, and no names for them. Put the data set's dataset_info.json beside "
            f"it, or give the names in order with {format_option('classes')}, such as O, B-PER, I-PER."
        )
    return list(classes)


@dataclass(kw_only=True)
class TagSchema(ExampleSchema):
    """A tag for each token. Span tags are BIO internally, and are converted from and to the data's scheme.

    Attributes:
        scheme: The tag scheme of the training data, such as "BIO", "BIOES" or "plain".
        use_fine_tokens: Whether raw text is tokenized by `split_fine_tokens`, as it was in training.
        tag_id_names: The names of tags that files give as integer ids.
        text_column: The field that held the text in the training export.
    """

    scheme: str
    use_fine_tokens: bool = False
    tag_id_names: list[str] = field(default_factory=list)
    text_column: str = "text"

    @classmethod
    def from_examples(cls, data: Examples, config: TaggingConfig) -> Self:
        """Infer the tags and their scheme from training examples."""
        (text_column,) = data.declared_values.get(TEXT_COLUMN_KEY, ["text"])
        if TEXT_COLUMN_KEY in data.declared_values and list(config.text) not in ([], [text_column]):
            raise DataError(
                f"{data.name}: the spans refer to the field {text_column!r}, but {format_option('text')} is "
                f"{', '.join(map(repr, config.text))}."
            )
        tag_id_names = _get_tag_id_names(data, config.classes)
        sequences = [decode_tag_ids(example.values["tags"], tag_id_names, example.source_location) for example in data]
        sequences.append(list(config.classes))
        scheme = schemes.detect_scheme(sequences)
        names = sorted({tag for tags in sequences for tag in tags}.difference(schemes.UNKNOWN_TAGS))
        if scheme != _PLAIN_SCHEME:
            for example, tags in zip(data, sequences):
                if invalid_tags := [tag for tag in tags if not schemes.is_span_tag(tag)]:
                    raise DataError(
                        f"{example.source_location}: {invalid_tags[0]!r} is not a tag of the {scheme} scheme, such as "
                        "O or I-PER."
                    )
            span_types = sorted({span_type for tag in names for _, _, span_type in schemes.extract_spans([tag])})
            names = ["O", *(f"{prefix}-{span_type}" for span_type in span_types for prefix in "BI")]
        if len(names) < MIN_CLASS_COUNT:
            raise DataError(
                f"{data.name} has fewer than two different tags. Label more examples, or name the tags with "
                f"{format_option('classes')}."
            )
        input_names = ["word", "text", LIST_POSITION_INPUT, *(name for name in data.columns if name != "tags")]
        return cls(
            names=names,
            label_columns=list(config.label),
            input_names=list(dict.fromkeys(input_names)),
            scheme=scheme,
            use_fine_tokens=FINE_TOKENS_KEY in data.declared_values,
            tag_id_names=tag_id_names,
            text_column=text_column,
        )

    @classmethod
    def from_manifest(cls, manifest: TagSchemaManifest) -> Self:
        return cls(
            names=manifest["names"],
            label_columns=manifest["label_columns"],
            input_names=manifest["input_names"],
            scheme=manifest["scheme"],
            use_fine_tokens=manifest["use_fine_tokens"],
            tag_id_names=manifest["tag_id_names"],
            text_column=manifest["text_column"],
        )

    def to_manifest(self) -> TagSchemaManifest:
        return {
            "names": self.names,
            "label_columns": self.label_columns,
            "input_names": self.input_names,
            "scheme": self.scheme,
            "use_fine_tokens": self.use_fine_tokens,
            "tag_id_names": self.tag_id_names,
            "text_column": self.text_column,
        }

    @cached_property
    def outputs(self) -> Tags:
        return Tags(self.names)

    @property
    def has_spans(self) -> bool:
        return self.scheme != _PLAIN_SCHEME

    @property
    def metric_name(self) -> str:
        return "f1" if self.has_spans else "accuracy"

    @cached_property
    def _tag_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def read_examples(self, data: Data, is_labelled: bool) -> Examples:
        conventions = TextConventions(self.names, self.use_fine_tokens, self.text_column)
        return read_tagged_examples(data, self.input_names, self.label_columns, is_labelled, conventions)

    def extend_rule_source(self, source: RuleSource) -> RuleSource:
        """Add the BIO constraints: an I- tag follows a B- or I- tag of the same type."""
        span_tags = list(map(_quote_string, self.names[1:])) if self.has_spans else []
        constraints = (
            f"forall i: tag[i] = {inside} -> tag[i-1] in ({begin}, {inside})"
            for begin, inside in zip(span_tags[::2], span_tags[1::2])
        )
        return replace(source, scheme="\n".join(constraints))

    def derive_input(self, name: str, examples: Sequence[Example]) -> list[object] | None:
        if name == LIST_POSITION_INPUT:
            return [
                positions
                for index, document in enumerate(group_documents(examples))
                for positions in find_list_positions([example.values["tokens"] for example in document], index)
            ]
        if name == SPACE_INPUT:
            return [example.values.get(SPACE_INPUT) or [" "] * len(example.values["tokens"]) for example in examples]
        if name == "text":
            return [example.values.get("text") or self.format_example(example) for example in examples]
        return [example.values["tokens"] for example in examples] if name == "word" else None

    def format_example(self, example: Example) -> str:
        return " ".join(example.values["tokens"])

    def get_label(self, example: Example) -> Label:
        tags = decode_tag_ids(example.values["tags"], self.tag_id_names, example.source_location)
        return None if all(tag in schemes.UNKNOWN_TAGS for tag in tags) else schemes.to_bio(tags, self.scheme)

    def encode_target(self, example: Example) -> np.ndarray:
        tags = self.get_label(example) or [""] * len(example.values["tokens"])
        return np.array([self._tag_indices.get(tag, IGNORE_INDEX) for tag in tags], dtype=int)

    def decode_mode(self, mode: np.ndarray) -> list[str]:
        return [self.names[index] for index in mode.tolist() if index != IGNORE_INDEX]

    def build_prediction(self, example: Example, mode: np.ndarray, marginals: np.ndarray) -> TagPrediction:
        tags = self.decode_mode(mode)
        return {
            "prediction": schemes.convert_tags(tags, self.scheme),
            "tokens": example.values["tokens"],
            "probabilities": round_probabilities(marginals[np.arange(len(tags)), mode[: len(tags)]]),
        }

    def add_spans(
        self,
        prediction: SupervisedPrediction,
        example: Example,
        mode: np.ndarray,
        compute_span_probabilities: Callable[[], np.ndarray],
    ) -> None:
        if not self.has_spans or OFFSETS_KEY not in example.values:
            return
        offsets = example.values[OFFSETS_KEY]
        spans: list[PredictedSpan] = []
        for first_token, stop_token, label in schemes.extract_spans(self.decode_mode(mode)):
            start, _ = offsets[first_token]
            _, end = offsets[stop_token - 1]
            text = example.values["text"][start:end]
            probability = round(float(compute_span_probabilities()[first_token]), PROBABILITY_DIGITS)
            spans.append({"start": start, "end": end, "label": label, "text": text, "probability": probability})
        cast(TagPrediction, prediction)["spans"] = spans

    def apply_min_probability(
        self, prediction: SupervisedPrediction, marginals: np.ndarray, min_probability: float
    ) -> None:
        tag_prediction = cast(TagPrediction, prediction)
        if "spans" not in tag_prediction:
            raise DataError(f"For tags, {format_option('min_probability')} filters spans, which only raw text has.")
        tag_prediction["spans"] = [span for span in tag_prediction["spans"] if span["probability"] >= min_probability]

    def rank_labels(self, marginals: np.ndarray, count: int) -> Ranking:
        """Return a ranking for each token. The marginals of padding are 0."""
        return [rank_names(self.names, row, count) for row in marginals if row.any()]

    def count_matches(self, example: Example, predicted: Label) -> MatchCounts:
        """Count spans, or tokens if there are none. Predicted spans that cover an unknown tag are ignored."""
        tags = self.get_label(example)
        is_known = [tag not in schemes.UNKNOWN_TAGS for tag in tags]
        if not self.has_spans:
            correct_count = sum(tag == predicted_tag for tag, predicted_tag in zip(tags, predicted))
            return MatchCounts(correct_count, sum(is_known), sum(is_known))
        target_spans = set(schemes.extract_spans(tags))
        predicted_spans = {
            (start, stop, label) for start, stop, label in schemes.extract_spans(predicted) if all(is_known[start:stop])
        }
        return MatchCounts(len(target_spans & predicted_spans), len(predicted_spans), len(target_spans))

    def compute_extra_metrics(self, examples: Sequence[Example], predicted: Sequence[Label]) -> dict[str, float]:
        is_correct = [
            tag == predicted_tag
            for example, predicted_tags in zip(examples, predicted)
            for tag, predicted_tag in zip(self.get_label(example), predicted_tags)
            if tag not in schemes.UNKNOWN_TAGS
        ]
        return {"accuracy": float(np.mean(is_correct))}
