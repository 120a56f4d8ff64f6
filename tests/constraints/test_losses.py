"""The losses and the sampled teacher, against torch's losses and against enumeration."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import foreknow as fk

LABELS = fk.Labels(["a", "b", "c"])
TAGS = fk.Tags(["O", "B-X", "I-X"])
BIO_RULE = 'forall i: tag[i] = "I-X" -> tag[i-1] in ("B-X", "I-X")'
ASSIGNMENTS = torch.tensor(list(itertools.product((0.0, 1.0), repeat=3)), dtype=torch.float64)


def compute_gradient(value, logits):
    return torch.autograd.grad(value, logits, retain_graph=True)[0]


def enumerate_log_probs(logits):
    """Return log p of each row of `ASSIGNMENTS`."""
    return ASSIGNMENTS @ F.logsigmoid(logits) + (1 - ASSIGNMENTS) @ F.logsigmoid(-logits)


@pytest.mark.parametrize("loss", [fk.teacher_loss, partial(fk.distillation_loss, imitation=0)])
def test_without_rules_the_losses_equal_torch_cross_entropy(loss, device):
    logits = torch.randn(4, 5, 3, device=device)
    y = torch.randint(3, (4, 5), device=device)
    y[0, 2:] = -1
    for reduction in ("mean", "sum"):
        expected = F.cross_entropy(logits.transpose(1, 2), y, ignore_index=-1, reduction=reduction)
        torch.testing.assert_close(loss(fk.Rules("", TAGS)(logits), y, reduction=reduction, ignore_index=-1), expected)
    binary_targets = torch.rand(4, 3, device=device).round()
    torch.testing.assert_close(
        loss(fk.Rules("", LABELS)(logits[:, 0]), binary_targets),
        F.binary_cross_entropy_with_logits(logits[:, 0], binary_targets),
    )


def test_imitation_has_the_gradient_of_the_semantic_loss(device):
    logits = torch.randn(4, 5, 3, device=device, requires_grad=True)
    q = fk.Rules(BIO_RULE, TAGS)(logits, torch.rand(4, 5) > 0.3)
    torch.testing.assert_close(
        compute_gradient(fk.imitation_loss(q, reduction="sum"), logits),
        compute_gradient(-q.log_partition.sum(), logits),
    )


def test_a_frozen_teacher_does_not_harden_a_soft_rule():
    rules = fk.Rules("1: a", LABELS)

    def train_first_logit(frozen):
        logits = torch.zeros(3, requires_grad=True)
        marginals = rules(logits).marginals if frozen else None
        for _ in range(200):
            logits.data -= compute_gradient(fk.imitation_loss(rules(logits), marginals, "sum"), logits)
        return logits[0].item()

    assert train_first_logit(frozen=True) == pytest.approx(1, abs=1e-3) and train_first_logit(frozen=False) > 4


def test_targets_that_violate_a_hard_rule_get_the_prior_loss(device):
    logits = torch.randn(2, 3, device=device, requires_grad=True)
    y = torch.tensor([[1.0, 0, 0], [1, 1, 0]], device=device)
    losses = fk.teacher_loss(fk.Rules("a -> b", LABELS)(logits), y, "none")
    prior_losses = F.binary_cross_entropy_with_logits(logits, y, reduction="none").sum(1)
    torch.testing.assert_close(
        compute_gradient(losses.sum(), logits)[0], compute_gradient(prior_losses.sum(), logits)[0]
    )
    assert losses[0].item() == pytest.approx(prior_losses[0].item())
    violation_probability = logits[1, 0].sigmoid() * (-logits[1, 1]).sigmoid()
    torch.testing.assert_close(losses[1], prior_losses[1] + torch.log1p(-violation_probability))


@pytest.mark.parametrize("imitation", [0.25, 1.0])
def test_distillation_interpolates_the_cross_entropies_of_the_targets_and_the_teacher(imitation):
    logits = torch.randn(3, dtype=torch.float64, requires_grad=True)
    y = torch.tensor([0.0, 1.0, 1.0], dtype=torch.float64)
    violation_mask = ASSIGNMENTS[:, 0] > ASSIGNMENTS[:, 1]
    marginals = (enumerate_log_probs(logits) - 1.5 * violation_mask).softmax(0).detach() @ ASSIGNMENTS
    expected = F.binary_cross_entropy_with_logits(logits, (1 - imitation) * y + imitation * marginals)
    actual = fk.distillation_loss(fk.Rules("1.5: a -> b", LABELS)(logits), y, imitation)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(compute_gradient(actual, logits), compute_gradient(expected, logits))


def test_the_penalty_is_the_expected_violation(device):
    logits = torch.randn(3, dtype=torch.float64, requires_grad=True)
    a, b, c = ASSIGNMENTS.T
    expected = enumerate_log_probs(logits).exp() @ (a * (1 - b) + 2.5 * (1 - (a + b + c == 1).double()))
    actual = fk.Rules("a -> b\n2.5: exactly 1 of (a, b, c)", LABELS).penalty(logits.to(device)).cpu()
    torch.testing.assert_close(
        (actual, compute_gradient(actual, logits)), (expected, compute_gradient(expected, logits))
    )


def test_the_penalty_of_a_chain(device):
    logits = torch.randn(2, 4, 3, dtype=torch.float64, device=device, requires_grad=True)
    p = logits.softmax(-1)
    expected = p[:, 0, 2] + (p[:, :-1, 0] * p[:, 1:, 2]).sum(1)
    actual = fk.Rules(BIO_RULE, TAGS).penalty(logits)
    torch.testing.assert_close(
        (actual, compute_gradient(actual.sum(), logits)), (expected, compute_gradient(expected.sum(), logits))
    )


def score_parity(y, inputs):
    return (y.sum(-1) % 2 == inputs["parity"]).double()


def test_a_sampled_teacher_converges_to_the_exact_one_and_satisfies_hard_rules():
    logits = torch.randn(3, dtype=torch.float64, requires_grad=True)
    constraint = fk.Function(score_parity, fk.Rules("a -> b", LABELS), confidence=2, samples=20_000)
    q = constraint(logits, inputs={"parity": 1})
    scores = (enumerate_log_probs(logits) + 2 * score_parity(ASSIGNMENTS, {"parity": 1})).masked_fill(
        ASSIGNMENTS[:, 0] > ASSIGNMENTS[:, 1], -math.inf
    )
    tolerances = {"atol": 0.02, "rtol": 0}
    assert q.approximate and 1000 < q.effective_samples < 20_000
    torch.testing.assert_close(q.log_partition, scores.logsumexp(0), **tolerances)
    torch.testing.assert_close(q.marginals, scores.softmax(0) @ ASSIGNMENTS, **tolerances)
    torch.testing.assert_close(q.log_prob(ASSIGNMENTS), scores.log_softmax(0), **tolerances)
    torch.testing.assert_close(
        compute_gradient(q.log_partition, logits), compute_gradient(scores.logsumexp(0), logits), **tolerances
    )
    assert torch.equal(q.mode, ASSIGNMENTS[scores.argmax()].bool())
    samples = q.sample((50, 40))
    assert not (samples[..., 0] & ~samples[..., 1]).any()
    torch.testing.assert_close(samples.double().mean((0, 1)), q.marginals, atol=0.05, rtol=0)


def test_the_penalty_of_a_function_converges_to_the_expected_score():
    logits = torch.randn(3, dtype=torch.float64, requires_grad=True)
    actual = fk.Function(score_parity, LABELS, samples=20_000).penalty(logits, inputs={"parity": 0})
    expected = -enumerate_log_probs(logits).exp() @ score_parity(ASSIGNMENTS, {"parity": 0})
    torch.testing.assert_close(
        (actual, compute_gradient(actual, logits)), (expected, compute_gradient(expected, logits)), atol=0.02, rtol=0
    )


def test_a_function_on_masked_tags():
    mask = torch.tensor([[1, 1, 1], [1, 0, 1]]).bool()
    q = fk.Function(lambda y, _: torch.where((y == 1).any(-1), -math.inf, 0.0), fk.Rules(BIO_RULE, TAGS), samples=300)(
        torch.zeros(2, 3, 3), mask
    )
    assert q.mode.tolist() == [[0, 0, 0], [0, -100, 0]]
    torch.testing.assert_close(q.marginals.sum(-1), mask.float())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": lambda y, _: y.sum()}, r"of shape \(64, 2\), got shape \(\)"),
        ({"score": lambda y, _: torch.full(y.shape[:-1], math.inf)}, r"NaN or \+inf"),
        ({"score": lambda y, _: torch.full(y.shape[:-1], -math.inf)}, "-inf for all 64 samples"),
        ({"score": score_parity, "samples": 1}, "samples must be at least 2, got 1"),
        ({"score": score_parity, "confidence": -1}, "confidence must be finite and positive, got -1"),
    ],
)
def test_a_function_rejects_invalid_arguments_and_scores(options, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.Function(outputs=LABELS, **options)(torch.zeros(2, 3)).sample()
