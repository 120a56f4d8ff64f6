"""Message passing as a weighted sum over each target's incoming edges."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


class Edges:
    """Edges from `sources` into `targets`, sorted once so that no pass holds a message for each edge.

    `fixed_weights` is `(edges,)`, and is used if `sum_messages` gets no weights.
    """

    def __init__(
        self,
        sources: Tensor,
        targets: Tensor,
        source_count: int,
        target_count: int,
        fixed_weights: Tensor | None = None,
    ) -> None:
        self.fixed_weights = fixed_weights
        self.sources = sources
        self.targets = targets
        self.source_count = source_count
        self.target_count = target_count
        self._order = targets.argsort(stable=True)
        self._sorted_sources = sources[self._order]
        self._sorted_weights = None if fixed_weights is None else fixed_weights[self._order]
        self.degrees = targets.bincount(minlength=target_count)
        self._offsets = self.degrees.cumsum(0) - self.degrees

    @cached_property
    def reversed(self) -> "Edges":
        return Edges(self.targets, self.sources, self.target_count, self.source_count, self.fixed_weights)

    def sum_messages(self, states: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return out[t] = Σ weights[e] · states[sources[e]] over the edges e into t, with gradients for both.

        `states` is `(sources, width)`, `weights` is `(edges,)`, and the result is `(targets, width)`.
        """
        return _SumMessages.apply(self, states, None if weights is None else weights.to(states.dtype))


class _SumMessages(torch.autograd.Function):
    """The backward pass is the same sum along reversed edges; `embedding_bag`'s own sorts them at every call."""

    @staticmethod
    def forward(ctx: Any, edges: Edges, states: Tensor, weights: Tensor | None) -> Tensor:
        ctx.edges = edges
        ctx.save_for_backward(states if ctx.needs_input_grad[2] else None, weights)
        sorted_weights = edges._sorted_weights if weights is None else weights.detach().index_select(0, edges._order)
        sorted_weights = None if sorted_weights is None else sorted_weights.to(states.dtype)
        table = states.detach().contiguous()
        return embedding_bag(
            edges._sorted_sources, table, edges._offsets, mode="sum", per_sample_weights=sorted_weights
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        edges = ctx.edges
        states, weights = ctx.saved_tensors
        return (
            None,
            edges.reversed.sum_messages(gradient, weights) if ctx.needs_input_grad[1] else None,
            None if states is None else (gradient[edges.targets] * states[edges.sources]).sum(1),
        )
