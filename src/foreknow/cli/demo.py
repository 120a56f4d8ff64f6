"""The `demo` command: one short example for each kind of knowledge."""

import logging
import textwrap
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import foreknow as fk
from foreknow.cli.options import JsonFlag
from foreknow.cli.output import print_json, print_stderr, print_stdout
from foreknow.errors import ModelError, format_suggestion

if TYPE_CHECKING:
    from foreknow.evaluation.effects import Effect

_LINE_WIDTH = 100


def _print_paragraph(text: str) -> None:
    print_stdout(textwrap.fill(text, _LINE_WIDTH) + "\n")


def _print_introduction(title: str, description: str, knowledge: str) -> None:
    print_stdout(f"{title}\n{'=' * len(title)}")
    _print_paragraph(description)
    print_stdout(textwrap.indent(knowledge.strip(), "    ") + "\n")


def _format_interval(effect: "Effect") -> str:
    return f"95% interval {100 * effect.low:.1f} to {100 * effect.high:.1f}"


def _run_rules_demo(verbose: bool) -> dict[str, Any]:
    from foreknow.tasks.classification import demo

    if verbose:
        _print_introduction(
            "Rules",
            f"A network learns from {demo.TRAINING_ROW_COUNT} images of handwritten digits to name the digit, "
            "and to say whether it is even, odd, prime or large. It is trained with and without these rules:",
            demo.RULES,
        )
    training_rows, test_rows = demo.load_digit_rows()
    result = fk.compare("classify", training_rows, rules=demo.RULES, test=test_rows, device="cpu", **demo.OPTIONS)
    if verbose:
        _print_paragraph(
            f"Of {result.examples} new images, the fraction with every label correct changes by "
            f"{100 * result.exact_match.mean:+.1f} percentage points with the rules "
            f"({_format_interval(result.exact_match)}, over {len(result.without)} training runs each). The F1 score of "
            f"the labels goes from {fmean(result.without):.1%} to {fmean(result.with_knowledge):.1%}. For example:"
        )
        for example in [example for example in result.fixed if {*example.with_knowledge} == {*example.truth}][:2]:
            print_stdout(f"    without the rules: {', '.join(example.without) or 'no label'}")
            print_stdout(f"    with the rules:    {', '.join(example.with_knowledge)} (correct)\n")
    return result.as_dict()


def _print_answer(result: dict[str, Any]) -> None:
    print_stdout(f"    {result['question']}")
    for answer in result["answers"]:
        facts = "; ".join(" | ".join(item["fact"]) for item in answer["evidence"])
        print_stdout(f"      {answer['answer']}, with probability {answer['probability']:.2f}, from the fact {facts}")
    print_stdout(f"      No answer. {result['reason']}\n" if "reason" in result else "")


def _run_graphs_demo(verbose: bool) -> dict[str, Any]:
    from foreknow.tasks.question_answering import demo

    if verbose:
        rows = [list(demo.TABLE[0]), *(list(row.values()) for row in demo.TABLE[:2]), ["..."]]
        _print_introduction(
            "Graphs",
            f"A model learns to answer questions from a table of {len(demo.TABLE)} countries, with no examples:",
            "\n".join(map(", ".join, rows)),
        )
    model: Any = fk.train("answer", facts=demo.TABLE, key="country", device="cpu")
    results = list(map(model.ask, demo.QUESTIONS))
    updated_result = model.add([demo.NEW_FACT]).ask(demo.QUESTIONS[-1])
    if verbose:
        _print_paragraph("It cites the facts behind each answer, and gives none where the table is silent:")
        for result in results:
            _print_answer(result)
        _print_paragraph(f"After adding the fact {' | '.join(demo.NEW_FACT)}, with no more training:")
        _print_answer(updated_result)
    return {"graphs": [*results, updated_result]}


def _run_equations_demo(verbose: bool) -> dict[str, Any]:
    from foreknow.tasks.forecasting import demo

    if verbose:
        _print_introduction(
            "Equations",
            "A model sees noisy measurements of a pendulum's small swings, and has to forecast large ones. It is "
            "trained with and without this equation, in which each ? is learned from the measurements:",
            demo.EQUATIONS,
        )
    training_rows, test_rows = demo.simulate_pendulum()
    result = fk.compare("forecast", training_rows, equations=demo.EQUATIONS, test=test_rows)
    report = result.as_dict()
    if verbose:
        errors = [fmean(run["relative_error"] for run in report[key]) for key in ("scores_without", "scores_with")]
        _print_paragraph(
            f"Forecasting {report['scores_with'][0]['horizon']} steps ahead, the typical error is {errors[0]:.0%} of "
            f"the angle's standard deviation without the equation, and {errors[1]:.0%} with it. The equation removes "
            f"{result.gain.mean:.1%} of the squared error ({_format_interval(result.gain)}, over "
            f"{len(result.without)} training runs each)."
        )
    return {"equations": report}


_DEMOS = {"rules": _run_rules_demo, "graphs": _run_graphs_demo, "equations": _run_equations_demo}


def run_demo(
    kind: Annotated[str | None, Argument(metavar="KIND", help="rules, graphs or equations; all by default.")] = None,
    json: JsonFlag = False,
) -> None:
    """See each kind of knowledge at work, on small data."""
    if kind not in (None, *_DEMOS):
        raise fk.ForeknowError(f"The demos are {', '.join(_DEMOS)}.{format_suggestion(str(kind), _DEMOS)}")
    logging.getLogger("foreknow").setLevel(logging.WARNING)
    results: dict[str, Any] = {}
    for name in [kind] if kind else _DEMOS:
        try:
            results |= _DEMOS[name](not json)
        except ModelError as error:  # Only the graphs demo downloads an encoder, and the others work offline.
            if kind:
                raise
            print_stderr(f"Skipping the demo of {name}. {error}")
    if json:
        print_json(results)
    else:
        print_stdout("To try your own data, start with 'foreknow train --help' or docs/index.md.")
