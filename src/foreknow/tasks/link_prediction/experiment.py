"""`compare` for `link`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from foreknow.data.facts import Facts
from foreknow.data.sources import Data
from foreknow.evaluation.comparison import BASELINE, WITH_KNOWLEDGE, ExampleDescription, Experiment, Variant
from foreknow.evaluation.metrics import ExampleScores, Metric
from foreknow.evaluation.splits import TEST_FRACTION, check_test_count, split_indices
from foreknow.graph.entity_index import EntityIndex, reindex_triples
from foreknow.graph.ranking import AnswerIndex, add_inverse_triples
from foreknow.io.facts import read_fact_sources
from foreknow.io.graphs import read_edges
from foreknow.logic.rules.parser import to_rule_source
from foreknow.logic.rules.syntax import RuleSource
from foreknow.tasks.link_prediction.config import LinkPredictionConfig
from foreknow.tasks.link_prediction.dataset import LinkPredictionDataset, has_known_names
from foreknow.tasks.link_prediction.ranker import LinkRanker
from foreknow.tasks.link_prediction.training import fit_link_model
from foreknow.training.context import TrainingContext


def _build_frequency_ranker(facts: Facts) -> LinkRanker:
    """Score each tail by how often it occurs with the relation, regardless of the head."""
    _, relations, tails = add_inverse_triples(facts.triples, len(facts.relations)).T
    shape = (2 * len(facts.relations), len(facts.entities))
    counts = sparse.csr_array((np.ones(len(tails)), (relations, tails)), shape)

    def score_tails(heads: Tensor, query_relations: Tensor) -> Tensor:
        return torch.from_numpy(counts[query_relations.numpy()].toarray())

    return LinkRanker(score_tails, len(facts.entities), len(facts.relations))


def _exclude_test_facts(facts: Facts, test_facts: Facts) -> Facts:
    triples = reindex_triples(test_facts, EntityIndex(facts.entities, facts.aliases), EntityIndex(facts.relations))
    test_index = AnswerIndex(triples[has_known_names(triples)], len(facts.entities), len(facts.relations))
    return replace(facts, triples=facts.triples[~test_index.contains_triples(facts.triples)])


class LinkPredictionExperiment(Experiment[LinkRanker]):
    """Measures what `rules` and `facts` add to the embeddings or, without both, what these add to frequencies.

    All variants rank the same entities and filter the same facts, and none is trained on a test fact.
    """

    metric = Metric("mrr")

    def __init__(self, data: Data, test: Data, config: LinkPredictionConfig) -> None:
        rule_source = to_rule_source(config.rules)
        sources = [data] if config.facts is None else [data, config.facts]
        data_facts, *further_facts = read_fact_sources(sources, config.key, allow_edges=True)
        if test is None:
            training_indices, test_indices = split_indices(len(data_facts), TEST_FRACTION, config.seed)
            test_facts = replace(data_facts, triples=data_facts.triples[test_indices])
            data_facts = replace(data_facts, triples=data_facts.triples[training_indices])
        else:
            test_facts = read_edges(test)
        all_facts = _exclude_test_facts(Facts.merge([data_facts, *further_facts]), test_facts)
        # `Facts.merge` keeps the indices of its first argument.
        data_facts = replace(all_facts, triples=_exclude_test_facts(data_facts, test_facts).triples)
        check_test_count(len(test_facts), len(data_facts))

        self.config = config
        self.dataset = self.data_only_dataset = LinkPredictionDataset.from_facts(all_facts, rule_source, config.dev)
        if further_facts:
            self.data_only_dataset = LinkPredictionDataset.from_facts(data_facts, rule_source, config.dev)
        self.test_triples = self.dataset.graph.read_scored_triples(test_facts).triples
        self.known_answers = self.dataset.graph.build_answer_index(self.dataset.validation_triples, self.test_triples)
        self.test_examples = [
            ExampleDescription(f"test fact {number}", " ".join(fact), "rank 1")
            for number, fact in enumerate(test_facts, 1)
        ]

    def fit_variants(self, context: TrainingContext) -> Iterator[tuple[Variant, LinkRanker]]:
        def fit_ranker(dataset: LinkPredictionDataset, use_rules: bool) -> LinkRanker:
            dataset = dataset if use_rules else replace(dataset, rule_source=RuleSource(""))
            return fit_link_model(dataset, self.config, context).ranker

        ranker = fit_ranker(self.dataset, use_rules=True)
        yield WITH_KNOWLEDGE, ranker
        has_rules = ranker.completion is not None
        has_further_facts = self.config.facts is not None
        if has_rules or has_further_facts:
            yield BASELINE, fit_ranker(self.data_only_dataset, use_rules=False)
        else:
            yield BASELINE, _build_frequency_ranker(self.dataset.graph.facts)
        if has_rules and has_further_facts:
            yield "rules", fit_ranker(self.dataset, use_rules=False)
            yield "further facts", fit_ranker(self.data_only_dataset, use_rules=True)

    def score_examples(self, fitted: LinkRanker) -> ExampleScores:
        ranks = fitted.compute_ranks(self.test_triples, self.known_answers)
        predictions = [f"object at rank {tail:g}, subject at {head:g}" for tail, head in ranks.T]
        return ExampleScores.from_values(predictions, (1 / ranks).mean(0))
