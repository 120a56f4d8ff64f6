"""Segment reductions in log space, whose gradients are marginals, the indicators of the mode, or those of a sample."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Reduce = Callable[[Tensor, Tensor, int], Tensor]
"""Maps log values `(terms, examples)`, each term's segment and the number of segments to `(segments, examples)`."""


def _reduce_segments(
    values: Tensor, segment_ids: Tensor, segment_count: int, reduction: str, empty_value: float
) -> Tensor:
    start = values.new_full((segment_count, values.shape[1]), empty_value)
    return start.scatter_reduce(0, segment_ids[:, None].expand_as(values), values.detach(), reduction)


def segment_logsumexp(values: Tensor, segment_ids: Tensor, segment_count: int) -> Tensor:
    """Return each segment's log-sum-exp. Its gradient is the softmax, or 0 where every term is -inf."""
    peak = _reduce_segments(values, segment_ids, segment_count, "amax", -math.inf).nan_to_num(math.nan, neginf=0.0)
    total = torch.zeros_like(peak).index_add(0, segment_ids, (values - peak[segment_ids]).exp())
    return torch.where(total == 0, -math.inf, total.masked_fill(total == 0, 1).log() + peak)


def _select_by_key(values: Tensor, keys: Tensor, segment_ids: Tensor, segment_count: int) -> Tensor:
    """Return the value of each segment's first term with the largest key, or -inf for an empty segment."""
    is_below_maximum = keys < _reduce_segments(keys, segment_ids, segment_count, "amax", -math.inf)[segment_ids]
    indices = torch.arange(len(values), device=values.device)[:, None].masked_fill(is_below_maximum, len(values))
    selected_indices = _reduce_segments(indices, segment_ids, segment_count, "amin", len(values))
    return torch.cat([values, values.new_full((1, values.shape[1]), -math.inf)]).gather(0, selected_indices)


def segment_max(values: Tensor, segment_ids: Tensor, segment_count: int) -> Tensor:
    """Return each segment's maximum. Its gradient is 1 at the first maximal term, and 0 elsewhere."""
    return _select_by_key(values, values, segment_ids, segment_count)


def segment_sample(values: Tensor, segment_ids: Tensor, segment_count: int) -> Tensor:
    """Return each segment's log-sum-exp. Its gradient is 1 at a term sampled from the softmax, and 0 elsewhere."""
    noise = torch.empty_like(values).exponential_().clamp_min(torch.finfo(values.dtype).tiny)
    sampled = _select_by_key(values, values.detach() - noise.log(), segment_ids, segment_count).nan_to_num(neginf=0.0)
    return segment_logsumexp(values.detach(), segment_ids, segment_count) + (sampled - sampled.detach())
