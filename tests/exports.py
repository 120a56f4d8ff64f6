"""The same annotated texts in each tool's format. A row is a text and its (start, end, label) spans."""

import json


def _build_span_values(text, spans):
    return [{"start": start, "end": end, "text": text[start:end], "labels": [label]} for start, end, label in spans]


FORMATS = {
    "studio.json": lambda text, spans: {
        "data": {"body": text},
        "annotations": [{"result": [{"type": "labels", "value": value} for value in _build_span_values(text, spans)]}],
    },
    "studio-min.json": lambda text, spans: (
        {"text": text, "annotation_id": 1} | ({"ner": _build_span_values(text, spans)} if spans else {})
    ),
    "doccano.jsonl": lambda text, spans: {"text": text, "label": spans},
    "doccano-relations.jsonl": lambda text, spans: {
        "text": text,
        "entities": [{"start_offset": start, "end_offset": end, "label": label} for start, end, label in spans],
    },
    "prodigy.jsonl": lambda text, spans: {
        "text": text,
        "answer": "accept",
        "spans": [{"start": start, "end": end, "label": label} for start, end, label in spans],
    },
}


def write_export(path, rows):
    records = [FORMATS[path.name](*row) for row in rows]
    path.write_text(json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records)))
    return path
