"""A text or image network, joined with a perceptron on the other columns of its table."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.data.cells import to_text
from foreknow.data.examples import Example
from foreknow.nn.base import BatchShard, Dropout, Network, ParameterGroup, Schedule, get_batch_shard, use_batch_shard
from foreknow.nn.features.relevance import MIN_WEIGHT
from foreknow.nn.manifest import JointNetworkManifest
from foreknow.nn.table import TableNetwork
from foreknow.serialization.state import JsonObject, ModelState

JOINT_WIDTH = 128
_TABLE_DROPOUT = 0.25
_TABLE_LEARNING_RATE = 1e-2


@dataclass
class JointConfig:
    """How a `JointNetwork` combines its two networks, as determined from the training data."""

    informative_columns: list[str]
    """The side columns that told something about the training labels. If there are none, the table barely counts."""
    primary_weight: float
    """The factor on the primary logits in rows with side columns. It is 0 for text that is noise."""
    has_blank_rows: bool
    """Whether some training row was blank in all `informative_columns`. If not, such a row counts as lacking them."""
    unseen_outputs: list[int]
    """The outputs that had no positive example, which the table must not learn to suppress."""
    is_multilabel: bool


@dataclass
class JointFeatures:
    """The input of a `JointNetwork` for one example."""

    primary: Sized
    table: np.ndarray
    has_side_columns: bool

    def __len__(self) -> int:
        return len(self.primary)


def is_blank_row(example: Example, names: Sequence[str]) -> bool:
    """Return whether the cells in all these columns are blank or absent."""
    return not any(to_text(example.values.get(name)).strip() for name in names)


class JointNetwork(Network):
    """Logits are `primary + table(columns, tanh(primary))`, or `primary` alone for a row without side columns.

    Training hides the side columns from a fraction of the rows, so the primary network also predicts well alone.
    `table` has one extra input for each output.
    """

    is_pretrained = True

    def __init__(self, primary: Network, table: TableNetwork, config: JointConfig) -> None:
        super().__init__()
        self.primary = primary
        self.table = table
        self.config = config
        self.columns = primary.columns
        self.optional_columns = config.informative_columns
        self.table_dropout = Dropout(_TABLE_DROPOUT)

    @property
    def head(self) -> nn.Linear:  # type: ignore[override]
        return self.primary.head

    def _has_side_columns(self, example: Example) -> bool:
        names = self.config.informative_columns
        is_present = all(name in example.values for name in names)
        return is_present and (self.config.has_blank_rows or not is_blank_row(example, names))

    def extract_features(self, examples: Sequence[Example]) -> list[JointFeatures]:
        rows = zip(self.primary.extract_features(examples), self.table.extract_features(examples), examples)
        return [JointFeatures(primary, table, self._has_side_columns(example)) for primary, table, example in rows]

    def _compute_correction(self, features: Sequence[JointFeatures], logits: Tensor) -> Tensor:
        inputs = torch.as_tensor(np.stack([row.table for row in features]), device=self.device)
        correction = self.table.head(self.table.body(torch.cat([inputs, logits.tanh()], dim=1)))
        if self.config.unseen_outputs:
            is_unseen = torch.zeros(logits.shape[1], dtype=torch.bool, device=self.device)
            is_unseen[self.config.unseen_outputs] = True
            neutral = 0.0 if self.config.is_multilabel else correction[:, ~is_unseen].amax(dim=1, keepdim=True)
            correction = torch.where(is_unseen, neutral, correction)
        return correction if self.config.informative_columns else MIN_WEIGHT * correction.tanh()

    def forward(self, features: Sequence[JointFeatures], fast: bool = False) -> Tensor:
        logits = self.primary([row.primary for row in features], fast)
        weighted = self.config.primary_weight * logits
        has_side_columns = logits.new_tensor([[row.has_side_columns] for row in features])
        shard = get_batch_shard()
        with use_batch_shard(BatchShard(np.ones_like(shard.row_counts), shard.indices) if shard else None):
            joint = weighted + self._compute_correction(features, weighted)
            return torch.where(self.table_dropout(has_side_columns) > 0, joint, logits)

    def count_rows(self, features: JointFeatures) -> int:
        return self.primary.count_rows(features.primary)

    def compute_auxiliary_loss(self, targets: Sequence[np.ndarray]) -> Tensor | float:
        return self.primary.compute_auxiliary_loss(targets)

    def explain_outputs(
        self, examples: Sequence[Example], output_indices: Sequence[Sequence[int]]
    ) -> list[list[JsonObject]]:
        return self.primary.explain_outputs(examples, output_indices)

    def finish_training(self) -> None:
        self.primary.finish_training()
        self.table.finish_training()

    def get_schedule(self, example_count: int) -> Schedule:
        return self.primary.get_schedule(example_count)

    def get_parameter_groups(self, learning_rate: float | None) -> list[ParameterGroup]:
        """`learning_rate` applies only to `primary`: a rate for fine-tuning is too small for a new perceptron."""
        return self.primary.get_parameter_groups(learning_rate) + self.table.get_parameter_groups(_TABLE_LEARNING_RATE)

    def to_manifest(self) -> JointNetworkManifest:
        primary = self.primary.to_manifest()
        assert primary["kind"] == "text" or primary["kind"] == "image"
        return {
            "kind": "joint",
            "primary": primary,
            "table": self.table.to_manifest(),
            "informative_columns": self.config.informative_columns,
            "primary_weight": self.config.primary_weight,
            "has_blank_rows": self.config.has_blank_rows,
            "unseen_outputs": self.config.unseen_outputs,
            "is_multilabel": self.config.is_multilabel,
        }

    def store_weights(self, state: ModelState[Any]) -> None:
        self.primary.store_weights(state)
        self.table.store_weights(state)

    @classmethod
    def from_state(cls, state: ModelState[Any], manifest: JointNetworkManifest, primary: Network) -> Self:
        """Join `primary`, which was restored from `manifest["primary"]`, with the stored table network."""
        output_count = primary.head.out_features
        config = JointConfig(
            informative_columns=manifest["informative_columns"],
            primary_weight=manifest["primary_weight"],
            has_blank_rows=manifest["has_blank_rows"],
            unseen_outputs=manifest["unseen_outputs"],
            is_multilabel=manifest["is_multilabel"],
        )
        return cls(primary, TableNetwork.from_state(state, manifest["table"], output_count, output_count), config)
