"""Assembles the commands. Each imports what it needs when it runs, so `--help` loads neither torch nor numba."""

import typer

from foreknow.cli import demo, equation_commands, logic_commands, model_commands, question_commands
from foreknow.cli.options import Command
from foreknow.cli.training_commands import CompareGroup, TrainGroup

_TASK_HELP = "Knowledge comes from --rules or --facts or --equations. 'foreknow {} TASK --help' lists the options."
_GROUPS = {
    "train": (TrainGroup, "Train a model from examples and knowledge."),
    "compare": (CompareGroup, "Measure whether the knowledge helps, with an interval."),
}
_COMMANDS: dict[str, Command] = {
    "demo": demo.run_demo,
    "predict": model_commands.predict,
    "evaluate": model_commands.evaluate,
    "check": logic_commands.check,
    "ask": question_commands.ask,
    "update": question_commands.update,
    "solve": equation_commands.solve,
    "discover": equation_commands.discover,
    "export": model_commands.export,
    "infer": logic_commands.infer,
}


def build_app() -> typer.Typer:
    """Return the command line application."""
    app = typer.Typer(
        help="Teach a neural network what you already know.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, (group_class, summary) in _GROUPS.items():
        group = typer.Typer(
            cls=group_class,
            help=f"{summary}\n\n{_TASK_HELP.format(name)}",
            subcommand_metavar="TASK [DATA] [OPTIONS]",
            options_metavar="",
            no_args_is_help=True,
            rich_markup_mode=None,
        )
        app.add_typer(group, name=name)
    for name, command in _COMMANDS.items():
        app.command(name)(command)
    return app
