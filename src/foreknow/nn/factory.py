"""Choose and create the network of a classifier from its columns and its training examples."""

import logging
import mimetypes
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from foreknow.data.cells import to_text
from foreknow.data.examples import Example
from foreknow.data.facts import Facts
from foreknow.data.outputs import IGNORE_INDEX
from foreknow.data.taxonomy import Taxonomy, get_lineage
from foreknow.errors import DataError, format_option, format_truncated, warn
from foreknow.nn.backbone import DEFAULT_BACKBONE, Backbone
from foreknow.nn.base import Network
from foreknow.nn.encoder import DEFAULT_ENCODER
from foreknow.nn.features.encoder import ColumnEvidence, fit_table_encoder
from foreknow.nn.features.parsing import FeatureColumn
from foreknow.nn.features.schema import is_sentence_column
from foreknow.nn.image import ImageNetwork
from foreknow.nn.joint import JOINT_WIDTH, JointConfig, JointNetwork, is_blank_row
from foreknow.nn.table import TableNetwork
from foreknow.nn.text import TextNetwork

_CONCLUSIVE_ROW_COUNT = 1000
"""With this many labels, text that matters shows in its words, without the knowledge of a pretrained encoder."""
_CONCLUSIVE_GAIN = 0.75
log = logging.getLogger("foreknow.training")


@dataclass(frozen=True, kw_only=True)
class ClassifierSpec:
    """What determines a classifier's network, besides its training examples.

    Attributes:
        label_names: The name of each output.
        is_multilabel: Whether the outputs are independent labels instead of exclusive classes.
        text_columns: The columns that a text encoder would read.
        side_columns: The other input columns.
        rule_columns: The columns that the rules read.
        image_column: The column of image paths.
        encoder_name: The pretrained model that the user chose.
        facts: A concept graph, for images.
        taxonomy: The hierarchy and descriptions of the labels, which initialize the head of a text network.
        seed: The seed for fitting table features.
        has_text_option: Whether the user named the text columns.
        has_function: Whether training distils a function, which may read any column.
    """

    label_names: Sequence[str]
    is_multilabel: bool
    text_columns: Sequence[str] = ()
    side_columns: Sequence[str] = ()
    rule_columns: Collection[str] = ()
    image_column: str | None = None
    encoder_name: str | None = None
    facts: Facts | None = None
    taxonomy: Taxonomy | None = None
    seed: int = 0
    has_text_option: bool = False
    has_function: bool = False

    @property
    def table_columns(self) -> list[str]:
        return [*self.side_columns, *self.text_columns]


def _to_target_matrix(spec: ClassifierSpec, targets: np.ndarray) -> np.ndarray:
    """Return `(examples, outputs)`, with 0, 1, or NaN for unknown."""
    indicators = targets if spec.is_multilabel else targets[:, None] == np.arange(len(spec.label_names))
    return np.where(targets.reshape(len(targets), -1) == IGNORE_INDEX, np.nan, indicators.astype(np.float32))


def _describe_label(taxonomy: Taxonomy, name: str) -> str:
    return f"{', '.join(get_lineage(taxonomy.parents, name))}. {taxonomy.descriptions.get(name, '')}"


def _create_primary_network(spec: ClassifierSpec, examples: Sequence[Example], targets: np.ndarray) -> Network:
    if spec.image_column:
        log.info("The network reads the images in the column %r.", spec.image_column)
        backbone = Backbone(spec.encoder_name or DEFAULT_BACKBONE)
        return ImageNetwork.from_examples(
            backbone, spec.image_column, spec.label_names, spec.facts, examples, targets.astype(float)
        )
    log.info("The network reads the text in %s.", format_truncated(spec.text_columns))
    column, *extra_columns = spec.text_columns
    network = TextNetwork(spec.encoder_name or DEFAULT_ENCODER, column, False, len(spec.label_names), extra_columns)
    if spec.taxonomy:
        network.initialize_head([_describe_label(spec.taxonomy, name) for name in spec.label_names])
    return network


def _is_image_name(cell: object) -> bool:
    extension = os.path.splitext(to_text(cell))[1].lower()
    return mimetypes.types_map.get(extension, "").startswith("image/")


