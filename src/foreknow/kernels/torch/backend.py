"""Every query as a differentiated sum.

A probe of zeros is added to the log probability that each logit defines. The gradient of the total with respect to the
probe is the marginals under log-sum-exp, the mode's indicators under max, and a sample's under sampling.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from foreknow.kernels.backend import KernelResult, Semiring, get_accumulation_dtype
from foreknow.kernels.plans import Chain, Circuit, CountedChain, Plan
from foreknow.kernels.torch.chain import decode_symbols, evaluate_chain, evaluate_counted_chain
from foreknow.kernels.torch.circuit import evaluate_circuit
from foreknow.numerics.segments import Reduce, segment_logsumexp, segment_max, segment_sample


def _evaluate_plan(plan: Plan, reduce: Reduce, probe: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    dtype = get_accumulation_dtype(probe.device)
    probe = probe.to(dtype)
    inputs = [tensor.to(dtype) for tensor in inputs]
    match plan:
        case Circuit():
            total = evaluate_circuit(plan, reduce, probe, inputs)
        case CountedChain():
            total = evaluate_counted_chain(plan, reduce, probe, inputs)
        case Chain():
            total = evaluate_chain(plan, reduce, probe, inputs)
    return torch.where(total == -math.inf, total.detach(), total)


def differentiate_plan(
    plan: Plan, inputs: Sequence[Tensor], reduce: Reduce = segment_logsumexp, keep_graph: bool = False
) -> list[Tensor]:
    """Return the total, its gradient with respect to the probe, and its gradient with respect to each input."""
    with torch.inference_mode(False), torch.enable_grad():
        probe = torch.zeros(inputs[0].shape, dtype=inputs[0].dtype, device=inputs[0].device)
        copies = [tensor.clone() if keep_graph else tensor.detach().clone() for tensor in (probe, *inputs)]
        copies = [tensor if tensor.requires_grad else tensor.requires_grad_() for tensor in copies]
        total = _evaluate_plan(plan, reduce, copies[0], copies[1:])
        gradients = torch.autograd.grad(total.sum(), copies, create_graph=keep_graph, materialize_grads=True)
    return [total if keep_graph else total.detach(), *gradients]


class TorchBackend:
    """Runs every plan in every semiring."""

    semirings = frozenset(Semiring)

    def run_query(
        self, plan: Plan, semiring: Semiring, inputs: Sequence[Tensor], use_float32: bool = False
    ) -> KernelResult:
        if semiring is Semiring.LOG:
            total = _evaluate_plan(plan, segment_logsumexp, torch.zeros_like(inputs[0]), inputs)
            return KernelResult(total.float() if use_float32 else total, has_autograd_graph=True)
        if semiring is Semiring.MARGINAL:
            keep_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
            return KernelResult(differentiate_plan(plan, inputs, keep_graph=keep_graph)[1], has_autograd_graph=True)
        reduce = segment_max if semiring is Semiring.MAX else segment_sample
        total, indicators, *_ = differentiate_plan(plan, inputs, reduce)
        assignment = decode_symbols(plan, indicators) if isinstance(plan, Chain) else indicators
        return KernelResult(assignment, total.isfinite())
