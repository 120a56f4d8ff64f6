"""The paired-seed runner, on experiments whose true effects are known."""

import numpy as np
import pytest
import torch
from scipy import stats

from foreknow.evaluation.comparison import (
    BASELINE,
    WITH_KNOWLEDGE,
    ExampleDescription,
    Experiment,
    RuleAblation,
    run_comparison,
)
from foreknow.evaluation.effects import estimate_effect
from foreknow.evaluation.metrics import ExampleScores, Metric

EXAMPLE_COUNT = 100
ACCURACY = Metric("accuracy")


class FixedExperiment(Experiment):
    """Each variant is a list with one value for each example."""

    def __init__(self, variants, metric=ACCURACY):
        self.variants = variants
        self.metric = metric
        self.test_examples = [ExampleDescription(f"row {index}", "", 1) for index in range(EXAMPLE_COUNT)]

    def fit_variants(self, context):
        return iter(self.variants.items())

    def score_examples(self, fitted):
        return ExampleScores.from_values(list(fitted), fitted)


def mark_correct(start, stop):
    return [float(start <= index < stop) for index in range(EXAMPLE_COUNT)]


def compare_variants(variants, metric=ACCURACY):
    return run_comparison("toy", FixedExperiment(variants, metric), range(3), "cpu")


def test_the_gain_is_the_score_with_knowledge_minus_each_other_score():
    variants = {
        BASELINE: mark_correct(0, 50),
        WITH_KNOWLEDGE: mark_correct(5, 85),
        "facts": mark_correct(5, 75),
        RuleAblation(3, "a -> b", 1.5): mark_correct(5, 95),
    }
    comparison = compare_variants(variants)
    assert (comparison.verdict, comparison.without, comparison.with_knowledge) == ("helps", [0.5] * 3, [0.8] * 3)
    assert comparison.gain.mean == pytest.approx(0.3)
    assert comparison.parts["facts"].mean == pytest.approx(0.1)
    (rule,) = comparison.rules
    assert (rule.line, rule.confidence, rule.effect.mean) == (3, 1.5, pytest.approx(-0.1))
    assert (comparison.fixed_count, comparison.broken_count) == (35, 5)
    assert [(example.place, example.without, example.with_knowledge) for example in comparison.broken] == [
        (f"row {index}", 1, 0) for index in range(5)
    ]
    assert "accuracy 50.0 without it and 80.0 with it, +30.0 points" in str(comparison)


@pytest.mark.parametrize(("knowledge_range", "verdict"), [((0, 20), "hurts"), ((10, 61), "unclear")])
def test_other_verdicts(knowledge_range, verdict):
    assert (
        compare_variants({BASELINE: mark_correct(0, 50), WITH_KNOWLEDGE: mark_correct(*knowledge_range)}).verdict
        == verdict
    )


def test_an_error_metric_reports_the_fraction_removed():
    metric = Metric("error removed", has_exact_match=False, is_error_reduction=True)
    comparison = compare_variants({BASELINE: [4.0] * EXAMPLE_COUNT, WITH_KNOWLEDGE: [1.0] * EXAMPLE_COUNT}, metric)
    assert (comparison.gain.mean, comparison.fixed_count) == (0.75, EXAMPLE_COUNT)


def test_variants_of_one_seed_start_from_the_same_random_state():
    class RandomExperiment(FixedExperiment):
        def fit_variants(self, context):
            for variant in (BASELINE, WITH_KNOWLEDGE):
                context.reset_random_state()
                yield variant, torch.rand(EXAMPLE_COUNT).tolist()

    state = torch.get_rng_state()
    comparison = run_comparison("toy", RandomExperiment({}), range(3), "cpu")
    assert comparison.without == comparison.with_knowledge
    assert len(set(comparison.without)) == 3
    assert torch.equal(state, torch.get_rng_state())


def build_runs(values):
    return [ExampleScores.from_values(row, row) for row in values]


def test_seed_variance_alone_gives_the_paired_t_interval():
    gains = np.array([0.1, 0.3, 0.15, 0.22, 0.05])
    effect = estimate_effect(build_runs(gains[:, None] * np.ones(40)), build_runs(np.zeros((5, 40))))
    assert (effect.low, effect.high) == pytest.approx(stats.ttest_1samp(gains, 0).confidence_interval())


def test_example_variance_alone_gives_the_t_interval_over_groups():
    group_gains = np.random.default_rng(0).normal(0.2, 1, 200)
    treatment = build_runs([np.repeat(group_gains, 4)] * 2)
    effect = estimate_effect(treatment, build_runs(np.zeros((2, 800))), np.arange(0, 800, 4))
    assert (effect.low, effect.high) == pytest.approx(
        stats.ttest_1samp(group_gains, 0).confidence_interval(), abs=0.015
    )
