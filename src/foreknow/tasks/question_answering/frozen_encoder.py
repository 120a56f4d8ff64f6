"""Features of questions, relation names and passage mentions from a frozen text encoder."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad

from foreknow.data.examples import iterate_batches
from foreknow.graph.corpus import END, FLAGS, IS_CAPITALIZED, SENTENCE, START, TITLE_SENTENCE, Corpus
from foreknow.graph.query.questions import LinkedQuestion, Topic
from foreknow.graph.ragged import expand_groups
from foreknow.graph.tensors import build_edges
from foreknow.nn.encoder import TextEncoder
from foreknow.numerics.joins import expand_ranges
from foreknow.runtime.devices import use_mixed_precision
from foreknow.runtime.progress import show_progress_bar

_BATCH_SIZE = 128
_CONTEXT_WORD_COUNT = 3
_TOPIC_MARKER = 4.0
_TRAINING_CACHE_SIZE = 60_000
_PREDICTION_CACHE_SIZE = 2_000


class MaskedQuestion(NamedTuple):
    """A question in which one topic is replaced by "X", and the other definite topics by "Y"."""

    text: str
    topic_position: int
    """The character offset of the "X"."""


def mask_topic(question: LinkedQuestion, topic: Topic) -> MaskedQuestion:
    """Mask `topic` and the marked or exact topics that do not overlap it, so that the encoder sees no entity's name."""
    others = [
        other
        for other in question.topics
        if (question.is_marked or other.is_exact) and (other.end <= topic.start or other.start >= topic.end)
    ]
    text = ""
    topic_position = previous_end = 0
    for span in sorted([topic, *others]):
        if span.start >= previous_end:
            text += question.text[previous_end : span.start]
            if span is topic:
                topic_position = len(text)
            text += "X" if span is topic else "Y"
            previous_end = span.end
    return MaskedQuestion(text + question.text[previous_end:], topic_position)


