"""The options of `tag`."""

from dataclasses import dataclass
from typing import ClassVar

from foreknow.tasks.supervised.config import SupervisedConfig


@dataclass(frozen=True, kw_only=True)
class TaggingConfig(SupervisedConfig):
    """Tag tokens and spans, under rules."""

    task_name: ClassVar[str] = "tag"
    data_help: ClassVar[str] = "Tagged sentences: CoNLL, CoNLL-U, JSON Lines, or an annotation tool's export."
