"""The options that tasks share. Neither this module nor a task's own `config.py` imports torch."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from foreknow.data.options import Names, Options, define_option
from foreknow.data.sources import Data

MAX_SEED = 2**32 - 1
MAX_SAMPLE_COUNT = 64


@dataclass(frozen=True, kw_only=True)
class TaskConfig(Options):
    """The training options of a task. The first line of a subclass's docstring describes the task in `--help`."""

    task_name: ClassVar[str]
    data_help: ClassVar[str]
    """Describes the positional argument `DATA`."""
    prediction_options: ClassVar[tuple[str, ...]] = ()
    """The fields of `PredictionConfig` that the task's models support. Any other is refused."""
    evaluation_options: ClassVar[tuple[str, ...]] = ()
    """The fields of `EvaluationConfig` that the task's models support."""
    comparison_defaults: ClassVar[dict[str, str]] = {}
    """Defaults that differ in `compare`."""

    seed: int = define_option(0, "The random seed.", minimum=0, maximum=MAX_SEED)
    device: str | None = define_option(None, "A torch device, such as cpu or cuda; by default a GPU if there is one.")


@dataclass(frozen=True, kw_only=True)
class MinibatchConfig(TaskConfig):
    """The options of tasks that train with `training.trainer.Trainer`."""

    dev: Data = define_option(None, "Validation examples, in the format of DATA.", metavar="FILE")
    holdout: float = define_option(0.1, "The fraction of DATA to validate on if there is no dev.", minimum=0, below=1)
    epochs: float | None = define_option(None, "Passes over the examples; by default set from their count.", above=0)
    batch_size: int | None = define_option(None, "Examples per step; by default set from their count.", minimum=1)
    learning_rate: float | None = define_option(None, "The peak learning rate; by default the network's.", above=0)


@dataclass(frozen=True, kw_only=True)
class GraphConfig(MinibatchConfig):
    """The options of tasks that read facts."""

    facts: Data = define_option(None, "Triples, a wide table, RDF or SQLite.", metavar="FILE", is_repeatable=True)
    key: Names = define_option((), "The column that names each entity of a wide table of facts.", metavar="COLUMN")


@dataclass(frozen=True, kw_only=True)
class GeneratorConfig(MinibatchConfig):
    """The options of tasks that train a generator together with a learned constraint."""

    comparison_defaults: ClassVar[dict[str, str]] = {"method": "learned"}

    method: Literal["base", "learned", "binary", "reward", "fixed"] = define_option(
        "base", "How the constraint is fitted; base trains without one."
    )
    samples: int = define_option(4, "Samples per example for the constraint.", minimum=2, maximum=MAX_SAMPLE_COUNT)
    weight: float | None = define_option(None, "The weight of the constraint's loss; by default the task's.", above=0)


@dataclass(frozen=True, kw_only=True)
class PredictionConfig(Options):
    """The options of `Model.predict` and `Model.stream`. Each task supports those in its `prediction_options`."""

    explain: bool = define_option(False, "Add the rules or the evidence behind each prediction.")
    keep: Names = define_option((), "An input column to copy to the output.", metavar="COLUMN")
    top: int | None = define_option(None, "How many of the most probable answers to list.", minimum=1)
    min_probability: float | None = define_option(
        None, "Withhold labels that are less probable; in a taxonomy, stop at an ancestor.", minimum=0, maximum=1
    )
    keep_going: bool = define_option(False, "Report a row that fails as an error, and continue.")
    seed: int | None = define_option(None, "Sample with this seed instead of decoding greedily.", minimum=0)
    out: str | None = define_option(None, "The directory for generated images.", metavar="DIRECTORY")


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(Options):
    """The options of `Model.evaluate`. Each task supports those in its `evaluation_options`."""

    known: Data = define_option(None, "Further true facts to filter out of the rankings.", metavar="FILE")
    horizon: int | None = define_option(None, "How many steps ahead to score; by default as in training.", minimum=1)
