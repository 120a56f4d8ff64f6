"""The forward algorithm for chains in torch."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from foreknow.data.outputs import IGNORE_INDEX
from foreknow.kernels.plans import Chain, CountedChain
from foreknow.numerics.segments import Reduce


def _build_length_mask(plan: Chain, step_count: int, device: torch.device) -> Tensor:
    return torch.as_tensor(np.arange(step_count) < plan.lengths[:, None], device=device)


def decode_symbols(plan: Chain, indicators: Tensor) -> Tensor:
    """Convert one-hot `(examples, positions, symbols)` to an assignment."""
    length_mask = _build_length_mask(plan, indicators.shape[1], indicators.device)
    return indicators.argmax(-1).masked_fill(~length_mask, IGNORE_INDEX)


def _iterate_steps(plan: Chain, probe: Tensor, inputs: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each step's log weights of symbols, `(symbols + 1, examples)`, and of edges, `(edges, 1 or examples)`."""
    logits, scores, edges = inputs
    _, position_count, symbol_count = logits.shape
    step_count = position_count + plan.trellis.order
    length_mask = _build_length_mask(plan, step_count, logits.device)[..., None]
    unary = logits.masked_fill(~length_mask[:, :position_count], 0).log_softmax(-1) + probe
    if scores.shape[1]:
        unary = unary + scores
    unary = pad(unary, (0, 1, 0, plan.trellis.order))
    is_padding = torch.arange(symbol_count + 1, device=logits.device) == symbol_count
    unary = unary.masked_fill(~length_mask, 0).masked_fill(length_mask == is_padding, -math.inf)
    return zip(unary.permute(1, 2, 0), edges.expand(-1, step_count, -1).permute(1, 2, 0))


def evaluate_chain(plan: Chain, reduce: Reduce, probe: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Return the reduction over all paths, `(examples,)`. `probe` is added to the log probabilities."""
    trellis = plan.trellis
    source, target, symbol = (
        torch.as_tensor(indices, device=probe.device) for indices in (trellis.source, trellis.target, trellis.symbol)
    )
    alpha = probe.new_full((len(symbol), len(probe)), -math.inf)
    alpha[-1] = 0
    for emissions, transitions in _iterate_steps(plan, probe, inputs):
        alpha = reduce(alpha[source] + transitions, target, len(symbol)) + emissions[symbol]
    return alpha[-1]


def evaluate_counted_chain(plan: CountedChain, reduce: Reduce, probe: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """As `evaluate_chain`, on the product of the trellis and the counter."""
    *chain_inputs, final_weights = inputs
    trellis = plan.trellis
    state_count, count_range = plan.next_counts.shape
    edge_indices, counts = np.nonzero(plan.next_counts[trellis.target] >= 0)
    target_states = trellis.target[edge_indices]
    product_trellis = (
        edge_indices,
        trellis.source[edge_indices] * count_range + counts,
        target_states * count_range + plan.next_counts[target_states, counts],
        trellis.symbol.repeat(count_range),
    )
    edge, source, target, symbol = (torch.as_tensor(indices, device=probe.device) for indices in product_trellis)
    alpha = probe.new_full((state_count * count_range, len(probe)), -math.inf)
    alpha[-count_range] = 0
    for emissions, transitions in _iterate_steps(plan, probe, chain_inputs):
        alpha = reduce(alpha[source] + transitions[edge], target, len(symbol)) + emissions[symbol]
    return reduce(alpha[-count_range:] + final_weights.T, target.new_zeros(count_range), 1)[0]
