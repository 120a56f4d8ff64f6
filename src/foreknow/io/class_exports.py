"""Class labels, as Label Studio, doccano, Prodigy, pandas and Hugging Face export them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from foreknow.data.cells import is_list, to_text
from foreknow.data.examples import Example, Examples, iterate_readable_rows
from foreknow.errors import RowError, format_option
from foreknow.io.class_label_names import read_declared_names
from foreknow.io.exports import DECISIONS, LABEL_STUDIO_METADATA, read_label_studio, read_prodigy
from foreknow.io.list_cells import parse_structured_cell

_DEFAULT_COLUMNS = ("label", "labels")
_DOCCANO_SEPARATOR = re.compile(r"(?<=\S)#(?=[^\s#])")
"""A `#` at either end of a label, as in `C#` or `#1`, is part of the label."""
_PRODIGY_METADATA = ("answer", "accept", "options", "config", "meta", "score", "priority", "spans", "tokens")
_UNLABELED_CLASS_ID = "-1"


def _get_choices(value: Any) -> list[str] | None:
    """Return the labels in the value of a Label Studio control, or None if it does not classify the whole task."""
    if isinstance(value, Mapping) and "start" not in value:
        if is_list(value.get("choices")):
            return [to_text(choice) for choice in value["choices"]]
        if is_list(value.get("taxonomy")):
            return [to_text(path[-1]) for path in value["taxonomy"] if isinstance(path, list) and path]
        return [to_text(value["rating"])] if "rating" in value else None
    choices = [_get_choices(item) for item in value] if isinstance(value, list) else []
    return [label for labels in choices for label in labels or ()] if choices and None not in choices else None


def _count_choices(examples: Examples, column: str) -> int:
    return sum(_get_choices(example.values.get(column)) is not None for example in iterate_readable_rows(examples))


def _rename_only_control(examples: Examples, control_names: list[str]) -> Examples:
    """If exactly one Label Studio control classifies tasks, make it the column "label"."""
    names = [name for name in control_names if _count_choices(examples, name)]
    if len(names) != 1 or not set(_DEFAULT_COLUMNS).isdisjoint(control_names):
        return examples

    def rename_control(example: Example) -> Example:
        return Example(example.values | {"label": example.values[names[0]]}, example.source_location)

    columns = [name for name in examples.columns if name not in (*names, *_DEFAULT_COLUMNS)]
    return Examples(examples.name, [*columns, "label"], lambda: map(rename_control, examples))


def _get_verdicts(example: Example) -> dict[str, bool]:
    """Return whether each label of a Prodigy example was accepted. Later decisions override earlier ones."""
    verdicts: dict[str, bool] = {}
    for row in example.values[DECISIONS]:
        is_accepted = row.get("answer") != "reject"
        selected: Any = parse_structured_cell(row.get("accept"), example.source_location)
        if is_list(selected):
            verdicts = dict.fromkeys(map(to_text, selected), True) if is_accepted else verdicts
        elif label := to_text(row.get("label")):
            verdicts[label] = is_accepted
    return verdicts


def _read_prodigy_labels(examples: Examples) -> Examples:
    """Accepted labels become the column "label". In a file about a single label X, a rejection is the class "not X"."""
    names: set[str] = set()
    is_multilabel = False
    for verdicts in iterate_readable_rows(map(_get_verdicts, examples)):
        names.update(verdicts)
        is_multilabel |= sum(verdicts.values()) > 1

    def select_labels(example: Example) -> Example:
        verdicts = _get_verdicts(example)
        labels = [name for name, is_accepted in verdicts.items() if is_accepted]
        if len(names) == 1 and not labels:
            labels = [f"not {name}" for name in verdicts]
        has_selection = any(
            row.get("answer") == "accept" and is_list(row.get("accept")) for row in example.values[DECISIONS]
        )
        cell = labels if is_multilabel and (labels or has_selection) else next(iter(labels), None)
        return Example(example.values | {"label": cell}, example.source_location)

    columns = list(dict.fromkeys([*examples.columns, "label"]))
    return Examples(examples.name, columns, lambda: map(select_labels, examples))


class _LabelColumn:
    """Converts the cells of one label column. The file is scanned only if a cell is ambiguous."""

    def __init__(self, examples: Examples, name: str) -> None:
        self.examples = examples
        self.name = name

    @cached_property
    def is_hash_joined(self) -> bool:
        """Whether `A#B` is two labels: if one occurs alone, or if the table has doccano's columns and sort order."""
        cells = {to_text(example.values.get(self.name)) for example in iterate_readable_rows(self.examples)}
        joined = [parts for cell in cells if len(parts := _DOCCANO_SEPARATOR.split(cell)) > 1]
        if any(part in cells for parts in joined for part in parts):
            return True
        columns = set(self.examples.columns)
        is_doccano = "id" in columns and not columns.isdisjoint(("text", "data"))
        return is_doccano and all(parts == sorted(parts) for parts in joined)

    @cached_property
    def has_class_ids(self) -> bool:
        """Whether the column is a Hugging Face `ClassLabel`, in which -1 marks an unlabeled row."""
        return bool(read_declared_names(self.examples.name, self.name))

    def convert_cell(self, cell: object, location: str) -> object:
        value = parse_structured_cell(cell, location)
        if isinstance(value, Mapping | list) and (choices := _get_choices(value)) is not None:
            return choices[0] if len(choices) == 1 else choices
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, Mapping | list | tuple) for item in items):
            raise RowError(
                f"{location}: {self.name!r} is {cell!r:.60}, not a class label. Name the column of classes with "
                f"{format_option('label')}, or use the task 'tag' for spans."
            )
        if isinstance(value, str) and _DOCCANO_SEPARATOR.search(value) and self.is_hash_joined:
            return _DOCCANO_SEPARATOR.split(value)
        return None if to_text(value) == _UNLABELED_CLASS_ID and self.has_class_ids else value


def _drop_columns(examples: Examples, names: Collection[str], required: Collection[str]) -> Examples:
    return replace(examples, columns=[name for name in examples.columns if name in required or name not in names])


def read_class_labels(examples: Examples, label_columns: Collection[str], required: Collection[str]) -> Examples:
    """Return one example for each annotated item, whose label cell is a label, a list of labels, or None.

    Args:
        examples: Any table. One that is not an export passes through with the same values.
        label_columns: The columns that hold labels. If empty, "label" or "labels".
        required: Columns to keep even if they are a tool's metadata, which is otherwise not an input.
    """
    required = {*required, *label_columns}
    if label_studio := read_label_studio(examples):
        examples, control_names = label_studio
        if set(label_columns) <= {"label"}:
            examples = _rename_only_control(examples, control_names)
        examples = _drop_columns(examples, {*LABEL_STUDIO_METADATA, *control_names}, {*required, *_DEFAULT_COLUMNS})
    elif "answer" not in label_columns and (prodigy := read_prodigy(examples)):
        metadata = [*_PRODIGY_METADATA, *(name for name in examples.columns if name.startswith("_"))]
        examples = _drop_columns(_read_prodigy_labels(prodigy), metadata, required)
    columns = [_LabelColumn(examples, name) for name in label_columns or _DEFAULT_COLUMNS if name in examples.columns]

    def convert_row(example: Example) -> Example:
        for column in columns:
            cell = example.values.get(column.name)
            if not (isinstance(cell, str) and cell.isalnum()):
                converted = column.convert_cell(cell, example.source_location)
                example = Example(example.values | {column.name: converted}, example.source_location)
        return example

    source = examples
    return replace(source, rows=lambda: map(convert_row, source)) if columns else source
