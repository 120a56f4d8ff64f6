"""The base class of `classify` and `tag`: reading, training and comparing, given a few methods of each task."""

import logging
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, ClassVar

from foreknow.data.examples import Example, Examples
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option
from foreknow.logic.rules.confidences import Confidence, ConfidenceEntry, build_confidence_entry
from foreknow.logic.rules.mentions import RuleIdentifiers
from foreknow.logic.rules.parser import to_rule_source
from foreknow.logic.rules.syntax import RuleSource
from foreknow.nn.base import Network
from foreknow.report.text import format_confidences
from foreknow.serialization.state import Report
from foreknow.tasks.base import Task
from foreknow.tasks.supervised.config import SupervisedConfig
from foreknow.tasks.supervised.dataset import SupervisedDataset
from foreknow.tasks.supervised.diagnostics import (
    RuleStatistics,
    compute_rule_statistics,
    report_untriggered_rules,
    report_violated_rules,
)
from foreknow.tasks.supervised.experiment import SupervisedExperiment
from foreknow.tasks.supervised.model import SupervisedModel
from foreknow.tasks.supervised.procedure import UNLABELLED_SAMPLE_SIZE, TrainingProcedure
from foreknow.training.context import TrainingContext

logger = logging.getLogger("foreknow.training")


def _iterate_fingerprint_inputs(
    dataset: SupervisedDataset, config: SupervisedConfig, *other_examples: Iterable[Example]
) -> Iterator[object]:
    """Yield everything besides the scalar options that determines the trained weights."""
    yield dataset.schema, dataset.rules.source, dataset.taxonomy, getattr(config.function, "__qualname__", None)
    yield from dataset.facts or ()
    for examples in (dataset.labelled, *other_examples):
        yield from (example.values for example in examples)
        yield None


def _build_report_entry(confidence: Confidence, statistics: RuleStatistics | None) -> ConfidenceEntry:
    """A rule on the network's beliefs cannot be evaluated on labels alone, so it has no counts."""
    counts = None if confidence.rule.body.has_operator("belief") else statistics
    return build_confidence_entry(
        confidence.rule,
        confidence.value,
        confidence.evidence,
        is_contradicted=confidence.verdict == "contradicted",
        applies=None if counts is None else counts.applicable_count,
        holds=None if counts is None else counts.satisfied_count,
    )


class SupervisedTask[Config: SupervisedConfig](Task[Config, SupervisedDataset, SupervisedModel[Any]]):
    """A task whose knowledge is rules on each example's outputs."""

    model_class: ClassVar[type[SupervisedModel[Any]]]

    @abstractmethod
    def open_examples(
        self, data: Data, input_names: Collection[str], label_columns: Collection[str], is_labelled: bool
    ) -> Examples:
        """Open training data. `input_names` are the columns that rules or options name."""

    @abstractmethod
    def build_dataset(self, data: Examples, source: RuleSource, config: Config) -> SupervisedDataset:
        """Infer the schema and compile the rules. The rows of `data` are in memory."""

    @abstractmethod
    def create_network(self, dataset: SupervisedDataset, examples: Sequence[Example], config: Config) -> Network:
        """Return an untrained network. It may fit its input features to `examples`."""

    def read_label_parents(self, config: Config) -> dict[str, str]:
        """Return the parent of each label in the config's taxonomy, if the task takes one."""
        return {}

    def read_dataset(self, data: Data, source: RuleSource, config: Config) -> SupervisedDataset:
        """Read all of `data` into memory, and match it with the rules in `source`."""
        columns_by_option = {"text": config.text, "ignore": config.ignore, "rules_only": config.rules_only}
        input_names = RuleIdentifiers.from_source(source).names | {"text", *chain(*columns_by_option.values())}
        opened = self.open_examples(data, input_names, config.label, is_labelled=not config.classes)
        if not (rows := list(opened)):
            raise DataError(f"{opened.name} has no examples.")
        for option_name, columns in columns_by_option.items():
            opened.require_columns(columns, format_option(option_name))
        columns = [name for name in opened.columns if name not in config.ignore]
        return self.build_dataset(replace(opened, columns=columns, rows=partial(iter, rows)), source, config)

    def load_dataset(self, data: Data, config: Config) -> SupervisedDataset:
        """Rows with no label count as unlabelled. Without `data`, the first unlabelled examples give the schema."""
        source = to_rule_source(config.rules)
        if data is not None:
            return self.read_dataset(data, source, config)
        if config.unlabelled is None or not config.classes:
            raise DataError(
                f"Give labelled examples, or else {format_option('unlabelled')}, {format_option('rules')} and the "
                f"names of the labels with {format_option('classes')}."
            )
        opened = self.open_examples(config.unlabelled, RuleIdentifiers.from_source(source).names, (), is_labelled=False)
        first_rows = replace(opened, rows=lambda: islice(opened, UNLABELLED_SAMPLE_SIZE))
        return replace(self.read_dataset(first_rows, source, config), examples=[])

    def _create_model(
        self, dataset: SupervisedDataset, config: Config, context: TrainingContext
    ) -> SupervisedModel[Any]:
        examples = dataset.labelled + dataset.unlabelled
        if not examples:
            rows = dataset.schema.read_examples(config.unlabelled, is_labelled=False)
            examples = list(islice(rows, UNLABELLED_SAMPLE_SIZE))
        network = self.create_network(dataset, examples, config).to(context.device)
        return self.model_class(dataset.schema, network, dataset.rules)

    def fit_model(self, dataset: SupervisedDataset, config: Config, context: TrainingContext) -> SupervisedModel[Any]:
        schema = dataset.schema
        if not dataset.labelled and not dataset.has_user_rules and config.function is None:
            raise DataError("No example has a label, and there are no rules to learn from.")
        model = self._create_model(dataset, config, context)
        validation = []
        if config.dev is not None:
            validation = schema.select_labelled(model.read_examples(config.dev, is_labelled=True))
        extra_examples: Iterable[Example] = ()
        if config.unlabelled is not None:
            extra_examples = model.read_examples(config.unlabelled)
            if next(iter(extra_examples), None) is None:
                raise DataError("The unlabelled data has no examples.")
        iterate_unlabelled = partial(chain, dataset.unlabelled, extra_examples)
        unlabelled_sample = list(islice(iterate_unlabelled(), UNLABELLED_SAMPLE_SIZE))

        statistics = {}
        if context.report_diagnostics:
            statistics = compute_rule_statistics(schema, dataset.rules, dataset.labelled)
            model.report["broken"] = report_violated_rules(statistics)
            report_untriggered_rules(schema, dataset.rules, statistics, unlabelled_sample, bool(dataset.labelled))
            logger.info("%d labelled examples; %s.", len(dataset.labelled), dataset.rules.extra_repr())

        fingerprint_inputs = _iterate_fingerprint_inputs(dataset, config, validation, iterate_unlabelled())
        procedure = TrainingProcedure(model, config, context.open_checkpoints(fingerprint_inputs))
        if dataset.labelled:
            procedure.train_with_labels(dataset.labelled, validation, iterate_unlabelled if unlabelled_sample else None)
        else:
            procedure.train_without_labels(iterate_unlabelled, validation)
        if procedure.confidences is not None:
            model.report["confidences"] = [
                _build_report_entry(confidence, statistics.get(confidence.rule)) for confidence in procedure.confidences
            ]
        return model

    def build_experiment(self, data: Data, test: Data, config: Config) -> SupervisedExperiment[Config]:
        return SupervisedExperiment(self.load_dataset(data, config), test, config, self.fit_model)

    def format_report(self, report: Report) -> str:
        return format_confidences(report.get("confidences", []))
