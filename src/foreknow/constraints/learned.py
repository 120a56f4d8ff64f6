"""A constraint whose score is learned by maximum-entropy inverse reinforcement learning (Hu et al. 2018)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from foreknow.constraints.distillation import reduce_losses
from foreknow.constraints.weighted import ImportanceSampler, gather_samples, map_structure, validate_scores
from foreknow.errors import DataError, format_suggestion, warn

CRITIC_OBJECTIVES = ("learned", "binary", "reward", "fixed")
"""The objectives that `LearnedTeacher.critic_loss` implements."""

# The critic has diverged if a mean over _MONITOR_BATCH_COUNT training batches passes one of the three limits.
_MONITOR_BATCH_COUNT = 20
_MIN_EFFECTIVE_SAMPLES = 1.2
_MAX_TRUTH_WEIGHT = 0.99
_MAX_SCORE_DRIFT = 100.0


class LearnedTeacher(ImportanceSampler[Any]):
    """The teacher q(y) ∝ p(y) · exp(f_φ(y)), estimated from the samples of a generator p.

    `generator_loss` has a gradient only for the generator, and `critic_loss` only for the critic f_φ.
    """

    def __init__(
        self, constraint: "Learned", draws: Any, inputs: object, truth: object, log_prob: Tensor | None
    ) -> None:
        self._constraint = constraint
        self._truth = truth
        self._has_likelihood = log_prob is not None
        self._critic_arguments = (inputs, truth) if constraint.sees_truth else (inputs,)
        first_output = next(iter(draws.values())) if isinstance(draws, dict) else draws
        self._sample_count = len(first_output)
        self._example_count = len(first_output[0])
        expected_shape = (self._sample_count, self._example_count)
        if log_prob is not None and log_prob.shape != expected_shape:
            raise DataError(
                f"log_prob must have shape (samples, examples) = {expected_shape}, got {tuple(log_prob.shape)}."
            )
        detached = map_structure(lambda samples: samples.detach() if isinstance(samples, Tensor) else samples, draws)
        scores = constraint.critic(detached, *self._critic_arguments)
        super().__init__(draws, self._validate_scores(scores, self._sample_count), log_prob)

    def _validate_scores(self, scores: Tensor, sample_count: int) -> Tensor:
        """Return the critic's `(sample_count, examples)` scores in at least float32."""
        scores = validate_scores(scores, (sample_count, self._example_count))
        return scores.to(torch.promote_types(scores.dtype, torch.float32))

    def _reduce_losses(self, losses: Tensor, reduction: str) -> Tensor:
        if self._sample_count < 2:
            raise DataError(f"A loss requires at least 2 samples per example in draws, got {self._sample_count}.")
        self._require_feasible_samples()
        return reduce_losses(losses, torch.ones_like(losses), reduction)

    @property
    def log_partition(self) -> Tensor:
        """`(examples,)`: an estimate of log E_p[exp(f)]."""
        return self._estimate_log_partition(self.scores)

    @property
    def mode(self) -> Any:
        """Each example's sample with the highest log p + f, or with the highest f if `log_prob` is None."""
        if self._constraint.sees_truth:
            raise DataError("A constraint with sees_truth=True is for training only, and cannot rerank samples.")
        self._require_feasible_samples()
        best_indices = (self.proposal_log_probs + self.scores).argmax(0, keepdim=True)
        return map_structure(lambda samples: samples[0], gather_samples(self.draws, best_indices))

    def generator_loss(self, reduction: str = "mean") -> Tensor:
        """Return the loss that trains the generator.

        With `log_prob`, its gradient is that of KL(q ‖ p) for a constant q. Without `log_prob`, it is −E_p[f], and
        `draws` must be differentiable.

        Args:
            reduction: "mean" or "sum" over the examples, or "none" for shape `(examples,)`.
        """
        if self._has_likelihood:
            return self._reduce_losses(-self._estimate_log_partition(self.scores.detach()), reduction)
        critic = self._constraint.critic
        detached_parameters = {name: parameter.detach() for name, parameter in critic.named_parameters()}
        scores = torch.func.functional_call(critic, detached_parameters, (self.draws, *self._critic_arguments))
        scores = self._validate_scores(scores, self._sample_count)
        if torch.is_grad_enabled() and not scores.requires_grad:
            raise DataError("No gradient reaches the generator. Pass log_prob, or draws with requires_grad=True.")
        return self._reduce_losses(-scores.mean(0), reduction)

    def critic_loss(self, reduction: str = "mean") -> Tensor:
        """Return the loss that trains the critic. With `fit="learned"`, it is −log q(truth) up to a constant.

        The estimate of Z includes `truth` among the samples. That does not change its large-sample limit, and makes
        the optimal φ the true one for any sample count (Ma and Collins 2018). Otherwise the loss has no lower bound.

        Args:
            reduction: "mean" or "sum" over the examples, or "none" for shape `(examples,)`.
        """
        if self._truth is None:
            raise DataError("critic_loss requires the true outputs. Call the constraint with truth=.")
        truth = map_structure(lambda output: output[None] if isinstance(output, Tensor) else [output], self._truth)
        truth_scores = self._validate_scores(self._constraint.critic(truth, *self._critic_arguments), 1)
        truth_log_weights = torch.cat([truth_scores, self.scores]).log_softmax(0)[0]
        self._constraint.detect_divergence(self.effective_samples, truth_log_weights.exp(), truth_scores[0])
        match self._constraint.fit:
            case "binary":
                losses = softplus(-truth_scores[0]) + softplus(self.scores).mean(0)
            case "reward":
                losses = -(self.weights * self.scores).sum(0)
            case "fixed":
                losses = -truth_log_weights.detach()
            case _:
                losses = -truth_log_weights
        return self._reduce_losses(losses, reduction)


