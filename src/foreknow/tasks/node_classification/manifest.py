"""The stored form of a `nodes` model.

The safetensors files are "network" (the weights), "features" (every node's encoded features, with the sparse ones in
CSR form), "labels" (the training nodes and their targets) and "graph" (the facts).
"""

from typing import TypedDict

from foreknow.logic.rules.syntax import RuleSourceManifest
from foreknow.nn.manifest import FeatureManifest
from foreknow.tasks.supervised.class_schema import ClassSchemaManifest


class NodeNetworkManifest(TypedDict):
    method: str
    edge_type_count: int
    dense_size: int
    sparse_size: int
    hidden_size: int
    output_size: int


class NodeEncoderManifest(TypedDict):
    features: list[FeatureManifest]
    count_columns: list[str]
    vocabularies: dict[str, list[str]]


class NodeTeacherManifest(TypedDict):
    rules: RuleSourceManifest
    confidences: list[float]
    approximation: str | None


class NodeClassificationManifest(TypedDict):
    schema: ClassSchemaManifest
    network: NodeNetworkManifest
    encoder: NodeEncoderManifest
    teacher: NodeTeacherManifest | None
