"""The paired-seed runner behind `compare`: equal models with and without knowledge, scored on the same examples."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from foreknow.evaluation.effects import Effect, estimate_effect
from foreknow.evaluation.metrics import ExampleScores, Metric
from foreknow.training.context import TrainingContext, start_training

BASELINE = "baseline"
WITH_KNOWLEDGE = "with knowledge"
MAX_CHANGED_EXAMPLES = 25
_VERDICT_PHRASES = {"helps": "The knowledge helps", "hurts": "The knowledge hurts", "unclear": "No clear effect"}
log = logging.getLogger("foreknow")


@dataclass(frozen=True)
class RuleAblation:
    """The variant that predicts with every rule but one."""

    line: int
    text: str
    confidence: float | None = field(compare=False)
    """The rule's confidence in this seed, or None for a hard rule."""


type Variant = str | RuleAblation
"""`BASELINE`, `WITH_KNOWLEDGE`, a `RuleAblation`, or the name of the one source of knowledge that the variant lacks."""


class ExampleDescription(NamedTuple):
    """A test example as a reader sees it."""

    source_location: str
    text: str
    target: object


class Experiment[Fitted](ABC):
    """A task's training and test data, and the variants to train on them.

    `Fitted` is whatever `score_examples` needs of a variant, usually a model.
    """

    metric: Metric
    test_examples: Sequence[ExampleDescription]
    """Read after the last seed has run."""
    group_starts: np.ndarray | None = None
    """The index of the first test example of each group that the bootstrap resamples whole, such as a document."""

    @abstractmethod
    def fit_variants(self, context: TrainingContext) -> Iterator[tuple[Variant, Fitted]]:
        """Train each variant with `context.seed`. `BASELINE` and `WITH_KNOWLEDGE` are required.

        Each variant is scored before the next is requested, so only one needs to be in memory. To pair the variants,
        start each from the same random state with `context.reset_random_state()`.
        """

    @abstractmethod
    def score_examples(self, fitted: Fitted) -> ExampleScores:
        """Score one variant on `test_examples`."""

    def describe_scores(self, baseline: Sequence[ExampleScores], with_knowledge: Sequence[ExampleScores]) -> str:
        """Return the phrase of the verdict that states both mean scores. Each argument has one entry for each seed."""
        baseline_score, knowledge_score = (np.mean([run.score for run in runs]) for runs in (baseline, with_knowledge))
        return f"{self.metric.name} {100 * baseline_score:.1f} without it and {100 * knowledge_score:.1f} with it"


@dataclass
class RuleEffect:
    """What the trained model loses if it predicts without one rule."""

    line: int
    text: str
    confidence: float | None
    """The mean over seeds, or None for a hard rule."""
    effect: Effect


@dataclass
class ChangedExample:
    """A test example whose errors the knowledge changed in most seeds, with the predictions of one such seed."""

    place: str
    """The file and line."""
    text: str
    truth: Any
    without: Any
    with_knowledge: Any


@dataclass
class Comparison:
    """The result of `compare`. The fields are the keys of the command's JSON output."""

    task: str
    metric: str
    examples: int
    without: list[float]
    """The baseline's score for each seed."""
    with_knowledge: list[float]
    gain: Effect
    verdict: Literal["helps", "hurts", "unclear"]
    summary: str
    """Both mean scores in words."""
    exact_match: Effect
    """The gain in the fraction of examples with no error, or `gain` if the metric has no such notion."""
    fixed_count: int
    broken_count: int
    fixed: list[ChangedExample]
    broken: list[ChangedExample]
    rules: list[RuleEffect]
    parts: dict[str, Effect]
    """For each source of knowledge, what a model trained without it loses."""
    scores_without: list[Any]
    """The baseline's `ExampleScores.details` for each seed, if the task has any."""
    scores_with: list[Any]

    def __str__(self) -> str:
        verdict = (
            f"{_VERDICT_PHRASES[self.verdict]}: {self.summary}, {self.gain}, over {len(self.without)} paired seeds and "
            f"{self.examples:,} test examples."
        )
        return verdict if self.exact_match == self.gain else f"{verdict} Examples with no error: {self.exact_match}."

    def as_dict(self) -> dict[str, Any]:
        """Return the result as JSON values."""
        return asdict(self)


