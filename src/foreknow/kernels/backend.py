"""The interface between inference and the code that runs a plan on a device."""

from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Semiring(IntEnum):
    """How a query combines alternative assignments, which determines `KernelResult.value`."""

    LOG = auto()
    """The log partition, `(examples,)`, in the accumulation dtype. It is -inf for an infeasible example."""
    MARGINAL = auto()
    """The marginals, with the shape and dtype of the logits. They are 0 for an infeasible example."""
    MAX = auto()
    """The assignment with the highest weight."""
    SAMPLE = auto()
    """An assignment drawn in proportion to its weight."""


class KernelResult(NamedTuple):
    """The result of one query.

    Attributes:
        value: The tensor that the semiring defines.
        is_feasible: For `MAX` and `SAMPLE`, `(examples,)`: whether any assignment has a nonzero weight.
        backward: For `LOG`, a function from the gradient of `value` to a gradient for each input that requires one,
            and None for the others. A gradient has one row for each example, even if the batch shares the input. If
            it is None, or for any higher derivative, the fallback back end computes the gradients.
        has_autograd_graph: Whether `value` was computed by differentiable torch operations, and needs no `backward`.
    """

    value: Tensor
    is_feasible: Tensor | None = None
    backward: Callable[[Tensor], Sequence[Tensor | None]] | None = None
    has_autograd_graph: bool = False


class Backend[Plan](Protocol):
    """Runs one type of plan on one type of device."""

    @property
    def semirings(self) -> frozenset[Semiring]:
        """The supported semirings. Queries in the others go to the fallback back end."""

    def run_query(
        self, plan: Plan, semiring: Semiring, inputs: Sequence[Tensor], use_float32: bool = False
    ) -> KernelResult:
        """Evaluate `plan` in `semiring` on the float32 or float64 `inputs` that the plan's class documents.

        `use_float32` rounds a log partition to float32. A separate cast is a measurable part of a small query's time.
        """


def get_accumulation_dtype(device: torch.device) -> torch.dtype:
    """Return float64 if `device` supports it: in float32, sums of large logits lose their differences."""
    return torch.float32 if device.type == "mps" else torch.float64
