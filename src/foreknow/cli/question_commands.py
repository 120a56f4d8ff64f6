"""The commands for a model that answers questions: `ask` and `update`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Option

import foreknow as fk
from foreknow.cli.model_commands import load_task_model
from foreknow.cli.options import DeviceFlag, JsonFlag, ModelArgument, OverwriteFlag, add_flags
from foreknow.cli.output import print_json, print_stdout
from foreknow.errors import DataError, format_count
from foreknow.tasks.question_answering.config import QuestionAnsweringConfig

if TYPE_CHECKING:
    from foreknow.tasks.question_answering.model import QuestionAnsweringModel


def ask(
    model: ModelArgument,
    question: Annotated[str, Argument(metavar="QUESTION", help="[Brackets] around its entities are optional.")],
    picture: Annotated[str | None, Option(metavar="FILE", help="Draw the evidence as .png, .svg or .pdf.")] = None,
    overwrite: OverwriteFlag = False,
    device: DeviceFlag = None,
    json: JsonFlag = False,
) -> None:
    """Answer one question, with the evidence."""
    from foreknow.report.overwriting import check_replaceable
    from foreknow.tasks.question_answering.predictions import format_answers

    if picture:
        check_replaceable(picture, overwrite)
    prediction = cast("QuestionAnsweringModel", load_task_model(model, device, "answer", "ask")).ask(question)
    if json:
        print_json(prediction)
    else:
        print_stdout(format_answers(prediction))
    if picture:
        fk.draw_evidence(prediction, picture)


def _count_knowledge(model: "QuestionAnsweringModel") -> dict[str, int]:
    return {"facts": model.fact_count, "passages": model.passage_count}


@add_flags(QuestionAnsweringConfig, names=("facts", "key"))
def update(
    model: ModelArgument,
    documents: Annotated[
        list[str] | None, Option(metavar="PATH", help="A directory, a table or JSON Lines of documents. Repeatable.")
    ] = None,
    replace: Annotated[
        bool, Option("--replace", help="Drop facts with the same subject and relation, and documents of the same name.")
    ] = False,
    remove: Annotated[bool, Option("--remove", help="Remove these. A document may be given by its name.")] = False,
    device: DeviceFlag = None,
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Add, replace or remove facts and documents, without training."""
    if replace and remove:
        raise DataError("Give --replace or --remove, not both.")
    loaded = cast("QuestionAnsweringModel", load_task_model(model, device, "answer", "update"))
    counts_before = _count_knowledge(loaded)
    apply_change = loaded.remove if remove else loaded.replace if replace else loaded.add
    knowledge: dict[str, Any] = {name: options.pop(name) for name in ("facts", "key") if name in options}
    if documents:
        knowledge["documents"] = documents if remove else list(map(Path, documents))
    with fk.use_read_options(**options):
        apply_change(**knowledge).save(model)
    counts = _count_knowledge(loaded)
    if json:
        print_json({"model": model, **counts, "before": counts_before})
    else:
        changes = [
            f"{format_count(count, name.removesuffix('s'))} ({count - counts_before[name]:+,})"
            for name, count in counts.items()
        ]
        print_stdout(f"{' and '.join(changes)} are in {model}.")
