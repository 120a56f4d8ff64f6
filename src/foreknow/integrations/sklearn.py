"""Rules around a scikit-learn classifier or pipeline."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv
from sklearn.utils import Tags, _safe_indexing, get_tags, indexable
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object, process_routing
from sklearn.utils.metaestimators import _safe_split
from sklearn.utils.validation import _check_method_params, check_is_fitted, has_fit_parameter
from torch import Tensor

from foreknow.data.cells import to_text
from foreknow.data.outputs import Classes, Labels, Output
from foreknow.data.sources import Knowledge
from foreknow.errors import DataError
from foreknow.integrations.decision_thresholds import Estimator, Samples, compute_decision_logits
from foreknow.logic.rules.confidences import fit_confidences
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.parser import to_rule_source
from foreknow.logic.rules.syntax import RuleSource
from foreknow.logic.rules.teacher import RuleTeacher

type Params = dict[str, Any]
"""The keyword arguments of `fit` or `split`."""

_MIN_PROBABILITY = 1e-9
"""Probabilities are clamped to this, so that a hard rule can overrule a tree that is certain."""
_MAX_CELLS = 8_000_000


def _get_columns(X: Samples, fitted_names: Sequence[str] = ()) -> tuple[list[str], Callable[[str], Any]]:
    """Return the names that rules can read in `X`, and a function from a name to its column.

    The names are a DataFrame's columns, the keys of dicts, `text` for texts, and otherwise x0, x1, ... As in
    scikit-learn, an array's columns are matched by position to `fitted_names`, the columns that `fit` saw.
    """
    if hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns):
        names = list(X.columns)
        if list(fitted_names) == [f"x{index}" for index in range(len(names))] and set(names) != set(fitted_names):
            return list(fitted_names), lambda name: X[names[int(name[1:])]].to_numpy()
        return names, lambda name: X[name].to_numpy()
    rows: Any = X.tocsc() if sparse.issparse(X) else np.asarray(X, dtype=object if isinstance(X, list) else None)
    if rows.ndim == 1 and isinstance(rows[0], str):
        return ["text"], lambda name: rows
    if rows.ndim == 1 and isinstance(rows[0], Mapping):
        keys = dict.fromkeys([*fitted_names, *(key for row in rows for key in row)])
        return list(keys), lambda name: [row.get(name) for row in rows]
    width = rows.shape[1] if rows.ndim > 1 else 1
    names = list(fitted_names) if len(fitted_names) == width else [f"x{index}" for index in range(width)]
    if sparse.issparse(rows):
        return names, lambda name: rows[:, [names.index(name)]].toarray()[:, 0]
    return names, lambda name: rows[:, names.index(name)] if rows.ndim > 1 else rows


def _can_fit_with_groups(estimator: Estimator) -> bool:
    """Return whether `estimator.fit` uses `groups` without metadata routing, as a search with a group splitter does."""
    splitter = get_routing_for_object(getattr(estimator, "cv", None))
    return has_fit_parameter(estimator, "groups") or bool(splitter.consumes("split", ["groups"]))


def _get_sample_weights(fit_params: Params, row_count: int) -> np.ndarray:
    """Return the weights that the estimator receives, also under a pipeline's `step__sample_weight`."""
    weights = [value for key, value in fit_params.items() if key.endswith("sample_weight") and value is not None]
    return np.broadcast_to(np.asarray(weights[-1] if weights else 1, dtype=float), row_count)


@dataclass
class _WeightedTeacher:
    """Provides what `fit_confidences` calls on a teacher, with each row's log-likelihood scaled by its weight."""

    teacher: RuleTeacher
    weights: Tensor

    def with_confidences(self, confidences: Tensor) -> "_WeightedTeacher":
        return _WeightedTeacher(self.teacher.with_confidences(confidences), self.weights)

    def log_prob(self, y: Tensor) -> Tensor:
        return self.teacher.log_prob(y) * self.weights


