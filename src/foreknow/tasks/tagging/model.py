"""The model that `tag` trains."""

from foreknow.serialization.state import ModelState
from foreknow.tasks.supervised.model import SupervisedModel
from foreknow.tasks.tagging.config import TaggingConfig
from foreknow.tasks.tagging.manifest import TaggingManifest
from foreknow.tasks.tagging.predictions import TagPrediction
from foreknow.tasks.tagging.schema import TagSchema


class TaggingModel(SupervisedModel[TagPrediction]):
    """A tagger. It takes lists of tokens or raw texts, and for raw texts it also returns character spans."""

    config_class = TaggingConfig
    schema: TagSchema

    def to_state(self) -> ModelState[TaggingManifest]:
        manifest: TaggingManifest = {"schema": self.schema.to_manifest(), **self._build_shared_manifest()}
        return self._build_state(manifest)
