"""A frozen, pretrained image model, whose features are computed once for each image."""

import hashlib
import os
import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import nn

from foreknow.errors import ModelError
from foreknow.io.images import open_image, read_image_bytes
from foreknow.nn.manifest import ImagePreprocessing
from foreknow.nn.pretrained import SAFE_LOADING_OPTIONS, suppress_transformers_output, wrap_loading_errors
from foreknow.runtime.devices import use_mixed_precision
from foreknow.runtime.progress import show_progress_bar

DEFAULT_BACKBONE = "facebook/dinov2-small"
_BATCH_SIZE = 8
_DEFAULT_EDGE_LENGTH = 224
_CACHE_TIMEOUT = 60
_OPTIONAL_WEIGHT = re.compile(r"pooler\.|mask_token|num_batches_tracked")


def _open_feature_cache() -> sqlite3.Connection:
    """Open the database in the user's cache directory, or an in-memory one if that directory is unusable."""
    statement = "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)"
    with suppress(OSError, RuntimeError, sqlite3.Error):
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "foreknow"
        directory.mkdir(parents=True, exist_ok=True)
        return sqlite3.connect(directory / "features.sqlite", timeout=_CACHE_TIMEOUT).execute(statement).connection
    return sqlite3.connect(":memory:").execute(statement).connection


@torch.no_grad()
def _inspect_output_layout(model: nn.Module, height: int, width: int) -> tuple[int, bool]:
    """Return the `prefix_count` and `use_pooler` of `ImagePreprocessing`, from the model's output for a blank image."""
    outputs = model(pixel_values=torch.zeros(1, 3, height, width))
    if outputs.last_hidden_state.ndim != 3:
        return 0, False
    prefix_count = 0
    if patch_size := getattr(model.config, "patch_size", None):
        patch_count = np.prod(np.array([height, width]) // patch_size)
        prefix_count = max(0, outputs.last_hidden_state.shape[1] - int(patch_count))
    # A `pooler` layer with weights is often left random by a checkpoint.
    has_pooler_weights = any(key.startswith("pooler.") for key in model.state_dict())
    return prefix_count, outputs.get("pooler_output") is not None and not has_pooler_weights


def _read_preprocessing(name: str, model: nn.Module) -> ImagePreprocessing:
    """Return the preprocessing of the model's image processor, with that class's defaults, and its token layout."""
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name, backend="pil", trust_remote_code=False)

    def get_setting[Value](switch: str, key: str, default: Value) -> Value:
        value = getattr(processor, key, None) if getattr(processor, switch, False) else None
        return default if value is None else value

    size = dict(get_setting("do_center_crop", "crop_size", None) or getattr(processor, "size", None) or {})
    edge_length = size.get("shortest_edge") or min(filter(None, size.values()), default=_DEFAULT_EDGE_LENGTH)
    width = int(size.get("width") or edge_length)
    height = int(size.get("height") or edge_length)
    image_mean = np.broadcast_to(get_setting("do_normalize", "image_mean", 0.0), 3)
    image_std = np.broadcast_to(get_setting("do_normalize", "image_std", 1.0), 3)
    if getattr(processor, "rescale_offset", False):  # EfficientNet subtracts 1 after rescaling.
        image_mean = image_mean + 1
    if getattr(processor, "include_top", False):  # EfficientNet divides by the deviation twice.
        image_std = image_std * processor.image_std
    prefix_count, use_pooler = _inspect_output_layout(model, height, width)
    return {
        "width": width,
        "height": height,
        "resample": int(get_setting("do_resize", "resample", Image.Resampling.BICUBIC)),
        "rescale_factor": get_setting("do_rescale", "rescale_factor", 1.0),
        "image_mean": image_mean.tolist(),
        "image_std": image_std.tolist(),
        "flip_channels": bool(getattr(processor, "do_flip_channel_order", False)),
        "prefix_count": prefix_count,
        "use_pooler": use_pooler,
    }


