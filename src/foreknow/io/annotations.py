"""Character spans, as Label Studio, doccano and Prodigy export them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from foreknow.data.cells import is_list, to_text
from foreknow.data.examples import Example, Examples, iterate_readable_rows
from foreknow.errors import DataError, RowError, format_option, format_truncated
from foreknow.io.exports import ANNOTATION_ID, DECISIONS, LABEL_STUDIO_METADATA, read_label_studio, read_prodigy
from foreknow.io.list_cells import parse_structured_cell

_SPAN_COLUMNS = ("spans", "entities", "annotations", "label", "labels")
_TAG_COLUMNS = ("tags", "ner_tags")
_IGNORED_COLUMNS = ("predictions", "drafts", "tokens")
_START_KEYS = ("start", "start_offset")
_END_KEYS = ("end", "end_offset")
_BINARY_VIEWS = ("ner", "spans", "pos")
"""Prodigy interfaces that ask about one span and say nothing about the other tokens."""
_MAX_OFFSET_DIGITS = 18


class Span(NamedTuple):
    start: int
    end: int
    label: str | None
    """None marks characters whose tags are unknown."""


class AnnotatedText(NamedTuple):
    text: str
    spans: list[Span] | None
    """None if the text has not been annotated."""
    is_complete: bool
    """Whether the tokens outside the spans are known to belong to no span."""
    fields: dict[str, Any]
    location: str


@dataclass
class AnnotatedCorpus:
    name: str
    columns: list[str]
    text_column: str
    iterate_texts: Callable[[], Iterator[AnnotatedText]]


class _RawSpan(NamedTuple):
    """A span as exported, before the unit of its offsets is known."""

    start: int
    end: int
    labels: list[str]
    quote: str | None
    answer: str | None
    is_doccano: bool


def _is_span(item: Any) -> bool:
    if isinstance(item, Mapping):
        return any(key in item for key in _START_KEYS) and ("label" in item or "labels" in item)
    return is_list(item) and len(item) == 3 and all(to_text(end).lstrip("-")[:1].isdigit() for end in list(item)[:2])


def _parse_span(item: Any, column: str, location: str) -> _RawSpan:
    if not _is_span(item):
        raise RowError(f"{location}: {item!r:.60} is not a span with a start, an end and a label.")
    is_doccano = "start_offset" in item if isinstance(item, Mapping) else column in ("label", "labels")
    item = item if isinstance(item, Mapping) else dict(zip(("start", "end", "label"), item))
    offsets = [next((item[key] for key in keys if key in item), None) for keys in (_START_KEYS, _END_KEYS)]
    digits = [to_text(offset).removesuffix(".0") for offset in offsets]
    if not all(text.isdecimal() and len(text) <= _MAX_OFFSET_DIGITS for text in digits):
        raise RowError(f"{location}: span offsets must be integers from 0, got {offsets[0]!r} and {offsets[1]!r}.")
    labels = item["labels"] if is_list(item.get("labels")) else [item.get("label", item.get("labels"))]
    names = [name for label in labels if (name := to_text(label).strip())]
    quote = item.get("text") if isinstance(item.get("text"), str) else None
    return _RawSpan(int(digits[0]), int(digits[1]), names, quote, item.get("answer"), is_doccano)


def _parse_spans(values: Mapping[str, Any], columns: Sequence[str], location: str) -> list[_RawSpan] | None:
    """Return the spans of all `columns`, or None if every cell is blank."""
    spans: list[_RawSpan] | None = None
    for column in columns:
        cell: Any = parse_structured_cell(values.get(column), location)
        if is_list(cell):
            spans = [*(spans or ()), *(_parse_span(item, column, location) for item in cell)]
        elif to_text(cell).strip():
            raise RowError(f"{location}: {column!r} must be a list of spans, got {cell!r:.60}.")
    return spans


def _find_span_columns(examples: Examples, is_export: bool) -> list[str]:
    """Return the columns whose first nonempty cell is a list of spans. A file of token tags has none."""
    undecided = [name for name in examples.columns if name not in _IGNORED_COLUMNS]
    holds_spans: dict[str, bool] = {}
    has_empty_list: set[str] = set()
    for values, location in iterate_readable_rows(examples):
        for name in undecided:
            try:
                cell: Any = parse_structured_cell(values.get(name), location)
            except RowError:
                continue
            if is_list(cell) and not len(cell):
                has_empty_list.add(name)
            elif is_list(cell) or to_text(cell).strip():
                holds_spans[name] = is_list(cell) and _is_span(next(iter(cell)))
        if not is_export and any(holds_spans.get(name) is False for name in _TAG_COLUMNS):
            return []
        if not (undecided := [name for name in undecided if name not in holds_spans]):
            break
    columns = [name for name in examples.columns if holds_spans.get(name)]
    if not is_export:  # Other lists of spans, such as a model's output, are not annotations.
        columns = sorted(columns, key=lambda name: name not in _SPAN_COLUMNS)[:1]
    empty_columns = [name for name in _SPAN_COLUMNS if name in undecided and name in has_empty_list]
    return columns or (empty_columns[:1] if "text" in examples.columns else [])


def _convert_utf16_offset(text: str, offset: int) -> int:
    """Convert an offset in UTF-16 code units, which browsers count, to one in code points."""
    encoded = text.encode("utf-16-le", "surrogatepass")
    return len(encoded[: 2 * offset].decode("utf-16-le", "replace")) + max(offset - len(encoded) // 2, 0)


def _get_offsets(span: _RawSpan, text: str, is_utf16: bool) -> tuple[int, int]:
    if not is_utf16 or text.isascii():
        return span.start, span.end
    return _convert_utf16_offset(text, span.start), _convert_utf16_offset(text, span.end)


def _match_quote(span: _RawSpan, text: str) -> tuple[int, int] | None:
    """Return the offsets at which the span's own text stands, counted in either unit."""
    quote = span.quote or ""
    for is_utf16 in (False, True):
        start, end = _get_offsets(span, text, is_utf16)
        if text[start:end].split() in (quote.split(), quote.replace("\\n", "\n").split()):
            return start, end
    return None


