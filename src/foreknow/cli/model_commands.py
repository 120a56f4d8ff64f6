"""The commands that use a saved model: `predict`, `evaluate` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Option

import foreknow as fk
from foreknow.cli.options import DataArgument, DeviceFlag, JsonFlag, ModelArgument, OverwriteFlag, add_flags
from foreknow.cli.output import print_json, print_stdout
from foreknow.errors import DataError
from foreknow.tasks.config import EvaluationConfig, PredictionConfig
from foreknow.tasks.registry import TASKS, get_config_class, get_task

if TYPE_CHECKING:
    from foreknow.tasks.base import Model
    from foreknow.tasks.link_prediction.model import LinkPredictionModel

DEFAULT_IMAGE_DIRECTORY = "reposed"
RulesFlag = Annotated[Path | None, Option(metavar="FILE", help="Rules to use instead of the model's own.")]


def load_task_model(path: str, device: str | None, task_name: str, command: str) -> "Model[Any]":
    """Open a model for a command that only one task supports."""
    model = fk.load(path, device)
    if model.task_name != task_name:
        raise DataError(
            f"'foreknow {command}' needs a model from 'foreknow train {task_name}', but {path} holds a model of the "
            f"task {model.task_name!r}."
        )
    return model


def _describe_support(name: str) -> str:
    """Return the help text that lists the tasks whose models support the option `name`."""
    config_classes = map(get_config_class, TASKS)
    task_names = [
        config_class.task_name
        for config_class in config_classes
        if name in config_class.prediction_options + config_class.evaluation_options
    ]
    return f" For {', '.join(task_names)}."


@add_flags(PredictionConfig, describe_support=_describe_support)
def predict(
    model: ModelArgument,
    data: DataArgument,
    rules: RulesFlag = None,
    device: DeviceFlag = None,
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Print a prediction for each example. No prediction violates a hard rule."""
    loaded = fk.load(model, device)

    if "out" in loaded.config_class.prediction_options:
        options.setdefault("out", DEFAULT_IMAGE_DIRECTORY)
    format_prediction = get_task(loaded.task_name).format_prediction
    for prediction in loaded.stream(data, rules=rules, **options):
        if json:
            print_json(prediction)
        else:
            print_stdout(format_prediction(prediction))


@add_flags(EvaluationConfig, describe_support=_describe_support)
def evaluate(
    model: ModelArgument,
    data: DataArgument,
    rules: RulesFlag = None,
    device: DeviceFlag = None,
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Score a model on labelled examples."""
    from foreknow.report.text import format_metrics

    metrics = fk.load(model, device).evaluate(data, rules, **options)
    if json:
        print_json(metrics)
    else:
        print_stdout(format_metrics(metrics))


def export(
    model: ModelArgument,
    file: Annotated[str, Argument(metavar="FILE", help="The file to write: .csv, .tsv or .npz.")],
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Write the vectors of a link model."""
    link_model = cast("LinkPredictionModel", load_task_model(model, "cpu", "link", "export"))
    link_model.export(file, overwrite)
    entity_count = len(link_model.entities)
    if json:
        print_json({"file": file, "entities": entity_count})
    else:
        print_stdout(f"Wrote {entity_count:,} vectors to {file}.")
