"""Entity and relation embeddings, learned by predicting each part of a fact from the other two."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from foreknow.numerics.segments import segment_logsumexp

_INITIAL_SCALE = 1e-2
_INITIAL_LOOP_BIAS = -5.0
_BLOCK_SIZE = 64
_MASKED_SCORE = -1e4


def _multiply_complex(left: Tensor, right: Tensor) -> Tensor:
    """Return the elementwise product of complex vectors with interleaved real and imaginary parts."""
    return torch.view_as_real(_to_complex(left) * _to_complex(right)).flatten(1)


def _to_complex(vectors: Tensor) -> Tensor:
    return torch.view_as_complex(vectors.unflatten(1, (-1, 2)))


class _N3Norm(torch.autograd.Function):
    """Σ weight · |z|³ over complex coordinates, whose gradient 3|z|z needs no division by a modulus of 0."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, weights: Tensor) -> Tensor:
        squares = vectors.square()
        moduli = (squares[:, ::2] + squares[:, 1::2]).sqrt_().mul_(weights[:, None])
        ctx.gradient = torch.view_as_real(_to_complex(vectors) * moduli).flatten(1)
        return torch.dot(ctx.gradient.flatten(), vectors.flatten())

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient * (3 * output_gradient), None


class _LogSumExp(torch.autograd.Function):
    """The log-sum-exp of each row, computed with the fused softmax, which is also its gradient."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        ctx.probabilities = scores.softmax(1)
        return scores.amax(1).float() - ctx.probabilities.amax(1).float().log()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> Tensor:
        return ctx.probabilities * output_gradient[:, None].to(ctx.probabilities.dtype)


class ComplEx(nn.Module):
    """Re⟨head, relation, conj(tail)⟩ (Trouillon et al. 2016)."""

    def forward(self, heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        """`heads` and `relations` are `(queries, width)` and `tails` `(candidates, width)`; a score for each pair."""
        queries = _multiply_complex(heads, relations)
        if queries.is_cpu and not torch.is_grad_enabled():  # NumPy's BLAS is up to 1.6 times as fast as torch's on AMD.
            return torch.from_numpy(queries.numpy() @ tails.numpy(force=True).T)
        return queries @ tails.T


class Embeddings(nn.Module):
    """A vector for each entity, relation and inverse relation. Relation r's inverse is `relations + r`.

    Each relation also has a bias for facts that link an entity to itself. Without it, ranking an entity
    below its neighbours would force their vectors apart.

    Args:
        scorer: A module called as `ComplEx` is, which is the default.
    """

    def __init__(self, entities: int, relations: int, width: int, scorer: nn.Module | None = None) -> None:
        super().__init__()
        self.scorer = ComplEx() if scorer is None else scorer
        scale = _INITIAL_SCALE if scorer is None else width**-0.5
        self.entities = nn.Parameter(torch.randn(entities, width) * scale)
        self.relations = nn.Parameter(torch.randn(2 * relations, width) * scale)
        self.loops = nn.Parameter(torch.full((2 * relations,), _INITIAL_LOOP_BIAS))

    def forward(self, heads: Tensor, relations: Tensor) -> Tensor:
        """Return `(queries, entities)`: the score of every entity as the tail of each query."""
        scores = self.scorer(self.entities[heads], self.relations[relations], self.entities)
        return scores.scatter_add_(1, heads[:, None], self.loops[relations, None].to(scores.dtype))

    def _score_pairs(self, heads: Tensor, relations: Tensor, rows: Tensor, tails: Tensor) -> Tensor:
        """Return the score of `tails[i]` for the query `rows[i]`."""
        if isinstance(self.scorer, ComplEx):
            return (_multiply_complex(heads, relations).index_select(0, rows) * tails).sum(1)
        blocks = zip(*(vectors.split(_BLOCK_SIZE) for vectors in (heads[rows], relations[rows], tails)))
        return torch.cat([self.scorer(*block).diagonal().float() for block in blocks])

    def compute_relation_loss(self, heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        """Return the summed cross-entropy of the facts' relations under ComplEx (Chen et al. 2021)."""
        ends = (_to_complex(self.entities.index_select(0, indices)) for indices in (heads, tails))
        logits = torch.view_as_real(next(ends).conj() * next(ends)).flatten(1) @ self.relations.T
        return cross_entropy(logits.float(), relations, reduction="sum")

    def compute_tail_loss(
        self, queries: Tensor, rows: Tensor, tails: Tensor, penalty: float, negative_sample_count: int
    ) -> Tensor:
        """Return the summed cross-entropy of the facts' tails, plus their N3 norm (Lacroix et al. 2018).

        Facts with the same head and relation share one softmax. It runs over every entity or, where there are more
        than `negative_sample_count`, over the query's tails, its head, and that many random entities.

        Args:
            queries: `(queries, 2)`, heads and relations.
            rows, tails: `(facts,)`, the query and the tail of each fact.
        """
        heads, relations = queries.T
        table: Tensor = self.entities
        entity_count = len(table)
        counts = rows.bincount(minlength=len(queries)).float()
        is_sampled = entity_count > negative_sample_count
        if is_sampled:
            negatives = torch.randint(entity_count, (negative_sample_count,), device=rows.device).unique()
            used, inverse = torch.cat([heads, tails, negatives]).unique(return_inverse=True)
            table = table.index_select(0, used)
            heads, tails, negatives = inverse.split([len(heads), len(tails), len(negatives)])
        context = table.index_select(0, heads), self.relations.index_select(0, relations)
        query_indices = torch.arange(len(queries), device=rows.device)
        rows_without_loop = torch.ones_like(query_indices).index_fill(0, rows[tails == heads[rows]], 0).nonzero()[:, 0]
        exact_rows = torch.cat([rows, rows_without_loop])
        exact_tails = torch.cat([tails, heads[rows_without_loop]])
        if is_sampled:
            scores = self.scorer(*context, table.index_select(0, negatives))
            exact_scores = self._score_pairs(*context, exact_rows, table.index_select(0, exact_tails))
            columns = exact_tails.new_full((len(table),), -1).index_copy(
                0, negatives, torch.arange(len(negatives)).to(exact_tails)
            )[exact_tails]
        else:
            scores = self.scorer(*context, table)
            columns = exact_tails
            exact_scores = scores.flatten().index_select(0, exact_rows * entity_count + exact_tails).float()
        # The exact scores are added separately, so masking sets their softmax terms and gradients to 0.
        scores.data[exact_rows[columns >= 0], columns[columns >= 0]] = _MASKED_SCORE
        negative_log_sums = _LogSumExp.apply(scores) + math.log(entity_count / scores.shape[1])
        exact_scores = exact_scores + (exact_tails == heads[exact_rows]) * self.loops.index_select(
            0, relations[exact_rows]
        )
        log_partitions = segment_logsumexp(
            torch.cat([exact_scores, negative_log_sums])[:, None], torch.cat([exact_rows, query_indices]), len(queries)
        )
        cross_entropy_sum = (log_partitions[:, 0] * counts).sum() - exact_scores[: len(rows)].sum()
        use_counts = (
            torch.cat([heads[rows], tails]).bincount(minlength=len(table)),
            relations.bincount(counts, len(self.relations)),
        )
        with torch.autocast(rows.device.type, enabled=False):
            return cross_entropy_sum + penalty * sum(
                _N3Norm.apply(t, n.float()) for t, n in zip((table, self.relations), use_counts)
            )
