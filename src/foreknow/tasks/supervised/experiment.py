"""`compare` for `classify` and `tag`: the gain from all the knowledge, and from each rule."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from foreknow.data.examples import Example
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option
from foreknow.evaluation.comparison import (
    BASELINE,
    WITH_KNOWLEDGE,
    ExampleDescription,
    Experiment,
    RuleAblation,
    Variant,
)
from foreknow.evaluation.metrics import ExampleScores, Metric
from foreknow.evaluation.splits import MIN_TEST_COUNT, TEST_FRACTION, check_test_count, split_examples, split_groups
from foreknow.logic.rules.module import Rules
from foreknow.tasks.supervised.config import SupervisedConfig
from foreknow.tasks.supervised.dataset import SupervisedDataset
from foreknow.tasks.supervised.documents import group_documents, merge_documents
from foreknow.tasks.supervised.network import ConstrainedNetwork, LogitChunk
from foreknow.training.context import TrainingContext

MAX_ABLATED_RULES = 30

type FitFunction[Config] = Callable[[SupervisedDataset, Config, TrainingContext], ConstrainedNetwork]


@dataclass(frozen=True)
class FittedVariant:
    """A trained model, its logits for the test examples, and the rules to decode them under."""

    model: ConstrainedNetwork
    chunks: list[LogitChunk]
    rules: Rules


def _split_test_examples(examples: list[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """Split by document if that leaves `MIN_TEST_COUNT` test documents, and otherwise by example."""
    documents = group_documents(examples)
    if TEST_FRACTION * len(documents) >= MIN_TEST_COUNT:
        return split_groups(documents, TEST_FRACTION, seed)
    return split_examples(examples, TEST_FRACTION, seed)


def _select_ablated_rules(variant: FittedVariant) -> list[int]:
    """Return the indices of the user's rules, or of the `MAX_ABLATED_RULES` that change the most predictions."""
    rule_indices = {rule: index for index, rule in enumerate(variant.rules.rules) if rule.line}
    if len(rule_indices) <= MAX_ABLATED_RULES:
        return list(rule_indices.values())
    citation_counts = Counter(
        rule
        for chunk in variant.chunks
        for changes in variant.model.build_teacher(chunk).explain()
        for change in changes
        for rule in change.rules
        if rule.line
    )
    return sorted(rule_indices[rule] for rule, _ in citation_counts.most_common(MAX_ABLATED_RULES))


class SupervisedExperiment[Config: SupervisedConfig](Experiment[FittedVariant]):
    """Trains with and without the knowledge. Both variants use the unlabelled examples and the implicit rules."""

    def __init__(self, dataset: SupervisedDataset, test: Data, config: Config, fit_model: FitFunction[Config]) -> None:
        has_graph = dataset.facts is not None or dataset.taxonomy is not None
        if not (dataset.has_user_rules or has_graph or config.function is not None):
            raise DataError(
                f"There is no knowledge to compare. Give {format_option('rules')}, {format_option('facts')} or "
                f"{format_option('labels')}."
            )
        schema = dataset.schema
        if test is None:
            training_examples, self._examples = _split_test_examples(dataset.labelled, config.seed)
            dataset = replace(dataset, examples=training_examples + dataset.unlabelled)
        else:
            rows = schema.read_examples(test, is_labelled=True)
            self._examples = schema.select_labelled(replace(rows, rows=lambda: merge_documents(dataset.rules, rows)))
        check_test_count(len(self._examples), len(dataset.labelled))
        self._dataset = dataset
        self._baseline_dataset = dataset.remove_knowledge()
        self._test = test
        self._config = config
        self._fit_model = fit_model
        self._ablated_indices: list[int] | None = None
        self.metric = Metric(schema.metric_name)
        self.test_examples = [
            ExampleDescription(example.source_location, schema.format_example(example), schema.get_label(example))
            for example in self._examples
        ]
        document_sizes = list(map(len, group_documents(self._examples)))
        if len(document_sizes) >= MIN_TEST_COUNT:
            self.group_starts = np.cumsum([0, *document_sizes[:-1]])

    def _fit_variant(self, dataset: SupervisedDataset, config: Config, context: TrainingContext) -> FittedVariant:
        context.reset_random_state()
        model = self._fit_model(dataset, replace(config, seed=context.seed), context)
        if self._test is not None:
            model.read_rows(self._test)  # Raises if the test data lacks a column that the model reads.
        return FittedVariant(model, list(model.iterate_logits(self._examples)), model.rules)

    def fit_variants(self, context: TrainingContext) -> Iterator[tuple[Variant, FittedVariant]]:
        yield BASELINE, self._fit_variant(self._baseline_dataset, replace(self._config, function=None), context)
        variant = self._fit_variant(self._dataset, self._config, context)
        yield WITH_KNOWLEDGE, variant
        if self._ablated_indices is None:
            self._ablated_indices = _select_ablated_rules(variant)
        rules = variant.rules
        confidences = rules.confidences
        for index in self._ablated_indices:
            ablated = rules.rules[index]
            other_rules = rules.select_rules([rule for rule in rules.rules if rule is not ablated])
            ablation = RuleAblation(ablated.line, ablated.text, None if ablated.is_hard else confidences[index])
            yield ablation, replace(variant, rules=other_rules)

    def score_examples(self, fitted: FittedVariant) -> ExampleScores:
        return fitted.model.score_chunks(fitted.chunks, fitted.rules).to_example_scores()
