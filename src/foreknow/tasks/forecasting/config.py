"""The options of `forecast`."""

from dataclasses import dataclass
from typing import ClassVar

from foreknow.data.options import define_option
from foreknow.data.sources import Data, Knowledge
from foreknow.tasks.config import TaskConfig

MAX_HORIZON = 1000


@dataclass(frozen=True, kw_only=True)
class ForecastingConfig(TaskConfig):
    """Forecast measurements over time, with partly known equations."""

    task_name: ClassVar[str] = "forecast"
    data_help: ClassVar[str] = "Measurements: a table with a column of times."
    prediction_options: ClassVar[tuple[str, ...]] = ("explain",)
    evaluation_options: ClassVar[tuple[str, ...]] = ("horizon",)

    equations: Knowledge = define_option(None, "Equations in TOML, with ? for what is unknown.", metavar="FILE")
    time: str | None = define_option(None, "The column of times; by default found by its name.", metavar="COLUMN")
    dev: Data = define_option(None, "Validation measurements; by default the end of DATA.", metavar="FILE")
    horizon: int | None = define_option(
        None, "How many steps ahead to score; by default about one period.", minimum=1, maximum=MAX_HORIZON
    )
    nodes: int | None = define_option(None, "Grid points on each axis of a PDE.", minimum=1)
