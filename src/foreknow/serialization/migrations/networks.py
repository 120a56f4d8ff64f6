"""Format 1 to format 2 for the networks, text encoders and table features that several tasks store."""

from collections.abc import Sequence
from typing import Any

from foreknow.serialization.state import JsonObject, ModelState

_BICUBIC_RESAMPLING = 3
_IMAGE_TENSOR_RENAMES = {
    "centre": "feature_mean",
    "scale": "feature_scale",
    "rates": "prior_logits",
    "concepts.keys": "concepts.node_keys",
    "concepts.own.weight": "concepts.node_head.weight",
    "concepts.own.bias": "concepts.node_head.bias",
    "concepts.pooled.weight": "concepts.pooled_head.weight",
}


def migrate_features(features: Sequence[JsonObject]) -> list[JsonObject]:
    """Convert table features, each of which was one categorical or one numeric column."""
    return [
        {
            "column": feature["name"],
            "vocabulary": feature["categories"],
            "tokenizer": "value",
            "mean": feature["mean"],
            "scale": feature["scale"],
            "has_missing_indicator": feature["blanks"],
            "date_format": None,
            "part": None,
            "value_count": 1,
            "quantiles": [],
            "normal_scores": [],
            "is_speculative": False,
        }
        for feature in features
    ]


def migrate_text_encoder() -> JsonObject:
    """Return the conventions that format 1 applied to every text encoder."""
    return {
        "prompt": "",
        "word_prefix": "",
        "lowercase": False,
        "max_length": None,
        "pooling_modes": ["mean"],
        "pool_special_tokens": False,
        "pool_prompt": False,
        "projection": [],
        "unsupported_modules": [],
    }


def _migrate_table_network(network: JsonObject) -> JsonObject:
    return {
        "kind": "table",
        "hidden_width": network["width"],
        "input_groups": [{"feature": feature, "weight": 1.0} for feature in migrate_features(network["features"])],
        "uninformative_columns": [],
    }


def _migrate_text_network(network: JsonObject) -> JsonObject:
    return {
        "kind": "text",
        "columns": [network["column"], *network.get("more", [])],
        "is_token_level": network["by_word"],
        "uses_cosine_head": network.get("by_angle", False),
        "encoder": migrate_text_encoder(),
    }


def _expand_channels(value: float | list[float]) -> list[float]:
    return value if isinstance(value, list) else [value] * 3


def _migrate_image_network(network: JsonObject) -> JsonObject:
    preprocessing = network["preparation"]
    return {
        "kind": "image",
        "column": network["column"],
        "detection_names": network["given"],
        "has_graph": network["graph"],
        "preprocessing": {
            "width": preprocessing["size"],
            "height": preprocessing["size"],
            "resample": _BICUBIC_RESAMPLING,
            "rescale_factor": 1 / 255,
            "image_mean": _expand_channels(preprocessing["image_mean"]),
            "image_std": _expand_channels(preprocessing["image_std"]),
            "flip_channels": False,
            "prefix_count": 1,
            "use_pooler": False,
        },
    }


def migrate_network(state: ModelState[Any], network: JsonObject) -> JsonObject:
    """Convert the manifest of a table, text or image network, and rename its tensors in `state`."""
    if network["kind"] == "text":
        return _migrate_text_network(network)
    if network["kind"] == "table":
        return _migrate_table_network(network)
    weights = state.tensors["image"]
    state.tensors["image"] = {_IMAGE_TENSOR_RENAMES.get(name, name): tensor for name, tensor in weights.items()}
    return _migrate_image_network(network)
