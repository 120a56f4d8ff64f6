"""Self-normalized importance sampling of a teacher q ∝ p · exp(score), with p as the proposal."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foreknow.errors import DataError

type SampleBatch = Tensor | Sequence[Sequence[object]]
"""Samples of one output, indexed by sample and then by example."""


def map_structure(function: Callable[..., object], *structures: Any) -> Any:
    """Apply `function` to `structures`, or key by key if they are dicts. The result has the same structure."""
    if isinstance(structures[0], dict):
        return {key: function(*(structure[key] for structure in structures)) for key in structures[0]}
    return function(*structures)


def append_dimensions(values: Tensor, dimension_count: int) -> Tensor:
    """Append dimensions of size 1 to `values` until it has `dimension_count` dimensions."""
    return values.reshape(*values.shape, *[1] * (dimension_count - values.ndim))


def gather_samples[Draws](draws: Draws, sample_indices: Tensor) -> Draws:
    """Select samples for each example. `sample_indices` is `(selected, ...)` and indexes dimension 0 of `draws`."""

    def gather_output(samples: SampleBatch) -> SampleBatch:
        if isinstance(samples, Tensor):
            return samples.take_along_dim(append_dimensions(sample_indices, samples.ndim), dim=0)
        return [
            [samples[sample_index][example_index] for example_index, sample_index in enumerate(row)]
            for row in sample_indices.tolist()
        ]

    return map_structure(gather_output, draws)


def validate_scores(scores: object, expected_shape: Sequence[int]) -> Tensor:
    """Return `scores` as a tensor. Raise `DataError` unless it has `expected_shape` and is free of NaN and +inf."""
    tensor = torch.as_tensor(scores)
    if tensor.shape != tuple(expected_shape):
        raise DataError(
            f"The score function must return one score for each sample and example, of shape {tuple(expected_shape)}, "
            f"got shape {tuple(tensor.shape)}."
        )
    if (tensor.isnan() | tensor.isposinf()).any():
        raise DataError("The score function returned NaN or +inf. Scores must be finite or -inf.")
    return tensor


class ImportanceSampler[Draws]:
    """Samples from a proposal p, weighted to approximate q ∝ p · exp(score).

    Args:
        draws: The samples: a `SampleBatch`, or a dict of them.
        scores: `(samples, ...)`, the score of each sample.
        proposal_log_probs: `(samples, ...)`, log p of each sample, or None if p has no likelihood.
    """

    approximate = True

    def __init__(self, draws: Draws, scores: Tensor, proposal_log_probs: Tensor | None) -> None:
        self.draws = draws
        self.scores = scores
        self.proposal_log_probs = torch.zeros_like(scores) if proposal_log_probs is None else proposal_log_probs
        self.weights = scores.detach().softmax(0).nan_to_num(0.0)
        """`(samples, ...)`: the normalized importance weights. All are 0 for an example whose scores are all -inf."""

    @property
    def effective_samples(self) -> Tensor:
        """`(...)`: the effective sample size 1 / Σ w². A value near 1 means that the estimates need more samples."""
        return self.weights.square().sum(0).reciprocal().nan_to_num(posinf=0.0)

    def _estimate_log_partition(self, scores: Tensor) -> Tensor:
        """Estimate log E_p[exp(score)]. The gradient for p is the score-function estimator with a baseline."""
        feasible_mask = self.weights.sum(0) > 0
        advantages = self.weights - 1 / len(self.weights)
        surrogate = (advantages * (self.proposal_log_probs - self.proposal_log_probs.detach())).sum(0)
        estimate = scores.where(feasible_mask, 0).logsumexp(0) - math.log(len(scores)) + surrogate
        return estimate.where(feasible_mask, -math.inf)

    def _require_feasible_samples(self) -> None:
        if not (self.weights.sum(0) > 0).all():
            raise DataError(
                f"The score is -inf for all {len(self.weights)} samples of at least one example. "
                "Increase the number of samples, or return finite scores."
            )

    def sample(self, sample_shape: Sequence[int] | int = ()) -> Draws:
        """Resample `draws` in proportion to `weights`, with `sample_shape` as leading dimensions."""
        self._require_feasible_samples()
        leading_shape = (sample_shape,) if isinstance(sample_shape, int) else tuple(sample_shape)
        distribution = torch.distributions.Categorical(self.weights.movedim(0, -1))
        sample_indices = distribution.sample((math.prod(leading_shape),))

        def reshape_samples(samples: SampleBatch) -> object:
            if isinstance(samples, Tensor):
                return samples.reshape((*leading_shape, *samples.shape[1:]))
            return samples if leading_shape else samples[0]

        return map_structure(reshape_samples, gather_samples(self.draws, sample_indices))
