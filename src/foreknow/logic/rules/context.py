"""The data that rules read besides the logits: sequence lengths, input columns and the network's beliefs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.constraints.prior import TensorOrDict
from foreknow.data.cells import to_text
from foreknow.data.outputs import Labels, Output, Tags
from foreknow.errors import DataError
from foreknow.logic.rules.syntax import Reference
from foreknow.logic.rules.truth import OUT_OF_RANGE, CodedColumn, CodeTable

type InputColumns = Any
"""A dict, a DataFrame or another object that supports `in` and indexing by the name of a column."""
type BeliefModel = Callable[[list[str]], TensorOrDict]
"""Maps texts to logits, for rules that read a belief such as `label(b)`."""


def build_code_tables(outputs: Mapping[str, Output]) -> dict[str, CodeTable]:
    """Return the values that one variable of each output can take."""
    return {
        key: CodeTable(("0", "1") if isinstance(output, Labels) else output.names) for key, output in outputs.items()
    }


def _to_python(values: Any) -> Any:
    """Convert a tensor, array or series to lists. A float32 becomes its shortest decimal, so that 0.1 stays 0.1."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if getattr(values, "dtype", None) in (np.float32, np.float16):
        values = np.asarray(values).astype(str).astype(float)
    to_list = getattr(values, "tolist", None)
    return values if to_list is None else to_list()


def _encode_cells(cells: Sequence[object]) -> CodedColumn:
    codes_by_text: dict[str, int] = {}
    texts = (cell if type(cell) is str else to_text(_to_python(cell)) for cell in cells)
    codes = np.array([codes_by_text.setdefault(text, len(codes_by_text)) for text in texts], dtype=int)
    return CodedColumn(codes, CodeTable(list(codes_by_text)))


@contextmanager
def _use_evaluation_mode(model: BeliefModel) -> Iterator[None]:
    """Disable training mode, and afterwards restore it in exactly the submodules that had it."""
    training_modules = [module for module in model.modules() if module.training] if isinstance(model, nn.Module) else []
    try:
        for module in training_modules:
            module.training = False
        yield
    finally:
        for module in training_modules:
            module.training = True


