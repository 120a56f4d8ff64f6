"""Tensor operations whose indices are NumPy arrays. Graphs are traversed in NumPy, and only values are in torch."""

import numpy as np
import torch
from torch import Tensor

from foreknow.graph.propagation import Edges


def select_rows(values: Tensor, indices: np.ndarray) -> Tensor:
    """Return `values[indices]`. The backward pass of `index_select` is faster than that of indexing."""
    return values.index_select(0, torch.as_tensor(indices, device=values.device))


def sum_segments(values: Tensor, segment_ids: np.ndarray, segment_count: int) -> Tensor:
    """Sum the rows of `values` that share a segment id, from `(rows, ...)` to `(segment_count, ...)`."""
    index = torch.as_tensor(segment_ids, device=values.device)
    return values.new_zeros(segment_count, *values.shape[1:]).index_add(0, index, values)


def to_numpy(values: Tensor) -> np.ndarray:
    return values.detach().cpu().numpy()


def build_edges(
    sources: np.ndarray, targets: np.ndarray, source_count: int, target_count: int, device: torch.device
) -> Edges:
    return Edges(
        torch.as_tensor(sources, device=device), torch.as_tensor(targets, device=device), source_count, target_count
    )
