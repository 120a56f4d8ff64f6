"""The part of the stored form that `classify` and `tag` share."""

from typing import TypedDict

from foreknow.logic.rules.syntax import RuleSourceManifest
from foreknow.nn.manifest import NetworkManifest


class SupervisedManifest(TypedDict):
    """The stored form of a `SupervisedModel`. Each task's subclass adds the key "schema"."""

    network: NetworkManifest
    rules: RuleSourceManifest
    confidences: list[float]
    """The learned confidence of each `?:` rule, in order."""
    temperature: float
    required_rule_indices: list[int]
