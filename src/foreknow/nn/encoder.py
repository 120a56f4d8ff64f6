"""A pretrained Hugging Face encoder that reads text of any length with bounded activation memory."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from foreknow.errors import ModelError
from foreknow.nn.base import BatchShard, Dropout, get_batch_shard, use_batch_shard
from foreknow.nn.conventions import Conventions, read_declared_conventions
from foreknow.nn.manifest import TextEncoderManifest
from foreknow.nn.pooling import build_projection, load_declared_weights, pool_tokens, pool_windows
from foreknow.nn.pretrained import SAFE_LOADING_OPTIONS, suppress_transformers_output, wrap_loading_errors
from foreknow.nn.tokenization import SubwordTokenizer, compute_windows, detect_word_prefix, get_position_limit
from foreknow.serialization.state import ModelState

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_WINDOW_LENGTH = 512
"""Bounds the quadratic cost of attention for encoders that accept longer inputs."""
TOKENS_PER_PASS = 1536
MAX_RETAINED_TOKENS = 4096
"""A batch with more tokens retains no activations; each pass is recomputed during backpropagation."""
_RESERVED_POSITIONS = 2
"""For encoders that declare no conventions. Stored models depend on the resulting window boundaries."""
log = logging.getLogger("foreknow.training")
Transform = Callable[[Tensor], Tensor]


class _Window(NamedTuple):
    ids: np.ndarray
    """The content tokens, without the prompt and special tokens."""
    length: int
    """The number of tokens including those."""
    sequence_index: int | None
    """None if another process computes this window."""
    output_range: range
    """The indices in `ids` of the tokens whose states are taken from this window."""
    output_offset: int
    """The index of the first of those tokens in the concatenation of all sequences."""


def _group_into_passes(rows: Sequence[_Window]) -> Iterator[Sequence[_Window]]:
    """Group windows, sorted by decreasing length, into passes of about `TOKENS_PER_PASS` padded tokens."""
    start = 0
    while start < len(rows):
        max_length = max(1, rows[start].length)
        group = rows[start : start + max(2, TOKENS_PER_PASS // max_length)]
        short_count = sum(2 * row.length <= max_length for row in group[1:])
        if short_count * max_length > TOKENS_PER_PASS // 4:  # Their padding would cost more than another pass.
            group = group[:-short_count]
        start += len(group)
        yield group


class TextEncoder(nn.Module):
    """A transformer with its tokenizer and conventions.

    Word embeddings are frozen, which halves a small encoder's step time, and attention has no dropout.

    Args:
        name: A Hugging Face name or a directory.
        conventions: Those of a stored model; by default those that the pretrained model declares.

    Attributes:
        width: The size of a token state.
        embedding_width: The size of a result of `embed`.
        window: The number of content tokens in a window.
    """

    def __init__(self, name: str, conventions: Conventions | None = None) -> None:
        super().__init__()
        with wrap_loading_errors("encoder", name):
            stored = conventions
            conventions, missing_keys = self._load_modules(name, stored)
        if self.model.config.is_encoder_decoder or any("pooler" not in key for key in missing_keys):
            raise ModelError(f"{name!r} is not a whole text encoder, such as BERT, RoBERTa or MiniLM.")
        # transformers constructs an empty tokenizer if the files are missing.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens) or not self.tokenizer.is_fast:
            raise ModelError(f"The encoder {name!r} lacks its tokenizer's vocabulary, such as tokenizer.json.")
        self._subwords = SubwordTokenizer(self.tokenizer, conventions.prompt, conventions.lowercase)
        max_length = min(
            conventions.max_length or self.tokenizer.model_max_length,
            get_position_limit(self.model, 0 if conventions.pool_special_tokens else _RESERVED_POSITIONS)
            or MAX_WINDOW_LENGTH,
            MAX_WINDOW_LENGTH,
        )
        word_prefix = stored.word_prefix if stored else detect_word_prefix(self._subwords.encode)
        self.conventions = replace(conventions, max_length=max_length, word_prefix=word_prefix)
        self.window = max_length - len(self._subwords.prefix_ids) - len(self._subwords.suffix_ids)
        if self.window < 1:
            raise ModelError(
                f"The encoder {name!r} accepts {max_length} tokens, which its special tokens and its prompt "
                f"{conventions.prompt!r} already fill."
            )
        if conventions.prompt and not stored:
            log.info("The encoder %s takes the prompt %r.", name, conventions.prompt)
        self.width: int = self.model.config.hidden_size
        dense_widths = [config["out_features"] for config in conventions.projection if config["type"] == "Dense"]
        self.embedding_width: int = dense_widths[-1] if dense_widths else self.width * len(conventions.pooling_modes)

    def _load_modules(self, name: str, stored: Conventions | None) -> tuple[Conventions, list[str]]:
        """Set `model`, `tokenizer` and `projection`. Return the conventions and the names of missing weights."""
        from transformers import AutoConfig, AutoModel, AutoTokenizer

        conventions, subdirectory = (stored, "") if stored else read_declared_conventions(name)
        config = AutoConfig.from_pretrained(name, subfolder=subdirectory, trust_remote_code=False)
        for setting in ("attention_probs_dropout_prob", "attention_dropout"):
            if hasattr(config, setting):
                setattr(config, setting, 0.0)
        if hasattr(config, "use_cache"):
            config.use_cache = False
        self.tokenizer = AutoTokenizer.from_pretrained(name, subfolder=subdirectory, trust_remote_code=False)
        self.model, loading_info = AutoModel.from_pretrained(
            name,
            config=config,
            subfolder=subdirectory,
            **SAFE_LOADING_OPTIONS,
            output_loading_info=True,
            # On the CPU, the fused kernel's backward pass in bfloat16 costs as much as the rest of a step.
            attn_implementation=None if torch.cuda.is_available() else "eager",
        )
        self.model.get_input_embeddings().requires_grad_(False)
        for module in list(self.model.modules()):
            for key, child in module.named_children():
                if isinstance(child, nn.Dropout):
                    setattr(module, key, Dropout(child.p))
        self.projection = build_projection(conventions.projection)
        if not stored:
            load_declared_weights(self.projection, conventions.projection, name)
        return conventions, list(loading_info["missing_keys"])

    def tokenize_texts(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return the token ids of each text: at least one, even for an empty or invisible text."""
        return self._subwords.tokenize_texts(texts)

    def tokenize_words(self, words: Sequence[str]) -> list[np.ndarray]:
        """Return the token ids that each word has in running text: at least one."""
        return self._subwords.tokenize_words(words, self.conventions.word_prefix)

    def tokenize_to_lists(self, texts: Sequence[str]) -> list[list[int]]:
        """As `tokenize_texts`, as lists."""
        return [ids.tolist() for ids in self.tokenize_texts(texts)]

    def tokenize_with_offsets(self, texts: Sequence[str]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the token ids of each text, and their character offsets `(tokens, 2)`."""
        return self._subwords.tokenize_with_offsets(texts)

    def _split_into_windows(self, sequences: Sequence[np.ndarray]) -> list[_Window]:
        """Return the windows of the whole batch by decreasing length, with placeholders for other processes'."""
        shard = get_batch_shard()
        lengths = shard.row_counts.tolist() if shard else list(map(len, sequences))
        batch_indices = shard.indices.tolist() if shard else range(len(lengths))
        local_indices = {batch_index: local_index for local_index, batch_index in enumerate(batch_indices)}
        extra_length = len(self._subwords.prefix_ids) + len(self._subwords.suffix_ids)
        rows = []
        offset = 0
        for batch_index, length in enumerate(lengths):
            index = local_indices.get(batch_index)
            ids = np.broadcast_to(self._subwords.unknown_id, length) if index is None else sequences[index]
            for start, first, stop in compute_windows(len(ids), self.window):
                content = ids[start : start + self.window]
                output_range = range(0) if index is None else range(first - start, stop - start)
                rows.append(_Window(content, len(content) + extra_length, index, output_range, offset + first))
            offset += 0 if index is None else len(ids)
        return sorted(rows, key=lambda row: -row.length)

    def _run_pass(
        self, group: Sequence[_Window], pooled: bool, transform: Transform | None, is_shard: bool, *_: Tensor
    ) -> Tensor:
        """Return one row for each local window if `pooled`, and otherwise one for each of their output tokens."""
        # A pass without local windows still runs on one placeholder, to advance the random state equally.
        local_indices = [index for index, row in enumerate(group) if row.output_range] or [0]
        prefix_ids = self._subwords.prefix_ids
        padded = np.full((len(local_indices), max(1, group[0].length)), self.tokenizer.pad_token_id or 0)
        attention_mask = np.zeros(padded.shape, bool)
        output_mask = np.zeros(padded.shape, bool)
        for index, row in enumerate(group[index] for index in local_indices):
            padded[index, : row.length] = np.concatenate([prefix_ids, row.ids, self._subwords.suffix_ids])
            attention_mask[index, : row.length] = True
            output_mask[index, len(prefix_ids) :][row.output_range.start : row.output_range.stop] = True
            if pooled and self.conventions.pool_special_tokens:
                output_mask[index, : len(prefix_ids)] = self.conventions.pool_prompt or not self.conventions.prompt
                output_mask[index, len(prefix_ids) + len(row.ids) : row.length] = True
        ids, attended, mask = (
            torch.as_tensor(array, device=self.model.device) for array in (padded, attention_mask, output_mask)
        )
        with use_batch_shard(BatchShard(np.ones(len(group), int), np.array(local_indices)) if is_shard else None):
            states = self.model(input_ids=ids, attention_mask=attended)[0].float()
            with torch.autocast(states.device.type, enabled=False):
                states = transform(states) if transform else states
        if not pooled:
            return states[mask]
        vectors = torch.cat([pool_tokens(states, mask, mode) for mode in self.conventions.pooling_modes], 1)
        return vectors if group[local_indices[0]].output_range else vectors[:0]

    def _run_passes(
        self, sequences: Sequence[np.ndarray], pooled: bool, transform: Transform | None
    ) -> tuple[Tensor, list[_Window]]:
        """Return the concatenated results of `_run_pass`, and the local windows in the same order.

        A shard of a batch runs the same passes as the whole batch would, so that it gets the same dropout masks.
        """
        rows = self._split_into_windows(sequences)
        is_trained = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.parameters())
        recompute = is_trained and sum(row.length for row in rows) > MAX_RETAINED_TOKENS
        # The reentrant variant builds no graph in the forward pass, but needs an input that requires a gradient.
        anchor = torch.empty(0, device=self.model.device, requires_grad=True)
        results = []
        for group in _group_into_passes(rows):
            run_pass = partial(self._run_pass, group, pooled, transform, get_batch_shard() is not None)
            results.append(checkpoint(run_pass, anchor, use_reentrant=True) if recompute else run_pass())
        return torch.cat(results), [row for row in rows if row.output_range]

    def forward(self, sequences: Sequence[np.ndarray], transform: Transform | None = None) -> Tensor:
        """Return a state for every token of every sequence, in order: `(tokens, width)`.

        Args:
            transform: Applied in float32 to the states `(windows, tokens, width)` of each pass. With a head as
                `transform`, the result is its output and the full-width states are never held together.
        """
        states, rows = self._run_passes(sequences, False, transform)
        indices = [np.arange(0), *(row.output_offset + np.arange(len(row.output_range)) for row in rows)]
        return states.index_select(0, torch.as_tensor(np.argsort(np.concatenate(indices)), device=states.device))

    def embed(self, sequences: Sequence[np.ndarray], transform: Transform | None = None) -> Tensor:
        """Return the model's sentence embedding of each nonempty sequence: `(sequences, embedding_width)`.

        Args:
            transform: As for `forward`, before pooling. It must preserve the width.
        """
        if unsupported := self.conventions.unsupported_modules:
            raise ModelError(
                f"The encoder's modules.json lists {', '.join(unsupported)}, which is not supported. Choose an "
                "encoder whose modules are Transformer, Pooling, Dense, LayerNorm and Normalize."
            )
        vectors, rows = self._run_passes(sequences, True, transform)
        sequence_indices = torch.tensor([row.sequence_index for row in rows], device=vectors.device)
        token_counts = torch.tensor([len(row.output_range) for row in rows], device=vectors.device)
        pooled = [
            pool_windows(mode_vectors, sequence_indices, token_counts, len(sequences), mode)
            for mode, mode_vectors in zip(self.conventions.pooling_modes, vectors.split(self.width, 1))
        ]
        with torch.autocast(vectors.device.type, enabled=False):
            return self.projection(torch.cat(pooled, 1))

    def to_manifest(self) -> TextEncoderManifest:
        """Return what `from_state` needs besides the weights."""
        return self.conventions.to_manifest()

    def _write_pretrained(self, directory: Path) -> None:
        with suppress_transformers_output():
            self.model.save_pretrained(directory)
            self.tokenizer.save_pretrained(directory)

    def store_weights(self, state: ModelState[Any]) -> None:
        """Add the transformer, its tokenizer and the projection's weights to `state`."""
        state.directory_writers["encoder"] = self._write_pretrained
        if weights := self.projection.state_dict():
            state.tensors["projection"] = weights

    @classmethod
    def from_state(cls, state: ModelState[Any], manifest: TextEncoderManifest) -> Self:
        """Rebuild an encoder from the results of `store_weights` and `to_manifest`."""
        encoder = cls(str(state.directories["encoder"]), Conventions.from_manifest(manifest))
        encoder.projection.load_state_dict(state.tensors.get("projection", {}))
        return encoder
