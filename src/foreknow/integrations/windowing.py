"""Runs a Hugging Face classifier in overlapping windows on rows that exceed its input length."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import SequenceClassifierOutput, TokenClassifierOutput
from transformers.utils import ModelOutput

from foreknow.data.outputs import Labels, Output, Tags
from foreknow.errors import DataError
from foreknow.integrations.collating import ModelInputs, Row, Tokenizer
from foreknow.nn.encoder import MAX_RETAINED_TOKENS, TOKENS_PER_PASS
from foreknow.nn.tokenization import compute_windows, find_special_ids, get_position_limit


@dataclass
class _WindowedForward:
    """The forward pass of a batch with at least one row of more than `max_length` tokens.

    A token's logits come from the window in which it has the most context. A sequence's logits are the mean over its
    windows, weighted by those token counts.
    """

    forward: Callable[..., Any]
    tokenizer: Tokenizer
    outputs: Output
    max_length: int

    def _compute_logits(self, inputs: Row) -> Tensor:
        return self.forward(**inputs, return_dict=True)["logits"].float()

    def _split_row(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row's `positions` that each window holds, and a mask of those whose logits it provides."""
        if len(positions) <= self.max_length:
            return positions[None], torch.ones_like(positions, dtype=torch.bool)[None]
        if self.tokenizer is None:
            raise DataError(
                f"A row has {len(positions)} tokens, and the model accepts {self.max_length}. Splitting it into "
                "windows needs the tokenizer as processing_class=."
            )
        prefix_ids, suffix_ids = find_special_ids(self.tokenizer)
        row_ids = ids[positions].tolist()
        prefix_count = len(prefix_ids) if row_ids[: len(prefix_ids)] == prefix_ids else 0
        suffix_count = len(suffix_ids) if row_ids[len(row_ids) - len(suffix_ids) :] == suffix_ids else 0
        prefix, content, suffix = positions.tensor_split([prefix_count, len(positions) - suffix_count])
        size = self.max_length - prefix_count - suffix_count
        spans = compute_windows(len(content), size)
        window_positions = torch.stack([torch.cat([prefix, content[span[0] :][:size], suffix]) for span in spans])
        output_mask = torch.zeros_like(window_positions, dtype=torch.bool)
        for index, (start, first, stop) in enumerate(spans):
            output_mask[index, prefix_count + first - start : prefix_count + stop - start] = True
        return window_positions, output_mask

    def _run_row(self, row: dict[str, Tensor], options: ModelInputs, recompute: bool) -> Tensor:
        ids = row["input_ids"]
        positions = row.get("attention_mask", torch.ones_like(ids)).nonzero()[:, 0]
        window_positions, output_mask = self._split_row(ids, positions)
        segment_ids = row.get("token_type_ids", torch.zeros_like(ids))[window_positions[output_mask]]
        if len(window_positions) > 1 and len(segment_ids.unique()) > 1:
            raise DataError(
                f"A pair of texts has {len(positions)} tokens, and the model accepts {self.max_length}. A pair "
                "cannot be split into windows: tokenize it with truncation=True."
            )
        results = []
        for group in window_positions.split(max(1, TOKENS_PER_PASS // window_positions.shape[1])):
            inputs = options | {key: values[group] for key, values in row.items()}
            if "position_ids" in row:
                inputs["position_ids"] = row["position_ids"][positions[: group.shape[1]]].expand_as(group)
            # The non-reentrant variant is the one that DistributedDataParallel supports for repeated calls.
            results.append(
                checkpoint(self._compute_logits, inputs, use_reentrant=False)
                if recompute
                else self._compute_logits(inputs)
            )
        logits = torch.cat(results)
        if isinstance(self.outputs, Tags):
            padded = logits.new_zeros(len(ids), logits.shape[-1])
            return padded.index_copy(0, window_positions[output_mask], logits[output_mask])
        return (logits * (output_mask.sum(1, keepdim=True) / output_mask.sum())).sum(0)

    def __call__(self, labels: Tensor | None = None, **inputs: Any) -> ModelOutput:
        shape = inputs["input_ids"].shape
        per_token = {key: value for key, value in inputs.items() if getattr(value, "shape", ())[:2] == shape}
        options = {key: value for key, value in inputs.items() if key not in (*per_token, "return_dict")}
        recompute = torch.is_grad_enabled() and shape.numel() > MAX_RETAINED_TOKENS
        rows = ({key: values[index] for key, values in per_token.items()} for index in range(shape[0]))
        logits = torch.stack([self._run_row(row, options, recompute) for row in rows])
        if labels is None:
            loss = None
        elif isinstance(self.outputs, Labels):
            loss = binary_cross_entropy_with_logits(logits, labels.float())
        else:
            loss = cross_entropy(logits.flatten(0, -2), labels.flatten())
        output_class = TokenClassifierOutput if isinstance(self.outputs, Tags) else SequenceClassifierOutput
        return output_class(loss=loss, logits=logits)


@contextmanager
def use_windowed_forward(model: nn.Module, tokenizer: Tokenizer, outputs: Output) -> Iterator[None]:
    """Within this context `model` accepts `input_ids` of any length. Batches that fit are passed on unchanged.

    `model.forward` is replaced, so that this also applies inside distributed wrappers and a custom `compute_loss`.
    """
    max_length = min(filter(None, [get_position_limit(model), getattr(tokenizer, "model_max_length", None)]), default=0)
    original = model.forward
    had_instance_forward = "forward" in vars(model)

    @wraps(original)
    def forward(*arguments: Any, **inputs: Any) -> Any:
        if arguments or not max_length or "input_ids" not in inputs or inputs["input_ids"].shape[1] <= max_length:
            return original(*arguments, **inputs)
        return _WindowedForward(original, tokenizer, outputs, max_length)(**inputs)

    model.forward = forward
    try:
        yield
    finally:
        if had_instance_forward:
            model.forward = original
        else:
            del model.forward
