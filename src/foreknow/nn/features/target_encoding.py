"""Summarize a vocabulary of any size in a few inputs, by ridge regression from its terms to the labels."""

import numpy as np
from scipy import sparse

MIN_Z_SCORE = 2.5
"""The number of standard errors from which an effect counts as real."""
_MAX_TARGET_WIDTH = 32
_FOLD_COUNT = 10
_RIDGE_PENALTY = 0.5
_MIN_CODE_LEVELS = 10
_MIN_CODE_Z_SCORE = 3.0
_MIN_CODE_CONTRAST = 1.25


def standardize_targets(targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Center 0/1 targets `(rows, outputs)`, in which NaN is unknown, and scale them to a mean variance of 1.

    More than `_MAX_TARGET_WIDTH` outputs are randomly projected, which keeps the distances between label sets.
    """
    rates = np.nansum(targets, axis=0) / np.maximum((~np.isnan(targets)).sum(axis=0), 1)
    centered = np.nan_to_num(targets - rates).astype(np.float32)
    if centered.shape[1] > _MAX_TARGET_WIDTH:
        centered = centered @ rng.standard_normal((centered.shape[1], _MAX_TARGET_WIDTH), dtype=np.float32)
    return centered / (centered.std() or 1.0)


def compute_z_score(samples: np.ndarray) -> float:
    """Return the mean of out-of-sample gains, one for each row, in units of its standard error.

    Two rows that predict each other contribute the same gain twice, which halves the effective sample size.
    """
    return float(samples.mean() * np.sqrt(len(samples) / 2) / (samples.std() + 1e-12))


def normalize_rows(terms: sparse.csr_array) -> sparse.csr_array:
    """Scale each row to unit length."""
    return sparse.csr_array(sparse.diags_array(1 / np.sqrt(terms.power(2).sum(axis=1)).clip(1e-12)) @ terms)


def _fit_ridge(terms: sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    if np.diff(terms.indptr).max() <= 1:  # The Gram matrix of one-hot rows is diagonal.
        return (terms.T @ targets) / (terms.sum(axis=0) + _RIDGE_PENALTY)[:, None]
    from sklearn.linear_model import ridge_regression

    matrix = sparse.csr_array((terms.data, terms.indices.astype(np.int32), terms.indptr.astype(np.int32)), terms.shape)
    coefficients = ridge_regression(matrix, targets, _RIDGE_PENALTY, solver="sparse_cg", tol=1e-2)
    return coefficients.reshape(targets.shape[1], -1).T


def fit_target_encoding(
    terms: sparse.csr_array, targets: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Regress `targets` `(rows, width)` on `terms` `(rows, vocabulary)`.

    Returns:
        The coefficients `(vocabulary, width)`, and cross-fitted scores `(rows, width)`. A row's score comes from a
        regression that did not see the row, so a network that trains on it cannot read the row's own label from it.
    """
    terms = normalize_rows(terms)
    folds = rng.permutation(len(targets)) % _FOLD_COUNT
    scores = np.zeros_like(targets)
    for fold in np.unique(folds):
        is_validation = folds == fold
        scores[is_validation] = terms[is_validation] @ _fit_ridge(terms[~is_validation], targets[~is_validation])
    return np.ascontiguousarray(_fit_ridge(terms, targets), dtype=np.float32), scores


def is_code_column(numbers: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> bool:
    """Return whether integers act as categories, as postal codes do, and not as quantities.

    They do if rows with equal values agree on `targets` significantly better than rows with adjacent values.
    """
    row_indices = rng.permutation(np.flatnonzero(np.isfinite(numbers)))
    if (numbers[row_indices] % 1).any():
        return False
    row_indices = row_indices[np.argsort(numbers[row_indices], kind="stable")]
    is_equal = np.diff(numbers[row_indices]) == 0
    if min(is_equal.sum(), (~is_equal).sum()) < _MIN_CODE_LEVELS:
        return False
    distances = np.square(np.diff(targets[row_indices], axis=0)).sum(axis=1)
    within = distances[is_equal]
    between = distances[~is_equal]
    standard_error = np.sqrt(within.var() / len(within) + between.var() / len(between))
    return bool(
        between.mean() > max(_MIN_CODE_CONTRAST * within.mean(), within.mean() + _MIN_CODE_Z_SCORE * standard_error)
    )