def _count_misalignments(text: str, start: int, end: int) -> int:
    """Count the ends of a span that lie outside the text, on whitespace, or between two letters or digits."""
    if not start < end <= len(text):
        return 2
    splits = sum(0 < offset < len(text) and text[offset - 1 : offset + 1].isalnum() for offset in (start, end))
    return splits + text[start].isspace() + text[end - 1].isspace()


def _resolve_offsets(span: _RawSpan, text: str, is_utf16: bool, location: str) -> tuple[int, int]:
    offsets = _get_offsets(span, text, is_utf16) if span.quote is None else _match_quote(span, text)
    if offsets is None:
        quote = span.quote or ""
        index = text.find(quote, max(0, span.start - 50))
        hint = f" It stands at {index} to {index + len(quote)}." * (index >= 0)
        raise RowError(f"{location}: the span {quote!r:.60} is not at {span.start} to {span.end} of the text.{hint}")
    start, end = offsets
    if end > len(text):
        raise RowError(f"{location}: a span ends at {end}, past the text. The last valid offset is {len(text)}.")
    if start >= end:
        raise RowError(f"{location}: a span starts at {start}, so its end cannot be {end}.")
    return offsets


def _parse_decisions(example: Example, columns: Sequence[str]) -> tuple[list[_RawSpan] | None, bool]:
    """Return a row's spans and whether they are complete. Later Prodigy decisions override earlier ones."""
    values, location = example
    spans: dict[object, _RawSpan] | None = None
    is_complete = False
    for row in values.get(DECISIONS, [values]):
        row_spans = _parse_spans(row, columns, location)
        if row_spans is None and not (row.get("answer") == "accept" or to_text(row.get(ANNOTATION_ID))):
            continue
        row_spans = row_spans or []
        view = row.get("_view_id")
        is_binary = view in _BINARY_VIEWS if view else any(span.answer for span in row_spans)
        is_binary = is_binary or row.get("_is_binary") is True
        if row.get("answer") == "reject" and DECISIONS in values:
            if not is_binary:
                continue
            row_spans = [span._replace(answer="reject") for span in row_spans]
        elif not is_binary:
            spans = {}
            is_complete = True
        spans = (spans or {}) | {(span.start, span.end, *span.labels): span for span in row_spans}
    return None if spans is None else list(spans.values()), is_complete


