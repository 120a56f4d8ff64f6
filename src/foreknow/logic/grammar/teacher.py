"""A tagger's distribution, reweighted by a grammar: q(y) ∝ p(y) · the grammar's weight of y."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from foreknow.constraints.prior import Prior
from foreknow.data.outputs import IGNORE_INDEX, Tags
from foreknow.errors import ContradictionError, DataError, format_suggestion
from foreknow.inference import chart
from foreknow.logic.grammar.parsing import ChartParser
from foreknow.logic.grammar.trees import Tree


def create_generator() -> np.random.Generator:
    """Return a NumPy generator that is seeded from torch's, so that `torch.manual_seed` controls it."""
    return np.random.default_rng(int(torch.randint(2**31, ())))


def compute_log_total(parser: ChartParser, weights: Tensor, terminals: np.ndarray, scores: Tensor) -> Tensor:
    requires_grad = torch.is_grad_enabled() and (weights.requires_grad or scores.requires_grad)
    return chart.LogInsideWeight.apply(parser.compiled, terminals, requires_grad, weights, scores)


class GrammarTeacher:
    """The posterior over tags under a grammar, with the interface of the teacher of `Rules` on `Tags`.

    `log_partition` and `log_prob` are differentiable, and `marginals` is not.
    """

    approximate = False

    def __init__(
        self, parser: ChartParser, log_weights: Tensor, tags: Tags, logits: Tensor, mask: Tensor | None
    ) -> None:
        if unknown_words := [word for word in parser.terminals if word not in tags.names]:
            raise DataError(
                f"The grammar has the word {unknown_words[0]!r}, which is not a tag."
                f"{format_suggestion(unknown_words[0], tags.names)}"
            )
        if logits.ndim < 2 or logits.shape[-1] != len(tags):
            raise DataError(f"The logits must have shape (..., tokens, {len(tags)}), not {tuple(logits.shape)}.")
        valid_mask = (
            torch.ones(logits.shape[:-1], dtype=torch.bool) if mask is None else torch.as_tensor(mask).bool().cpu()
        )
        if valid_mask.shape != logits.shape[:-1]:
            raise DataError(f"The mask must have shape {tuple(logits.shape[:-1])}, not {tuple(valid_mask.shape)}.")
        self.prior = Prior(tags, logits, mask)
        self._parser = parser
        self._log_weights = log_weights
        self._tags = tags
        self._logits = logits
        self._valid_mask = valid_mask
        self._columns = [tags.names.index(word) for word in parser.terminals]
        self._lengths = valid_mask.sum(-1).flatten().tolist()
        self._scores = logits.cpu()[valid_mask].double().log_softmax(-1)[:, self._columns]
        if self._scores.isnan().any():
            raise DataError("The logits hold NaN.")
        parser.check_length(max(self._lengths, default=0), "A sequence")

    def _build_terminals(self, length: int) -> np.ndarray:
        return np.tile(np.arange(len(self._columns)), (length, 1))

    def _compute_log_totals(self, scores: Tensor) -> Tensor:
        """Return the log total weight of each sequence, which is 0 for an empty one."""
        totals = [
            compute_log_total(self._parser, self._weights, self._build_terminals(len(sequence_scores)), sequence_scores)
            if len(sequence_scores)
            else sequence_scores.sum()
            for sequence_scores in scores.split(self._lengths)
        ]
        return torch.stack(totals).view(self._valid_mask.shape[:-1])

    def _cast_like_logits(self, values: Tensor) -> Tensor:
        return values.to(self._logits.device, torch.promote_types(self._logits.dtype, torch.float32))

    def _build_parse_error(self, index: int) -> ContradictionError:
        return ContradictionError(
            f"The grammar allows no tags for sequence {index + 1}, of {self._lengths[index]} tokens."
        )

    @cached_property
    def _weights(self) -> Tensor:
        return self._parser.extend_weights(self._log_weights, use_max_product=False)

    @cached_property
    def _log_partition(self) -> Tensor:
        if (impossible := (totals := self._compute_log_totals(self._scores)).flatten() == -math.inf).any():
            raise self._build_parse_error(int(impossible.int().argmax()))
        return totals

    @property
    def log_partition(self) -> Tensor:
        """The log normalizer of each sequence, with the batch shape of the logits."""
        return self._cast_like_logits(self._log_partition)

    @cached_property
    def marginals(self) -> Tensor:
        """`(..., tokens, tags)`, with zeros at masked tokens."""
        terminal_marginals = []
        result = np.zeros((len(self._scores), len(self._tags)))
        for index, sequence_scores in enumerate(self._scores.detach().split(self._lengths)):
            if len(sequence_scores):
                arguments = (
                    self._parser.compiled,
                    self._weights.numpy(force=True),
                    self._build_terminals(len(sequence_scores)),
                    sequence_scores.contiguous().numpy(),
                )
                terminal_marginals.append(
                    chart.compute_outside(*arguments, *chart.compute_inside(*arguments, False))[1]
                )
                if not terminal_marginals[-1].any():
                    raise self._build_parse_error(index)
        result[:, self._columns] = np.concatenate([result[:0, self._columns], *terminal_marginals])
        return self._cast_like_logits(
            torch.zeros(self._logits.shape, dtype=torch.float64).index_put(
                (self._valid_mask,), torch.from_numpy(result)
            )
        )

    def _decode_trees(self, rng: np.random.Generator | None) -> list[Tree | None]:
        weights = self._parser.extend_weights(self._log_weights, use_max_product=rng is None).numpy(force=True)
        trees = []
        for index, sequence_scores in enumerate(self._scores.detach().split(self._lengths)):
            trees.append(
                self._parser.parse(
                    weights, self._build_terminals(len(sequence_scores)), sequence_scores.contiguous().numpy(), rng
                )[0]
                if len(sequence_scores)
                else None
            )
            if len(sequence_scores) and not trees[-1]:
                raise self._build_parse_error(index)
        return trees

    def _convert_to_tags(self, trees: Sequence[Tree | None]) -> Tensor:
        tags = torch.tensor(
            [self._tags.names.index(leaf) for tree in trees if tree for leaf in tree.leaves()], dtype=torch.long
        )
        return (
            torch.full(self._valid_mask.shape, IGNORE_INDEX)
            .masked_scatter(self._valid_mask, tags)
            .to(self._logits.device)
        )

    @cached_property
    def trees(self) -> list[Tree | None]:
        """The best parse of each sequence."""
        return self._decode_trees(None)

    @property
    def mode(self) -> Tensor:
        """The tags of the best parse. Under an ambiguous grammar, other tags may have more weight in all."""
        return self._convert_to_tags(self.trees)

    def sample(self, sample_shape: Sequence[int] | int = ()) -> Tensor:
        """Return tags `(*sample_shape, ..., tokens)` drawn from the posterior."""
        leading = (sample_shape,) if isinstance(sample_shape, int) else tuple(sample_shape)
        rng = create_generator()
        return torch.stack([self._convert_to_tags(self._decode_trees(rng)) for _ in range(math.prod(leading))]).view(
            *leading, *self._valid_mask.shape
        )

    def log_prob(self, y: Tensor) -> Tensor:
        """Return log q(y) for tags `(..., tokens)`: −inf if the grammar rejects them. Tags of −100 are summed over."""
        if (y := torch.as_tensor(y).cpu()).shape != self._valid_mask.shape:
            raise DataError(f"y must have shape {tuple(self._valid_mask.shape)}, not {tuple(y.shape)}.")
        targets = y[self._valid_mask][:, None]
        excluded_mask = (targets != torch.tensor(self._columns)) & (targets != IGNORE_INDEX)
        return self._cast_like_logits(
            self._compute_log_totals(self._scores.masked_fill(excluded_mask, -math.inf)) - self._log_partition
        )
