"""The types of the predictions of `classify` and `tag`."""

from typing import Any, NotRequired, TypedDict

import numpy as np

PROBABILITY_DIGITS = 6

type Label = Any
"""What a schema decodes: a class name, a list of labels or tags, or a dict with a class for each label column."""


class RankedLabel(TypedDict):
    """One of the most probable labels."""

    label: str
    probability: float


type Ranking = list[RankedLabel] | list[list[RankedLabel]] | dict[str, list[RankedLabel]]
"""The most probable labels of an example, of each of its tokens, or of each label column."""

type ExplanationEntry = dict[str, Any]
"""A change that rules made ("name", "position", "before", "after", "rules"), or a label's "edges" in a graph."""


class SupervisedPrediction(TypedDict):
    """The result for one example. For a row that fails or is skipped, "prediction" is None and "error" says why."""

    prediction: Label
    probability: NotRequired[float]
    """The probability of the entire prediction."""
    probabilities: NotRequired[list[float] | dict[str, float]]
    """The marginal probability of each predicted label or tag, if there are several."""
    top: NotRequired[Ranking]
    approximate: NotRequired[bool]
    """Whether inference was approximate. Present if rules tie the tokens of a document."""
    explanation: NotRequired[list[ExplanationEntry]]
    kept: NotRequired[dict[str, object]]
    """The input cells that `keep` names."""
    error: NotRequired[str]


def round_probabilities(probabilities: np.ndarray) -> list[float]:
    """Convert a vector of probabilities to floats with `PROBABILITY_DIGITS` decimal places."""
    return probabilities.astype(float).round(PROBABILITY_DIGITS).tolist()
