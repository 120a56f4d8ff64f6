"""Estimate how much each group of inputs tells about the labels, so that noise can be scaled down.

A perceptron weighs all its inputs equally at the start, and on few rows it fits noise as readily as signal.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from foreknow.nn.features.target_encoding import MIN_Z_SCORE, compute_z_score

MIN_WEIGHT = 0.02
_FULL_WEIGHT_GAIN = 0.3
"""The gain, as a fraction of the largest, from which a group keeps the weight 1."""
_MAX_NEGLIGIBLE_GAIN = 0.1
_MIN_CORRELATION_Z_SCORE = 3.5
_TREE_COUNT = 24
_MAX_ROW_COUNT = 2000
_MAX_SPLIT_CANDIDATES = 64
_MIN_LEAF_SIZE = 3
_TRAINING_FRACTION = 0.6


@dataclass
class Relevance:
    gains: np.ndarray
    """`(rows, groups)`: each group's contribution to predicting each row, as a fraction of the targets' variance."""
    is_correlated: np.ndarray
    """`(groups,)`: whether one of the group's inputs is significantly correlated with one of the targets."""

    def get_gain(self, group_mask: np.ndarray) -> float:
        return float(self.gains[:, group_mask].sum(axis=1).mean())

    def is_significant(self, group_mask: np.ndarray) -> bool:
        return compute_z_score(self.gains[:, group_mask].sum(axis=1)) > MIN_Z_SCORE

    def compute_weights(self, is_speculative: np.ndarray) -> np.ndarray:
        """Return a factor in `[MIN_WEIGHT, 1]` for each group.

        A group that is not speculative keeps the weight 1 if it is correlated with the targets, or if the gain is
        spread over many groups, as over pixels. In both cases trees understate what it is worth to a perceptron.
        """
        if not self.is_significant(np.ones_like(is_speculative)):
            return np.where(is_speculative, MIN_WEIGHT, 1.0)
        gains = self.gains.mean(axis=0).clip(0)
        weights = np.sqrt(gains / (_FULL_WEIGHT_GAIN * gains.max())).clip(MIN_WEIGHT, 1)
        is_minor = (weights < 1) & ~is_speculative
        is_spread = self.is_significant(is_minor) and gains[is_minor].sum() > _MAX_NEGLIGIBLE_GAIN * gains.sum()
        return np.where(is_minor & (is_spread | self.is_correlated), 1.0, weights)


def estimate_relevance(groups: Sequence[np.ndarray], targets: np.ndarray, rng: np.random.Generator) -> Relevance:
    """Fit randomized trees, and credit each split with how well it predicts the rows that its tree did not see.

    A split on noise has an expected gain of 0 on those rows, however many distinct values its column has.

    Args:
        groups: The inputs `(rows, width)` of each group.
        targets: Centered targets `(rows, outputs)` with a mean variance of 1.
        rng: The source of all randomness.
    """
    from sklearn.tree import ExtraTreeRegressor

    sample = rng.permutation(len(targets))[:_MAX_ROW_COUNT]
    inputs = np.concatenate([group[sample] for group in groups], axis=1, dtype=np.float32)
    targets = targets[sample]
    group_indices = np.repeat(np.arange(len(groups)), [group.shape[1] for group in groups])
    gains = np.zeros((len(sample), len(groups)))
    validation_counts = np.zeros(len(sample))
    for _ in range(_TREE_COUNT):
        training, validation = np.split(rng.permutation(len(sample)), [round(_TRAINING_FRACTION * len(sample))])
        tree = ExtraTreeRegressor(
            min_samples_leaf=_MIN_LEAF_SIZE,
            max_features=min(inputs.shape[1], _MAX_SPLIT_CANDIDATES),
            random_state=int(rng.integers(2**31)),
        ).fit(inputs[training], targets[training])
        # The nodes of each row's path are listed from the root down.
        rows, nodes = tree.decision_path(inputs[validation]).nonzero()
        is_step = rows[1:] == rows[:-1]
        rows = validation[rows[1:][is_step]]
        parents = nodes[:-1][is_step]
        means = tree.tree_.value[:, :, 0]
        step_gains = ((means[nodes[1:][is_step]] - means[parents]) * (targets[rows] - means[parents])).mean(axis=1)
        gains += sparse.coo_array((step_gains, (rows, group_indices[tree.tree_.feature[parents]])), gains.shape)
        validation_counts[validation] += 1
    norms = np.outer(inputs.std(axis=0), targets.std(axis=0)).clip(1e-6) * np.sqrt(len(sample))
    z_scores = np.abs((inputs - inputs.mean(axis=0)).T @ targets) / norms
    is_correlated = np.bincount(group_indices, z_scores.max(axis=1) > _MIN_CORRELATION_Z_SCORE) > 0
    return Relevance(gains / validation_counts.clip(1)[:, None], is_correlated)
