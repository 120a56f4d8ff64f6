"""Writes a `ModelState` to a model directory, and reads one in any format version."""

import json
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import load_file, save_file

from foreknow.data.sources import PathLike
from foreknow.serialization.directory import FORMAT_VERSION, write_directory
from foreknow.serialization.migrations import migrate_format_1
from foreknow.serialization.state import JsonObject, ModelState

if TYPE_CHECKING:
    from pydantic import TypeAdapter


def write_state(path: PathLike, task_name: str, state: ModelState[Any]) -> None:
    """Replace the model at `path` atomically."""

    def write_files(directory: Path) -> JsonObject:
        for stem, tensors in state.tensors.items():
            contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
            save_file(contiguous, directory / f"{stem}.safetensors")
        for stem, document in state.documents.items():
            (directory / f"{stem}.json").write_text(json.dumps(document), encoding="utf-8")
        for name, write_subdirectory in state.directory_writers.items():
            write_subdirectory(directory / name)
        return {
            "task": {"name": task_name},
            "is_updated": state.is_updated,
            "model": state.manifest,
            "report": state.report,
        }

    write_directory(path, write_files)


@cache
def get_manifest_schema(manifest_type: type) -> "TypeAdapter[Any]":
    """Return the validator of a task's manifest `TypedDict`."""
    from pydantic import TypeAdapter

    return TypeAdapter(manifest_type)


def read_state(root: JsonObject, directory: Path, manifest_type: type) -> ModelState[Any]:
    """Read a model's files, migrate them to the current format, and validate the manifest.

    Args:
        root: The contents of `model.json`.
        directory: The weights directory that `root` names.
        manifest_type: The `TypedDict` that the task's manifest must match, with no other key.
    """
    state = ModelState[Any](
        manifest=root,
        report={},
        tensors={file.stem: load_file(file) for file in directory.glob("[!.]*.safetensors")},
        documents={file.stem: json.loads(file.read_bytes()) for file in directory.glob("[!.]*.json")},
        directories={child.name: child for child in directory.iterdir() if child.is_dir()},
    )
    if root["foreknow_format"] < FORMAT_VERSION:
        migrate_format_1(state)
    else:
        state.manifest = root["model"]
        state.report = root["report"]
        state.is_updated = root["is_updated"]
    get_manifest_schema(manifest_type).validate_python(state.manifest, strict=True, extra="forbid")
    return state
