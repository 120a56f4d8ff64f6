"""Answers queries in batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import numpy as np
import torch

from foreknow.data.examples import iterate_batches
from foreknow.data.facts import Triple
from foreknow.data.sources import Data
from foreknow.errors import DataError, warn
from foreknow.graph.entity_index import ABSENT
from foreknow.graph.ranking import AnswerIndex, compute_filtered_ranks
from foreknow.io.graphs import read_queries
from foreknow.report.text import RuleEntry
from foreknow.tasks.link_prediction.dataset import IndexedGraph
from foreknow.tasks.link_prediction.ranker import ENTAILMENT_BONUS, LinkRanker

_PROBABILITY_DIGITS = 6


class RankChange(TypedDict):
    """How the rules that voted on the entity `name` changed its rank."""

    name: str
    before: str
    after: str
    rules: list[RuleEntry]


class LinkPrediction(TypedDict):
    query: list[str]
    """The subject, the relation and the object, with "?" for the one to predict."""
    prediction: list[str]
    """The most probable answers that are not yet facts, best first. It is empty if the query has an unknown name."""
    probability: float
    probabilities: list[float]
    rank: NotRequired[float]
    """The filtered rank of the object, if the query states one."""
    explanation: NotRequired[list[RankChange]]


def _build_empty_prediction(triple: Triple) -> LinkPrediction:
    subject, relation, target = triple
    query = [subject, relation, "?"] if subject else ["?", relation, target]
    return {"query": query, "prediction": [], "probability": 0.0, "probabilities": []}


@dataclass(frozen=True)
class LinkPredictor:
    graph: IndexedGraph
    ranker: LinkRanker
    known_answers: AnswerIndex
    answer_count: int
    explain: bool

    def _index_query(self, triple: Triple) -> tuple[int, int, int]:
        """Return the head, the relation or its inverse, and any stated tail. All are `ABSENT` for an unknown name."""
        subject, relation_name, target = triple
        head, tail = (
            self.graph.entity_index.find_index(name) if name else ABSENT
            for name in ((subject, target) if subject else (target, subject))
        )
        relation = self.graph.relation_index.find_index(relation_name)
        if ABSENT in (head, relation):
            return ABSENT, ABSENT, ABSENT
        return head, relation if subject else relation + self.ranker.relation_count, tail

    def _explain_answers(self, query: np.ndarray, answers: list[int]) -> Iterator[RankChange]:
        """Yield the votes on each of `answers`, and on the network's best answer."""
        completion = self.ranker.completion
        if not completion:
            return
        votes = completion.count_votes(query[None])
        network_scores = self.ranker.compute_network_scores(query[None])[0]
        network_scores[self.known_answers.find_answers(query[None])[1]] = -torch.inf
        for tail in dict.fromkeys([*answers, int(network_scores.argmax())]):
            rules: list[RuleEntry] = [
                completion.rules[index].citation
                for index in np.unique(votes.rules[votes.tails == tail])
                if completion.rules[index].is_hard or self.ranker.confidences[index]
            ]
            if rules:
                yield {
                    "name": self.graph.facts.entities[tail],
                    "before": f"rank {1 + int((network_scores > network_scores[tail]).sum())}",
                    "after": f"rank {answers.index(tail) + 1}" if tail in answers else "out",
                    "rules": rules,
                }

    def _add_answers(self, predictions: list[LinkPrediction], queries: np.ndarray) -> None:
        """Fill in the prediction of each query. An entailed answer has probability 1, and the others sum to 1."""
        scores = self.ranker.compute_scores(queries)
        known_cells = self.known_answers.find_answers(queries)
        stated_rows = np.flatnonzero(queries[:, 2] != ABSENT)
        ranks = compute_filtered_ranks(scores.clone(), (stated_rows, queries[stated_rows, 2]), known_cells)
        for row, rank in zip(stated_rows, ranks.tolist()):
            predictions[row]["rank"] = rank
        scores[known_cells] = -torch.inf
        top_scores, top_tails = scores.topk(min(self.answer_count, self.ranker.entity_count))
        entailment_threshold = ENTAILMENT_BONUS / 2
        distributions = scores.masked_fill_(scores > entailment_threshold, -torch.inf).softmax(1)
        top_probabilities = distributions.gather(1, top_tails).nan_to_num()
        top_probabilities[top_scores > entailment_threshold] = 1
        allowed_counts = (top_scores > -torch.inf).sum(1).tolist()
        for prediction, query, count, tails, probabilities in zip(
            predictions, queries, allowed_counts, top_tails.tolist(), top_probabilities.tolist()
        ):
            prediction["prediction"] = [self.graph.facts.entities[tail] for tail in tails[:count]]
            prediction["probabilities"] = [round(value, _PROBABILITY_DIGITS) for value in probabilities[:count]]
            prediction["probability"] = max(prediction["probabilities"], default=0.0)
            if self.explain:
                prediction["explanation"] = list(self._explain_answers(query, tails[:count]))

    def generate_predictions(self, data: Data) -> Iterator[LinkPrediction]:
        """Unknown names give a warning, or an error if every query of the first batch has one."""
        for batch_index, batch in enumerate(iterate_batches(read_queries(data), self.ranker.batch_size)):
            triples, locations = zip(*batch)
            queries = self.graph.resolve_aliases(np.array(list(map(self._index_query, triples))))
            is_known = queries[:, 0] != ABSENT
            if unknown_rows := np.flatnonzero(~is_known).tolist():
                names = self.graph.format_unknown_names([triples[row] for row in unknown_rows])
                message = f"{locations[unknown_rows[0]]}: these names are not in the training facts:{names}"
                if batch_index == 0 and not is_known.any():
                    raise DataError(message)
                warn(message)
            predictions = list(map(_build_empty_prediction, triples))
            self._add_answers([predictions[row] for row in np.flatnonzero(is_known)], queries[is_known])
            yield from predictions
