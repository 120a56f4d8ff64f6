"""Subword tokenization without truncation, a model's input length, and overlapping windows over longer inputs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import nn

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerFast

_CHARACTERS_PER_BATCH = 100_000
"""An `Encoding` takes far more memory than its ids, so few of them exist at a time."""


def compute_windows(length: int, size: int) -> list[tuple[int, int, int]]:
    """Cover `length` tokens with overlapping windows of `size` tokens.

    Returns:
        `(start, output_start, output_stop)` for each window. The output ranges partition `range(length)`, and each
        token is assigned to the window in which it has the most context.
    """
    if length <= size:
        return [(0, 0, length)]
    starts = [*range(0, length - size, max(1, size * 3 // 4)), length - size]
    cuts = [0, *((before + size + after) // 2 for before, after in itertools.pairwise(starts)), length]
    return list(zip(starts, cuts, cuts[1:]))


def detect_word_prefix(encode: Callable[[str], list[int]]) -> str:
    """Return the prefix that gives an isolated word the token ids that it has in running text.

    This is a space for byte-level tokenizers that do not add one themselves, and empty otherwise.

    Args:
        encode: Maps a text to token ids, without special tokens.
    """
    return "" if encode("a a") == encode("a") + encode("a") else " "


def get_position_limit(model: nn.Module, reserved_count: int = 0) -> int | None:
    """Return how many tokens the position embeddings of `model` cover, or None if its config states no limit.

    RoBERTa and related models number positions from `padding_idx + 1`, so 514 embeddings cover 512 tokens.

    Args:
        reserved_count: A lower bound on the number of unusable positions.
    """
    position_count = getattr(model.config, "max_position_embeddings", None)
    if position_count is None or position_count <= 0:
        return None
    offsets = [
        module.padding_idx + 1
        for name, module in model.named_modules()
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None
    ]
    return position_count - max([reserved_count, *offsets])


def find_special_ids(tokenizer: "PreTrainedTokenizerFast") -> tuple[list[int], list[int]]:
    """Return the ids of the special tokens that `tokenizer` puts before and after a single text."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    content_indices = [index for index, is_special in enumerate(probe["special_tokens_mask"]) if not is_special]
    return probe["input_ids"][: content_indices[0]], probe["input_ids"][content_indices[-1] + 1 :]


class SubwordTokenizer:
    """Maps text to content token ids. Text that spells a special token is treated as ordinary text.

    Attributes:
        prefix_ids: The special tokens and the prompt that precede the content of each window.
        suffix_ids: The special tokens that follow it.
        unknown_id: Stands for a text or word that yields no token.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", prompt: str, lowercase: bool) -> None:
        from tokenizers import Tokenizer, normalizers

        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True
        if lowercase:
            steps = [normalizers.Lowercase(), self._backend.normalizer]
            self._backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self._prompt = prompt
        # A trailing space belongs to the first token of the text.
        self._prompt_ids = self.encode(prompt.rstrip(" ")) if prompt else []
        leading_ids, self.suffix_ids = find_special_ids(tokenizer)
        self.prefix_ids = leading_ids + self._prompt_ids
        self.unknown_id: int = tokenizer.unk_token_id or 0

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def _encode_batches(self, texts: Sequence[str], prefix: str, with_offsets: bool = False) -> Iterator["Encoding"]:
        encode_batch = self._backend.encode_batch if with_offsets else self._backend.encode_batch_fast
        batch_numbers = np.cumsum([len(text) + 1 for text in texts]) // _CHARACTERS_PER_BATCH
        for _, batch in itertools.groupby(zip(batch_numbers.tolist(), texts), lambda pair: pair[0]):
            valid_texts = [prefix + text.encode(errors="replace").decode() for _, text in batch]
            yield from encode_batch(valid_texts, add_special_tokens=False)

    def _encode_after_prompt(self, texts: Sequence[str], with_offsets: bool) -> Iterator[tuple["Encoding", int, int]]:
        """Yield each text's encoding, with the numbers of leading tokens and characters that are the prompt's."""
        for text, encoding in zip(texts, self._encode_batches(texts, self._prompt, with_offsets)):
            if not self._prompt or encoding.ids[: len(self._prompt_ids)] == self._prompt_ids:
                yield encoding, len(self._prompt_ids), len(self._prompt)
            else:  # One token spans the end of the prompt and the start of the text.
                yield next(self._encode_batches([text], "", with_offsets)), 0, 0

    def _to_array(self, ids: list[int]) -> np.ndarray:
        return np.array(ids or [self.unknown_id], dtype=np.int32)

    def tokenize_words(self, words: Sequence[str], word_prefix: str) -> list[np.ndarray]:
        return [self._to_array(encoding.ids) for encoding in self._encode_batches(words, word_prefix)]

    def tokenize_texts(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._to_array(encoding.ids[start:]) for encoding, start, _ in self._encode_after_prompt(texts, False)]

    def tokenize_with_offsets(self, texts: Sequence[str]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        ids = []
        offsets = []
        for encoding, start, shift in self._encode_after_prompt(texts, True):
            ids.append(self._to_array(encoding.ids[start:]).astype(np.int64))
            offsets.append((np.array(encoding.offsets[start:] or [(0, 0)]) - shift).clip(0))
        return ids, offsets