class RuleContext:
    """The inputs of one call. Examples are flattened to one axis, and sequences hold only their unmasked tokens.

    Args:
        outputs: The outputs by key.
        shape: The batch dimensions of the caller's logits.
        masks: For each `Tags` output, a Boolean array `(examples, tokens)` that is False for padding.
        inputs: The input columns, which are encoded when a rule first reads them.
        model: The network, for rules that read beliefs.
        source_locations: The name of each example in error messages.
    """

    def __init__(
        self,
        outputs: Mapping[str, Output],
        shape: tuple[int, ...],
        masks: Mapping[str, np.ndarray],
        inputs: InputColumns = None,
        model: BeliefModel | None = None,
        source_locations: Sequence[str] | None = None,
    ) -> None:
        self.outputs = outputs
        self.shape = shape
        self.masks = masks
        self.inputs = inputs
        self.model = model
        self.source_locations = source_locations
        self.example_count = math.prod(shape)
        self.lengths = {key: mask.sum(1) for key, mask in masks.items()}
        self._example_columns: dict[str, CodedColumn] = {}
        self._token_columns: dict[tuple[str, str | None], CodedColumn] = {}
        self._beliefs: dict[CodeTable, tuple[np.ndarray, dict[str, np.ndarray]]] = {}

    @cached_property
    def code_tables(self) -> dict[str, CodeTable]:
        return build_code_tables(self.outputs)

    def format_location(self, example: int) -> str:
        """Return the name of the example with the flat index `example`, for an error message."""
        if self.source_locations is not None:
            return self.source_locations[example]
        return "example " + (", ".join(map(str, np.unravel_index(example, self.shape))) or "0")

    def _flatten_cells(self, name: str) -> list[Any]:
        """Return the entry of each example in the input `name`."""
        cells = [self.inputs[name]]
        for size in self.shape:
            cells = list(map(_to_python, cells))
            if not all(isinstance(cell, list | tuple) and len(cell) == size for cell in cells):
                raise DataError(f"inputs[{name!r}] needs one entry for each example: shape {self.shape}.")
            cells = [item for cell in cells for item in cell]
        return cells

    def get_example_column(self, name: str) -> CodedColumn:
        """Return an input with one value per example, as codes `(examples,)`."""
        if name not in self._example_columns:
            cells = self._flatten_cells(name)
            if any(isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) for cell in cells):
                raise DataError(f"{name!r} has a value for each token, so a rule reads it as {name}[i].")
            self._example_columns[name] = _encode_cells(cells)
        return self._example_columns[name]

    def get_token_column(self, name: str, sequence_key: str | None = None) -> CodedColumn:
        """Return an input with one value per token, as codes `(examples, tokens + 1)` padded with `OUT_OF_RANGE`.

        If `sequence_key` names a `Tags` output, the values at its masked tokens are dropped.
        """
        if (name, sequence_key) not in self._token_columns:
            rows = [
                self._select_unmasked_tokens(name, _to_python(row), example, sequence_key)
                for example, row in enumerate(self._flatten_cells(name))
            ]
            flat_column = _encode_cells([cell for row in rows for cell in row])
            lengths = np.array([len(row) for row in rows], dtype=int)
            codes = np.full((len(rows), lengths.max(initial=0) + 1), OUT_OF_RANGE)
            codes[np.arange(codes.shape[1]) < lengths[:, None]] = flat_column.codes
            self._token_columns[name, sequence_key] = CodedColumn(codes, flat_column.table)
        return self._token_columns[name, sequence_key]

    def _select_unmasked_tokens(self, name: str, row: object, example: int, key: str | None) -> Sequence[object]:
        """`row` may have a value for every token or only for the unmasked ones."""
        if not isinstance(row, list | tuple):
            raise DataError(f"{self.format_location(example)}: {name}[i] needs a list with a value for each token.")
        if key is None or len(row) == self.lengths[key][example]:
            return row
        mask = self.masks[key][example]
        if len(row) > len(mask) or mask[len(row) :].any():
            raise DataError(
                f"{self.format_location(example)}: {name!r} has {len(row)} values, but there are "
                f"{len(mask)} tokens, of which {mask.sum()} are unmasked."
            )
        return [cell for cell, is_unmasked in zip(row, mask) if is_unmasked]

    def get_belief(self, reference: Reference, texts: CodedColumn) -> np.ndarray:
        """Return the network's probabilities `(..., values)` for the output `reference` on each of `texts`."""
        if texts.table not in self._beliefs:
            self._beliefs[texts.table] = self._predict_probabilities(texts.table.texts)
        rows_by_code, probabilities_by_key = self._beliefs[texts.table]
        if not probabilities_by_key:
            return np.zeros((*texts.codes.shape, len(self.code_tables[reference.key].texts)))
        probabilities = probabilities_by_key[reference.key][rows_by_code[texts.codes]]
        if reference.label is None:
            return probabilities
        label_probabilities = probabilities[..., reference.label]
        return np.stack([1 - label_probabilities, label_probabilities], axis=-1)

    def _predict_probabilities(self, texts: Sequence[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Run `model` on the texts that are not empty. Return each text's row, and the probabilities by output.

        An empty text gets an arbitrary row, since no instance that reads it applies.
        """
        if self.model is None:
            raise DataError("A rule asks for the network's belief. Pass model=, which maps a list of texts to logits.")
        nonempty_texts = [text for text in texts if text]
        rows = np.maximum(np.cumsum([bool(text) for text in texts], dtype=int) - 1, 0)
        if not nonempty_texts:
            return rows, {}
        with _use_evaluation_mode(self.model), torch.no_grad():
            all_logits = self.model(nonempty_texts)
        probabilities = {}
        for key, output in self.outputs.items():
            if isinstance(output, Tags):
                continue
            logits = (all_logits[key] if isinstance(all_logits, Mapping) else all_logits).detach().cpu().double()
            expected_shape = (len(nonempty_texts), len(output))
            if logits.shape != expected_shape:
                raise DataError(f"model= must return logits of shape {expected_shape}, got {tuple(logits.shape)}.")
            probabilities[key] = (logits.sigmoid() if isinstance(output, Labels) else logits.softmax(-1)).numpy()
        return rows, probabilities
