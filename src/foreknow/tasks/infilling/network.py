"""A pretrained model of the T5 family, constrained to generate some text for each blank and nothing else."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from foreknow.errors import ModelError
from foreknow.nn.pretrained import SAFE_LOADING_OPTIONS, suppress_transformers_output, wrap_loading_errors
from foreknow.tasks.infilling.templates import Template

if TYPE_CHECKING:
    from transformers import EncoderDecoderCache

MAX_PROMPT_BLANKS = 8
"""A template with more blanks is split into several prompts."""
_PROMPT_TOKEN_THRESHOLD = 600
"""A prompt that has passed this length takes no further blank."""
_WORD_BOUNDARY = "▁"
_PADDING_ID = -1

type Fills = Sequence[Sequence[int]]
"""The token ids of each blank of a prompt."""


class TokenLimits(NamedTuple):
    max_fill_tokens: int = 64
    """Stops decoding if the model never ends a blank."""
    context_tokens: int = 256
    """The tokens to read on each side of a blank. T5 is pretrained on inputs of 512 tokens."""


class Prompt(NamedTuple):
    """An input of the encoder, with a sentinel token for each blank."""

    token_ids: list[int]
    blank_count: int


class EncodedPrompts(NamedTuple):
    states: Tensor
    """Shape `(prompts, tokens, width)`."""
    attention_mask: Tensor
    """Shape `(prompts, tokens)`; False for padding."""


class InfillGenerator(nn.Module):
    """A distribution over the fills of a prompt. Sampling, greedy decoding and `log_prob` all use it.

    At each step the choices are the text tokens and the end of the blank, whose index is the size of the vocabulary.
    The word embeddings are frozen.

    Args:
        name: A T5 model's Hugging Face name or directory.
        limits: The maximum lengths of a fill and of its context.
    """

    sentinel_ids: Tensor
    logit_mask: Tensor
    """0 for a token that a fill may contain, otherwise minus infinity."""
    is_visible: Tensor
    """Whether a token is more than whitespace. Only such a token may end a fill."""

    def __init__(self, name: str, limits: TokenLimits | None = None) -> None:
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        super().__init__()
        self.limits = limits or TokenLimits()
        with wrap_loading_errors("T5 model", name):
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.model, loading_info = AutoModelForSeq2SeqLM.from_pretrained(
                name, **SAFE_LOADING_OPTIONS, dropout_rate=0.0, output_loading_info=True, attn_implementation="eager"
            )
        vocabulary = self.tokenizer.get_vocab()
        sentinels = {
            token.lstrip(_WORD_BOUNDARY): index for token, index in vocabulary.items() if "<extra_id_" in token
        }
        sentinel_tokens = [f"<extra_id_{index}>" for index in range(MAX_PROMPT_BLANKS + 1)]
        if not sentinels.keys() >= set(sentinel_tokens) or loading_info["missing_keys"]:
            raise ModelError(f"{name!r} is not a complete model of the T5 family, with sentinel tokens for blanks.")
        self._sentinel_ids = [sentinels[token] for token in sentinel_tokens]
        self._special_ids = {*self.tokenizer.all_special_ids, *sentinels.values()}
        self._backend_tokenizer = self.tokenizer.backend_tokenizer
        self._backend_tokenizer.no_padding()
        self._backend_tokenizer.no_truncation()

        text_tokens = {
            index: token for token, index in vocabulary.items() if index not in self._special_ids and "_" not in token
        }
        self._text_token_ids = set(text_tokens)
        logit_mask = torch.full((self.model.config.vocab_size,), -torch.inf)
        logit_mask[list(text_tokens)] = 0
        is_visible = torch.zeros(len(logit_mask), dtype=torch.bool)
        is_visible[[index for index, token in text_tokens.items() if token.strip(_WORD_BOUNDARY)]] = True
        self.register_buffer("sentinel_ids", torch.tensor(self._sentinel_ids), persistent=False)
        self.register_buffer("logit_mask", logit_mask, persistent=False)
        self.register_buffer("is_visible", is_visible, persistent=False)
        self.model.get_input_embeddings().requires_grad_(False)
        self.model.get_output_embeddings().requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return self.sentinel_ids.device

    def tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text. A special token in a text becomes the unknown token."""
        valid_texts = [text.strip().encode(errors="replace").decode() for text in texts]
        return [
            [self.tokenizer.unk_token_id if token_id in self._special_ids else token_id for token_id in encoding.ids]
            for encoding in self._backend_tokenizer.encode_batch_fast(valid_texts, add_special_tokens=False)
        ]

    def can_generate(self, fill: Sequence[int]) -> bool:
        """Return whether `fill` has a nonzero probability."""
        return (
            0 < len(fill) <= self.limits.max_fill_tokens
            and self._text_token_ids.issuperset(fill)
            and bool(self.is_visible[fill[-1]])
        )

    def decode_text(self, fill: Sequence[int]) -> str:
        return self._backend_tokenizer.decode(list(fill)).strip()

    def build_prompts(self, template: Template) -> list[Prompt]:
        """Return one prompt for each run of blanks that are few and close enough to share one."""
        first_context, *contexts = self.tokenize_texts(template.contexts)
        max_length = self.limits.context_tokens
        prompts = []
        token_ids = first_context[-max_length:]
        blank_count = 0
        for number, context in enumerate(contexts, 1):
            token_ids = [*token_ids, self._sentinel_ids[blank_count], *context[:max_length]]
            blank_count += 1
            is_full = blank_count == MAX_PROMPT_BLANKS or len(token_ids) > _PROMPT_TOKEN_THRESHOLD
            if is_full or len(context) > max_length or number == len(contexts):
                prompts.append(Prompt([*token_ids, self.tokenizer.eos_token_id], blank_count))
                token_ids = context[-max_length:]
                blank_count = 0
        return prompts

    def _pad_sequences(self, sequences: Sequence[Sequence[int]], padding_id: int) -> Tensor:
        return pad_sequence([torch.tensor(sequence) for sequence in sequences], True, padding_id).to(self.device)

    def encode_prompts(self, prompts: Sequence[Prompt]) -> EncodedPrompts:
        token_ids = self._pad_sequences([prompt.token_ids for prompt in prompts], _PADDING_ID)
        mask = token_ids != _PADDING_ID
        return EncodedPrompts(self.model.encoder(input_ids=token_ids.clamp_min(0), attention_mask=mask)[0], mask)

    def _run_decoder(
        self, token_ids: Tensor, encoded: EncodedPrompts, rows: Tensor, cache: "EncoderDecoderCache | None" = None
    ) -> Tensor:
        # The arguments are positional because the cache's keyword differs between releases of transformers.
        arguments = (token_ids, None, encoded.states[rows], encoded.attention_mask[rows], None, cache)
        return self.model.decoder(*arguments, use_cache=cache is not None)[0]

    def _compute_choice_log_probs(
        self, states: Tensor, last_ids: Tensor, blank_indices: Tensor, fill_lengths: Tensor
    ) -> Tensor:
        """Return the distribution `(steps, vocabulary + 1)` after each of `last_ids`, given the decoder's `states`."""
        config = self.model.config
        is_scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
        logits = self.model.lm_head(states * config.d_model**-0.5 if is_scaled else states).float()
        is_full = fill_lengths >= self.limits.max_fill_tokens
        can_end = self.is_visible[last_ids] | is_full
        end_logits = logits.gather(1, self.sentinel_ids[blank_indices + 1, None]).where(can_end[:, None], -torch.inf)
        token_logits = logits + self.logit_mask
        if is_full.any():
            token_logits = token_logits.masked_fill(is_full[:, None], -torch.inf)
        return torch.cat([token_logits, end_logits], 1).log_softmax(1)

    def log_prob(self, encoded: EncodedPrompts, prompt_indices: Sequence[int], fills: Sequence[Fills]) -> Tensor:
        """Return the log-probability `(len(fills),)` of `fills[i]`, with its ends, for prompt `prompt_indices[i]`."""
        start_id = self.model.config.decoder_start_token_id
        end_choice = len(self.logit_mask)
        sequences = []
        steps = []
        for row, prompt_fills in enumerate(fills):
            sequence = [start_id]
            for blank_index, fill in enumerate(prompt_fills):
                for length, choice in enumerate((*fill, end_choice)):
                    steps.append((row, len(sequence) + length, blank_index, length, choice))
                sequence += [self._sentinel_ids[blank_index], *fill]
            sequences.append(sequence)
        token_ids = self._pad_sequences(sequences, start_id)
        rows, positions, blank_indices, lengths, choices = torch.tensor(steps, device=self.device).T
        states = self._run_decoder(token_ids, encoded, torch.tensor(prompt_indices, device=self.device))
        log_probs = self._compute_choice_log_probs(
            states[rows, positions], token_ids[rows, positions], blank_indices, lengths
        )
        return log_probs.new_zeros(len(fills)).index_add(0, rows, log_probs.gather(1, choices[:, None])[:, 0])

    @torch.no_grad()
    def generate_fills(
        self,
        encoded: EncodedPrompts,
        prompts: Sequence[Prompt],
        prompt_indices: Sequence[int],
        rngs: Sequence[np.random.Generator] = (),
    ) -> tuple[Sequence[Fills], np.ndarray]:
        """Return fills for each of `prompt_indices`, and their log-probabilities.

        Args:
            encoded: The result of `encode_prompts(prompts)`.
            prompts: The prompts.
            prompt_indices: The prompt of each output. An index may be repeated.
            rngs: One generator for each output, to sample with. If it is empty, decoding is greedy.
        """
        from transformers import DynamicCache, EncoderDecoderCache

        end_choice = len(self.logit_mask)
        fills: list[list[list[int]]] = [[[] for _ in range(prompts[index].blank_count)] for index in prompt_indices]
        total_log_probs = np.zeros(len(fills))
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        # The state of the active outputs. An output leaves the batch when its last blank ends.
        active_rows = np.arange(len(fills))
        sources = torch.tensor(prompt_indices, device=self.device)
        blank_counts = torch.tensor(list(map(len, fills)), device=self.device)
        blank_indices = torch.zeros_like(sources)
        lengths = torch.zeros_like(sources)
        prefix = [self.model.config.decoder_start_token_id, self._sentinel_ids[0]]
        token_ids = sources.new_tensor(prefix).repeat(len(fills), 1)
        while len(active_rows):
            states = self._run_decoder(token_ids, encoded, sources, cache)
            log_probs = self._compute_choice_log_probs(states[:, -1], token_ids[:, -1], blank_indices, lengths)
            if rngs:
                choices = _sample_choices(log_probs, [rngs[row] for row in active_rows.tolist()])
            else:
                choices = log_probs.argmax(1)
            total_log_probs[active_rows] += log_probs.gather(1, choices[:, None])[:, 0].numpy(force=True)
            for row, blank_index, choice in zip(active_rows, blank_indices.tolist(), choices.tolist()):
                if choice != end_choice:
                    fills[row][blank_index].append(choice)
            has_ended = choices == end_choice
            blank_indices = blank_indices + has_ended
            lengths = torch.where(has_ended, 0, lengths + 1)
            token_ids = torch.where(has_ended, self.sentinel_ids[blank_indices], choices)[:, None]
            is_active = blank_indices < blank_counts
            if not is_active.all():
                cache.batch_select_indices(is_active.nonzero()[:, 0])
                sources, blank_counts, blank_indices, lengths, token_ids = (
                    values[is_active] for values in (sources, blank_counts, blank_indices, lengths, token_ids)
                )
                active_rows = active_rows[is_active.numpy(force=True)]
        return fills, total_log_probs

    def save_pretrained(self, directory: Path) -> None:
        with suppress_transformers_output():
            self.model.save_pretrained(directory)
            self.tokenizer.save_pretrained(directory)


def _sample_choices(log_probs: Tensor, rngs: Sequence[np.random.Generator]) -> Tensor:
    """Sample from each row of `log_probs` with that row's generator, by inverting the cumulative distribution."""
    cumulative = log_probs.exp().cumsum(1)
    thresholds = torch.tensor([[1 - rng.random()] for rng in rngs]).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds)[:, 0]