def _create_table_network(spec: ClassifierSpec, examples: Sequence[Example], targets: np.ndarray) -> Network:
    protected_columns = spec.table_columns if spec.has_function else spec.rule_columns
    encoder, _ = fit_table_encoder(spec.table_columns, examples, targets, spec.seed, protected_columns)
    if not encoder.width:
        raise DataError(
            f"The network has nothing to read. Name a column of text with {format_option('text')}, or add numbers or "
            "categories."
        )
    if image_columns := [name for name in spec.table_columns if _is_image_name(examples[0].values.get(name))]:
        warn(
            f"The network does not read {format_truncated(image_columns)} as images, only as names: the files were "
            "not found."
        )
    log.info("The network reads the columns %s.", format_truncated(encoder.columns))
    return TableNetwork(encoder, len(spec.label_names))


def _is_text_noise(
    spec: ClassifierSpec, examples: Sequence[Example], targets: np.ndarray, evidence: ColumnEvidence
) -> bool:
    """Return whether the labels show that the side columns matter and the text does not."""
    if not spec.text_columns or evidence.is_informative(spec.text_columns):
        return False
    if not evidence.is_informative(spec.side_columns):
        return False
    labelled_count = int((~np.isnan(targets).all(axis=1)).sum())
    return (
        labelled_count >= _CONCLUSIVE_ROW_COUNT
        or evidence.get_gain(spec.side_columns) >= _CONCLUSIVE_GAIN
        or not any(is_sentence_column(FeatureColumn(name, examples)) for name in spec.text_columns)
    )


def _is_text_encoder_requested(spec: ClassifierSpec) -> bool:
    """Return whether the user asked for the text to be read by an encoder, by an option, a name or a rule."""
    is_named = bool(spec.has_text_option or spec.encoder_name or spec.taxonomy) or spec.text_columns[0] == "text"
    return is_named or not {*spec.text_columns, "word"}.isdisjoint(spec.rule_columns)


def create_classifier_network(spec: ClassifierSpec, examples: Sequence[Example], targets: np.ndarray) -> Network:
    """Return a table, text or image network, or a text or image network joined with the side columns.

    Args:
        spec: The columns, outputs and options.
        examples: The training examples, labelled or not.
        targets: `(examples, labels)` of 0 or 1 if `spec.is_multilabel`, and otherwise `(examples,)` of class indices.
            `IGNORE_INDEX` marks an unknown target.
    """
    targets = _to_target_matrix(spec, targets)
    if not spec.text_columns and not spec.image_column:
        if spec.encoder_name:
            raise DataError(
                f"An encoder reads text, and no column is called 'text'. Name one with {format_option('text')}."
            )
        return _create_table_network(spec, examples, targets)
    if all(is_blank_row(example, spec.side_columns) for example in examples):
        return _create_primary_network(spec, examples, targets)
    encoder, evidence = fit_table_encoder(spec.table_columns, examples, targets, spec.seed, is_auxiliary=True)
    if not encoder.width:
        return _create_primary_network(spec, examples, targets)
    is_text_noise = _is_text_noise(spec, examples, targets, evidence)
    if is_text_noise and not _is_text_encoder_requested(spec):
        return _create_table_network(spec, examples, targets)

    informative_columns = [name for name in spec.side_columns if evidence.is_informative([name])]
    if not informative_columns and evidence.is_informative(spec.side_columns):
        informative_columns = [name for name in spec.side_columns if name in encoder.columns]
    has_positive = np.nansum(targets, axis=0) > 0
    config = JointConfig(
        informative_columns,
        primary_weight=0.0 if is_text_noise else 1.0,
        has_blank_rows=any(is_blank_row(example, informative_columns) for example in examples),
        unseen_outputs=np.flatnonzero(~has_positive).tolist() if has_positive.any() else [],
        is_multilabel=spec.is_multilabel,
    )
    primary = _create_primary_network(spec, examples, targets)
    log.info("It also reads %s.", format_truncated([name for name in encoder.columns if name not in primary.columns]))
    output_count = len(spec.label_names)
    return JointNetwork(primary, TableNetwork(encoder, output_count, JOINT_WIDTH, output_count), config)
