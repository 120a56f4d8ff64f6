"""`compare` for generators: one pretrained generator runs its final stage with and without the constraint."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from torch import nn

from foreknow.errors import DataError, format_option
from foreknow.evaluation.comparison import BASELINE, WITH_KNOWLEDGE, Experiment, Variant
from foreknow.evaluation.metrics import ExampleScores, compute_ratio
from foreknow.training.context import TrainingContext
from foreknow.training.generator import BASE_METHOD, GeneratorObjective, GeneratorOptions, GeneratorTraining


class GeneratorExperiment[Generator: nn.Module, Example](Experiment[GeneratorTraining[Generator, Example]]):
    """A subclass sets `metric`, `test_examples` and `scored_examples`."""

    scored_examples: Sequence[Example]
    """The test examples as `GeneratorObjective.score_examples` takes them, in the order of `test_examples`."""

    def __init__(self, options: GeneratorOptions) -> None:
        if options.method == BASE_METHOD:
            raise DataError(
                f"{format_option('method', BASE_METHOD)} has no constraint to compare. Omit it, or choose another."
            )
        self.options = options

    @abstractmethod
    def build_objective(self, seed: int) -> GeneratorObjective[Generator, Example]:
        """Return the training examples, with the validation split of `seed`."""

    @abstractmethod
    def format_score(self, score: float) -> str:
        """Describe the score of one test example to a reader."""

    def fit_variants(self, context: TrainingContext) -> Iterator[tuple[Variant, GeneratorTraining[Generator, Example]]]:
        training = GeneratorTraining(self.build_objective(context.seed), self.options, context)
        training.run_pretraining()
        baseline = training.clone()
        baseline.run_final_stage(BASE_METHOD)
        yield BASELINE, baseline
        training.run_final_stage(self.options.method, self.options.weight)
        yield WITH_KNOWLEDGE, training

    def score_examples(self, fitted: GeneratorTraining[Generator, Example]) -> ExampleScores:
        numerators, denominators = fitted.objective.score_examples(fitted.generator, self.scored_examples).T
        predictions = [self.format_score(score) for score in compute_ratio(numerators, denominators)]
        metric_value = fitted.objective.to_metric(float(numerators.sum() / denominators.sum()))
        return ExampleScores(predictions, numerators, denominators, metric_value)
