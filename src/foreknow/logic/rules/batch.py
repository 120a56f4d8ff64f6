"""The interface of a block: the batch that it receives, and the posterior that it returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from foreknow.logic.rules.syntax import Rule

type ViolationTables = dict[Rule, Any]
"""An array `(examples, instances, cases)` for each rule that has a factor. `SpanBlock` adds other types."""


@dataclass
class RuleBatch:
    """The numeric input of inference. Examples form one axis, and each sequence has its unmasked tokens first."""

    logits: Mapping[str, Tensor]
    lengths: Mapping[str, np.ndarray]
    tables: ViolationTables
    confidences: Tensor
    """`(1 or examples, rules)`, with 0 for a hard rule."""
    log_potentials: Mapping[str, Tensor] = field(default_factory=dict)
    """Additional log weights for classes and tags, with the shapes of their logits."""

    def __len__(self) -> int:
        return len(next(iter(self.logits.values())))

    def select_examples(self, examples: np.ndarray) -> "RuleBatch":
        """Return the batch of the indices `examples`, which may repeat."""
        indices = torch.as_tensor(examples, device=self.confidences.device)
        return RuleBatch(
            {key: logits[indices] for key, logits in self.logits.items()},
            {key: lengths[examples] for key, lengths in self.lengths.items()},
            {rule: table[examples] for rule, table in self.tables.items()},
            self.confidences if len(self.confidences) == 1 else self.confidences[indices],
            {key: weights[indices] for key, weights in self.log_potentials.items()},
        )

    def to_tensor(self, array: np.ndarray) -> Tensor:
        """Move `array` to the batch's device. Floats get the accumulation dtype."""
        dtype = self.confidences.dtype if array.dtype.kind == "f" else None
        return torch.as_tensor(np.require(array, requirements=["C", "W"]), dtype=dtype, device=self.confidences.device)


def compute_hard_log_weights(violations: np.ndarray) -> np.ndarray:
    """Return −inf where a hard rule is violated, and 0 elsewhere."""
    return np.where(violations > 0, -math.inf, 0.0)


class BlockPosterior(Protocol):
    """The teacher's distribution over the outputs of one block, which is independent of all other blocks."""

    def compute_log_partition(self, use_float32: bool = False) -> Tensor:
        """Return log Z, of shape `(examples,)`. `use_float32` permits a float32 result."""

    def compute_marginals(self) -> dict[str, Tensor]:
        """Return the marginals of each output, with the shape of its logits."""

    def decode_assignment(self, sample: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """Return whether each example has an assignment of nonzero probability, and its mode or a sample."""
