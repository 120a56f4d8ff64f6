"""The `Task` of `tag`."""

from collections.abc import Collection, Sequence

import torch

from foreknow.data.examples import Example, Examples
from foreknow.data.sources import Data
from foreknow.logic.rules.syntax import RuleSource
from foreknow.nn.base import Network
from foreknow.nn.encoder import DEFAULT_ENCODER
from foreknow.nn.text import TextNetwork
from foreknow.serialization.state import ModelState
from foreknow.tasks.supervised.dataset import SupervisedDataset
from foreknow.tasks.supervised.task import SupervisedTask
from foreknow.tasks.tagging.config import TaggingConfig
from foreknow.tasks.tagging.dataset import read_tagged_examples
from foreknow.tasks.tagging.manifest import TaggingManifest
from foreknow.tasks.tagging.model import TaggingModel
from foreknow.tasks.tagging.predictions import TagPrediction, format_tag_prediction
from foreknow.tasks.tagging.schema import TagSchema


class TaggingTask(SupervisedTask[TaggingConfig]):
    """Fine-tunes a text encoder with a linear layer on each token."""

    manifest_type = TaggingManifest
    model_class = TaggingModel

    def open_examples(
        self, data: Data, input_names: Collection[str], label_columns: Collection[str], is_labelled: bool
    ) -> Examples:
        return read_tagged_examples(data, input_names, label_columns, is_labelled)

    def build_dataset(self, data: Examples, source: RuleSource, config: TaggingConfig) -> SupervisedDataset:
        return SupervisedDataset.from_rows(TagSchema.from_examples(data, config), source, data)

    def create_network(self, dataset: SupervisedDataset, examples: Sequence[Example], config: TaggingConfig) -> Network:
        return TextNetwork(config.encoder or DEFAULT_ENCODER, "tokens", True, len(dataset.schema.names))

    def restore_model(self, state: ModelState[TaggingManifest], device: torch.device) -> TaggingModel:
        return TaggingModel.from_state(state, TagSchema.from_manifest(state.manifest["schema"]), device)

    def format_prediction(self, prediction: TagPrediction) -> str:
        return format_tag_prediction(prediction)
