"""Infers a classifier's schema from its training examples, its options and its knowledge."""

from collections.abc import Sequence
from dataclasses import replace

from foreknow.data.examples import Example, Examples
from foreknow.errors import DataError, format_option
from foreknow.io.graphs import read_graph
from foreknow.io.images import find_image_column
from foreknow.io.taxonomy import read_taxonomy
from foreknow.logic.rules.mentions import RuleIdentifiers
from foreknow.logic.rules.syntax import RuleSource
from foreknow.nn.features.parsing import FeatureColumn
from foreknow.nn.features.schema import TYPE_SAMPLE_SIZE, is_prose_column, is_sentence_column
from foreknow.tasks.classification.config import ClassificationConfig
from foreknow.tasks.classification.multi_output_schema import MultiOutputSchema, infer_choices, is_indicator_column
from foreknow.tasks.classification.reading import DEFAULT_LABEL_COLUMNS
from foreknow.tasks.classification.schema import ClassificationSchema
from foreknow.tasks.classification.taxonomy import (
    apply_taxonomy,
    check_labels_in_graph,
    find_label_ancestors,
    format_hierarchy_rules,
)
from foreknow.tasks.supervised.class_schema import ClassSchema
from foreknow.tasks.supervised.dataset import SupervisedDataset


def _find_text_columns(names: Sequence[str], examples: Sequence[Example]) -> list[str]:
    """Return the columns for the text encoder. Sentences take precedence over other prose, such as addresses."""
    if "text" in names:
        return ["text"]
    sample = examples[:TYPE_SAMPLE_SIZE]
    prose = [column for name in names if is_prose_column(column := FeatureColumn(name, sample))]
    return [column.name for column in list(filter(is_sentence_column, prose)) or prose]


def _infer_schema(
    data: Examples, classes: Sequence[str], source: RuleSource, config: ClassificationConfig
) -> ClassificationSchema:
    data.require_columns(config.label, "training", f" Name the column of labels with {format_option('label')}.")
    default_column = next((name for name in DEFAULT_LABEL_COLUMNS if name in data.columns), "label")
    outputs = ClassSchema.from_labels(data, config.label or [default_column], classes, source)
    examples = list(data)
    input_names = [name for name in data.columns if name not in outputs.label_columns]
    network_columns = [name for name in input_names if name not in config.rules_only]
    image_column = None
    if not config.text and "text" not in network_columns:
        image_column = find_image_column(replace(data, columns=network_columns))
    text_columns = [] if image_column else list(config.text) or _find_text_columns(network_columns, examples)
    if text_columns and "word" not in input_names:
        input_names.append("word")
    schema = ClassificationSchema(
        names=outputs.names,
        label_columns=outputs.label_columns,
        is_multilabel=outputs.is_multilabel,
        input_names=input_names,
        text_columns=text_columns,
        image_column=image_column,
        rule_only_columns=list(config.rules_only),
        rule_columns=sorted(RuleIdentifiers.from_source(source).names.intersection(input_names)),
    )
    if len(config.label) > 1 and not all(is_indicator_column(column, examples) for column in config.label):
        return MultiOutputSchema.from_choices(schema, infer_choices(config.label, examples))
    return schema


def build_classification_dataset(data: Examples, source: RuleSource, config: ClassificationConfig) -> SupervisedDataset:
    """Read the taxonomy and the facts, infer the schema, and append the hierarchy's hard rules to `source`."""
    taxonomy = None if config.labels is None else read_taxonomy(config.labels)
    schema = _infer_schema(data, config.classes if taxonomy is None else list(taxonomy.parents), source, config)
    implied_rules = []
    if taxonomy is not None:
        schema = apply_taxonomy(schema, taxonomy, data)
        implied_rules.append(format_hierarchy_rules(schema.ancestors))
    facts = None if config.facts is None else read_graph(config.facts, config.key)
    if facts is not None:
        check_labels_in_graph(facts, schema.names)
        if config.is_a:
            ancestors = find_label_ancestors(facts, config.is_a, schema.names)
            schema = replace(schema, is_multilabel=True, ancestors=ancestors)
            implied_rules.append(format_hierarchy_rules(ancestors))
        elif not schema.image_column:
            raise DataError(
                f"Without images, a graph serves as hard rules. Name its is-a relation with {format_option('is_a')}."
            )
    if any(implied_rules):
        source = replace(source, text="\n".join(filter(None, (source.text.rstrip(), *implied_rules))))
    return replace(SupervisedDataset.from_rows(schema, source, data), facts=facts, taxonomy=taxonomy)
