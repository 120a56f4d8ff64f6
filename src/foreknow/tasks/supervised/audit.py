"""`check`: tests rules against each other and against data, without a network."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NotRequired, TypedDict, cast

from foreknow.data.outputs import Classes, Labels, Output, Tags
from foreknow.data.sources import Data, Knowledge
from foreknow.errors import DataError, format_option, format_suggestion
from foreknow.io.examples import TABLE_SUFFIXES, is_path
from foreknow.io.options import accept_read_options
from foreknow.io.text import get_suffix
from foreknow.logic.rules.coverage import find_impossible_values
from foreknow.logic.rules.mentions import RuleIdentifiers
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.parser import to_rule_source
from foreknow.logic.rules.syntax import Rule, RuleSource
from foreknow.tasks.registry import TASKS, get_config_class, get_task
from foreknow.tasks.supervised.config import SupervisedConfig
from foreknow.tasks.supervised.diagnostics import RuleStatistics, compute_rule_statistics
from foreknow.tasks.supervised.task import SupervisedTask

_DATA_OPTIONS = ("label", "text", "classes", "labels", "ignore", "rules_only", "facts", "key", "is_a")
_OTHER_VALUE = "(any other)"


class RuleAudit(TypedDict):
    """One rule. The counts are present if data was given, and None where they depend on a network's beliefs."""

    line: int
    text: str
    hard: bool
    applies: NotRequired[int]
    holds: NotRequired[int | None]
    rows: NotRequired[int | None]
    """The number of examples that violate the rule."""
    broken_at: NotRequired[list[str]]
    """The source locations of the first few such examples."""


class AuditResult(TypedDict):
    """The result of `check`."""

    examples: int | None
    never_hold: list[str]
    """The labels, classes and tags that the hard rules always exclude."""
    rules: list[RuleAudit]


def _list_mentioned_values(mentions: RuleIdentifiers, output_name: str) -> list[str]:
    """Return the values that the rules mention for an output, and one that they do not."""
    values = set(mentions.values.get(output_name, ()))
    if output_name == "tag" and "type" in mentions.values:
        values |= {"O", *(f"{prefix}-{span_type}" for span_type in mentions.values["type"] - {"O"} for prefix in "BI")}
    is_numeric = bool(values) and all(map(str.isdecimal, values))
    return [*sorted(values), str(max(map(int, values)) + 1) if is_numeric else _OTHER_VALUE]


def _compile_without_data(source: RuleSource, mentions: RuleIdentifiers, classes: Sequence[str]) -> Rules:
    """Compile rules for the outputs that they mention. Every other name is an input."""
    outputs: dict[str, Output] = {"": Labels(sorted(mentions.flags))} if mentions.flags else {}
    variable_names = mentions.names - mentions.flags
    for name, output_class in (("label", Classes), ("tag", Tags)):
        if name in variable_names:
            outputs[name] = output_class(classes or _list_mentioned_values(mentions, name))
    return Rules(source, outputs or {"label": Classes([_OTHER_VALUE])}, variable_names - set(outputs))


def _infer_task_name(data: Data, mentions: RuleIdentifiers) -> str:
    if data is None:
        return "classify"
    is_table = not is_path(data) or get_suffix(data) in TABLE_SUFFIXES or "label" in mentions.names or mentions.flags
    return "classify" if is_table and "tag" not in mentions.names - mentions.flags else "tag"


def _parse_config(task_name: str, options: dict[str, object]) -> SupervisedConfig:
    task_names = [name for name in TASKS if issubclass(get_config_class(name), SupervisedConfig)]
    if task_name not in task_names:
        raise DataError(
            f"{format_option('task')} must be {' or '.join(task_names)}, got {task_name!r}."
            + format_suggestion(task_name, task_names)
        )
    if unknown := [name for name in options if name not in _DATA_OPTIONS]:
        raise DataError(f"Unknown option {unknown[0]!r} for check.{format_suggestion(unknown[0], _DATA_OPTIONS)}")
    provided = {name: value for name, value in options.items() if value is not None}
    return cast(SupervisedConfig, get_config_class(task_name).from_options(provided, f"the task {task_name!r}"))


def _build_rule_audit(rule: Rule, statistics: RuleStatistics | None) -> RuleAudit:
    audit: RuleAudit = {"line": rule.line, "text": rule.text, "hard": rule.is_hard}
    if statistics is not None:
        needs_network = rule.body.has_operator("belief")
        audit["applies"] = statistics.applicable_count
        audit["holds"] = None if needs_network else statistics.satisfied_count
        audit["rows"] = None if needs_network else statistics.violating_example_count
        audit["broken_at"] = [] if needs_network else statistics.violation_locations
    return audit


@accept_read_options
def check(rules: Knowledge, data: Data = None, task: str | None = None, **options: Any) -> AuditResult:
    """Find contradictions among rules, and count how often labelled examples satisfy each rule.

    Args:
        rules: A path, or the text of the rules.
        data: Labelled examples, in any format that `train` takes.
        task: "classify" or "tag"; by default inferred from the rules and the name of the file.
        options: The options of `train` that describe the data, such as `label`, `text`, `classes` and `labels`.

    Returns:
        The number of "examples", the outputs that can "never_hold", and an entry for each of the "rules".

    Raises:
        ContradictionError: If no output satisfies the hard rules, for all inputs or for those of an example.

    Example:
        >>> import foreknow as fk
        >>> rows = [{"age": 12, "label": "no"}, {"age": 15, "label": "yes"}, {"age": 40, "label": "yes"}]
        >>> (rule,) = fk.check('age < 18 -> label = "no"', rows)["rules"]
        >>> rule["applies"], rule["holds"], rule["broken_at"]
        (2, 1, ['row 2'])
    """
    source = to_rule_source(rules)
    mentions = RuleIdentifiers.from_source(source)
    config = _parse_config(task or _infer_task_name(data, mentions), options)
    supervised_task = cast(SupervisedTask[SupervisedConfig], get_task(config.task_name))
    if data is None:
        parents = supervised_task.read_label_parents(config)
        compiled = _compile_without_data(replace(source, parents=parents), mentions, list(config.classes or parents))
        statistics = {}
        example_count = None
    else:
        dataset = supervised_task.read_dataset(data, source, config)
        compiled = dataset.rules
        statistics = compute_rule_statistics(dataset.schema, compiled, dataset.examples)
        example_count = len(dataset.examples)
    return {
        "examples": example_count,
        "never_hold": [value for value in find_impossible_values(compiled) if _OTHER_VALUE not in value],
        "rules": [_build_rule_audit(rule, statistics.get(rule)) for rule in compiled.rules],
    }
