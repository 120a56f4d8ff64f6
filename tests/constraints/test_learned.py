"""Learned constraints, on output spaces small enough to enumerate."""

import math

import pytest
import torch
from torch import nn

import foreknow as fk

INPUT_COUNT = 3
OUTPUT_COUNT = 6
INPUT_INDICES = torch.arange(INPUT_COUNT)


class LookupCritic(nn.Module):
    """A critic with one parameter for each pair of an input and an output."""

    def __init__(self, values):
        super().__init__()
        self.values = nn.Parameter(values.clone())

    def forward(self, draws, inputs, truth=None):
        return self.values[inputs, draws]


def sample_teacher(constraint, logits, truth, sample_count, inputs=INPUT_INDICES):
    p = torch.distributions.Categorical(logits=logits[inputs])
    draws = p.sample((sample_count,))
    return constraint(draws, inputs, truth=truth, log_prob=p.log_prob(draws))


def test_estimated_gradients_converge_to_the_exact_ones():
    logits = torch.randn(INPUT_COUNT, OUTPUT_COUNT, requires_grad=True)
    critic = LookupCritic(torch.randn(INPUT_COUNT, OUTPUT_COUNT))
    truth = torch.tensor([0, 2, 5])
    log_p = logits.log_softmax(1)
    log_q = (log_p.detach() + critic.values).log_softmax(1)
    losses = -log_q[INPUT_INDICES, truth].mean(), -(log_q.exp().detach() * log_p).sum(1).mean()
    exact_gradients = torch.stack(torch.autograd.grad(losses, (critic.values, logits)))

    def measure_relative_error(sample_count):
        q = sample_teacher(fk.Learned(critic), logits, truth, sample_count)
        gradients = torch.autograd.grad(q.critic_loss() + q.generator_loss(), (critic.values, logits))
        return (torch.stack(gradients) - exact_gradients).flatten(1).norm(dim=1) / exact_gradients.flatten(1).norm(
            dim=1
        )

    small_sample_error, medium_sample_error, large_sample_error = (
        torch.stack([measure_relative_error(sample_count) for _ in range(8)]).mean(0)
        for sample_count in (10, 1000, 100_000)
    )
    assert (
        (medium_sample_error < small_sample_error / 5).all()
        and (large_sample_error < medium_sample_error / 5).all()
        and (large_sample_error < 0.01).all()
    )


def test_each_loss_has_a_gradient_for_one_network():
    logits = torch.randn(INPUT_COUNT, OUTPUT_COUNT, requires_grad=True)
    critic = LookupCritic(torch.randn(INPUT_COUNT, OUTPUT_COUNT))
    q = sample_teacher(fk.Learned(critic), logits, INPUT_INDICES, 8)
    for loss, expected_has_gradient in ((q.critic_loss(), [True, False]), (q.generator_loss(), [False, True])):
        gradients = torch.autograd.grad(loss, (critic.values, logits), allow_unused=True)
        assert [gradient is not None for gradient in gradients] == expected_has_gradient


def test_a_generator_without_a_likelihood_gets_the_gradient_of_the_expected_score():
    """The generator samples one of 6 offsets uniformly and adds its parameter, so E f is a finite sum."""

    class SineCritic(nn.Module):
        def __init__(self):
            super().__init__()
            self.frequency = nn.Parameter(torch.tensor(0.7))

        def forward(self, draws, inputs):
            return (self.frequency * draws).sin()

    shift = torch.randn(INPUT_COUNT, requires_grad=True)
    offsets = torch.randn(OUTPUT_COUNT, 1)
    critic = SineCritic()
    truth = torch.randn(INPUT_COUNT)
    scores = critic(shift + offsets, None)
    exact_gradients = torch.autograd.grad(-scores.mean(), shift, retain_graph=True)
    exact_gradients += torch.autograd.grad((scores.logsumexp(0) - critic(truth, None)).mean(), critic.frequency)
    q = fk.Learned(critic)(shift + offsets[torch.randint(OUTPUT_COUNT, (200_000, INPUT_COUNT)), 0], truth=truth)
    gradients = torch.autograd.grad(q.generator_loss() + q.critic_loss(), (shift, critic.frequency))
    torch.testing.assert_close(gradients, exact_gradients, atol=3e-3, rtol=0)
    with pytest.raises(fk.ForeknowError, match="No gradient reaches the generator"):
        fk.Learned(critic)(torch.randn(4, INPUT_COUNT)).generator_loss()


@pytest.mark.parametrize("fit, is_recovered", [("learned", True), ("reward", False)])
@pytest.mark.filterwarnings("ignore:The learned constraint has diverged")
def test_the_true_scores_are_recovered_from_four_samples(fit, is_recovered):
    logits = 0.5 * torch.randn(INPUT_COUNT, OUTPUT_COUNT)
    true_scores = torch.randn(INPUT_COUNT, OUTPUT_COUNT).clamp(-1.5, 1.5)
    constraint = fk.Learned(LookupCritic(torch.zeros(INPUT_COUNT, OUTPUT_COUNT)), fit=fit)
    inputs = INPUT_INDICES.repeat(1000)
    optimizer = torch.optim.Adam(constraint.parameters(), 0.1)
    for step in range(150):
        truth = torch.distributions.Categorical(logits=(logits + true_scores)[inputs]).sample()
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 150)
        optimizer.zero_grad()
        sample_teacher(constraint, logits, truth, 4, inputs).critic_loss().backward()
        optimizer.step()
    error = constraint.critic.values - true_scores
    assert ((error - error.mean(1, keepdim=True)).abs().max() < 0.1) == is_recovered
    assert not (is_recovered and constraint.runaway)


