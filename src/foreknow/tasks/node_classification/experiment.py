"""`compare` for `nodes`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from foreknow.data.sources import Data
from foreknow.evaluation.comparison import BASELINE, WITH_KNOWLEDGE, ExampleDescription, Experiment, Variant
from foreknow.evaluation.metrics import ExampleScores, Metric
from foreknow.evaluation.splits import TEST_FRACTION, check_test_count, split_indices
from foreknow.graph.entity_index import EntityIndex
from foreknow.logic.rules.syntax import RuleSource
from foreknow.tasks.node_classification.config import NodeClassificationConfig
from foreknow.tasks.node_classification.dataset import read_node_dataset
from foreknow.tasks.node_classification.model import NodeClassificationModel
from foreknow.tasks.node_classification.tables import NodeRowReader
from foreknow.tasks.node_classification.training import fit_node_model
from foreknow.training.context import TrainingContext


class NodeClassificationExperiment(Experiment[NodeClassificationModel]):
    """Measures what the graph and the rules add to a perceptron on each node's own features."""

    def __init__(self, data: Data, test: Data, config: NodeClassificationConfig) -> None:
        dataset = read_node_dataset(data, config)
        schema = dataset.schema
        if test is None:
            training_rows, test_rows = split_indices(len(dataset.labels.nodes), TEST_FRACTION, config.seed)
            self.test_table = dataset.labelled_table.select_rows(test_rows.tolist())
            dataset = replace(
                dataset,
                labelled_table=dataset.labelled_table.select_rows(training_rows.tolist()),
                labels=dataset.labels.select_rows(training_rows),
            )
        else:
            entity_index = EntityIndex(dataset.facts.entities, dataset.facts.aliases)
            table = NodeRowReader(test, entity_index, schema.label_columns).build_table()
            is_training_node = np.isin(list(map(entity_index.find_index, table.node_names)), dataset.labels.nodes)
            self.test_table = table.select_rows(np.flatnonzero(~is_training_node).tolist())
        self.test_examples = [
            ExampleDescription(row.source_location, name, label)
            for name, row in zip(self.test_table.node_names, self.test_table.rows)
            if (label := schema.get_label(row)) is not None
        ]
        check_test_count(len(self.test_examples), len(dataset.labels.nodes))
        self.metric = Metric(schema.metric_name)
        self.dataset = dataset
        self.config = config

    def fit_variants(self, context: TrainingContext) -> Iterator[tuple[Variant, NodeClassificationModel]]:
        without_rules = replace(self.dataset, rule_source=RuleSource(""))
        perceptron_config = replace(self.config, method="mlp")
        yield BASELINE, fit_node_model(without_rules, perceptron_config, context)
        yield WITH_KNOWLEDGE, fit_node_model(self.dataset, self.config, context)
        if self.dataset.rule_source.text.strip() and self.config.method != "mlp":
            yield "rules", fit_node_model(without_rules, self.config, context)
            yield "network's use of the graph", fit_node_model(self.dataset, perceptron_config, context)

    def score_examples(self, fitted: NodeClassificationModel) -> ExampleScores:
        return fitted.score_table(self.test_table).with_rules.to_example_scores()
