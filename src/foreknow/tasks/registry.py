"""The tasks by name. A task's classes are imported on first use, and its config class without torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from foreknow.errors import DataError, format_suggestion

if TYPE_CHECKING:
    from foreknow.tasks.base import Task
    from foreknow.tasks.config import TaskConfig


class TaskEntry(NamedTuple):
    """Where a task's classes are: `config_class` in `package.config`, and `task_class` in `package.task`."""

    package: str
    config_class: str
    task_class: str


TASKS = {
    "classify": TaskEntry("foreknow.tasks.classification", "ClassificationConfig", "ClassificationTask"),
    "tag": TaskEntry("foreknow.tasks.tagging", "TaggingConfig", "TaggingTask"),
    "answer": TaskEntry("foreknow.tasks.question_answering", "QuestionAnsweringConfig", "QuestionAnsweringTask"),
    "link": TaskEntry("foreknow.tasks.link_prediction", "LinkPredictionConfig", "LinkPredictionTask"),
    "nodes": TaskEntry("foreknow.tasks.node_classification", "NodeClassificationConfig", "NodeClassificationTask"),
    "forecast": TaskEntry("foreknow.tasks.forecasting", "ForecastingConfig", "ForecastingTask"),
    "solve": TaskEntry("foreknow.tasks.pde_solving", "PdeSolvingConfig", "PdeSolvingTask"),
    "infill": TaskEntry("foreknow.tasks.infilling", "InfillingConfig", "InfillingTask"),
    "repose": TaskEntry("foreknow.tasks.pose_transfer", "PoseTransferConfig", "PoseTransferTask"),
}


def _get_entry(name: str) -> TaskEntry:
    if name not in TASKS:
        raise DataError(f"Unknown task {name!r}. The tasks are {', '.join(TASKS)}.{format_suggestion(name, TASKS)}")
    return TASKS[name]


def get_config_class(name: str) -> "type[TaskConfig]":
    """Return the class that declares a task's options."""
    entry = _get_entry(name)
    return resolve_name(f"{entry.package}.config:{entry.config_class}")


def get_task(name: str) -> "Task[Any, Any, Any]":
    """Import a task, and with it torch."""
    entry = _get_entry(name)
    return resolve_name(f"{entry.package}.task:{entry.task_class}")()
