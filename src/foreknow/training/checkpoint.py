"""Checkpoint files, from which an interrupted training run resumes."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from foreknow.data.sources import PathLike
from foreknow.runtime.distributed import get_process_group
from foreknow.serialization.directory import wrap_errors

_LAYOUT_VERSION = "2"
"""Increment this when the tensor names or the state keys of a checkpoint change."""
_TEMPORARY_FILE_PATTERN = r"stage-\d+\.partial|\.tmp\w{6}"
"""`.tmpXXXXXX` is the name that safetensors gives a file while writing it."""

type CheckpointState = dict[str, Any]
"""The JSON-serializable part of a checkpoint."""


class Checkpoints:
    """The checkpoints of a training run, one file per stage. In distributed training, only rank 0 accesses the files.

    Args:
        directory: The directory of the files, or None to disable checkpoints.
        fingerprint: Identifies the run. A file with another fingerprint or layout version is ignored.
    """

    def __init__(self, directory: PathLike | None, fingerprint: str) -> None:
        self.directory = Path(directory) if directory else None
        self.fingerprint = fingerprint

    @classmethod
    def from_output_directory(cls, out: PathLike | None, identity: Iterable[object]) -> Self:
        """Return the checkpoints in `<out>.checkpoint`. The fingerprint hashes the `repr` of `identity`'s items."""
        if out is None and get_process_group().size == 1:
            return cls(None, "")
        digest = hashlib.sha256()
        for item in identity:
            digest.update(ascii(item).encode())
        return cls(None if out is None else f"{os.path.abspath(out)}.checkpoint", digest.hexdigest())

    def save(self, stage: int, tensors: dict[str, Tensor], state: CheckpointState) -> None:
        """Replace the checkpoint of `stage` atomically."""
        get_process_group().run_on_rank_zero(lambda: self._write_file(stage, tensors, state))

    def _write_file(self, stage: int, tensors: dict[str, Tensor], state: CheckpointState) -> None:
        if self.directory:
            with wrap_errors(f"write a checkpoint in {self.directory}"):
                self._remove_files(_TEMPORARY_FILE_PATTERN)
                self.directory.mkdir(parents=True, exist_ok=True)
                temporary_path = self.directory / f"stage-{stage}.partial"
                metadata = {"layout": _LAYOUT_VERSION, "fingerprint": self.fingerprint, "state": json.dumps(state)}
                save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, temporary_path, metadata)
                temporary_path.replace(temporary_path.with_suffix(".safetensors"))

    def load(self, stage: int) -> tuple[dict[str, Tensor], CheckpointState] | None:
        """Return the `(tensors, state)` that this run saved for `stage`, or None."""
        return get_process_group().run_on_rank_zero(lambda: self._read_file(stage))

    def _read_file(self, stage: int) -> tuple[dict[str, Tensor], CheckpointState] | None:
        if not self.directory or not (path := self.directory / f"stage-{stage}.safetensors").exists():
            return None
        with wrap_errors(f"read {path}; delete it to restart training"), safe_open(path, "pt") as file:
            metadata = file.metadata()
            if metadata.get("layout") != _LAYOUT_VERSION or metadata["fingerprint"] != self.fingerprint:
                return None
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return tensors, json.loads(metadata["state"])

    def clear(self) -> None:
        """Delete all checkpoint files."""
        self._remove_files(rf"{_TEMPORARY_FILE_PATTERN}|stage-\d+\.safetensors")

    def _remove_files(self, pattern: str) -> None:
        """Delete the files whose names match `pattern`, and the directory if it is then empty."""
        if self.directory and self.directory.is_dir():
            for path in self.directory.iterdir():
                if re.fullmatch(pattern, path.name):
                    path.unlink()
            with suppress(OSError):
                self.directory.rmdir()
