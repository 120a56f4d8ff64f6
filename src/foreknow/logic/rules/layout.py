"""Convert between the caller's tensors and the flat, compact tensors that inference takes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foreknow.constraints.prior import TensorOrDict
from foreknow.data.outputs import IGNORE_INDEX, Labels, Output, Tags
from foreknow.errors import DataError

type ArrayLike = Tensor | np.ndarray | Sequence[Any]
type ArrayOrDict = ArrayLike | Mapping[str, ArrayLike]
"""A mask or an assignment, in any form that `torch.as_tensor` accepts, or a dict of these by output."""
type OutputValues = Any
"""A `Tensor`, or a dict of tensors if the outputs are a dict."""


class TensorLayout:
    """The validated logits and masks of one call.

    Batch dimensions are flattened to one, half precision becomes float32, and unmasked tokens move to the front.

    Args:
        outputs: The outputs by key.
        is_dict: Whether the caller passes and receives dicts.
        logits: The caller's logits.
        mask: The caller's mask, or None.
    """

    def __init__(
        self, outputs: Mapping[str, Output], is_dict: bool, logits: TensorOrDict, mask: ArrayOrDict | None
    ) -> None:
        self.outputs = outputs
        self.is_dict = is_dict
        self.original_logits = logits
        self.original_mask: Any = mask
        self.logits: dict[str, Tensor] = {}
        self.masks: dict[str, np.ndarray] = {}
        self._permutations: dict[str, Tensor] = {}
        """`(examples, tokens)`: the original position of each token, for the outputs whose masks have gaps."""
        shapes = {key: self._add_logits(key, value) for key, value in self._split_by_key(logits, "logits").items()}
        if len(set(shapes.values())) > 1:
            raise DataError(f"All logits must have the same leading axes, not {shapes}.")
        last_key = next(reversed(shapes))
        self.shape = shapes[last_key]
        """The batch dimensions."""
        self.dtype = self.logits[last_key].dtype
        self.device = self.logits[last_key].device
        sequence_keys = [key for key, output in outputs.items() if isinstance(output, Tags)]
        masks = mask if isinstance(mask, Mapping) else dict.fromkeys(sequence_keys or outputs, mask)
        for key, value in masks.items():
            if value is not None and key not in sequence_keys:
                raise DataError(f"A mask marks the tokens of Tags, and {key or 'this output'!r} has none.")
        for key in sequence_keys:
            self._apply_mask(key, masks.get(key))

    def _format_argument(self, parameter: str, key: str) -> str:
        return f"{parameter}[{key!r}]" if self.is_dict else parameter

    def _split_by_key(self, values: Any, parameter: str) -> dict[str, Any]:
        if self.is_dict != isinstance(values, Mapping) or (self.is_dict and values.keys() != self.outputs.keys()):
            expected = f"a dict with the keys {list(self.outputs)}" if self.is_dict else "a tensor"
            raise DataError(f"{parameter} must be {expected}, not {_describe_type(values)}.")
        return {key: values[key] if self.is_dict else values for key in self.outputs}

    def _add_logits(self, key: str, logits: Tensor) -> tuple[int, ...]:
        """Validate and flatten the logits of one output, and return their batch dimensions."""
        output = self.outputs[key]
        event_ndim = len(output.axes)
        if not (isinstance(logits, Tensor) and logits.is_floating_point()):
            name = self._format_argument("logits", key)
            raise DataError(f"{name} must be a tensor of floats, not {_describe_type(logits)}.")
        if logits.ndim < event_ndim or logits.shape[-1] != len(output):
            raise DataError(
                f"{self._format_argument('logits', key)} must have shape (..., {', '.join(output.axes)}) with "
                f"{len(output)} {output.axes[-1]}, not {tuple(logits.shape)}."
            )
        batch_shape = tuple(logits.shape[:-event_ndim])
        if len(batch_shape) != 1:
            logits = logits.reshape(math.prod(batch_shape), *logits.shape[-event_ndim:])
        self.logits[key] = logits if logits.dtype in (torch.float32, torch.float64) else logits.float()
        return batch_shape

    def _apply_mask(self, key: str, mask: ArrayLike | None) -> None:
        logits = self.logits[key]
        if mask is None:
            self.masks[key] = np.ones(logits.shape[:2], dtype=bool)
            return
        mask = torch.as_tensor(mask)
        expected_shape = (*self.shape, logits.shape[1])
        if mask.shape != expected_shape:
            name = self._format_argument("mask", key)
            raise DataError(f"{name} must have shape {expected_shape}, not {tuple(mask.shape)}.")
        flat_mask = self.masks[key] = mask.bool().cpu().numpy().reshape(logits.shape[:2])
        has_gaps = (flat_mask[:, 1:] > flat_mask[:, :-1]).any()
        if has_gaps:
            permutation = torch.as_tensor(np.argsort(~flat_mask, axis=1, kind="stable"), device=logits.device)
            self._permutations[key] = permutation
            self.logits[key] = logits.take_along_dim(permutation[..., None], dim=1)

    def restore_shapes(self, values: Mapping[str, Tensor], sample_shape: tuple[int, ...] = ()) -> OutputValues:
        """Return `values` in the caller's layout. They hold one copy of the batch per element of `sample_shape`."""
        restored = {}
        for key in self.outputs:
            value = values[key]
            if key in self._permutations:
                inverse = self._permutations[key].argsort(1).repeat(math.prod(sample_shape), 1)
                value = value.take_along_dim(inverse.view(*inverse.shape, *[1] * (value.ndim - 2)), dim=1)
            if value.is_floating_point():
                value = value.to(self.logits[key].dtype)
            restored[key] = value.reshape((*sample_shape, *self.shape, *value.shape[1:]))
        return restored if self.is_dict else restored[key]

    def flatten_targets(self, y: ArrayOrDict) -> tuple[dict[str, Tensor], tuple[int, ...]]:
        """Return `y` as flat, compact integer tensors, and its dimensions that precede the batch dimensions."""
        targets = {}
        sample_shapes = set()
        for key, value in self._split_by_key(y, "y").items():
            targets[key], sample_shape = self._flatten_target(key, value)
            sample_shapes.add(sample_shape)
        if len(sample_shapes) > 1:
            raise DataError(f"All of y must have the same leading axes, not {sorted(sample_shapes)}.")
        return targets, sample_shapes.pop()

    def _flatten_target(self, key: str, value: ArrayLike) -> tuple[Tensor, tuple[int, ...]]:
        output = self.outputs[key]
        logits = self.logits[key]
        target = torch.as_tensor(value, device=logits.device)
        event_shape = tuple(logits.shape[1:] if isinstance(output, Labels) else logits.shape[1:-1])
        expected_shape = (*self.shape, *event_shape)
        sample_ndim = target.ndim - len(expected_shape)
        if sample_ndim < 0 or target.shape[sample_ndim:] != expected_shape:
            name = self._format_argument("y", key)
            raise DataError(f"{name} must have shape {expected_shape}, not {tuple(target.shape)}.")
        sample_shape = tuple(target.shape[:sample_ndim])
        sample_count = math.prod(sample_shape)
        target = target.reshape(sample_count * len(logits), *event_shape)
        if key in self.masks:
            mask = torch.as_tensor(self.masks[key], device=target.device)
            target = target.where(mask.repeat(sample_count, 1), IGNORE_INDEX)
        if key in self._permutations:
            target = target.take_along_dim(self._permutations[key].repeat(sample_count, 1), dim=1)
        indices = target.long()
        value_count = 2 if isinstance(output, Labels) else len(output)
        is_invalid = (indices != target) | (indices >= value_count) | ((indices < 0) & (indices != IGNORE_INDEX))
        if is_invalid.any():
            raise DataError(
                f"{self._format_argument('y', key)} holds {target[is_invalid][0].item()}; use 0 to {value_count - 1}, "
                f"or {IGNORE_INDEX} if unknown."
            )
        return indices, sample_shape


def _describe_type(value: object) -> str:
    if isinstance(value, Mapping):
        return f"one with the keys {list(value)}"
    return f"a tensor of {value.dtype}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
