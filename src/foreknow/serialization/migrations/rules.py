"""Format 1 to format 2 for the rule source that several tasks store."""

from collections.abc import Mapping
from typing import Any

from foreknow.serialization.state import JsonObject


def migrate_rule_source(old: Mapping[str, Any]) -> JsonObject:
    """Return a `RuleSourceManifest`. Early format 1 models lack the keys "parents" and "choices"."""
    return {
        "text": old["text"],
        "name": old["name"],
        "lists": {name: list(words) for name, words in old["lists"].items()},
        "scheme": old["scheme"],
        "parents": dict(old.get("parents", {})),
        "choices": {name: list(values) for name, values in old.get("choices", {}).items()},
    }
