"""A linear head on a pretrained encoder's sentence embedding, or on the mean state of each word."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from foreknow.data.cells import to_text
from foreknow.data.examples import Example
from foreknow.nn.base import Dropout, Network, ParameterGroup, Schedule
from foreknow.nn.encoder import TextEncoder
from foreknow.nn.manifest import TextNetworkManifest
from foreknow.runtime.devices import use_mixed_precision
from foreknow.serialization.state import ModelState

_DROPOUT = 0.1
_BATCH_SIZES_BY_LIMIT = {500: 8, 5000: 16, math.inf: 32}
_MIN_EPOCHS = 3.0
_MAX_EPOCHS = 8.0
_REFERENCE_DATASET_SIZE = 1000
_MIN_STEPS = 250
_MAX_STEPS_PER_EXAMPLE = 15
_HEAD_LEARNING_RATE = 1e-3
_REFERENCE_LEARNING_RATE = 5e-5
_REFERENCE_WIDTH = 768
_WIDTH_EXPONENT = 1.6
_COSINE_RATE_DIVISOR = 3
_COSINE_SCALE = 25.0
_EMBEDDING_RMS = 0.5
"""A unit-length embedding is rescaled to this root mean square, as the head's learning rate suits token states."""


@dataclass
class TokenizedText:
    """The subword tokens of one example."""

    ids: np.ndarray
    word_lengths: np.ndarray
    """The number of subword tokens of each word; a whole text counts as one word."""

    def __len__(self) -> int:
        return len(self.ids)


