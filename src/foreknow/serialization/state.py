"""A model as plain data, between a task and the disk."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

type JsonObject = dict[str, Any]
"""A JSON object whose keys have no fixed schema."""
type Report = JsonObject
"""What training found. It is shown to users and stored as it is."""


@dataclass(kw_only=True)
class ModelState[Manifest]:
    """Everything that a model directory holds.

    Every key in `manifest`, `tensors` and `documents` is part of the stored format. Write keys as literals, never
    through `asdict` or `Class(**manifest)`, so that renaming an attribute cannot change the format.
    """

    manifest: Manifest
    """The task's section of `model.json`, as the `TypedDict` in `Task.manifest_type`."""
    report: Report
    tensors: dict[str, dict[str, "Tensor"]] = field(default_factory=dict)
    """The contents of each safetensors file, by file stem."""
    documents: dict[str, JsonObject] = field(default_factory=dict)
    """JSON that is too large for `model.json`, such as the names in a graph, by file stem."""
    directory_writers: dict[str, Callable[[Path], object]] = field(default_factory=dict)
    """When saving: for each subdirectory, the function that fills it with a pretrained model's files."""
    directories: dict[str, Path] = field(default_factory=dict)
    """When loading: the path of each such subdirectory."""
    is_updated: bool = False
    """Whether the model's knowledge changed after training, so that training again would not reproduce it."""
