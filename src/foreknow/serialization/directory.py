"""The model directory: `model.json`, and the one subdirectory of weights that it names.

New weights are written beside the old ones, and then `model.json` is replaced atomically. So the directory holds one
complete model whenever the writer stops. Writers hold a lock, and readers need none.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from foreknow.data.sources import PathLike
from foreknow.errors import ModelError, format_option
from foreknow.serialization.integrity import add_checksums, find_integrity_error
from foreknow.serialization.state import JsonObject

FORMAT_VERSION = 2
MANIFEST_NAME = "model.json"
_WEIGHTS_DIRECTORY_NAME = re.compile(r"weights-[0-9a-f]{12}")
_LOCK_NAME = ".writing"


@contextmanager
def wrap_errors(action: str) -> Iterator[None]:
    """Convert what a full disk or a damaged file raises into a `ModelError` that starts "Cannot `action`"."""
    try:
        yield
    except (ModelError, MemoryError):
        raise
    except Exception as error:  # The tokenizers library raises no more specific type.
        raise ModelError(f"Cannot {action}: {type(error).__name__}: {error}") from error


def _is_model_file(path: Path) -> bool:
    return bool(_WEIGHTS_DIRECTORY_NAME.fullmatch(path.name)) or path.name in (_LOCK_NAME, MANIFEST_NAME)


def check_writable(path: PathLike) -> None:
    """Raise `ModelError` if saving to `path` would fail, or would overwrite something that is not a model."""
    directory = Path(path)
    if (directory / MANIFEST_NAME).exists():
        read_manifest(directory)
    elif directory.exists() and (not directory.is_dir() or not all(map(_is_model_file, directory.iterdir()))):
        raise ModelError(f"{directory} exists and is not a model. Choose a new or empty directory.")
    ancestor = next(candidate for candidate in (directory, *directory.absolute().parents) if candidate.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise ModelError(f"Cannot write to {ancestor}. Choose another directory for the model.")


def check_replaceable_model(path: PathLike, task_name: str, overwrite: bool) -> None:
    """Refuse to train into `path` if that would lose a model that training `task_name` cannot produce again."""
    check_writable(path)
    if overwrite or not (Path(path) / MANIFEST_NAME).exists():
        return
    root, _ = read_manifest(path)
    hint = f"Choose another directory, or give {format_option('overwrite', True)} to replace it."
    if (stored_task := root["task"]["name"]) != task_name:
        raise ModelError(f"{path} holds a model of the task {stored_task!r}, not {task_name!r}. {hint}")
    if root.get("is_updated"):
        raise ModelError(f"{path} holds a model whose facts or documents were updated after training. {hint}")
    if task_name == "answer" and "is_updated" not in root:
        raise ModelError(f"{path} holds a format 1 model, which may have been updated after training. {hint}")


@contextmanager
def _acquire_write_lock(directory: Path) -> Iterator[None]:
    from filelock import FileLock

    with FileLock(directory / _LOCK_NAME):
        try:
            yield
        finally:
            with suppress(OSError):
                (directory / _LOCK_NAME).unlink()


def _remove_unused_weights(directory: Path) -> None:
    """Delete the weights of an earlier model, and those of writers that failed or were killed."""
    current_name = read_manifest(directory)[1].name if (directory / MANIFEST_NAME).exists() else None
    for child in directory.iterdir():
        if _WEIGHTS_DIRECTORY_NAME.fullmatch(child.name) and child.name != current_name:
            shutil.rmtree(child, ignore_errors=True)


def _flush_files(weights_directory: Path) -> None:
    for path in filter(Path.is_file, weights_directory.rglob("*")):
        with suppress(OSError):  # safetensors writes files that only the owner can read. Some file systems lack modes.
            shutil.copymode(weights_directory / MANIFEST_NAME, path)
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def write_directory(path: PathLike, write_files: Callable[[Path], JsonObject]) -> None:
    """Replace the model at `path`. `write_files` fills a new weights directory and returns the manifest's entries."""
    check_writable(path)
    directory = Path(path)
    weights_directory = directory / f"weights-{uuid.uuid4().hex[:12]}"
    with wrap_errors(f"write {directory}"), _acquire_write_lock(directory):
        _remove_unused_weights(directory)
        try:
            weights_directory.mkdir()
            root: JsonObject = {"foreknow_format": FORMAT_VERSION, "weights": weights_directory.name}
            root |= write_files(weights_directory)
            staged_manifest = weights_directory / MANIFEST_NAME
            staged_manifest.write_text(json.dumps(add_checksums(root, weights_directory), indent=1), encoding="utf-8")
            _flush_files(weights_directory)
            staged_manifest.replace(directory / MANIFEST_NAME)
        finally:
            _remove_unused_weights(directory)


def read_manifest(path: PathLike) -> tuple[JsonObject, Path]:
    """Return the contents of `model.json`, and the weights directory that it names."""
    file = Path(path) / MANIFEST_NAME
    if not file.is_file():
        raise ModelError(f"{path} is not a model: it holds no {MANIFEST_NAME}. Training creates one.")
    with wrap_errors(f"read {file}, which is damaged or is not foreknow's"):
        root = json.loads(file.read_text(encoding="utf-8"))
        if (version := root["foreknow_format"]) > FORMAT_VERSION:
            raise ModelError(f"{path} has format {version}, newer than {FORMAT_VERSION}. Upgrade foreknow.")
        if not _WEIGHTS_DIRECTORY_NAME.fullmatch(root["weights"]):
            raise ValueError(f"{root['weights']!r} is not the name of a weights directory")
    return root, Path(path).absolute() / root["weights"]


def read_directory[Result](path: PathLike, read_files: Callable[[JsonObject, Path], Result]) -> Result:
    """Verify the checksums, and call `read_files` on the manifest and the weights directory.

    If a writer replaces the model meanwhile, the new one is read.
    """
    while True:
        root, weights_directory = read_manifest(path)
        try:
            with wrap_errors(f"read {path}, which is damaged"):
                if error := find_integrity_error(root, weights_directory):
                    raise ModelError(f"{path} is damaged: {error}. Copy the directory again, or train it again.")
                result = read_files(root, weights_directory)
        except ModelError:
            if read_manifest(path)[1] == weights_directory:
                raise
        else:
            if read_manifest(path)[1] == weights_directory:
                return result
