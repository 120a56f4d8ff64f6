"""Building blocks of the command line's plain output."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from foreknow.data.cells import escape_spreadsheet_formula
from foreknow.evaluation.metrics import Metrics
from foreknow.logic.rules.syntax import format_rule

type RuleEntry = Mapping[str, Any]
"""A rule in a report or an explanation: its "line" and "text", and any statistics."""

_MIN_FIXED_POINT_VALUE = 0.01
_CELL_BREAK = re.compile(r"\s*[\t\n]\s*")


def format_row(cells: Iterable[str]) -> str:
    """Join cells with tabs into one line that a spreadsheet opens as text."""
    return "\t".join(escape_spreadsheet_formula(_CELL_BREAK.sub(" ", cell)) for cell in cells)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Align every column on the right, except the last, which is free text."""
    lines = [[str(cell) for cell in line] for line in (header, *rows)]
    widths = [max(len(line[index]) for line in lines) for index in range(len(header) - 1)]
    return "\n".join("  ".join([*map(str.rjust, line, widths), line[-1]]) for line in lines)


def format_rule_entry(entry: RuleEntry) -> str:
    return format_rule(entry["line"], entry["text"])


def format_satisfied_fraction(entry: RuleEntry) -> str:
    """Return how often a rule holds where it applies, or "-" if that is unknown."""
    return "-" if entry.get("holds") is None or not entry["applies"] else f"{entry['holds'] / entry['applies']:.1%}"


def format_confidences(entries: Sequence[RuleEntry]) -> str:
    """Tabulate the "confidences" of a training report. No entries give an empty string."""
    rows = [
        [f"{entry['confidence']:.2f}", entry["verdict"], format_satisfied_fraction(entry), format_rule_entry(entry)]
        for entry in entries
    ]
    return format_table(["confidence", "verdict", "holds", "rule"], rows) if rows else ""


def format_change(subject: str, before: object, after: object, rules: Iterable[RuleEntry]) -> list[str]:
    """Return the lines that explain one change that rules made to a prediction."""
    return [f"  {subject}: {before} -> {after}", *(f"    {format_rule_entry(rule)}" for rule in rules)]


def format_edges(edges: Iterable[Sequence[str]]) -> list[str]:
    """Return a line for each (subject, relation, object) that supports a prediction."""
    return [f"    {subject} -{relation}-> {target}" for subject, relation, target in edges]


def format_interval(bounds: Sequence[float] | None) -> str:
    return "none" if bounds is None else f"{bounds[0]:.5g} to {bounds[1]:.5g}"


def _format_metric_value(value: float) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.2e}" if 0 < abs(value) < _MIN_FIXED_POINT_VALUE else f"{value:.4f}"


def format_metrics(metrics: Metrics) -> str:
    """Tabulate the result of `Model.evaluate`, with a second column for the network without its rules."""
    columns = {"model": metrics}
    if "without_rules" in metrics:
        columns["network alone"] = metrics["without_rules"]
    rows = [
        [*(_format_metric_value(column[name]) for column in columns.values()), name]
        for name in metrics
        if name not in ("without_rules", "examples")
    ]
    return format_table([*columns, f"on {metrics['examples']:,} examples"], rows)
