"""Image classification, with and without a concept graph."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from samples import generate_animals, write_csv
from sklearn.linear_model import Ridge

import foreknow as fk
from foreknow.nn.backbone import Backbone
from foreknow.nn.detector import fit_detector

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
GRAPH = [("red", "is a", "warm"), ("warm", "is a", "colour"), ("green", "is a", "colour"), ("blue", "near", "green")]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    from transformers import ViTConfig, ViTModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    directory = tmp_path_factory.mktemp("backbone")
    ViTModel(ViTConfig(image_size=8, patch_size=4, **sizes)).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text('{"size": {"height": 8, "width": 8}}')
    return str(directory)


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (tmp_path / "images" / name).mkdir(parents=True)
        for index in range(12):
            pixels = (colour + rng.integers(-30, 30, (10, 12, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / "images" / name / f"{index}.{'PNG' if index % 2 else 'jpg'}")
    return tmp_path / "images"


@pytest.mark.parametrize("width", [5, 40])
def test_leave_one_out_detections_match_a_refit(width, monkeypatch):
    monkeypatch.setattr("foreknow.nn.detector._RIDGE_PENALTIES", (1.0,))
    rng = np.random.default_rng(0)
    features = rng.normal(size=(20, width)) / width**0.5
    features -= features.mean(0)
    targets = (rng.random((20, 1)) < 0.4).astype(float)
    weights, biases, left_out = fit_detector(features, targets)
    full_fit = Ridge().fit(features, targets)
    refit = Ridge().fit(features[1:], targets[1:])
    scale = weights[0] / full_fit.coef_.ravel()[0]
    assert left_out[0] == pytest.approx((refit.predict(features[:1]).ravel() - targets.mean()) * scale + biases)


def test_the_search_is_local_batched_and_follows_importance():
    chain_triples = np.c_[np.arange(999), np.zeros(999, dtype=int), np.arange(1, 1000)]
    network = fk.GSNN(chain_triples, 1000, 1, expand=1)
    detections = torch.rand(4, 5)
    detected = [300, 200, 100, 400, 500]
    batch_search = network(detections, detected)
    for row, row_detections in enumerate(detections):
        single_search = network(row_detections[None], detected)
        nodes = batch_search.nodes[batch_search.examples == row]
        assert (
            nodes.tolist() == single_search.nodes.tolist()
            and len(nodes) == 3 * max(3, (row_detections > 0.5).sum()) + 2
        )
        torch.testing.assert_close(batch_search.outputs[batch_search.examples == row], single_search.outputs)
        frontier = np.flatnonzero(single_search.nodes[: len(single_search.importances[0])] % 100)
        assert abs(nodes[-2] - nodes[frontier[single_search.importances[0][frontier].argmax()]]) == 1
    assert len({tuple(edge) for edge in batch_search.edges}) == len(batch_search.edges)
    proximity = network.nearness([100])
    assert proximity[[100, 101, 98, 103, 104], [0] * 5] == pytest.approx([1, 0.3, 0.09, 0.027, 0])
    network.importance_loss(batch_search, proximity, np.ones((4, 1))).backward()
    assert network.importance.weight.grad.any()


def test_class_directories_and_the_feature_cache(backbone, images, tmp_path, monkeypatch):
    with pytest.warns(fk.ForeknowWarning, match="break hard rules"):
        model = fk.train(
            "classify", images, encoder=backbone, rules='label != "blue"', epochs=1, out=tmp_path / "model"
        )
    monkeypatch.setattr(Backbone, "_encode_images", None)
    moved = Path(shutil.copytree(images, tmp_path / "moved"))
    loaded = fk.load(tmp_path / "model")
    assert loaded.predict(moved) == model.predict(images)
    assert loaded.evaluate(moved)["accuracy"] == pytest.approx(2 / 3)
    assert loaded.predict([moved / "red" / "0.jpg"]) == loaded.predict(moved / "red" / "0.jpg")


def test_the_graph_generalizes_to_unseen_concepts(backbone, images):
    """The images are uninformative, and each detected concept occurs only once."""
    rng = random.Random(0)
    facts = [(f"thing{index}", "is a", ("tool", "toy")[index % 2]) for index in range(150)]
    rows = [
        {"image": str(images / "red" / f"{index % 6 * 2}.jpg"), "detections": f"{thing}:0.9", "label": kind}
        for index, (thing, _, kind) in enumerate(rng.sample(facts, 150))
    ]
    model = fk.train("classify", rows[:100], facts=facts, encoder=backbone, epochs=25, learning_rate=0.02)
    assert model.evaluate(rows[100:])["accuracy"] > 0.9
    evidence = model.predict(rows[-1:], explain=True)[0]["explanation"][0]
    assert [rows[-1]["detections"][:-4], "is a", rows[-1]["label"]] in evidence["edges"]


def test_is_a_edges_become_hard_rules_for_any_classifier():
    facts = [("dog", "is_a", "canine"), ("canine", "is_a", "pet"), ("pet", "is_a", "being"), ("being", "is_a", "pet")]
    rows = [row | {"label": "dog" if "dog" in row["label"] else "other"} for row in generate_animals(60)]
    with pytest.warns(fk.ForeknowWarning, match="The graph lacks 1 label"):
        model = fk.train("classify", rows, facts=facts, is_a="is a", classes=["pet", "being"], epochs=10)
    assert len(model.rules.rules) == 4
    dog_labels = [set(row["prediction"]) for row in model.predict(rows) if "dog" in row["prediction"]]
    assert dog_labels and all({"pet", "being"} <= labels for labels in dog_labels)


def test_unlabelled_images_and_columns_that_only_name_files(backbone, images):
    rows = [{"image": str(images / name / "0.jpg"), "label": name} for name in COLOURS]
    model = fk.train("classify", rows, unlabelled=images, facts=GRAPH, encoder=backbone, epochs=2, rounds=1)
    assert model.evaluate(images)["accuracy"] == 1
    rows_with_file_names = [row | {"photo": f"{index}.jpg"} for index, row in enumerate(generate_animals(20))]
    with pytest.warns(fk.ForeknowWarning, match="does not read photo"):
        assert fk.train("classify", rows_with_file_names, epochs=1).schema.image_column is None


def test_commands(run, backbone, images):
    files = sorted(images.glob("*/*"))
    write_csv(
        images / "all.csv", [{"path": f"{file.parent.name}/{file.name}", "label": file.parent.name} for file in files]
    )
    Path("graph.csv").write_text("\n".join(map(",".join, GRAPH)))
    options = f"images/all.csv --facts graph.csv --encoder {backbone} --epochs 3"
    run(f"train classify {options} --out model")
    assert run("evaluate model images --json")[0]["accuracy"] == 1
    assert "red: detected red" in run("predict model images/all.csv --explain")
    assert "paired seeds" in run(f"compare classify {options} --test images --seeds 2")
    run(f"train classify {options} --is-a is_a --class colour --out model")
    assert run("predict model images/red/0.jpg --json")[0]["prediction"] == ["colour", "red"]
    files[3].write_bytes(files[3].read_bytes()[:40])
    assert f"all.csv, line 5: cannot read the image images/blue/{files[3].name}" in run(
        "predict model images/all.csv", code=2
    )
    Path("graph.csv").write_text("redd,near,gren\nblu,near,gren\n")
    assert "'green'. Did you mean 'gren'" in run(f"train classify {options} --out other", code=2)