def _select_text_column(examples: Examples, span_columns: Sequence[str], preferred: Collection[str]) -> str:
    """Return the text field that most spans fit. Ties go to "text", and then to a field in `preferred`."""
    excluded = ("id", "answer", *span_columns, *LABEL_STUDIO_METADATA, *_IGNORED_COLUMNS)
    candidates = [name for name in examples.columns if name not in excluded and not name.startswith("_")]
    fit_counts = Counter[str]()
    for example, spans in _iterate_raw_spans(examples, span_columns):
        for name in candidates:
            if isinstance(text := example.values.get(name), str) and text:
                fit_counts[name] += sum(span.quote is not None and bool(_match_quote(span, text)) for span in spans)
    best = [name for name, count in fit_counts.items() if count == max(fit_counts.values())]
    if "text" in best or ("text" in candidates and not fit_counts.total()):
        return "text"
    best = [name for name in best if name in preferred] or best
    if len(best) != 1:
        raise DataError(
            f"{examples.name}: cannot tell which field holds the annotated text. Name it with "
            f"{format_option('text')}. The fields are: {format_truncated(best or examples.columns)}."
        )
    return best[0]


def _iterate_raw_spans(examples: Examples, columns: Sequence[str]) -> Iterator[tuple[Example, list[_RawSpan]]]:
    return iterate_readable_rows(map(lambda example: (example, _parse_decisions(example, columns)[0] or []), examples))  # noqa: C417


def _detect_utf16(examples: Examples, span_columns: Sequence[str], text_column: str) -> bool:
    """Return whether offsets without a span text count UTF-16 code units.

    The unit that aligns more spans with words in the whole file is chosen. A tie means UTF-16 in doccano's layout.
    """
    margin = 0
    is_doccano = False
    for example, spans in _iterate_raw_spans(examples, span_columns):
        text = to_text(example.values.get(text_column))
        for span in spans if not text.isascii() else ():
            is_doccano |= span.is_doccano
            margin += _count_misalignments(text, span.start, span.end)
            margin -= _count_misalignments(text, *_get_offsets(span, text, True))
    return margin > 0 or (margin == 0 and is_doccano)


def read_annotations(
    examples: Examples, label_columns: Collection[str], text_columns: Collection[str]
) -> AnnotatedCorpus | None:
    """Return the annotated texts of an export, or None if `examples` hold no character spans.

    Args:
        label_columns: The span columns to read. If empty, all of Label Studio's controls are read.
        text_columns: The fields to prefer if several could hold the text.
    """
    label_studio = read_label_studio(examples)
    rows = label_studio[0] if label_studio else examples
    span_columns = _find_span_columns(rows, label_studio is not None)
    if label_columns and (label_studio or set(label_columns) <= set(rows.columns)):
        rows.require_columns(label_columns, "tagging")
        selected = Examples(rows.name, [*label_columns, "text"], rows.rows)
        span_columns = _find_span_columns(selected, True)
    is_tokenized = "tokens" in rows.columns and not set(_TAG_COLUMNS).isdisjoint(rows.columns)
    if not span_columns and (is_tokenized or not label_studio):
        return None
    rows = read_prodigy(rows) or rows
    text_column = _select_text_column(rows, span_columns, text_columns)
    is_utf16 = _detect_utf16(rows, span_columns, text_column)
    columns = [name for name in rows.columns if name not in (*span_columns, "tokens")]

    def parse_row(example: Example) -> AnnotatedText:
        values, location = example
        text = to_text(values.get(text_column))
        raw_spans, is_complete = _parse_decisions(example, span_columns)
        spans = []
        for span in raw_spans or ():
            offsets = _resolve_offsets(span, text, is_utf16, location)
            labels = span.labels if span.answer in (None, "accept") else [None]
            spans += [Span(*offsets, label) for label in labels]
        fields = {name: values.get(name) for name in columns}
        return AnnotatedText(text, None if raw_spans is None else spans, is_complete, fields, location)

    return AnnotatedCorpus(rows.name, columns, text_column, lambda: map(parse_row, rows))
