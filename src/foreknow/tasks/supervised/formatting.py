"""The command line's plain output for the predictions of classifiers."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from foreknow.data.cells import to_text
from foreknow.report.text import format_change, format_edges, format_row
from foreknow.tasks.supervised.predictions import ExplanationEntry

type PredictionFields = Mapping[str, Any]
"""A prediction of `classify`, `tag` or `nodes`."""


def format_prediction_row(prediction: PredictionFields, cells: Iterable[str]) -> str:
    """Return one line with the kept input cells, and then `cells` or the row's error."""
    input_cells = map(to_text, prediction.get("kept", {}).values())
    result_cells = ["", f"Error: {prediction['error']}"] if "error" in prediction else cells
    return format_row([*input_cells, *result_cells])


def _iterate_class_cells(prediction: PredictionFields) -> Iterator[str]:
    label = prediction["prediction"]
    if isinstance(label, Mapping):
        yield from (f"{column}={value or ''}" for column, value in label.items())
    else:
        yield label if isinstance(label, str) else "|".join(label or ())
    if "probability" in prediction:
        yield f"{prediction['probability']:.3f}"
    top = prediction.get("top", [])
    for ranking in top.values() if isinstance(top, Mapping) else [top]:
        yield from (f"{entry['label']} {entry['probability']:.3f}" for entry in ranking)


def _format_graph_evidence(entry: ExplanationEntry) -> list[str]:
    detections = ", ".join(f"{concept['name']} {concept['detection']:.2f}" for concept in entry.get("concepts", ()))
    heading = f"  {entry['name']}: detected {detections}" if detections else f"  {entry['name']}:"
    return [heading, *format_edges(entry["edges"])]


def format_class_prediction(prediction: PredictionFields) -> str:
    """Return a line with the label and its probability, followed by the lines of any explanation."""
    lines = [format_prediction_row(prediction, _iterate_class_cells(prediction))]
    explanation = prediction.get("explanation", [])
    for entry in explanation:
        if "edges" in entry:
            lines += _format_graph_evidence(entry)
    for entry in explanation:
        if "edges" not in entry:
            lines += format_change(entry["name"], entry["before"], entry["after"], entry["rules"])
    return "\n".join(lines)
