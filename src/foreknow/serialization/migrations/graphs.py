"""Format 1 to format 2 for `link` and `nodes`. The files of the facts are the same in both formats."""

from typing import Any

from foreknow.serialization.migrations.networks import migrate_features
from foreknow.serialization.migrations.rules import migrate_rule_source
from foreknow.serialization.migrations.supervised import migrate_class_schema
from foreknow.serialization.state import ModelState

_NODE_MODULE_NAMES = {
    "keys": "identity_keys",
    "identities": "identity_weights",
    "inputs": "input_weights",
    "first": "hidden_layer",
    "last": "output_layer",
}


def migrate_link(state: ModelState[Any]) -> None:
    old = state.manifest
    state.report = old["report"]
    state.manifest = {
        "has_custom_scorer": old["scorer"] != "complex",
        "rules": migrate_rule_source(old["rules"]) if old["rules"] else None,
        "confidences": old["confidences"],
    }
    tensors = state.tensors["embeddings"]
    tensors["self_loop_biases"] = tensors.pop("loops")
    state.tensors["validation"] = {"triples": tensors.pop("held")}


def migrate_nodes(state: ModelState[Any]) -> None:
    old = state.manifest
    network = old["network"]
    features = old["features"]
    teacher = None
    if old["rules"]:
        teacher = {
            "rules": migrate_rule_source(old["rules"]),
            "confidences": old["confidences"],
            "approximation": old["approximate"],
        }
    state.report = old["report"]
    state.manifest = {
        "schema": migrate_class_schema(old["task"]),
        "network": {
            "method": network["method"],
            "edge_type_count": network["kinds"],
            "dense_size": network["dense"],
            "sparse_size": network["words"],
            "hidden_size": network["width"],
            "output_size": network["outputs"],
        },
        "encoder": {
            "features": migrate_features(features["features"]),
            "count_columns": features["counts"],
            "vocabularies": features["words"],
        },
        "teacher": teacher,
    }
    tensors = state.tensors.pop("nodes")
    state.tensors["labels"] = {"nodes": tensors["nodes"], "targets": tensors["targets"]}
    state.tensors["features"] = {
        "dense": tensors["dense"],
        "sparse_values": tensors["data"],
        "sparse_columns": tensors["indices"],
        "sparse_row_offsets": tensors["indptr"],
    }
    state.tensors["network"] = {}
    for key, tensor in tensors.items():
        if key.startswith("network."):
            module, *path = key.removeprefix("network.").split(".")
            state.tensors["network"][".".join([_NODE_MODULE_NAMES.get(module, module), *path])] = tensor
