"""Batches for a Hugging Face model that also carry what rules read: words, their first tokens, and other columns."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BatchEncoding

from foreknow.data.cells import is_list, split_values, to_text
from foreknow.data.outputs import IGNORE_INDEX, Labels, Output, Tags
from foreknow.errors import DataError, format_suggestion, format_truncated
from foreknow.logic.rules.pairwise import DOCUMENT_INPUT
from foreknow.nn.tokenization import detect_word_prefix

type Row = Mapping[str, Any]
"""A row of a dataset."""
type ModelInputs = dict[str, Any]
"""A batch, as the keyword arguments of a model."""
type Tokenizer = Any
"""The `processing_class` of a `Trainer`, which may be a tokenizer, a processor or None."""

RULE_INPUTS_KEY = "foreknow_cells"
"""In a batch, each row's rule inputs as bytes of JSON, because only tensors pass through every kind of data loader."""
WORD_INDICES_KEY = "foreknow_words"
"""In a batch, the index of each word at its first token, and `_NO_WORD` at all other tokens."""
_NO_WORD = -1
_WORD_COLUMNS = ("tokens", "words")
_TARGET_COLUMNS = ("labels", "label", "ner_tags", "tags")
_TEXT_COLUMN = "text"
_WORD_IDS_COLUMN = "word_ids"


def _to_builtin(value: Any) -> Any:
    """Convert a tensor or an array of any library to lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _get_first_value(row: Row, columns: Sequence[str]) -> Any:
    return next((_to_builtin(row[name]) for name in columns if row.get(name) is not None), None)


def _mark_word_starts(word_ids: Sequence[int | None]) -> list[int]:
    """Return each word's index at its first token, and `_NO_WORD` at all other tokens."""
    return [
        _NO_WORD if word_id is None or word_id < 0 or word_id == previous_id else word_id
        for previous_id, word_id in zip([None, *word_ids], word_ids)
    ]


def get_words(row: Row) -> list[str] | None:
    """Return the row's list of words, if it has one."""
    return _get_first_value(row, _WORD_COLUMNS)


def unpack_batch(batch: Row) -> tuple[ModelInputs, ModelInputs]:
    """Split a batch from `RulesCollator` into the keyword arguments of the model and those of `Rules`."""
    rows = [json.loads(bytes(encoded).rstrip(b"\0")) for encoded in batch[RULE_INPUTS_KEY].cpu().numpy()]
    names = dict.fromkeys(name for row in rows for name in row)
    inputs = {name: [row.get(name) for row in rows] for name in names}
    mask = batch[WORD_INDICES_KEY] != _NO_WORD if WORD_INDICES_KEY in batch else None
    model_inputs = {key: value for key, value in batch.items() if key not in (RULE_INPUTS_KEY, WORD_INDICES_KEY)}
    return model_inputs, {"inputs": inputs, "mask": mask}


