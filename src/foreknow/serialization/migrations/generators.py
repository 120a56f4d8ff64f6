"""Format 1 to format 2 for `infill` and `repose`."""

from typing import Any

from foreknow.serialization.state import ModelState

_DEFAULT_TOKEN_LIMITS = {"max_fill_tokens": 16, "context_tokens": 64}
"""The limits of a model that stores none."""
_POSE_MODULE_NAMES = {
    "look": "image_stem",
    "look_down": "image_downsampler",
    "look_deep": "image_summarizer",
    "pose": "pose_stem",
    "pose_down": "pose_downsampler",
    "join": "fusion",
    "first": "first_conv",
    "second": "second_conv",
    "steer": "modulation",
    "ups": "upsamplers",
    "fetch": "attention",
    "paint": "head",
}


def migrate_infill(state: ModelState[Any]) -> None:
    old = state.manifest
    limits = old.get("limits", _DEFAULT_TOKEN_LIMITS)
    state.report = old["report"]
    state.manifest = {
        "text_column": old["column"],
        "max_fill_tokens": limits["max_fill_tokens"],
        "context_tokens": limits["context_tokens"],
    }
    state.directories["generator"] = state.directories.pop("writer")


def migrate_repose(state: ModelState[Any]) -> None:
    old = state.manifest
    state.report = old["report"]
    state.manifest = {
        "keypoint_count": old["painter"]["points"],
        "channel_count": old["painter"]["width"],
        "image_width": old["canvas"]["width"],
        "image_height": old["canvas"]["height"],
    }
    state.tensors["generator"] = {
        ".".join(_POSE_MODULE_NAMES.get(part, part) for part in key.split(".")): tensor
        for key, tensor in state.tensors.pop("painter").items()
    }
