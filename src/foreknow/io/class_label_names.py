"""The names that Hugging Face data sets give to numbered labels."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from foreknow.data.sources import PathLike
from foreknow.errors import DataError
from foreknow.io.extras import import_extra
from foreknow.io.text import get_suffix, read_text


def _get_class_names(feature: Any) -> list[str]:
    while isinstance(feature, list) or (isinstance(feature, Mapping) and "feature" in feature):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    return list(map(str, feature["names"]))


def read_declared_names(path: PathLike, column: str) -> list[str]:
    """Return the class names in a Parquet file's metadata or in an adjacent `dataset_info.json`, if any."""
    with suppress(DataError, LookupError, TypeError, ValueError):
        if get_suffix(path) == ".parquet":
            metadata = import_extra("pyarrow.parquet", "formats", f"Reading {path}").read_schema(path).metadata
            return _get_class_names(json.loads(metadata[b"huggingface"])["info"]["features"][column])
    with suppress(DataError, LookupError, TypeError, ValueError):
        return _get_class_names(json.loads(read_text(Path(path).with_name("dataset_info.json")))["features"][column])
    return []
