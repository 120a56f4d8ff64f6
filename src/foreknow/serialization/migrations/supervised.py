"""Format 1 to format 2 for `classify` and `tag`."""

from typing import Any

from foreknow.serialization.migrations.networks import migrate_network
from foreknow.serialization.migrations.rules import migrate_rule_source
from foreknow.serialization.state import JsonObject, ModelState


def migrate_class_schema(task: JsonObject) -> JsonObject:
    """Convert the "task" section of a `classify` or `nodes` model to a `ClassSchemaManifest`."""
    return {
        "names": task["names"],
        "label_columns": task["label_columns"],
        "is_multilabel": task["many"],
        "ancestors": task.get("above", {}),
        "parents": task.get("parents", {}),
    }


def _migrate_model(state: ModelState[Any], schema: JsonObject) -> None:
    """Replace the manifest with a `SupervisedManifest` that has the already migrated `schema`."""
    old_manifest = state.manifest
    state.report = old_manifest["model"].get("report", {})
    state.manifest = {
        "schema": schema,
        "network": migrate_network(state, old_manifest["network"]),
        "rules": migrate_rule_source(old_manifest["rules"]),
        "confidences": old_manifest["confidences"],
        "temperature": old_manifest["model"].get("temperature", 1.0),
        "required_rule_indices": old_manifest["model"].get("leans_on", []),
    }


def migrate_classify(state: ModelState[Any]) -> None:
    """Convert the manifest to a `ClassificationManifest`."""
    task = state.manifest["task"]
    schema = {
        "classes": migrate_class_schema(task),
        "input_names": task["inputs"],
        "text_columns": [task["text"], *task.get("more_text", [])] if task["text"] else [],
        "image_column": task.get("image"),
        "rule_only_columns": task.get("unread", []),
        "rule_columns": task.get("rule_columns", []),
        "choices": task.get("choices", {}),
    }
    _migrate_model(state, schema)


def migrate_tag(state: ModelState[Any]) -> None:
    """Convert the manifest to a `TaggingManifest`."""
    task = state.manifest["task"]
    schema = {
        "names": task["names"],
        "label_columns": task["label_columns"],
        "input_names": task["inputs"],
        "scheme": task["scheme"],
        "use_fine_tokens": task.get("fine", False),
        "tag_id_names": task.get("numbered", []),
        "text_column": task.get("text_column", "text"),
    }
    _migrate_model(state, schema)
