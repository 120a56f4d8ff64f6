"""Networks keep their outputs when they are stored, and when they are migrated from format 1."""

import json

import numpy as np
import pytest
import torch
from paths import STORED_DIRECTORY
from safetensors.torch import load_file

from foreknow.data.examples import Example
from foreknow.nn.factory import ClassifierSpec, create_classifier_network
from foreknow.nn.manifest import NetworkManifest
from foreknow.nn.storage import restore_network
from foreknow.serialization.directory import read_manifest
from foreknow.serialization.migrations.networks import migrate_network
from foreknow.serialization.state import ModelState
from foreknow.serialization.store import get_manifest_schema, read_state, write_state


def save_and_restore(network, label_names, directory):
    state = ModelState(manifest=network.to_manifest(), report={})
    network.store_weights(state)
    write_state(directory, "classify", state)
    restored_state = read_state(*read_manifest(directory), NetworkManifest)
    return restore_network(restored_state, restored_state.manifest, label_names)


@torch.no_grad()
def compute_logits(network, examples):
    return network.eval()(network.extract_features(examples))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("table", {"age": 30, "income": 1.5, "city": "oslo"}),
        ("tag", {"tokens": ["a", "b"]}),
        ("taxonomy", {"a": "one", "b": "two"}),
        ("image", {"image": str(STORED_DIRECTORY / "format-1-image.png"), "detections": "sky:0.5"}),
    ],
)
def test_migrated_network_is_valid_and_survives_saving(name, values, tmp_path):
    root, directory = read_manifest(STORED_DIRECTORY / f"format-1-{name}")
    state = ModelState(
        manifest=root,
        report={},
        tensors={file.stem: load_file(file) for file in directory.glob("*.safetensors")},
        documents={file.stem: json.loads(file.read_bytes()) for file in directory.glob("*.json")},
        directories={child.name: child for child in directory.iterdir() if child.is_dir()},
    )
    manifest = migrate_network(state, root["network"])
    get_manifest_schema(NetworkManifest).validate_python(manifest, strict=True, extra="forbid")
    label_names = root["task"]["names"]
    network = restore_network(state, manifest, label_names)
    restored = save_and_restore(network, label_names, tmp_path / "model")
    examples = [Example(values, "row 1")]
    torch.testing.assert_close(compute_logits(restored, examples), compute_logits(network, examples), rtol=0, atol=0)


def test_joint_network_keeps_its_logits(tmp_path):
    encoder_directory = read_manifest(STORED_DIRECTORY / "format-1-tag")[1] / "encoder"
    targets = np.arange(120) % 2
    examples = [
        Example({"text": "a b", "size": f"{target + index / 500:.3f}", "code": f"c{index % 40}"}, f"row {index}")
        for index, target in enumerate(targets)
    ]
    spec = ClassifierSpec(
        label_names=["even", "odd"],
        is_multilabel=False,
        text_columns=["text"],
        side_columns=["size", "code"],
        encoder_name=str(encoder_directory),
    )
    network = create_classifier_network(spec, examples, targets)
    network.finish_training()
    restored = save_and_restore(network, spec.label_names, tmp_path / "model")
    assert restored.to_manifest() == network.to_manifest()
    assert restored.to_manifest()["kind"] == "joint"
    torch.testing.assert_close(compute_logits(restored, examples), compute_logits(network, examples), rtol=0, atol=0)
