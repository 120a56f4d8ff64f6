"""A model is never lost: saving, moving, interruption and resuming."""

import json
import shutil
from pathlib import Path

import pytest
from paths import STORED_DIRECTORY
from samples import ANIMAL_RULES, drop_columns, generate_animals, generate_sentences

import foreknow as fk
from foreknow.nn.table import TableNetwork
from foreknow.training import trainer


@pytest.fixture(scope="module")
def model():
    return fk.train("classify", generate_animals(40), rules=ANIMAL_RULES, epochs=3)


def test_a_moved_model_needs_neither_its_encoder_nor_its_word_lists(encoder, tmp_path):
    source = Path(shutil.copytree(encoder, tmp_path / "source"))
    (source / "cities.txt").write_text("Oslo\n")
    (source / "my.rules").write_text('forall i: word[i] in file("cities.txt") -> tag[i] = "B-LOC"')
    trained = fk.train(
        "tag", generate_sentences(10), rules=source / "my.rules", encoder=source, epochs=1, out=tmp_path / "model"
    )
    shutil.rmtree(source)
    moved = (tmp_path / "model").rename(tmp_path / "elsewhere")
    assert fk.load(moved).predict(["Oslo met Ann"]) == trained.predict(["Oslo met Ann"])
    files = [path for path in moved.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_save_leaves_the_earlier_model_whole(model, tmp_path, monkeypatch, error):
    model.save(tmp_path)
    before = sorted(tmp_path.rglob("*"))

    def fail(tensors, path):
        path.write_bytes(b"half")
        raise error

    monkeypatch.setattr("foreknow.serialization.store.save_file", fail)
    with pytest.raises((KeyboardInterrupt, fk.ForeknowError)):
        model.save(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
    assert fk.load(tmp_path).predict(generate_animals(5)) == model.predict(generate_animals(5))


def test_saving_replaces_a_model_and_nothing_else(model, tmp_path):
    model.save(tmp_path / "model")
    (tmp_path / "model" / "notes.txt").write_text("mine")
    model.save(tmp_path / "model")
    assert len(list((tmp_path / "model").iterdir())) == 3
    with pytest.raises(fk.ForeknowError, match="exists and is not a model"):
        model.save(tmp_path)


@pytest.mark.parametrize("stop_after", [3, 30, 48])
def test_an_interrupted_run_resumes_to_the_same_model(tmp_path, monkeypatch, stop_after):
    arguments = {
        "rules": f"{ANIMAL_RULES}?: x0 > 1 -> dog",
        "unlabelled": drop_columns(generate_animals(100, 1), "label"),
        "epochs": 10,
        "rounds": 2,
    }
    forward = TableNetwork.forward
    calls = []

    def count_forward_calls(self, features, fast=False):
        calls.extend([1] * self.training)
        if self.training and len(calls) == limit:
            raise KeyboardInterrupt
        return forward(self, features, fast)

    monkeypatch.setattr(TableNetwork, "forward", count_forward_calls)
    limit = None
    expected = fk.train("classify", generate_animals(80), **arguments).predict(generate_animals(9))
    steps = len(calls)
    monkeypatch.setattr(trainer, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer, "MIN_CHECKPOINT_INTERVAL_RATIO", 0)
    calls.clear()
    limit = stop_after
    with pytest.raises(KeyboardInterrupt):
        fk.train("classify", generate_animals(80), out=tmp_path / "model", **arguments)
    assert not (tmp_path / "model").exists()
    assert (
        fk.train("classify", generate_animals(80), out=tmp_path / "model", **arguments).predict(generate_animals(9))
        == expected
    )
    assert len(calls) == steps + 1 and [path.name for path in tmp_path.iterdir()] == ["model"]


def test_damaged_and_newer_directories_are_refused(model, tmp_path):
    with pytest.raises(fk.ForeknowError, match="is not a model"):
        fk.load(tmp_path)
    model.save(tmp_path)
    next(tmp_path.rglob("*.safetensors")).write_bytes(b"junk")
    with pytest.raises(fk.ForeknowError, match="damaged"):
        fk.load(tmp_path)
    (tmp_path / "model.json").write_text('{"foreknow_format": 99}')
    with pytest.raises(fk.ForeknowError, match="Upgrade foreknow"):
        fk.load(tmp_path)


@pytest.mark.parametrize(
    "name", [f"format-1-{kind}" for kind in ("table", "tag", "taxonomy", "fields", "spans", "answer", "graftnet")]
)
def test_stored_models_still_open(name):
    """These directories are never regenerated: a change that fails here needs a migration."""
    case = json.loads((STORED_DIRECTORY / f"{name}.json").read_text())
    predictions = fk.load(STORED_DIRECTORY / name).predict(case["examples"])
    assert [row["prediction"] for row in predictions] == [row["prediction"] for row in case["results"]]
    assert [row["probability"] for row in predictions] == pytest.approx(
        [row["probability"] for row in case["results"]], abs=1e-3
    )
