"""Generates the manual's reference from the code.

Run as a script, this rewrites `docs/options.md` from the task configs. As a MkDocs hook, it inserts the help of the
commands and the docstrings of the public names, and adds the files outside `docs/` that pages link to.
"""

import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from typer.core import TyperGroup

import foreknow
from foreknow import physics
from foreknow.cli.app import build_app
from foreknow.data.options import Names, OptionField, get_option_fields
from foreknow.io.options import ReadOptions
from foreknow.tasks.config import EvaluationConfig, PredictionConfig
from foreknow.tasks.registry import TASKS, get_config_class

DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"
OPTIONS_PATH = DOCS_DIRECTORY / "options.md"

_HELP_WIDTH = 100
_PARENT_LINK = re.compile(r"\]\((\.\./[^)]+)\)")
_PROTOCOL_NAMES = ("Constraint", "Teacher")
_TYPE_NAMES = {bool: "flag", int: "integer", float: "number", str: "string", Names: "string"}
_OPTION_COLUMNS = ["Flag", "Python keyword", "Value", "Default", "Description"]
_OPTIONS_INTRODUCTION = """\
# Options

<!-- Generated from the task configs by `python scripts/manual.py`. Do not edit. -->

This page lists each task's options. `foreknow train TASK --help` prints the same list, and `foreknow compare TASK`,
`fk.train` and `fk.compare` accept the same options. A repeatable option takes a list in Python. A value of the wrong
type, or an option that the task does not have, is an error.

[Models](models.md) describes `--out` and `--overwrite`, and [Choosing](choosing.md#measuring-whether-knowledge-helps)
describes `--test` and `--seeds` of `compare`.
"""


def format_table(columns: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table."""
    header, *body = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [columns, *rows])
    return "\n".join([header, "|---" * len(columns) + "|", *body]) + "\n"


def describe_value(option_field: OptionField) -> str:
    """Return the type, choices and bounds of an option, such as "number, at least 0, below 1"."""
    option = option_field.option
    if option_field.choices:
        return ", ".join(f"`{choice}`" for choice in option_field.choices)
    type_name = _TYPE_NAMES.get(option_field.value_type, "object")
    bounds = {"at least": option.minimum, "above": option.above, "at most": option.maximum, "below": option.below}
    phrases = [option.metavar.lower() if option.metavar and option.metavar.isalpha() else type_name]
    phrases += [f"{phrase} {bound:,}" for phrase, bound in bounds.items() if bound is not None]
    if option.is_repeatable or option_field.value_type is Names:
        phrases.append("repeatable")
    return ", ".join(phrases)


def build_option_row(option_field: OptionField) -> list[str]:
    """Return the cells of `_OPTION_COLUMNS` for one option."""
    has_default = option_field.value_type is not bool and option_field.default not in (None, ())
    return [
        f"`{option_field.flag}`" if option_field.option.has_flag else "",
        f"`{option_field.name}`",
        describe_value(option_field),
        f"`{option_field.default}`" if has_default else "",
        option_field.option.help,
    ]


def format_task_section(task_name: str) -> str:
    """Return the section on the training options of one task."""
    config_class = get_config_class(task_name)
    summary = inspect.getdoc(config_class).partition("\n")[0]
    rows = [build_option_row(option_field) for option_field in get_option_fields(config_class).values()]
    paragraphs = [f"## `{task_name}`\n", f"{summary}\n", f"`DATA`: {config_class.data_help}\n"]
    paragraphs.append(format_table(_OPTION_COLUMNS, rows))
    for name, default in config_class.comparison_defaults.items():
        paragraphs.append(f"In `compare`, the default of `{name}` is `{default}`.\n")
    return "\n".join(paragraphs)


def format_model_section(command: str, options_class: type[PredictionConfig | EvaluationConfig]) -> str:
    """Return the section on the options of `predict` or `evaluate`, with the tasks that support each."""
    rows = []
    for name, option_field in get_option_fields(options_class).items():
        task_names = [
            f"`{config_class.task_name}`"
            for config_class in map(get_config_class, TASKS)
            if name in config_class.prediction_options + config_class.evaluation_options
        ]
        rows.append([*build_option_row(option_field), ", ".join(task_names)])
    introduction = "A model refuses an option that its task does not support."
    return f"## `{command}`\n\n{introduction}\n\n{format_table([*_OPTION_COLUMNS, 'Tasks'], rows)}"


def format_options_page() -> str:
    """Return the text of `docs/options.md`."""
    read_option_rows = [build_option_row(option_field) for option_field in get_option_fields(ReadOptions).values()]
    sections = [
        _OPTIONS_INTRODUCTION,
        *map(format_task_section, TASKS),
        format_model_section("predict", PredictionConfig),
        format_model_section("evaluate", EvaluationConfig),
        "## Read options\n\nThese settle what an [input file](files.md#read-options) leaves ambiguous.\n",
        format_table(_OPTION_COLUMNS, read_option_rows),
    ]
    return "\n".join(sections)


def format_command_help() -> str:
    """Return a section with the `--help` text of each command."""
    root: TyperGroup = typer.main.get_command(build_app())
    sections = []
    for name, command in root.commands.items():
        context = typer.Context(command, info_name=f"foreknow {name}", terminal_width=_HELP_WIDTH)
        sections.append(f"## `{name}`\n\n```text\n{command.get_help(context)}\n```\n")
    return "\n".join(sections)


def format_signature(name: str, value: object) -> str:
    """Return the parameters of a public name without annotations, or "" for an exception or a protocol."""
    if inspect.isclass(value) and (issubclass(value, BaseException) or name in _PROTOCOL_NAMES):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def format_api_reference() -> str:
    """Return a section with the signature and the docstring of each public name."""
    sections = []
    for module in (foreknow, physics):
        for name in module.__all__:
            value = getattr(module, name)
            declaration = f"{module.__name__}.{name}{format_signature(name, value)}"
            sections.append(f"## `{name}`\n\n```text\n{declaration}\n\n{inspect.getdoc(value)}\n```\n")
    return "\n".join(sections)


def find_external_links(page: File) -> Iterator[tuple[str, Path]]:
    """Yield each link of `page` that leaves `docs/`, with its target relative to the repository root."""
    for link in _PARENT_LINK.findall(page.content_string):
        target = Path(os.path.normpath((DOCS_DIRECTORY / page.src_uri).parent / link))
        if not target.is_relative_to(DOCS_DIRECTORY):
            yield link, target.relative_to(DOCS_DIRECTORY.parent)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a text copy of each linked file outside `docs/` to the site."""
    for path in {path for page in files.documentation_pages() for _, path in find_external_links(page)}:
        content = (DOCS_DIRECTORY.parent / path).read_bytes()
        files.append(File.generated(config, f"attachments/{path}.txt", content=content))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Replace the placeholders of generated sections, and point external links to their copies."""
    site_root = "../" * page.file.src_uri.count("/")
    for link, path in find_external_links(page.file):
        markdown = markdown.replace(f"]({link})", f"]({site_root}attachments/{path}.txt)")
    for placeholder, format_sections in {
        "<!-- commands -->": format_command_help,
        "<!-- api -->": format_api_reference,
    }.items():
        if placeholder in markdown:
            markdown = markdown.replace(placeholder, format_sections())
    return markdown


if __name__ == "__main__":
    OPTIONS_PATH.write_text(format_options_page(), encoding="utf-8")
