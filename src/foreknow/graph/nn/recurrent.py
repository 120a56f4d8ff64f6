"""A bidirectional LSTM over sequences of unequal length."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.numerics.joins import expand_ranges

_MIN_GROUP_SIZE = 64
_MAX_GROUP_SIZE = 128
_MIN_RELATIVE_LENGTH = 0.75
"""Beyond `_MIN_GROUP_SIZE`, a sequence joins a group only if it has this fraction of the longest one's length."""


class PaddingPlan:
    """How to pad concatenated sequences in groups of similar length. On a CPU, that is faster than packing them.

    Attributes:
        shapes: The `(length, sequence_count)` of each group.
        token_indices: For each direction, the token at each padded position.
        padded_indices: `(2, tokens)`, the padded position of each token in each direction.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        order = np.argsort(-lengths, kind="stable")
        starts = lengths.cumsum() - lengths
        self.shapes: list[tuple[int, int]] = []
        token_indices: list[list[np.ndarray]] = [[], []]
        padded_indices = np.empty((2, lengths.sum()), np.int64)
        offset = 0
        while len(order):
            max_length = int(lengths[order[0]])
            similar_count = int((lengths[order[:_MAX_GROUP_SIZE]] >= _MIN_RELATIVE_LENGTH * max_length).sum())
            group = order[: max(_MIN_GROUP_SIZE, similar_count)]
            columns, tokens = expand_ranges(starts[group], lengths[group])
            forward_steps = tokens - starts[group][columns]
            backward_steps = lengths[group][columns] - 1 - forward_steps
            for direction, steps in enumerate((forward_steps, backward_steps)):
                positions = steps * len(group) + columns
                padded = np.zeros(max_length * len(group), np.int64)
                padded[positions] = tokens
                token_indices[direction].append(padded)
                padded_indices[direction, tokens] = offset + positions
            self.shapes.append((max_length, len(group)))
            order = order[len(group) :]
            offset += max_length * len(group)
        self.token_indices = [torch.as_tensor(np.concatenate(parts), device=device) for parts in token_indices]
        self.padded_indices = torch.as_tensor(padded_indices, device=device)


class _PadTokens(torch.autograd.Function):
    """Gathers tokens into padded order. Padding affects no output, so the gradient is a gather too, not a scatter."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, token_indices: Tensor, padded_indices: Tensor) -> Tensor:
        ctx.padded_indices = padded_indices
        return tokens.index_select(0, token_indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.padded_indices), None, None


class BiLSTM(nn.Module):
    """One bidirectional LSTM layer. Each direction produces half of `output_width`."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.directions = nn.ModuleList(nn.LSTM(input_width, output_width // 2) for _ in range(2))

    def forward(self, tokens: Tensor, plan: PaddingPlan) -> Tensor:
        """Map concatenated sequences from `(tokens, input_width)` to `(tokens, output_width)`."""
        group_sizes = [length * sequence_count for length, sequence_count in plan.shapes]
        outputs = []
        for lstm, token_indices, padded_indices in zip(self.directions, plan.token_indices, plan.padded_indices):
            groups = _PadTokens.apply(tokens, token_indices, padded_indices).split(group_sizes)
            states = [lstm(group.unflatten(0, shape))[0].flatten(0, 1) for group, shape in zip(groups, plan.shapes)]
            outputs.append((states[0] if len(states) == 1 else torch.cat(states)).index_select(0, padded_indices))
        return torch.cat(outputs, 1)
