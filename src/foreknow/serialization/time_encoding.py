"""The stored form of the mapping from dates to numbers."""

from typing import TypedDict

from foreknow.io.clock import TimeEncoding


class TimeEncodingManifest(TypedDict):
    """See `TimeEncoding`."""

    origin: float
    unit: str
    date_format: str | None
    duration: float


def store_time_encoding(encoding: TimeEncoding | None) -> TimeEncodingManifest | None:
    """Return `encoding` as JSON values. None, for a model that was trained on numeric times, stays None."""
    if encoding is None:
        return None
    return {
        "origin": float(encoding.origin),
        "unit": encoding.unit,
        "date_format": encoding.date_format,
        "duration": float(encoding.duration),
    }


def restore_time_encoding(manifest: TimeEncodingManifest | None) -> TimeEncoding | None:
    """Invert `store_time_encoding`."""
    if manifest is None:
        return None
    return TimeEncoding(manifest["origin"], manifest["unit"], manifest["date_format"], manifest["duration"])
