"""The stored form of a `repose` model. The weights are in "generator.safetensors"."""

from typing import TypedDict


class PoseTransferManifest(TypedDict):
    keypoint_count: int
    channel_count: int
    image_width: int
    image_height: int
