"""The network that learns missing terms. Its hidden layer is fixed, so its output weights have a posterior."""

from collections.abc import Mapping, Sequence

import numpy as np

from foreknow.physics.language.program import Operand

_TAPER_START = 6.0
"""The network's output tapers to 0 between this many standard deviations from the training mean and twice as many."""
Arrays = Mapping[str, np.ndarray]


class CorrectionNetwork:
    """One function for all interior nodes, plus a separate linear function for each face that has no condition."""

    def __init__(self, inputs: Sequence[str], node_count: int, faces: Sequence[np.ndarray]) -> None:
        self.inputs = inputs
        self.node_count = node_count
        self.faces = [np.isin(np.arange(node_count), face)[:, None] for face in faces]
        self.interior_mask = 1 - np.any([np.zeros((node_count, 1)), *self.faces], axis=0)
        self.linear_feature_count = (1 + len(inputs)) * (1 + len(faces))
        """The number of linear features, which precede the hidden units."""

    def _compute_layers(
        self, arrays: Arrays, values: Mapping[str, Operand], batch_size: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        inputs = np.ones((batch_size, self.node_count, 1 + len(self.inputs)))
        for index, name in enumerate(self.inputs):
            inputs[..., 1 + index] = values[name]
        inputs[..., 1:] = (inputs[..., 1:] - arrays["input_center"]) / arrays["input_scale"]
        hidden = np.tanh(inputs.reshape(batch_size * self.node_count, -1) @ arrays["hidden_weights"]).reshape(
            batch_size, self.node_count, -1
        )
        return inputs, hidden, np.maximum(np.minimum(2 - abs(inputs).max(-1, keepdims=True) / _TAPER_START, 1), 0)

    def _concatenate_features(self, inputs: np.ndarray, hidden: np.ndarray, taper_weight: np.ndarray) -> np.ndarray:
        parts = [inputs * gate for gate in (self.interior_mask, *self.faces)] if self.faces else [inputs]
        return taper_weight * np.concatenate([*parts, hidden * self.interior_mask if self.faces else hidden], -1)

    def compute_features(self, arrays: Arrays, values: Mapping[str, Operand], batch_size: int) -> np.ndarray:
        """Return the inputs of the output layer, of shape `(batch, nodes, features)`."""
        return self._concatenate_features(*self._compute_layers(arrays, values, batch_size))

    def compute_jacobians(
        self, arrays: Arrays, values: Mapping[str, Operand], batch_size: int, weights: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the features, and each output's Jacobian `(batch, nodes, inputs)` at a constant taper weight."""
        inputs, hidden, taper_weight = self._compute_layers(arrays, values, batch_size)
        gates = np.hstack([self.interior_mask, *self.faces])
        jacobians = []
        for row in weights:
            hidden_jacobian = self.interior_mask * (
                ((1 - hidden**2) * row[self.linear_feature_count :]) @ arrays["hidden_weights"][1:].T
            )
            jacobians.append(
                taper_weight
                * (hidden_jacobian + gates @ row[: self.linear_feature_count].reshape(gates.shape[1], -1)[:, 1:])
                / arrays["input_scale"]
            )
        return self._concatenate_features(inputs, hidden, taper_weight), jacobians
