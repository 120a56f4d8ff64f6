"""Queries on a plan and a batch. The registry selects the back end, and this module connects it to autograd."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foreknow.kernels.backend import KernelResult, Semiring, get_accumulation_dtype
from foreknow.kernels.plans import Chain, Plan
from foreknow.kernels.registry import FALLBACK_BACKEND, get_backend, is_fallback_forced, use_torch_backend
from foreknow.kernels.segment_probabilities import compute_segment_probabilities

__all__ = ["Query", "get_accumulation_dtype", "use_torch_backend"]


def _differentiate_with_fallback(
    plan: Plan, semiring: Semiring, inputs: Sequence[Tensor], output_gradient: Tensor
) -> list[Tensor | None]:
    """Recompute a query with the fallback back end, and return the gradient of each input that requires one."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views make the derivatives partial ones, even if one input was computed from another.
        views = [tensor.view_as(tensor) for tensor in inputs]
        value = FALLBACK_BACKEND.run_query(plan, semiring, views).value
        if not value.requires_grad:
            return [None] * len(inputs)
        variables = [view for view in views if view.requires_grad]
        gradients = iter(
            torch.autograd.grad(
                value, variables, output_gradient.to(value), create_graph=create_graph, allow_unused=True
            )
        )
    return [next(gradients) if view.requires_grad else None for view in views]


class _AttachGradient(torch.autograd.Function):
    """Makes the result of a back end differentiable with respect to the inputs of its query."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, Semiring, KernelResult], *inputs: Tensor) -> Tensor:
        ctx.plan, ctx.semiring, result = call
        ctx.kernel_backward = result.backward
        ctx.save_for_backward(*inputs)
        return result.value

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.kernel_backward is None or torch.is_grad_enabled():
            return None, *_differentiate_with_fallback(ctx.plan, ctx.semiring, ctx.saved_tensors, output_gradient)
        return None, *ctx.kernel_backward(output_gradient)


class Query:
    """A plan with the inputs of one batch. `log_partition` and `compute_marginals` are twice differentiable.

    Args:
        plan: A `Chain`, `CountedChain` or `Circuit`.
        tensors: The float32 or float64 inputs that the plan's class documents, starting with the logits.

    Example:
        >>> from foreknow.inference.compiler.formulas import TableFormula
        >>> from foreknow.inference.compiler.planner import compile_circuit
        >>> a_or_b = compile_circuit(2, [], [], [TableFormula((0, 1), (0, 1, 1, 1))])
        >>> query = Query(a_or_b, torch.zeros(1, 2), torch.zeros(1, 0, dtype=torch.float64))
        >>> round(query.log_partition().exp().item(), 6)
        0.75
    """

    def __init__(self, plan: Plan, *tensors: Tensor) -> None:
        self.plan = plan
        self.tensors = tensors
        self._use_fallback = is_fallback_forced()

    def _run(self, semiring: Semiring, use_float32: bool = False) -> KernelResult:
        logits = self.tensors[0]
        device_type = "cpu" if logits.is_cpu else logits.device.type  # `is_cpu` is much faster than `device.type`.
        backend = FALLBACK_BACKEND if self._use_fallback else get_backend(type(self.plan), device_type, semiring)
        return backend.run_query(self.plan, semiring, self.tensors, use_float32)

    def _run_differentiably(self, semiring: Semiring, use_float32: bool = False) -> Tensor:
        result = self._run(semiring, use_float32)
        if result.has_autograd_graph or not torch.is_grad_enabled():
            return result.value
        return _AttachGradient.apply((self.plan, semiring, result), *self.tensors)

    def log_partition(self, use_float32: bool = False) -> Tensor:
        """Return the log partition, `(examples,)`, in the device's accumulation dtype unless `use_float32` is set."""
        return self._run_differentiably(Semiring.LOG, use_float32)

    def compute_marginals(self) -> Tensor:
        """Return the marginals, which have the shape of the logits. They are 0 for an infeasible example."""
        return self._run_differentiably(Semiring.MARGINAL)

    def decode_assignment(self, sample: bool) -> tuple[Tensor, Tensor]:
        """Return whether each example is feasible, `(examples,)`, and the mode or, if `sample` is set, a sample."""
        result = self._run(Semiring.SAMPLE if sample else Semiring.MAX)
        assert result.is_feasible is not None
        return result.is_feasible, result.value

    def compute_segment_probabilities(self, paths: np.ndarray, segments: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For a chain, return the probabilities that `kernels.segment_probabilities` defines."""
        assert isinstance(self.plan, Chain)
        arrays = [np.ascontiguousarray(tensor.numpy(force=True), np.float64) for tensor in self.tensors]
        return compute_segment_probabilities(self.plan, arrays, paths, segments)
