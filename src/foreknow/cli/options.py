"""Generates flags from `Options` dataclasses, and declares the arguments that several commands share."""

import inspect
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from foreknow.data.options import Names, OptionField, Options, get_option_fields
from foreknow.io.options import ReadOptions

type Command = Callable[..., None]

ModelArgument = Annotated[str, Argument(metavar="MODEL", help="The directory that 'train' wrote.")]
DataArgument = Annotated[str, Argument(metavar="DATA", help="Examples, in any format that the model's task reads.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]
OverwriteFlag = Annotated[
    bool, Option("--overwrite", help="Replace another task's model, an updated model, or a file from elsewhere.")
]
DeviceFlag = Annotated[
    str | None, Option(metavar="NAME", help="A torch device, such as cpu or cuda; by default a GPU if there is one.")
]

_DEFAULT_METAVARS: dict[object, str] = {int: "N", float: "X"}


def _build_parameter(option_field: OptionField, help_suffix: str) -> inspect.Parameter:
    """Return the keyword parameter from which typer builds a flag. It is None if the flag is absent."""
    option = option_field.option
    value_type: Any = option_field.value_type if option_field.value_type in (bool, int, float) else str
    if option.is_path:
        value_type = Path
    help_text = option.help + help_suffix
    if option.is_repeatable or option_field.value_type is Names:
        value_type = list[value_type]
        help_text += " Repeatable."
    if option_field.value_type is not bool and option_field.default not in (None, ()):
        help_text += f" Default: {option_field.default}."
    metavar = option.metavar or "|".join(option_field.choices) or _DEFAULT_METAVARS.get(value_type, "NAME")
    flag = Option(option_field.flag, metavar=None if value_type is bool else metavar, help=help_text)
    annotation = Annotated[value_type | None, flag]
    return inspect.Parameter(option_field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def add_flags(
    *options_classes: type[Options],
    names: Collection[str] | None = None,
    describe_support: Callable[[str], str] = lambda name: "",
) -> Callable[[Command], Command]:
    """Return a decorator that gives a command a flag for each option, and for each of `ReadOptions`.

    The command receives the flags that the user gave as `**options`. A parameter that it declares itself replaces
    the option of that name.

    Args:
        options_classes: The dataclasses that declare the options.
        names: The options of `options_classes` to include; by default all that have a flag.
        describe_support: Maps the name of such an option to text that is appended to its help.
    """
    parameters = [
        _build_parameter(option_field, describe_support(name))
        for options_class in options_classes
        for name, option_field in get_option_fields(options_class).items()
        if option_field.option.has_flag and (names is None or name in names)
    ]
    parameters += [_build_parameter(option_field, "") for option_field in get_option_fields(ReadOptions).values()]
    return lambda command: _extend_signature(command, parameters)


def _extend_signature(command: Command, parameters: Iterable[inspect.Parameter]) -> Command:
    declared = inspect.signature(command).parameters
    added = {parameter.name: parameter for parameter in parameters if parameter.name not in declared}

    def run_command(**arguments: object) -> None:
        command(**{name: value for name, value in arguments.items() if value is not None or name not in added})

    explicit = [parameter for parameter in declared.values() if parameter.kind is not parameter.VAR_KEYWORD]
    signature = inspect.Signature([*explicit, *added.values()])
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    run_command.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    run_command.__doc__ = command.__doc__
    return run_command
