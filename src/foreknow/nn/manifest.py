"""The stored description of each kind of network. Every key is part of model format 2."""

from typing import Literal, NotRequired, TypedDict


class FeatureManifest(TypedDict):
    """A `Feature`, which documents the values."""

    column: str
    vocabulary: list[str] | None
    tokenizer: str
    mean: float | list[float]
    scale: float | list[float]
    has_missing_indicator: bool
    date_format: str | None
    part: str | None
    value_count: int
    quantiles: list[float]
    normal_scores: list[float]
    is_speculative: bool


class InputGroupManifest(TypedDict):
    """An `InputGroup`. A target encoding's coefficients are the tensor `coefficients.<group index>`."""

    feature: FeatureManifest
    weight: float


class TableNetworkManifest(TypedDict):
    """A `TableNetwork`, whose weights are in `table.safetensors`."""

    kind: Literal["table"]
    hidden_width: int
    input_groups: list[InputGroupManifest]
    uninformative_columns: list[str]


class ProjectionManifest(TypedDict):
    """A sentence-transformers module that follows pooling, with that library's keys."""

    type: Literal["Dense", "LayerNorm", "Normalize"]
    in_features: NotRequired[int]
    out_features: NotRequired[int]
    bias: NotRequired[bool]
    activation_function: NotRequired[str]
    use_residual: NotRequired[bool]
    dimension: NotRequired[int]


class TextEncoderManifest(TypedDict):
    """The `Conventions` of a `TextEncoder`, whose weights are in `encoder/` and `projection.safetensors`."""

    prompt: str
    word_prefix: str
    lowercase: bool
    max_length: int | None
    pooling_modes: list[str]
    pool_special_tokens: bool
    pool_prompt: bool
    projection: list[ProjectionManifest]
    unsupported_modules: list[str]


class TextNetworkManifest(TypedDict):
    """A `TextNetwork`, whose head is in `head.safetensors`."""

    kind: Literal["text"]
    columns: list[str]
    is_token_level: bool
    uses_cosine_head: bool
    encoder: TextEncoderManifest


class ImagePreprocessing(TypedDict):
    """How a `Backbone` converts an image to its input, and its output to features."""

    width: int
    height: int
    resample: int
    """A value of `PIL.Image.Resampling`."""
    rescale_factor: float
    image_mean: list[float]
    image_std: list[float]
    flip_channels: bool
    prefix_count: int
    """The number of tokens, such as the class token, that precede the patches."""
    use_pooler: bool


class ImageNetworkManifest(TypedDict):
    """An `ImageNetwork`, whose weights are in `backbone/` and `image.safetensors`."""

    kind: Literal["image"]
    column: str
    detection_names: list[str]
    has_graph: bool
    preprocessing: ImagePreprocessing


class JointNetworkManifest(TypedDict):
    """A `JointNetwork`. `JointConfig` documents the values."""

    kind: Literal["joint"]
    primary: TextNetworkManifest | ImageNetworkManifest
    table: TableNetworkManifest
    informative_columns: list[str]
    primary_weight: float
    has_blank_rows: bool
    unseen_outputs: list[int]
    is_multilabel: bool


type NetworkManifest = TableNetworkManifest | TextNetworkManifest | ImageNetworkManifest | JointNetworkManifest
