"""Safe, quiet loading of Hugging Face models."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from foreknow.errors import ModelError

SAFE_LOADING_OPTIONS: dict[str, Any] = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}
"""For `from_pretrained`: no pickle is opened, and no code is run."""


@contextmanager
def suppress_transformers_output() -> Iterator[None]:
    """Silence the warnings and progress bars of transformers within the block."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


@contextmanager
def wrap_loading_errors(kind: str, name: str, companion: str = "a tokenizer") -> Iterator[None]:
    """Convert any error in the block to a `ModelError`.

    Args:
        kind: What is being loaded, such as "encoder".
        name: Its Hugging Face name or directory.
        companion: What the directory must hold besides the weights.
    """
    try:
        with suppress_transformers_output():
            yield
    except Exception as error:
        raise ModelError(
            f"Cannot load the {kind} {name!r}. Give a Hugging Face name that can be downloaded, or a directory "
            f"with safetensors weights and {companion}. {(str(error) or repr(error)).splitlines()[0]}"
        ) from error


def find_model_file(name: str, filename: str) -> Path | None:
    """Return the local path of `filename` in a model directory or Hub repository, or None if it has no such file."""
    from transformers.utils import cached_file

    path = cached_file(name, filename, _raise_exceptions_for_missing_entries=False)
    return None if path is None else Path(path)