def test_the_binary_optimum_is_the_log_ratio_and_the_fixed_loss_has_no_gradient():
    logits = torch.zeros(INPUT_COUNT, OUTPUT_COUNT)
    true_log_probs = torch.randn(INPUT_COUNT, OUTPUT_COUNT).log_softmax(1)
    optimal_critic = LookupCritic(true_log_probs - logits.log_softmax(1))
    inputs = INPUT_INDICES.repeat(20_000)
    truth = torch.distributions.Categorical(logits=true_log_probs[inputs]).sample()
    sample_teacher(fk.Learned(optimal_critic, fit="binary"), logits, truth, 4, inputs).critic_loss().backward()
    assert optimal_critic.values.grad.abs().max() < 2e-3
    assert (
        not sample_teacher(fk.Learned(optimal_critic, fit="fixed"), logits, truth, 4, inputs)
        .critic_loss()
        .requires_grad
    )


@pytest.mark.parametrize(
    ("fit", "expected"),
    [
        ("learned", -math.log(4 / 8)),
        ("fixed", -math.log(4 / 8)),
        ("binary", math.log(5 / 4) + (math.log(2) + math.log(4)) / 2),
        ("reward", -3 / 4 * math.log(3)),
    ],
)
def test_the_value_of_each_critic_objective(fit, expected):
    """exp(f) is 1 and 3 for the two samples, and 4 for the true output."""
    constraint = fk.Learned(LookupCritic(torch.tensor([[1.0, 3.0, 4.0]]).log()), fit=fit)
    q = constraint(torch.tensor([[0], [1]]), INPUT_INDICES[:1], truth=torch.tensor([2]))
    assert q.critic_loss().item() == pytest.approx(expected)
    assert q.log_partition.item() == pytest.approx(math.log(2))


def test_the_effective_sample_size():
    q = fk.Learned(LookupCritic(torch.tensor([[0.0, 0.0], [0.0, 50.0]])))(
        torch.tensor([[0, 0], [1, 1], [1, 0]]), INPUT_INDICES[:2]
    )
    torch.testing.assert_close(q.effective_samples, torch.tensor([3.0, 1.0]))


@pytest.mark.parametrize(
    "scores, drift, cause",
    [
        ([0, 9, 0], 0, "effective sample size is 1.00"),
        ([0, 0, 9], 0, "over 99% of the weight"),
        ([0, 0, 0], 10, "drifted from 95 to 295"),
    ],
)
def test_divergence_emits_one_warning(scores, drift, cause):
    constraint = fk.Learned(LookupCritic(torch.tensor([scores], dtype=torch.float)))
    with pytest.warns(fk.ForeknowWarning, match=cause) as warning_records:
        for _ in range(80):
            constraint(torch.tensor([[0], [1]]), INPUT_INDICES[:1], truth=torch.tensor([2])).critic_loss()
            constraint.critic.values.data += drift
    assert len(warning_records) == 1 and cause in constraint.runaway


def test_mode_reranks_samples_unless_sees_truth_is_set():
    class LengthCritic(nn.Module):
        def forward(self, draws, inputs, truth=None):
            return torch.tensor([[float(len(text)) for text in row] for row in draws])

    draws = [["a", "bb"], ["ccc", "d"]]
    log_prob = torch.tensor([[0.0, 0.0], [-5.0, 0.0]])
    assert fk.Learned(LengthCritic())(draws).mode == ["ccc", "bb"]
    assert fk.Learned(LengthCritic())(draws, log_prob=log_prob).mode == ["a", "bb"]
    first_example_samples = [row[0] for row in fk.Learned(LengthCritic())(draws).sample(2000)]
    assert first_example_samples.count("ccc") / 2000 == pytest.approx(torch.tensor(2.0).sigmoid().item(), abs=0.03)
    with pytest.raises(fk.ForeknowError, match="cannot rerank"):
        _ = fk.Learned(LengthCritic(), sees_truth=True)(draws, truth=["x", "y"]).mode
    with pytest.raises(fk.ForeknowError, match="requires truth="):
        fk.Learned(LengthCritic(), sees_truth=True)(draws)


def test_invalid_arguments_are_rejected():
    critic = LookupCritic(torch.zeros(INPUT_COUNT, OUTPUT_COUNT))
    draws = torch.zeros(2, INPUT_COUNT, dtype=torch.long)
    for call, message in [
        (lambda: fk.Learned(critic, fit="learnt"), "Did you mean 'learned'"),
        (
            lambda: fk.Learned(critic)(draws, INPUT_INDICES, log_prob=torch.zeros(INPUT_COUNT)),
            r"log_prob must have shape .* \(2, 3\), got \(3,\)",
        ),
        (lambda: fk.Learned(critic)(draws, INPUT_INDICES).critic_loss(), "truth="),
        (lambda: fk.Learned(critic)(draws[:1], INPUT_INDICES, truth=INPUT_INDICES).critic_loss(), "at least 2 samples"),
        (lambda: fk.Learned(LookupCritic(critic.values.data / 0))(draws, INPUT_INDICES), "NaN"),
    ]:
        with pytest.raises(fk.ForeknowError, match=message):
            call()
