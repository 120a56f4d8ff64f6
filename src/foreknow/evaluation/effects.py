"""The difference between two variants' scores, with an interval that covers the seeds and the test sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foreknow.evaluation.metrics import ExampleScores, compute_ratio

BOOTSTRAP_SAMPLE_COUNT = 500
_UPPER_QUANTILE = 0.975


@dataclass
class Effect:
    """A difference in the metric, with its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.mean:+.1f} points (95% interval {100 * self.low:+.1f} to {100 * self.high:+.1f})"


def _sum_groups(runs: Sequence[ExampleScores], group_starts: np.ndarray) -> np.ndarray:
    """Return the numerators and denominators of each group, with shape `(2, seeds, groups)`."""
    values = np.array([[run.numerators for run in runs], [run.denominators for run in runs]], dtype=float)
    return np.add.reduceat(values, group_starts, axis=-1)


def estimate_effect(
    treatment: Sequence[ExampleScores], control: Sequence[ExampleScores], group_starts: np.ndarray | None = None
) -> Effect:
    """Estimate the score of `treatment` minus that of `control`, which hold one run for each paired seed.

    The variance between seeds is added to a bootstrap variance over groups of test examples, and Satterthwaite's
    formula gives the degrees of freedom.

    Args:
        treatment: The scores of the variant under test.
        control: The scores of the variant to subtract, for the same seeds and examples.
        group_starts: The index of the first example of each group that is resampled whole. By default each example is
            a group.
    """
    from scipy import stats

    starts = np.arange(len(treatment[0].numerators)) if group_starts is None else group_starts
    treatment_sums = _sum_groups(treatment, starts)
    control_sums = _sum_groups(control, starts)

    def compute_gains(group_weights: np.ndarray) -> np.ndarray:
        return compute_ratio(*treatment_sums @ group_weights) - compute_ratio(*control_sums @ group_weights)

    group_count = len(starts)
    gains = compute_gains(np.ones(group_count))
    uniform = np.full(group_count, 1 / group_count)
    resampled_weights = np.random.default_rng(0).multinomial(group_count, uniform, BOOTSTRAP_SAMPLE_COUNT)
    resampled_gains = compute_gains(resampled_weights.T.astype(float)).mean(0)
    variances = np.array([gains.var(ddof=1) / len(gains), resampled_gains.var(ddof=1)])
    half_width = 0.0
    if variances.any():
        degrees_of_freedom = variances.sum() ** 2 / (variances**2 / [len(gains) - 1, max(group_count - 1, 1)]).sum()
        half_width = stats.t.ppf(_UPPER_QUANTILE, degrees_of_freedom) * variances.sum() ** 0.5
    return Effect(float(gains.mean()), float(gains.mean() - half_width), float(gains.mean() + half_width))
