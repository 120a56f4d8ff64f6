"""The options of `classify`."""

from dataclasses import dataclass
from typing import ClassVar

from foreknow.data.options import Names, define_option
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option
from foreknow.tasks.config import GraphConfig
from foreknow.tasks.supervised.config import SupervisedConfig


@dataclass(frozen=True, kw_only=True)
class ClassificationConfig(SupervisedConfig, GraphConfig):
    """Classify texts, table rows or images, under rules, a taxonomy or a concept graph."""

    task_name: ClassVar[str] = "classify"
    data_help: ClassVar[str] = "Labelled examples: a table, JSON Lines, ARFF, or a directory of images for each class."

    labels: Data = define_option(None, "A taxonomy of the labels, with optional descriptions.", metavar="FILE")
    is_a: Names = define_option((), "A relation of the facts to turn into hard rules.", metavar="RELATION")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels is not None and (len(self.label) > 1 or self.classes):
            raise DataError(
                f"{format_option('labels')} gives the labels of one column, so it cannot be combined with "
                f"{format_option('classes')} or with several columns in {format_option('label')}."
            )
        for name, names in (("is_a", self.is_a), ("key", self.key)):
            if names and self.facts is None:
                raise DataError(
                    f"{format_option(name)} describes a graph. Give the graph with {format_option('facts')}."
                )
