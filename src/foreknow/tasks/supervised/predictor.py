"""Streams a model's predictions as plain data, one chunk of examples at a time."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from foreknow.data.examples import Example, Examples, LocationAfterGap, RowErrorAfterGap, iterate_skipping_errors
from foreknow.errors import ContradictionError, DataError, RowError, RuleError, format_count, format_option, warn
from foreknow.tasks.config import PredictionConfig
from foreknow.tasks.supervised.documents import has_document_rule, merge_documents, split_merged_example
from foreknow.tasks.supervised.network import ConstrainedNetwork, LogitChunk
from foreknow.tasks.supervised.predictions import PROBABILITY_DIGITS, ExplanationEntry, SupervisedPrediction
from foreknow.tasks.supervised.rule_inputs import iterate_chunks

_EMPTY_EXAMPLE = Example({}, "")


def to_json_value(cell: object) -> object:
    if isinstance(cell, np.ndarray | np.generic | Tensor):
        cell = cell.tolist()
    if isinstance(cell, float) and not math.isfinite(cell):
        return None
    return cell if isinstance(cell, str | int | float | list | dict | None) else str(cell)


class _ChunkDecoder:
    """Runs inference on one chunk, and builds the prediction of each of its rows."""

    def __init__(self, model: ConstrainedNetwork, examples: Sequence[Example], config: PredictionConfig) -> None:
        self.schema = model.schema
        self.config = config
        self.teacher = model.build_teacher(LogitChunk(examples, model.compute_logits(examples)))
        self.modes = self.teacher.mode.numpy()
        self.marginals = self.teacher.marginals.numpy()
        self.probabilities = self.teacher.log_prob(self.teacher.mode).double().exp().clamp_max(1).tolist()
        self.has_document_rule = has_document_rule(model.rules)
        if config.explain:
            self.predicted_outputs = [
                np.flatnonzero(mode).tolist() if mode.ndim else [int(mode)] for mode in self.modes
            ]
            self.changes = self.teacher.explain()
            self.network_evidence = model.network.explain_outputs(examples, self.predicted_outputs)

    @cached_property
    def _span_probabilities(self) -> np.ndarray:
        return self.teacher.compute_span_probabilities()

    def _get_span_probabilities(self, index: int, token_slice: slice | None) -> np.ndarray:
        return self._span_probabilities[index, token_slice or slice(None)]

    def _build_explanation(self, index: int, token_slice: slice | None) -> list[ExplanationEntry]:
        entries = []
        for change in self.changes[index]:
            entry = vars(change) | {"rules": [rule.citation for rule in change.rules]}
            if token_slice and change.position is not None:
                if not token_slice.start <= change.position < token_slice.stop:
                    continue
                entry["position"] = change.position - token_slice.start
            entries.append(entry)
        for output_index, evidence in zip(self.predicted_outputs[index], self.network_evidence[index]):
            entries.append({"name": self.schema.names[output_index]} | evidence)
        return entries

    def build_prediction(self, index: int, row: Example, token_slice: slice | None) -> SupervisedPrediction:
        """Return the prediction for example `index` of the chunk, or for its sentence `row` at `token_slice`."""
        selection = index if token_slice is None else (index, token_slice)
        mode = self.modes[selection]
        marginals = self.marginals[selection]
        prediction = self.schema.build_prediction(row, mode, marginals)
        prediction["probability"] = float(f"{self.probabilities[index]:.{PROBABILITY_DIGITS}g}")
        self.schema.add_spans(prediction, row, mode, partial(self._get_span_probabilities, index, token_slice))
        if self.config.min_probability:
            self.schema.apply_min_probability(prediction, marginals, self.config.min_probability)
        if self.config.top:
            prediction["top"] = self.schema.rank_labels(marginals, self.config.top)
        if self.has_document_rule:
            prediction["approximate"] = self.teacher.approximate
        if self.config.explain:
            prediction["explanation"] = self._build_explanation(index, token_slice)
        return prediction


class Predictor:
    """One pass over a source of rows. It yields a result for each row, so that results and rows stay aligned."""

    def __init__(self, model: ConstrainedNetwork, config: PredictionConfig) -> None:
        self.model = model
        self.config = config
        self._failure_count = 0
        self._placeholders: deque[tuple[int, Iterable[SupervisedPrediction]]] = deque()
        """The results for rows that are not examples, each with the number of examples above those rows."""

    def _copy_input_cells(self, prediction: SupervisedPrediction, row: Example) -> SupervisedPrediction:
        if self.config.keep:
            prediction["kept"] = {name: to_json_value(row.values.get(name)) for name in self.config.keep}
        return prediction

    def _build_error_result(self, row: Example, message: str) -> SupervisedPrediction:
        return self._copy_input_cells({"prediction": None, "error": message}, row)

    def _record_failure(self, row: Example, error: Exception) -> SupervisedPrediction:
        self._failure_count += 1
        return self._build_error_result(row, str(error))

    @torch.no_grad()
    def _predict_chunk(self, examples: Sequence[Example]) -> list[SupervisedPrediction]:
        """With `keep_going`, a chunk that fails is bisected until each failing example is isolated."""
        try:
            decoder = _ChunkDecoder(self.model, examples, self.config)
            return [
                self._copy_input_cells(decoder.build_prediction(index, row, token_slice), row)
                for index, example in enumerate(examples)
                for row, token_slice in split_merged_example(example)
            ]
        except (DataError, ContradictionError, RuleError) as error:
            if not self.config.keep_going:
                raise
            if len(examples) == 1:
                return [self._record_failure(row, error) for row, _ in split_merged_example(examples[0])]
        middle = len(examples) // 2
        return self._predict_chunk(examples[:middle]) + self._predict_chunk(examples[middle:])

    def _record_gap(self, example_count: int, skipped_row_count: int, location: str) -> None:
        message = f"A row above {location} is blank, a total or a repeated header."
        results = (self._build_error_result(_EMPTY_EXAMPLE, message) for _ in range(skipped_row_count))
        self._placeholders.append((example_count, results))

    def _record_unreadable_row(self, example_count: int, error: RowError) -> None:
        if isinstance(error, RowErrorAfterGap):
            self._record_gap(example_count, error.skipped_row_count, "the next unreadable row")
        self._placeholders.append((example_count, [self._record_failure(_EMPTY_EXAMPLE, error)]))

    def _iterate_readable_rows(self, rows: Examples) -> Iterator[Example]:
        readable = iterate_skipping_errors(rows, self._record_unreadable_row) if self.config.keep_going else rows
        for index, row in enumerate(readable):
            if isinstance(row.source_location, LocationAfterGap):
                self._record_gap(index, row.source_location.skipped_row_count, row.source_location)
            yield row

    def _pop_placeholders(self, max_example_count: float) -> Iterator[SupervisedPrediction]:
        while self._placeholders and self._placeholders[0][0] <= max_example_count:
            _, results = self._placeholders.popleft()
            yield from results

    def generate_predictions(self, rows: Examples) -> Iterator[SupervisedPrediction]:
        """Yield a result for each row, in order. A skipped or unreadable row gets an "error"."""
        if rows.columns:
            rows.require_columns(self.config.keep, format_option("keep"))
        rules = self.model.rules
        example_count = 0
        for chunk in iterate_chunks(rules, merge_documents(rules, self._iterate_readable_rows(rows))):
            for prediction in self._predict_chunk(chunk):
                yield from self._pop_placeholders(example_count)
                yield prediction
                example_count += 1
        yield from self._pop_placeholders(math.inf)
        if self._failure_count:
            warn(
                f"{format_count(self._failure_count, 'row')} could not be handled. "
                'Each has an "error" instead of a prediction.'
            )
