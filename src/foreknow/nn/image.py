"""Linear detectors on a frozen image model's features, corrected by a linear head and by a concept graph."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.data.cells import split_values, to_number, to_text
from foreknow.data.examples import Example
from foreknow.data.facts import Facts
from foreknow.errors import DataError
from foreknow.graph.nn.gsnn import GSNN, GraphSearchResult
from foreknow.nn.backbone import Backbone
from foreknow.nn.base import Network, ParameterGroup, Schedule
from foreknow.nn.concepts import ConceptGraphHead
from foreknow.nn.detector import fit_detector
from foreknow.nn.manifest import ImageNetworkManifest
from foreknow.runtime.distributed import get_process_group
from foreknow.serialization.facts import restore_facts, store_facts
from foreknow.serialization.state import JsonObject, ModelState

DETECTIONS_COLUMN = "detections"
"""The name of the optional column of concepts that another model detected in each image."""
_BATCH_SIZE = 32
_MIN_STEPS = 200
_EPOCHS = 3
_MAX_STEPS_PER_EXAMPLE = 20
_LEARNING_RATE = 0.006
_SHARED_WEIGHT_DECAY = 0.01
_PER_LABEL_WEIGHT_DECAY = 50
_WEIGHT_DECAY_WITHOUT_DETECTOR = 0.1
_MIN_RELATIVE_SCALE = 1e-3
_COST_IN_TOKENS = 64


@dataclass
class ImageFeatures:
    """The input of an `ImageNetwork` for one example."""

    vector: np.ndarray
    """The backbone's features, followed by the probability of each of the network's `detection_names`."""
    detections: dict[str, float]
    """All the example's detections by name. The graph also uses those that did not occur in training."""
    leave_one_out_logits: np.ndarray | None
    """During training, the logits of a detector that was fitted without this image."""

    def __len__(self) -> int:
        return _COST_IN_TOKENS


def _parse_detections(example: Example) -> dict[str, float]:
    """Return the probabilities by name in the column `DETECTIONS`: a dict, or text such as `dog:0.9|ball`."""
    cell = example.values.get(DETECTIONS_COLUMN)
    pairs: Iterable[Sequence[object]]
    if isinstance(cell, dict):
        pairs = cell.items()
    else:
        pairs = (item.rsplit(":", 1) if ":" in item else (item, 1) for item in split_values(cell))
    detections = {}
    for name, value in pairs:
        probability = to_number(to_text(value))
        if probability is None or not 0 <= probability <= 1:
            raise DataError(
                f"{example.source_location}: detections are names with probabilities, as in dog:0.9|ball:0.4, "
                f"not {cell!r:.60}."
            )
        detections[str(name).strip()] = probability
    return detections


