"""The stored form of a `tag` model."""

from typing import TypedDict

from foreknow.tasks.supervised.manifest import SupervisedManifest


class TagSchemaManifest(TypedDict):
    """The stored form of a `TagSchema`."""

    names: list[str]
    label_columns: list[str]
    input_names: list[str]
    scheme: str
    use_fine_tokens: bool
    tag_id_names: list[str]
    text_column: str


class TaggingManifest(SupervisedManifest):
    """The task's section of `model.json`."""

    schema: TagSchemaManifest
