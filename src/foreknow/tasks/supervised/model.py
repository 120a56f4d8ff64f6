"""The model class that `classify` and `tag` share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self, cast

import torch

from foreknow.data.outputs import Tags
from foreknow.data.sources import Data, Knowledge
from foreknow.errors import DataError, format_option
from foreknow.evaluation.metrics import Metrics
from foreknow.logic.rules.confidences import require_learned
from foreknow.logic.rules.parser import to_rule_source
from foreknow.logic.rules.syntax import RuleSource
from foreknow.nn.storage import restore_network
from foreknow.serialization.state import ModelState, Report
from foreknow.tasks.base import Model
from foreknow.tasks.config import EvaluationConfig, PredictionConfig
from foreknow.tasks.supervised.diagnostics import format_rule_list
from foreknow.tasks.supervised.manifest import SupervisedManifest
from foreknow.tasks.supervised.network import ConstrainedNetwork
from foreknow.tasks.supervised.predictions import SupervisedPrediction
from foreknow.tasks.supervised.predictor import Predictor
from foreknow.tasks.supervised.rule_inputs import compile_rules, find_violations
from foreknow.tasks.supervised.schema import ExampleSchema
from foreknow.tasks.supervised.scoring import ScoreAccumulator

_CONFIDENCE_TOLERANCE = 1e-4


@dataclass(repr=False, eq=False)
class SupervisedModel[P: SupervisedPrediction](ConstrainedNetwork, Model[P]):
    """A trained network whose predictions are the most probable outputs under its rules.

    Attributes:
        required_rule_indices: The indices in `rules.rules` of the hard rules that changed a training prediction. The
            network was trained to depend on them, so `with_rules` cannot remove them.
        report: The hard rules that labels violate ("broken"), the learned "confidences", and the "held_out" score.
    """

    required_rule_indices: list[int] = field(default_factory=list)
    report: Report = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Model {self.task_name}: {len(self.schema.names)} outputs, {self.rules.extra_repr()}>"

    @classmethod
    def from_state[Manifest: SupervisedManifest](
        cls, state: ModelState[Manifest], schema: ExampleSchema, device: torch.device
    ) -> Self:
        """Rebuild a model from its state, given the schema that the task restored from it."""
        manifest = state.manifest
        network = restore_network(state, manifest["network"], schema.names).to(device)
        rules = compile_rules(schema, RuleSource.from_manifest(manifest["rules"]))
        rules.set_confidences(manifest["confidences"])
        return cls(schema, network, rules, manifest["temperature"], manifest["required_rule_indices"], state.report)

    def _build_shared_manifest(self) -> SupervisedManifest:
        confidences = self.rules.confidences
        return {
            "network": self.network.to_manifest(),
            "rules": self.rules.source.to_manifest(),
            "confidences": [confidences[index] for index in self.rules.learned_indices],
            "temperature": self.temperature,
            "required_rule_indices": self.required_rule_indices,
        }

    def _build_state[Manifest: SupervisedManifest](self, manifest: Manifest) -> ModelState[Manifest]:
        state = ModelState(manifest=manifest, report=self.report)
        self.network.store_weights(state)
        return state

    def with_rules(self, rules: Knowledge) -> Self:
        """Return the same network under other rules. A `?:` rule keeps the confidence that training learned for it.

        Raises:
            DataError: If `rules` have a new `?:` rule, or drop or weaken a rule that the network depends on.
        """
        new_rules = compile_rules(self.schema, to_rule_source(rules))
        old_confidences = {rule.canonical_key: value for rule, value in zip(self.rules.rules, self.rules.confidences)}
        learned_rules = [new_rules.rules[index] for index in new_rules.learned_indices]
        require_learned(learned_rules, {meaning for meaning, value in old_confidences.items() if value < math.inf})
        new_rules.set_confidences([old_confidences[rule.canonical_key] for rule in learned_rules])

        new_confidences = new_rules.confidences
        by_confidence = sorted(range(len(new_confidences)), key=new_confidences.__getitem__)
        strongest_indices = {new_rules.rules[index].canonical_key: index for index in by_confidence}
        required_rules = [self.rules.rules[index] for index in self.required_rule_indices]
        weakened_rules = [
            rule
            for rule in required_rules
            if rule.canonical_key not in strongest_indices
            or new_confidences[strongest_indices[rule.canonical_key]]
            < old_confidences[rule.canonical_key] - _CONFIDENCE_TOLERANCE
        ]
        if weakened_rules:
            raise DataError(
                "The network was trained through these rules and predicts badly without them. Keep them, or train "
                f"with {format_option('method', 'distil')} for a network that does not depend on rules."
                + format_rule_list(weakened_rules)
            )
        required_rule_indices = [strongest_indices[rule.canonical_key] for rule in required_rules]
        return replace(self, rules=new_rules, required_rule_indices=required_rule_indices)

    def generate_predictions(self, data: Data, config: PredictionConfig) -> Iterator[P]:
        return cast(Iterator[P], Predictor(self, config).generate_predictions(self.read_rows(data)))

    def compute_metrics(self, data: Data, config: EvaluationConfig) -> Metrics:
        """Return the schema's metrics as fractions, and under "broken" how many predictions violate a hard rule."""
        examples = self.read_examples(data, is_labelled=True)
        # Several label columns cannot be decoded without their implicit rules, whereas tags can.
        implicit_rules = [rule for rule in self.rules.rules if not rule.line]
        baseline_rules = self.rules.select_rules([] if isinstance(self.schema.outputs, Tags) else implicit_rules)
        variants = (self.rules, baseline_rules)
        scores = [ScoreAccumulator(self.schema) for _ in variants]
        violation_counts = [0] * len(variants)
        for chunk in self.iterate_logits(examples):
            for index, rules in enumerate(variants):
                teacher = self.build_teacher(chunk, rules)
                scores[index].add_batch(chunk.examples, teacher)
                is_violated = find_violations(self.schema, self.rules, chunk.examples, teacher.mode.numpy())
                violation_counts[index] += int(is_violated.sum())
        model_scores, baseline_scores = scores
        if not model_scores.examples:
            raise DataError(f"{examples.name} has no labelled example to score.")
        metrics: Metrics = model_scores.compute_metrics()
        metrics |= {"examples": len(model_scores.examples), "broken": violation_counts[0]}
        if self.rules.rules:
            metrics["without_rules"] = baseline_scores.compute_metrics() | {"broken": violation_counts[1]}
        return metrics
