"""The stored form of a `forecast` model. `forecast.safetensors` holds `StateSpaceModel.arrays`."""

from typing import TypedDict

from foreknow.serialization.state import JsonObject
from foreknow.serialization.time_encoding import TimeEncodingManifest


class SensorLayoutManifest(TypedDict):
    """See `SensorLayout`."""

    time_column: str
    trajectory_column: str | None
    space_columns: list[str]
    channels: list[str]
    channel_columns: list[str]
    channel_positions: list[list[float]]
    time_encoding: TimeEncodingManifest | None


class ForecasterManifest(TypedDict):
    """The task's section of `model.json`."""

    problem: JsonObject
    """The entries of the problem file, which the equation parser validates."""
    horizon: int
    node_count: int | None
    layout: SensorLayoutManifest
