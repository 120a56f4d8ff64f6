"""The two classes that every task implements: `Task` trains and restores, and `Model` predicts."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from foreknow.data.options import Options, get_option_fields
from foreknow.data.sources import Data, Knowledge, PathLike
from foreknow.errors import DataError, ModelError, format_option
from foreknow.evaluation.comparison import Experiment
from foreknow.evaluation.metrics import Metrics
from foreknow.io.options import OPTION_NAMES, accept_read_options
from foreknow.runtime.devices import choose_device
from foreknow.runtime.threads import register_fork_handler
from foreknow.serialization.directory import read_directory
from foreknow.serialization.state import JsonObject, ModelState, Report
from foreknow.serialization.store import read_state, write_state
from foreknow.tasks.config import EvaluationConfig, PredictionConfig, TaskConfig
from foreknow.tasks.registry import TASKS, get_task
from foreknow.training.context import TrainingContext

_LOADING_LOCK = threading.RLock()
"""transformers changes global settings while it builds a model."""

type Prediction = Mapping[str, object]
"""Each task declares its own as a `TypedDict` with at least the key "prediction"."""


class Model[P: Prediction](ABC):
    """A trained model of any task, as `train` and `load` return it.

    A subclass sets `config_class` and `report`, and implements `generate_predictions`, `compute_metrics` and
    `to_state`.

    Attributes:
        report: What training found, such as learned confidences and validation scores, as JSON values.

    Example:
        >>> import foreknow as fk
        >>> rows = [{"age": age, "label": "adult" if age >= 18 else "minor"} for age in range(40)]
        >>> model = fk.train("classify", rows, rules='age < 18 <-> label = "minor"', epochs=1)
        >>> model.predict([{"age": 12}])[0]["prediction"]
        'minor'
    """

    config_class: ClassVar[type[TaskConfig]]
    report: Report

    @abstractmethod
    def generate_predictions(self, data: Data, config: PredictionConfig) -> Iterator[P]:
        """Yield one prediction for each example, in order, in memory that does not grow with the input."""

    @abstractmethod
    def compute_metrics(self, data: Data, config: EvaluationConfig) -> Metrics:
        """Score the model on labelled examples."""

    @abstractmethod
    def to_state(self) -> ModelState[Any]:
        """Return everything that `Task.restore_model` needs to rebuild this model."""

    @property
    def task_name(self) -> str:
        """The name that `train` takes for this model's task."""
        return self.config_class.task_name

    def with_rules(self, rules: Knowledge) -> Self:
        """Return the same network under other rules, given as a path or as text."""
        raise DataError(f"A model of the task {self.task_name!r} does not support {format_option('rules')}.")

    @accept_read_options
    def stream(self, data: Data, explain: bool = False, rules: Knowledge = None, **options: Any) -> Iterator[P]:
        """Yield the results of `predict` one at a time, so that memory does not grow with the input."""
        config = self._parse_options(
            PredictionConfig, options | {"explain": explain}, self.config_class.prediction_options
        )
        return (self if rules is None else self.with_rules(rules)).generate_predictions(data, config)

    def predict(self, data: Data, explain: bool = False, rules: Knowledge = None, **options: Any) -> list[P]:
        """Predict for each example.

        Args:
            data: A path, a DataFrame, or a list of dicts or texts.
            explain: Whether to add the rules or the evidence behind each prediction.
            rules: Rules to use instead of the model's own.
            options: `keep`, `top`, `min_probability`, `keep_going`, `seed` or `out`, where the task supports them, and
                the read options `encoding`, `sheet`, `decimal` and `date_order`.

        Returns:
            One dict for each example, in order, with the result under "prediction".

        Raises:
            DataError: If the task does not support one of the options.
        """
        return list(self.stream(data, explain, rules, **options))

    @accept_read_options
    def evaluate(self, data: Data, rules: Knowledge = None, **options: Any) -> Metrics:
        """Score the model on labelled examples.

        Args:
            data: Examples in the format of the training data.
            rules: Rules to use instead of the model's own.
            options: `known` or `horizon`, where the task supports them, and the read options.

        Returns:
            The task's metrics by name, and the number of examples under "examples". If the model has rules,
            "without_rules" holds the metrics of its network alone.
        """
        config = self._parse_options(EvaluationConfig, options, self.config_class.evaluation_options)
        return (self if rules is None else self.with_rules(rules)).compute_metrics(data, config)

    def save(self, path: PathLike) -> None:
        """Write a self-contained model directory. A model that is already at `path` stays whole until this one is."""
        write_state(path, self.task_name, self.to_state())

    def _parse_options[C: Options](
        self, options_class: type[C], options: Mapping[str, Any], supported: tuple[str, ...]
    ) -> C:
        config = options_class.from_options(options, f"the task {self.task_name!r}", ("rules", *OPTION_NAMES))
        for name, option_field in get_option_fields(options_class).items():
            value = getattr(config, name)
            is_default = value is None if option_field.default is None else value == option_field.default
            if name not in supported and not is_default:
                raise DataError(f"A model of the task {self.task_name!r} does not support {format_option(name)}.")
        return config


class Task[Config: TaskConfig, Dataset, M: Model[Any]](ABC):
    """How one kind of model is trained, restored and printed. Instances hold no state."""

    manifest_type: ClassVar[type]
    """The `TypedDict` of `ModelState.manifest`, against which a stored model is validated."""
    is_distributed: ClassVar[bool] = True
    """Whether `fit_model` divides its work among processes. Otherwise only rank zero runs it."""

    @abstractmethod
    def load_dataset(self, data: Data, config: Config) -> Dataset:
        """Read and check the examples and the knowledge."""

    @abstractmethod
    def fit_model(self, dataset: Dataset, config: Config, context: TrainingContext) -> M:
        """Train a model. The caller has seeded torch with `config.seed`, and saves the result."""

    @abstractmethod
    def restore_model(self, state: ModelState[Any], device: torch.device) -> M:
        """Rebuild a model from what its `to_state` returned."""

    @abstractmethod
    def format_prediction(self, prediction: Any) -> str:
        """Return the command line's plain output for one prediction. `report.text` has the building blocks."""

    def format_report(self, report: Report) -> str:
        """Return what the command line prints after training, if anything."""
        return ""

    def build_experiment(self, data: Data, test: Data, config: Config) -> Experiment[Any]:
        """Read the data for `compare`. If `test` is None, `evaluation.splits.TEST_FRACTION` of `data` is held out."""
        raise DataError(f"The task {config.task_name!r} has no baseline without knowledge to compare with.")


def load_model(path: PathLike, device: str | None) -> Model[Any]:
    """Open the model directory at `path` with the task that it names."""
    torch_device = choose_device(device)
    register_fork_handler()

    def restore_model(root: JsonObject, directory: Path) -> Model[Any]:
        if (name := root["task"]["name"]) not in TASKS:
            raise ModelError(f"{path} holds a model of the unknown task {name!r}. Upgrade foreknow.")
        task = get_task(name)
        return task.restore_model(read_state(root, directory, task.manifest_type), torch_device)

    with _LOADING_LOCK, torch.random.fork_rng([]):
        return read_directory(path, restore_model)