class RulesClassifier(MetaEstimatorMixin, ClassifierMixin, BaseEstimator):
    """A classifier whose predictions satisfy the hard rules and are reweighted by the soft rules.

    Args:
        estimator: Any classifier with `predict_proba`. Wrap the whole pipeline, so that rules read the raw columns.
        rules: The path of a rules file, or the rules' text.
        labels: The names of the columns of a multi-label `y`; by default a DataFrame's own, or y0, y1, ...
        cv: The folds on whose held-out predictions the `?:` rules are fitted. If it is a number and `fit` is given
            `groups`, no group is split across folds.

    Attributes:
        estimator_: The fitted clone.
        rules_: The compiled `Rules`, with their `confidences`.

    Example:
        >>> from sklearn.linear_model import LogisticRegression
        >>> from foreknow.integrations.sklearn import RulesClassifier
        >>> model = RulesClassifier(LogisticRegression(), 'x0 > 8 -> label = "low"')
        >>> model.fit([[0], [1], [4], [5]], ["low", "low", "high", "high"]).predict([[5], [9]]).tolist()
        ['high', 'low']
    """

    def __init__(
        self, estimator: Estimator, rules: Knowledge = "", *, labels: Sequence[str] | None = None, cv: Any = 5
    ) -> None:
        self.estimator = estimator
        self.rules = rules
        self.labels = labels
        self.cv = cv

    def fit(self, X: Samples, y: Samples, **params: Any) -> Self:
        """Fit a clone of the estimator, and fit the `?:` rules to its out-of-fold predictions.

        `groups` goes to `cv` and other `params` to the estimator's `fit`, unless metadata routing is enabled.
        """
        source = to_rule_source(self.rules)
        if not hasattr(self.estimator, "predict_proba"):
            raise DataError("Rules need probabilities. Wrap this estimator in CalibratedClassifierCV.")
        fit_params, split_params = self._route_params(params)
        self.estimator_ = clone(self.estimator).fit(X, y, **fit_params)
        self.classes_ = self.estimator_.classes_
        targets = np.asarray(y.toarray() if sparse.issparse(y) else y)
        outputs: Output
        if targets.ndim == 2 and targets.shape[1] > 1:
            if not np.isin(targets, (0, 1)).all():
                raise DataError("A y with several columns must hold only 0 and 1, with a column for each label.")
            default_names = getattr(y, "columns", [f"y{index}" for index in range(targets.shape[1])])
            outputs = Labels(default_names if self.labels is None else self.labels)
            if len(outputs) != targets.shape[1]:
                raise DataError(f"labels= has {len(outputs)} names for the {targets.shape[1]} columns of y.")
            encoded_targets = torch.from_numpy(targets.astype(np.int64))
            # One row for each label: scorers would take a flat array of two label indices for a binary problem.
            self.classes_ = np.tile([0, 1], (len(outputs), 1))
        else:
            outputs = Classes(map(to_text, self.classes_.tolist()))
            targets = targets.ravel()
            encoded_targets = torch.from_numpy((targets[:, None] == self.classes_).argmax(1))
        self._column_names = _get_columns(X)[0]
        self.rules_ = Rules(source, outputs, self._column_names).requires_grad_(False)
        if self.rules_.learned_indices:
            batches = self._predict_folds(indexable(X)[0], targets, encoded_targets, fit_params, split_params)
            fit_confidences(self.rules_, batches)
        return self

    def _route_params(self, params: Params) -> tuple[Params, Params]:
        """Return the arguments of the estimator's `fit`, and those of the splitter's `split`."""
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", **params)
            return dict(routed.estimator.fit), dict(routed.splitter.split)
        fit_params = {
            key: value for key, value in params.items() if key != "groups" or _can_fit_with_groups(self.estimator)
        }
        return fit_params, {"groups": params.get("groups")}

    def get_metadata_routing(self) -> MetadataRouter:
        return (
            MetadataRouter(owner=self)
            .add_self_request(self)
            .add(estimator=self.estimator, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
            .add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
        )

    def _split_rows(
        self, X: Samples, y: np.ndarray, is_used: np.ndarray, split_params: Params
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the training and validation indices of each fold, as if the rows outside `is_used` were absent."""
        splitter = check_cv(self.cv, y, classifier=True)
        if split_params.get("groups") is not None and isinstance(self.cv, Integral | None):
            splitter = (StratifiedGroupKFold if y.ndim == 1 else GroupKFold)(splitter.get_n_splits())
        has_fixed_indices = hasattr(splitter, "test_fold") or (splitter is not self.cv and np.iterable(self.cv))
        rows = np.arange(len(y)) if has_fixed_indices else np.flatnonzero(is_used)
        for fold in splitter.split(_safe_indexing(X, rows), y[rows], **_check_method_params(X, split_params, rows)):
            train_rows, validation_rows = (rows[indices][is_used[rows[indices]]] for indices in fold)
            if len(validation_rows):
                yield train_rows, validation_rows

    def _predict_folds(
        self, X: Samples, y: np.ndarray, targets: Tensor, fit_params: Params, split_params: Params
    ) -> Iterator[Any]:
        """Yield batches of out-of-fold teachers with their `targets`."""
        weights = _get_sample_weights(fit_params, len(y))
        for train_rows, validation_rows in self._split_rows(X, y, weights > 0, split_params):
            estimator = clone(self.estimator)
            estimator.fit(*_safe_split(estimator, X, y, train_rows), **_check_method_params(X, fit_params, train_rows))
            validation_inputs = _safe_split(estimator, X, None, validation_rows, train_rows)[0]
            for part, teacher in self._build_teachers(estimator, validation_inputs):
                rows = validation_rows[part]
                yield _WeightedTeacher(teacher, torch.tensor(weights[rows])), targets[rows]

    def _predict_logits(self, estimator: Estimator, X: Samples) -> Tensor:
        probabilities = estimator.predict_proba(X)
        if isinstance(self.rules_.outputs, Labels):
            if isinstance(probabilities, list):  # One array for each label, of the values that training saw.
                per_label = zip(probabilities, estimator.classes_)
                probabilities = np.stack([columns @ (np.asarray(values) == 1) for columns, values in per_label], 1)
            return torch.tensor(probabilities, dtype=torch.float64).logit(_MIN_PROBABILITY)
        probabilities = probabilities @ (estimator.classes_[:, None] == self.classes_)  # A fold may lack a class.
        return torch.tensor(probabilities, dtype=torch.float64).clamp_min(_MIN_PROBABILITY).log()

    def _build_teachers(
        self, estimator: Estimator, X: Samples, use_threshold: bool = False
    ) -> Iterator[tuple[slice, RuleTeacher]]:
        """Yield teachers for few enough rows at a time that inference stays small.

        Args:
            use_threshold: Whether the logits are shifted so that their mode is the result of `estimator.predict`.
        """
        rules = self.rules_
        logits = self._predict_logits(estimator, X)
        if use_threshold:
            logits = compute_decision_logits(estimator, X, logits, isinstance(rules.outputs, Labels))
        names, read_column = _get_columns(X, self._column_names)
        if absent := [name for name in rules.inputs if name not in names]:
            raise DataError(f"X lacks the column {absent[0]!r}, which a rule reads.")
        columns = {name: read_column(name) for name in rules.inputs}
        batch_size = max(1, _MAX_CELLS // max(rules.estimate_cell_count(1), 1))

        def predict_text_logits(texts: list[str]) -> Tensor:
            samples = type(X)(dict.fromkeys(rules.inputs, texts)) if hasattr(X, "columns") else texts
            return self._predict_logits(estimator, samples)

        for start in range(0, len(logits), batch_size):
            part = slice(start, start + batch_size)
            inputs = {name: cells[part] for name, cells in columns.items()}
            locations = [f"row {index}" for index in range(len(logits))[part]]
            yield part, rules(logits[part], inputs=inputs, model=predict_text_logits, source_locations=locations)

    def predict_proba(self, X: Samples) -> np.ndarray:
        """Return the probabilities under the rules, `(rows, classes)` or `(rows, labels)`."""
        check_is_fitted(self)
        return np.concatenate([teacher.marginals.numpy() for _, teacher in self._build_teachers(self.estimator_, X)])

    def predict(self, X: Samples) -> np.ndarray:
        """Return the best output under the rules and the estimator's own decision threshold.

        A row that no rule affects gets the estimator's prediction. With several labels the result is the best set,
        which may differ from thresholding each probability.
        """
        check_is_fitted(self)
        teachers = (teacher for _, teacher in self._build_teachers(self.estimator_, X, use_threshold=True))
        if isinstance(self.rules_.outputs, Classes):
            return self.classes_[np.concatenate([teacher.marginals.numpy().argmax(1) for teacher in teachers])]
        return np.concatenate([teacher.mode.numpy() for teacher in teachers]).astype(np.int64)

    @property
    def n_features_in_(self) -> int:
        return self.estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.estimator_.feature_names_in_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        inner = get_tags(self.estimator)
        tags.input_tags = inner.input_tags
        if inner.classifier_tags:
            tags.classifier_tags = inner.classifier_tags
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the rules as builtin values, which do not depend on the layout of this package."""
        state = dict(super().__getstate__())
        if rules := state.get("rules_"):
            state["rules_"] = {
                "source": rules.source.to_manifest(),
                "output_names": rules.outputs.names,
                "is_multilabel": isinstance(rules.outputs, Labels),
                "confidences": [rules.confidences[index] for index in rules.learned_indices],
            }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        stored = state.get("rules_")
        if isinstance(stored, tuple):  # Format 1: the arguments of `Rules`, and the confidences.
            source, outputs, input_names, confidences = stored
            positional_names = [f"x{index}" for index in range(getattr(self.estimator_, "n_features_in_", 0))]
            default_names = positional_names if set(input_names) <= set(positional_names) else input_names
            self._column_names = list(getattr(self.estimator_, "feature_names_in_", default_names))
        elif stored:
            output_class = Labels if stored["is_multilabel"] else Classes
            source = RuleSource.from_manifest(stored["source"])
            outputs = output_class(stored["output_names"])
            confidences = stored["confidences"]
        else:
            return
        self.rules_ = Rules(source, outputs, self._column_names).requires_grad_(False)
        self.rules_.set_confidences(confidences)
