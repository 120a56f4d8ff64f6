"""`train` and `compare`, each with one subcommand for each task, generated from the task's config."""

from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

import foreknow as fk
from foreknow.cli.options import Command, JsonFlag, OverwriteFlag, add_flags
from foreknow.cli.output import print_json, print_stderr, print_stdout, suppress_stage_logs
from foreknow.runtime.launcher import get_launch_info
from foreknow.tasks.config import TaskConfig
from foreknow.tasks.registry import TASKS, get_config_class, get_task

_FLAGS_WITHOUT_VALUE = ("--json", "--overwrite", "--help")
ModelOutputFlag = Annotated[
    str, Option(metavar="MODEL", help="The directory to write. Repeating the command resumes an interrupted run.")
]


def print_training_report(task_name: str, report: dict[str, Any], json: bool) -> None:
    """Print `report`, whose "model" is the directory that the model was saved in."""
    if json:
        return print_json(report)

    if text := get_task(task_name).format_report(report):
        print_stdout(text)
    plot = f", with the plot {report['plot']}" if "plot" in report else ""
    print_stdout(f"Saved the model in {report['model']}{plot}.")


def build_train_command(config_class: type[TaskConfig]) -> Command:
    @add_flags(config_class)
    def train_model(
        data: Annotated[str | None, Argument(metavar="DATA", help=config_class.data_help)] = None,
        *,
        out: ModelOutputFlag,
        overwrite: OverwriteFlag = False,
        json: JsonFlag = False,
        **options: Any,
    ) -> None:
        model = fk.train(config_class.task_name, data, out=out, overwrite=overwrite, **options)
        print_training_report(config_class.task_name, {"model": out} | model.report, json)

    return train_model


def build_compare_command(config_class: type[TaskConfig]) -> Command:
    def describe_default(name: str) -> str:
        default = config_class.comparison_defaults.get(name)
        return f" In compare the default is {default}." if default else ""

    @add_flags(config_class, describe_support=describe_default)
    def compare_models(
        data: Annotated[str, Argument(metavar="DATA", help=config_class.data_help)],
        *,
        test: Annotated[
            str | None, Option(metavar="FILE", help="The examples to score on; by default a quarter of DATA.")
        ] = None,
        seeds: Annotated[int, Option(metavar="N", help="How many pairs of models to train.")] = 5,
        out: Annotated[str, Option(metavar="PAGE", help="The HTML page to write.")] = "comparison.html",
        overwrite: OverwriteFlag = False,
        json: JsonFlag = False,
        **options: Any,
    ) -> None:
        from foreknow.report.comparison import format_comparison, prepare_page_path, write_page
        from foreknow.report.overwriting import check_replaceable

        page_path = prepare_page_path(out)
        check_replaceable(page_path, overwrite)
        with suppress_stage_logs():
            comparison = fk.compare(config_class.task_name, data, test=test, seeds=seeds, **options)
        if json:
            print_json(comparison.as_dict() | {"page": str(page_path)})
        else:
            print_stdout(format_comparison(comparison))
        if not get_launch_info().rank:
            write_page(comparison, page_path)
            print_stderr(f"Wrote {page_path}.")

    return compare_models


class TaskGroup(TyperGroup):
    """A group with a subcommand for each registered task, which is built only when it is needed."""

    def build_command(self, config_class: type[TaskConfig]) -> Command:
        raise NotImplementedError

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Move the task's name to the front, so that flags may also precede it."""
        for index, argument in enumerate(args):
            previous = args[index - 1] if index else ""
            is_flag_value = previous.startswith("--") and "=" not in previous and previous not in _FLAGS_WITHOUT_VALUE
            if argument in TASKS and not is_flag_value:
                return super().parse_args(ctx, [argument, *args[:index], *args[index + 1 :]])
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: object) -> list[str]:
        return list(TASKS)

    def get_command(self, ctx: object, cmd_name: str) -> Any:
        config_class = get_config_class(cmd_name)
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        summary = (config_class.__doc__ or "").partition("\n")[0]
        app.command(cmd_name, help=summary, short_help=summary)(self.build_command(config_class))
        return typer.main.get_command(app)


class TrainGroup(TaskGroup):
    def build_command(self, config_class: type[TaskConfig]) -> Command:
        return build_train_command(config_class)


class CompareGroup(TaskGroup):
    def build_command(self, config_class: type[TaskConfig]) -> Command:
        return build_compare_command(config_class)
