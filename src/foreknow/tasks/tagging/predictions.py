"""The predictions of `tag`, and their plain output."""

from collections.abc import Iterator
from typing import NotRequired, TypedDict

from foreknow.errors import format_truncated
from foreknow.report.text import format_change
from foreknow.tasks.supervised.formatting import format_prediction_row
from foreknow.tasks.supervised.predictions import ExplanationEntry, SupervisedPrediction


class PredictedSpan(TypedDict):
    """A labelled span of raw text, `text[start:end]`."""

    start: int
    end: int
    label: str
    text: str
    probability: float


class TagPrediction(SupervisedPrediction):
    """The result for one sentence. "prediction" has a tag for each token, in the scheme of the training data."""

    tokens: NotRequired[list[str]]
    spans: NotRequired[list[PredictedSpan]]
    """Present if the input is raw text and the tags form spans."""


def _is_prefix_repair(change: ExplanationEntry) -> bool:
    """Return whether only the tag scheme caused the change, and only by replacing a tag's prefix with B."""
    return change["after"] == f"B{change['before'][1:]}" and not any(rule["line"] for rule in change["rules"])


def _iterate_explanation_lines(tokens: list[str], tags: list[str], changes: list[ExplanationEntry]) -> Iterator[str]:
    repaired_tokens = [
        repr(tokens[change["position"]])
        for change in changes
        if _is_prefix_repair(change) and tags[change["position"]] == change["after"]
    ]
    if repaired_tokens:
        yield f"  The tag scheme made I- into B- at {format_truncated(repaired_tokens)}."
    for change in changes:
        if not _is_prefix_repair(change):
            subject = f"{tokens[change['position']]!r} at {change['position']}"
            yield from format_change(subject, change["before"], change["after"], change["rules"])


def format_tag_prediction(prediction: TagPrediction) -> str:
    """Return the sentence with `token/TAG` for each tag other than O, followed by the lines of any explanation."""
    tokens = prediction.get("tokens", [])
    tags = prediction["prediction"] or []
    sentence = " ".join(token if tag == "O" else f"{token}/{tag}" for token, tag in zip(tokens, tags))
    explanation = _iterate_explanation_lines(tokens, tags, prediction.get("explanation", []))
    return "\n".join([format_prediction_row(prediction, [sentence]), *explanation])
