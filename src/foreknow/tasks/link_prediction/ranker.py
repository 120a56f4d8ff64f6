"""Ranks the candidate tails of queries by a network's scores and the votes of rules.

A query is a row `(head, relation)` or `(head, relation, tail)`. Relation `r + relation_count` is the inverse of `r`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foreknow.graph.ranking import AnswerIndex, add_inverse_triples, compute_filtered_ranks
from foreknow.logic.relational.completion import Completion
from foreknow.logic.weight_learning import maximize_objective
from foreknow.numerics.joins import find_distinct_rows
from foreknow.numerics.segments import segment_logsumexp
from foreknow.tasks.link_prediction.dataset import has_known_names

ENTAILMENT_BONUS = 1e4
"""Added to the score of a tail that a hard rule entails."""
_MAX_BATCH_SCORES = 8_000_000
_MAX_BATCH_SIZE = 1024
_CONFIDENCE_PRIOR_DEVIATION = 3.0
_HITS_CUTOFFS = (1, 3, 10)


class _LikelihoodTerms(NamedTuple):
    """A sparse softmax: each query has a term for its true tail, for each tail with a vote, and for all the others."""

    logits: np.ndarray
    """The network's logit of each term."""
    query_indices: np.ndarray
    """The query of each term."""
    target_terms: np.ndarray
    """The term of each query's true tail."""
    vote_terms: np.ndarray
    vote_rules: np.ndarray
    vote_signs: np.ndarray


@dataclass
class LinkRanker:
    network: Callable[[Tensor, Tensor], Tensor]
    """Maps heads and relations, both `(queries,)`, to scores `(queries, entities)`."""
    entity_count: int
    relation_count: int
    completion: Completion | None = None
    confidences: list[float] = field(default_factory=list)
    """One for each rule of `completion`. Those of hard rules are ignored."""

    @property
    def batch_size(self) -> int:
        return min(max(_MAX_BATCH_SCORES // self.entity_count, 1), _MAX_BATCH_SIZE)

    @torch.no_grad()
    def compute_network_scores(self, queries: np.ndarray) -> Tensor:
        """Return the scores without the rules, `(queries, entities)`."""
        return self.network(*torch.from_numpy(queries).T[:2]).float().cpu()

    def compute_scores(self, queries: np.ndarray) -> Tensor:
        """Return the teacher's logits, `(queries, entities)`: minus infinity where a tail would violate a hard rule."""
        scores = self.compute_network_scores(queries)
        if self.completion:
            score_view = scores.numpy()
            rule_indices, rows, tails, signs = self.completion.count_votes(queries)
            is_hard = np.array([rule.is_hard for rule in self.completion.rules])[rule_indices]
            weights = np.array(self.confidences, dtype=np.float32)[rule_indices] * signs
            np.add.at(score_view, (rows[~is_hard], tails[~is_hard]), weights[~is_hard])
            is_forbidden = is_hard & (signs < 0)
            is_entailed = is_hard & (signs > 0)
            score_view[rows[is_forbidden], tails[is_forbidden]] = -np.inf
            score_view[rows[is_entailed], tails[is_entailed]] += ENTAILMENT_BONUS
        return scores

    def _iterate_batches(self, triples: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield distinct queries, the indices of the `triples` that have one of them, and each such triple's query."""
        first_indices, query_indices = find_distinct_rows(triples[:, :2])
        order = np.argsort(query_indices, kind="stable")
        starts = np.arange(0, len(first_indices), self.batch_size)
        for start, indices in zip(starts, np.split(order, np.searchsorted(query_indices[order], starts[1:]))):
            yield triples[first_indices[start : start + self.batch_size], :2], indices, query_indices[indices] - start

    def compute_ranks(self, triples: np.ndarray, known_answers: AnswerIndex) -> np.ndarray:
        """Return the filtered rank of each object and each subject, `(2, facts)`. Unknown names rank at chance."""
        is_known = has_known_names(triples)
        directed = add_inverse_triples(triples[is_known], self.relation_count)
        directed_ranks = np.empty(len(directed))
        for queries, indices, rows in self._iterate_batches(directed):
            directed_ranks[indices] = compute_filtered_ranks(
                self.compute_scores(queries), (rows, directed[indices, 2]), known_answers.find_answers(queries)
            )
        ranks = np.full((2, len(triples)), (self.entity_count + 1) / 2)
        ranks[:, is_known] = directed_ranks.reshape(2, -1)
        return ranks

    def _iterate_likelihood_terms(
        self, completion: Completion, queries: np.ndarray, known_answers: AnswerIndex
    ) -> Iterator[_LikelihoodTerms]:
        """Yield the terms of each batch. Their indices refer to the concatenation of all batches."""
        term_count = 0
        for start in range(0, len(queries), self.batch_size):
            batch = queries[start : start + self.batch_size]
            rows = np.arange(len(batch))
            targets = batch[:, 2]
            scores = self.compute_network_scores(batch).numpy()
            target_scores = scores[rows, targets]
            scores[known_answers.find_answers(batch)] = -np.inf
            scores[rows, targets] = target_scores
            votes = completion.count_votes(batch)
            cells = np.c_[np.r_[rows, votes.rows], np.r_[targets, votes.tails]]
            first_indices, term_indices = find_distinct_rows(cells)
            cell_logits = scores[tuple(cells[first_indices].T)]
            scores[tuple(cells.T)] = -np.inf
            logits = np.r_[cell_logits, torch.from_numpy(scores).logsumexp(1).numpy()]
            target_terms, vote_terms = np.split(term_count + term_indices, [len(batch)])
            query_indices = start + np.r_[cells[first_indices, 0], rows]
            yield _LikelihoodTerms(logits, query_indices, target_terms, vote_terms, votes.rules, votes.signs)
            term_count += len(logits)

    def fit_confidences(self, triples: np.ndarray, known_answers: AnswerIndex) -> list[float]:
        """Return `confidences` with those of the `?:` rules at their MAP estimate on the held-out `triples`."""
        assert self.completion
        queries = add_inverse_triples(triples, self.relation_count)
        batches = self._iterate_likelihood_terms(self.completion, queries, known_answers)
        network_logits, query_indices, target_terms, vote_terms, vote_rules, vote_signs = (
            torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*batches)
        )
        learned = torch.tensor([index for index, rule in enumerate(self.completion.rules) if rule.confidence is None])
        confidences = torch.tensor(self.confidences, dtype=torch.float64)

        def compute_log_posterior(values: Tensor) -> Tensor:
            vote_weights = confidences.index_copy(0, learned, values)[vote_rules] * vote_signs
            logits = network_logits.double().index_add(0, vote_terms, vote_weights)
            log_partitions = segment_logsumexp(logits[:, None], query_indices, len(queries))
            log_prior = -(values / _CONFIDENCE_PRIOR_DEVIATION).square().sum() / 2
            return logits[target_terms].sum() - log_partitions.sum() + log_prior

        estimates = maximize_objective(compute_log_posterior, torch.zeros_like(confidences[learned]), 0)
        return confidences.index_copy(0, learned, estimates).tolist()


def compute_rank_metrics(ranks: np.ndarray) -> dict[str, float]:
    """Return the mean reciprocal rank, the hits at 1, 3 and 10, and the mean rank."""
    hits = {f"hits_at_{cutoff}": float((ranks <= cutoff).mean()) for cutoff in _HITS_CUTOFFS}
    return {"mrr": float((1 / ranks).mean()), **hits, "mean_rank": float(ranks.mean())}