class Backbone(nn.Module):
    """A frozen image model.

    Features are the model's pooled output or class token, if it has one, then the mean and the maximum over patches.
    Register and distillation tokens are not patches.

    Args:
        name: A Hugging Face name or a directory. Of an image-text model, such as CLIP, the vision model is used.
        preprocessing: The attribute `preprocessing` of a stored backbone. By default it is read from the model's files.
    """

    def __init__(self, name: str, preprocessing: ImagePreprocessing | None = None) -> None:
        super().__init__()
        from transformers import AutoModel

        with wrap_loading_errors("image model", name, "preprocessor_config.json"):
            model, loading_info = AutoModel.from_pretrained(name, **SAFE_LOADING_OPTIONS, output_loading_info=True)
        self.model = getattr(model, "vision_model", model) if hasattr(model, "text_model") else model
        if self.model.main_input_name != "pixel_values":
            raise ModelError(f"{name!r} is not an image model, such as DINOv2, ViT or ResNet.")
        if missing := sorted(key for key in loading_info["missing_keys"] if not _OPTIONAL_WEIGHT.search(key)):
            raise ModelError(f"The image model {name!r} lacks {len(missing)} of its weights, such as {missing[0]}.")
        self.model.eval().requires_grad_(False)
        if preprocessing is None:
            if hasattr(self.model.config, "mask_ratio"):  # A masked autoencoder would drop random patches.
                self.model.config.mask_ratio = 0.0
            with wrap_loading_errors("image model", name, "preprocessor_config.json"):
                preprocessing = _read_preprocessing(name, self.model)
        self.preprocessing = preprocessing

    def write_pretrained(self, directory: Path) -> None:
        """Write the image model as a Hugging Face directory."""
        with suppress_transformers_output():
            self.model.save_pretrained(directory)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode."""
        return self

    @cached_property
    def _fingerprint(self) -> bytes:
        """A hash of the weights and preprocessing, so that a saved model shares the cache of its training run."""
        digest = hashlib.sha256(repr(sorted(self.preprocessing.items())).encode())
        for name, tensor in sorted(self.model.state_dict().items()):
            if not name.startswith("pooler."):  # Often left random by a checkpoint, and never read here.
                digest.update(tensor.cpu().contiguous().numpy())
        return digest.digest()

    def _decode_image(self, content: bytes, path: str, source_location: str) -> np.ndarray:
        """Resize the whole image to the model's input size, as a center crop would lose objects near the edges."""
        size = (self.preprocessing["width"], self.preprocessing["height"])
        image = open_image(content, max(size), path, source_location)
        return np.asarray(image.resize(size, Image.Resampling(self.preprocessing["resample"])))

    @torch.no_grad()
    def _encode_images(self, pixels: list[np.ndarray]) -> np.ndarray:
        """Return the features `(images, width)` of images `(height, width, 3)` of bytes."""
        device = self.model.device
        mean = torch.tensor(self.preprocessing["image_mean"], device=device)
        scale = torch.tensor(self.preprocessing["image_std"], device=device)
        rescaled = torch.as_tensor(np.stack(pixels), device=device) / (1 / self.preprocessing["rescale_factor"])
        inputs = ((rescaled - mean) / scale).permute(0, 3, 1, 2)
        with use_mixed_precision(device, True):
            outputs = self.model(pixel_values=inputs.flip(1) if self.preprocessing["flip_channels"] else inputs)
        states = outputs.last_hidden_state.float()
        summary = []
        if states.ndim == 4:
            patches = states.flatten(2).mT
        else:
            patches = states[:, self.preprocessing["prefix_count"] :]
            if self.preprocessing["use_pooler"]:
                summary = [outputs.pooler_output.float().flatten(1)]
            elif self.preprocessing["prefix_count"]:
                summary = [states[:, 0]]
        return torch.cat([*summary, patches.mean(1), patches.amax(1)], 1).cpu().numpy()

    def _compute_batch_features(
        self, cache: sqlite3.Connection, paths: Sequence[str], source_locations: Sequence[str]
    ) -> list[np.ndarray]:
        contents = list(map(read_image_bytes, paths, source_locations))
        keys = [hashlib.sha256(self._fingerprint + content).digest() for content in contents]
        rows = [cache.execute("SELECT value FROM features WHERE key = ?", (key,)).fetchone() for key in keys]
        if uncached := [index for index, row in enumerate(rows) if row is None]:
            pixels = [self._decode_image(contents[index], paths[index], source_locations[index]) for index in uncached]
            for index, vector in zip(uncached, self._encode_images(pixels)):
                rows[index] = (vector.tobytes(),)
            entries = [(keys[index], *rows[index]) for index in uncached]
            with suppress(sqlite3.Error), cache:  # If the disk is full, the features are computed again next time.
                cache.executemany("REPLACE INTO features VALUES (?, ?)", entries)
        return [np.frombuffer(row[0], dtype=np.float32) for row in rows]

    def compute_features(self, paths: Sequence[str], source_locations: Sequence[str]) -> list[np.ndarray]:
        """Return a float32 vector for each image file. Vectors are cached by file content, so files may move or change.

        Args:
            paths: The image files.
            source_locations: The row that names each file, for error messages.
        """
        vectors: list[np.ndarray] = []
        with closing(_open_feature_cache()) as cache, show_progress_bar("Reading images", len(paths)) as advance:
            for start in range(0, len(paths), _BATCH_SIZE):
                batch = slice(start, start + _BATCH_SIZE)
                vectors += self._compute_batch_features(cache, paths[batch], source_locations[batch])
                advance(len(paths[batch]), "")
        return vectors
