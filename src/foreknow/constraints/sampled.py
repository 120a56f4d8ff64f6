"""An importance-sampled teacher, for a score that is an arbitrary Python function."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from foreknow.constraints.protocol import Teacher
from foreknow.constraints.weighted import (
    ImportanceSampler,
    append_dimensions,
    gather_samples,
    map_structure,
    validate_scores,
)
from foreknow.data.outputs import IGNORE_INDEX, Labels, Output


class SampledTeacher[Values](ImportanceSampler[Values]):
    """The teacher q(y) ∝ base(y) · exp(score(y)), estimated from `sample_count` samples of the exact teacher `base`.

    Every sample satisfies the hard rules of `base`, so `mode` and `sample` satisfy them too.
    """

    def __init__(self, base: Teacher[Values], score: Callable[[Values], Tensor], sample_count: int) -> None:
        self.base = base
        self.prior = base.prior
        self._score = score
        draws = base.sample(sample_count)
        base_log_probs = base.log_prob(draws)
        super().__init__(draws, self._compute_scores(draws, base_log_probs), base_log_probs)

    def _compute_scores(self, y: Values, base_log_probs: Tensor) -> Tensor:
        """Return the scores of `y`, with the shape, dtype and device of `base_log_probs`."""
        return validate_scores(self._score(y), base_log_probs.shape).to(base_log_probs)

    @property
    def log_partition(self) -> Tensor:
        return self.base.log_partition + self._estimate_log_partition(self.scores)

    @property
    def marginals(self) -> Values:
        """The weighted mean of the samples. It has no gradient."""
        self._require_feasible_samples()

        def average_samples(output: Output, samples: Tensor) -> Tensor:
            if not isinstance(output, Labels):
                samples = one_hot(samples.clamp_min(0), len(output)) * (samples != IGNORE_INDEX)[..., None]
            return (append_dimensions(self.weights, samples.ndim) * samples).sum(0)

        return map_structure(average_samples, self.prior.outputs, self.draws)

    @property
    def mode(self) -> Values:
        """The most probable assignment among the samples and the mode of `base`."""
        base_mode = map_structure(lambda assignment: assignment[None], self.base.mode)
        mode_log_prob = self.base.log_prob(base_mode)
        log_weights = torch.cat(
            [mode_log_prob + self._compute_scores(base_mode, mode_log_prob), self.proposal_log_probs + self.scores]
        )
        if (log_weights.amax(0) == -math.inf).any():
            self._require_feasible_samples()
        candidates = map_structure(lambda mode, samples: torch.cat([mode, samples]), base_mode, self.draws)
        best_candidates = gather_samples(candidates, log_weights.argmax(0, keepdim=True))
        return map_structure(lambda samples: samples[0], best_candidates)

    def log_prob(self, y: Values) -> Tensor:
        """Estimate log q(y). `y` is passed to the score function, so it must not contain unobserved targets."""
        self._require_feasible_samples()
        base_log_probs = self.base.log_prob(y)
        # The score function expects exactly one sample dimension before the batch dimensions.
        sample_dimension_count = base_log_probs.ndim - self.proposal_log_probs.ndim + 1
        sample_count = math.prod(base_log_probs.shape[:sample_dimension_count])

        def flatten_samples(values: Tensor) -> Tensor:
            return values.reshape(sample_count, *values.shape[sample_dimension_count:])

        scores = self._compute_scores(map_structure(flatten_samples, y), flatten_samples(base_log_probs))
        return base_log_probs + scores.view_as(base_log_probs) - self._estimate_log_partition(self.scores)
