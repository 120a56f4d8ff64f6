"""Checksums of a model directory. They detect accidental damage, and are not a signature."""

import hashlib
import json
import re
from pathlib import Path

from foreknow.serialization.state import JsonObject

_FILE_CHECKSUMS_KEY = "checksums"
_MANIFEST_CHECKSUM_KEY = "checksum"
_CODE_LOADING_SETTING = re.compile(
    r'_implementation\w*": (\{[^}]*)?"[^"]*/|"(quantization_config|transformers_weights)": [^n]'
)
"""Settings on which transformers would fetch a kernel, import another library, or open a pickle."""


def _hash_file(path: Path) -> str:
    if path.suffix == ".json":  # Version control may change its line endings.
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_manifest(root: JsonObject) -> str:
    """Hash the JSON value, so that whitespace and the order of keys do not matter."""
    content = json.loads(json.dumps({key: value for key, value in root.items() if key != _MANIFEST_CHECKSUM_KEY}))
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def add_checksums(root: JsonObject, weights_directory: Path) -> JsonObject:
    """Return the manifest with a checksum of each file in `weights_directory`, and one of itself."""
    files = sorted(filter(Path.is_file, weights_directory.rglob("*")))
    checksums = {file.relative_to(weights_directory).as_posix(): _hash_file(file) for file in files}
    root = root | {_FILE_CHECKSUMS_KEY: checksums}
    return root | {_MANIFEST_CHECKSUM_KEY: _hash_manifest(root)}


def find_integrity_error(root: JsonObject, weights_directory: Path) -> str | None:
    """Describe the first file that is missing, changed or unsafe to load. Some format 1 models have no checksums."""
    has_checksums = _FILE_CHECKSUMS_KEY in root or _MANIFEST_CHECKSUM_KEY in root
    if has_checksums and root.get(_MANIFEST_CHECKSUM_KEY) != _hash_manifest(root):
        return "model.json has changed since it was saved"
    for name, checksum in root.get(_FILE_CHECKSUMS_KEY, {}).items():
        if not (weights_directory / name).is_file():
            return f"{weights_directory.name}/{name} is missing"
        if _hash_file(weights_directory / name) != checksum:
            return f"{weights_directory.name}/{name} has changed since it was saved"
    for file in weights_directory.glob("*/*config.json"):
        settings = json.dumps(json.loads(file.read_bytes()))
        if file.name == "adapter_config.json" or _CODE_LOADING_SETTING.search(settings):
            name = file.relative_to(weights_directory.parent).as_posix()
            return f"{name} asks for code from elsewhere, which is never run"
    return None
