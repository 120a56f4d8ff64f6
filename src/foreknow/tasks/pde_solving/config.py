"""The options of `solve`."""

from dataclasses import dataclass
from typing import ClassVar

from foreknow.data.options import define_option
from foreknow.data.sources import Knowledge
from foreknow.tasks.config import TaskConfig


@dataclass(frozen=True, kw_only=True)
class PdeSolvingConfig(TaskConfig):
    """Solve differential equations, and infer their unknowns from measurements."""

    task_name: ClassVar[str] = "solve"
    data_help: ClassVar[str] = "Measurements: a long table, or a column for each sensor."

    equations: Knowledge = define_option(None, "Equations, conditions and a domain, in TOML.", metavar="FILE")
    seconds: float | None = define_option(
        None, "The time limit; by default a minute, and up to ten for a hard problem.", above=0
    )
    width: int | None = define_option(None, "Units in each hidden layer; by default set from the problem.", minimum=1)
    depth: int | None = define_option(None, "Hidden layers; by default set from the problem.", minimum=1)
    points: int | None = define_option(None, "Collocation points; by default set from the problem.", minimum=1)
