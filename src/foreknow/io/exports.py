"""The row structure of Label Studio and Prodigy exports, which is the same for spans and for classes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from foreknow.data.cells import to_text
from foreknow.data.examples import Example, Examples, iterate_readable_rows
from foreknow.errors import RowError, format_count, format_truncated, warn

ANNOTATION_ID = "annotation_id"
LABEL_STUDIO_METADATA = (ANNOTATION_ID, "annotator", "created_at", "updated_at", "lead_time", "agreement", "history")
DECISIONS = "\0decisions"
"""In a merged Prodigy example: the values of its rows that were not ignored, in file order. It is not a column."""
_TASK_KEYS = frozenset({"annotations", "completions", "predictions"})
_PRODIGY_ANSWERS = ("accept", "reject", "ignore")
_PRODIGY_KEYS = frozenset({"label", "accept", "spans", "_input_hash", "_view_id"})

Values = dict[str, Any]


def _get_first_values(examples: Examples) -> Values:
    return next((example.values for example in iterate_readable_rows(examples)), {})


def _merge_rows(
    examples: Examples, get_key: Callable[[Values], Hashable], merge: Callable[[list[Example]], Example]
) -> Examples:
    """Merge the rows that share a key, at the position of the last one. A row whose key is None stands alone."""
    row_counts = Counter(get_key(example.values) for example in iterate_readable_rows(examples))

    def iterate_rows() -> Iterator[Example]:
        pending: dict[Hashable, list[Example]] = defaultdict(list)

        def add_row(example: Example) -> Example | None:
            key = get_key(example.values)
            pending[key].append(example)
            return merge(pending.pop(key)) if key is None or len(pending[key]) >= row_counts[key] else None

        return filter(None, map(add_row, examples))

    return replace(examples, rows=iterate_rows)


def _get_annotation_order(annotation_id: object) -> tuple[int, str]:
    """Return a sort key that orders decimal IDs numerically. Label Studio assigns them in order of creation."""
    digits = to_text(annotation_id)
    return len(digits), digits


def _get_controls(annotation: Mapping[str, Any]) -> dict[str, list[Values]]:
    """Return an annotation's result values by control name. Relations have no value and are left out."""
    controls = defaultdict(list)
    for result in annotation["result"] or ():
        if "value" in result:
            controls[str(result.get("from_name", "label"))].append(dict(result["value"]))
    return dict(controls)


def _get_canonical_form(value: object) -> object:
    """Return a form of a JSON value that does not depend on the order of keys or list items."""
    if isinstance(value, Mapping):
        return frozenset((key, _get_canonical_form(item)) for key, item in value.items())
    return frozenset(map(_get_canonical_form, value)) if isinstance(value, list) else to_text(value)


class _LabelStudioTasks:
    """Selects one annotation for each task, and records the tasks whose annotations disagree."""

    def __init__(self) -> None:
        self.disagreements: dict[str, None] = {}
        self.control_names: dict[str, None] = {}

    def _compare(self, annotations: list[Values], location: str) -> None:
        if len(annotations) > 1 and len(set(map(_get_canonical_form, annotations))) > 1:
            self.disagreements[location] = None

    def flatten_task(self, example: Example) -> Example:
        """Convert a task of the JSON format to a row of the JSON-MIN format."""
        values, location = example
        try:
            annotations = [
                annotation
                for annotation in values.get("annotations") or values.get("completions") or ()
                if not (annotation.get("was_cancelled") or annotation.get("skipped"))
            ]
            annotations.sort(key=lambda item: (bool(item.get("ground_truth")), _get_annotation_order(item.get("id"))))
            controls = list(map(_get_controls, annotations))
            row = {"id": values.get("id"), **values["data"], ANNOTATION_ID: None}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise RowError(
                f"{location}: expected a Label Studio task with 'data', and a 'result' in each annotation."
            ) from None
        if annotations:
            self._compare([] if annotations[-1].get("ground_truth") else controls, location)
            self.control_names |= dict.fromkeys(controls[-1])
            row |= controls[-1] | {ANNOTATION_ID: annotations[-1].get("id") or len(annotations)}
        return Example(row, location)

    def select_row(self, rows: list[Example]) -> Example:
        """Return the newest of one task's rows in the JSON-MIN or CSV format."""
        annotations = [{k: v for k, v in row.values.items() if k not in LABEL_STUDIO_METADATA} for row in rows]
        self._compare(annotations, rows[0].source_location)
        return max(rows, key=lambda row: _get_annotation_order(row.values.get(ANNOTATION_ID)))


def _get_task_key(values: Values) -> Hashable:
    return (to_text(values.get(ANNOTATION_ID)) and to_text(values.get("id"))) or None


def read_label_studio(examples: Examples) -> tuple[Examples, list[str]] | None:
    """Return one JSON-MIN row for each task and the known control names, or None if this is another format.

    Of several annotations, the ground truth is used, or else the newest that was not cancelled.
    """
    tasks = _LabelStudioTasks()
    if "data" in examples.columns and isinstance(_get_first_values(examples).get("data"), Mapping):
        if not (_TASK_KEYS & set(examples.columns) or set(examples.columns) <= {"data", "id"}):
            return None
        blanks = dict.fromkeys(
            key for row in iterate_readable_rows(map(tasks.flatten_task, examples)) for key in row.values
        )

        def complete_row(example: Example) -> Example:
            return Example(blanks | tasks.flatten_task(example).values, example.source_location)

        rows = Examples(examples.name, list(blanks), lambda: map(complete_row, examples))
    elif ANNOTATION_ID in examples.columns:
        rows = _merge_rows(examples, _get_task_key, tasks.select_row)
        for _ in iterate_readable_rows(rows):
            pass
    else:
        return None
    if tasks.disagreements:
        warn(
            f"The annotations of {format_count(len(tasks.disagreements), 'task')} disagree, and the newest is used. "
            f"Mark another as ground truth to override this:\n  "
            + format_truncated(list(tasks.disagreements), 20, "\n  ")
        )
    return rows, list(tasks.control_names)


def _get_input_key(values: Values) -> Hashable:
    return to_text(values.get("text")) or to_text(values.get("_input_hash")) or None


def _merge_decisions(rows: list[Example]) -> Example:
    for values, location in rows:
        if to_text(values.get("answer")) not in ("", *_PRODIGY_ANSWERS):
            raise RowError(f"{location}: 'answer' must be accept, reject or ignore, got {values['answer']!r:.40}.")
    decisions = [row.values for row in rows if row.values.get("answer") != "ignore"]
    return Example(rows[-1].values | {DECISIONS: decisions}, rows[0].source_location)


def read_prodigy(examples: Examples) -> Examples | None:
    """Return one example with `DECISIONS` for each input text, or None if this is another format."""
    if "answer" not in examples.columns or not _PRODIGY_KEYS & set(examples.columns):
        return None
    answers = (to_text(example.values.get("answer")) for example in iterate_readable_rows(examples))
    if next(filter(None, answers), None) not in _PRODIGY_ANSWERS:
        return None
    return _merge_rows(examples, _get_input_key, _merge_decisions)
