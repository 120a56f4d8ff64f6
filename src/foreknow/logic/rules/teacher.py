"""The teacher distribution that `Rules` returns for a batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, reduce, wraps
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from foreknow.constraints.prior import Prior
from foreknow.data import schemes
from foreknow.data.outputs import IGNORE_INDEX, Labels
from foreknow.errors import DataError
from foreknow.logic.rules import diagnosis
from foreknow.logic.rules.batch import BlockPosterior, RuleBatch
from foreknow.logic.rules.chain_block import ChainPosterior
from foreknow.logic.rules.circuit_block import RuleCompilationError
from foreknow.logic.rules.context import RuleContext
from foreknow.logic.rules.explanations import Change, explain_changes
from foreknow.logic.rules.layout import ArrayOrDict, OutputValues, TensorLayout
from foreknow.logic.rules.pairwise import PairwiseFactors
from foreknow.logic.rules.program import CompiledRules


def run_eagerly[Method: Callable[..., Any]](method: Method) -> Method:
    """Exclude `method` from `torch.compile` graphs. `torch.compiler.disable` would import Dynamo in every process."""

    @wraps(method)
    def call_method(*args: object, **kwargs: object) -> object:
        return (torch.compiler.disable(method) if torch.compiler.is_compiling() else method)(*args, **kwargs)

    return cast(Method, call_method)


def _sum_log_partitions(posteriors: Sequence[BlockPosterior], use_float32: bool = False) -> Tensor:
    return reduce(torch.add, [posterior.compute_log_partition(use_float32) for posterior in posteriors])


def _collect_marginals(posteriors: Sequence[BlockPosterior]) -> dict[str, Tensor]:
    return {key: value for posterior in posteriors for key, value in posterior.compute_marginals().items()}


class RuleTeacher:
    """The distribution q(y) ∝ p(y) · [y satisfies the hard rules] · exp(−Σ λ(1 − truth)). Call `Rules` to get one.

    p is the network's distribution, and the sum is over the instances of the soft rules, each with its confidence λ
    (Ganchev et al. 2010; Hu et al. 2016). In shapes, `...` stands for the batch dimensions. An assignment y has the
    shape `(..., labels)` for `Labels`, `(...)` for `Classes` and `(..., tokens)` for `Tags`. If the outputs are a dict,
    assignments and marginals are dicts with the same keys.

    `log_partition`, `marginals` and `log_prob` are twice differentiable with respect to the logits and the learned
    confidences. They are computed on each access, as float32, or as float64 for float64 logits.

    Example:
        >>> import torch, foreknow as fk
        >>> rules = fk.Rules("dog -> animal", fk.Labels(["dog", "animal"]))
        >>> q = rules(torch.tensor([3.0, -1.0]))
        >>> q.mode
        tensor([True, True])
        >>> q.marginals
        tensor([0.8438, 0.8858])
        >>> q.log_prob(torch.tensor([1, 0]))
        tensor(-inf)
        >>> print(q.explain()[0][0])
        animal: False -> True, because of line 1: dog -> animal
    """

    def __init__(
        self,
        program: CompiledRules,
        layout: TensorLayout,
        context: RuleContext,
        batch: RuleBatch,
        pairwise_factors: list[PairwiseFactors],
    ) -> None:
        self._program = program
        self._layout = layout
        self._context = context
        self._pairwise_factors = pairwise_factors
        self._batch_without_messages = batch
        self._bethe_corrections = []
        for factors in pairwise_factors:
            batch, correction = factors.propagate_messages(
                program, batch, lambda updated_batch: _collect_marginals(self._build_posteriors(updated_batch))
            )
            self._bethe_corrections.append(correction)
        self._batch = batch
        self._posteriors = self._build_posteriors(batch)
        self.approximate = bool(pairwise_factors)
        """Whether a document rule connects tokens, so that results are estimates. Hard rules hold in both cases."""

    def _build_posteriors(self, batch: RuleBatch) -> list[BlockPosterior]:
        try:
            return self._program.build_posteriors(batch)
        except RuleCompilationError as error:
            raise diagnosis.explain_failure(error, self._context, "rules") from None

    @property
    def prior(self) -> Prior:
        """The network's distribution p."""
        layout = self._layout
        outputs = layout.outputs if layout.is_dict else next(iter(layout.outputs.values()))
        return Prior(outputs, layout.original_logits, layout.original_mask)

    @run_eagerly
    def with_confidences(self, confidences: Tensor) -> "RuleTeacher":
        """Return the teacher for the same batch under `confidences`, of shape `(1 or examples, rules)`."""
        batch = self._batch_without_messages
        batch = replace(batch, confidences=confidences.to(batch.confidences))
        return RuleTeacher(self._program, self._layout, self._context, batch, self._pairwise_factors)

    def _compute_log_partition(self, use_float32: bool = False) -> Tensor:
        """Return the log partition `(examples,)` of the blocks, or raise if an example's rules are unsatisfiable."""
        log_partition = _sum_log_partitions(self._posteriors, use_float32)
        if self._program.can_be_unsatisfiable and (is_infeasible := log_partition == -math.inf).any():
            diagnosis.check_examples(self._program, self._context, np.flatnonzero(is_infeasible.cpu().numpy()))
        return log_partition

    def _restore_batch_shape(self, values: Tensor, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = (*sample_shape, *self._layout.shape)
        if len(shape) != 1:
            values = values.view(shape)
        return values if values.dtype == self._layout.dtype else values.to(self._layout.dtype)

    @property
    @run_eagerly
    def log_partition(self) -> Tensor:
        """log Z, the logarithm of the normalizer of q, of shape `(...)`. Its negative is the semantic loss."""
        log_partition = self._compute_log_partition(use_float32=self._layout.dtype == torch.float32)
        for correction in self._bethe_corrections:
            log_partition = log_partition + correction
        return self._restore_batch_shape(log_partition)

    @property
    @run_eagerly
    def marginals(self) -> OutputValues:
        """The probability under q of each label, class or tag, with the shape of the logits. It is 0 where masked."""
        if self._program.can_be_unsatisfiable:
            with torch.no_grad():
                self._compute_log_partition()  # Raises if an example is unsatisfiable.
        return self._layout.restore_shapes(_collect_marginals(self._posteriors))

    def _decode_assignment(self, posteriors: Sequence[BlockPosterior], sample: bool) -> dict[str, Tensor]:
        assignment: dict[str, Tensor] = {}
        for posterior in posteriors:
            is_feasible, values = posterior.decode_assignment(sample)
            if not is_feasible.all():
                example = int((np.flatnonzero(~is_feasible.cpu().numpy()) % self._context.example_count).min())
                diagnosis.check_examples(self._program, self._context, np.array([example]))
                raise DataError(
                    f"{self._context.format_location(example)}: the logits hold NaN, or infinities that exclude every "
                    "output that satisfies the hard rules."
                )
            assignment |= values
        return assignment

    @cached_property
    def _flat_mode(self) -> dict[str, Tensor]:
        return self._decode_assignment(self._posteriors, sample=False)

    @property
    @run_eagerly
    def mode(self) -> OutputValues:
        """The most probable assignment: bool for labels, and indices for classes and tags, with −100 where masked."""
        return self._layout.restore_shapes(self._flat_mode)

    def _repeat_batch(self, sample_shape: tuple[int, ...]) -> RuleBatch:
        if not sample_shape:
            return self._batch
        return self._batch.select_examples(np.tile(np.arange(len(self._batch)), math.prod(sample_shape)))

    @run_eagerly
    def sample(self, sample_shape: Sequence[int] | int = ()) -> OutputValues:
        """Return independent samples from q, of shape `(*sample_shape, *mode.shape)`."""
        shape = (sample_shape,) if isinstance(sample_shape, int) else tuple(sample_shape)
        with torch.no_grad():
            posteriors = self._build_posteriors(self._repeat_batch(shape)) if shape else self._posteriors
            return self._layout.restore_shapes(self._decode_assignment(posteriors, sample=True), shape)

    @run_eagerly
    def log_prob(self, y: ArrayOrDict) -> Tensor:
        """Return log q(y), which is −inf where `y` violates a hard rule.

        Args:
            y: An assignment, optionally with leading sample dimensions. Entries of −100 are marginalized out.

        Returns:
            A tensor of shape `(*sample_shape, ...)`.
        """
        targets, sample_shape = self._layout.flatten_targets(y)
        batch = self._repeat_batch(sample_shape)
        logits = dict(batch.logits)
        log_potentials = dict(batch.log_potentials)
        # log q(y) is the log partition with the known variables clamped, minus the log partition without clamping.
        offset = -self._compute_log_partition().repeat(math.prod(sample_shape))
        for key, target in targets.items():
            is_known = target != IGNORE_INDEX
            if isinstance(self._layout.outputs[key], Labels):
                # An infinite logit clamps a label but gives it probability 1, so log p of the label is added here.
                sign = 2 * target - 1
                label_log_probs = logsigmoid((logits[key].where(is_known, 0) * sign).to(offset.dtype))
                offset = offset + label_log_probs.where(is_known, 0).sum(1)
                logits[key] = torch.where(is_known, sign * math.inf, logits[key]).to(logits[key].dtype)
            else:
                values = torch.arange(logits[key].shape[-1], device=target.device)
                is_excluded = is_known[..., None] & (target[..., None] != values)
                weights = log_potentials.get(key, offset.new_zeros(is_excluded.shape))
                log_potentials[key] = weights.masked_fill(is_excluded, -math.inf)
        clamped = _sum_log_partitions(
            self._build_posteriors(replace(batch, logits=logits, log_potentials=log_potentials))
        )
        return self._restore_batch_shape(torch.where(clamped == -math.inf, -math.inf, clamped + offset), sample_shape)

    def _compute_clamped_probabilities(
        self, key: str, paths: np.ndarray, segments: list[np.ndarray]
    ) -> list[np.ndarray]:
        """As `ChainPosterior.compute_segment_probabilities`, for any block, with one inference for each segment."""
        log_partitions = self._compute_log_partition()
        probabilities = [np.zeros(len(rows)) for rows in segments]
        for example, rows in enumerate(segments):
            batch = self._batch.select_examples(np.array([example]))
            tags = np.arange(batch.logits[key].shape[2])
            for index, (start, stop, continuation_tag) in enumerate(rows.tolist()):
                is_excluded = np.zeros(batch.logits[key].shape, bool)
                is_excluded[0, start:stop] = tags != paths[example, start:stop, None]
                is_excluded[0, stop : stop + 1] = tags == continuation_tag
                weights = batch.log_potentials.get(key, 0) + batch.to_tensor(np.where(is_excluded, -math.inf, 0))
                clamped_batch = replace(batch, log_potentials={**batch.log_potentials, key: weights})
                clamped = _sum_log_partitions(self._build_posteriors(clamped_batch))
                probabilities[example][index] = float((clamped - log_partitions[example]).exp())
        return probabilities

    @run_eagerly
    def compute_span_probabilities(self, key: str | None = None) -> np.ndarray:
        """Return the probability under q that each span of the mode has exactly its tags and ends where it does.

        Args:
            key: The `Tags` output, by default the first.

        Returns:
            An array `(examples, unmasked tokens)` with a span's probability at each of its tokens, and 0 elsewhere.
        """
        key = next(iter(self._context.masks)) if key is None else key
        names = self._layout.outputs[key].names
        tag_indices = {name: index for index, name in enumerate(names)}
        paths = self._flat_mode[key].cpu().numpy()
        segments = []
        for path, length in zip(paths.tolist(), self._context.lengths[key]):
            spans = schemes.extract_spans([names[tag] for tag in path[:length]])
            rows = [(start, stop, tag_indices.get(f"I-{span_type}", -1)) for start, stop, span_type in spans]
            segments.append(np.array(rows, int).reshape(-1, 3))
        chains = {posterior.key: posterior for posterior in self._posteriors if isinstance(posterior, ChainPosterior)}
        with torch.no_grad():
            if key in chains:
                values = chains[key].compute_segment_probabilities(paths, segments)
            else:
                values = self._compute_clamped_probabilities(key, paths, segments)
        probabilities = np.zeros(paths.shape)
        for row, example_segments, example_values in zip(probabilities, segments, values):
            for (start, stop, _), value in zip(example_segments.tolist(), example_values):
                row[start:stop] = value
        return probabilities.clip(max=1)

    @run_eagerly
    def explain(self) -> list[list[Change]]:
        """Return the differences between `mode` and the network's own prediction, each with the rules that cause it.

        Returns:
            A list of `Change`s for each example, with the batch dimensions flattened in row-major order.
        """
        prediction = {
            key: output.decode_logits(self._batch.logits[key]).cpu().numpy()
            for key, output in self._layout.outputs.items()
        }
        mode = {key: values.cpu().numpy() for key, values in self._flat_mode.items()}
        confidences = self._batch.confidences.detach().amax(0).tolist()
        active_rules = [
            rule for rule, confidence in zip(self._program.rules, confidences) if rule.is_hard or confidence > 0
        ]
        return explain_changes(active_rules, self._context, self._pairwise_factors, prediction, mode)
