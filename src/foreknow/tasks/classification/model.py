"""The model that `classify` trains."""

from foreknow.serialization.state import ModelState
from foreknow.tasks.classification.config import ClassificationConfig
from foreknow.tasks.classification.manifest import ClassificationManifest, ClassificationSchemaManifest
from foreknow.tasks.classification.multi_output_schema import MultiOutputSchema
from foreknow.tasks.classification.schema import ClassificationSchema
from foreknow.tasks.supervised.model import SupervisedModel
from foreknow.tasks.supervised.predictions import SupervisedPrediction


class ClassificationModel(SupervisedModel[SupervisedPrediction]):
    """A classifier of texts, table rows or images.

    A "prediction" is a class name, a list of labels, or with several label columns a dict from column to class.

    Example:
        >>> import foreknow as fk
        >>> rows = [{"legs": 4, "labels": ["dog", "animal"]}, {"legs": 0, "labels": ["car"]}]
        >>> model = fk.train("classify", rows, rules="legs > 0 <-> animal\\ndog <-> animal\\ncar <-> not dog", epochs=1)
        >>> model.predict([{"legs": 2}])[0]["prediction"]
        ['animal', 'dog']
    """

    config_class = ClassificationConfig
    schema: ClassificationSchema

    def to_state(self) -> ModelState[ClassificationManifest]:
        schema = self.schema
        schema_manifest: ClassificationSchemaManifest = {
            "classes": schema.to_manifest(),
            "input_names": schema.input_names,
            "text_columns": schema.text_columns,
            "image_column": schema.image_column,
            "rule_only_columns": schema.rule_only_columns,
            "rule_columns": schema.rule_columns,
            "choices": schema.choices if isinstance(schema, MultiOutputSchema) else {},
        }
        manifest: ClassificationManifest = {"schema": schema_manifest, **self._build_shared_manifest()}
        return self._build_state(manifest)


def restore_schema(manifest: ClassificationSchemaManifest) -> ClassificationSchema:
    """Rebuild the schema that `ClassificationModel.to_state` stored."""
    classes = manifest["classes"]
    schema = ClassificationSchema(
        names=classes["names"],
        label_columns=classes["label_columns"],
        is_multilabel=classes["is_multilabel"],
        ancestors=classes["ancestors"],
        parents=classes["parents"],
        input_names=manifest["input_names"],
        text_columns=manifest["text_columns"],
        image_column=manifest["image_column"],
        rule_only_columns=manifest["rule_only_columns"],
        rule_columns=manifest["rule_columns"],
    )
    return MultiOutputSchema.from_choices(schema, manifest["choices"]) if manifest["choices"] else schema
