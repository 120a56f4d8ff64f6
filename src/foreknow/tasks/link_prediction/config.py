"""The options of `link`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from foreknow.data.options import define_option
from foreknow.data.sources import Knowledge
from foreknow.errors import DataError, format_option
from foreknow.tasks.config import GraphConfig


@dataclass(frozen=True, kw_only=True)
class LinkPredictionConfig(GraphConfig):
    """Predict the missing facts of a graph."""

    task_name: ClassVar[str] = "link"
    data_help: ClassVar[str] = "Facts: triples, a wide table, RDF or SQLite."
    prediction_options: ClassVar[tuple[str, ...]] = ("explain", "top")
    evaluation_options: ClassVar[tuple[str, ...]] = ("known",)

    rules: Knowledge = define_option(None, "First-order rules.", metavar="FILE", is_path=True)
    width: int | None = define_option(
        None, "The embedding size, which must be even; by default 512, or 128 above 200,000 entities.", minimum=2
    )
    penalty: float | None = define_option(None, "The weight of the N3 norm; by default 0.01 to 0.1.", above=0)
    scorer: Any = define_option(None, "A torch module that scores triples instead of ComplEx.", has_flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width and self.width % 2:
            raise DataError(
                f"{format_option('width')} counts real and imaginary parts, so it must be even, got {self.width}."
            )