class TextNetwork(Network):
    """A pretrained encoder with a linear head.

    Args:
        encoder: A Hugging Face name, a directory, or a loaded encoder.
        column: The column of text, or of lists of words if `is_token_level`.
        is_token_level: Whether there are logits for each word instead of for the whole text.
        output_count: The number of logits.
        extra_columns: Further columns of text, which are appended on separate lines.
    """

    is_pretrained = True

    def __init__(
        self,
        encoder: str | TextEncoder,
        column: str,
        is_token_level: bool,
        output_count: int,
        extra_columns: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.columns = [column, *extra_columns]
        self.is_token_level = is_token_level
        self.uses_cosine_head = False
        """Whether the head reads the unit-length embedding, so that logits are scaled cosine similarities."""
        self.encoder = TextEncoder(encoder) if isinstance(encoder, str) else encoder
        self.dropout = Dropout(_DROPOUT)
        self.head = nn.Linear(self.encoder.width if is_token_level else self.encoder.embedding_width, output_count)

    @torch.no_grad()
    def initialize_head(self, descriptions: Sequence[str]) -> None:
        """Set each output's weights to the embedding of its description, and freeze them.

        If they were trained, the weights of an output without examples would move away from every text.
        """
        vectors = normalize(self.encoder.eval().embed(self.encoder.tokenize_texts(descriptions)))
        self.head.weight.copy_(_COSINE_SCALE * (vectors - vectors.mean(0)))
        self.head.requires_grad_(False)
        self.uses_cosine_head = True

    def extract_features(self, examples: Sequence[Example]) -> list[TokenizedText]:
        if not self.is_token_level:
            texts = ["\n".join(to_text(example.values.get(name)) for name in self.columns) for example in examples]
            return [TokenizedText(ids, np.array([len(ids)])) for ids in self.encoder.tokenize_texts(texts)]
        sentences = [example.values[self.columns[0]] for example in examples]
        vocabulary = list(dict.fromkeys(word for words in sentences for word in words))
        word_ids = {word: ids.tolist() for word, ids in zip(vocabulary, self.encoder.tokenize_words(vocabulary))}
        return [
            TokenizedText(
                np.array([token_id for word in words for token_id in word_ids[word]], dtype=np.int32),
                np.array([len(word_ids[word]) for word in words], dtype=int),
            )
            for words in sentences
        ]

    def _compute_text_logits(self, sequences: Sequence[np.ndarray], fast: bool) -> Tensor:
        with use_mixed_precision(self.device, fast):
            embeddings = self.encoder.embed(sequences, None if self.uses_cosine_head else self.dropout)
        if self.uses_cosine_head:
            return self.head(normalize(embeddings))
        projection = self.encoder.conventions.projection
        if projection and projection[-1]["type"] == "Normalize":
            embeddings = embeddings * (_EMBEDDING_RMS * self.encoder.embedding_width**0.5)
        return self.head(embeddings)

    def forward(self, features: Sequence[TokenizedText], fast: bool = False) -> Tensor:
        sequences = [text.ids for text in features]
        if not self.is_token_level:
            return self._compute_text_logits(sequences, fast)
        with use_mixed_precision(self.device, fast):
            logits = self.encoder(sequences, lambda states: self.head(self.dropout(states)))
        word_lengths = torch.as_tensor(np.concatenate([text.word_lengths for text in features]), device=self.device)
        word_indices = torch.repeat_interleave(word_lengths)
        sums = logits.new_zeros(len(word_lengths), logits.shape[1]).index_add(0, word_indices, logits)
        word_logits = (sums / word_lengths[:, None]).split([len(text.word_lengths) for text in features])
        return nn.utils.rnn.pad_sequence(list(word_logits), batch_first=True)

    def count_rows(self, features: TokenizedText) -> int:
        return len(features)

    def get_schedule(self, example_count: int) -> Schedule:
        """The batch size grows with `example_count`, and the number of epochs falls with its square root."""
        batch_size = next(size for limit, size in _BATCH_SIZES_BY_LIMIT.items() if example_count < limit)
        epochs = min(_MAX_EPOCHS, max(_MIN_EPOCHS, _MAX_EPOCHS * (_REFERENCE_DATASET_SIZE / example_count) ** 0.5))
        min_step_count = min(_MIN_STEPS, _MAX_STEPS_PER_EXAMPLE * example_count)
        return Schedule(batch_size, max(min_step_count, round(epochs * example_count / batch_size)))

    def _get_default_learning_rate(self) -> float:
        """Wider encoders get lower rates. So does a cosine head, which starts from useful predictions."""
        width_factor = (_REFERENCE_WIDTH / self.encoder.width) ** _WIDTH_EXPONENT
        learning_rate = min(_HEAD_LEARNING_RATE, _REFERENCE_LEARNING_RATE * width_factor)
        return learning_rate / _COSINE_RATE_DIVISOR if self.uses_cosine_head else learning_rate

    def get_parameter_groups(self, learning_rate: float | None) -> list[ParameterGroup]:
        learning_rate = learning_rate or self._get_default_learning_rate()
        encoder_parameters = [parameter for parameter in self.encoder.parameters() if parameter.requires_grad]
        return [
            {"params": encoder_parameters, "lr": learning_rate},
            {"params": list(self.head.parameters()), "lr": max(learning_rate, _HEAD_LEARNING_RATE)},
        ]

    def to_manifest(self) -> TextNetworkManifest:
        return {
            "kind": "text",
            "columns": self.columns,
            "is_token_level": self.is_token_level,
            "uses_cosine_head": self.uses_cosine_head,
            "encoder": self.encoder.to_manifest(),
        }

    def store_weights(self, state: ModelState[Any]) -> None:
        self.encoder.store_weights(state)
        state.tensors["head"] = self.head.state_dict()

    @classmethod
    def from_state(cls, state: ModelState[Any], manifest: TextNetworkManifest, output_count: int) -> Self:
        """Rebuild a network from the results of `store_weights` and `to_manifest`."""
        encoder = TextEncoder.from_state(state, manifest["encoder"])
        column, *extra_columns = manifest["columns"]
        network = cls(encoder, column, manifest["is_token_level"], output_count, extra_columns)
        network.uses_cosine_head = manifest["uses_cosine_head"]
        network.head.load_state_dict(state.tensors["head"])
        return network