class Learned(nn.Module):
    """A constraint whose score f_φ is a network, for a generator that can sample several outputs per input.

    Calling it on a generator's samples returns the teacher q(y) ∝ p(y) · exp(f_φ(y)) (Hu et al. 2018).

    Args:
        critic: The network f_φ. `critic(draws, inputs)` maps `(samples, examples, ...)` to `(samples, examples)`.
        sees_truth: Whether the critic is called as `critic(draws, inputs, truth)`. If so, it is for training only.
        fit: The objective of `critic_loss`. "learned" maximizes the likelihood of the true outputs under the teacher,
            "binary" trains a discriminator, "reward" maximizes the teacher's expected score, and "fixed" has no
            gradient.

    Example:
        >>> import torch, foreknow as fk
        >>> class Critic(torch.nn.Module):
        ...     def forward(self, draws, inputs):
        ...         return -(draws - inputs).abs()
        >>> draws = torch.tensor([[1.0, 5.0], [2.0, 7.0], [4.0, 9.0]])  # 3 samples for each of 2 examples
        >>> fk.Learned(Critic())(draws, inputs=torch.tensor([2.0, 9.0])).mode
        tensor([2., 9.])
    """

    def __init__(self, critic: nn.Module, sees_truth: bool = False, fit: str = "learned") -> None:
        super().__init__()
        if fit not in CRITIC_OBJECTIVES:
            raise DataError(
                f"fit must be one of {', '.join(CRITIC_OBJECTIVES)}, got {fit!r}."
                f"{format_suggestion(fit, CRITIC_OBJECTIVES)}"
            )
        self.critic = critic
        self.sees_truth = sees_truth
        self.fit = fit
        self.runaway: str | None = None
        """The evidence that the critic has diverged, or None."""
        self._batch_statistics: list[list[float]] = []
        self._initial_truth_score: float | None = None

    def forward(
        self, draws: Any, inputs: object = None, *, truth: object = None, log_prob: Tensor | None = None
    ) -> LearnedTeacher:
        """Return the teacher for a batch.

        Args:
            draws: The generator's samples: a tensor `(samples, examples, ...)`, a list of lists, or a dict of these.
            inputs: Other data that the critic reads.
            truth: The true outputs, with the structure of one sample: `(examples, ...)`.
            log_prob: `(samples, examples)`, the differentiable log p of `draws`, if the generator has a likelihood.
        """
        if self.sees_truth and truth is None:
            raise DataError("A constraint with sees_truth=True is for training only, and requires truth=.")
        return LearnedTeacher(self, draws, inputs, truth, log_prob)

    def detect_divergence(self, effective_samples: Tensor, truth_weights: Tensor, truth_scores: Tensor) -> None:
        """Record a training batch's `(examples,)` statistics. If the critic has diverged, set `runaway` and warn."""
        if self.runaway or not self.training:
            return
        statistics = (effective_samples, truth_weights, truth_scores)
        self._batch_statistics.append([values.detach().mean().item() for values in statistics])
        if len(self._batch_statistics) < _MONITOR_BATCH_COUNT:
            return
        sample_size, truth_weight, truth_score = torch.tensor(self._batch_statistics).mean(0).tolist()
        self._batch_statistics = []
        if self._initial_truth_score is None:
            self._initial_truth_score = truth_score
        if sample_size < _MIN_EFFECTIVE_SAMPLES:
            self.runaway = f"the effective sample size is {sample_size:.2f}, so one sample has nearly all the weight"
        elif truth_weight > _MAX_TRUTH_WEIGHT:
            self.runaway = f"the true outputs have over {_MAX_TRUTH_WEIGHT:.0%} of the weight, so scores are unbounded"
        elif abs(truth_score - self._initial_truth_score) > _MAX_SCORE_DRIFT:
            self.runaway = (
                f"the score of the true outputs has drifted from {self._initial_truth_score:.3g} to {truth_score:.3g}"
            )
        if self.runaway:
            warn(f"The learned constraint has diverged: {self.runaway}. Lower its learning rate, or use more samples.")