def find_token_spans(offsets: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Convert character ranges to `(spans, 2)`: the first token and the token count, which is at least 1.

    `offsets` is `(tokens, 2)`, the character range of each token.
    """
    first_tokens = np.minimum(offsets[:, 1].searchsorted(starts, "right"), len(offsets) - 1)
    return np.stack([first_tokens, np.maximum(offsets[:, 0].searchsorted(ends) - first_tokens, 1)], 1)


def _average_rows(states: Tensor, rows: np.ndarray, segment_ids: np.ndarray, segment_count: int) -> Tensor:
    edges = build_edges(rows, segment_ids, len(states), segment_count, states.device)
    return edges.sum_messages(states) / edges.degrees.clamp_min(1)[:, None]


class FrozenEncoder:
    """A text encoder that is never trained. It is not a module, so its weights stay out of a reasoner's state.

    With `low_precision`, which training sets, a method computes in bfloat16 if the hardware supports it.

    Args:
        text_encoder: The pretrained encoder.
        device: Where to run the encoder.
    """

    def __init__(self, text_encoder: TextEncoder, device: torch.device) -> None:
        self.text_encoder = text_encoder.to(device).eval().requires_grad_(False)
        self.device = device
        self.width = self.text_encoder.width
        self.training_cache: dict[MaskedQuestion, Tensor] = {}
        self.prediction_cache: dict[MaskedQuestion, Tensor] = {}

    @cached_property
    def dictionary(self) -> frozenset[str]:
        """The tokenizer's vocabulary in lower case, without word-start markers."""
        return frozenset(token.lstrip("Ġ▁").lower() for token in self.text_encoder.tokenizer.get_vocab())

    @torch.no_grad()
    def _encode_tokens(self, token_ids: Sequence[np.ndarray], low_precision: bool) -> Tensor:
        with use_mixed_precision(self.device, low_precision):
            states = self.text_encoder(token_ids).float()
        return layer_norm(states, (self.width,)) / 2

    def encode_texts(self, texts: Sequence[str], low_precision: bool = False) -> Tensor:
        """Return the mean token state of each text, `(texts, width)`."""
        parts = [torch.zeros(0, self.width, device=self.device)]
        for batch in iterate_batches(texts, _BATCH_SIZE):
            token_ids = list(map(np.array, self.text_encoder.tokenize_to_lists(batch)))
            segment_ids = np.repeat(np.arange(len(batch)), list(map(len, token_ids)))
            states = self._encode_tokens(token_ids, low_precision)
            parts.append(_average_rows(states, np.arange(len(segment_ids)), segment_ids, len(batch)))
        return torch.cat(parts)

    def encode_questions(self, questions: Sequence[MaskedQuestion], low_precision: bool) -> list[Tensor]:
        """Return each question's token states `(tokens, width + 1)`. The last column is nonzero only at the topic."""
        cache = self.training_cache if low_precision else self.prediction_cache
        max_cache_size = _TRAINING_CACHE_SIZE if low_precision else _PREDICTION_CACHE_SIZE
        results = {question: states for question in questions if (states := cache.get(question)) is not None}
        missing = [question for question in dict.fromkeys(questions) if question not in results]
        for batch in iterate_batches(sorted(missing, key=lambda question: len(question.text)), _BATCH_SIZE):
            token_ids, offsets = self.text_encoder.tokenize_with_offsets([question.text for question in batch])
            batch_states = self._encode_tokens(token_ids, low_precision).split(list(map(len, token_ids)))
            for question, states, token_offsets in zip(batch, batch_states, offsets):
                start = np.array([question.topic_position])
                states = pad(states, (0, 1))
                states[find_token_spans(token_offsets, start, start + 1)[0, 0], -1] = _TOPIC_MARKER
                results[question] = states.half() if low_precision else states
                if len(cache) < max_cache_size:
                    cache[question] = results[question]
        return [results[question] for question in questions]

    def encode_mentions(self, corpus: Corpus, passages: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield batches of the links of `passages`, with their features `(links, 2 * width)`.

        The first half is the mean state of the mention, or of the whole passage for a title. The second is that of the
        preceding words that are not names, which identify the role of a name even late in a long list.
        """
        passages = passages[np.argsort([len(corpus.passages[index].text) for index in passages], kind="stable")]
        with show_progress_bar("Reading passages", len(passages)) as advance:
            for start in range(0, len(passages), _BATCH_SIZE):
                batch = passages[start : start + _BATCH_SIZE]
                yield self._encode_passage_batch(corpus, batch)
                advance(len(batch), "")

    def _encode_passage_batch(self, corpus: Corpus, passages: np.ndarray) -> tuple[np.ndarray, Tensor]:
        texts = [corpus.passages[index].text for index in passages]
        token_ids, offsets_by_text = self.text_encoder.tokenize_with_offsets(texts)
        token_counts = np.array(list(map(len, token_ids)))
        first_tokens = token_counts.cumsum() - token_counts
        # Character offsets below refer to `joined_text`, and token indices to the concatenated tokens.
        joined_text = " ".join(texts) + " "
        lengths = np.array(list(map(len, texts))) + 1
        shifts = lengths.cumsum() - lengths
        offsets = np.concatenate([text_offsets + shift for text_offsets, shift in zip(offsets_by_text, shifts)])

        link_texts, link_indices = expand_groups(corpus.passage_offsets, passages)
        links = corpus.links[link_indices]
        spans = find_token_spans(offsets, links[:, START] + shifts[link_texts], links[:, END] + shifts[link_texts])
        is_title = links[:, SENTENCE] == TITLE_SENTENCE
        spans[is_title] = np.stack([first_tokens, token_counts], 1)[link_texts[is_title]]
        mention_ids, mention_tokens = expand_ranges(*spans.T)

        is_context_word = np.array([joined_text[max(end - 1, 0)].isalpha() for end in offsets[:, 1].tolist()])
        is_context_word[mention_tokens[(links[mention_ids, FLAGS] & IS_CAPITALIZED) > 0]] = False
        context_tokens = np.flatnonzero(is_context_word)
        stops = context_tokens.searchsorted(spans[:, 0])
        starts = np.maximum(stops - _CONTEXT_WORD_COUNT, context_tokens.searchsorted(first_tokens[link_texts]))
        context_ids, context_positions = expand_ranges(starts, stops - starts)

        states = self._encode_tokens(token_ids, low_precision=True)
        mentions = _average_rows(states, mention_tokens, mention_ids, len(links))
        contexts = _average_rows(states, context_tokens[context_positions], context_ids, len(links))
        return link_indices, torch.cat([mentions, contexts], 1)