class ImageNetwork(Network):
    """Logits are `gain * (detector(x) − prior_logits) + head(x)`, plus the correction of the concept graph.

    The detector is fitted in closed form and frozen. The other parts train on its leave-one-out logits, because its
    logits for its training images have almost no error to correct.

    Args:
        backbone: The frozen image model.
        column: The column of image paths.
        label_names: The name of each output.
        detection_names: The concepts in the column `DETECTIONS` that are inputs of the detector and the head.
        width: The number of backbone features plus `len(detection_names)`.
        facts: The concept graph, if any.
    """

    is_pretrained = True
    feature_mean: Tensor
    feature_scale: Tensor
    prior_logits: Tensor

    def __init__(
        self,
        backbone: Backbone,
        column: str,
        label_names: Sequence[str],
        detection_names: list[str],
        width: int,
        facts: Facts | None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.columns = [column, DETECTIONS_COLUMN] if detection_names else [column]
        self.detection_names = detection_names
        self.register_buffer("feature_mean", torch.zeros(width))
        self.register_buffer("feature_scale", torch.ones(width))
        self.register_buffer("prior_logits", torch.zeros(len(label_names)))
        self.detector = nn.Linear(width, len(label_names)).requires_grad_(False)
        self.head = nn.Linear(width, len(label_names))
        for parameter in (*self.detector.parameters(), *self.head.parameters()):
            nn.init.zeros_(parameter)
        self.gain = nn.Parameter(torch.ones(()))
        self.concepts = ConceptGraphHead(facts, label_names) if facts else None
        self._leave_one_out_logits: dict[int, np.ndarray] = {}
        """For each labelled training image, by the hash of its feature vector."""
        self._latest_search: GraphSearchResult | None = None

    @classmethod
    def from_examples(
        cls,
        backbone: Backbone,
        column: str,
        label_names: Sequence[str],
        facts: Facts | None,
        examples: Sequence[Example],
        targets: np.ndarray,
    ) -> Self:
        """Create a network whose detector is fitted to `targets` `(examples, labels)` of 0, 1, or NaN for unknown."""
        detection_names = sorted({name for example in examples for name in _parse_detections(example)})
        [first_vector] = backbone.compute_features([to_text(examples[0].values[column])], [examples[0].source_location])
        network = cls(backbone, column, label_names, detection_names, len(first_vector) + len(detection_names), facts)
        network._fit_detector(np.stack([features.vector for features in network.extract_features(examples)]), targets)
        return network

    def _fit_detector(self, vectors: np.ndarray, targets: np.ndarray) -> None:
        width = vectors.shape[1]
        scale = (vectors.std(0) + _MIN_RELATIVE_SCALE * vectors.std() + 1e-12) * math.sqrt(width)
        scale[width - len(self.detection_names) :] = 1
        labelled_rows = np.flatnonzero(~np.isnan(targets).all(1))
        mean = vectors[labelled_rows].mean(0) if len(labelled_rows) else vectors.mean(0)
        self.feature_mean = torch.from_numpy(mean)
        self.feature_scale = torch.from_numpy(scale)
        if not len(labelled_rows):
            return
        detector = fit_detector((vectors[labelled_rows] - mean) / scale, targets[labelled_rows])
        self.detector.load_state_dict(
            {"weight": torch.from_numpy(detector.weights.T), "bias": torch.from_numpy(detector.biases)}
        )
        base_rates = (np.nansum(targets, 0) + 0.5) / (len(labelled_rows) + 1)
        self.prior_logits = torch.from_numpy(base_rates).logit().float()
        self._leave_one_out_logits = {
            hash(vectors[row].tobytes()): logits
            for row, logits in zip(labelled_rows, detector.leave_one_out_logits.astype(np.float32))
        }

    def extract_features(self, examples: Sequence[Example]) -> list[ImageFeatures]:
        paths = [to_text(example.values[self.columns[0]]) for example in examples]
        backbone_vectors = self.backbone.compute_features(paths, [example.source_location for example in examples])
        features = []
        for example, backbone_vector in zip(examples, backbone_vectors):
            detections = _parse_detections(example)
            probabilities = np.array([detections.get(name, 0) for name in self.detection_names], dtype=np.float32)
            vector = np.concatenate([backbone_vector, probabilities])
            features.append(ImageFeatures(vector, detections, self._leave_one_out_logits.get(hash(vector.tobytes()))))
        return features

    def _run_detector(self, features: Sequence[ImageFeatures]) -> tuple[Tensor, Tensor]:
        """Return the standardized features `(examples, width)` and the detector's logits `(examples, labels)`."""
        vectors = torch.as_tensor(np.stack([image.vector for image in features]), device=self.device)
        inputs = (vectors - self.feature_mean) / self.feature_scale
        logits = self.detector(inputs)
        replacements = {
            row: image.leave_one_out_logits
            for row, image in enumerate(features)
            if image.leave_one_out_logits is not None
        }
        if replacements:
            logits[list(replacements)] = torch.as_tensor(np.stack(list(replacements.values())), device=self.device)
        return inputs, logits

    def forward(self, features: Sequence[ImageFeatures], fast: bool = False) -> Tensor:
        inputs, detector_logits = self._run_detector(features)
        logits = self.gain * (detector_logits - self.prior_logits) + self.head(inputs)
        if not self.concepts:
            return logits
        corrections, search = self.concepts(detector_logits.sigmoid(), [image.detections for image in features])
        self._latest_search = search if self.training else None
        return logits + corrections

    def compute_auxiliary_loss(self, targets: Sequence[np.ndarray]) -> Tensor | float:
        """Return the importance loss, which teaches the graph search to expand nodes near the true labels."""
        search = self._latest_search
        if not (self.concepts and search):
            return 0.0
        label_indices = np.arange(self.head.out_features)
        label_mask = np.stack([target >= 0.5 if target.ndim else label_indices == target for target in targets])
        local_fraction = get_process_group().compute_local_fraction(max(map(len, search.importances), default=0))
        return local_fraction * GSNN.importance_loss(search, self.concepts.importance_targets, label_mask)

    def explain_outputs(
        self, examples: Sequence[Example], output_indices: Sequence[Sequence[int]]
    ) -> list[list[JsonObject]]:
        if not self.concepts:
            return super().explain_outputs(examples, output_indices)
        features = self.extract_features(examples)
        _, detector_logits = self._run_detector(features)
        named_detections = [image.detections for image in features]
        return self.concepts.explain(detector_logits.sigmoid(), named_detections, output_indices)

    def finish_training(self) -> None:
        self._leave_one_out_logits = {}
        self._latest_search = None

    def get_schedule(self, example_count: int) -> Schedule:
        step_count = max(_MIN_STEPS, _EPOCHS * example_count // _BATCH_SIZE)
        return Schedule(_BATCH_SIZE, min(step_count, _MAX_STEPS_PER_EXAMPLE * example_count))

    def get_parameter_groups(self, learning_rate: float | None) -> list[ParameterGroup]:
        """Parameters of a single label or node get strong weight decay, because they would overfit to few images."""
        per_label = [self.head.weight]
        if self.concepts:
            per_label += [self.concepts.node_keys, self.concepts.search.biases]
        per_label_ids = set(map(id, per_label))
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        shared = [parameter for parameter in trainable if id(parameter) not in per_label_ids]
        learning_rate = learning_rate or _LEARNING_RATE
        per_label_decay = _PER_LABEL_WEIGHT_DECAY if self._leave_one_out_logits else _WEIGHT_DECAY_WITHOUT_DETECTOR
        return [
            {"params": per_label, "lr": learning_rate, "weight_decay": per_label_decay},
            {"params": shared, "lr": learning_rate, "weight_decay": _SHARED_WEIGHT_DECAY},
        ]

    def to_manifest(self) -> ImageNetworkManifest:
        return {
            "kind": "image",
            "column": self.columns[0],
            "detection_names": self.detection_names,
            "has_graph": self.concepts is not None,
            "preprocessing": self.backbone.preprocessing,
        }

    def store_weights(self, state: ModelState[Any]) -> None:
        state.directory_writers["backbone"] = self.backbone.write_pretrained
        weights = self.state_dict()
        state.tensors["image"] = {name: tensor for name, tensor in weights.items() if not name.startswith("backbone.")}
        if self.concepts:
            store_facts(state, self.concepts.facts)

    @classmethod
    def from_state(cls, state: ModelState[Any], manifest: ImageNetworkManifest, label_names: Sequence[str]) -> Self:
        """Rebuild a network from the results of `store_weights` and `to_manifest`."""
        backbone = Backbone(str(state.directories["backbone"]), manifest["preprocessing"])
        weights = state.tensors["image"]
        facts = restore_facts(state) if manifest["has_graph"] else None
        width = weights["head.weight"].shape[1]
        network = cls(backbone, manifest["column"], label_names, manifest["detection_names"], width, facts)
        network.load_state_dict(weights | backbone.state_dict(prefix="backbone."))
        return network
