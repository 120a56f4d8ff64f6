"""The commands that use knowledge without a network: `check` and `infer`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import foreknow as fk
from foreknow.cli.options import JsonFlag, add_flags
from foreknow.cli.output import print_json, print_stderr, print_stdout
from foreknow.errors import format_count, format_truncated
from foreknow.tasks.classification.config import ClassificationConfig
from foreknow.tasks.relational_inference.config import InferenceConfig

MAX_LISTED_VALUES = 50
MAX_LISTED_VIOLATIONS = 3


def _format_audit(audit: Mapping[str, Any]) -> Iterator[str]:
    from foreknow.report.text import format_rule_entry, format_satisfied_fraction, format_table

    yield f"{format_count(len(audit['rules']), 'rule')}, with no contradiction."
    if audit["never_hold"]:
        yield f"These can never hold: {format_truncated(audit['never_hold'], MAX_LISTED_VALUES)}."
    if audit["examples"] is None:
        return
    rows = []
    for entry in audit["rules"]:
        rows.append([f"{entry['applies']:,}", format_satisfied_fraction(entry), format_rule_entry(entry)])
        if entry["rows"]:
            locations = "; ".join(entry["broken_at"][:MAX_LISTED_VIOLATIONS])
            rows.append(["", "", f"  broken by {entry['rows']:,} of {audit['examples']:,} examples: {locations}"])
    yield format_table(["applies", "holds", "rule"], rows)


@add_flags(ClassificationConfig, names=("text", "label", "classes", "labels"))
def check(
    rules: Annotated[Path, Argument(metavar="RULES", help="Rules, or clauses in DIMACS.")],
    data: Annotated[str | None, Argument(metavar="DATA", help="Labelled examples to try the rules on.")] = None,
    task: Annotated[str | None, Option(metavar="classify|tag", help="By default inferred from the rules.")] = None,
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Find contradictions among rules, and count how often data satisfies them."""
    audit = fk.check(rules, data, task, **options)
    if json:
        print_json(audit)
    else:
        print_stdout("\n".join(_format_audit(audit)))


def _format_inference(result: Mapping[str, Any]) -> Iterator[str]:
    from foreknow.report.text import format_table

    for entry in (*result.get("weights", ()), *result.get("learned", ())):
        value = entry.get("weight", entry.get("probability"))
        yield f"Learned {value:.4f} for line {entry['line']}: {entry.get('text') or entry['head']}"
    if "grammar" in result:
        yield result["grammar"]
    for parse in result.get("parses", ()):
        yield parse["parse"]
        yield (
            f"  log probability {parse['parse_log_probability']:.4f}, of {parse['log_probability']:.4f} for all parses"
        )
    yield format_table(["probability", "atom"], [[f"{value:.6f}", atom] for atom, value in result["marginals"].items()])
    if "mode" in result:
        yield f"True in the most probable world: {', '.join(result['mode']) or 'none of these'}."


@add_flags(InferenceConfig)
def infer(
    knowledge: Annotated[
        Path,
        Argument(
            metavar="KNOWLEDGE",
            help="First-order rules, Alchemy's .mln, ProbLog's .pl, NLTK's .pcfg, or a .prm or .rdn schema.",
        ),
    ],
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Give probabilities from knowledge and facts, with no network."""
    result = fk.infer(knowledge, **options)
    if json:
        return print_json(result)
    if result.get("closed"):
        print_stderr(f"False unless a fact says so, which --open changes: {', '.join(result['closed'])}.")
    if result["approximate"]:
        print_stderr(f"These are approximate, and {'have' if result['converged'] else 'have not'} converged.")
    print_stdout("\n".join(_format_inference(result)))
