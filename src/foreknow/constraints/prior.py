"""The network's distribution p, under which all labels, classes and tags are independent."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, one_hot

from foreknow.data.outputs import IGNORE_INDEX, Classes, Labels, Output, Outputs, Tags, get_outputs_by_name

type TensorOrDict = Tensor | Mapping[str, Tensor]


class Prior[Logits: TensorOrDict]:
    """The fully factorized distribution that `logits` define.

    Logits, masks and targets are tensors, or dicts of tensors if `outputs` is a dict.

    Args:
        outputs: The output variables.
        logits: `(..., labels)`, `(..., classes)` or `(..., tokens, tags)`.
        mask: `(..., tokens)`, False for padding. It applies only to `Tags`.
    """

    def __init__(self, outputs: Outputs, logits: Logits, mask: TensorOrDict | None = None) -> None:
        self.outputs = outputs
        self.logits = logits
        self.mask = mask

    def _iterate_outputs(self, targets: TensorOrDict) -> Iterator[tuple[Output, Tensor, Tensor, Tensor]]:
        """Yield `(output, logits, target, valid_mask)` for each output, with logits in at least float32."""
        for key, output in get_outputs_by_name(self.outputs).items():
            logits = _get_entry(self.logits, key)
            mask = _get_entry(self.mask, key)
            assert logits is not None
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            valid_mask = torch.ones_like(logits if isinstance(output, Labels) else logits[..., 0], dtype=torch.bool)
            if isinstance(output, Tags) and mask is not None:
                valid_mask = torch.as_tensor(mask, device=logits.device).bool()
            yield output, logits, torch.as_tensor(_get_entry(targets, key), device=logits.device), valid_mask

    def log_prob(self, y: Any) -> tuple[Tensor, Tensor]:
        """Return log p(y) over the targets that are neither masked nor `IGNORE`, and their count; both `(...)`."""
        terms = []
        for output, logits, target, valid_mask in self._iterate_outputs(y):
            observed_mask = valid_mask & (target != IGNORE_INDEX)
            target = target.where(observed_mask, torch.zeros_like(target))
            target = target if isinstance(output, Labels) else one_hot(target.long(), len(output))
            terms.append(_compute_expected_log_prob(output, logits, target.to(logits.dtype), observed_mask))
        return _sum_terms(terms)

    def compute_expected_log_prob(self, marginals: Any) -> tuple[Tensor, Tensor]:
        """Return E_q[log p(y)] for a q with `marginals`, and the count of unmasked variables; both `(...)`."""
        return _sum_terms(
            [
                _compute_expected_log_prob(output, logits, probabilities.detach(), valid_mask)
                for output, logits, probabilities, valid_mask in self._iterate_outputs(marginals)
            ]
        )


def _get_entry(values: TensorOrDict | None, key: str) -> Tensor | None:
    return values.get(key) if isinstance(values, Mapping) else values


def _sum_terms(terms: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    log_probs, counts = zip(*terms)
    return sum(log_probs[1:], log_probs[0]), sum(counts[1:], counts[0])


def _multiply_log_probs(weights: Tensor, log_probs: Tensor) -> Tensor:
    """Return `weights * log_probs`, with 0 · −inf defined as 0."""
    return weights * log_probs.where(weights > 0, 0)


def _compute_expected_log_prob(
    output: Output, logits: Tensor, probabilities: Tensor, valid_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the negative cross-entropy summed over each example's valid variables, and their count."""
    if isinstance(output, Labels):
        logits = logits.where(valid_mask, 0)
        positive_terms = _multiply_log_probs(probabilities, logsigmoid(logits))
        terms = positive_terms + _multiply_log_probs(1 - probabilities, logsigmoid(-logits))
    else:
        terms = _multiply_log_probs(probabilities, logits.where(valid_mask[..., None], 0).log_softmax(-1)).sum(-1)
    terms = terms.where(valid_mask, 0)
    return (terms, valid_mask.long()) if isinstance(output, Classes) else (terms.sum(-1), valid_mask.sum(-1))
