"""The stored formats. The files in tests/stored are never regenerated: a change that fails here needs a migration."""

import json

import pytest
from paths import STORED_DIRECTORY
from PIL import Image
from safetensors import safe_open

import foreknow as fk
from foreknow.serialization.store import get_manifest_schema
from foreknow.tasks.registry import TASKS, get_task

FORMAT_1_NAMES = sorted(
    path.parent.name.removeprefix("format-1-") for path in STORED_DIRECTORY.glob("format-1-*/model.json")
)
FORMAT_2_NAMES = sorted(
    path.parent.name.removeprefix("format-2-") for path in STORED_DIRECTORY.glob("format-2-*/model.json")
)
QUERIES = {
    "forecast": {"t": [12.0, 13.0]},
    "solve": {"t": [0.1, 0.9], "x": [1.0, 4.0]},
    "infill": ["the big cat ____ today ."],
    "image": [{"image": str(STORED_DIRECTORY / "format-1-image.png"), "detections": "sky:0.9"}],
    "repose": [{"image": str(STORED_DIRECTORY / "format-1-repose.png"), "keypoints": [5, 4, 2, 11, 12, 2]}],
}


def read_json(name):
    return json.loads((STORED_DIRECTORY / name).read_text(encoding="utf-8"))


def predict_stored_queries(directory, name):
    predictions = fk.load(directory, "cpu").predict(QUERIES.get(name) or read_json(f"format-1-{name}.json")["examples"])
    return json.dumps(predictions, default=lambda image: Image.Image.tobytes(image).hex())


def describe_files(directory):
    """Return the name of each entry of the weights directory, with the names of its tensors or JSON keys."""
    layout = {}
    for path in next(directory.glob("weights-*")).iterdir():
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                layout[path.name] = sorted(file.keys())
        else:
            layout[path.name] = sorted(json.loads(path.read_bytes())) if path.suffix == ".json" else []
    return layout


def describe_schema(schema, definitions):
    """Return a JSON Schema with its references inlined, and without class names and docstrings."""
    if isinstance(schema, list):
        return [describe_schema(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return describe_schema(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {
        key: describe_schema(value, definitions)
        for key, value in schema.items()
        if key != "$defs" and not (key in ("title", "description") and isinstance(value, str))
    }


def describe_manifest(task_name):
    schema = get_manifest_schema(get_task(task_name).manifest_type).json_schema()
    return describe_schema(schema, schema.get("$defs"))


def test_every_task_has_a_format_1_model():
    assert {read_json(f"format-1-{name}/model.json")["task"]["name"] for name in FORMAT_1_NAMES} == set(TASKS)


@pytest.mark.parametrize("name", FORMAT_1_NAMES)
def test_a_format_1_model_is_saved_as_format_2_and_predicts_the_same(name, tmp_path):
    fk.load(STORED_DIRECTORY / f"format-1-{name}").save(tmp_path)
    assert json.loads((tmp_path / "model.json").read_bytes())["foreknow_format"] == 2
    assert describe_files(tmp_path) == read_json("format-2-layout.json")["files"][name]
    expected = predict_stored_queries(STORED_DIRECTORY / f"format-1-{name}", name)
    assert predict_stored_queries(tmp_path, name) == expected
    if name in FORMAT_2_NAMES:
        assert predict_stored_queries(STORED_DIRECTORY / f"format-2-{name}", name) == expected


@pytest.mark.parametrize("name", sorted({*FORMAT_2_NAMES} - {*FORMAT_1_NAMES}))
def test_a_model_that_only_format_2_can_hold_predicts_as_recorded(name):
    case = read_json(f"format-2-{name}.json")
    predictions = fk.load(STORED_DIRECTORY / f"format-2-{name}").predict(case["examples"])
    for prediction, expected in zip(predictions, case["results"], strict=True):
        assert prediction == expected | {"probability": pytest.approx(expected["probability"], abs=1e-3)}


@pytest.mark.parametrize("task_name", TASKS)
def test_the_manifest_schema_is_that_of_format_2(task_name):
    assert describe_manifest(task_name) == read_json("format-2-layout.json")["manifests"][task_name]


@pytest.mark.parametrize("change", [{"surplus": 1}, {"confidences": ["high"]}])
def test_a_manifest_that_does_not_match_its_schema_is_refused(change, tmp_path):
    fk.load(STORED_DIRECTORY / "format-1-table").save(tmp_path)
    root = json.loads((tmp_path / "model.json").read_bytes())
    del root["checksum"], root["checksums"]
    (tmp_path / "model.json").write_text(json.dumps(root | {"model": root["model"] | change}))
    with pytest.raises(fk.ForeknowError, match=f"(?s)damaged.*{next(iter(change))}"):
        fk.load(tmp_path)
