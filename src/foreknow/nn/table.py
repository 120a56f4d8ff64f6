"""A perceptron on the columns of a table."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.data.examples import Example
from foreknow.nn.base import Dropout, Network, ParameterGroup, Schedule
from foreknow.nn.features.encoder import InputGroup, TableEncoder
from foreknow.nn.features.feature import Feature
from foreknow.nn.manifest import TableNetworkManifest
from foreknow.serialization.state import ModelState

DEFAULT_WIDTH = 512
_DROPOUT = 0.4
_LEARNING_RATE = 2e-3
_WEIGHT_DECAY = 0.1
_LARGE_DATASET_SIZE = 5000
_MIN_EPOCHS = 5
_MAX_EPOCHS = 40
_MIN_STEPS = 400
_TARGET_EXAMPLE_PASSES = 400_000


class TableNetwork(Network):
    """A perceptron with two hidden layers.

    Args:
        encoder: Converts rows to inputs.
        output_count: The number of logits.
        width: The size of each hidden layer.
        extra_input_count: The number of inputs, after the encoded columns, that another network supplies.
    """

    is_pretrained = False

    def __init__(
        self, encoder: TableEncoder, output_count: int, width: int = DEFAULT_WIDTH, extra_input_count: int = 0
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.columns = [name for name in encoder.columns if name not in encoder.uninformative_columns]
        self.body = nn.Sequential(
            nn.Linear(encoder.width + extra_input_count, width),
            nn.ReLU(),
            Dropout(_DROPOUT),
            nn.Linear(width, width),
            nn.ReLU(),
            Dropout(_DROPOUT),
        )
        self.head = nn.Linear(width, output_count)
        # Inputs that are scaled down must not shrink the initial weights of the others.
        effective_width = sum(group.width * group.weight**2 for group in encoder.groups) + extra_input_count
        if effective_width < encoder.width + extra_input_count:
            for parameter in self.body[0].parameters():
                parameter.data *= math.sqrt((encoder.width + extra_input_count) / max(effective_width, 1))

    def extract_features(self, examples: Sequence[Example]) -> list[np.ndarray]:
        return self.encoder.encode_rows(examples)

    def forward(self, features: Sequence[np.ndarray], fast: bool = False) -> Tensor:
        return self.head(self.body(torch.as_tensor(np.stack(features), device=self.device)))

    def finish_training(self) -> None:
        self.encoder.training_inputs = {}

    def get_schedule(self, example_count: int) -> Schedule:
        batch_size = 32 if example_count < _LARGE_DATASET_SIZE else 128
        epochs = min(_MAX_EPOCHS, max(_MIN_EPOCHS, _TARGET_EXAMPLE_PASSES / example_count))
        return Schedule(batch_size, max(_MIN_STEPS, math.ceil(epochs * example_count / batch_size)))

    def get_parameter_groups(self, learning_rate: float | None) -> list[ParameterGroup]:
        return [
            {"params": list(self.parameters()), "lr": learning_rate or _LEARNING_RATE, "weight_decay": _WEIGHT_DECAY}
        ]

    def to_manifest(self) -> TableNetworkManifest:
        return {
            "kind": "table",
            "hidden_width": self.head.in_features,
            "input_groups": [
                {"feature": group.feature.to_manifest(), "weight": group.weight} for group in self.encoder.groups
            ],
            "uninformative_columns": self.encoder.uninformative_columns,
        }

    def store_weights(self, state: ModelState[Any]) -> None:
        state.tensors["table"] = self.state_dict() | {
            f"coefficients.{index}": torch.from_numpy(group.coefficients)
            for index, group in enumerate(self.encoder.groups)
            if group.coefficients is not None
        }

    @classmethod
    def from_state(
        cls, state: ModelState[Any], manifest: TableNetworkManifest, output_count: int, extra_input_count: int = 0
    ) -> Self:
        """Rebuild a network from the results of `store_weights` and `to_manifest`."""
        weights = dict(state.tensors["table"])
        groups = []
        for index, group in enumerate(manifest["input_groups"]):
            tensor = weights.pop(f"coefficients.{index}", None)
            coefficients = None if tensor is None else tensor.numpy()
            groups.append(InputGroup(Feature.from_manifest(group["feature"]), coefficients, group["weight"]))
        encoder = TableEncoder(groups, manifest["uninformative_columns"])
        network = cls(encoder, output_count, manifest["hidden_width"], extra_input_count)
        network.load_state_dict(weights)
        return network
