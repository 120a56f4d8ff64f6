"""Logits whose mode is a scikit-learn classifier's own prediction, which need not be its most probable class."""

from typing import Any

import numpy as np
import torch
from scipy import sparse, special
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from torch import Tensor

type Estimator = Any
"""An object with scikit-learn's estimator interface, which has no common base class."""
type Samples = Any
"""An `X` or `y` of scikit-learn: an array, a sparse matrix, a DataFrame or a list."""

_MARGIN = 1e-6
_MIN_THRESHOLD = 1e-9


def _unwrap_estimator(estimator: Estimator) -> Estimator:
    """Return the estimator that makes the final decision inside pipelines, searches and frozen estimators."""
    if isinstance(estimator, FrozenEstimator):
        return _unwrap_estimator(estimator.estimator)
    if isinstance(estimator, Pipeline):
        return _unwrap_estimator(estimator[-1])
    return _unwrap_estimator(estimator.best_estimator_) if hasattr(estimator, "best_estimator_") else estimator


def _get_threshold_log_odds(estimator: Estimator) -> float:
    """Return the log odds of `classes_[1]` at which the decision changes; 0 without a threshold on probabilities."""
    estimator = _unwrap_estimator(estimator)
    if isinstance(estimator, TunedThresholdClassifierCV):
        threshold = estimator.best_threshold_
        positive_label = getattr(getattr(estimator, "_curve_scorer", None), "_get_pos_label", lambda: None)()
    elif isinstance(estimator, FixedThresholdClassifier) and estimator.threshold != "auto":
        threshold = estimator.threshold
        positive_label = estimator.pos_label
    else:
        return 0.0
    if estimator.response_method == "decision_function":
        return 0.0
    log_odds = float(special.logit(np.clip(threshold, _MIN_THRESHOLD, 1 - _MIN_THRESHOLD)))
    return -log_odds if positive_label == estimator.classes_[0] else log_odds


def compute_decision_logits(estimator: Estimator, X: Samples, logits: Tensor, is_multilabel: bool) -> Tensor:
    """Shift `logits`, the estimator's log probabilities or log odds for `X`, so that their mode is its prediction.

    A threshold on probabilities becomes an offset, so it applies to the probabilities under the rules. Where the
    prediction still differs from the mode, the logits move just across the decision boundary.
    """
    predicted = estimator.predict(X)
    predicted = np.asarray(predicted.toarray() if sparse.issparse(predicted) else predicted)
    if is_multilabel:
        per_label = getattr(_unwrap_estimator(estimator), "estimators_", ())
        if len(per_label) == logits.shape[1]:
            logits = logits - logits.new_tensor([_get_threshold_log_odds(member) for member in per_label])
        return torch.where(torch.from_numpy(predicted == 1), logits.clamp_min(_MARGIN), logits.clamp_max(-_MARGIN))
    if logits.shape[1] == 2:
        logits = logits - logits.new_tensor([0, _get_threshold_log_odds(estimator)])
    is_predicted = torch.from_numpy(predicted.reshape(-1, 1) == estimator.classes_)
    runner_up = logits.masked_fill(is_predicted, -torch.inf).amax(1, keepdim=True)
    return torch.where(is_predicted, torch.maximum(logits, runner_up + _MARGIN), logits)
