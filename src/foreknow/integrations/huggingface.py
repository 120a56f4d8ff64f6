"""Rules in Hugging Face's `Trainer`."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import Any, cast

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import IterableDataset, Subset

from foreknow.data.examples import iterate_batches
from foreknow.data.outputs import IGNORE_INDEX, Classes, Output, Tags
from foreknow.data.sources import Knowledge
from foreknow.errors import DataError
from foreknow.evaluation.splits import split_indices
from foreknow.integrations.collating import (
    RULE_INPUTS_KEY,
    WORD_INDICES_KEY,
    ModelInputs,
    Row,
    RulesCollator,
    get_words,
    unpack_batch,
)
from foreknow.integrations.loss import MAX_VALIDATION_EXAMPLES, RulesLoss
from foreknow.integrations.model_config import (
    StoredRules,
    attach_rules,
    complete_saved_config,
    get_outputs,
    get_stored_rules,
)
from foreknow.integrations.windowing import use_windowed_forward
from foreknow.io.extras import import_extra
from foreknow.logic.rules.confidences import Confidence
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.parser import to_rule_source
from foreknow.logic.rules.syntax import RuleSource, RuleSourceManifest
from foreknow.serialization.migrations.rules import migrate_rule_source

import_extra("accelerate", "huggingface", "foreknow.integrations.huggingface")
# Without accelerate this import fails with a message that does not name the extra.
from transformers import DataCollatorForTokenClassification, Trainer  # noqa: E402

type Dataset = Any
"""Whatever `Trainer` accepts: a `datasets` or torch dataset, a list, or an iterable."""

_UNFITTED_HINT = "Call train() or learn_confidences() first"
log = logging.getLogger("foreknow")


def _to_row(item: str | list[str] | Row) -> Row:
    if isinstance(item, str):
        return {"text": item}
    return {"tokens": item} if isinstance(item, list) else item


def _is_map_style(dataset: Dataset) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)


def _split_dataset(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """Return a training set, and a validation set of `fraction` of the rows, at most `MAX_VALIDATION_EXAMPLES`."""
    if not _is_map_style(dataset) or len(dataset) < 2:
        raise DataError(
            "The '?:' rules are fitted on rows that are not trained on, and train_dataset cannot be split. Pass "
            "eval_dataset, or pass holdout=0 and call learn_confidences() after training."
        )
    fraction = math.ceil(fraction * len(dataset)) / len(dataset)  # Rounding up withholds at least one row.
    training, validation = split_indices(len(dataset), fraction, seed, max_count=MAX_VALIDATION_EXAMPLES)
    select = dataset.select if hasattr(dataset, "column_names") else lambda indices: Subset(dataset, indices)
    return select(training.tolist()), select(validation.tolist())


def _get_logits(outputs: Mapping[str, Tensor] | tuple[Tensor, ...]) -> Tensor:
    return outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]


class RulesTrainer(Trainer):
    """A `Trainer` for token or sequence classification that trains with rules, and predicts under them.

    The logits that `predict` and `compute_metrics` receive are the teacher's, so their argmax satisfies the hard rules.
    The rules and their confidences are saved in the config of the model or of its PEFT adapter. Rows that exceed the
    model's input length are run in overlapping windows.

    Args:
        rules: The path of a rules file, or the rules' text. By default, those that were saved with the model.
        method: As for `RulesLoss`. By default the saved method, or "distil".
        inputs: As for `RulesLoss`.
        holdout: Without an `eval_dataset`, the fraction of `train_dataset` that is withheld to fit the `?:` rules.
        *args: The positional arguments of `Trainer`.
        **kwargs: The keyword arguments of `Trainer`.
    """

    def __init__(
        self,
        *args: Any,
        rules: Knowledge = None,
        method: str | None = None,
        inputs: Collection[str] | None = None,
        holdout: float = 0.1,
        **kwargs: Any,
    ) -> None:
        if not 0 <= holdout < 1:
            raise DataError(f"holdout must be in [0, 1), got {holdout}.")
        super().__init__(*args, **kwargs)
        self._holdout = holdout
        self._confidence_dataset: Dataset = None
        stored = get_stored_rules(self.model)
        outputs = get_outputs(self.model, stored)
        if rules is not None:
            source = to_rule_source(rules)
        elif stored:
            source = RuleSource.from_manifest(cast(RuleSourceManifest, migrate_rule_source(stored["rules"])))
        else:
            raise DataError("This model was saved without rules. Pass rules=.")
        if stored and stored["rules"]["text"] != source.text:
            stored = None
        if stored:
            method = method or stored["method"]
            inputs = inputs or stored["inputs"]
        self.rules_loss = RulesLoss(source, outputs, method or "distil", inputs)
        if stored:
            self.rules.set_confidences(stored["confidences"])
        self._input_names = inputs
        self._rule_context: ModelInputs = {}
        """The keyword arguments of `Rules` for the current batch."""
        self._has_computed_rules_loss = False
        self._store_rules()
        if self.rules_loss.method != "decode":
            if self.compute_loss_func or self.label_smoother:  # type: ignore[has-type]
                raise DataError(
                    "The rules' loss replaces compute_loss_func and label smoothing. To keep those, pass "
                    "method='decode'."
                )
            # With this set, the Trainer counts the targets of all accumulated batches and passes the count to it.
            self.compute_loss_func = self._compute_rules_loss
        self._wrap_collator(outputs, has_custom_collator=len(args) > 2 or kwargs.get("data_collator") is not None)

    @property
    def rules(self) -> Rules:
        """The compiled rules, with their `confidences`."""
        return self.rules_loss.rules

    def _wrap_collator(self, outputs: Output, has_custom_collator: bool) -> None:
        inner: Any = self.data_collator  # type: ignore[has-type]
        tokenizer = self.processing_class or getattr(inner, "tokenizer", None)
        if isinstance(outputs, Tags) and tokenizer is not None and not has_custom_collator:
            inner = DataCollatorForTokenClassification(tokenizer)
        self._set_signature_columns_if_needed()
        takes_raw_rows = not self.args.remove_unused_columns and not inner.__module__.startswith("transformers.")
        model_columns = None if takes_raw_rows else set(self._signature_columns)
        self.data_collator = RulesCollator(inner, tokenizer, outputs, self.rules.inputs, model_columns)
        self._signature_columns.extend(set(self.data_collator.columns) - set(self._signature_columns))

    def _get_learned_confidences(self) -> list[float]:
        confidences = self.rules.confidences
        return [confidences[index] for index in self.rules.learned_indices]

    def _store_rules(self) -> None:
        stored: StoredRules = {
            "rules": self.rules.source.to_manifest(),
            "confidences": self._get_learned_confidences(),
            "method": self.rules_loss.method,
            "inputs": None if self._input_names is None else list(self._input_names),
            "names": list(self.rules_loss.outputs.names),
            "problem_type": self.model.config.problem_type,
        }
        attach_rules(self.model, stored)

    def _use_windows(self) -> AbstractContextManager[None]:
        return use_windowed_forward(self.model, self.data_collator.tokenizer, self.rules_loss.outputs)

    def _predict_text_logits(self, texts: list[str]) -> Tensor:
        if self.data_collator.tokenizer is None:
            raise DataError("A rule asks for the model's belief, which needs the tokenizer as processing_class=.")
        batch = self.data_collator.tokenizer(texts, padding=True, verbose=False, return_tensors="pt")
        return self._predict_logits(batch)

    @torch.no_grad()
    def _predict_logits(self, batch: Row) -> Tensor:
        was_training = self.model.training
        try:
            with self._use_windows():
                return _get_logits(self.model.eval()(**self._prepare_inputs(dict(batch))))
        finally:
            self.model.train(was_training)

    def _extract_rule_context(self, batch: Row) -> ModelInputs:
        """Move the rules' arguments from `batch` to `_rule_context`, and return the model's arguments."""
        if RULE_INPUTS_KEY not in batch:
            raise DataError("This batch lacks the inputs of the rules. Build it with the trainer's data_collator.")
        model_inputs, context = unpack_batch(batch)
        self._rule_context = context | {"model": self._predict_text_logits}
        return model_inputs

    def _compute_rules_loss(
        self,
        outputs: Mapping[str, Tensor] | tuple[Tensor, ...],
        labels: Tensor | None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor:
        self._has_computed_rules_loss = True
        if labels is None:
            raise DataError("Training needs a column of labels.")
        if isinstance(self.rules_loss.outputs, Classes) and labels.ndim > 1:
            raise DataError("For several labels a row, load the model with problem_type='multi_label_classification'.")
        logits = _get_logits(outputs)
        total_loss = self.rules_loss.compute_total_loss(logits, labels, **self._rule_context)
        word_start_mask = self._rule_context["mask"]
        if word_start_mask is not None:  # Some datasets label every token of a word, and their metrics read them all.
            continuation_labels = labels.masked_fill(word_start_mask.to(labels.device), IGNORE_INDEX).flatten()
            total_loss = total_loss + cross_entropy(logits.float().flatten(0, 1), continuation_labels, reduction="sum")
        target_count = (labels != IGNORE_INDEX).sum() if num_items_in_batch is None else num_items_in_batch
        return total_loss / torch.as_tensor(target_count, device=total_loss.device).clamp_min(1)

    def training_step(self, model: nn.Module, inputs: ModelInputs, *args: Any, **kwargs: Any) -> Tensor:
        with self._use_windows():
            loss = super().training_step(model, self._extract_rule_context(inputs), *args, **kwargs)
        if not self._has_computed_rules_loss and self.rules_loss.method != "decode":
            raise DataError("This trainer's compute_loss leaves the rules out. To keep it, pass method='decode'.")
        return loss

    def prediction_step(self, model: nn.Module, inputs: ModelInputs, *args: Any, **kwargs: Any) -> Any:
        with self._use_windows():
            loss, outputs, labels = super().prediction_step(model, self._extract_rule_context(inputs), *args, **kwargs)
        if outputs is None:
            return loss, None, labels
        logits = outputs[0] if isinstance(outputs, tuple) else outputs
        logits = self.rules_loss.compute_decision_logits(logits, **self._rule_context)
        return loss, (logits, *outputs[1:]) if isinstance(outputs, tuple) else logits, labels

    def _iterate_predictions(self, rows: Iterable[Row]) -> Iterator[tuple[list[Row], ModelInputs, Tensor]]:
        """Yield `(rows, batch, logits)` for each batch. Every process reads all rows, so that their results agree."""
        for batch_rows in iterate_batches(rows, self.args.per_device_eval_batch_size):
            batch = self.data_collator(batch_rows)
            model_inputs = self._extract_rule_context(batch)
            model_inputs.pop("labels", None)
            yield batch_rows, batch, self._predict_logits(model_inputs)

    def learn_confidences(self, dataset: Dataset) -> list[Confidence]:
        """Fit the `?:` rules on up to 1,000 labelled examples of `dataset`, which the model must not have trained on.

        Returns:
            The confidence and the verdict of each `?:` rule.
        """
        if _is_map_style(dataset) and len(dataset) > MAX_VALIDATION_EXAMPLES:
            _, indices = split_indices(len(dataset), 1, seed=0, max_count=MAX_VALIDATION_EXAMPLES)
            dataset = map(dataset.__getitem__, indices.tolist())
        elif _is_map_style(dataset):
            dataset = map(dataset.__getitem__, range(len(dataset)))
        batches = []
        for _, batch, logits in self._iterate_predictions(map(_to_row, islice(dataset, MAX_VALIDATION_EXAMPLES))):
            if "labels" not in batch:
                raise DataError("Learning the '?:' rules needs examples with labels.")
            batches.append((self.rules_loss.build_teacher(logits, **self._rule_context), batch["labels"]))
        confidences = self.rules_loss.learn(batches)
        self._store_rules()
        for confidence in confidences:
            log.info("Confidence %.2f, %s: %s", confidence.value, confidence.verdict, confidence.rule)
        return confidences

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train, then fit the `?:` rules on `eval_dataset`, on the first of several, or on withheld training rows."""
        train_dataset = self.train_dataset  # type: ignore[has-type]
        dataset = next(iter(self.eval_dataset.values())) if isinstance(self.eval_dataset, dict) else self.eval_dataset
        if self.rules.learned_indices and dataset is None and self._holdout:
            self.train_dataset, dataset = _split_dataset(train_dataset, self._holdout, self.args.seed)
            log.info("Withholding %d rows of train_dataset to fit the '?:' rules.", len(dataset))
        self._confidence_dataset = dataset if self.rules.learned_indices else None
        self.rules_loss.is_fitting = True
        try:
            result = super().train(*args, **kwargs)
        finally:
            self.train_dataset = train_dataset
            self.rules_loss.is_fitting = False
        if self._confidence_dataset is not None:
            self.learn_confidences(self._confidence_dataset)
        return result

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Save confidences that are fitted to the checkpoint's weights, without affecting the rest of the run."""
        confidences = self._get_learned_confidences()
        if self._confidence_dataset is not None:
            self.learn_confidences(self._confidence_dataset)
        super()._save_checkpoint(*args, **kwargs)
        self.rules.set_confidences(confidences)
        self._store_rules()

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        self.rules_loss.require_confidences(_UNFITTED_HINT)
        return super().predict(*args, **kwargs)

    def _get_word_tags(self, row: Row, word_indices: Tensor, mode: Tensor) -> list[int]:
        """Return one tag for each word. A pre-tokenized row that lacks some of its words is tokenized again."""
        tags = mode[word_indices >= 0]
        if len(tags) < len(get_words(row) or ()):
            batch = self.data_collator.collate_from_words(row)
            logits = self._predict_logits(self._extract_rule_context(batch))
            tags = self.rules_loss.decode(logits, **self._rule_context).cpu()[batch[WORD_INDICES_KEY] >= 0]
        return tags.tolist()

    def decode(self, rows: Dataset) -> list[str | list[str]]:
        """Return the most probable output of each row under the rules.

        Args:
            rows: A dataset, a DataFrame, or a list of dicts, of texts or of lists of words.

        Returns:
            For each row, the name of its class, the names of its labels, or the name of each word's tag.
        """
        outputs = self.rules_loss.outputs
        if isinstance(rows, str | Mapping):
            raise DataError(f"decode takes a dataset or a list of rows, not one {type(rows).__name__}.")
        self.rules_loss.require_confidences(_UNFITTED_HINT)
        results: list[str | list[str]] = []
        records = map(_to_row, rows.to_dict("records") if isinstance(rows, pd.DataFrame) else rows)
        for batch_rows, batch, logits in self._iterate_predictions(map(self.data_collator.drop_targets, records)):
            for index, mode in enumerate(self.rules_loss.decode(logits, **self._rule_context).cpu()):
                if isinstance(outputs, Tags):
                    tags = self._get_word_tags(batch_rows[index], batch[WORD_INDICES_KEY][index], mode)
                    results.append([outputs.names[tag] for tag in tags])
                elif isinstance(outputs, Classes):
                    results.append(outputs.names[int(mode)])
                else:
                    results.append([name for name, is_true in zip(outputs.names, mode.tolist()) if is_true])
        return results

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super()._save(output_dir, *args, **kwargs)
        if self.args.should_save:
            complete_saved_config(self.model, Path(output_dir or self.args.output_dir))

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self._store_rules()
        super().save_model(*args, **kwargs)
