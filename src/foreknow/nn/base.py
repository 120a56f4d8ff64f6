"""The interface between a supervised task and its network, and dropout that does not depend on sharding."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.data.examples import Example
from foreknow.nn.manifest import NetworkManifest
from foreknow.serialization.state import JsonObject, ModelState

type ParameterGroup = dict[str, Any]
"""A parameter group of `torch.optim`."""

_BYTE_VALUE_COUNT = 256


class BatchShard(NamedTuple):
    """The examples of a batch that one process computes."""

    row_counts: np.ndarray
    """For each example of the whole batch, the number of tensor rows that it occupies."""
    indices: np.ndarray
    """The indices in the batch of this process's examples."""

    @property
    def row_mask(self) -> np.ndarray:
        """For each row of the whole batch, whether it belongs to this shard."""
        return np.isin(np.arange(len(self.row_counts)), self.indices).repeat(self.row_counts)


_CURRENT_SHARD: ContextVar[BatchShard | None] = ContextVar("batch_shard", default=None)


def get_batch_shard() -> BatchShard | None:
    """Return the shard of the innermost `use_batch_shard` block, or None if the whole batch is being computed."""
    return _CURRENT_SHARD.get()


@contextmanager
def use_batch_shard(shard: BatchShard | None) -> Iterator[None]:
    """Make `Dropout` sample a mask for the whole batch and apply the rows of `shard`.

    Training then gives the same result for any number of processes.
    """
    token = _CURRENT_SHARD.set(shard)
    try:
        yield
    finally:
        _CURRENT_SHARD.reset(token)


class Schedule(NamedTuple):
    """A network's default batch size and number of optimizer steps."""

    batch_size: int
    step_count: int


class Network(nn.Module):
    """Maps the features of examples to logits, `(examples, outputs)` or padded `(examples, tokens, outputs)`."""

    is_pretrained: bool
    """Whether the network contains a pretrained model."""
    head: nn.Linear
    columns: list[str]
    """The input columns that data must have."""
    optional_columns: Sequence[str] = ()
    """The input columns that improve predictions, but that the network was also trained to do without."""

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def extract_features(self, examples: Sequence[Example]) -> list[Any]:
        """Preprocess each example, once for all epochs. The `len` of a result estimates the cost of `forward`."""
        raise NotImplementedError

    def forward(self, features: Sequence[Any], fast: bool = False) -> Tensor:
        """Return the logits for results of `extract_features`. If `fast` is True, half precision may be used."""
        raise NotImplementedError

    def count_rows(self, features: Any) -> int:
        """Return the number of rows that one example occupies in the inputs of `Dropout`."""
        return 1

    def compute_shard_logits(self, features: Sequence[Any], shard_indices: np.ndarray) -> Tensor:
        """Return the rows `shard_indices` of `self(features, fast=True)`, without computing the other rows."""
        shard = None
        if len(shard_indices) < len(features):
            shard = BatchShard(np.array(list(map(self.count_rows, features))), shard_indices)
        with use_batch_shard(shard):
            return self([features[index] for index in shard_indices], fast=True)

    def compute_auxiliary_loss(self, targets: Sequence[np.ndarray]) -> Tensor | float:
        """Return this process's term of an additional loss for the latest forward pass, given its `targets`."""
        return 0.0

    def explain_outputs(
        self, examples: Sequence[Example], output_indices: Sequence[Sequence[int]]
    ) -> list[list[JsonObject]]:
        """Return an explanation of each of each example's `output_indices`, or empty lists if there are none."""
        return [[] for _ in examples]

    def finish_training(self) -> None:
        """Discard the cached values that are valid only for training examples."""

    def get_schedule(self, example_count: int) -> Schedule:
        """Return the default schedule for `example_count` training examples."""
        raise NotImplementedError

    def get_parameter_groups(self, learning_rate: float | None) -> list[ParameterGroup]:
        """Return the optimizer's parameter groups. If `learning_rate` is None, the network's default applies."""
        raise NotImplementedError

    def to_manifest(self) -> NetworkManifest:
        """Return what `restore_network` needs besides the weights."""
        raise NotImplementedError

    def store_weights(self, state: ModelState[Any]) -> None:
        """Add the network's tensors and pretrained models to `state`."""
        raise NotImplementedError


def _sample_bytes(shape: torch.Size, device: torch.device) -> Tensor:
    """Return uniform random bytes. Each 64-bit draw provides 8 of them."""
    words = torch.empty(math.ceil(shape.numel() / 8), dtype=torch.int64, device=device).random_(-(2**63), None)
    return words.view(torch.uint8)[: shape.numel()].view(shape)


class Dropout(nn.Dropout):
    """Dropout that samples a byte for each element, which is several times faster on the CPU than a float.

    `p` is rounded to a multiple of 1/256. The mask follows `use_batch_shard`.
    """

    def forward(self, input: Tensor) -> Tensor:
        threshold = round(_BYTE_VALUE_COUNT * self.p)
        if not (self.training and threshold):
            return input
        shard = get_batch_shard()
        if shard and shard.row_counts[shard.indices].sum() == len(input):
            row_mask = shard.row_mask
            samples = _sample_bytes(torch.Size([len(row_mask), *input.shape[1:]]), input.device)[row_mask.nonzero()[0]]
        else:
            samples = _sample_bytes(input.shape, input.device)
        # The conversion from uint8 is faster than that from bool.
        keep_mask = (samples >= threshold).view(torch.uint8).to(input.dtype)
        return input * keep_mask * (_BYTE_VALUE_COUNT / (_BYTE_VALUE_COUNT - threshold))
