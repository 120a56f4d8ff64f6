"""The stored form of a `classify` model."""

from typing import TypedDict

from foreknow.tasks.supervised.class_schema import ClassSchemaManifest
from foreknow.tasks.supervised.manifest import SupervisedManifest


class ClassificationSchemaManifest(TypedDict):
    """The stored form of a `ClassificationSchema` or a `MultiOutputSchema`."""

    classes: ClassSchemaManifest
    input_names: list[str]
    text_columns: list[str]
    image_column: str | None
    rule_only_columns: list[str]
    rule_columns: list[str]
    choices: dict[str, list[str]]
    """The classes of each label column of a `MultiOutputSchema`. Empty for any other schema."""


class ClassificationManifest(SupervisedManifest):
    """The task's section of `model.json`."""

    schema: ClassificationSchemaManifest
