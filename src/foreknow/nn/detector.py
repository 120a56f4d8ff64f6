"""A linear detector for each label, fitted in closed form together with its leave-one-out predictions."""

from typing import NamedTuple

import numpy as np

_RIDGE_PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_MAX_CALIBRATION_TARGETS = 100_000
_CALIBRATION_PENALTY = 0.1
_DEFAULT_LOGIT_SCALE = 4.0
"""The inverse of the sigmoid's derivative at 0. It applies if all targets are equal, which prevents calibration."""
_EPSILON = 1e-6


class Detector(NamedTuple):
    """A linear map from features to logits."""

    weights: np.ndarray
    """`(width, labels)`."""
    biases: np.ndarray
    """`(labels,)`."""
    leave_one_out_logits: np.ndarray
    """`(examples, labels)`: each example's logits under the detector that is fitted to all other examples."""


class _RidgeSolver:
    """Solves a ridge regression with centered `features` and `targets` for any penalty, from one eigendecomposition."""

    def __init__(self, features: np.ndarray, targets: np.ndarray) -> None:
        self._features = features
        self._targets = targets
        is_wide = features.shape[1] > len(features)
        eigenvalues, eigenvectors = np.linalg.eigh(features @ features.T if is_wide else features.T @ features)
        self._eigenvalues = eigenvalues.clip(_EPSILON)
        self._basis = eigenvectors if is_wide else features @ (eigenvectors / np.sqrt(self._eigenvalues))
        self._squared_basis = np.square(self._basis)
        self._projected_targets = self._basis.T @ targets.astype(self._basis.dtype)

    def compute_weights(self, penalty: float) -> np.ndarray:
        return self._features.T @ (self._basis @ (self._projected_targets / (self._eigenvalues + penalty)[:, None]))

    def predict_leave_one_out(self, penalty: float) -> np.ndarray:
        """Return each example's prediction by the regression on the others, whose residual is e / (1 − leverage)."""
        shrinkage = self._eigenvalues / (self._eigenvalues + penalty)
        residuals = self._targets - self._basis @ (shrinkage[:, None] * self._projected_targets)
        intercept_leverage = 1 / len(self._features)
        divisors = (1 - intercept_leverage - self._squared_basis @ shrinkage).clip(_EPSILON)
        return self._targets - residuals / divisors[:, None]

    def compute_leave_one_out_error(self, penalty: float) -> float:
        return np.square(self._targets - self.predict_leave_one_out(penalty)).sum()


def _calibrate_scores(scores: np.ndarray, targets: np.ndarray, base_rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the bias of each label that convert regression `scores` to logits.

    All labels share one logistic regression, because a label may have a single example. Ridge regression shrinks the
    scores of rare labels more, so the scale also depends on the base rate.
    """
    from sklearn.linear_model import LogisticRegression

    known_mask = ~np.isnan(targets)
    stride = 1 + known_mask.sum() // _MAX_CALIBRATION_TARGETS
    rows, labels = (indices[::stride] for indices in known_mask.nonzero())
    prior_logits = np.log(base_rates / (1 - base_rates))
    if len(set(targets[rows, labels])) < 2:
        return np.full(len(base_rates), _DEFAULT_LOGIT_SCALE), prior_logits
    rarity = base_rates**-0.5
    predictors = np.c_[scores[rows, labels], scores[rows, labels] * rarity[labels], prior_logits[labels]]
    regression = LogisticRegression(alpha=_CALIBRATION_PENALTY, solver="newton-cholesky")
    regression.fit(predictors, targets[rows, labels])
    score_weight, rarity_weight, prior_weight = regression.coef_[0]
    return (score_weight + rarity_weight * rarity).clip(1), prior_weight * prior_logits + regression.intercept_[0]


def fit_detector(features: np.ndarray, targets: np.ndarray) -> Detector:
    """Fit a ridge regression with the penalty of least leave-one-out error, and calibrate its scores as logits.

    Args:
        features: `(examples, width)`, centered, with rows of about unit length.
        targets: `(examples, labels)`, with 0, 1, or NaN for unknown.
    """
    known_mask = ~np.isnan(targets)
    base_rates = (np.nansum(targets, 0) + 0.5) / (known_mask.sum(0) + 1)
    deviations = np.where(known_mask, targets - base_rates, 0)
    solver = _RidgeSolver(features, deviations - deviations.mean(0))
    penalty = min(_RIDGE_PENALTIES, key=solver.compute_leave_one_out_error)
    scores = solver.predict_leave_one_out(penalty)
    scales, biases = _calibrate_scores(scores, targets, base_rates)
    return Detector(solver.compute_weights(penalty) * scales, biases, scores * scales + biases)
