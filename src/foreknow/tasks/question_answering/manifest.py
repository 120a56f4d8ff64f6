"""The stored form of a question answering model.

Besides the manifest, a model directory holds:

- `encoder/`: the frozen text encoder.
- `graph.json` and `graph.safetensors`: the facts, as `serialization.facts` writes them.
- `corpus.json`: the "entities" that occur only in passages, and the "passages" as `[name, title, text]`.
- `corpus.safetensors`: the table of "links".
- `network-N.safetensors`: the tensors of reasoner N.
- `training_questions.safetensors`: their "hashes", if `has_question_hashes` is set.
"""

from typing import Literal, TypedDict

from foreknow.nn.manifest import TextEncoderManifest


class ReasonerManifest(TypedDict):
    sources: list[Literal["facts", "documents"]]
    relations: list[str]
    hop_count: int


class PathReasonerManifest(ReasonerManifest):
    method: Literal["follow"]


class GraftNetReasonerManifest(ReasonerManifest):
    method: Literal["graftnet"]
    entities: list[str]
    max_retrieved_entities: int
    max_retrieved_passages: int


class QuestionAnsweringManifest(TypedDict):
    """`QuestionAnsweringModel` documents the fields."""

    encoder: TextEncoderManifest
    reasoners: list[PathReasonerManifest | GraftNetReasonerManifest]
    template_words: list[str]
    extra_names: list[str]
    supported_cues: list[str]
    calibration_weights: list[float]
    has_question_hashes: bool
