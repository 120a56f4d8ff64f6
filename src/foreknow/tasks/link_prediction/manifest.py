"""The stored form of a `link` model.

"embeddings.safetensors" holds "entities", "relations", "self_loop_biases" and, under the prefix "scorer.", the weights
of a custom scorer. "validation.safetensors" holds the "triples" that rankings filter out, besides those of "graph".
"""

from typing import TypedDict

from foreknow.logic.rules.syntax import RuleSourceManifest

SCORER_PREFIX = "scorer."


class LinkPredictionManifest(TypedDict):
    has_custom_scorer: bool
    rules: RuleSourceManifest | None
    confidences: list[float]
    """One for each rule."""