@dataclass
class RulesCollator:
    """Wraps a collator. Rows without `input_ids` are tokenized first, unless that collator takes the rows unchanged."""

    inner: Callable[[list[Row]], Row]
    tokenizer: Tokenizer
    outputs: Output
    rule_columns: Sequence[str]
    """The columns that rules read."""
    model_columns: Collection[str] | None
    """The columns that `inner` receives. If None, it receives the rows unchanged."""

    @property
    def columns(self) -> list[str]:
        """All the columns that this collator may read."""
        return [*self.rule_columns, DOCUMENT_INPUT, *_WORD_COLUMNS, *_TARGET_COLUMNS, _TEXT_COLUMN, _WORD_IDS_COLUMN]

    def get_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise DataError("The rules need the tokenizer. Pass it to the trainer as processing_class=.")
        return self.tokenizer

    @cached_property
    def _word_prefix(self) -> str:
        return detect_word_prefix(lambda text: self.get_tokenizer()(text, add_special_tokens=False)["input_ids"])

    def _tokenize(self, text: str | Sequence[str]) -> BatchEncoding:
        """Tokenize a text or a list of words without truncation. A word that yields no token gets the unknown token."""
        tokenizer = self.get_tokenizer()
        if isinstance(text, str):
            return tokenizer(text, verbose=False)
        words = [self._word_prefix + word for word in text]
        encoded = tokenizer([words], is_split_into_words=True, verbose=False)
        word_ids = set(encoded.word_ids())
        if not word_ids.issuperset(range(len(words))):
            words = [word if index in word_ids else tokenizer.unk_token or "?" for index, word in enumerate(words)]
            encoded = tokenizer([words], is_split_into_words=True, verbose=False)
        return BatchEncoding({key: value[0] for key, value in encoded.items()}, encoding=encoded.encodings)

    def _align_words(self, words: Sequence[str], ids: list[int]) -> list[int | None]:
        """Return the word index of each of `ids`, which the trainer or the user produced from `words`."""
        if (encoded := self._tokenize(words))["input_ids"] == ids:
            return encoded.word_ids()
        for prefix in dict.fromkeys([self._word_prefix, ""]):
            prefixed = [prefix + word for word in words]
            encoded = self.tokenizer(prefixed, is_split_into_words=True, truncation=True, max_length=len(ids))
            if encoded["input_ids"] == ids:
                return encoded.word_ids()
        raise DataError(
            f"The input_ids are not those of the words {' '.join(words)!r:.60}. Add a column "
            f"{_WORD_IDS_COLUMN!r} with the tokenizer's word_ids(), or leave tokenization to the trainer."
        )

    def _to_output_index(self, target: str | int | None) -> int:
        if not isinstance(target, str):
            return IGNORE_INDEX if target is None else target
        names = self.outputs.names
        if target not in names:
            suggestion = format_suggestion(target, names, 0.5)
            raise DataError(f"{target!r} is not in the model's id2label: {format_truncated(names)}.{suggestion}")
        return names.index(target)

    def _encode_targets(
        self, targets: Any, encoded: BatchEncoding, words: Sequence[str]
    ) -> int | list[int] | list[float]:
        """Return the model's `labels` for one row, from names or indices."""
        if isinstance(self.outputs, Tags):
            if not is_list(targets) or len(targets) != len(words):
                raise DataError(f"A row needs one tag for each of its {len(words)} words: {' '.join(words):.60}")
            return [
                IGNORE_INDEX if word_index == _NO_WORD else self._to_output_index(targets[word_index])
                for word_index in _mark_word_starts(encoded.word_ids())
            ]
        if not isinstance(self.outputs, Labels):
            return self._to_output_index(targets)
        if is_list(targets) and len(targets) and not isinstance(targets[0], str):
            if len(targets) != len(self.outputs) or not set(targets) <= {0, 1, IGNORE_INDEX}:
                raise DataError(f"Give a row's labels by name, or a 0 or 1 for each of them, not {targets!r:.60}.")
            return list(map(float, targets))
        positive_indices = set(map(self._to_output_index, split_values(targets)))
        return [float(index in positive_indices) for index in range(len(self.outputs))]

    def _prepare_row(self, row: Row) -> Row:
        """Return the row as `inner` receives it."""
        if self.model_columns is None:
            return row
        if "input_ids" in row:
            return {name: value for name, value in row.items() if name in self.model_columns}
        is_token_level = isinstance(self.outputs, Tags)
        text = get_words(row) if is_token_level else row.get(_TEXT_COLUMN)
        if text is None:
            column = _WORD_COLUMNS[0] if is_token_level else _TEXT_COLUMN
            raise DataError(f"A row needs the column {column!r}, or else 'input_ids'.")
        encoded = self._tokenize(text)
        targets = _get_first_value(row, _TARGET_COLUMNS)
        return {**encoded} if targets is None else {**encoded, "labels": self._encode_targets(targets, encoded, text)}

    def _find_word_indices(self, row: Row, batch: Row, row_index: int) -> np.ndarray:
        """Return the row's entry of `WORD_INDICES_KEY`: from its word ids, its words, or else its labels."""
        ids = batch["input_ids"][row_index].numpy()
        has_mask = "attention_mask" in batch
        positions = np.flatnonzero(batch["attention_mask"][row_index]) if has_mask else np.arange(len(ids))
        word_indices = np.full(len(ids), _NO_WORD)
        if _WORD_IDS_COLUMN in row:
            word_ids = _to_builtin(row[_WORD_IDS_COLUMN])
            if len(word_ids) != len(positions):  # The row was padded before collation.
                positions = np.arange(len(word_ids))
            word_indices[positions] = _mark_word_starts(word_ids)
        elif (words := get_words(row)) is not None:
            word_indices[positions] = _mark_word_starts(self._align_words(words, ids[positions].tolist()))
        elif "labels" in batch:
            is_labelled = batch["labels"][row_index].numpy() != IGNORE_INDEX
            word_indices[is_labelled] = np.arange(is_labelled.sum())
        else:
            raise DataError(
                f"To find where words start, a row needs the column {_WORD_COLUMNS[0]!r} or {_WORD_IDS_COLUMN!r}."
            )
        return word_indices

    def _encode_rule_inputs(self, row: Row, word_indices: np.ndarray | None = None) -> Tensor:
        """Return the row's entry of `RULE_INPUTS_KEY`. Lists keep only the words that occur in `word_indices`."""
        values = dict(row)
        if (words := get_words(row)) is not None:
            values = {"word": words, _TEXT_COLUMN: " ".join(words)} | values
        if missing := [name for name in self.rule_columns if name not in values]:
            column = _WORD_COLUMNS[0] if missing[0] == "word" else missing[0]
            raise DataError(
                f"The rules read the column {column!r}, which the data lacks. "
                "If Dataset.map drops it, take it out of remove_columns."
            )
        cells = {name: _to_builtin(values[name]) for name in (*self.rule_columns, DOCUMENT_INPUT) if name in values}
        for name, cell in cells.items():
            if word_indices is not None and is_list(cell):
                if len(cell) <= word_indices.max(initial=_NO_WORD):
                    raise DataError(f"The column {name!r} needs a value for each word, and has {len(cell)}.")
                cells[name] = [cell[index] for index in word_indices[word_indices != _NO_WORD]]
        text = json.dumps(cells, default=lambda value: to_text(_to_builtin(value)))
        return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)

    def drop_targets(self, row: Row) -> Row:
        """Remove the targets, unless they locate the words of a pre-tokenized row or a custom collator reads them."""
        if self.model_columns is None or "input_ids" in row:
            return row
        return {name: value for name, value in row.items() if name not in _TARGET_COLUMNS or name in self.rule_columns}

    def collate_from_words(self, row: Row) -> dict[str, Tensor]:
        """Return a batch of one row from its words alone, ignoring the row's `input_ids` and `inner`."""
        encoded = self._tokenize(get_words(row) or [])
        word_indices = np.array(_mark_word_starts(encoded.word_ids()))
        batch = {key: torch.tensor([value]) for key, value in encoded.items()}
        batch[WORD_INDICES_KEY] = torch.from_numpy(word_indices)[None]
        batch[RULE_INPUTS_KEY] = self._encode_rule_inputs(row, word_indices)[None]
        return batch

    def __call__(self, rows: Sequence[Row]) -> ModelInputs:
        batch = dict(self.inner([self._prepare_row(row) for row in rows]))
        if isinstance(self.outputs, Tags):
            word_indices = np.stack([self._find_word_indices(row, batch, index) for index, row in enumerate(rows)])
            batch[WORD_INDICES_KEY] = torch.from_numpy(word_indices)
            rule_inputs = list(map(self._encode_rule_inputs, rows, word_indices))
        else:
            rule_inputs = list(map(self._encode_rule_inputs, rows))
        batch[RULE_INPUTS_KEY] = torch.nn.utils.rnn.pad_sequence(rule_inputs, batch_first=True)
        return batch