def _score_seed(experiment: Experiment[Any], context: TrainingContext) -> dict[Variant, ExampleScores]:
    scores = {variant: experiment.score_examples(fitted) for variant, fitted in experiment.fit_variants(context)}
    if experiment.metric.is_error_reduction:
        baseline_errors = scores[BASELINE].numerators
        scores = {
            variant: replace(run, numerators=baseline_errors - run.numerators, denominators=baseline_errors)
            for variant, run in scores.items()
        }
    return scores


def _to_exact_matches(runs: Sequence[ExampleScores]) -> list[ExampleScores]:
    return [ExampleScores.from_values(run.predictions, run.numerators == run.denominators) for run in runs]


def _find_changed_examples(
    examples: Sequence[ExampleDescription],
    baseline: Sequence[ExampleScores],
    with_knowledge: Sequence[ExampleScores],
    sign: Literal[1, -1],
) -> list[ChangedExample]:
    """Return the examples with fewer errors (`sign` 1) or more (-1) in most seeds, the most consistent first."""
    baseline_errors, knowledge_errors = (
        np.array([run.denominators - run.numerators for run in runs]) for runs in (baseline, with_knowledge)
    )
    changes = sign * (baseline_errors - knowledge_errors)
    seed_counts = (changes > 0).sum(0)
    indices = sorted(np.flatnonzero(2 * seed_counts > len(changes)).tolist(), key=lambda index: -seed_counts[index])
    return [
        ChangedExample(*examples[index], baseline[seed].predictions[index], with_knowledge[seed].predictions[index])
        for index, seed in zip(indices, changes.argmax(0)[indices])
    ]


def run_comparison(task_name: str, experiment: Experiment[Any], seeds: range, device: str | None) -> Comparison:
    """Fit and score every variant of `experiment` for each seed, and estimate the effect of the knowledge."""
    runs: dict[Variant, list[ExampleScores]] = defaultdict(list)
    confidences: dict[Variant, list[float]] = defaultdict(list)
    for seed in seeds:
        with start_training(device, seed, report_diagnostics=seed == seeds[0]) as context:
            scores = _score_seed(experiment, context)
        for variant, run in scores.items():
            runs[variant].append(run)
            if isinstance(variant, RuleAblation) and variant.confidence is not None:
                confidences[variant].append(variant.confidence)
        log.info("Seed %d: %s.", seed, experiment.describe_scores([scores[BASELINE]], [scores[WITH_KNOWLEDGE]]))

    baseline = runs.pop(BASELINE)
    with_knowledge = runs.pop(WITH_KNOWLEDGE)
    starts = experiment.group_starts
    gain = exact_match = estimate_effect(with_knowledge, baseline, starts)
    if experiment.metric.has_exact_match:
        exact_match = estimate_effect(_to_exact_matches(with_knowledge), _to_exact_matches(baseline), starts)
    corrected = _find_changed_examples(experiment.test_examples, baseline, with_knowledge, 1)
    regressed = _find_changed_examples(experiment.test_examples, baseline, with_knowledge, -1)
    effects = {variant: estimate_effect(with_knowledge, ablated, starts) for variant, ablated in runs.items()}
    mean_confidences = {variant: float(np.mean(values)) for variant, values in confidences.items()}
    return Comparison(
        task=task_name,
        metric=experiment.metric.name,
        examples=len(experiment.test_examples),
        without=[run.score for run in baseline],
        with_knowledge=[run.score for run in with_knowledge],
        gain=gain,
        verdict="helps" if gain.low > 0 else "hurts" if gain.high < 0 else "unclear",
        summary=experiment.describe_scores(baseline, with_knowledge),
        exact_match=exact_match,
        fixed_count=len(corrected),
        broken_count=len(regressed),
        fixed=corrected[:MAX_CHANGED_EXAMPLES],
        broken=regressed[:MAX_CHANGED_EXAMPLES],
        rules=[
            RuleEffect(variant.line, variant.text, mean_confidences.get(variant), effect)
            for variant, effect in effects.items()
            if isinstance(variant, RuleAblation)
        ],
        parts={variant: effect for variant, effect in effects.items() if isinstance(variant, str)},
        scores_without=[run.details for run in baseline if run.details is not None],
        scores_with=[run.details for run in with_knowledge if run.details is not None],
    )
