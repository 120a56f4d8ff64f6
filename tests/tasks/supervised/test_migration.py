"""Format 1 models of `classify` and `tag` predict as they did, also after conversion to format 2."""

import json

import pytest
from paths import STORED_DIRECTORY

import foreknow as fk


@pytest.mark.parametrize("kind", ["table", "taxonomy", "fields", "image", "tag", "spans"])
def test_format_1_models_survive_saving_again(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(STORED_DIRECTORY)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    case = json.loads((STORED_DIRECTORY / f"format-1-{kind}.json").read_text())
    old_manifest = json.loads((STORED_DIRECTORY / f"format-1-{kind}" / "model.json").read_text())
    model = fk.load(f"format-1-{kind}")
    predictions = model.predict(case["examples"])
    for prediction, expected in zip(predictions, case["results"], strict=True):
        assert prediction["prediction"] == expected["prediction"]
        assert prediction["probability"] == pytest.approx(expected["probability"], abs=1e-3)

    model.save(tmp_path / "model")
    reloaded = fk.load(tmp_path / "model")
    assert reloaded.predict(case["examples"]) == predictions
    assert reloaded.schema == model.schema
    assert reloaded.report == old_manifest["model"]["report"]
    assert reloaded.required_rule_indices == old_manifest["model"]["leans_on"]
