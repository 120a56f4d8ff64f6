"""The `Task` of `classify`."""

from collections.abc import Collection, Sequence
from typing import cast

import torch

from foreknow.data.examples import Example, Examples
from foreknow.data.sources import Data
from foreknow.io.taxonomy import read_taxonomy
from foreknow.logic.rules.syntax import RuleSource
from foreknow.nn.base import Network
from foreknow.nn.factory import ClassifierSpec, create_classifier_network
from foreknow.serialization.state import ModelState
from foreknow.tasks.classification.config import ClassificationConfig
from foreknow.tasks.classification.dataset import build_classification_dataset
from foreknow.tasks.classification.manifest import ClassificationManifest
from foreknow.tasks.classification.model import ClassificationModel, restore_schema
from foreknow.tasks.classification.reading import read_class_examples
from foreknow.tasks.classification.schema import ClassificationSchema
from foreknow.tasks.supervised.dataset import SupervisedDataset
from foreknow.tasks.supervised.formatting import format_class_prediction
from foreknow.tasks.supervised.predictions import SupervisedPrediction
from foreknow.tasks.supervised.rule_inputs import encode_targets
from foreknow.tasks.supervised.task import SupervisedTask


class ClassificationTask(SupervisedTask[ClassificationConfig]):
    """Trains a text, table or image network, or a combination, according to the columns of the data."""

    manifest_type = ClassificationManifest
    model_class = ClassificationModel

    def open_examples(
        self, data: Data, input_names: Collection[str], label_columns: Collection[str], is_labelled: bool
    ) -> Examples:
        return read_class_examples(data, input_names, label_columns, is_labelled)

    def build_dataset(self, data: Examples, source: RuleSource, config: ClassificationConfig) -> SupervisedDataset:
        return build_classification_dataset(data, source, config)

    def read_label_parents(self, config: ClassificationConfig) -> dict[str, str]:
        return {} if config.labels is None else read_taxonomy(config.labels).parents

    def create_network(
        self, dataset: SupervisedDataset, examples: Sequence[Example], config: ClassificationConfig
    ) -> Network:
        schema = cast(ClassificationSchema, dataset.schema)
        spec = ClassifierSpec(
            label_names=schema.names,
            is_multilabel=schema.is_multilabel,
            text_columns=schema.text_columns,
            side_columns=schema.table_columns,
            rule_columns=schema.rule_columns,
            image_column=schema.image_column,
            encoder_name=config.encoder,
            facts=dataset.facts,
            taxonomy=dataset.taxonomy,
            seed=config.seed,
            has_text_option=bool(config.text),
            has_function=config.function is not None,
        )
        return create_classifier_network(spec, examples, encode_targets(schema, examples))

    def restore_model(self, state: ModelState[ClassificationManifest], device: torch.device) -> ClassificationModel:
        return ClassificationModel.from_state(state, restore_schema(state.manifest["schema"]), device)

    def format_prediction(self, prediction: SupervisedPrediction) -> str:
        return format_class_prediction(prediction)
