"""Fits what gradient descent does not: the initial bias, the temperature and the confidences of `?:` rules."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from foreknow.data.examples import Example
from foreknow.data.outputs import IGNORE_INDEX, Labels
from foreknow.logic.rules.confidences import Confidence, fit_confidences
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.teacher import RuleTeacher
from foreknow.tasks.supervised.network import ConstrainedNetwork, LogitChunk
from foreknow.tasks.supervised.rule_inputs import create_uniform_logits, encode_targets, iterate_chunks
from foreknow.tasks.supervised.schema import OutputSchema

_TEMPERATURE_BOUNDS = (1.0, 4.0)
_TEMPERATURE_TOLERANCE = 0.02
_MAX_PRIOR_CONFIDENCE = 3.0
_LABEL_PSEUDOCOUNT = 0.5
_CLASS_PSEUDOCOUNT = 1.0
_CLASS_BIAS_SCALE = 0.5
_BIAS_STEP_COUNT = 300
_BIAS_STEP_SIZE = 0.25


def compute_base_rate_logits(schema: OutputSchema, examples: Sequence[Example]) -> Tensor:
    """Return the logits, `(outputs,)`, that give each output its smoothed frequency in `examples`."""
    targets = [np.atleast_1d(schema.encode_target(example)) for example in examples]
    if isinstance(schema.outputs, Labels):
        positive_counts = sum((target == 1).astype(int) for target in targets) + _LABEL_PSEUDOCOUNT
        negative_counts = sum((target == 0).astype(int) for target in targets) + _LABEL_PSEUDOCOUNT
        return torch.from_numpy(np.log(positive_counts / negative_counts))
    indices = np.concatenate(targets)
    counts = np.bincount(indices[indices != IGNORE_INDEX], minlength=len(schema.names)) + _CLASS_PSEUDOCOUNT
    return torch.from_numpy(np.log(counts / counts.max()))


def compute_initial_bias(schema: OutputSchema, rules: Rules, examples: Sequence[Example]) -> Tensor:
    """Return a bias for the output layer, so that training need not first learn that most outputs are rare.

    Hard rules multiply the odds of labels, for example down a hierarchy. The bias of labels is therefore adjusted
    until the marginals under `rules` match the base rates.
    """
    bias = compute_base_rate_logits(schema, examples)
    if not isinstance(schema.outputs, Labels):
        return _CLASS_BIAS_SCALE * bias
    base_rates = bias.sigmoid()
    static_rules = rules.select_rules([rule for rule in rules.rules if rule.is_hard and rule.is_static])
    if static_rules.rules:
        for _ in range(_BIAS_STEP_COUNT):
            marginals = static_rules(bias).marginals
            bias += (base_rates - marginals) / (marginals + base_rates) * _BIAS_STEP_SIZE
    return bias


def _iterate_teachers(
    model: ConstrainedNetwork, chunks: Sequence[LogitChunk], targets: Sequence[Tensor], rules: Rules, temperature: float
) -> Iterator[tuple[RuleTeacher, Tensor]]:
    for chunk, chunk_targets in zip(chunks, targets):
        yield model.build_teacher(replace(chunk, logits=chunk.logits / temperature), rules), chunk_targets


def _encode_chunk_targets(schema: OutputSchema, chunks: Sequence[LogitChunk]) -> list[Tensor]:
    return [torch.from_numpy(encode_targets(schema, chunk.examples)) for chunk in chunks]


def fit_prior_confidences(model: ConstrainedNetwork, examples: Sequence[Example]) -> list[Confidence]:
    """Fit the `?:` rules for a network that knows only the base rates. Values are capped at `_MAX_PRIOR_CONFIDENCE`.

    No network has seen these labels, so training examples can be used. A few validation examples say little about a
    rule that seldom applies, so `calibrate_model` centres its prior on these values.
    """
    base_rate_logits = compute_base_rate_logits(model.schema, examples).float()
    chunks = [
        LogitChunk(chunk, create_uniform_logits(model.schema, chunk) + base_rate_logits)
        for chunk in iterate_chunks(model.rules, examples)
    ]
    batches = zip(map(model.build_teacher, chunks), _encode_chunk_targets(model.schema, chunks))
    return [
        replace(confidence, value=min(confidence.value, _MAX_PRIOR_CONFIDENCE))
        for confidence in fit_confidences(model.rules, batches)
    ]


def calibrate_model(
    model: ConstrainedNetwork, hard_rules: Rules, examples: Sequence[Example], priors: Sequence[Confidence]
) -> list[Confidence]:
    """Fit the temperature under `hard_rules`, and then the `?:` rules, on examples that were not trained on.

    Returns:
        The confidence of each `?:` rule. One that is 0 keeps the verdict "contradicted" from `priors`.
    """
    model.temperature = 1.0
    chunks = list(model.iterate_logits(examples, allow_half_precision=True))
    targets = _encode_chunk_targets(model.schema, chunks)

    def compute_negative_log_likelihood(temperature: float) -> float:
        batches = _iterate_teachers(model, chunks, targets, hard_rules, temperature)
        log_probs = torch.cat([teacher.log_prob(chunk_targets) for teacher, chunk_targets in batches])
        return -log_probs[log_probs > -math.inf].sum().item()

    optimum = scipy.optimize.minimize_scalar(
        compute_negative_log_likelihood,
        bounds=_TEMPERATURE_BOUNDS,
        method="bounded",
        options={"xatol": _TEMPERATURE_TOLERANCE},
    )
    model.temperature = float(optimum.x)
    if not priors:
        return []
    batches = _iterate_teachers(model, chunks, targets, model.rules, model.temperature)
    confidences = fit_confidences(model.rules, batches, [prior.value for prior in priors])
    return [
        replace(confidence, verdict=prior.verdict)
        if confidence.value == 0 and prior.verdict == "contradicted"
        else confidence
        for confidence, prior in zip(confidences, priors)
    ]


def find_required_rules(model: ConstrainedNetwork, hard_rules: Rules, examples: Sequence[Example]) -> list[int]:
    """Return the indices of the user's `hard_rules` that change the network's predictions on training examples."""
    if not any(rule.line for rule in hard_rules.rules):
        return []
    cited_rules = {
        rule
        for chunk in model.iterate_logits(examples, allow_half_precision=True)
        for changes in model.build_teacher(chunk, hard_rules).explain()
        for change in changes
        for rule in change.rules
    }
    return [index for index, rule in enumerate(model.rules.rules) if rule.line and rule in cited_rules]
