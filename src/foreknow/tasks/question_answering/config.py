"""The options of `answer`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from foreknow.data.options import define_option, get_option_fields
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option
from foreknow.tasks.config import GraphConfig

MAX_HOP_COUNT = 6
_GRAFTNET_OPTIONS = ("entities", "passages", "embeddings")


@dataclass(frozen=True, kw_only=True)
class QuestionAnsweringConfig(GraphConfig):
    """Answer questions from facts and documents."""

    task_name: ClassVar[str] = "answer"
    data_help: ClassVar[str] = "Questions with their answers. Without them, questions are generated from the facts."
    prediction_options: ClassVar[tuple[str, ...]] = ("explain",)

    batch_size: int = define_option(32, "Questions per step.", minimum=1)
    documents: Data = define_option(
        None, "A directory, a table or JSON Lines of documents.", metavar="PATH", is_repeatable=True, is_path=True
    )
    encoder: str | None = define_option(None, "A Hugging Face name or directory; by default MiniLM-L6.")
    method: Literal["follow", "graftnet"] = define_option("follow", "Path following, or GRAFT-Net on a subgraph.")
    fusion: Literal["early", "late"] = define_option(
        "early", "early trains one network on facts and documents; late averages one network for each."
    )
    hops: int = define_option(3, "The length of the longest path to an answer.", minimum=1, maximum=MAX_HOP_COUNT)
    fact_dropout: float | None = define_option(
        None,
        "The fraction of facts hidden in each step; with documents 0.2 by default, or 0.5 if there are no questions.",
        minimum=0,
        below=1,
    )
    entities: int = define_option(100, "Entities that GRAFT-Net retrieves for each question.", minimum=1)
    passages: int = define_option(20, "Passages that GRAFT-Net retrieves for each question.", minimum=1)
    embeddings: str | None = define_option(
        None, "A link model whose vectors initialize GRAFT-Net's entity embeddings.", metavar="MODEL"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        option_fields = get_option_fields(type(self))
        for name in _GRAFTNET_OPTIONS:
            if self.method != "graftnet" and (value := getattr(self, name)) != option_fields[name].default:
                raise DataError(
                    f"{format_option(name, value)} applies only to GRAFT-Net, so it requires "
                    f"{format_option('method', 'graftnet')}."
                )
